import pytest
from support.scans import Command


@pytest.fixture
def stillvox_denoise(bin_dir, server, tmp_path):
    """The command line, on a server with the default model."""
    return Command(bin_dir, tmp_path, "--server", server.address)
