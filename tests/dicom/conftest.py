import numpy as np
import pytest
from client.conftest import denoise, fake, nobody, refused  # noqa: F401
from client.fake_server import expected
from dicom import peers
from dicom.scanners import save


@pytest.fixture
def run(denoise, tmp_path):  # noqa: F811
    """Saves datasets in `in`, and denoises that into `out`. Returns all that the command said."""

    def run(datasets, *flags, **options):
        save(tmp_path / "in", datasets)
        done = denoise("in", "out", *flags, **options)
        return done.stdout + done.stderr

    return run


@pytest.fixture
def as_nifti(tmp_path):
    """Checks with dcm2niix that each result is what the fake server makes of its source's NIfTI."""

    def check(source="in"):
        sources = peers.convert(tmp_path / source, tmp_path)
        results = peers.convert(tmp_path / "out", tmp_path)
        assert sources
        assert results.keys() == sources.keys()
        for name, source in sources.items():
            peers.assert_same_scan(source, results[name])
            if not name.endswith("_ADC"):
                error = np.abs(results[name].values - expected(source.values))
                assert error.max() <= 0.501 * source.step, name

    return check
