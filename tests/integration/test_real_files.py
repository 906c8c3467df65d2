"""What real scans do to a denoiser, through the command and the default model."""

import subprocess

import numpy as np
import pytest
from client.images import load, save

SHAPE = (45, 38, 27)
SIGMA = 40


def phantom():
    x, y, z = np.meshgrid(*(np.linspace(-1, 1, n) for n in SHAPE), indexing="ij")
    return 500 + 100 * x + 250 * (
        (x - 0.2) ** 2 + 2 * y * y + z * z < 0.4
    ), x * x + y * y + z * z < 1


CLEAN, INSIDE = phantom()
NOISY = CLEAN + np.random.default_rng(0).normal(0, SIGMA, SHAPE)


@pytest.fixture
def denoise(bin_dir, server, tmp_path):
    def run(image, *flags, server=server, **files):
        """Returns the result, or None after a failure, and what the command printed."""
        for name, array in {"in": image, **files}.items():
            save(tmp_path / f"{name}.nii", array.astype("f4"))
            flags += () if name == "in" else ("--" + name.replace("_", "-"), f"{name}.nii")
        command = [bin_dir / "stillvox", "denoise", "in.nii", "out.nii", "--server", server.address]
        done = subprocess.run([*command, *flags], cwd=tmp_path, capture_output=True, text=True)
        assert (done.returncode == 0) == (tmp_path / "out.nii").exists()
        result = load(tmp_path / "out.nii").copy() if done.returncode == 0 else None
        (tmp_path / "out.nii").unlink(missing_ok=True)
        return result, done.stdout + done.stderr

    return run


def error(result, where=...):
    """As a fraction of the noise."""
    return np.sqrt(np.mean((result - CLEAN)[where] ** 2)) / SIGMA


def sigma_in(said):
    return float(said.split("sigma ")[1].split()[0])


def test_odd_extents_are_denoised_up_to_the_faces(denoise):
    result, said = denoise(NOISY)
    assert sigma_in(said) == pytest.approx(SIGMA, rel=0.08)
    for axis in range(3):
        for end in (0, -1):
            assert error(result, (*[slice(None)] * axis, end)) < 0.6


@pytest.mark.parametrize("offset", [0, -600])
def test_the_result_scales_with_the_input(denoise, fp16_server, offset):
    plain, _ = denoise(NOISY + offset, server=fp16_server)
    assert error(plain - offset) < 0.5
    for scale in (1e-9, 1e6):
        scaled, _ = denoise((NOISY + offset) * scale, server=fp16_server)
        np.testing.assert_allclose(scaled / scale, plain, atol=0.05 * SIGMA)


def test_non_finite_voxels_stay_and_their_neighbours_are_denoised(denoise):
    image = NOISY.copy()
    image[5:40:6, 5:35:6, 9], image[20, 20, 20] = np.nan, -np.inf
    holes = ~np.isfinite(image)
    result, said = denoise(image)
    assert np.array_equal(result[holes], image[holes], equal_nan=True)
    assert np.isfinite(result[~holes]).all() and "31 NaN or infinite voxels" in said
    assert error(result, np.roll(holes, 1, 0) | np.roll(holes, -1, 2)) < 0.6

    result, said = denoise(NOISY, sigma_map=np.where(holes, np.nan, SIGMA))
    assert result is None and "sigma" in said


def test_a_zero_background_stays(denoise):
    result, _ = denoise(NOISY * INSIDE)
    assert not result[~INSIDE].any() and error(result, INSIDE) < 0.6


def test_a_zero_background_does_not_fool_the_estimate(denoise):
    assert sigma_in(denoise(NOISY * INSIDE)[1]) == pytest.approx(SIGMA, rel=0.08)


def test_zero_filling_does_not_fool_the_estimate(denoise):
    kept = [np.abs(np.fft.fftfreq(n)) < 0.25 for n in SHAPE[:2]]
    spectrum = np.fft.fft2(NOISY - CLEAN, axes=(0, 1)) * np.outer(*kept)[..., None]
    noise = np.fft.ifft2(spectrum, axes=(0, 1)).real
    result, said = denoise(CLEAN + noise * SIGMA / noise.std())
    assert sigma_in(said) == pytest.approx(SIGMA, rel=0.1)
    assert -20 * np.log10(error(result)) > 3.31


def test_a_mask_serves_every_volume(denoise):
    series = np.stack([NOISY, 2 * NOISY], axis=-1).astype("f4")
    result, _ = denoise(series, mask=INSIDE)
    assert np.array_equal(result[~INSIDE], series[~INSIDE])
    assert error(result[..., 0], INSIDE) < 0.5 and error(result[..., 1] / 2, INSIDE) < 0.5


def test_a_single_slice_is_denoised(denoise):
    result, _ = denoise(NOISY[..., 13])
    assert result.shape == SHAPE[:2] and np.std(result - CLEAN[..., 13]) < 0.7 * SIGMA
