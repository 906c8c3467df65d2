"""The Dockerfile's targets, each with nothing but its own files and a C library."""

import re
import signal
import stat

import pytest
from client.images import load, noise, save
from deploy.image import context_files
from deploy.node import Container
from deploy.programs import run
from support.server_process import eventually


def own_files(image):
    sources = [source for path, source in image.files.items() if path.startswith("/opt/")]
    return [file for source in sources for file in [source, *source.rglob("*")]]


def test_the_context_has_all_that_the_build_reads(root, bin_dir):
    build = bin_dir.parent
    source = re.search(r"CMAKE_HOME_DIRECTORY:\w+=(.*)", (build / "CMakeCache.txt").read_text())[1]
    rules = (build / "build.ninja").read_text() + (build / "cmake_install.cmake").read_text()
    named = set(re.findall(rf'{re.escape(source)}/([^\s":]+)', rules))
    read = named & set(run("git", "ls-files", cwd=root).splitlines())
    assert {"CMakeLists.txt", "server/app/main.cc"} <= read
    weights = {f"models/{name}/weights.safetensors" for name in ("default", "default-v1")}
    assert read | weights <= context_files()


def test_images_are_for_any_user_and_have_no_compiler(images):
    for image in images.values():
        assert int(image.user.split(":")[0]) > 0
        for file in own_files(image):
            needed = stat.S_IROTH | (stat.S_IXOTH if file.is_dir() else 0)
            # The wheels here have this user's umask, which a container's build does not.
            assert "site-packages" in file.parts or file.stat().st_mode & needed == needed, file
            assert not re.search(r"(^|-)(gcc|g\+\+|cc1|cc1plus|nvcc|ptxas|ld)$", file.name)


def test_the_gateway_image_is_small(images):
    assert sum(file.lstat().st_size for file in own_files(images["stillvox-gateway"])) < 70e6


def test_the_server_image_starts_only_when_told_how_to_be_safe(node, images):
    image = images["stillvox"]
    done = node.run(Container(image, image.entrypoint))
    assert done.returncode == 2
    assert "set --tls-cert and --tls-key, or --allow-plaintext" in done.stderr


def test_the_server_image_answers_as_the_checkout_does(node, images, bin_dir, tmp_path):
    image = images["stillvox"]
    flags = ["--allow-plaintext", "--allow-unauthenticated"]
    server = node.start(Container(image, image.entrypoint + flags))
    eventually(lambda: server.alive() and "listening on 0.0.0.0:50051" in server.log())
    save(tmp_path / "in.nii", 500 + noise(24, 24, 16))
    command = ["stillvox", "denoise", "/data/in.nii", "/data/out.nii", "--server=127.0.0.1:50051"]
    done = node.run(Container(image, command, writable={"/data": tmp_path}))
    assert done.returncode == 0, done.stderr
    eventually(lambda: '"status":"OK"' in server.log())
    run(bin_dir / "stillvox", "denoise", "in.nii", "expected.nii", "--device=cpu", cwd=tmp_path)
    assert load(tmp_path / "out.nii") == pytest.approx(load(tmp_path / "expected.nii"), abs=0.01)
    server.signal(signal.SIGTERM)
    assert server.wait() == 0


def test_the_gateway_image_listens(node, images):
    image = images["stillvox-gateway"]
    gateway = node.start(Container(image, image.entrypoint))
    eventually(lambda: gateway.alive() and "listening on 0.0.0.0:9002" in gateway.log())
    gateway.signal(signal.SIGTERM)
    assert gateway.wait() == 0
