"""stillvox-dicom in a process of its own, on free loopback ports."""

import re
import subprocess
from pathlib import Path

from node.peers import PRIVATE, store
from support.server_process import ServerProcess, eventually


class NodeProcess(ServerProcess):
    """`prefix` is a command that runs the node, such as strace."""

    def __init__(self, program, spool, flags, prefix=()):
        self.spool = spool
        self._log = spool.with_name("node.log")
        command = [*prefix, program, "--spool", spool, "--metrics-listen=127.0.0.1:0", *flags]
        with self._log.open("ab") as log:
            self.process = subprocess.Popen(
                [*map(str, command)], stdout=subprocess.PIPE, stderr=log, text=True
            )
        self.wait_until_ready()
        self.port = int(self.address.rsplit(":", 1)[1])

    def send(self, images, **options):
        assert store(self.port, images, **options) == [0] * len(images)

    def metric(self, name, **labels):
        selector = "".join(f'{{{label}="{value}"}}' for label, value in labels.items())
        return self.metrics()[f"stillvox_dicom_{name}{selector}"]

    def await_metric(self, name, least=1, **labels):
        eventually(lambda: self.metric(name, **labels) >= least)

    def contents(self):
        """All that the spool's three folders hold."""
        return list(self.spool.glob("*/*"))

    def wait_until_empty(self):
        eventually(lambda: not self.metric("spool_bytes") and not self.contents())

    def children(self):
        found = []
        for task in Path(f"/proc/{self.process.pid}/task").iterdir():
            found += map(int, _read(task / "children").split())
        return found

    def close(self):
        """SIGKILL. Every test thereby shows that the log has nothing of its patient."""
        self.process.kill()
        self.process.wait()
        self.process.stdout.close()
        assert not re.search("|".join(map(re.escape, PRIVATE)), self.log())


def _read(path):
    try:
        return path.read_text()
    except (FileNotFoundError, ProcessLookupError):
        return ""


def is_running(pid):
    return _read(Path(f"/proc/{pid}/stat")).rpartition(") ")[2][:1] not in ("", "Z")
