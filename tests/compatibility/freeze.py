"""Records the built checkout as releases/VERSION.tar.xz, which later builds are tested against.

    scripts/python tests/compatibility/freeze.py

The archive holds the protocol, the Python client, the C++ example, a program that uses every
installed declaration, the public names, model folders, a program of jobs, and that program's
results. The weights of the shipped models stay in models/, and are recorded by their SHA-256.
"""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1]))

import declarations
import jobs
import names
import sample_models
from support.own_models import serve

import stillvox

HERE = Path(__file__).resolve().parent
CHECKOUT = Path(stillvox.__file__).parents[3]
BUILD = Path(os.environ["STILLVOX_BUILD"])


def record_sources(release, scratch):
    ignored = shutil.ignore_patterns("__pycache__")
    for folder in "proto/stillvox", "client/python/stillvox", "examples/cpp":
        shutil.copytree(CHECKOUT / folder, release / folder, ignore=ignored)
    shutil.copy(HERE / "jobs.py", release)
    command = ["cmake", "--install", BUILD, "--prefix", scratch / "installed"]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    (release / "declarations.cc").write_text(declarations.program(scratch / "installed"))


def record_models(release, scratch):
    """Returns the server's metrics, and the digests of the weights that are left out."""
    models = shutil.copytree(BUILD / "share/stillvox/models", release / "models")
    shipped = list(models.glob("*/weights.safetensors"))
    for card in models.glob("*/README.md"):
        card.unlink()
    sample_models.write(models, scratch)
    with serve(BUILD / "bin", models, "cpu") as server:
        served = {json.loads(path.read_text())["name"] for path in models.glob("*/manifest.json")}
        jobs.main(server.address, release / "results.npz", *sorted(served))
        metrics = names.metrics(server)
    digests = {}
    for path in shipped:
        digests[str(path.relative_to(release))] = hashlib.sha256(path.read_bytes()).hexdigest()
        path.unlink()
    return metrics, digests


def main():
    version = subprocess.check_output([BUILD / "bin/stillvox", "--version"], text=True).split()[1]
    archive = HERE / f"releases/{version}.tar.xz"
    if archive.exists():
        sys.exit(f"error: {archive} exists, and the record of a release never changes")
    with tempfile.TemporaryDirectory() as folder:
        scratch, release = Path(folder), Path(folder, "release")
        record_sources(release, scratch)
        metrics, digests = record_models(release, scratch)
        record = {
            "flags": {command: names.flags(BUILD / "bin", command) for command in names.COMMANDS},
            "metrics": metrics,
            "python": names.python(),
            "operators": names.operators(),
            "weights": digests,
        }
        (release / "record.json").write_text(json.dumps(record, indent=1))
        subprocess.run(["tar", "-caf", archive, "-C", release, "--sort=name", "."], check=True)
    print(archive)


if __name__ == "__main__":
    main()
