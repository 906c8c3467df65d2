"""The default model on the bundled scan, with the air left out."""

import subprocess

import nibabel
import numpy as np
import pytest
import torch

import stillvox
from stillvox_models.volumes import add_noise, psnr, read_scan


@pytest.mark.parametrize("noise", ["gaussian", "rician"])
@pytest.mark.parametrize("mask", ["given", "auto"])
def test_the_score_inside_the_mask_stays_within_a_tenth_of_a_decibel(root, server, mask, noise):
    clean = read_scan(root / "samples/colin27_t1w.nii.gz")
    if not torch.cuda.is_available():
        clean = clean[132:172, 85:125, :72]
    noisy = add_noise(clean, 0.05, noise == "rician")
    client = stillvox.Client(server.address)
    result = client.run(
        noisy, ["denoised", "mask"], mask="auto" if mask == "auto" else clean > 0.05
    )
    whole = client.run(noisy)
    denoised, inside = result.maps["denoised"], result.maps["mask"] > 0
    assert 0.2 < inside.mean() < 0.9
    np.testing.assert_array_equal(denoised[~inside], noisy[~inside])
    assert psnr(denoised, clean) > psnr(whole.maps["denoised"], clean) - 0.1
    assert result.sigma == pytest.approx(whole.sigma, rel=0.065)


def test_the_command_line_writes_the_mask_that_it_found(root, bin_dir, server, tmp_path):
    clean = read_scan(root / "samples/colin27_t1w.nii.gz")[140:172, 90:114, :64]
    noisy = add_noise(clean, 0.05, rician=True).T
    nibabel.save(nibabel.Nifti1Image(noisy, np.eye(4)), tmp_path / "in.nii")
    command = [bin_dir / "stillvox", "denoise", "in.nii", "out.nii", "--server", server.address]
    command += ["--mask", "auto", "--map", "mask=mask.nii", "--report", "report.png"]
    subprocess.run(command, cwd=tmp_path, check=True)
    out, mask = (nibabel.load(tmp_path / name).get_fdata() for name in ["out.nii", "mask.nii"])
    assert 0 < mask.mean() < 1
    assert not (out != noisy)[mask == 0].any()
    assert (out != noisy)[mask == 1].mean() > 0.99
