import contextlib

import pytest
from client.fake_server import FakeServer
from node.peers import Archive, denoised
from node.process import NodeProcess


@pytest.fixture
def fake():
    with FakeServer(compute=denoised, joins_frames=True) as server:
        yield server


@pytest.fixture
def archive():
    with contextlib.closing(Archive()) as running:
        running.start()
        yield running


@pytest.fixture
def start(bin_dir, fake, archive, tmp_path):
    """Starts a node between `fake` and `archive`. Keywords replace its flags; all share a spool."""
    with contextlib.ExitStack() as stack:

        def run(*flags, prefix=(), **changes):
            named = {
                "listen": "127.0.0.1:0",
                "server": fake.address,
                "forward": f"PACS@127.0.0.1:{archive.port}",
                "quiet_time": 0,
                **changes,
            }
            flags = [*flags, *(f"--{name.replace('_', '-')}={named[name]}" for name in named)]
            node = NodeProcess(bin_dir / "stillvox-dicom", tmp_path / "spool", flags, prefix)
            return stack.enter_context(node)

        yield run
