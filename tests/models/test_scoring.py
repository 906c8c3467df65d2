"""The inputs of scripts/score have the noise that they claim."""

import nibabel
import numpy as np
import pytest

import stillvox
from stillvox_models import scanner_noise
from stillvox_models.acquisitions import simulate
from stillvox_models.repeats import read_listing, read_repeats


def test_a_simulated_acquisition_has_its_sigma_and_its_spectrum():
    scans = list(simulate("flat", np.ones((32, 64, 64), np.float32)))
    assert sum(scan.power is not None for scan in scans) >= 8
    for scan in scans:
        noise = scan.noisy - scan.reference
        assert (noise / scan.sigma).std() == pytest.approx(1, abs=0.04), scan.name
        if scan.power is not None:
            measured = np.fft.ifftn(np.abs(np.fft.fftn(noise)) ** 2).real / noise.size
            claimed = np.fft.ifftn(scan.power).real
            assert np.abs(measured - claimed)[:3, :3, :3].max() < 0.06 * scan.sigma**2, scan.name


@pytest.fixture
def listing(tmp_path):
    series = 100 + 5 * np.random.default_rng(0).standard_normal((40, 12, 40, 6))
    series[..., 0] = 1000
    nibabel.Nifti1Image(series.astype(np.float32), np.eye(4)).to_filename(tmp_path / "flat.nii")
    (tmp_path / "list.tsv").write_text("file\tframes\nflat.nii\t1,2,3,4,5\n")
    return tmp_path / "list.tsv"


def test_a_gain_on_repeats_allows_for_the_noise_of_the_reference(listing):
    scan = read_repeats(*read_listing(listing)[0])
    truth = scan.reference.mean()
    assert scan.noisy.shape == (12, 40, 40)
    # The least steady fifth is left out, and with it some of the noise.
    assert 0.045 < np.sqrt(scan.power.mean()) / truth < 0.05
    assert scan.gain(scan.noisy) == 0
    # Half of the noise is 6 dB, of which the allowance forgoes a little.
    assert 5 < scan.gain((scan.noisy + truth) / 2) < 6


@pytest.mark.parametrize("frames", [[1], [1, 1], [1, 6]])
def test_repeats_that_the_file_does_not_have_are_refused(listing, frames):
    with pytest.raises(SystemExit, match="has 6 volumes"):
        read_repeats(listing.with_name("flat.nii"), frames)


def test_a_served_model_is_judged_on_each_kind_of_noise(server, listing, monkeypatch):
    monkeypatch.setattr(scanner_noise, "cached_gain", lambda _scan: 50)
    client, flat = stillvox.Client(server.address), np.ones((16, 20, 20), np.float32)
    lead, least = scanner_noise.real(client, [read_repeats(*read_listing(listing)[0])])
    assert least.holds and not lead.holds and lead.figure == pytest.approx(least.figure - 50)
    loss, miss, lead = scanner_noise.simulated(client, [next(simulate("flat", flat))])
    assert abs(loss.figure) < 3 and miss.holds and not lead.holds
