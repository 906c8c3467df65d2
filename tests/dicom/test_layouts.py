"""Every way of laying a scan out in files gives the job that its NIfTI file gives."""

from itertools import product

import numpy as np
import pytest
from dicom.scanners import (
    AXIAL,
    CORONAL,
    SAGITTAL,
    SPACING,
    classic,
    classic_series,
    csa_header,
    enhanced,
    frame,
    grid,
    item,
    mosaic,
    position,
    private,
    read_all,
    results_of,
    update,
    voxels,
)
from scipy.spatial.transform import Rotation


def sent(job):
    """A job's image as [volume, slice, row, column], for a scan that is not reoriented."""
    return job.image[:, ::-1, :, 0].T


def oblique(seed):
    axes = Rotation.random(rng=seed).as_matrix()
    return tuple(round(float(v), 6) for v in axes[:2].ravel())


@pytest.mark.parametrize("kind", ["2D", "3D"])
def test_any_orientation_and_slice_order(run, as_nifti, kind):
    orientations = [AXIAL, CORONAL, SAGITTAL, *map(oblique, range(20))]
    datasets = []
    for i, orientation in enumerate(2 * orientations):
        places = range(4) if i < len(orientations) else range(3, -1, -1)
        datasets += classic(
            voxels(4, seed=i), orientation, places=places, series=i + 1, MRAcquisitionType=kind
        )
    run(datasets)
    as_nifti()


@pytest.mark.parametrize("kind", ["2D", "3D"])
@pytest.mark.parametrize("places", [(0, 1, 2), (2, 1, 0)])
@pytest.mark.parametrize("layout", ["classic", "enhanced", "files", "mosaic", "grid"])
def test_a_time_series_is_one_job(run, as_nifti, fake, layout, places, kind):
    volumes = voxels(4, 3)
    frames = [[frame(i, time + 1) for i in range(3)] for time in range(4)]
    for volume in frames:
        for each, place in zip(volume, places, strict=True):
            each.PlanePositionSequence[0].ImagePositionPatient = position(place)
    csa = {"ProtocolSliceNumber": [places[0]], "SliceNormalVector": [0, 0, 1 - places[0]]}
    datasets = {
        "classic": lambda: classic_series(volumes, places=places),
        "enhanced": lambda: [
            enhanced(volumes, [f for each in frames for f in each], Manufacturer="Philips")
        ],
        "files": lambda: [enhanced(volumes[t], frames[t], InstanceNumber=t + 1) for t in range(4)],
        "mosaic": lambda: [mosaic(volumes[t], t + 1, csa) for t in range(4)],
        "grid": lambda: [grid(volumes[t], t + 1, places) for t in range(4)],
    }[layout]()
    run([update(dataset, MRAcquisitionType=kind) for dataset in datasets])
    (job,) = fake.jobs
    assert job.image.shape == (16, 12, 3, 1, 4)
    spacing = job.header.spacing
    assert (spacing.x, spacing.y, spacing.z) == (1.25, 1.5, SPACING)
    as_nifti()


def test_siemens_images_that_are_numbered_backwards(run, as_nifti):
    datasets = []
    for series, (number, direction) in enumerate(product([0, 7], [1, -1]), 1):
        csa = {"ProtocolSliceNumber": [number], "SliceNormalVector": [0, 0, direction]}
        datasets.append(mosaic(voxels(4), csa=csa, series=10 + series))
        for dataset in classic(voxels(4), places=range(4)[::direction], series=series):
            private(dataset, 0x29, "SIEMENS CSA HEADER", 0x10, "OB", csa_header(**csa))
            datasets.append(dataset)
    run(datasets)
    as_nifti()


def test_echoes_are_joint_unless_told_otherwise(run, as_nifti, denoise, fake):
    fake.joins_frames = True
    echoes = voxels(3, 4)
    each = lambda i: {"EchoTime": 5 * (i + 1), "EchoNumbers": i + 1}  # noqa: E731
    run(classic_series(echoes, each, MRAcquisitionType="3D", orientation=SAGITTAL))
    as_nifti()
    denoise("in", "out", "--frames", "separate")
    assert [(job.image.shape[-1], job.header.frame_mode) for job in fake.jobs] == [(3, 2), (3, 0)]


@pytest.mark.parametrize("seed", range(8))
def test_slices_are_sorted_whatever_their_numbers(run, fake, seed):
    rng = np.random.default_rng(seed)
    volumes = voxels(*rng.integers(1, 6, 2), seed=seed)
    each = [
        lambda i: {"TemporalPositionIdentifier": i + 1},
        lambda i: {"AcquisitionTime": f"1200{i:02}.5"},
        lambda i: {"EchoTime": 2 + i},
        lambda i: {"TriggerTime": 40 * i},
    ][seed % 4]
    datasets = classic_series(volumes, each, orientation=oblique(seed))
    for dataset in datasets:
        update(dataset, InstanceNumber=[int(rng.integers(99)), None, 1, 1][seed % 4])
        dataset.ImagePositionPatient = [round(v, 2) for v in dataset.ImagePositionPatient]
    run(datasets)
    (job,) = fake.jobs
    np.testing.assert_array_equal(sent(job), volumes)


def test_frames_of_an_enhanced_image_come_in_any_order(run, fake, tmp_path):
    fake.compute = lambda image: image + np.float32(7)
    volumes = voxels(2, 5)
    order = np.random.default_rng(0).permutation(10)
    source = enhanced(
        volumes.reshape(10, 12, 16)[order], [frame(int(i % 5), int(i // 5 + 1)) for i in order]
    )
    run([source])
    np.testing.assert_array_equal(sent(fake.jobs[0]), volumes)
    np.testing.assert_array_equal(read_all(tmp_path / "out")[0].pixel_array, source.pixel_array + 7)


def test_motion_correction_does_not_split_a_series(run, fake):
    volumes = voxels(3, 4)
    tilts = [(1, 0, 0, 0, np.cos(a).round(6), np.sin(a).round(6)) for a in (0, 0.01, -0.02)]
    datasets = []
    for t, tilt in enumerate(tilts):
        moved = {"ImageOrientationPatient": list(tilt), "ImagePositionPatient": position(0.3 * t)}
        datasets.append(mosaic(volumes[t], t + 1, **moved))
        frames = [frame(i, t + 1, orientation=tilt) for i in range(4)]
        datasets.append(enhanced(volumes[t], frames, series=2, InstanceNumber=t + 1))
    run(datasets)
    assert len(fake.jobs) == 2
    for job in fake.jobs:
        np.testing.assert_array_equal(sent(job), volumes)


def test_the_empty_tiles_of_a_mosaic_stay_empty(run, tmp_path):
    source = mosaic(voxels(5))
    run([source])
    (result,) = read_all(tmp_path / "out")
    np.testing.assert_array_equal(result.pixel_array == 0, source.pixel_array == 0)


def test_a_mosaic_without_private_attributes(run, fake):
    source = mosaic(voxels(9), AcquisitionMatrix=[16, 0, 0, 12])
    source.remove_private_tags()
    assert "cut by their acquisition matrix" in run([source])
    np.testing.assert_array_equal(sent(fake.jobs[0]), voxels(1, 9))


def test_a_volume_may_span_several_enhanced_files(run, fake):
    volume = voxels(6)
    datasets = []
    for first in (0, 3):
        frames = [frame(i) for i in range(3)]
        for i, each in enumerate(frames):
            each.PlanePositionSequence[0].ImagePositionPatient = position(first + i)
        datasets.append(enhanced(volume[first : first + 3], frames, InstanceNumber=first + 1))
    run(datasets)
    np.testing.assert_array_equal(sent(fake.jobs[0])[0], volume)


def test_a_header_that_is_too_large_to_keep_is_read_again(run, fake, tmp_path):
    fake.compute = lambda image: image + np.float32(7)
    volume = voxels(1700)
    places = (item(ImagePositionPatient=[0, 0, i]) for i in range(len(volume)))
    frames = [item(PlanePositionSequence=[place]) for place in places]
    run([enhanced(volume, frames, ImageOrientationPatient=list(AXIAL))])
    np.testing.assert_array_equal(read_all(tmp_path / "out")[0].pixel_array, volume + 7)


def test_slabs_stations_and_dixon_images_are_stacks_of_their_own(run, fake, tmp_path):
    fake.compute = lambda image: image + np.float32(7)
    datasets = classic(voxels(3)) + classic(voxels(4, seed=1), (1, 0, 0, 0, 0.96, 0.28), first=4)
    station = classic(voxels(5, seed=2), first=8)
    for dataset in station:
        dataset.ImagePositionPatient[1] += 16
    for i, name in enumerate(["WATER", "FAT"]):
        kind = ["DERIVED", "PRIMARY", "DIXON", name]
        datasets += classic(voxels(6, seed=3 + i), first=20 + 6 * i, ImageType=kind)
    run(datasets + station)
    assert sorted(job.image.shape[2:] for job in fake.jobs) == [(z, 1, 1) for z in (3, 4, 5, 6, 6)]
    results = results_of(datasets + station, tmp_path / "out")
    for source, result in zip(datasets + station, results, strict=True):
        np.testing.assert_array_equal(result.pixel_array, source.pixel_array + 7)


def diffusion(layout):
    """An unweighted volume, three directions, and their trace."""
    volumes = voxels(5, 3)
    b_values = [0, 1000, 1000, 1000, 1000]
    directions = [[0, 0, 0], [1, 0, 0], [0, 1, 0], [0, 0, 1], [0, 0, 0]]
    if layout == "classic":
        each = lambda i: {  # noqa: E731
            "DiffusionBValue": b_values[i],
            "DiffusionGradientOrientation": directions[i],
        }
        datasets = classic_series(volumes, each, Manufacturer="Philips")
        for i, dataset in enumerate(datasets):
            private(dataset, 0x2001, "Philips Imaging DD 001", 0x03, "FL", b_values[i // 3])
        return volumes, datasets
    frames = []
    for i, kind in enumerate(["NONE", *["DIRECTIONAL"] * 3, "ISOTROPIC"]):
        group = item(DiffusionDirectionality=kind, DiffusionBValue=b_values[i])
        if kind == "DIRECTIONAL":
            direction = item(DiffusionGradientOrientation=directions[i])
            group.DiffusionGradientDirectionSequence = [direction]
        frames += [frame(z, i + 1, MRDiffusionSequence=[group]) for z in range(3)]
    return volumes, [enhanced(volumes, frames, Manufacturer="Philips")]


@pytest.mark.parametrize("layout", ["classic", "enhanced"])
def test_a_trace_image_stays_out_of_the_job(run, as_nifti, fake, tmp_path, layout):
    volumes, datasets = diffusion(layout)
    said = run(datasets)
    assert "3 images left out of denoising and copied unchanged: a trace image" in said
    np.testing.assert_array_equal(sent(fake.jobs[0]), volumes[:4])
    results = results_of(datasets, tmp_path / "out")
    stored = np.concatenate([result.pixel_array.reshape(-1, 12, 16) for result in results])
    np.testing.assert_array_equal(stored[12:], volumes[4])
    last = results[-1]
    if layout == "enhanced":
        last = last.PerFrameFunctionalGroupsSequence[-1].DerivationImageSequence[0]
    assert "not denoised" in last.DerivationDescription
    as_nifti()


def test_a_trace_without_directions_is_the_scan(run, fake):
    volumes, datasets = diffusion("classic")
    run(datasets[:3] + datasets[12:])
    np.testing.assert_array_equal(sent(fake.jobs[0]), volumes[[0, 4]])
