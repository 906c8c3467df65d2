import subprocess

import pytest
from client.fake_server import FakeServer
from support.bids_datasets import Dataset


@pytest.fixture
def fake():
    with FakeServer(joins_frames=True) as server:
        yield server


@pytest.fixture
def study(tmp_path):
    return Dataset(tmp_path / "study")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def command(bin_dir, fake, study, out):
    def make(*arguments, folders=(study.root, out), server=fake.address):
        words = [*folders, "participant", *arguments, *(["--server", server] if server else [])]
        return [bin_dir / "stillvox", "bids", *map(str, words)]

    return make


@pytest.fixture
def run(command, fake):
    """Runs `stillvox bids`, and checks its exit status. `jobs` are those that it sent."""

    def start(*arguments, status=0, cwd=None, **options):
        before = len(fake.jobs)
        done = subprocess.run(
            command(*arguments, **options),
            cwd=cwd,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=300,
        )
        assert done.returncode == status, done.stderr
        done.jobs = fake.jobs[before:]
        return done

    return start
