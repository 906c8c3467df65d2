"""The training command, for a few steps on a made-up scan."""

import functools
import json
import random
import signal
import subprocess
import sys

import nibabel
import numpy as np
import pytest
import torch
from safetensors import safe_open

from stillvox_models import narrow_convolution
from stillvox_models.adaptive.denoiser import AdaptiveDenoiser
from stillvox_models.denoiser import Denoiser
from stillvox_models.layers import Convolution, half_precision
from stillvox_models.training.anatomy import Anatomy, Scan, read_notes
from stillvox_models.training.artefacts import add_texture
from stillvox_models.training.examples import Batch, draw_batch
from stillvox_models.training.fields import Dice
from stillvox_models.training.losses import denoising_loss
from stillvox_models.training.objectives import objective_of
from stillvox_models.training.optimizers import Adam, Muon
from stillvox_models.training.patches import Bank
from stillvox_models.training.step import STEPS_A_ROUND, Layout, Stepper
from stillvox_models.training.warm_start import take_weights
from stillvox_models.volumes import read_folder


def write_scan(folder, shape=(20, 22, 24)):
    values = 1 + np.random.default_rng(0).permutation(np.prod(shape)).reshape(shape)
    nibabel.Nifti1Image(values.astype(np.float32), np.eye(4)).to_filename(folder / "scan.nii")


def make_anatomy(folder, side=8, device="cpu"):
    return Anatomy(read_folder(folder), side, torch.device(device), read_notes(folder))


def make_bank(folder, side, device):
    write_scan(folder)
    random.seed(0)
    torch.manual_seed(0)
    return Bank(make_anatomy(folder, side, device), 8)


def make_flat_bank(folder, side, device):
    bank = make_bank(folder, side, device)
    bank.cubes.fill_(0.4)
    bank.own_noise.fill_(1e-3)
    return bank


def narrow_manifest(model_class):
    def unet(*heads):
        levels = [{"channels": 16, "blocks": 1, "heads": count} for count in heads]
        return {"levels": levels, "groups": 8, "embedding": 16, "window": 5}

    manifest = {"format_version": 1, "name": "narrow", "version": 1, "unet": unet(0, 0, 2)}
    if model_class is Denoiser:
        estimator = {"filters": 16, "channels": 32, "smoothing": 7}
        return manifest | {"architecture": "residual_unet", "sigma_estimator": estimator}
    estimator = {"unet": unet(0, 0), "smoothing": 5}
    return manifest | {"architecture": "adaptive_unet", "noise_estimator": estimator}


def test_a_patch_is_a_flipped_and_transposed_box_of_a_cube(tmp_path, device):
    bank = make_bank(tmp_path, 16, device)
    bank.cubes.copy_(torch.arange(bank.cubes.numel()).view_as(bank.cubes))
    patches = bank.cut(Dice(64, (4, 12, 16), bank.device))
    seen = set()
    for patch, slice_axis in zip(patches.voxels[:, 0], patches.slice_axis.flatten(), strict=True):
        strides = [int(patch.diff(dim=axis).unique().item()) for axis in range(3)]
        assert sorted(map(abs, strides)) == [1, 16, 256]
        assert abs(strides[slice_axis]) == 256
        assert patch.min() // 16**3 == patch.max() // 16**3
        seen.add(tuple(strides))
    assert len(seen) > 16


def test_only_a_noisy_scan_gets_a_cleaned_copy_and_the_two_share_its_weight():
    def cleaner(image, coils, sigma=None):
        return torch.full_like(image, 0.5), torch.full_like(image, 0.01) if sigma is None else sigma

    voxels = 0.5 + 0.02 * torch.randn(9, 10, 11)
    assert len(Scan.of(voxels, noise=0.001).with_cleaned_copy(cleaner)) == 1
    scan = Scan.of(voxels, noise=0.02)
    raw, cleaned = scan.with_cleaned_copy(cleaner)
    assert raw.voxels is scan.voxels and raw.own_noise == pytest.approx(0.02)
    assert cleaned.voxels.shape == raw.voxels.shape and (cleaned.voxels == 0.5).all()
    assert cleaned.own_noise < 0.01 and raw.weight + cleaned.weight == scan.weight


def test_a_folder_s_notes_give_a_scan_its_noise_and_weight(tmp_path):
    write_scan(tmp_path)
    plain = make_anatomy(tmp_path).scans[0]
    (tmp_path / "training.json").write_text('{"scan.nii": {"noise": 0.003, "weight": 2}}')
    noted = make_anatomy(tmp_path).scans[0]
    assert (noted.own_noise, noted.weight) == (0.003, 2 * plain.weight)


@pytest.mark.parametrize("kernel", ["slice", "fourier"])
def test_sampling_at_a_step_of_one_keeps_a_scan_s_own_values(tmp_path, kernel):
    anatomy = make_bank(tmp_path, 16, "cpu").anatomy
    voxels = anatomy.scans[0].voxels
    ranks = anatomy.resample(voxels, [1, 1, 1], [kernel] * 3)[0] / voxels.min()
    assert (ranks - ranks.round()).abs().max() < 0.1
    assert ranks.round().unique().numel() == ranks.numel()


@pytest.mark.parametrize("shape", [(30, 28, 1), (1, 30, 28), (2, 3, 2), (40, 40, 5)])
def test_a_scan_of_any_shape_gives_finite_cubes(tmp_path, shape):
    write_scan(tmp_path, shape)
    random.seed(0)
    anatomy = make_anatomy(tmp_path)
    for _ in range(100):
        cube, own_noise, _ = anatomy.draw()
        assert cube.shape == (8, 8, 8) and cube.isfinite().all() and 0 <= own_noise < 1


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("shape", [(16, 16, 16), (4, 32, 32), (32, 4, 32), (32, 32, 4)])
def test_every_kind_of_example_has_the_sigma_it_claims(tmp_path, device, shape, masked):
    bank = make_flat_bank(tmp_path, 32, device)
    batch = draw_batch(bank, Dice(64, shape, bank.device), masked)
    assert batch.noisy.isfinite().all() and not batch.noisy[batch.live == 0].any()
    if masked:
        assert not batch.bricks.all() and not batch.live[:, 0][~batch.bricks].any()
    units = (batch.noisy - batch.clean) / batch.sigma
    gaussian = batch.foreground & (batch.clean.abs() > 0.2) & (batch.coils == 0)
    deviations = [u[g].std() for u, g in zip(units, gaussian, strict=True) if g.sum() > 1000]
    assert len(deviations) > 10
    assert all(abs(deviation - 1) < 0.2 for deviation in deviations)
    assert float(torch.stack(deviations).mean()) == pytest.approx(1, abs=0.04)


def test_an_example_s_noise_has_the_autocorrelation_it_claims(tmp_path, device):
    bank = make_flat_bank(tmp_path, 32, device)
    batch = draw_batch(bank, Dice(32, (32, 32, 32), bank.device), is_complex=True)
    whole = batch.foreground.flatten(1).float().mean(1) > 0.75
    bright = whole & (batch.sigma.flatten(1).amax(1) < 0.05)
    units = ((batch.noisy.abs() - batch.clean.abs()) / batch.sigma)[bright]
    claimed = batch.autocorrelation[bright].view(-1, 3, 3)[..., 0]
    assert claimed.max() > 0.5
    for axis in range(3):
        product = (units * units.roll(1, axis + 2)).flatten(1).mean(1)
        measured = product / units.square().flatten(1).mean(1)
        torch.testing.assert_close(measured, claimed[:, axis], atol=0.1, rtol=0)


def test_signed_examples_are_gaussian_and_keep_their_anatomy(tmp_path, device):
    bank = make_flat_bank(tmp_path, 16, device)
    batch = draw_batch(bank, Dice(512, (16, 16, 16), bank.device), masked=False)
    share = (batch.clean < 0).sum((1, 2, 3, 4)) / batch.live.sum((1, 2, 3, 4))
    assert (share == 1).sum() > 5 and ((share > 0.1) & (share < 0.9)).sum() > 1
    assert not batch.coils.flatten()[share > 0].any()
    counted = (batch.clean < 0) & (batch.foreground | batch.air)
    assert batch.foreground[counted].float().mean() > 0.99


def test_a_biased_patch_and_an_empty_one_do_not_outweigh_the_rest():
    torch.manual_seed(0)
    ones, flags = torch.ones(3, 1, 16, 16, 16), torch.zeros(3, 1, 1, 1, 1)
    live = ones * torch.tensor([1, 1, 0]).view_as(flags)
    # The first two are equally wrong: at random, and by an offset.
    miss = 0.02 * torch.stack([torch.randn_like(ones[0]), ones[0], 0 * ones[0]])
    noisy = live + miss + 0.1 * torch.randn_like(ones) * live
    batch = Batch(
        live, noisy, live, live > 0, live < 0, flags, 0.1 * ones, *[None] * 3, flags > 0, None
    )
    denoised = (live + miss).requires_grad_()
    denoising_loss(denoised, batch).backward()
    scattered, biased, empty = denoised.grad.flatten(1).norm(dim=1)
    assert 0 < biased < 0.2 * scattered and empty == 0


def test_an_error_costs_more_where_it_leaves_the_anatomy_worse_than_it_came():
    torch.manual_seed(0)
    ones, flags = torch.ones(1, 1, 16, 16, 16), torch.zeros(1, 1, 1, 1, 1)
    noise, miss = 0.1 * torch.randn(2, *ones.shape)
    batch = Batch(
        ones,
        ones + noise,
        ones,
        ones > 0,
        ones < 0,
        flags,
        0.1 * ones,
        *[None] * 3,
        flags > 0,
        None,
    )
    costs = [float(denoising_loss(ones + size * miss, batch)) for size in (0.6, 0.75, 1.2, 1.5)]
    assert costs[3] - costs[2] == pytest.approx(4 * (costs[1] - costs[0]), rel=0.05)


def test_texture_is_strongest_at_edges_and_leaves_air_empty():
    random.seed(0)
    torch.manual_seed(0)
    cube = torch.zeros(24, 24, 24)
    cube[..., 12:] = 1
    change = torch.stack([add_texture(cube) - cube for _ in range(20)]).square().mean((0, 1, 2))
    assert (change[:10] == 0).all() and 0 < change[18] < change[12] / 20


@pytest.mark.parametrize(("inputs", "outputs"), [(4, 32), (32, 32), (32, 1)])
def test_our_kernel_trains_a_convolution_as_pytorch_does(device, inputs, outputs):
    torch.manual_seed(0)
    layer = Convolution(inputs, outputs).to(device)
    # The features need no gradient.
    x = torch.randn(2, inputs, 5, 11, 16, device=device, requires_grad=inputs > 4)
    with half_precision(x.device):
        if x.is_cuda and not narrow_convolution.applies(x, layer.weight):
            assert torch.cuda.get_device_capability() < (8, 0)
            pytest.skip("needs an Ampere or later GPU")
    sources = [t for t in (layer.weight, x) if t.requires_grad]
    seed = torch.randn(2, outputs, 5, 11, 16, device=device)
    ours, theirs = (
        [y, *torch.autograd.grad(y, sources, seed.to(y.dtype))]
        for y in (narrow_convolution.convolve(x, layer.weight), layer(x))
    )
    for a, b in zip(ours, theirs, strict=True):
        assert (a - b).norm() < 2e-3 * b.norm()


@pytest.mark.parametrize("kind", [functools.partial(Muon, weight_decay=0), Adam])
def test_an_overflow_does_not_reach_the_weights(device, kind):
    weight = torch.nn.Parameter(torch.ones(4, 8, device=device))
    optimizer = kind([weight], torch.tensor(0.1, device=device))
    weight.grad = torch.zeros_like(weight)
    weight.grad[0, :2] = torch.tensor([torch.inf, torch.nan])
    optimizer.step()
    assert (weight == 1).all()


@pytest.mark.parametrize(("kind", "tolerance"), [(Muon, 0.05), (Adam, 1e-5)])
def test_an_optimizer_takes_the_steps_of_pytorch_s(device, kind, tolerance):
    torch.manual_seed(0)
    start = [torch.randn(shape, device=device) for shape in [(8, 24), (24, 8), (8, 24)]]
    ours, theirs = ([torch.nn.Parameter(matrix.clone()) for matrix in start] for _ in range(2))
    rate = torch.tensor(0.1, device=device)
    if kind is Muon:
        peer = torch.optim.Muon(theirs, 0.1, weight_decay=0.2, adjust_lr_fn="match_rms_adamw")
        optimizers = Muon(ours, rate, weight_decay=0.2), peer
    else:
        optimizers = Adam(ours, rate), torch.optim.Adam(theirs, 0.1, (0.9, 0.98))
    for _ in range(3):
        for a, b in zip(ours, theirs, strict=True):
            a.grad = torch.randn_like(a)
            b.grad = a.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    for a, b, first in zip(ours, theirs, start, strict=True):
        assert (a - b).norm() < tolerance * (b - first).norm()


@pytest.mark.parametrize("model_class", [Denoiser, AdaptiveDenoiser])
def test_repeated_rounds_draw_new_patches_and_follow_the_rate(tmp_path, device, model_class):
    bank = make_bank(tmp_path, 16, device)
    objective = objective_of(model_class(narrow_manifest(model_class)).to(device))
    stepper = Stepper(objective, bank)
    layouts = [Layout(4, (8, 8, 8), False, objective.takes_complex), Layout(2, (4, 16, 16), True)]
    losses = set()
    for layout, rate in zip(layouts * 3, [0.5, 0.5, 0, 0, 0, 0.5], strict=True):
        before = [weight.detach().clone() for weight in stepper.model.unet.parameters()]
        stepper.loss_sums.zero_()
        stepper.round(layout, rate)
        unchanged = map(torch.equal, before, stepper.model.unet.parameters())
        assert all(unchanged) == (rate == 0)
        assert stepper.loss_sums.isfinite().all()
        losses.add(float(stepper.loss_sums[0]))
    assert len(losses) == 6


def test_a_brick_mask_is_the_same_as_cutting_the_rest_away(device):
    torch.manual_seed(0)
    model = Denoiser(narrow_manifest(Denoiser)).to(device)
    bricks = torch.zeros(1, 24, 16, 24, dtype=torch.bool, device=device)
    box = (..., slice(8, 24), slice(0, 8), slice(8, 16))
    bricks[box] = True
    live = bricks.unsqueeze(1).float()
    image, sigma = torch.rand_like(live) * live, torch.full_like(live, 0.1)
    yes = live.new_ones(1, 1, 1, 1, 1)
    with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        alone = model(image[box], live[box], yes, sigma[box], yes)
        masked = model(image, live, yes, sigma, yes, bricks)[box]
        unmasked = model(image, live, yes, sigma, yes)[box]
    torch.testing.assert_close(masked, alone, atol=1e-5, rtol=0)
    assert (unmasked - alone).abs().max() > 1e-3


def test_a_warm_start_from_the_older_architecture_ignores_the_new_conditions():
    torch.manual_seed(0)
    old, new = (kind(narrow_manifest(kind)) for kind in (Denoiser, AdaptiveDenoiser))
    take_weights(new, old.state_dict())
    features, conditions = torch.randn(1, 4, 8, 8, 8), torch.randn(1, new.unet.embed.in_features)
    shared = conditions[:, :3] * torch.tensor([1, 1, 0])
    torch.testing.assert_close(new.unet(features, conditions), old.unet(features, shared))


def test_training_writes_a_model_and_resumes(tmp_path):
    write_scan(tmp_path)
    out, narrow = tmp_path / "model", tmp_path / "narrow.json"
    narrow.write_text(json.dumps(narrow_manifest(AdaptiveDenoiser)))

    def train(seconds):
        flags = "--seconds", str(seconds), "--patch", "8", "--manifest", narrow
        subprocess.run(
            [sys.executable, "-m", "stillvox_models.train", tmp_path, out, *flags], check=True
        )
        with safe_open(out / "weights.safetensors", "pt") as file:
            return int(file.metadata()["steps"]), AdaptiveDenoiser.load(out)

    steps, before = train(1e-6)
    assert steps == STEPS_A_ROUND
    # The learning rate follows the time that is left, which must not depend on this machine.
    before.save(out, {"steps": "7", "seconds": "0"})
    steps, after = train(1e-6)
    assert steps == 7 + STEPS_A_ROUND
    assert 0 < (after.unet.stem.weight - before.unet.stem.weight).abs().max() < 0.01

    before.save(out, {"steps": "7", "seconds": "5"})
    with pytest.raises(subprocess.CalledProcessError):
        train(5)


def test_an_interrupted_run_saves_what_it_has_learnt(tmp_path):
    write_scan(tmp_path)
    out, narrow = tmp_path / "model", tmp_path / "narrow.json"
    narrow.write_text(json.dumps(narrow_manifest(Denoiser)))
    command = [sys.executable, "-m", "stillvox_models.train", tmp_path, out, "--patch", "8"]
    with subprocess.Popen([*command, "--manifest", narrow], stdout=subprocess.PIPE) as run:
        assert run.stdout.readline().startswith(b"Training on ")
        run.send_signal(signal.SIGINT)
        assert run.wait(120) == 0
    with safe_open(out / "weights.safetensors", "pt") as file:
        assert int(file.metadata()["steps"]) >= 1 and float(file.metadata()["seconds"]) < 300


@pytest.mark.parametrize(("noise", "is_used"), [(0.003, True), (0.02, False)])
def test_only_a_quiet_scan_becomes_coarse_anatomy_without_noise(noise, is_used):
    random.seed(0)
    scan = torch.rand(136, 136, 136, generator=torch.Generator().manual_seed(0)).numpy()
    anatomy = Anatomy({"fine": scan}, 16, torch.device("cpu"), {"fine": {"noise": noise}})
    cubes = [anatomy.draw() for _ in range(60)]
    assert any(cube.physiological and cube.own_noise < 4e-4 for cube in cubes) == is_used
