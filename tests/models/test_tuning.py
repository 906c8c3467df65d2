"""Training that goes on from a finished model, and its verdict on held-out scans."""

import copy
import shutil
import sys

import nibabel
import numpy as np
import pytest
import torch

from stillvox_models import train
from stillvox_models.adaptive.denoiser import AdaptiveDenoiser
from stillvox_models.denoiser import Denoiser
from stillvox_models.model_folder import read_manifest
from stillvox_models.training.anatomy import Anatomy
from stillvox_models.training.fields import Dice
from stillvox_models.training.held_out import Judge, split
from stillvox_models.training.objectives import objective_of
from stillvox_models.training.phased_bank import PhasedBank
from stillvox_models.training.step import Layout, Stepper
from stillvox_models.volumes import read_scan


@pytest.fixture(scope="module")
def crop(root):
    return read_scan(root / "samples/colin27_t1w.nii.gz")[80:92, 100:118, 70:90].copy()


@pytest.fixture
def run(crop, tmp_path, monkeypatch):
    for name in "a.nii", "b.nii":
        nibabel.Nifti1Image(crop, np.eye(4)).to_filename(tmp_path / name)
    monkeypatch.setattr(train.signal, "signal", lambda *_: None)

    def main(out, *flags):
        monkeypatch.setattr(sys, "argv", ["train", str(tmp_path), str(out), "--patch=8", *flags])
        train.main()
        return [read_manifest(out)[key] for key in ("name", "version")]

    return main


def test_a_tuned_model_has_its_own_name_and_each_run_a_version(root, run, tmp_path, capsys):
    out, flags = tmp_path / "lab 3T", ["--from", "default", "--more-seconds", "1e-6"]
    assert run(out, *flags) == ["lab-3T", 1]
    shipped, tuned = (AdaptiveDenoiser.load(folder) for folder in (root / "models/default", out))
    assert 0 < (tuned.unet.stem.weight - shipped.unet.stem.weight).abs().max() < 0.01
    assert "than when this run began" in capsys.readouterr().out
    assert (out / "held_out.png").read_bytes().startswith(b"\x89PNG")
    assert run(out, *flags) == ["lab-3T", 2]


def test_a_copy_of_a_shipped_model_needs_more_seconds(root, run, tmp_path):
    out = shutil.copytree(root / "models/default", tmp_path / "default")
    with pytest.raises(SystemExit, match="give --more-seconds"):
        run(out, "--seconds", "30")
    assert run(out, "--more-seconds", "1e-6") == ["tuned", 1]


def test_an_unknown_model_to_start_from_is_refused(run, tmp_path):
    with pytest.raises(SystemExit, match="nor the shipped default or default-v1"):
        run(tmp_path / "out", "--from", "defualt")


@pytest.mark.parametrize(
    ("kind", "name"), [(AdaptiveDenoiser, "default"), (Denoiser, "default-v1")]
)
def test_only_a_better_model_is_called_better(root, crop, tmp_path, kind, name):
    good = kind.load(root / "models" / name)
    bad = copy.deepcopy(good)
    with torch.no_grad():
        bad.unet.stem.weight.zero_()
    for before, after, verdict in (bad, good, "is better"), (good, bad, "NO"), (good, good, "NO"):
        assert verdict in Judge({"scan": crop}, before).report(after, tmp_path / "picture.png")


@pytest.mark.parametrize("count", range(1, 12))
def test_no_voxel_is_both_trained_on_and_held_out(count):
    scans = {f"{n}.nii": n * 1000 + np.arange(120.0).reshape(3, 10, 4) for n in range(count)}
    kept, held = (np.concatenate(list(part.values()), None) for part in split(scans, 0.2))
    assert sorted([*kept, *held]) == list(np.concatenate(list(scans.values()), None))
    assert 0.2 <= len(held) / (120 * count) <= 0.5
    assert split(dict(reversed(scans.items())), 0.2)[1].keys() == split(scans, 0.2)[1].keys()


def test_a_complex_scan_is_scored_as_its_magnitude(crop, tmp_path):
    turned = (crop * np.exp(1j * np.arange(20))).astype(np.complex64)
    for name, values in ("complex.nii", turned), ("magnitude.nii", crop):
        nibabel.Nifti1Image(values, np.eye(4)).to_filename(tmp_path / name)
    found, magnitude = (read_scan(tmp_path / name) for name in ("complex.nii", "magnitude.nii"))
    np.testing.assert_allclose(found, magnitude, rtol=1e-5)


def test_a_clean_complex_scan_is_trained_on_with_its_own_phase(root, device):
    torch.manual_seed(0)
    scan = np.full((20, 20, 20), 0.6 * np.exp(2j), np.complex64)
    anatomy = Anatomy({"scan": abs(scan)}, 32, torch.device(device), {})
    bank = PhasedBank(anatomy, 2, [scan])
    batch = bank.draw(Dice(160, (16, 16, 16), bank.device), False, True)
    own = (batch.clean.angle() - 2).abs().mean((1, 2, 3, 4)) < 1e-3
    assert 88 < own.sum() < 136
    noise = ((batch.noisy - batch.clean) / batch.sigma)[own]
    assert torch.view_as_real(noise).std().item() == pytest.approx(1, abs=0.03)
    if device == "cuda":
        stepper = Stepper(objective_of(AdaptiveDenoiser.load(root / "models/default").cuda()), bank)
        for _ in range(3):
            stepper.round(Layout(4, (16, 16, 16), is_complex=True), 0.1)
        assert stepper.loss_sums.isfinite().all()


def test_a_folder_of_complex_scans_is_trained_on(run, crop, bin_dir, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(bin_dir), prepend=":")
    for name in "a.nii", "b.nii":
        nibabel.Nifti1Image(crop * np.complex64(1j), np.eye(4)).to_filename(tmp_path / name)
    kinds = []
    monkeypatch.setattr(train, "_choose", lambda layouts: max(layouts, key=layouts.get))
    draw = PhasedBank.draw
    monkeypatch.setattr(PhasedBank, "draw", lambda *given: kinds.append(given[3]) or draw(*given))
    run(tmp_path / "out", "--from", "default", "--more-seconds", "1e-6")
    assert kinds and all(kinds)
