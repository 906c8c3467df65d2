"""What a user says of the noise, through the command line and the default model."""

import numpy as np
import pytest
from support.scans import SIGMA, brain, complex_noise, head_and_air, magnitude_of, psnr

CLEAN = brain()
NOISY = magnitude_of(CLEAN)
X, Y, Z = np.indices(CLEAN.shape)
# As parallel imaging's: highest in the middle, with a sharp edge where the folds end.
G_FACTOR = 1 + np.exp(-(((X - 20) / 9) ** 2)) * np.where(Y > 15, 1.5, 0.4)
FLOOR_IS_INEXACT = pytest.mark.xfail(
    reason="an estimated sigma is too inexact to take off the floor of several coils", strict=True
)
LEVEL_READS_HIGH = pytest.mark.xfail(reason="a g-factor's level reads a tenth high", strict=True)


def root_sum_of_squares(clean, coils, sigma, draw=0):
    seeds = range(draw * coils, (draw + 1) * coils)
    images = (magnitude_of(clean / np.sqrt(coils), sigma, seed) for seed in seeds)
    return np.sqrt(sum(image**2 for image in images))


@pytest.mark.parametrize(
    ("coils", "given", "bias"),
    [
        *((coils, True, 0.03) for coils in (1, 4, 8, 32)),
        (1, False, 0.03),
        (4, False, 0.09),
        (8, False, 0.13),
        *(pytest.param(coils, False, 0.03, marks=FLOOR_IS_INEXACT) for coils in (4, 32)),
    ],
)
def test_coils_leave_little_bias_at_an_snr_of_2(stillvox_denoise, coils, given, bias):
    dim = np.abs(X - 20) < 12
    clean = np.where(dim, 2 * SIGMA, CLEAN)
    options = {"sigma": SIGMA} if given else {}
    # One draw's noise moves the mean by about 1%.
    images = (root_sum_of_squares(clean, coils, SIGMA, draw) for draw in range(4))
    result = np.mean([stillvox_denoise(image, coils=coils, **options) for image in images], 0)
    assert result[np.abs(X - 20) < 9].mean() == pytest.approx(2 * SIGMA, rel=bias)


@pytest.mark.parametrize("coils", [8, 24])
def test_the_error_of_several_coils_falls_as_one_coils_does(stillvox_denoise, coils):
    clean = head_and_air()

    def gain(count):
        noisy = root_sum_of_squares(clean, count, 0.04)
        result = stillvox_denoise(noisy, coils=count)
        return psnr(result, clean, clean > 0.05) - psnr(noisy, clean, clean > 0.05)

    assert gain(coils) > gain(1) - 1.5


@pytest.mark.parametrize("loss", [0.8, pytest.param(0.5, marks=LEVEL_READS_HIGH)])
def test_a_g_factor_has_its_level_estimated(fp16_denoise, loss):
    sigma = 0.03 * G_FACTOR
    noisy = np.abs(CLEAN + complex_noise(CLEAN.shape, sigma))
    result = fp16_denoise(noisy, g_factor=7 * G_FACTOR, noise_map="applied.nii")
    level = fp16_denoise.read("applied.nii") / sigma
    np.testing.assert_allclose(level, level.mean(), rtol=1e-4)
    assert level.mean() == pytest.approx(1, rel=0.15)
    told = fp16_denoise(noisy, sigma_map=sigma)
    assert psnr(result, CLEAN) > psnr(told, CLEAN) - loss
    np.testing.assert_allclose(
        fp16_denoise(noisy, g_factor=G_FACTOR, sigma=0.03), told, atol=0.02 * SIGMA
    )


def test_a_larger_sigma_scale_removes_more(stillvox_denoise):
    removed, levels = [], []
    for scale in 0.5, 1, 1.5:
        result = stillvox_denoise(NOISY, sigma_scale=scale, noise_map="applied.nii")
        removed.append(np.std(result - NOISY))
        levels.append(stillvox_denoise.read("applied.nii") / scale)
    assert removed[0] < 0.9 * removed[1] and removed[1] < removed[2]
    np.testing.assert_allclose(levels, [levels[1]] * 3, rtol=1e-6)


def test_each_volume_may_have_its_own_sigma(stillvox_denoise):
    volumes = [magnitude_of(CLEAN, sigma) for sigma in (0.02, 0.1)]
    result = stillvox_denoise(np.stack(volumes, -1), sigma="0.02,0.1", frames="separate")
    for index, sigma in enumerate((0.02, 0.1)):
        alone = stillvox_denoise(volumes[index], sigma=sigma)
        np.testing.assert_array_equal(result[..., index], alone)


def test_raw_takes_the_noise_for_gaussian(stillvox_denoise):
    clean = head_and_air()
    noisy = magnitude_of(clean)
    air = clean < 0.02
    assert stillvox_denoise(noisy, "--raw", sigma=SIGMA)[air].mean() == pytest.approx(
        noisy[air].mean(), rel=0.1
    )
    assert stillvox_denoise(noisy, sigma=SIGMA)[air].mean() < 0.5 * noisy[air].mean()


@pytest.mark.parametrize("case", ["magnitude", "varying", "masked", "complex", "coils"])
def test_our_own_noise_map_gives_our_result_again(stillvox_denoise, case):
    image, options = {
        "magnitude": (NOISY, {}),
        "varying": (CLEAN + complex_noise(CLEAN.shape, 0.03 * G_FACTOR).real, {}),
        "masked": (NOISY, {"mask": X + Y < 45}),
        "complex": (CLEAN * np.exp(0.5j * Y) + complex_noise(CLEAN.shape), {}),
        "coils": (root_sum_of_squares(CLEAN, 8, SIGMA), {"coils": 8}),
    }[case]
    first = stillvox_denoise(image, noise_map="own.nii", **options)
    again = stillvox_denoise(image, sigma_map=stillvox_denoise.read("own.nii"), **options)
    np.testing.assert_array_equal(again, first)


@pytest.mark.parametrize(
    ("sigma", "given", "warns"), [(0.002, False, True), (0.002, True, False), (0.03, False, False)]
)
def test_a_very_quiet_scan_gets_a_warning(stillvox_denoise, sigma, given, warns):
    ball = 0.2 + 0.8 * (np.hypot(X - 19, Y - 21) < 12)
    stillvox_denoise(magnitude_of(ball, sigma), **({"sigma": sigma} if given else {}))
    assert ("in.nii: its noise is only 0." in stillvox_denoise.said) == warns
    assert ("warning" in stillvox_denoise.said) == warns
