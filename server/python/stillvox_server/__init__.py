"""Starts the programs of the installation that the stillvox-server wheel holds beside this file."""

import importlib.util
import os
import signal
import sys
from pathlib import Path
from typing import NoReturn

MODELS = Path(__file__).with_name("share") / "stillvox" / "models"


def run(name: str, arguments: list[str]) -> NoReturn:
    """Becomes the program, which thus keeps this process's id, signals and exit status."""
    environment = dict(os.environ)
    # Only Python knows where pip has put torch. A server that the program starts inherits this.
    if (torch := importlib.util.find_spec("torch")) and torch.origin:
        folders = str(Path(torch.origin).with_name("lib")), environment.get("LD_LIBRARY_PATH")
        environment["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, folders))
    # Python ignores these, and the program would too.
    for number in signal.SIGPIPE, signal.SIGXFSZ:
        signal.signal(number, signal.SIG_DFL)
    program = Path(__file__).with_name("bin") / name
    os.execve(program, [name, *arguments], environment)


def main() -> NoReturn:
    """The entry point of every program."""
    run(Path(sys.argv[0]).name, sys.argv[1:])
