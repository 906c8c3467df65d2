"""What is no scan, what is incomplete, and what is damaged."""

import os
import re
import resource
import shutil
import struct

import numpy as np
import pytest
from client.fake_server import refuse
from dicom.scanners import (
    AXIAL,
    CORONAL,
    SAGITTAL,
    classic,
    classic_series,
    enhanced,
    frame,
    grid,
    image,
    mosaic,
    results_of,
    save,
    update,
    voxels,
)
from dicom.syntaxes import transcode
from pydicom import uid
from pydicom.fileset import FileSet


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in files}


def line_with(text, said):
    (line,) = (line for line in said.splitlines() if text in line)
    return line


def test_what_is_no_scan_is_listed_with_the_reason(run, fake, tmp_path):
    def typed(*values):
        return classic(voxels(2), ImageType=list(values))

    colour = {"SamplesPerPixel": 3, "PhotometricInterpretation": "RGB"}
    planes = [classic(voxels(3), each)[:] for each in (AXIAL, CORONAL, SAGITTAL)]
    others = [
        ("a localiser", classic(voxels(5), SeriesDescription="AAHead_Scout_64ch")),
        ("a localiser", classic(voxels(5), SeriesDescription="3-Plane Loc")),
        ("a localiser", typed("ORIGINAL", "PRIMARY", "LOCALIZER")),
        ("a localiser", [dataset for plane in planes for dataset in plane]),
        ("map", typed("DERIVED", "PRIMARY", "DIFFUSION", "ADC", "ND")),
        ("map", typed("ORIGINAL", "PRIMARY", "T2 MAP", "T2", "UNSPECIFIED")),
        ("map", typed("ORIGINAL", "PRIMARY", "VELOCITY MAP", "P", "PCA")),
        ("map", typed("DERIVED", "PRIMARY", "DIXON", "FAT_FRACTION")),
        ("map", classic(voxels(2), RescaleType="Hz")),
        ("trace", typed("DERIVED", "PRIMARY", "DIFFUSION", "TRACEW")),
        ("projection", typed("ORIGINAL", "PRIMARY", "PROJECTION IMAGE", "M", "FFE")),
        ("reformat", typed("DERIVED", "SECONDARY", "MPR")),
        ("--derived", typed("DERIVED", "SECONDARY", "OTHER")),
        ("a phase", typed("ORIGINAL", "PRIMARY", "P", "ND")),
        ("RGB", classic(voxels(2), **colour)),
        ("secondary capture", classic(voxels(2), SOPClassUID=uid.SecondaryCaptureImageStorage)),
        ("not an MR image", classic(voxels(2), SOPClassUID=uid.CTImageStorage, Modality="CT")),
        ("report", [image(voxels(), SOPClassUID=uid.EnhancedSRStorage, Modality="SR")]),
        ("no position", classic(voxels(2), ImagePositionPatient=None)),
        ("number of slices", [mosaic(voxels(3), csa={"NumberOfImagesInMosaic": []})]),
    ]
    scan = classic(voxels(3), SeriesDescription="t2 block")
    for number, (_, datasets) in enumerate(others, 2):
        for dataset in datasets:
            update(dataset, SeriesNumber=number, SeriesInstanceUID=f"2.25.70{number}")
    directory = FileSet()
    directory.add(scan[0])
    directory.write(tmp_path / "in")
    (tmp_path / "in/README.txt").write_text("Exported for research.\n")
    (tmp_path / "in/._IM0.dcm").write_bytes(b"\0\5\26\7" + bytes(4000))
    (tmp_path / "in/loop").symlink_to(".")
    os.mkfifo(tmp_path / "in/pipe")

    said = run(scan[1:] + [dataset for _, datasets in others for dataset in datasets])
    for number, (reason, _) in enumerate(others, 2):
        assert reason in line_with(f"series {number} ", said).split(": left out: ")[1]
    assert "left out" in line_with("in/DICOMDIR", said)
    assert "not DICOM" in line_with("in/README.txt", said)
    assert len(fake.jobs) == 1
    results_of(scan, tmp_path / "out")


def test_a_functional_localiser_is_a_scan(run, fake):
    run(
        [
            mosaic(volume, t + 1, SeriesDescription="face_localizer")
            for t, volume in enumerate(voxels(6, 3))
        ]
    )
    assert fake.jobs[0].image.shape[-1] == 6


def test_derived_images_are_taken_on_request_but_never_our_own(run, denoise, fake):
    run(classic(voxels(2), ImageType=["DERIVED", "SECONDARY", "OTHER"]), "--derived")
    done = denoise("out", "again", "--derived", status=1)
    assert "already denoised" in done.stdout
    assert "no DICOM MR series" in done.stderr
    assert len(fake.jobs) == 1


def without(datasets, *indices):
    return [dataset for i, dataset in enumerate(datasets) if i not in indices]


def timed(volumes):
    return classic_series(volumes, lambda i: {"TemporalPositionIdentifier": i + 1})


INCOMPLETE = {
    "one": lambda: without(classic(voxels(6)), 3),
    "two together": lambda: without(classic(voxels(6)), 2, 3),
    "one of four": lambda: without(classic(voxels(4), SpacingBetweenSlices=None), 1),
    "one of three": lambda: without(classic(voxels(3)), 1),
    "every other": lambda: classic(voxels(7))[::2],
    "renumbered": lambda: classic(voxels(4), places=(0, 1, 3, 4)),
    "in one volume": lambda: without(timed(voxels(3, 4)), 5),
    "the last of all": lambda: timed(voxels(3, 4))[:-1],
    "another time point in each": lambda: without(timed(voxels(4, 2)), 4, 7),
    "another echo in each": lambda: without(
        classic_series(voxels(2, 2), lambda i: {"EchoTime": 5 + 5 * i}), 0, 3
    ),
    "two images of one slice": lambda: classic(voxels(4), places=(0, 1, 1, 2)),
    "a frame": lambda: [enhanced(voxels(4), [frame(i) for i in (0, 1, 3, 4)])],
    "a tile": lambda: [grid(voxels(4), places=(0, 1, 3, 4))],
}


@pytest.mark.parametrize("case", INCOMPLETE)
def test_a_series_with_a_missing_slice_is_refused(run, fake, tmp_path, case):
    whole = classic(voxels(3), series=2)
    said = line_with("error", run(INCOMPLETE[case]() + whole, status=1))
    assert re.search(r"series 1 .* missing.*in/IM\d", said)
    assert len(fake.jobs) == 1
    results_of(whole, tmp_path / "out")


def test_uneven_slices_are_not_stacked_across_the_change(run, fake):
    said = run(classic(voxels(8), places=(0, 1, 2, 4.5, 5.5, 6.5, 7.5, 11.1)))
    assert "unevenly spaced" in line_with("warning", said)
    assert [job.image.shape[2] for job in fake.jobs] == [3, 4, 1]


def test_missing_outer_slices_are_told_where_the_header_counts_them(run):
    assert "3 of the 4 slices" in run(classic(voxels(4), ImagesInAcquisition=4)[:3])


def test_a_copy_of_a_file_is_left_out(denoise, fake, tmp_path):
    sources = classic(voxels(4))
    paths = save(tmp_path / "in", sources)
    transcode(shutil.copy(paths[1], tmp_path / "in/copy"), "rle")
    save(tmp_path / "in/resent", [update(classic(voxels(4))[2], SOPInstanceUID="2.25.5")])
    assert "1 more file): left out: a duplicate" in denoise("in", "out").stdout
    assert fake.jobs[0].image.shape == (16, 12, 4, 1, 1)
    results_of(sources, tmp_path / "out")


def nest(data):
    """Ends the file with sequences that are 100,000 deep."""
    opening = struct.pack(
        "<HH2sHIHHI", 0x40, 0xA730, b"SQ", 0, 2**32 - 1, 0xFFFE, 0xE000, 2**32 - 1
    )
    return data[: data.index(b"\xe0\x7f\x10\0")] + opening * 100_000


def with_rows(rows):
    old = b"\x28\0\x10\0US\2\0"
    return lambda data: data.replace(old + b"\x0c\0", old + struct.pack("<H", rows))


def overwrite(mark, offset, new):
    def change(data):
        at = data.rindex(mark) + offset
        return data[:at] + new + data[at + len(new) :]

    return change


ITEM = b"\xfe\xff\0\xe0"
DAMAGE = {
    "empty": ("explicit", lambda data: b""),
    "only the preamble": ("explicit", lambda data: data[:132]),
    "cut in the header": ("explicit", lambda data: data[:700]),
    "cut before the pixels": ("explicit", lambda data: data[: data.index(b"\xe0\x7f\x10\0")]),
    "cut in the pixels": ("explicit", lambda data: data[:-10]),
    "noise": ("explicit", lambda data: data[:132] + np.random.default_rng(0).bytes(999)),
    "nested": ("explicit", nest),
    "too many rows": ("explicit", with_rows(60000)),
    "too few rows": ("explicit", with_rows(6)),
    "no rows": ("explicit", with_rows(0)),
    "rle rows": ("rle", with_rows(13)),
    "rle offset": ("rle", overwrite(ITEM, 16, b"\xff\xff\xff\x0f")),
    "jpeg rows": ("jpeg-lossless", with_rows(13)),
    "jpeg marker": ("jpeg-lossless", overwrite(b"\xff\xc3", 0, b"\xff\0")),
    "jpeg ends early": ("jpeg-lossless", overwrite(b"\xff\xda", 60, b"\xff\xd9")),
    "jpeg-ls data": ("jpeg-ls", overwrite(b"\xff\xda", 60, bytes(90))),
    "jpeg-2000 rows": ("jpeg-2000", with_rows(13)),
    "jpeg-2000 header": ("jpeg-2000", overwrite(b"\xff\x52", 0, bytes(8))),
    "cut in a fragment": ("jpeg-2000", lambda data: data[:-40]),
}


@pytest.mark.parametrize("case", DAMAGE)
def test_a_damaged_file_is_named_and_spoils_only_its_series(denoise, tmp_path, case):
    syntax, damage = DAMAGE[case]
    whole = classic(voxels(3), series=2)
    victim = save(tmp_path / "in", classic(voxels(4)) + whole)[1]
    transcode(victim, syntax)
    victim.write_bytes(damage(victim.read_bytes()))
    before = contents(tmp_path / "in")
    assert f"in/{victim.name}: it" in denoise("in", "out", status=1).stderr
    assert contents(tmp_path / "in") == before
    results_of(whole, tmp_path / "out")
    assert len(list((tmp_path / "out").iterdir())) == 1


@pytest.mark.parametrize(
    "syntax", ["explicit", "implicit", "rle", "jpeg-lossless", "jpeg-ls", "jpeg-2000"]
)
def test_random_damage_never_ends_the_program(denoise, fake, tmp_path, syntax):
    fake.compute = lambda image: image.astype(np.float32)
    rng = np.random.default_rng(0)
    seeds = [
        image(voxels()),
        mosaic(voxels(3)),
        grid(voxels(3)),
        enhanced(voxels(2), [frame(0), frame(1)]),
    ]
    paths = save(
        tmp_path / "seeds", [update(each, SeriesInstanceUID="2.25.70000") for each in seeds]
    )
    for path in paths:
        transcode(path, syntax)
    (tmp_path / "in").mkdir()
    for i in range(int(os.environ.get("STILLVOX_DICOM_MUTANTS", "100"))):
        data = paths[i % 4].read_bytes().replace(b"2.25.70000", b"2.25.7%04d" % i)
        data = np.frombuffer(data, np.uint8).copy()
        data[rng.integers(132, len(data), 3)] = rng.choice([0, 255, rng.integers(256)], 3)
        (tmp_path / f"in/{i}").write_bytes(data)
    done = denoise("in", "out", status=1, errors="replace")
    assert "damaged" in done.stderr
    assert list(tmp_path.glob("out/*/*.dcm"))


def test_a_second_run_replaces_results_and_nothing_else(run, denoise, tmp_path):
    sources = classic(voxels(3))
    run(sources)
    first = results_of(sources, tmp_path / "out")
    denoise("in", "--out-dir", "out")
    assert results_of(sources, tmp_path / "out")[0].SOPInstanceUID != first[0].SOPInstanceUID

    (folder,) = (tmp_path / "out").iterdir()
    (folder / "notes.txt").write_text("mine")
    before = contents(tmp_path)
    assert "notes.txt" in denoise("in", "out", status=1).stderr
    assert contents(tmp_path) == before


def test_results_may_go_below_the_input(denoise, tmp_path):
    sources = classic(voxels(3))
    save(tmp_path / "in", sources)
    for _ in range(2):
        denoise("in", "in/clean")
    results_of(sources, tmp_path / "in/clean")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["in", "in/"], "is the input"),
        (["in", "in/IM0"], "not a folder"),
        (["in", "clean.nii.gz"], "go into a folder"),
        (["in", "out", "--noise-map", "sigma.nii"], "--noise-map does not apply"),
        (["in", "out", "--model", "none"], "no model 'none'"),
        (["in/IM0", "out.nii"], "give its folder"),
        (["empty", "out"], "no DICOM MR series"),
    ],
)
def test_a_wrong_command_changes_nothing(refused, tmp_path, arguments, words):
    save(tmp_path / "in", classic(voxels(2)) + classic(voxels(2), series=2))
    (tmp_path / "empty").mkdir()
    assert refused(*arguments).count(words) == 1


def test_a_failed_job_leaves_no_folder_and_the_next_series_runs(run, fake, tmp_path):
    fake.before = refuse("INVALID_ARGUMENT", "not this one", times=1)
    second = classic(voxels(2), series=2)
    assert "not this one" in line_with("series 1", run(classic(voxels(2)) + second, status=1))
    results_of(second, tmp_path / "out")
    assert len(list((tmp_path / "out").iterdir())) == 1


def test_a_failed_write_keeps_the_earlier_result(run, refused):
    run(classic(voxels(2)))
    limit = lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (900, 900))  # noqa: E731
    assert "cannot write it" in refused("in", "out", preexec_fn=limit)
