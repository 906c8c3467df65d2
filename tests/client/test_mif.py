"""MRtrix images, with MRtrix's own programs as the other reader and writer, and sidecars."""

import gzip
import shutil
import subprocess

import nibabel as nib
import numpy as np
import pytest
from client.images import load, noise, save

IMAGE = noise(7, 5, 3, 4)
OBLIQUE = nib.affines.from_matvec(
    nib.eulerangles.euler2mat(0.2, -0.1, 0.15) * [1, 2, 3], [10, -20, 5]
)
SIDECARS = {
    ".bval": "0 1000 1000 2000\n",
    ".bvec": "0 0.6 0 0.48\n0 0.8 0.6 0.6\n0 0 0.8 0.64\n",
    ".json": '{"PhaseEncodingDirection": "j-"}\n',
}


@pytest.fixture(autouse=True)
def scan(fake, tmp_path):
    fake.compute = lambda image: image * np.float32(0.5)
    nib.save(nib.Nifti1Image(IMAGE, OBLIQUE), tmp_path / "scan.nii")


@pytest.fixture
def mrtrix(tmp_path):
    if not shutil.which("mrconvert"):
        pytest.skip("MRtrix is not installed")

    def run(command):
        words = [*command.split(), "-quiet", "-force", "-nthreads", "0"]
        done = subprocess.run(words, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run


@pytest.fixture
def upright(mrtrix, tmp_path):
    """The voxels of a file as MRtrix reads them, which must lie on the scan's grid."""

    def read(name):
        mrtrix(f"mrconvert {name} upright.nii -strides 1,2,3,4")
        image = nib.load(tmp_path / "upright.nii", mmap=False)
        assert np.allclose(image.affine, OBLIQUE, atol=1e-4)
        return np.asarray(image.dataobj)

    return read


def add_sidecars(stem):
    for extension, text in SIDECARS.items():
        stem.with_suffix(extension).write_text(text)


def mif_bytes(voxels=bytes(8), **fields):
    fields = {"dim": "2,2,2", "vox": "1,1,1", "layout": "+0,+1,+2", "datatype": "UInt8", **fields}
    lines = "".join(f"{key}: {value}\n" for key, value in {"file": ". 256", **fields}.items())
    return f"mrtrix image\n{lines}END\n".encode().ljust(256, b"\0") + voxels


@pytest.mark.parametrize("strides", ["1,2,3,4", "-1,-2,3,4", "2,3,4,1", "-4,1,-3,-2"])
@pytest.mark.parametrize("kind", ["mif", "mif.gz"])
def test_strides_and_keys_are_kept(denoise, mrtrix, upright, tmp_path, strides, kind):
    add_sidecars(tmp_path / "scan")
    keys = "-fslgrad scan.bvec scan.bval -json_import scan.json"
    mrtrix(f"mrconvert scan.nii in.{kind} -strides {strides} {keys}")
    denoise(f"in.{kind}", f"out.{kind}", "--residual", "residual.nii")
    assert np.array_equal(upright(f"out.{kind}"), IMAGE / 2)
    assert np.allclose(upright("residual.nii"), IMAGE / 2)
    facts = "-size -spacing -strides -transform -dwgrad -petable -property command_history"
    assert mrtrix(f"mrinfo out.{kind} {facts}") == mrtrix(f"mrinfo in.{kind} {facts}")


@pytest.mark.parametrize(
    "options",
    ["int8", "uint16le", "int16be -scaling 3,0.25", "uint32", "int64", "float64be", "cfloat32"],
)
def test_datatypes_and_scaling(denoise, fake, mrtrix, upright, options):
    fake.compute = lambda image: image.astype("f4")
    mrtrix(f"mrconvert scan.nii in.mif -strides 2,3,4,1 -datatype {options}")
    denoise("in.mif", "same.mif", "--type", "same")
    denoise("in.mif", "float.mif")
    assert np.abs(upright("float.mif") - IMAGE).max() <= 0.5
    assert np.array_equal(upright("same.mif"), upright("in.mif"))
    assert np.array_equal(upright("float.mif"), upright("in.mif"))


def test_floats_are_not_scaled(denoise, mrtrix, tmp_path):
    voxels = np.arange(8, dtype="f4").tobytes()
    (tmp_path / "in.mif").write_bytes(mif_bytes(voxels, datatype="Float32LE", scaling="1,4"))
    denoise("in.mif", "out.mif", "--type", "same")
    before, after = (np.loadtxt(mrtrix(f"mrdump {n}.mif").split()) for n in ("in", "out"))
    assert np.array_equal(after, before / 2)


def test_a_mask_of_bits_with_other_strides(denoise, fake, mrtrix, tmp_path):
    mask = (IMAGE[..., 0] > 50).astype("u1")
    nib.save(nib.Nifti1Image(mask, OBLIQUE), tmp_path / "mask.nii")
    mrtrix("mrconvert mask.nii mask.mif -datatype bit -strides -3,1,-2")
    mrtrix("mrconvert scan.nii in.mif -strides 2,3,4,1")
    for name in ("scan.nii", "in.mif"):
        denoise(name, "out.mif", "--mask", "mask.mif")
        assert np.array_equal(fake.jobs[-1].mask[..., 0], mask)


@pytest.mark.parametrize(("source", "result"), [("in.nii", "out.mif"), ("in.mif", "out.nii.gz")])
def test_gradients_point_the_same_way_in_the_other_format(
    denoise, mrtrix, upright, tmp_path, source, result
):
    mrtrix(f"mrconvert scan.nii {source} -strides -3,1,-2,4 -vox 1,2,3,2.5")
    add_sidecars(tmp_path / "in")
    said = denoise(source, result).stderr
    assert np.array_equal(upright(result), IMAGE / 2)
    assert float(mrtrix(f"mrinfo {result} -spacing").split()[3]) == 2.5
    before, after = (
        np.loadtxt(mrtrix(f"mrinfo {name} -fslgrad {stem}.bvec {stem}.bval -dwgrad").splitlines())
        for name, stem in ((source, "in"), (result, "out"))
    )
    assert np.allclose(before, after, atol=1e-4)
    assert ("in.json is not copied" in said) == (source == "in.mif")
    assert (tmp_path / "out.json").exists() == (source == "in.nii")


def test_any_layout_is_read_as_numpy_lays_it_out(denoise, tmp_path):
    rng = np.random.default_rng(0)
    images = {}
    for number in range(60):
        shape = rng.integers(1, 5, rng.integers(3, 7))
        image = rng.integers(0, 1000, shape).astype("u2")
        ranks, flipped = rng.permutation(len(shape)), rng.random(len(shape)) < 0.4
        stored = np.flip(image, tuple(np.flatnonzero(flipped))).transpose(np.argsort(ranks))
        layout = ",".join(f"{'+-'[int(f)]}{r}" for f, r in zip(flipped, ranks, strict=True))
        fields = {"dim": ",".join(map(str, shape)), "layout": layout, "datatype": "uint16"}
        (tmp_path / f"{number}.mif").write_bytes(mif_bytes(stored.tobytes("F"), **fields))
        images[f"{number}.mif"] = image, stored
    denoise(*images, "-o", "out", "--residual", "{}.nii", "--not-phase")
    for name, (image, stored) in images.items():
        half = (stored / 2).astype("f4").tobytes("F")
        assert (tmp_path / "out" / name).read_bytes().endswith(half)
        residual = nib.as_closest_canonical(nib.load((tmp_path / name).with_suffix(".nii")))
        assert np.array_equal(np.squeeze(residual.dataobj), image.squeeze() / 2)


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (mif_bytes()[:40], "no END"),
        (gzip.compress(b"mrtrix image\n" + bytes(5 << 20)), "no END within 4 MiB"),
        (mif_bytes(bytes(7)), "truncated"),
        (mif_bytes(dim="99999,99999,99999"), "truncated"),
        (mif_bytes(dim="2,0,2"), "'dim' is '2,0,2'"),
        (mif_bytes(vox=""), "no 'vox'"),
        (mif_bytes(layout="+0,-0,+2"), "'layout'"),
        (mif_bytes(datatype="Float16"), "'datatype' is 'Float16'"),
        (mif_bytes(transform="1,0,0,0"), "'transform'"),
        (mif_bytes(file=". 20"), "'file' is '. 20'"),
        (mif_bytes(file="in.dat 0"), ".mih"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_header_is_named(refused, tmp_path, contents, cause):
    (tmp_path / "in.mif").write_bytes(contents)
    assert cause in refused("in.mif", "out.mif")


def test_a_result_is_replaced_but_not_what_mrtrix_made_of_it(denoise, refused, mrtrix):
    for _ in range(2):
        denoise("scan.nii", "out.mif.gz")
    mrtrix("mrconvert out.mif.gz derived.mif")
    assert "--force" in refused("scan.nii", "derived.mif")


def test_a_gradient_table_that_stays_behind_is_told(denoise, tmp_path):
    (tmp_path / "in.mif").write_bytes(mif_bytes(dw_scheme="0,0,1,1000"))
    assert "cannot hold the gradient" in denoise("in.mif", "out.nii").stderr
    assert load(tmp_path / "out.nii").shape == (2, 2, 2)
    assert denoise("in.mif", "out.mif").stderr == ""


def test_sidecars_follow_the_result(denoise, refused, tmp_path):
    add_sidecars(tmp_path / "scan")
    denoise("scan.nii", "scan.mif")
    for _ in range(2):
        denoise("scan.nii", "scan.mif", "-o", "all")
        denoise("scan.nii", "out.nii.gz", "--residual", "residual.nii")
    for stem in ("scan", "all/scan", "out"):
        assert {each: (tmp_path / (stem + each)).read_text() for each in SIDECARS} == SIDECARS
    assert not (tmp_path / "residual.json").exists()

    (tmp_path / "out.bvec").write_text("rotated")
    assert "out.bvec exists, and differs from scan.bvec" in refused("scan.nii", "out.nii.gz")
    denoise("scan.nii", "out.nii.gz", "--force")
    assert (tmp_path / "out.bvec").read_text() == SIDECARS[".bvec"]


def test_a_phase_keeps_its_own_sidecar(denoise, tmp_path):
    for name in ("mag", "phase"):
        save(tmp_path / f"{name}.nii", IMAGE / 100)
        (tmp_path / f"{name}.json").write_text(name)
    denoise("mag.nii", "out.nii", "--phase", "phase.nii", "--phase-range", "radians")
    assert [(tmp_path / n).read_text() for n in ("out.json", "out_phase.json")] == ["mag", "phase"]
