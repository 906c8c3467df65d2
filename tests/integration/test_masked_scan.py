"""The default model on the bundled scan, with the air left out."""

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
    assert result.sigma == pytest.approx(whole.sigma, rel=0.1)
