"""Files through `stillvox denoise`, with nibabel and bart as the independent readers."""

import gzip
import io
import zlib

import nibabel as nib
import numpy as np
import pytest
from client.fake_server import expected
from client.images import (
    bart,
    extension,
    load,
    load_cfl,
    needs_bart,
    nifti_bytes,
    noise,
    save_cfl,
)

IMAGE = noise(7, 5, 3)
PLAIN = nifti_bytes(IMAGE)
# The only fields that a result may differ in. The last two are unused, and carry the signature.
CHANGED = {"datatype", "bitpix", "vox_offset", "scl_slope", "scl_inter", "magic", "eol_check"}
CHANGED |= {"db_name", "unused_str"}


def assert_denoised(source, result):
    before, after = nib.load(source), nib.load(result)
    wanted = expected(np.asarray(before.dataobj))
    np.testing.assert_allclose(np.asarray(after.dataobj), wanted, rtol=1e-6, strict=False)
    assert after.shape == before.shape
    assert after.get_data_dtype().newbyteorder("=") == wanted.dtype
    for field in set(before.header) - CHANGED:
        assert before.header[field].tobytes() == after.header[field].tobytes(), field
    assert after.header.extensions == before.header.extensions


def test_every_file_that_real_tools_wrote(denoise, data_dir, tmp_path):
    files = sorted((data_dir / "formats").iterdir())
    inputs = [path for path in files if ".hdr" not in path.name]
    denoise(*inputs, "--out-dir", ".")
    assert sorted(path.name for path in tmp_path.iterdir()) == [path.name for path in files]
    for path in inputs:
        if path.suffix == ".cfl":
            stem = path.with_suffix("")
            assert np.array_equal(load_cfl(tmp_path / stem.name), expected(load_cfl(stem)))
        else:
            assert_denoised(path, tmp_path / path.name)


def test_random_files_round_trip(denoise, tmp_path):
    rng = np.random.default_rng(7)
    types = ["u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f4", "f8", "c8", "c16"]
    kinds = [nib.Nifti1Image, nib.Nifti2Image, nib.Nifti1Pair, nib.Nifti2Pair]
    names = []
    for i in range(144):
        kind, dtype = kinds[rng.integers(4)], np.dtype(types[i % 12])
        shape = tuple(rng.integers(1, 6, rng.integers(1, 8)))
        voxels = noise(*shape, dtype=dtype) * (1 + 2j if dtype.kind == "c" else 1)
        header = kind.header_class(endianness=rng.choice(["<", ">"]))
        image = kind(voxels, None, header, dtype=dtype)
        turn = nib.affines.from_matvec(np.linalg.qr(rng.normal(size=(3, 3)))[0] * 2, rng.random(3))
        image.header.set_qform(turn, int(rng.integers(3)))
        image.header.set_sform(turn.round(1), int(rng.integers(5)))
        image.header.set_xyzt_units("micron", "msec")
        image.header.set_slope_inter(rng.choice([1, -0.5, 3]), 0 if dtype.kind == "c" else i % 5)
        for _ in range(rng.integers(3)):
            image.header.extensions.append(
                nib.nifti1.Nifti1Extension(6, b"x" * rng.integers(1, 99))
            )
        names.append(f"{i}{kind.valid_exts[0]}{rng.choice(['', '.gz'])}")
        image.to_filename(tmp_path / names[-1])
    denoise(*names, "--out-dir", "out")
    for name in names:
        assert_denoised(tmp_path / name, tmp_path / "out" / name)


def members(data, size):
    """Gzip of many members, each with a file name in its header."""
    stream = io.BytesIO()
    for start in range(0, len(data), size):
        with gzip.GzipFile("n" * 200, "wb", fileobj=stream) as member:
            member.write(data[start : start + size])
    return stream.getvalue()


def with_gap(gap, flag=1):
    head = nifti_bytes(IMAGE, vox_offset=352 + len(gap))[:348]
    return head + bytes([flag, 0, 0, 0]) + gap + PLAIN[352:]


@pytest.mark.parametrize(
    ("name", "contents"),
    [
        ("slope0.nii", nifti_bytes(IMAGE, scl_slope=0, scl_inter=9)),
        ("slope_nan.nii", nifti_bytes(IMAGE, scl_slope=np.nan, scl_inter=np.nan)),
        ("offset0.nii", nifti_bytes(IMAGE, vox_offset=0)),
        ("padded.nii", with_gap(b"junk" * 40, flag=0)),
        ("no_room.nii", with_gap(b"")),
        ("overlong_extension.nii", with_gap(extension(2**30)[:32])),
        ("odd_extension.nii", with_gap(extension(24) + bytes(8))),
        ("UPPER.NII.GZ", gzip.compress(PLAIN)),
        ("members.nii.gz", members(PLAIN, 1) + bytes(100)),
        ("zipped.nii", gzip.compress(PLAIN)),
        ("not_zipped.nii.gz", PLAIN),
        ("no_extension", PLAIN + b"surplus"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.filterwarnings("ignore:Extension size")
def test_unusual_files(denoise, tmp_path, name, contents):
    (tmp_path / name).write_bytes(contents)
    denoise(name, "out.nii")
    assert np.array_equal(
        np.fromfile(tmp_path / "out.nii", "f4")[-IMAGE.size :], expected(IMAGE).ravel("F")
    )
    assert nib.load(tmp_path / "out.nii").shape == IMAGE.shape


def test_a_pipe(denoise, tmp_path):
    denoise("/dev/stdin", "out.nii", input=gzip.compress(PLAIN).decode("latin1"), encoding="latin1")
    assert np.array_equal(load(tmp_path / "out.nii"), expected(IMAGE))


def test_scaling_applies_to_both_parts_of_a_complex_voxel(denoise, fake, tmp_path):
    (tmp_path / "in.nii").write_bytes(
        nifti_bytes(np.full((2, 2), 1 + 2j), scl_slope=3, scl_inter=10)
    )
    denoise("in.nii", "out.nii")
    assert np.all(fake.jobs[0].image == 13 + 16j)


def test_a_large_result_is_one_gzip_member(denoise, tmp_path):
    image = noise(131, 127, 101, dtype="i2")
    (tmp_path / "in.nii.gz").write_bytes(members(nifti_bytes(image), 1000))
    denoise("in.nii.gz", "out.nii.gz")
    inflater = zlib.decompressobj(wbits=31)
    inflated = inflater.decompress((tmp_path / "out.nii.gz").read_bytes())
    assert inflater.eof and not inflater.unused_data
    assert inflated[352:] == expected(image).tobytes("F")


def test_pairs_are_told_apart_by_content(denoise, tmp_path):
    # Both hold raw voxels that begin like gzip.
    image = IMAGE.copy()
    image[0, 0, 0] = np.frombuffer(b"\x1f\x8b\x08\x40", "f4")[0]
    nib.save(nib.Nifti1Pair(image, np.eye(4)), tmp_path / "nifti.hdr")
    save_cfl(tmp_path / "bart", image + 1j)
    denoise("nifti.hdr", "bart.hdr", "--out-dir", "out")
    assert_denoised(tmp_path / "nifti.img", tmp_path / "out/nifti.img")
    assert np.array_equal(load_cfl(tmp_path / "out/bart").squeeze(), expected(image + 1j))


def test_formats_convert(denoise, fake, tmp_path):
    fake.gain = 1
    series = noise(4, 3, 2, 1, 1, 1, 1, 1, 1, 1, 5)
    save_cfl(tmp_path / "real.v2", series)
    denoise("real.v2", "a.nii.gz")
    assert fake.jobs[0].image.dtype == "f4", "a magnitude is not complex, though BART stores it so"
    assert load(tmp_path / "a.nii.gz").dtype == "c8"
    denoise("a.nii.gz", "b.IMG")
    denoise("b.HDR", "c.cfl")
    thrice = expected(expected(expected(series.squeeze(), 1), 1), 1)
    assert np.array_equal(load_cfl(tmp_path / "c").squeeze(), thrice)


@needs_bart
@pytest.mark.parametrize("suffix", ["", ".cfl", ".hdr"])
def test_bart_reads_the_result(denoise, tmp_path, suffix):
    bart("zeros", 6, 6, 1, 5, 2, 1, 3, tmp_path / "zeros")
    bart("noise", "-s", 1, tmp_path / "zeros", tmp_path / "in")
    denoise("in" + suffix, "out" + suffix)
    assert bart("show", "-m", tmp_path / "out") == bart("show", "-m", tmp_path / "in")
    save_cfl(tmp_path / "wanted", expected(load_cfl(tmp_path / "in")))
    assert float(bart("nrmse", tmp_path / "wanted", tmp_path / "out")) == 0


HUGE = nifti_bytes(IMAGE, dim=[3, 30000, 30000, 3000, 1, 1, 1, 1])
ZIPPED = gzip.compress(PLAIN)


@pytest.mark.parametrize(
    ("contents", "words"),
    [
        (b"", "empty"),
        (b"plain text\n" * 100, "not a NIfTI file"),
        (bytes(128) + b"DICM" + bytes(999), "dcm2niix"),
        (PLAIN[:200], "truncated"),
        (PLAIN[:-1], "truncated"),
        (gzip.compress(PLAIN[:-1]), "truncated"),
        (ZIPPED[:-40], "truncated"),
        (ZIPPED[:-2], "truncated"),
        (ZIPPED[:-8] + bytes(8), "wrong checksum"),
        (HUGE, "30000x30000x3000 voxels (10.8 TB)"),
        (gzip.compress(HUGE), "10.8 TB"),
        (nifti_bytes(IMAGE, dim=[7, *[32767] * 7]), "header claims"),
        (nifti_bytes(IMAGE, dim=[3, 7, -5, 3, 1, 1, 1, 1]), "dim[2] is -5"),
        (nifti_bytes(IMAGE, dim=[9, 7, 5, 3, 1, 1, 1, 1]), "9 axes"),
        (nifti_bytes(IMAGE, vox_offset=np.nan), "vox_offset is nan"),
        (nifti_bytes(IMAGE, vox_offset=1e12), "truncated"),
        (nifti_bytes(IMAGE, datatype=128), "RGB"),
        (nifti_bytes(IMAGE, datatype=1536), "datatype 1536"),
        (nifti_bytes(IMAGE, magic=b""), "magic"),
        (nifti_bytes(np.full(3, 1e300)), "beyond float32"),
        (b"# Dimensions\n4 -1 2\n", "'-1'"),
        (b"# Command\nphantom\n", "# Dimensions"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_files_are_named(refused, tmp_path, contents, words):
    (tmp_path / "bad.nii").write_bytes(contents)
    said = refused("bad.nii", "out.nii")
    assert "bad.nii" in said and words in said


def test_bad_pairs_are_named(refused, tmp_path):
    save_cfl(tmp_path / "in", IMAGE)
    for size, words in ((8, "truncated"), (9999, "longer than its header")):
        (tmp_path / "in.cfl").write_bytes(bytes(size))
        assert words in refused("in", "out")
    (tmp_path / "in.img").touch()
    assert "describes in.cfl instead" in refused("in.img", "out")
    (tmp_path / "in.cfl").unlink()
    assert "in.cfl: cannot open" in refused("in.hdr", "out")
    assert "gone.nii: cannot open it: No such file" in refused("gone.nii", "out.nii")
