"""`--type` with an integer keeps the image, or says what it loses."""

import nibabel as nib
import numpy as np
import pytest
from client.images import load, nifti_bytes, noise, save

STORED = noise(20, 20, 10, dtype="i2") * 20


@pytest.fixture(autouse=True)
def identity(fake):
    fake.compute = lambda image: image.astype("f4")


@pytest.mark.parametrize("dtype", ["uint8", "int16", "uint16", "int32"])
@pytest.mark.parametrize("slope", [1e-7, 5e-4, 3e6])
def test_values_beyond_the_type_get_a_slope(denoise, tmp_path, dtype, slope):
    (tmp_path / "in.nii").write_bytes(nifti_bytes(STORED, scl_slope=slope, scl_inter=0))
    # The fake server reports this sigma as the one applied.
    said = denoise("in.nii", "out.nii", "--type", dtype, "--sigma", 20 * slope).stderr
    result = nib.load(tmp_path / "out.nii")
    step = max(1 / np.iinfo(dtype).max, 1e-6) * STORED.max()
    assert result.get_data_dtype() == dtype and "with a scale of" in said
    assert np.abs(result.get_fdata() / slope - STORED).max() < 0.51 * step
    assert not result.get_fdata()[STORED == 0].any()


def test_values_that_fit_are_rounded_and_get_no_slope(denoise, tmp_path):
    save(tmp_path / "in.nii", STORED + np.float32(0.6))
    assert denoise("in.nii", "out.nii", "--type", "int16").stderr == ""
    assert load(tmp_path / "out.nii").dtype == "i2"
    assert np.array_equal(load(tmp_path / "out.nii"), STORED + 1)


@pytest.mark.parametrize("dtype", ["int16", "uint16", "int32"])
def test_wild_voxels_are_clamped_and_counted(denoise, tmp_path, dtype):
    image = STORED.astype("f4")
    image[:5, 0, 0] = [1e30, np.inf, -np.inf, np.nan, np.nan]
    save(tmp_path / "in.nii", image)
    done = denoise("in.nii", "out.nii", "--type", dtype)
    stored = nib.load(tmp_path / "out.nii").dataobj.get_unscaled()
    limits = np.iinfo(dtype)
    assert [*stored[:5, 0, 0]] == [limits.max, limits.max, limits.min, 0, 0]
    assert np.abs(load(tmp_path / "out.nii") - image)[5:].max() <= 1
    assert "3 of 4000 voxels were clamped" in done.stderr and "2 NaN voxels" in done.stderr
    assert "4 NaN or infinite voxels" in done.stdout


def test_negative_values_in_an_unsigned_type_are_counted(denoise, tmp_path):
    save(tmp_path / "in.nii", STORED - 500)
    said = denoise("in.nii", "out.nii", "--type", "uint16").stderr
    assert f"{(STORED < 500).sum()} of 4000 voxels were clamped" in said


def test_type_same_keeps_the_scaling(denoise, fake, tmp_path):
    fake.compute = None
    stored = np.array([10, 20, 32000], "i2")
    (tmp_path / "in.nii").write_bytes(nifti_bytes(stored, scl_slope=0.5, scl_inter=2))
    assert "1 of 3 voxels were clamped" in denoise("in.nii", "out.nii", "--type", "same").stderr
    result = nib.load(tmp_path / "out.nii").dataobj
    assert ([*result.get_unscaled()], result.slope, result.inter) == ([17, 34, 32767], 0.5, 2)
