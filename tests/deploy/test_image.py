"""The Dockerfile's targets as buildah built them. scripts/test-image runs these."""

import os
import re
import shutil
import signal
import stat

import pytest
from client.images import load, noise, save
from deploy.node import Container
from deploy.programs import run
from support.server_process import eventually

pytestmark = pytest.mark.skipif(
    "STILLVOX_IMAGES" not in os.environ, reason="scripts/test-image builds the images for these"
)


def own_files(image):
    return list(image.files["/opt"].rglob("*"))


def test_images_are_for_any_user_and_have_no_compiler(images):
    for image in images.values():
        assert int(image.user.split(":")[0]) > 0
        for file in own_files(image):
            needed = stat.S_IROTH | (stat.S_IXOTH if file.is_dir() else 0)
            assert file.lstat().st_mode & needed == needed, file
        for file in [*own_files(image), *(image.files["/usr"] / "bin").iterdir()]:
            assert not re.search(r"(^|-)(gcc|g\+\+|cc1|cc1plus|nvcc|ptxas|ld|python3)$", file.name)


def test_the_gateway_image_is_small(images):
    assert sum(file.lstat().st_size for file in own_files(images["stillvox-gateway"])) < 70e6


def test_the_server_image_denoises_a_scan_as_its_own_user(images, root, tmp_path):
    """buildah runs it under the real user id, which a user namespace would only pretend to."""
    clean = load(root / "samples/colin27_t1w.nii.gz")[66:114, 84:132, 66:114].astype("float32")
    added = noise(*clean.shape)
    added *= 0.05 * clean.max() / added.std()
    save(tmp_path / "in.nii", clean + added)
    tmp_path.chmod(0o777)
    image = images["stillvox"]
    command = ["stillvox", "denoise", "/data/in.nii", "/data/out.nii"]
    run("buildah", "run", f"--volume={tmp_path}:/data", image.container, "--", *command)
    assert (tmp_path / "out.nii").stat().st_uid == int(image.user.split(":")[0])
    assert (load(tmp_path / "out.nii") - clean).std() < 0.5 * added.std()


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


@pytest.mark.skipif(os.environ.get("STILLVOX_CUDA") == "off", reason="built for the CPU alone")
def test_the_server_image_finds_a_driver_where_gke_mounts_it(node, images, tmp_path):
    folder = tmp_path / "nvidia/lib64"
    folder.mkdir(parents=True)
    source = '#include <stdio.h>\n[[gnu::constructor]] void Announce() { perror("found me"); }'
    compiler = shutil.which("x86_64-conda-linux-gnu-g++")
    run(compiler, "-shared", "-fPIC", "-xc++", "-", "-o", folder / "libcuda.so.1", input=source)
    image = images["stillvox"]
    flags = ["--allow-plaintext", "--allow-unauthenticated", "--device=cuda:0"]
    done = node.run(Container(image, image.entrypoint + flags, read_only={"/usr/local": tmp_path}))
    assert "found me" in done.stderr


def test_the_gateway_image_listens(node, images):
    image = images["stillvox-gateway"]
    gateway = node.start(Container(image, image.entrypoint))
    eventually(lambda: gateway.alive() and "listening on 0.0.0.0:9002" in gateway.log())
    gateway.signal(signal.SIGTERM)
    assert gateway.wait() == 0
