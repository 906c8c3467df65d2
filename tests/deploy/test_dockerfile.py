"""What can be checked of the Dockerfile without building it. test_image.py checks the rest."""

import re
import sys
from pathlib import Path

from deploy.programs import run


def test_the_context_has_all_that_the_build_reads(root, bin_dir):
    build = bin_dir.parent
    source = re.search(r"CMAKE_HOME_DIRECTORY:\w+=(.*)", (build / "CMakeCache.txt").read_text())[1]
    rules = (build / "build.ninja").read_text() + (build / "cmake_install.cmake").read_text()
    named = set(re.findall(rf'{re.escape(source)}/([^\s":]+)', rules))
    read = named & set(run("git", "ls-files", cwd=root).splitlines())
    assert {"CMakeLists.txt", "server/app/main.cc"} <= read
    # Docker's patterns start at the root, as git's do after a slash.
    patterns = re.findall(r"^[^#\n]+", (root / ".dockerignore").read_text(), re.MULTILINE)
    flags = [f"--exclude=/{pattern}" for pattern in patterns]
    ignored = set(run("git", "ls-files", "--cached", "--ignored", *flags, cwd=root).splitlines())
    assert "Dockerfile" in ignored
    weights = {f"models/{name}/weights.safetensors" for name in ("default", "default-v1")}
    assert not ignored & (read | weights)


def test_what_the_final_stages_copy_exists(root, installation):
    places = {"image": installation, ".env": Path(sys.prefix)}
    sources = re.findall(r"--from=\w+ /src/([^/]+)/(\S+)", (root / "Dockerfile").read_text())
    assert {place for place, _ in sources} == set(places)
    assert [path for place, path in sources if not (places[place] / path).exists()] == []
