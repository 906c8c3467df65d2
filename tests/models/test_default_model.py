"""What the default model does to the bundled scan, through the server. Limits are its card's."""

import numpy as np
import pytest
import torch
from scipy import ndimage

import stillvox
from stillvox_models.adaptive.denoiser import AdaptiveDenoiser
from stillvox_models.volumes import add_noise, psnr, read_scan


@pytest.fixture(scope="module")
def colin(root):
    return read_scan(root / "samples/colin27_t1w.nii.gz")


@pytest.fixture(scope="module")
def clean(colin):
    """Brain, skull and some air."""
    return colin[70:110, 85:130, :62]


@pytest.fixture(scope="module")
def client(server):
    return stillvox.Client(server.address)


def test_the_weights_have_the_stated_size(root):
    assert round((root / "models/default/weights.safetensors").stat().st_size / 1e6, 1) == 8.7


TRAILS_VERSION_1 = pytest.mark.xfail(reason="trails version 1", strict=True)


@pytest.mark.parametrize(
    ("version", "sigma", "least"),
    [
        (1, 0.05, 36.8),
        (1, 0.15, 32.1),
        (2, 0.05, 36.8),
        (2, 0.15, 32.0),
        pytest.param(2, 0.15, 32.1, marks=TRAILS_VERSION_1),
    ],
)
def test_the_whole_scan_reaches_its_score(client, colin, version, sigma, least):
    if not torch.cuda.is_available():
        pytest.skip("takes a minute without a GPU")
    result = client.denoise(add_noise(colin, sigma), sigma=sigma, model_version=version)
    assert psnr(result, colin) >= least


@pytest.mark.parametrize("noise", ["gaussian", "rician"])
def test_needs_no_settings(client, clean, noise):
    noisy = add_noise(clean, 0.09, rician=noise == "rician")
    blind = client.run(noisy)
    given = psnr(client.denoise(noisy, sigma=0.09, noise=noise), clean)
    assert blind.noise == noise
    assert blind.sigma == pytest.approx(0.09, rel=0.065)
    assert given > psnr(noisy, clean) + 9
    assert psnr(blind.maps["denoised"], clean) > given - 0.29


@pytest.mark.parametrize(("sign", "offset"), [(-1, 0), (1, -0.5)])
def test_negative_values_cost_little(client, clean, sign, offset):
    noisy = add_noise(clean, 0.05)
    result = client.denoise(sign * noisy + np.float32(offset))
    assert psnr(sign * (result - offset), clean) > psnr(client.denoise(noisy), clean) - 0.39


def test_no_settings_leave_no_noise_in_smooth_anatomy(client, colin):
    clean = colin[66:114, 84:132, 66:114]
    noisy = add_noise(clean, 0.05)
    given = psnr(client.denoise(noisy, sigma=0.05), clean)
    assert psnr(client.denoise(noisy), clean) > given - 0.29


@torch.no_grad()
def test_the_attention_does_work(root, clean):
    """In PyTorch, because the server refuses these weights without it."""
    model, clean = AdaptiveDenoiser.load(root / "models/default"), clean[:24, :24, 28:60]
    noisy = torch.from_numpy(add_noise(clean, 0.05))[None, None]

    def score():
        return psnr(model(noisy, sigma=0.05)[0][0, 0].numpy(), clean)

    with_attention = score()
    for name, parameter in model.named_parameters():
        if ".attention.out." in name:
            parameter.zero_()
    assert score() < with_attention - 0.05


@pytest.mark.parametrize("gain", [1e-30, 1e-6, 1e9, 1e30])
def test_the_result_scales_with_the_input(fp16_server, clean, gain):
    client = stillvox.Client(fp16_server.address)
    noisy = add_noise(clean[:16, :24], 0.05)
    scaled = client.denoise(noisy * np.float32(gain)) / np.float32(gain)
    np.testing.assert_allclose(scaled, client.denoise(noisy), atol=1e-3)


@pytest.mark.parametrize("noise", ["gaussian", "rician"])
def test_a_zeroed_background_stays_zero_and_hides_no_noise(client, colin, noise):
    clean = colin[70:110, 85:130, 40:100]
    inside = np.linalg.norm(np.indices(clean.shape).T - [20, 22, 30], axis=-1).T < 19
    result = client.run(add_noise(clean, 0.05, noise == "rician") * inside, noise=noise)
    assert not result.maps["denoised"][~inside].any()
    assert result.sigma == pytest.approx(0.05, rel=0.065)


def test_quiet_air_does_not_hide_the_noise_in_the_head(client, colin):
    clean = colin[70:110, :64, :64]
    head = ndimage.uniform_filter(clean, 5) > 0.05
    noise = add_noise(0 * clean, 0.02) * np.where(head, 1, 0.05).astype(np.float32)
    maps = client.run(clean + noise, "sigma").maps
    scalp = head & ndimage.binary_dilation(~head, iterations=6)
    # An estimator that trusts the air reads a tenth of it.
    assert 0.016 < np.median(maps["sigma"][scalp]) < 0.024


@pytest.mark.parametrize("value", [0.0, 700.0, -3.0])
def test_a_constant_is_unchanged(client, value):
    image = np.full((17, 20, 22), value, np.float32)
    np.testing.assert_allclose(client.denoise(image), image, rtol=1e-4)


@pytest.mark.parametrize("axis", range(3))
def test_a_single_slice_is_denoised(client, colin, axis):
    clean = np.moveaxis(colin[90:91], 0, axis)
    noisy = add_noise(clean, 0.09)
    assert psnr(client.denoise(noisy), clean) > psnr(noisy, clean) + 6
