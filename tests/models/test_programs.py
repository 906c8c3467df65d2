"""TorchScript modules and AOTInductor packages, through the server's tiling and batching."""

import os
import re
import shutil
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from support.own_models import DEVICES, answer, error, install, randomised, scan, serve
from support.protocol import Connection, chunks, header
from support.server_process import ServerProcess
from torch import Tensor, nn

import stillvox
from stillvox_models import import_model

FORMATS = ["torchscript", "aotinductor"]
NOISE = "--prediction epsilon --sigma-gain 2"
TILINGS = {
    "any": "--min-side 2 --max-voxels 3000 --overlap 4",
    "fixed": "--tile 16 12 10 --overlap 4",
}


class Noise(nn.Module):
    """Sees one voxel far. A tile's face spoils its last voxel, which the blend gives 4% weight."""

    def __init__(self):
        super().__init__()
        self.convolution = nn.Conv3d(1, 1, 3, padding=1)

    def forward(self, image: Tensor, level: Tensor) -> Tensor:
        return torch.tanh(image + 0.1 * self.convolution(image)) * (1 + level)


NETWORK = randomised(Noise())


def export(kind, device, folder):
    network = randomised(Noise()).to(device)
    if kind == "torchscript":
        torch.jit.script(network).save(folder / "noise.pt")
        return folder / "noise.pt"
    if not shutil.which(os.environ.get("CXX", "g++")):
        pytest.skip("AOTInductor needs a C++ compiler")
    sides = {axis: torch.export.Dim(f"side{axis}", min=2, max=64) for axis in (2, 3, 4)}
    example = torch.zeros(1, 1, 8, 9, 10, device=device), torch.zeros(1, device=device)
    program = torch.export.export(network, example, dynamic_shapes=(sides, None))
    # Finding the CPU's vector instructions and precompiling headers take longer than the network.
    quick = {"cpp.vec_isa_ok": False, "aot_inductor.precompile_headers": False}
    path = str(folder / "noise.pt2")
    return Path(
        torch._inductor.aoti_compile_and_package(program, package_path=path, inductor_configs=quick)
    )


@pytest.fixture(scope="module", params=DEVICES)
def where(request):
    return request.param


@pytest.fixture(scope="module")
def programs():
    """Each is compiled once, in whatever order the tests run."""
    return {}


@pytest.fixture(scope="module", params=FORMATS)
def server(request, where, programs, bin_dir, tmp_path_factory):
    kind, models = request.param, tmp_path_factory.mktemp("models")
    if (kind, where) not in programs:
        programs[kind, where] = export(kind, where, tmp_path_factory.mktemp("in"))
    for name, tiling in TILINGS.items():
        install(kind, programs[kind, where], models / name, f"{NOISE} {tiling}")
    with serve(bin_dir, models, where) as running:
        running.kind, running.source = kind, programs[kind, where]
        yield running


def test_the_server_has_the_nvrtc_builtins_of_torchs_wheels(bin_dir):
    """Without them a kernel that is compiled at run time fails where there is no CUDA toolkit."""
    with ServerProcess(bin_dir / "stillvox-server", "--device", "cpu") as server:
        mapped = set(re.findall(r"/\S+", Path(f"/proc/{server.process.pid}/maps").read_text()))
    folders = {
        stem: {Path(path).parent for path in mapped if Path(path).name.startswith(f"{stem}.so")}
        for stem in ["libcublas", "libnvrtc", "libnvrtc-builtins"]
    }
    if not folders["libcublas"]:
        pytest.skip("the server is built for the CPU alone")
    assert folders["libnvrtc-builtins"] == folders["libnvrtc"] == folders["libcublas"]


class Bessel(nn.Module):
    """On a GPU torch compiles this operator's kernel with NVRTC."""

    def forward(self, image: Tensor) -> Tensor:
        return torch.special.i0e(image)


def test_a_program_may_compile_kernels_at_run_time(bin_dir, where, tmp_path, monkeypatch):
    monkeypatch.setenv("USE_PYTORCH_KERNEL_CACHE", "0")
    torch.jit.script(Bessel()).save(tmp_path / "in.pt")
    install("torchscript", tmp_path / "in.pt", tmp_path / "model", "--prediction sample --unscaled")
    image = scan(6, 5, 4)
    with serve(bin_dir, tmp_path / "model", where) as server:
        result = stillvox.Client(server.address).denoise(image)
    assert error(result, answer(Bessel(), image[None])[0]) < 1e-5


def expected(image, sigma, scale):
    return image - sigma * answer(NETWORK, image[None] / scale, 2 * sigma / scale, min_side=2)[0]


def test_one_tile_is_the_networks_answer(server, where):
    client = stillvox.Client(server.address)
    for shape in (12, 9, 20), (30, 17, 1):
        image = 500 * scan(*shape)
        result = client.run(
            image, ["denoised", "residual"], model="any", sigma=100, intensity_scale=400
        )
        # A GPU convolves as TF32.
        tolerance = 1e-5 if where == "cpu" else 1e-3
        assert error(result.maps["denoised"], expected(image, 100, 400)) < tolerance
        np.testing.assert_allclose(sum(result.maps.values()), image, atol=1e-3)
        assert (result.sigma, result.noise) == (100, "gaussian")


@pytest.mark.parametrize("tiling", TILINGS)
def test_tiles_join_to_the_answer_for_the_whole(server, tiling):
    image, seen = 500 * scan(41, 30, 23), []
    result = stillvox.Client(server.address).run(
        image, "residual", model=tiling, sigma=100, intensity_scale=400, progress=seen.append
    )
    assert seen[-1].tiles >= 10
    whole = image - expected(image, 100, 400)
    assert error(result.maps["residual"], whole) < 0.02
    assert np.median(np.abs(result.maps["residual"] - whole)) < 1e-3 * np.abs(whole).max()


def test_jobs_share_batches_and_keep_their_bits(server):
    images = [scan(1, 1, 9, 10 + index, 12, seed=index) for index in range(8)]
    jobs = [
        (Connection(server.address), image, {"model": "any", "sigma": 0.1 * (1 + index)})
        for index, image in enumerate(images)
    ]
    alone = [client.denoise(image, **fields).output() for client, image, fields in jobs]
    # Keeps the workers busy, so that the small jobs have to wait for each other.
    ahead = scan(40, 1, 30, 30, 30)
    with ThreadPoolExecutor(len(jobs) + 1) as pool:
        for _ in range(50):
            streams = [c.open(header(i, **f)).await_acceptance() for c, i, f in jobs]
            busy = pool.submit(Connection(server.address).denoise, ahead, model="any", sigma=1)
            for stream, image in zip(streams, images, strict=True):
                stream.send(*chunks(image)).close()
            for result, bits in zip(pool.map(lambda s: s.read(), streams), alone, strict=True):
                assert result.same_bits(bits)
            assert busy.result().output().shape == ahead.shape
            if server.metrics()["stillvox_mixed_batches_total"] > 0:
                return
    pytest.fail("no batch held tiles of two jobs")


def test_a_request_cannot_name_a_file(server, tmp_path):
    folder = install(server.kind, server.source, tmp_path / "other", f"{NOISE} --min-side 2")
    for name in server.source, folder, os.path.relpath(folder), "any/../fixed":
        with pytest.raises(stillvox.StillvoxError, match="there is no model") as refusal:
            stillvox.Client(server.address).denoise(scan(4, 4, 4), model=str(name), sigma=1)
        assert refusal.value.code == "NOT_FOUND"


def test_the_import_refuses_what_does_not_fit_the_program(server, where, tmp_path):
    def refusal(kind, source, flags):
        words = [kind, str(source), str(tmp_path / "out"), *flags.split()]
        with pytest.raises(SystemExit) as stop:
            import_model.main([*words, "--device", "cuda:0" if where == "cuda" else "cpu"])
        assert not list(tmp_path.glob("*out")) + list(tmp_path.glob(".import*"))
        return str(stop.value)

    kind, source = server.kind, server.source
    message = refusal(kind, source, f"{NOISE} --min-side 2 --channels 2")
    assert re.search(r"check failed: on a tile of \d+x\d+x\d+: the (TorchScript|AOTI)", message)
    assert "Traceback" not in message
    message = refusal(kind, source, "--sigma-gain 1 --min-side 2 --map a:2")
    assert re.search(
        r"returned \[1, 1(, \d+, \d+, \d+)\], but the manifest needs \[1, 2\1", message
    )
    assert "did not write it" in refusal(FORMATS[1 - FORMATS.index(kind)], source, NOISE)

    content = bytearray(source.read_bytes())
    with zipfile.ZipFile(source) as archive:
        part = max(archive.infolist(), key=lambda part: part.compress_size)
    content[part.header_offset + part.compress_size] ^= 1
    (tmp_path / "damaged").write_bytes(content)
    assert "is damaged" in refusal(kind, tmp_path / "damaged", NOISE)


@pytest.mark.parametrize("server", ["aotinductor"], indirect=True)
def test_a_package_refuses_a_shape_that_it_was_not_exported_for(server):
    client = stillvox.Client(server.address)
    with pytest.raises(stillvox.StillvoxError, match=r"failed on an image of \[1, 1, 70, 4, 4\]"):
        client.denoise(scan(70, 4, 4), model="any", sigma=1)
    assert np.isfinite(client.denoise(scan(60, 4, 4), model="any", sigma=1)).all()


@pytest.mark.parametrize("server", ["aotinductor"], indirect=True)
def test_a_loaded_package_leaves_no_files_but_gpu_kernels(server, where):
    loaded = Path(f"/proc/{server.process.pid}/maps").read_text()
    folders = {Path(name) for name in re.findall(r"(/\S+)/data/aotinductor/", loaded)}
    assert len(folders) == len(TILINGS)
    for folder in folders:
        assert {path.suffix for path in folder.rglob("*") if path.is_file()} <= {".cubin"}
        assert where == "cuda" or not folder.exists()
