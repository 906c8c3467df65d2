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
    "a ripple on a constant": 0.1 + 1e-4 * RANDOM,
    "a fit's wild values": np.exp(12 * RANDOM - 6),
    "a ratio's wild values": np.tan(np.pi * (RANDOM - 0.5)),
}


@pytest.mark.parametrize("sigma", [0.02, 0.05, 0.1])
@pytest.mark.parametrize("background", ROUGH_BACKGROUNDS)
def test_a_rough_background_stays_and_spoils_nothing(stillvox_denoise, background, sigma):
    noisy = magnitude_of(CLEAN, sigma)
    image = np.where(KEPT, noisy, ROUGH_BACKGROUNDS[background]).astype("f4")
    result = stillvox_denoise(image)
    assert "Rician" in stillvox_denoise.said
    assert (result == image)[~KEPT].mean() > 0.95
    assert_unspoiled(result, stillvox_denoise(noisy * KEPT), KEPT & ~RIM, RIM)


@pytest.mark.parametrize("slices", [np.s_[:], np.s_[:1]], ids=["volume", "slice"])
@pytest.mark.parametrize(("low", "high"), [(-0.5, 0.5), (-3, 3), (-1e6, 1e6), (0, 1e3), (0, 1e6)])
def test_loud_air_is_not_taken_for_the_tissues_noise(stillvox_denoise, low, high, slices):
    kept, clean = KEPT[..., slices], CLEAN[..., slices]
    image = np.where(KEPT, NOISY, low + (high - low) * RANDOM)[..., slices]
    result = stillvox_denoise(image, "--not-phase", noise_map="sigma.nii")
    assert np.median(stillvox_denoise.read("sigma.nii")[kept]) == pytest.approx(SIGMA, rel=0.15)
    assert_unspoiled(result, stillvox_denoise(NOISY[..., slices] * kept), kept, clean=clean)


HIDES_THE_MAGNITUDE = pytest.mark.xfail(reason="the noise is taken for Gaussian", strict=True)


@pytest.mark.parametrize(
    ("louder", "loss"), [(1.5, 2), (2.8, 2), pytest.param(1.5, ALLOWED, marks=HIDES_THE_MAGNITUDE)]
)
def test_slightly_louder_air_of_both_signs_costs_little(stillvox_denoise, louder, loss):
    clean, sigma = head_and_air(), 0.1
    head = ndimage.binary_fill_holes(ndimage.uniform_filter(clean, 5) > 0.1)
    noisy, air = magnitude_of(clean, sigma), complex_noise(clean.shape, louder * sigma, 1).real
    result, ordinary = (
        psnr(stillvox_denoise(image), clean, head & (clean > 0.05))
        for image in (np.where(head, noisy, air), noisy)
    )
    assert result > ordinary - loss


def test_the_difference_of_scans_with_quiet_air_has_no_rough_background(stillvox_denoise):
    sigma = np.where(KEPT, 40, 0.4)
    first, second = (magnitude_of(1000 * CLEAN * KEPT, sigma, seed).round() for seed in (0, 1))
    assert stillvox_denoise(first - second)[KEPT].std() < 0.5 * (first - second)[KEPT].std()


def test_salt_and_pepper_costs_no_more_than_ordinary_air(stillvox_denoise):
    result = stillvox_denoise(np.where(KEPT, NOISY, 1.2 * RANDOM))
    assert_unspoiled(result, stillvox_denoise(magnitude_of(CLEAN * KEPT)), KEPT & ~RIM, RIM)
    assert_unspoiled(result, stillvox_denoise(NOISY * KEPT), np.hypot(X - 19, Y - 21) < 12)


def test_a_quiet_scalp_is_no_rough_background(stillvox_denoise):
    image = magnitude_of(head_and_air()[::2, ::2, ::2], 0.003).astype("f4")
    assert (stillvox_denoise(image) == image).mean() < 0.002


def test_noise_that_a_map_tells_of_is_no_rough_background(stillvox_denoise):
    sigma = np.where(KEPT, SIGMA, 100 * SIGMA)
    image = CLEAN + complex_noise(CLEAN.shape, sigma).real
    result = stillvox_denoise(image, sigma_map=sigma)
    assert (result == image.astype("f4"))[~KEPT].mean() < 0.001
    assert psnr(result, CLEAN, ~KEPT) > psnr(image, CLEAN, ~KEPT) + 5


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
