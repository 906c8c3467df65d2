"""A broken model of a user's is refused by name, and the server that meets it goes on serving."""

import json
import shutil
import zlib

import pytest
import torch
from safetensors.torch import load_file, save_file
from support.own_models import install, randomised, scan, serve
from support.server_process import eventually
from torch import Tensor, nn

import stillvox
from stillvox_models.diffusion_unet import DiffusionUNet

SPEC = {
    "levels": [{"channels": 8, "blocks": 1, "heads": 1, "window": 3}],
    "middle": {"heads": 0},
    "groups": 4,
    "epsilon": 1e-5,
    "embedding": 8,
    "conditioning": "scale_shift",
    "resampling": "block",
    "edge": "cut",
    "bias": "relative",
}
FLAGS = "--prediction sample --timestep 0"


class Half(nn.Module):
    def forward(self, image: Tensor, level: Tensor) -> Tensor:
        return image / 2


class Random(nn.Module):
    def forward(self, image: Tensor, level: Tensor) -> Tensor:
        return image + torch.rand_like(image)


class Infinite(nn.Module):
    def forward(self, image: Tensor, level: Tensor) -> Tensor:
        return image / level


class Named(nn.Module):
    def forward(self, image: Tensor, level: Tensor) -> dict[str, Tensor]:
        return {"image": image}


class NeedsEvenSides(nn.Module):
    def forward(self, image: Tensor, level: Tensor) -> Tensor:
        return nn.functional.interpolate(nn.functional.avg_pool3d(image, 2), scale_factor=2.0)


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    torch.save(randomised(DiffusionUNet(SPEC)).state_dict(), folder / "unet.pt")
    (folder / "spec.json").write_text(json.dumps(SPEC))
    install("unet", folder / "unet.pt", folder / "unet", f"{FLAGS} --spec {folder / 'spec.json'}")
    torch.jit.script(Half()).save(folder / "half.pt")
    install("torchscript", folder / "half.pt", folder / "script", FLAGS)
    return folder


@pytest.fixture(scope="module")
def server(bin_dir, sources, tmp_path_factory):
    models = tmp_path_factory.mktemp("models")
    install("torchscript", sources / "half.pt", models / "good", FLAGS)
    with serve(bin_dir, models, "cpu", "--reload-interval", "50ms") as running:
        running.models = models
        yield running


def manifest(change):
    def damage(folder):
        fields = json.loads((folder / "manifest.json").read_text())
        change(fields)
        (folder / "manifest.json").write_text(json.dumps(fields))

    return damage


def weights(change):
    def damage(folder):
        tensors = {k: v.clone() for k, v in load_file(folder / "weights.safetensors").items()}
        change(tensors)
        save_file(tensors, folder / "weights.safetensors")
        manifest(lambda m: m.pop("crc32"))(folder)

    return damage


def flip_a_bit(name):
    def damage(folder):
        content = bytearray((folder / name).read_bytes())
        content[-100] ^= 1
        (folder / name).write_bytes(content)

    return damage


def replace(name, make, **fields):
    """Another file, which the manifest's checksum vouches for."""

    def damage(folder):
        content = make((folder / "model.pt").read_bytes())
        (folder / name).write_bytes(content)
        manifest(lambda m: m.update(crc32=zlib.crc32(content), **fields))(folder)

    return damage


def program(network):
    return replace("model.pt", lambda _: torch.jit.script(network).save_to_buffer())


BIAS = "levels.0.decoder.1.attention.bias"
TWICE = [{"name": "t2", "channels": 1}] * 2
UNET = {
    "manifest.json: format_version is 2": manifest(lambda m: m.update(format_version=2)),
    'architecture is "onnx"': manifest(lambda m: m.update(architecture="onnx")),
    "unet.edge is missing": manifest(lambda m: m["unet"].pop("edge")),
    "unet.levels[0].heads is 2": manifest(lambda m: m["unet"]["levels"][0].update(heads=2)),
    'condition.kind is "none"': manifest(lambda m: m.update(condition={"kind": "none"})),
    "weights.safetensors: its CRC-32 is": flip_a_bit("weights.safetensors"),
    f"tensor {BIAS} is missing": weights(lambda t: t.pop(BIAS)),
    f"tensor {BIAS} is [3], but": weights(lambda t: t.update({BIAS: torch.zeros(3)})),
    "tensor extra has no place": weights(lambda t: t.update(extra=torch.zeros(1))),
    "tensor stem.weight is [8, 27], but the manifest needs [8, 54]": manifest(
        lambda m: m["input"].update(channels=2)
    ),
}
SCRIPT = {
    "crc32 is missing": manifest(lambda m: m.pop("crc32")),
    "input.range[1] is 0": manifest(lambda m: m["input"].update(range=[0, 0])),
    "condition.sigmas[1] is 1": manifest(
        lambda m: m.update(condition={"kind": "timestep", "sigmas": [2, 1]})
    ),
    "for a v_prediction": manifest(lambda m: m.update(prediction="v_prediction")),
    'maps[1].name is "t2"': manifest(lambda m: m.update(prediction="maps", maps=TWICE)),
    "the limit is 838860 at 10 channels": manifest(lambda m: m["input"].update(channels=10)),
    "too small for an overlap of 8": manifest(lambda m: m["tiling"].update(shape=[32, 32, 8])),
    "model.pt: No such file": lambda folder: (folder / "model.pt").unlink(),
    "model.pt: its CRC-32 is": flip_a_bit("model.pt"),
    "model.pt: it is not a TorchScript module": replace("model.pt", lambda old: old[:-200]),
    "model.pt2: it is not an AOTInductor package": replace(
        "model.pt2", lambda old: old, architecture="aotinductor"
    ),
    "model.pt2: it is not an AOTInductor package ": replace(
        "model.pt2", lambda _: b"nothing", architecture="aotinductor"
    ),
    "missing value for argument 'level'": manifest(lambda m: m.update(condition={"kind": "none"})),
    "from that of a second run": program(Random()),
    "the result is not finite": program(Infinite()),
    "it must return a tensor": program(Named()),
    "set tiling.multiple": program(NeedsEvenSides()),
}


@pytest.mark.parametrize("message", [*UNET, *SCRIPT])
def test_a_broken_model_is_refused_by_name(server, sources, tmp_path, message):
    source = sources / ("unet" if message in UNET else "script")
    staged = shutil.copytree(source, server.models / ".staged")
    (UNET | SCRIPT)[message](staged)
    folder = staged.rename(server.models / tmp_path.name)

    def failures():
        lines = server.events("reload_failed")
        return [line["message"] for line in lines if f"{folder}:" in line["message"]]

    try:
        eventually(lambda: failures() or len(server.events("model_loaded")) > 1)
        assert message in failures()[0]
    finally:
        shutil.rmtree(folder)
    client, image = stillvox.Client(server.address), scan(4, 5, 6)
    assert [model.name for model in client.models()] == ["good"]
    assert client.denoise(image) == pytest.approx(image / 2, abs=1e-6)


def test_the_import_names_what_is_wrong(sources, tmp_path):
    def refusal(source, spec=SPEC, folder=tmp_path / "out"):
        (tmp_path / "spec.json").write_text(json.dumps(spec))
        with pytest.raises(SystemExit) as stop:
            install("unet", source, folder, f"{FLAGS} --spec {tmp_path / 'spec.json'}")
        assert not (tmp_path / "out").exists()
        return str(stop.value)

    unet = sources / "unet.pt"
    (tmp_path / "cut.pt").write_bytes(unet.read_bytes()[:5000])
    assert "cut.pt: it cannot be read as a checkpoint" in refusal(tmp_path / "cut.pt")
    assert "none.pt: there is no such file" in refusal(tmp_path / "none.pt")
    assert "spec.json does not describe a UNet: KeyError('levels')" in refusal(unet, {})
    assert "attention.bias is [1, 5, 5, 5], but" in refusal(unet, SPEC | {"bias": "slot"})
    assert "exists; import into a new folder" in refusal(unet, folder=sources / "script")
