"""Which jobs ask for joint frames, and what the clients make of the answer."""

import json

import nibabel as nib
import numpy as np
import pytest
from client.fake_server import JOINT, JOINT_IF_SUPPORTED, SIGMA, forget_controls
from client.images import load, noise, save, save_cfl
from client.scanner import exam, header, image, run_gateway, slices
from matplotlib.image import imread

import stillvox

SERIES = noise(7, 5, 4, 3)


@pytest.fixture
def client(fake):
    with stillvox.Client(fake.address) as client:
        yield client


def modes(fake):
    return [job.header.frame_mode for job in fake.jobs]


def test_a_nifti_series_is_one_scan_and_a_bart_file_is_not(denoise, fake, tmp_path):
    save(tmp_path / "in.nii", SERIES)
    save_cfl(tmp_path / "bart", SERIES)
    denoise("in.nii", "out.nii")
    denoise("in.nii", "out.nii", "--frames", "separate")
    denoise("bart.cfl", "out.cfl")
    denoise("bart.cfl", "out.cfl", "--frames", "joint")
    assert modes(fake) == [JOINT_IF_SUPPORTED, 0, 0, JOINT]


def test_a_nibabel_series_is_one_scan_and_an_array_is_not(client, fake):
    fake.joins_frames = True
    scan = nib.Nifti1Image(SERIES, np.eye(4))
    jobs = (scan, {}), (scan, {"frames": "separate"}), (SERIES, {}), (SERIES, {"frames": "joint"})
    told = [client.run(series, **options).frames for series, options in jobs]
    assert modes(fake) == [JOINT_IF_SUPPORTED, 0, 0, JOINT]
    assert told == ["joint", "separate", "separate", "joint"]
    with pytest.raises(ValueError, match="frames is 'both'"):
        client.denoise(SERIES, frames="both")


def test_an_older_server_fails_only_those_who_asked(denoise, refused, client, fake, tmp_path):
    fake.tamper = forget_controls
    save(tmp_path / "in.nii", SERIES)
    assert "too old for joint frames" in refused("in.nii", "out.nii", "--frames", "joint")
    with pytest.raises(stillvox.StillvoxError, match="too old"):
        client.denoise(SERIES, frames="joint")
    assert "joint" not in denoise("in.nii", "out.nii", "--noise-map", "sigma.nii").stdout
    assert load(tmp_path / "sigma.nii").shape == SERIES.shape
    assert client.run(nib.load(tmp_path / "in.nii")).frames == "separate"


def test_a_joint_job_has_one_noise_map(denoise, fake, tmp_path):
    fake.joins_frames = True
    save(tmp_path / "in.nii", noise(7, 5, 4, 3, 2))
    assert "7x5x4x3x2 joint" in denoise("in.nii", "out.nii", "--noise-map", "sigma.nii").stdout
    assert np.array_equal(load(tmp_path / "sigma.nii"), np.full((7, 5, 4), SIGMA))


def test_the_report_shows_a_weighted_frame_and_what_any_frame_lost(denoise, fake, tmp_path):
    series = np.zeros((9, 9, 9, 3), "f4")
    series[..., 0], series[5:, :, :, 1], series[:, 8:, :, 2] = 1000, 100, 100
    lost = np.zeros((9, 9, 9, 1, 3), "f4")
    lost[:, 5:, :, :, 0] = 50
    fake.joins_frames, fake.compute = True, lambda image: image - lost
    nib.save(nib.Nifti1Image(series, np.eye(4)), tmp_path / "in.nii")
    denoise("in.nii", "out.nii", "--report", "report.png")
    axial = imread(tmp_path / "report.png")[76 : 76 + 384]
    result, rms = (axial[10::360, 18 + 392 * i :: 360][:, :2].round().tolist() for i in (1, 4))
    assert (result, rms) == ([[0, 1], [0, 1]], [[1, 1], [0, 0]])


@pytest.mark.parametrize("whole", [True, False], ids=["volumes", "slices"])
def test_the_gateway_joins_a_series_when_asked(bin_dir, fake, whole):
    def volume(t, **fields):
        pair = np.stack([SERIES[..., t], SERIES[..., t] + 200], -1)
        return [image(pair, **fields)] if whole else slices(pair, **fields)[:: (-1) ** t]

    fake.compute = lambda image: image + 1
    sent = volume(0, repetition=0) + volume(1, repetition=1) + volume(2, contrast=1)
    sent += volume(0, image_series_index=5) + volume(1, repetition=2, position=(9, 9, 90))
    asking = json.dumps({"parameters": {"frames": "joint", "sigma": "2,3"}})
    with run_gateway(bin_dir, "--server", fake.address) as gateway:
        replies = exam(gateway, header(slices=4), asking, *sent)
    assert all(np.array_equal(a.data, b.data + 1) for a, b in zip(replies, sent, strict=True))
    *others, series = sorted(fake.jobs, key=lambda job: job.image.size)
    assert [job.header.shape.frames for job in others] == [2, 2]
    assert np.array_equal(series.image[:, :, :, 0, ::2], SERIES)
    assert (series.header.frame_mode, series.header.volume_sigmas.values) == (JOINT, [2, 3] * 3)
