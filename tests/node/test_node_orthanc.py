"""A real Orthanc as both the sender and the destination."""

import io
import json
import os
import shutil
import urllib.request

import numpy as np
import pydicom
import pytest
from deploy.programs import daemon, direct, free_ports
from node.peers import denoised, series, source_of, values
from support.server_process import PATIENCE, eventually

PROGRAM = shutil.which("Orthanc", path=os.environ["PATH"] + ":/usr/sbin")
pytestmark = pytest.mark.skipif(not PROGRAM, reason="Orthanc is not installed")


class Orthanc:
    """It answers nobody but 127.0.0.1, and knows no peer but the node."""

    def __init__(self, folder):
        self._http, self.port, self.node_port = free_ports(3)
        self._config = folder / "orthanc.json"
        config = {
            "StorageDirectory": str(folder / "orthanc"),
            "HttpPort": self._http,
            "RemoteAccessAllowed": False,
            "DicomAet": "PACS",
            "DicomPort": self.port,
            "DicomCheckCalledAet": True,
            "DicomCheckModalityHost": True,
            "DicomAlwaysAllowEcho": False,
            "DicomAlwaysAllowStore": False,
            "DicomModalities": {"node": ["STILLVOX", "127.0.0.1", self.node_port]},
        }
        self._config.write_text(json.dumps(config))

    def running(self):
        return daemon([PROGRAM, self._config], lambda: self.call("system"))

    def call(self, path, body=None):
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        request = urllib.request.Request(f"http://127.0.0.1:{self._http}/{path}", data)
        with direct.open(request, timeout=PATIENCE) as response:
            return response.read() if path.endswith("/file") else json.load(response)

    def upload(self, image):
        file = io.BytesIO()
        image.save_as(file, enforce_file_format=True)
        self.call("instances", file.getvalue())

    def send_everything(self):
        job = self.call("modalities/node/store", {"Resources": self.call("studies")})
        assert job["FailedInstancesCount"] == 0

    def images(self):
        files = [self.call(f"instances/{name}/file") for name in self.call("instances")]
        return [pydicom.dcmread(io.BytesIO(file)) for file in files]


def test_a_round_trip_through_outages_adds_one_series(start, fake, tmp_path):
    orthanc, images = Orthanc(tmp_path), series()
    flags = {
        "listen": f"127.0.0.1:{orthanc.node_port}",
        "forward": f"PACS@127.0.0.1:{orthanc.port}",
        "allow": "PACS@127.0.0.1",
    }
    node = start(**flags, quiet_time=600)
    with orthanc.running():
        orthanc.call("modalities/node/echo", {})
        for image in images:
            orthanc.upload(image)
        orthanc.send_everything()
    node.close()
    node = start(**flags)
    node.await_metric("postponements_total", stage="deliver")
    node.close()

    with orthanc.running():
        node = start(**flags)
        eventually(lambda: len(orthanc.call("instances")) == 8)
        node.wait_until_empty()
        # As a routing rule would: the sources again, and the results with them.
        orthanc.send_everything()
        node.wait_until_empty()
        assert node.metric("instances_total", outcome="own_result") == 4
        assert [len(orthanc.call(level)) for level in ("studies", "series")] == [1, 2]
        results = [image for image in orthanc.images() if "DERIVED" in image.ImageType]
    assert len(results) == 4
    assert len(fake.jobs) == 2
    sources = {image.SOPInstanceUID: values(image) for image in images}
    for result in results:
        np.testing.assert_allclose(values(result), denoised(sources[source_of(result)]), atol=0.51)
