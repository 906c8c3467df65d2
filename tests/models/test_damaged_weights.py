"""Weights that are damaged, or remove no noise, do not serve and replace no model."""

import json
import shutil
import signal
import zlib

import pytest
from safetensors.torch import load_file, save
from support.protocol import Connection, noisy
from support.server_process import ServerProcess, eventually

from stillvox_models.denoiser import Denoiser

WEIGHTS = "weights.safetensors"


def manifest_of(folder):
    return json.loads((folder / "manifest.json").read_text())


@pytest.fixture(scope="module")
def shipped(root):
    return sorted(path.parent for path in root.glob(f"models/*/{WEIGHTS}"))


@pytest.fixture(scope="module")
def source(shipped):
    """The first release's model, which users also have without a checksum."""
    (folder,) = [each for each in shipped if manifest_of(each)["architecture"] == "residual_unet"]
    return folder


def test_shipped_models_have_their_checksum_and_are_trained(shipped):
    assert shipped
    for folder in shipped:
        manifest = manifest_of(folder)
        assert manifest["crc32"] == zlib.crc32((folder / WEIGHTS).read_bytes())
        assert "untrained" not in manifest


def test_saving_writes_the_checksum_and_loading_checks_it(source, tmp_path):
    model = Denoiser(manifest_of(source))
    model.save(tmp_path)
    weights = (tmp_path / WEIGHTS).read_bytes()
    assert manifest_of(tmp_path)["crc32"] == zlib.crc32(weights) != manifest_of(source)["crc32"]
    assert Denoiser.load(tmp_path).unet.stem.weight.any()
    (tmp_path / WEIGHTS).write_bytes(weights[:-64] + bytes(64))
    with pytest.raises(ValueError, match="is damaged"):
        Denoiser.load(tmp_path)


def scaled(path, start, gain):
    tensors = load_file(path)
    assert any(name.startswith(start) for name in tensors)
    return save({k: v * gain if k.startswith(start) else v for k, v in tensors.items()})


def test_a_bad_replacement_leaves_the_running_model(bin_dir, source, tmp_path):
    folder = shutil.copytree(source, tmp_path / "model")
    whole, manifest = (source / WEIGHTS).read_bytes(), manifest_of(source)
    unchecked = {key: value for key, value in manifest.items() if key != "crc32"}
    idle = "the weights are damaged or need more training"
    replacements = [
        (manifest, whole[:-64] + bytes(64), "its CRC-32 is"),
        (unchecked, whole[: -1 << 20] + bytes(1 << 20), idle),
        (unchecked, scaled(source / WEIGHTS, "unet.head.", 0), idle),
        (unchecked, scaled(source / WEIGHTS, "unet.head.", 0.03), idle),
    ]
    flags = ["--models", folder, "--device", "cpu", "--reload-interval", "1h"]
    with ServerProcess(bin_dir / "stillvox-server", *flags) as server:
        client, image = Connection(server.address), noisy(8, 8, 8)
        before = client.denoise(image).output()

        def reload(fields, weights):
            """What the log says of it."""

            def outcomes():
                lines = server.events("reload_failed") + server.events("model_loaded")
                return sorted(lines, key=lambda line: line["time"])

            count = len(outcomes())
            (folder / "manifest.json").write_text(json.dumps(fields))
            (folder / WEIGHTS).write_bytes(weights)
            server.process.send_signal(signal.SIGHUP)
            return eventually(lambda: outcomes()[count:])[0]

        for fields, weights, reason in replacements:
            assert reason in reload(fields, weights).get("message", "it was loaded")
            assert client.denoise(image).same_bits(before)
        assert reload(unchecked, whole)["event"] == "model_loaded"
