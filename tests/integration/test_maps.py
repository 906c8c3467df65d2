"""A model with several channels and parameter maps, through the protocol and both clients."""

import subprocess

import nibabel
import numpy as np
import pytest
import torch
from support.own_models import DEVICES, install, scan, serve
from support.protocol import Code, Connection, chunks, header
from torch import Tensor, nn

import stillvox

SMALL_TILES = "--max-voxels 1000 --overlap 2"


class Fit(nn.Module):
    """Voxel by voxel, so that tiles agree: the decay of three echoes, and two sums of them."""

    def forward(self, echoes: Tensor) -> tuple[Tensor, Tensor]:
        first, second, third = (echoes + 1).chunk(3, 1)
        return (first / third).log(), torch.cat([first + second, second + third], 1) - 1


class Swap(nn.Module):
    def forward(self, image: Tensor) -> Tensor:
        return image.flip(1) * 0.25


class Powers(nn.Module):
    def forward(self, image: Tensor) -> list[Tensor]:
        return [image, image.square()]


def fitted(echoes):
    """What Fit gives for [..., channel, z, y, x]."""
    first, second, third = np.split(echoes, 3, -4)
    return np.log(first / third), np.concatenate([first + second, second + third], -4)


@pytest.fixture(scope="module", params=DEVICES)
def server(request, bin_dir, tmp_path_factory):
    models, file = tmp_path_factory.mktemp("models"), tmp_path_factory.mktemp("in") / "net.pt"
    for name, network, flags in [
        ("fit", Fit(), "--channels 3 --range -1 1 --map decay --intensity-map sums:2"),
        ("swap", Swap(), "--channels 2 --prediction residual"),
        ("powers", Powers(), "--map powers:2"),
    ]:
        torch.jit.script(network).save(file)
        install("torchscript", file, models / name, f"{flags} {SMALL_TILES}")
    with serve(bin_dir, models, request.param) as running:
        yield running


ECHOES = 100 + 900 * scan(2, 3, 11, 14, 17)


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5)


def test_the_list_of_models_names_channels_and_maps(server):
    models = {model.name: model for model in stillvox.Client(server.address).models()}
    assert (models["fit"].input_channels, models["fit"].outputs) == (3, ("decay", "sums"))
    assert models["swap"].input_channels == 2
    assert models["swap"].outputs == ("denoised", "residual", "mask")
    assert models["fit"].estimates_sigma


@pytest.mark.parametrize("chunk_bytes", [1001, 1 << 20])
def test_maps_come_back_in_the_order_asked(server, chunk_bytes):
    outputs = [{"name": "sums"}, {"name": "decay"}]
    messages = [header(ECHOES, model="fit", outputs=outputs), *chunks(ECHOES, chunk_bytes)]
    result = Connection(server.address).run(messages)
    decay, sums = fitted(ECHOES)
    assert result.accepted.tiles > 4
    assert_close(result.output(0), sums)
    assert_close(result.output(1), decay)
    assert result.summary.sigma == 0


def test_a_map_is_zero_outside_the_mask_and_nan_where_a_channel_is(server):
    echoes, mask = ECHOES.copy(), scan(11, 14, 17, seed=1) > 0.3
    mask[4, 5, 6] = True
    echoes[1, 2, 4, 5, 6] = np.inf
    result = stillvox.Client(server.address).run(
        echoes, ["decay", "sums"], model="fit", axes=(4, 3, 2), channel_axis=1, mask=mask
    )
    for name, values in zip(["decay", "sums"], fitted(ECHOES), strict=True):
        values[1, :, 4, 5, 6] = np.nan
        assert_close(result.maps[name], values * mask)
    assert result.non_finite_voxels == 1


def test_a_denoiser_of_several_channels_takes_strength_and_complex_images(server):
    image = (scan(2, 2, 11, 14, 17) + 1j * scan(2, 2, 11, 14, 17, seed=1)).astype(np.complex64)
    outputs = [{"name": "denoised"}, {"name": "residual"}]
    result = Connection(server.address).denoise(image, model="swap", strength=0.5, outputs=outputs)
    assert_close(result.output(0), image - 0.125 * image[:, ::-1])
    assert_close(result.output(1), 0.125 * image[:, ::-1])


def test_each_volume_of_a_one_channel_model_has_its_own_scale_and_maps(server):
    image = scan(2, 3, 11, 14, 17) * np.arange(1, 7, dtype=np.float32).reshape(2, 3, 1, 1, 1)
    connection = Connection(server.address)
    bright = np.quantile(image, 0.999, (2, 3, 4), keepdims=True, method="higher")
    for fields, scale in ({}, bright), ({"intensity_scale": 4}, 4), ({"raw": True}, 1):
        powers = np.stack([image / scale, (image / scale) ** 2], 2).reshape(2, 6, 11, 14, 17)
        assert_close(connection.denoise(image, model="powers", **fields).output(), powers)
    volume = stillvox.Client(server.address).denoise(image[0, 0], model="powers", raw=True)
    assert_close(volume, np.stack([image[0, 0], image[0, 0] ** 2], -1))


REFUSED = {
    "takes 3 channels at once": (ECHOES[:, :2], {}),
    "the model has decay, sums": (ECHOES, {"outputs": [{"name": "denoised"}]}),
    "leave strength out": (ECHOES, {"strength": 0.5}),
    "voxel_type is complex": (ECHOES.astype(np.complex64), {}),
    "noise_model is Rician": (ECHOES, {"noise_model": "NOISE_MODEL_RICIAN"}),
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_job_that_does_not_fit_the_model_is_refused(server, message):
    image, fields = REFUSED[message]
    result = Connection(server.address).denoise(image, model="fit", **fields)
    assert result.code == Code.INVALID_ARGUMENT
    assert message in result.message


@pytest.mark.parametrize("frames", [1, 2])
def test_the_command_line_writes_each_map(server, bin_dir, tmp_path, frames):
    echoes, affine = ECHOES[:frames], np.diag([2.0, 3, 4, 1])
    nibabel.save(nibabel.Nifti1Image(echoes.T.squeeze(), affine), tmp_path / "echoes.nii")

    def run(*flags):
        command = [bin_dir / "stillvox", "denoise", "echoes.nii", "decay.nii", "--model", "fit"]
        command += ["--server", server.address, *flags]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    result = run("--map", "sums=sums.nii.gz")
    assert result.returncode == 0, result.stderr
    assert "sigma" not in result.stdout + result.stderr
    for name, values in zip(["decay.nii", "sums.nii.gz"], fitted(echoes), strict=True):
        written = nibabel.load(tmp_path / name)
        assert_close(written.get_fdata(), values.T.squeeze())
        np.testing.assert_array_equal(written.affine, affine)
    assert "the model has decay, sums" in run("--residual", "residual.nii").stderr
    assert "leave --report out" in run("--report", "report.png").stderr
