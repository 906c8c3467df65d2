"""The files and settings that a container starts from."""

import contextlib
import json
import re
import sysconfig
from dataclasses import dataclass
from pathlib import Path

from deploy.programs import run

GLIBC = ["libc.so.6", "libdl.so.2", "libm.so.6", "libpthread.so.0", "librt.so.1", "libutil.so.1"]
GLIBC += ["libresolv.so.2"]


@dataclass
class Image:
    # The host's file or folder for each path in the image.
    files: dict
    env: dict
    entrypoint: list
    user: str
    # buildah's name for a container of it, if it was built.
    container: str = ""


@contextlib.contextmanager
def built(name):
    """An image in buildah's store."""
    config = json.loads(run("buildah", "inspect", "--type=image", name))["OCIv1"]["config"]
    container = run("buildah", "from", "--pull-never", name).strip()
    try:
        tree = Path(run("buildah", "mount", container).strip())
        paths = [tree / top for top in ["bin", "lib", "lib64", "opt", "usr"]]
        # One by one, so that volumes can be mounted beside them.
        paths += [path for path in (tree / "etc").iterdir() if not path.is_symlink()]
        files = {f"/{path.relative_to(tree)}": path for path in paths}
        env = dict(pair.split("=", 1) for pair in config["Env"])
        yield Image(files, env, config["Entrypoint"], config["User"], container)
    finally:
        run("buildah", "rm", container)


def installed(installation):
    """Stands in for the images in quick tests: an installation, torch, and the host's C library."""
    listing = run("ldd", "/bin/sh")
    libraries = Path(re.search(r"libc\.so\.6 => (\S+)", listing)[1]).parent
    loader = Path(re.search(r"\S*/ld-linux\S+", listing)[0])
    files = {str(path): path for path in [loader, *(libraries / name for name in GLIBC)]}
    for path in [installation / "bin", installation / "share", *installation.glob("lib/*")]:
        files[f"/opt/stillvox/{path.relative_to(installation)}"] = path
    for name in "nvidia", "torch/lib":
        files[f"/opt/stillvox/lib/python/{name}"] = Path(sysconfig.get_path("platlib"), name)
    return Image(files, {"PATH": "/opt/stillvox/bin"}, ["stillvox-server"], "65532:65532")
