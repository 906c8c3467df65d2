"""One part of an image cannot spoil another: the command line and the default model."""

import numpy as np
import pytest
from scipy import ndimage
from support.protocol import Connection, chunks, header
from support.scans import SIGMA, brain, complex_noise, head_and_air, magnitude_of, psnr

CLEAN = brain()
NOISY = magnitude_of(CLEAN)
X, Y, Z = np.indices(CLEAN.shape)
KEPT = np.hypot(X - 19, Y - 21) < 16
RIM = KEPT & (np.hypot(X - 19, Y - 21) > 13)
RANDOM = np.random.default_rng(1).random(CLEAN.shape)
# In dB of PSNR, against the result of the ordinary image.
ALLOWED = 1.5


def assert_unspoiled(result, ordinary, *regions, clean=CLEAN):
    for region in regions:
        assert psnr(result, clean, region) > psnr(ordinary, clean, region) - ALLOWED


@pytest.mark.parametrize("value", [0.004, 0.6, -1, 1e4, np.nan])
def test_a_flat_background_stays_and_spoils_nothing(stillvox_denoise, value):
    result = stillvox_denoise(np.where(KEPT, NOISY, value))
    assert_unspoiled(result, stillvox_denoise(NOISY * KEPT), KEPT, RIM)
    np.testing.assert_array_equal(result[~KEPT], np.float32(value))


ROUGH_BACKGROUNDS = {
    "rounding errors": 1e-6 * (RANDOM - 0.5),
    "salt and pepper": 1.2 * RANDOM,
    "a fit's wild values": np.exp(12 * RANDOM - 6),
    "a ratio's wild values": np.tan(np.pi * (RANDOM - 0.5)),
}


@pytest.mark.parametrize("background", ROUGH_BACKGROUNDS)
def test_a_rough_background_costs_only_the_tissue_beside_it(stillvox_denoise, background):
    result = stillvox_denoise(np.where(KEPT, NOISY, ROUGH_BACKGROUNDS[background]))
    assert_unspoiled(result, stillvox_denoise(NOISY * KEPT), np.hypot(X - 19, Y - 21) < 12)
    assert psnr(result, CLEAN, RIM) > psnr(NOISY, CLEAN, RIM) + 4


@pytest.mark.xfail(reason="the nearest three voxels lose up to 7.2 dB", strict=True)
def test_a_rough_background_spares_the_tissue_beside_it(stillvox_denoise):
    result = stillvox_denoise(np.where(KEPT, NOISY, ROUGH_BACKGROUNDS["a fit's wild values"]))
    assert_unspoiled(result, stillvox_denoise(NOISY * KEPT), RIM)


def test_a_standardised_image_is_denoised_like_the_original(stillvox_denoise):
    image = NOISY * KEPT
    result = stillvox_denoise((image - image.mean()) / image.std()) * image.std() + image.mean()
    assert_unspoiled(result, stillvox_denoise(image), KEPT, RIM)


@pytest.mark.parametrize("share", [0.1, 0.4])
def test_saturation_does_not_spoil_the_rest(stillvox_denoise, share):
    """A surface coil's bright side reaches the top of the range."""
    clean = CLEAN * np.exp(X / 25)
    noisy, top = magnitude_of(clean), np.quantile(clean, 1 - share)
    result = stillvox_denoise(np.minimum(noisy, top))
    assert_unspoiled(result, stillvox_denoise(noisy), clean < top - 3 * SIGMA, clean=clean)


@pytest.mark.parametrize("height", [30, 1e4, 1e12, -1e3])
def test_outliers_spoil_neither_their_neighbours_nor_the_rest(stillvox_denoise, height):
    spikes = np.zeros(CLEAN.shape, bool)
    spikes[9, 12, 8] = spikes[27, 25:27, 19] = True
    near = ndimage.binary_dilation(spikes, np.ones((5, 5, 5)))
    result = stillvox_denoise(np.where(spikes, height, NOISY))
    assert_unspoiled(result, stillvox_denoise(NOISY), ~near)
    assert psnr(result, CLEAN, near & ~spikes) > psnr(NOISY, CLEAN, near & ~spikes)
    np.testing.assert_allclose(result[spikes], height, rtol=0.05)


@pytest.mark.parametrize("value", [-1e-5, -2])
def test_a_stray_negative_voxel_leaves_the_noise_rician(stillvox_denoise, value):
    clean = head_and_air()
    noisy = magnitude_of(clean, 0.12)
    ordinary = stillvox_denoise(noisy)
    noisy[1, 2, 3] = value
    result = stillvox_denoise(noisy)
    assert "Rician" in stillvox_denoise.said
    assert_unspoiled(result, ordinary, clean > 0.05, clean=clean)


def test_a_noise_map_may_be_zero_outside_the_brain(stillvox_denoise):
    result = stillvox_denoise(NOISY, sigma_map=SIGMA * KEPT)
    assert_unspoiled(result, stillvox_denoise(NOISY, sigma=SIGMA), KEPT)
    assert_unspoiled(result, stillvox_denoise(NOISY * KEPT, sigma=SIGMA), RIM)
    np.testing.assert_array_equal(result[~KEPT], NOISY[~KEPT].astype("f4"))


@pytest.mark.parametrize("is_complex", [False, True])
def test_what_a_mask_leaves_out_has_no_effect_inside(stillvox_denoise, is_complex):
    image = CLEAN * np.exp(0.3j * X) + complex_noise(CLEAN.shape) if is_complex else NOISY
    expected = stillvox_denoise(image, mask=KEPT)[KEPT]
    for outside in 0, np.nan, 1e6 * (RANDOM - 0.7):
        result = stillvox_denoise(np.where(KEPT, image, outside), mask=KEPT)
        np.testing.assert_array_equal(result[KEPT], expected)


def test_output_starts_before_the_last_byte_has_arrived(server):
    series = np.stack([NOISY, NOISY]).astype("f4")[:, None]
    first, last = chunks(series, series.nbytes - 4)
    stream = Connection(server.address).open(header(series), first)
    assert stream.read(lambda answer: answer.data).data
    result = stream.send(last).close().read().output()
    np.testing.assert_array_equal(result[0], result[1])
