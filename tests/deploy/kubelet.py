"""Turns the chart's pods into containers on a node, and runs their probes."""

import dataclasses
import math
from pathlib import Path
from tempfile import mkdtemp

from deploy.chart import NAMESPACE, ROOT
from deploy.name_server import NameServer
from deploy.node import Container
from deploy.programs import make_certificate

RESOLVER = f"""nameserver 127.0.0.1
search {NAMESPACE}.svc.cluster.local svc.cluster.local cluster.local
options ndots:5
"""


def make_secrets(folder):
    """The Secrets that the files of ci/ name. Servers and clients have different authorities."""
    secrets = {"stillvox-tokens": {"tokens": "first\nsecond\n", "token": "second\n"}}
    for name in ("stillvox-tls", "stillvox-client-tls", "stillvox-dicom-tls", "stillvox-pacs-tls"):
        make_certificate(folder, f"{name}-ca")
        host = "pacs.example" if "pacs" in name else f"stillvox.{NAMESPACE}.svc"
        make_certificate(folder, name, f"{name}-ca", host)
        files = {"ca.crt": f"{name}-ca.crt", "tls.crt": f"{name}.crt", "tls.key": f"{name}.key"}
        secrets[name] = {key: (folder / file).read_text() for key, file in files.items()}
    return secrets


class Kubelet:
    def __init__(self, node, images, folder):
        self.node, self._images, self._folder = node, images, folder
        self._names = NameServer(node)
        self.secrets = make_secrets(folder)
        # What every container has besides its volumes.
        self.files = {"/etc/resolv.conf": folder / "resolv.conf"}
        self.files["/etc/resolv.conf"].write_text(RESOLVER)
        claim = folder / "claim"
        (claim / "released/default").mkdir(parents=True)
        for file in (ROOT / "models/default").iterdir():
            (claim / "released/default" / file.name).write_bytes(file.read_bytes())
        (folder / "spool").mkdir()
        self._claims = {"stillvox-models": claim, "stillvox-dicom": folder / "spool"}

    def publish(self, release, addresses):
        """Gives the release's headless Service these endpoints."""
        (headless,) = [each for each in release.all("Service") if "clusterIP" in each["spec"]]
        assert headless["spec"]["clusterIP"] == "None"
        name = f"{headless['metadata']['name']}.{NAMESPACE}.svc.cluster.local"
        self._names.addresses[name] = addresses

    def name(self, host, address):
        self._names.addresses[host] = [address]

    def container(self, pod):
        (spec,) = pod["containers"]
        assert spec["securityContext"]["readOnlyRootFilesystem"]
        image = self._images[spec["image"].split(":")[0].split("/")[-1]]
        container = Container(
            image,
            command=[*spec.get("command", image.entrypoint), *spec["args"]],
            env={each["name"]: _value(each, spec) for each in spec["env"]},
            read_only=dict(self.files),
            user="{runAsUser}:{runAsGroup}".format(**pod["securityContext"]),
        )
        volumes = {each["name"]: self._volume(each) for each in pod["volumes"]}
        for mount in spec["volumeMounts"]:
            mounts = container.read_only if mount.get("readOnly") else container.writable
            mounts[mount["mountPath"]] = volumes[mount["name"]] / mount.get("subPath", "")
        return container

    def _volume(self, volume):
        if "persistentVolumeClaim" in volume:
            return self._claims[volume["persistentVolumeClaim"]["claimName"]]
        folder = Path(mkdtemp(dir=self._folder))
        if "emptyDir" not in volume:
            for source in volume["projected"]["sources"] or []:
                secret = self.secrets[source["secret"]["name"]]
                for item in source["secret"]["items"]:
                    (folder / item["path"]).write_text(secret[item["key"]])
        return folder

    def passes(self, pod, container, name):
        """One try of a probe."""
        (spec,) = pod["containers"]
        probe = spec[name]
        if "exec" in probe:
            inside = dataclasses.replace(container, command=probe["exec"]["command"])
            return self.node.run(inside).returncode == 0
        ports = {port["name"]: port["containerPort"] for port in spec["ports"]}
        try:
            if "httpGet" in probe:
                self.node.http_get(ports[probe["httpGet"]["port"]], probe["httpGet"]["path"])
            else:
                self.node.connect(ports[probe["tcpSocket"]["port"]]).close()
        except ConnectionError:
            return False
        return True


def _value(variable, spec):
    if "value" in variable:
        return variable["value"]
    assert variable["valueFrom"] == {
        "resourceFieldRef": {"resource": "requests.cpu", "divisor": "1"}
    }
    cores = str(spec["resources"]["requests"]["cpu"])
    return str(math.ceil(float(cores.replace("m", "e-3"))))
