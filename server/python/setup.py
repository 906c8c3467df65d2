"""Adds the compiled programs and the checkout's other packages to the stillvox-server wheel."""

import os
import shutil
import subprocess
from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py

ROOT = Path(__file__).resolve().parents[2]


class BuildWithPrograms(build_py):  # type: ignore[misc]
    def run(self) -> None:
        shutil.rmtree(self.build_lib, ignore_errors=True)
        super().run()
        # pip's isolation would hide the packages of the project's own Python.
        environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        command = [ROOT / "scripts/lib/fill-wheel.sh", Path(self.build_lib).resolve()]
        subprocess.run(command, env=environment, check=True)


setup(version=(ROOT / "VERSION.txt").read_text().strip(), cmdclass={"build_py": BuildWithPrograms})
