"""Series as scanners wrote them. They are skipped where there is no folder of scans."""

import numpy as np
from client.fake_server import expected
from dicom import peers
from dicom.scanners import source_of
from pydicom import dcmread


def test_dcm2niix_and_dciodvfy_accept_every_result(denoise, fake, data_dir, tmp_path):
    # Less than the source, so that nothing is clamped.
    fake.compute = lambda image: expected(image / 2, 1) if image.dtype.kind != "c" else image / 2
    folders = sorted((data_dir / "dicom").iterdir())
    assert folders
    for folder in folders:
        out = tmp_path / folder.name
        said = denoise(folder, out).stdout
        sources, results = peers.convert(folder, tmp_path), peers.convert(out, tmp_path)
        lost = sources.keys() - results.keys()
        assert all(name.endswith("_ph") and "left out: a phase" in said for name in lost), folder
        for name, result in results.items():
            source = sources[name]
            peers.assert_same_scan(source, result)
            wanted = expected(source.values / 2, 1)
            if "with phase" in said:
                wanted = source.values / (1 if name.endswith("_ph") else 2)
            assert np.abs(result.values - wanted).max() <= 0.51 * source.step, (folder, name)

        paths = (path for path in folder.rglob("*") if path.is_file())
        by_uid = {dcmread(path).SOPInstanceUID: path for path in paths}
        for path in sorted(out.glob("*/*"))[::7]:
            assert peers.errors_in(path) <= peers.errors_in(by_uid[source_of(dcmread(path))]), path
