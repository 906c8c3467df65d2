"""The DICOM node as the chart runs it, and its alerts."""

import contextlib
import re
import signal
import ssl

import pytest
from client.fake_server import FakeServer
from deploy.chart import Release
from deploy.node import Container
from deploy.prometheus import run_prometheus, scrape_config
from deploy.test_pods import SMALL, start
from node.peers import Archive, associate, series, store
from node.process import NodeProcess
from pynetdicom.transport import AssociationServer, AssociationSocket
from support.server_process import eventually

CALLER = "dicom.callers={SCANNER@127.0.0.1/32}"


def context(folder, side, name):
    made = ssl.SSLContext(side)
    made.load_verify_locations(folder / f"{name}-ca.crt")
    made.load_cert_chain(folder / f"{name}.crt", folder / f"{name}.key")
    made.verify_mode = ssl.CERT_REQUIRED
    return made


def test_a_series_goes_through_the_pod_with_tls_on_every_link(kubelet, tmp_path, monkeypatch):
    release = Release("everything", SMALL, CALLER, "dicom.flags.quiet-time=0")
    # Here the pods share one address.
    server = release.pod("server")
    server["containers"][0]["args"].append("--metrics-listen=off")
    start(kubelet, server, ["startupProbe"])
    kubelet.publish(release, ["127.0.0.1"])
    kubelet.name("pacs.example", "127.0.0.1")
    pod = start(kubelet, release.pod("dicom"), ["startupProbe", "livenessProbe"])

    def bind_in_the_node(server, bind=AssociationServer.server_bind):
        server.socket.close()
        server.socket = kubelet.node.socket()
        bind(server)

    monkeypatch.setattr(AssociationServer, "server_bind", bind_in_the_node)
    monkeypatch.setattr(AssociationSocket, "_create_socket", lambda *_: kubelet.node.socket())
    with contextlib.closing(Archive()) as archive:
        archive.port = 2762
        archive.start(tls=context(tmp_path, ssl.PROTOCOL_TLS_SERVER, "stillvox-pacs-tls"))
        tls = (
            context(tmp_path, ssl.PROTOCOL_TLS_CLIENT, "stillvox-dicom-tls"),
            "stillvox.imaging.svc",
        )
        with associate(11112, title="STRANGER", tls_args=tls) as association:
            assert association.is_rejected
        assert store(11112, series(), tls_args=tls) == [0] * 4
        eventually(lambda: pod.alive() and len(archive.stored) == 4)
    pod.signal(signal.SIGTERM)
    assert pod.wait() == 0


@pytest.mark.parametrize(
    ("flags", "cause"), [([], "--listen-cert"), (["--allow-plaintext"], "--allow-unauthenticated")]
)
def test_it_opens_beyond_loopback_only_when_guarded(node, images, flags, cause):
    command = [
        "stillvox-dicom",
        "--listen=0.0.0.0:11112",
        "--forward=A@127.0.0.1:104",
        "--spool=/s",
    ]
    done = node.run(Container(images["stillvox"], command + flags))
    assert done.returncode == 1
    assert cause in done.stderr


def test_every_alert_fires_for_its_cause(bin_dir, tmp_path):
    release = Release("everything", "dicom.stuckSeconds=1")
    (group,) = release.get("PrometheusRule", "stillvox-dicom")["spec"]["groups"]
    group["rules"] = [rule | {"for": "0s"} for rule in group["rules"]]
    monitor = release.get("ServiceMonitor", "stillvox-dicom")
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(FakeServer())
        down = stack.enter_context(contextlib.closing(Archive()))
        flags = ["--listen=127.0.0.1:0", f"--server={server.address}", "--quiet-time=0"]
        flags += [f"--forward=PACS@127.0.0.1:{down.port}", "--max-spool=1"]
        dicom = stack.enter_context(
            NodeProcess(bin_dir / "stillvox-dicom", tmp_path / "spool", flags)
        )
        scraped = scrape_config(monitor, {"pod": dicom.metrics_address})
        prometheus = stack.enter_context(run_prometheus(tmp_path, [scraped], [group]))

        def alerts():
            return prometheus.alerts(group["name"])

        eventually(lambda: prometheus.query("up == 1") and not alerts())
        gapped = series(5)
        dicom.send(series() + gapped[:2] + gapped[3:])
        assert store(dicom.port, series(1, 1024)) != [0]
        causes = {rule["alert"] for rule in group["rules"]} - {"StillvoxDicomDown"}
        eventually(lambda: alerts().keys() == causes)
        assert not re.search("{{|<no value>|error expanding", str(alerts()))
        dicom.close()
        eventually(lambda: "StillvoxDicomDown" in alerts())
