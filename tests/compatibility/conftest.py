"""Every test here runs once for each archive in releases/, which freeze.py writes."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest
from support.server_process import ServerProcess

ARCHIVES = sorted(Path(__file__).with_name("releases").glob("*.tar.xz"))
assert ARCHIVES


class Release:
    def __init__(self, archive, folder):
        with tarfile.open(archive) as tar:
            tar.extractall(folder, filter="data")
        self.folder = folder
        self.record = json.loads((folder / "record.json").read_text())
        self.results = dict(np.load(folder / "results.npz"))

    def run_jobs(self, client, server, models, scratch):
        """The results of the release's program, with the `stillvox` of the tree `client`."""
        command = [self.folder / "jobs.py", server.address, scratch / "results.npz", *models]
        env = os.environ | {"PYTHONPATH": str(client / "client/python")}
        subprocess.run([sys.executable, *command], env=env, check=True)
        return dict(np.load(scratch / "results.npz"))


@pytest.fixture(scope="session", params=ARCHIVES, ids=lambda path: path.name.split(".tar")[0])
def release(request, tmp_path_factory):
    return Release(request.param, tmp_path_factory.mktemp("release"))


@pytest.fixture(scope="session")
def server_of_old_models(release, root, bin_dir):
    """Today's server on the release's model folders. Their weights may be anywhere in models/."""
    files = root.glob("models/*/weights.safetensors")
    by_digest = {hashlib.sha256(path.read_bytes()).hexdigest(): path for path in files}
    for name, digest in release.record["weights"].items():
        assert digest in by_digest, f"no folder of models/ holds the release's {name} unchanged"
        shutil.copy(by_digest[digest], release.folder / name)
    flags = "--models", release.folder / "models", "--device", "cpu"
    with ServerProcess(bin_dir / "stillvox-server", *flags) as server:
        yield server
