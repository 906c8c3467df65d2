"""Without --force, `stillvox denoise` replaces only its own results, as it left them."""

import gzip

import nibabel as nib
import numpy as np
import pytest
from client.fake_server import expected
from client.images import load, nifti_bytes, noise, save
from matplotlib.image import imread, imsave

IMAGE = noise(7, 5, 3)


@pytest.fixture(autouse=True)
def scan(tmp_path):
    save(tmp_path / "in.nii", IMAGE)


FOREIGN = {
    "rgb.nii": nifti_bytes(IMAGE, datatype=128),
    "cifti.nii": nifti_bytes(IMAGE, intent_code=3006),
    "analyze.hdr": nifti_bytes(IMAGE, magic=b"")[:348],
    "truncated.nii.gz": gzip.compress(nifti_bytes(IMAGE))[:99],
    "notes.nii": b"stillvox# is no signature",
    "headless.img": IMAGE.tobytes(),
    "headless.cfl": IMAGE.tobytes(),
}


@pytest.mark.parametrize("name", FOREIGN)
def test_a_file_that_stillvox_cannot_read_is_kept(denoise, refused, fake, tmp_path, name):
    (tmp_path / name).write_bytes(FOREIGN[name])
    assert "--force" in refused("in.nii", name)
    assert "--force" in refused("in.nii", "out.nii", "--residual", name)
    assert fake.calls == 0
    denoise("in.nii", name, "--force")
    assert (tmp_path / name).read_bytes() != FOREIGN[name]


@pytest.mark.parametrize("kind", [nib.Nifti1Image, nib.Nifti2Image])
@pytest.mark.parametrize("name", ["out.nii", "out.nii.gz", "out.img", "out.img.gz", "out.cfl"])
def test_a_result_is_replaced_until_another_program_changes_it(
    denoise, refused, tmp_path, kind, name
):
    nib.save(kind(IMAGE, np.eye(4)), tmp_path / "in.nii")
    denoise("in.nii", name)
    denoise("in.nii", name)
    with (gzip.open if name.endswith(".gz") else open)(tmp_path / name, "rb") as file:
        changed = file.read()[:-4] + b"edit"
    (tmp_path / name).write_bytes(gzip.compress(changed) if name.endswith(".gz") else changed)
    assert "not as stillvox wrote it" in refused("in.nii", name)


def test_an_image_that_inherited_a_results_header_is_kept(denoise, refused, tmp_path):
    denoise("in.nii", "out.nii")
    result = nib.load(tmp_path / "out.nii")
    nib.save(nib.Nifti1Image(result.get_fdata() > 50, None, result.header), tmp_path / "roi.nii")
    nib.save(nib.Nifti1Image(result.dataobj, np.eye(4), result.header), tmp_path / "moved.nii")
    for name in ("roi.nii", "moved.nii"):
        assert b"stillvox" in (tmp_path / name).read_bytes()
        assert "--force" in refused("in.nii", name)


def test_only_a_report_replaces_a_picture(denoise, refused, tmp_path):
    for _ in range(2):
        denoise("in.nii", "out.nii", "--report", "report.png")
    imsave(tmp_path / "figure.png", imread(tmp_path / "report.png"))
    assert "figure.png exists" in refused("in.nii", "out.nii", "--report", "figure.png")


def test_an_empty_file_is_replaced_but_not_a_link_to_missing_data(denoise, refused, tmp_path):
    (tmp_path / "made_by_mktemp.nii").touch()
    denoise("in.nii", "made_by_mktemp.nii")
    assert np.array_equal(load(tmp_path / "made_by_mktemp.nii"), expected(IMAGE))
    (tmp_path / "annexed.nii").symlink_to("not/fetched")
    assert "--force" in refused("in.nii", "annexed.nii")
