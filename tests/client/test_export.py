"""`stillvox export`, and training's use of it to read every format."""

import gzip
import subprocess

import nibabel
import numpy as np
import pytest
from client.images import noise, save, save_cfl
from dicom import scanners

from stillvox_models.exported import find_inputs, read_input
from stillvox_models.noisy.frames import read_frames
from stillvox_models.volumes import read_folder

REAL = noise(7, 5, 3, 2)
COMPLEX = (REAL * np.exp(1j * np.arange(7).reshape(-1, 1, 1, 1))).astype("c8")


@pytest.fixture
def export(bin_dir, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(bin_dir), prepend=":")

    def run(*arguments, status=0):
        command = ["stillvox", "export", *arguments]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == status, done.stderr
        return done.stdout + done.stderr

    return run


def save_mif(path, array):
    kind = "CFloat32LE" if array.dtype.kind == "c" else "Float32LE"
    header = "mrtrix image\ndim: 7,5,3,2\nvox: 1,1,1,1\nlayout: +0,+1,+2,+3\n"
    header += f"datatype: {kind}\nfile: . 256\nEND\n"
    path.write_bytes(header.encode().ljust(256, b"\0") + array.tobytes("F"))


def compress(*paths):
    for path in paths:
        path.with_name(f"{path.name}.gz").write_bytes(gzip.compress(path.read_bytes()))
        path.unlink()


@pytest.mark.parametrize("array", [REAL, COMPLEX], ids=["real", "complex"])
def test_every_format_gives_training_the_same_voxels(export, tmp_path, array):
    for name in "a.nii", "b.nii.gz", "c.img", "d.img.gz", "E.NII.GZ", "F.IMG":
        save(tmp_path / name, array)
    nibabel.Nifti2Image(array, np.eye(4)).to_filename(tmp_path / "g.nii")
    nibabel.Nifti2Pair(array, np.eye(4)).to_filename(tmp_path / "h.img")
    save_mif(tmp_path / "i.mif", array)
    save_mif(tmp_path / "j.mif", array)
    save_cfl(tmp_path / "k", array)
    save_cfl(tmp_path / "l", array)
    compress(tmp_path / "j.mif", tmp_path / "l.cfl")
    names = sorted(path.name for path in tmp_path.iterdir() if ".hdr" not in path.name.lower())
    assert len(names) == 12
    (tmp_path / "._a.nii.gz").write_bytes(b"\0\5\26\7")

    frames = read_frames(tmp_path)
    for name in names:
        volumes = np.stack([frame.voxels for frame in frames if frame.file == name])
        np.testing.assert_array_equal(volumes, array.T, strict=True, err_msg=name)
    clean = read_folder(tmp_path)
    assert list(clean) == names
    expected = array.T[0] / np.float32(np.percentile(abs(array.T[0]), 99.9))
    for name, scan in clean.items():
        np.testing.assert_allclose(scan, expected, rtol=1e-5, strict=True, err_msg=name)


def test_training_reads_a_file_by_its_content(export, tmp_path):
    save(tmp_path / "a.nii", REAL)
    plain = (tmp_path / "a.nii").read_bytes()
    (tmp_path / "b.nii.gz").write_bytes(plain)
    (tmp_path / "c.nii").write_bytes(gzip.compress(plain))
    save_mif(tmp_path / "d.nii", REAL)
    first, *others = read_folder(tmp_path).values()
    np.testing.assert_array_equal(others, [first] * 3)


def test_training_names_a_damaged_file(export, tmp_path):
    save(tmp_path / "a.nii", REAL)
    (tmp_path / "a.nii").write_bytes((tmp_path / "a.nii").read_bytes()[:-9])
    with pytest.raises(SystemExit, match=r"a\.nii cannot be read"):
        read_folder(tmp_path)


def test_a_phase_makes_the_array_complex(export, tmp_path):
    save(tmp_path / "mag.nii", REAL)
    save(tmp_path / "phase.nii", np.angle(COMPLEX))
    assert export("mag.nii", "out", "--phase=phase.nii", "--phase-range=radians") == "out/mag.npy\n"
    np.testing.assert_allclose(np.load(tmp_path / "out/mag.npy"), COMPLEX.T, atol=1e-3)


def test_nothing_is_overwritten_and_a_bad_file_is_named(export, tmp_path):
    save(tmp_path / "a.nii", REAL.astype("i2"))
    export("a.nii", ".")
    save(tmp_path / "a.nii", REAL)
    assert "a.npy exists" in export("a.nii", ".", status=1)
    np.testing.assert_array_equal(np.load(tmp_path / "a.npy"), REAL.astype("i2").T)
    (tmp_path / "b.nii").write_bytes((tmp_path / "a.nii").read_bytes()[:-9])
    assert "b.nii: it is truncated" in export("b.nii", "out", status=1)
    assert "no DICOM MR series" in export(".", "out", status=1)


def test_dicom_series_are_found_and_joined_with_their_phases(export, tmp_path):
    plain, magnitude, phase = (scanners.voxels(2, 3, seed=seed) for seed in range(3))
    phase = (phase.astype(int) * 5 % 4096).astype(np.uint16)
    of_phase = {"ImageType": ["ORIGINAL", "PRIMARY", "P", "ND"], "RescaleSlope": 2}
    sources = scanners.classic_series(plain, series=2, AcquisitionTime="090000")
    sources += scanners.classic_series(magnitude, series=4, AcquisitionTime="100000")
    sources += scanners.classic_series(
        phase, series=5, AcquisitionTime="100000", RescaleIntercept=-4096, **of_phase
    )
    paths = scanners.save(tmp_path / "exam", sources)
    assert find_inputs(tmp_path) == [tmp_path]
    found = read_input(tmp_path)
    assert list(found) == ["series2", "series4"]
    # As dcm2niix does, the rows are turned over.
    np.testing.assert_array_equal(found["series2"][:, :, ::-1], plain)
    joined = magnitude * np.exp(1j * np.pi * (phase / 2048 - 1))
    np.testing.assert_allclose(found["series4"][:, :, ::-1], joined, atol=0.01)

    paths[1].unlink()
    assert "series 2" in export("exam", "out", status=1)
