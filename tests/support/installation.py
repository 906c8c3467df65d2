"""Runs commands as a user does who has an installation and no checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

TOOLS = Path(sys.prefix, "bin")
SYSTEM_COMPILER = shutil.which("g++", path=os.defpath)


def run(*command, cwd, bare=False):
    """`bare` leaves the program no variables; otherwise it loses only the checkout's packages."""
    env = {} if bare else {k: v for k, v in os.environ.items() if k != "PYTHONPATH"}
    done = subprocess.run([*map(str, command)], cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def build_project(source, installation, folder):
    """Builds a CMake project into `folder`/build."""
    compiler = SYSTEM_COMPILER or TOOLS / "x86_64-conda-linux-gnu-g++"
    settings = [f"-DCMAKE_PREFIX_PATH={installation}", f"-DCMAKE_MAKE_PROGRAM={TOOLS / 'ninja'}"]
    settings.append(f"-DCMAKE_CXX_COMPILER={compiler}")
    run(TOOLS / "cmake", "-S", source, "-B", "build", "-GNinja", *settings, cwd=folder)
    run(TOOLS / "cmake", "--build", "build", cwd=folder)
