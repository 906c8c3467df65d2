"""The served residual_unet against the one that is trained, and what a model folder must hold."""

import json

import numpy as np
import pytest
import torch
from support.networks import (
    edit_manifest,
    edit_weights,
    live_bricks,
    refusal,
    save_random_model,
    serving,
)
from torch.nn import functional

import stillvox
from stillvox_models.denoiser import Denoiser
from stillvox_models.layers import box_mean


def default_manifest(root):
    return json.loads((root / "models/default-v1/manifest.json").read_text())


@pytest.fixture(scope="module")
def random_model(root, tmp_path_factory):
    return save_random_model(Denoiser, default_manifest(root), tmp_path_factory.mktemp("random"))


@torch.no_grad()
def in_python(model, image, noise, sigma=None, raw=False, bricks=None):
    """The denoised (z, y, x) image and its sigma. `bricks` has a value for each voxel."""
    multiple = max(4, 2 ** (len(model.manifest["unet"]["levels"]) - 1))
    padding = [n for length in image.shape[::-1] for n in (0, -length % multiple)]

    def padded(volume, mode="constant"):
        return functional.pad(torch.from_numpy(volume).float()[None, None], padding, mode)

    inside = padded(np.ones(image.shape) if bricks is None else bricks)
    zeros = padded(image == 0) * inside
    clustered = (box_mean(zeros, 3) * 27).round() >= 3
    live = inside - zeros * (0 if raw else 1 if noise == "rician" else clustered)
    inputs = padded(image) * inside, live, torch.full((1,) * 5, float(noise == "rician"))
    estimated = torch.full((1,) * 5, float(sigma is None))
    if sigma is None:
        sigma = model.estimate_sigma(*inputs)
    else:
        sigma = padded(np.broadcast_to(sigma, image.shape).copy())
    mask = None if bricks is None else padded(bricks, "replicate")[0].bool()
    denoised = model(*inputs, sigma, estimated, mask)
    denoised = denoised.clamp_min(0 if noise == "rician" else -torch.inf)
    return [v[0, 0][tuple(map(slice, image.shape))].numpy() for v in (denoised, sigma)]


def in_server(client, image, noise, sigma=None, **options):
    if sigma is not None:
        options["sigma"] = np.transpose(sigma) if np.ndim(sigma) else sigma
    maps = client.run(image.T, ["denoised", "sigma"], noise=noise, **options).maps
    return maps["denoised"].T, maps["sigma"].T


def assert_same(served, expected, device, where=...):
    # A GPU computes in float16.
    tolerance, sigma_tolerance = (1e-4, 1e-4) if device == "cpu" else (3e-2, 1e-2)
    denoised, sigma = (values[where] for values in expected)
    np.testing.assert_allclose(served[1][where], sigma, rtol=sigma_tolerance)
    assert (np.abs(served[0][where] - denoised) / sigma).max() < tolerance


def make_cases(shape):
    """An image with blank background and stray zeros, under each noise model and kind of sigma."""
    rng = np.random.default_rng(0)
    image = rng.uniform(50, 300, shape).astype(np.float32)
    image[:, : shape[1] // 3] = 0
    image[rng.random(shape) < 0.05] = 0
    sigma_map = rng.uniform(10, 30, shape).astype(np.float32)
    return [
        (image, "gaussian", 20.0),
        (image, "rician", sigma_map),
        (image, "gaussian", None),
        (image, "rician", None),
    ]


def test_the_server_computes_the_python_network(bin_dir, random_model, device):
    model = Denoiser.load(random_model)
    with serving(bin_dir, random_model, device) as server:
        client = stillvox.Client(server.address)
        for shape in (20, 24, 28), (1, 30, 33), (13, 6, 19), (1, 1, 1):
            cases = make_cases(shape)
            for case in cases:
                denoised, sigma = in_python(model, *case)
                assert_same(in_server(client, *case), (denoised, sigma), device)
                assert np.abs(case[0] - denoised).max() > 0.01 * sigma.min()
            raw = in_python(model, *cases[0], raw=True)
            assert_same(in_server(client, *cases[0], raw=True), raw, device)


def test_a_mask_gives_what_python_computes_on_its_bricks(bin_dir, random_model, device):
    model = Denoiser.load(random_model)
    shape = 21, 30, 43
    cases = make_cases(shape)
    corners, island = np.zeros((2, *shape), bool)
    corners[:5, :13, :20] = corners[11:, 19:, 27:] = True
    island[10:14, 11:20, 12:21] = island[10:14, 19:21, 20:29] = True
    # The server crops a tile to its live bricks, and only the estimator can tell.
    masked = [(corners, case) for case in cases] + [(island, case) for case in cases[:2]]
    with serving(bin_dir, random_model, device) as server:
        client = stillvox.Client(server.address)
        for mask, case in masked:
            served = in_server(client, *case, mask=mask.T)
            expected = in_python(model, *case, bricks=live_bricks(mask))
            assert_same(served, expected, device, where=mask)
            np.testing.assert_array_equal(served[0][~mask], case[0][~mask])
            with pytest.raises(AssertionError):
                assert_same(in_server(client, *case), expected, device, where=mask)


def test_intensities_may_have_any_scale(bin_dir, random_model, device):
    image, noise, _ = make_cases((9, 14, 18))[-1]
    expected = in_python(Denoiser.load(random_model), image, noise)
    with serving(bin_dir, random_model, device) as server:
        client = stillvox.Client(server.address)
        for scale in np.float32(1e-33), np.float32(1e33):
            served = [values / scale for values in in_server(client, image * scale, noise)]
            assert_same(served, expected, device)


@pytest.mark.parametrize(
    ("levels", "filters", "channels", "smoothing"), [(1, 1, 1, 1), (2, 35, 7, 63), (5, 5, 40, 3)]
)
def test_other_architectures_are_served_too(
    root, bin_dir, tmp_path, device, levels, filters, channels, smoothing
):
    manifest = default_manifest(root)
    manifest["unet"].update(levels=[{"channels": 8, "blocks": 1, "heads": 0}] * levels, groups=1)
    manifest["sigma_estimator"].update(filters=filters, channels=channels, smoothing=smoothing)
    model = Denoiser.load(save_random_model(Denoiser, manifest, tmp_path))
    with serving(bin_dir, tmp_path, device) as server:
        client = stillvox.Client(server.address)
        for case in make_cases((21, 18, 35)):
            assert_same(in_server(client, *case), in_python(model, *case), device)
        # At a fifth level, one voxel covers live and dead bricks.
        mask = np.zeros((32, 32, 48), bool)
        mask[0, 0, 0] = mask[27:, 27:, 43:] = True
        case = make_cases(mask.shape)[0]
        expected = in_python(model, *case, bricks=live_bricks(mask))
        assert_same(in_server(client, *case, mask=mask.T), expected, device, where=mask)


def truncate(name, size):
    return lambda folder: (folder / name).write_bytes((folder / name).read_bytes()[:size])


STEM = "unet.stem.weight"
DAMAGE = {
    "format_version is 2": edit_manifest(lambda m: m.update(format_version=2)),
    "unet.window is missing": edit_manifest(lambda m: m["unet"].pop("window")),
    "unet.levels[1].heads is 3": edit_manifest(lambda m: m["unet"]["levels"][1].update(heads=3)),
    "manifest.json: not valid JSON": truncate("manifest.json", 40),
    "weights.safetensors: No such file": lambda folder: (folder / "weights.safetensors").unlink(),
    "not a safetensors file": truncate("weights.safetensors", 5),
    "the file may be truncated": truncate("weights.safetensors", 100_000),
    f"{STEM} is missing": edit_weights(lambda t: t.pop(STEM)),
    f"{STEM} is [3], but": edit_weights(lambda t: t.update({STEM: torch.zeros(3)})),
    f"{STEM} has a value that is not finite": edit_weights(lambda t: t[STEM].fill_(torch.nan)),
    f"{STEM} has a dtype": edit_weights(lambda t: t.update({STEM: t[STEM].int()})),
    "extra has no place": edit_weights(lambda t: t.update(extra=torch.zeros(1))),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_damaged_model_is_refused_by_name(bin_dir, random_model, tmp_path, message):
    assert message in refusal(bin_dir, random_model, DAMAGE[message], tmp_path)
