"""The served adaptive_unet against the one that is trained, on random weights.

Arrays are (z, y, x). tests/kernels/adaptive_tile_test.cc holds each stage on CUDA to the CPU's.
"""

import json
from concurrent.futures import ThreadPoolExecutor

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
from support.protocol import G_FACTOR, GAUSSIAN, MASK, RICIAN, SIGMA_MAP, Connection, chunks, header
from torch.nn import functional

from stillvox_models.adaptive.denoiser import CONDITIONS, AdaptiveDenoiser

SHAPE = 13, 18, 22
SIGMA = 20.0


def default_manifest(root):
    return json.loads((root / "models/default/manifest.json").read_text())


@pytest.fixture(scope="module")
def folder(root, tmp_path_factory):
    return save_random_model(
        AdaptiveDenoiser, default_manifest(root), tmp_path_factory.mktemp("random")
    )


@pytest.fixture(scope="module")
def model(folder):
    return AdaptiveDenoiser.load(folder)


@pytest.fixture(scope="module", params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("no GPU")
    return request.param


@pytest.fixture(scope="module")
def server(bin_dir, folder, device):
    with serving(bin_dir, folder, device) as running:
        yield running


@pytest.fixture(scope="module")
def client(server):
    return Connection(server.address)


def scan(shape=SHAPE, seed=0):
    """A bright ball in air, with a winding phase and complex noise."""
    rng = np.random.default_rng(seed)
    z, y, x = np.meshgrid(*((np.arange(n) + 0.5) / n - 0.5 for n in shape), indexing="ij")
    clean = (x * x + y * y + z * z < 0.2) * (300 + 200 * x) * np.exp(1j * (20 * x + 9 * y * z))
    noise = rng.normal(0, SIGMA, (2, *shape))
    return (clean + noise[0] + 1j * noise[1]).astype(np.complex64)


def edited(image, *edits):
    image = image.copy()
    for where, value in edits:
        image[where] = value
    return image


def make_cases():
    rng = np.random.default_rng(1)
    complex_image = scan()
    magnitude, signed = np.abs(complex_image), complex_image.real.copy()
    stray = rng.random(SHAPE) < 0.05
    sigma_map = rng.uniform(10, 30, SHAPE).astype(np.float32)
    flat = edited(magnitude, (np.s_[:, :5], 40), (np.s_[5:9, 8:12, 9:14], 500), (stray, 0))
    holes = (np.s_[3:6, 4:9, 7], np.nan), (np.s_[8, 9, 10:12], -np.inf)
    corners = edited(
        np.zeros((21, 30, 35), bool), (np.s_[:5, :13, :20], 1), (np.s_[11:, 19:, 27:], 1)
    )
    corners &= rng.random(corners.shape) < 0.9
    turns = rng.uniform(-np.pi, np.pi, SHAPE)
    luck = rng.random(SHAPE)
    air, wild = np.abs(scan(SHAPE, 1)) < 100, 300 * np.tan(np.pi * luck)
    air[..., :5] = True

    def in_air(image, background):
        return edited(image, (air, background[air]))

    return {
        "plain": (magnitude, {}),
        "signed": (signed, {}),
        "negated": (-magnitude, {}),
        "mostly negative": (-signed, {}),
        "gaussian": (magnitude, {"noise": "gaussian"}),
        "rician with negatives": (signed, {"noise": "rician"}),
        "stray negative": (edited(magnitude, (np.s_[2, 3, 4], -900)), {}),
        "given sigma": (magnitude, {"sigma": SIGMA}),
        "sigma below the noise": (magnitude, {"sigma": SIGMA, "sigma_scale": 0.01}),
        "sigma map": (signed, {"sigma": sigma_map}),
        "sigma map with zeros": (magnitude, {"sigma": edited(sigma_map, (np.s_[..., :6], 0))}),
        "sigma scale": (magnitude, {"sigma_scale": 1.5}),
        "g-factor": (
            magnitude,
            {"g_factor": edited(sigma_map, (np.s_[:2], 0)), "sigma_scale": 0.8},
        ),
        "eight coils": (np.hypot(magnitude, 70), {"coils": 8, "sigma": SIGMA}),
        "four coils, estimated": (np.hypot(magnitude, 50), {"coils": 4}),
        "raw": (flat, {"raw": True, "sigma": SIGMA / 10}),
        "flat backgrounds": (flat, {}),
        "wild values": (in_air(magnitude, wild), {}),
        "huge values, and a map": (in_air(magnitude, 1e9 * luck), {"sigma": sigma_map}),
        "ripple": (edited(magnitude, (np.s_[..., :9], 1e-3 * (luck[..., :9] - 0.5))), {}),
        "complex with wild values": (in_air(complex_image, wild), {}),
        "outliers": (edited(magnitude, (np.s_[6, 9, 11], 1e9), (np.s_[0, 0, :2], -1e6)), {}),
        "holes": (edited(magnitude, *holes), {}),
        "masked": (np.abs(scan(corners.shape)), {"mask": corners}),
        "one slice": (np.abs(scan((1, 30, 33))), {}),
        "thin": (np.abs(scan((37, 2, 7))), {}),
        "whole cells": (np.abs(scan((16, 8, 24))), {}),
        "complex": (complex_image, {}),
        "complex with background": (
            edited(complex_image, (np.s_[:3], 0), *holes),
            {"sigma": sigma_map},
        ),
        "random phase": ((complex_image * np.exp(1j * turns)).astype(np.complex64), {}),
        "rough phase": ((complex_image * np.exp(0.55j * turns)).astype(np.complex64), {}),
        "complex masked": (scan(corners.shape), {"mask": corners}),
        "complex slice": (scan((1, 15, 9)), {"sigma": SIGMA}),
        "real as complex": (magnitude.astype(np.complex64), {}),
        "signed as complex": (signed.astype(np.complex64), {}),
    }


CASES = make_cases()


@torch.no_grad()
def in_python(model, image, *, noise=None, mask=None, **options):
    """The denoised image and its sigma."""
    multiple = max(4, 2 ** (len(model.manifest["unet"]["levels"]) - 1))
    padding = [n for length in image.shape[::-1] for n in (0, -length % multiple)]

    def padded(volume, mode="constant"):
        return functional.pad(torch.from_numpy(volume)[None, None], padding, mode)

    options = {name: padded(value) if np.ndim(value) else value for name, value in options.items()}
    options.setdefault(
        "coils", 0 if options.get("raw") else {"gaussian": 0, "rician": 1}.get(noise)
    )
    if mask is not None:
        options["bricks"] = padded(live_bricks(mask), "replicate")[0].bool()
    # Training has no holes, and no complex image that is really a real one.
    inside = np.isfinite(image) & (True if mask is None else mask)
    seen = np.where(inside, image, 0)
    seen = seen if seen.imag.any() else seen.real.copy()
    # Nor has it negated magnitudes, or raw jobs, whose spectrum and excess conditions are 0.
    sign = -1 if np.isrealobj(seen) and seen.max() < 0 else 1
    kept = torch.arange(CONDITIONS) < (4 if options.get("raw") else CONDITIONS)
    with model.unet.embed.register_forward_pre_hook(lambda _, inputs: inputs[0] * kept):
        results = model(padded(sign * seen), inside=padded(inside), **options)
    denoised, sigma = (v[0, 0][tuple(map(slice, image.shape))].numpy() for v in results)
    return np.where(sigma > 0, sign * denoised, image), sigma


@pytest.mark.parametrize("case", ["plain", "wild values", "ripple", "complex"])
def test_training_s_model_gives_the_same_on_its_device(folder, model, device, case):
    image = torch.from_numpy(CASES[case][0][None, None, :12, :16, :20])
    with torch.no_grad():
        wanted, found = model(image), AdaptiveDenoiser.load(folder).to(device)(image.to(device))
    for ours, theirs in zip(found, wanted, strict=True):
        torch.testing.assert_close(ours.cpu(), theirs, atol=0.1 * SIGMA, rtol=0.03)


def messages(image, *, noise=None, mask=None, sigma=None, g_factor=None, **fields):
    """The header, and the chunks."""
    inputs = []
    if mask is not None:
        fields["mask_mode"] = 1
        inputs += chunks(mask, which=MASK)
    if np.ndim(sigma):
        fields["sigma_map"] = {}
        inputs += chunks(sigma, which=SIGMA_MAP)
    else:
        fields["sigma"] = sigma
    if g_factor is not None:
        fields["g_factor"] = {}
        inputs += chunks(g_factor, which=G_FACTOR)
    fields["noise_model"] = {"gaussian": GAUSSIAN, "rician": RICIAN}.get(noise)
    outputs = [{"name": "denoised"}, {"name": "sigma"}]
    return [header(image, outputs=outputs, **fields), *inputs, *chunks(image)]


def in_server(client, image, **options):
    answer = client.run(messages(image, **options))
    return answer.output(0)[0, 0], answer.output(1)[0, 0]


def assert_small(errors, tolerance, stage, quantile=1):
    size = np.quantile(errors, quantile)
    assert size < tolerance, (
        f"{stage}: the error is {size:.3g} where {tolerance:.3g} is allowed; its median is "
        f"{np.median(errors):.3g}, and {np.sum(~(errors < tolerance))} of {errors.size} are over"
    )


def assert_served_as_in_python(client, model, device, image, options):
    """Goes through the stages in order, so that a failure names the first that differs."""
    denoised, sigma = in_server(client, image, **options)
    expected, expected_sigma = in_python(model, image, **options)
    # A GPU computes in float16.
    tolerance, sigma_tolerance = (2e-4, 1e-4) if device == "cpu" else (4e-2, 2e-2)
    inside = expected_sigma > 0
    np.testing.assert_array_equal(sigma > 0, inside, "which voxels are inside")
    np.testing.assert_array_equal(denoised[~inside], image[~inside], "voxels that are not inside")
    assert_small(
        np.abs(sigma[inside] / expected_sigma[inside] - 1), sigma_tolerance, "the estimator"
    )

    image, denoised, expected, sigma = (v[inside] for v in (image, denoised, expected, sigma))
    assert np.abs((expected - image) / sigma).max() > 0.1, "the reference does nothing"
    kept = expected == image
    assert (denoised[kept] != image[kept]).sum() <= 2, "the background, or the noise model"

    def error(served, reference):
        return np.abs(served - reference) / (sigma + 1e-3 * np.abs(reference))

    if np.iscomplexobj(image) and image.imag.any():
        assert_small(error(np.abs(denoised), np.abs(expected)), tolerance, "the UNet's magnitude")
        # A phase is ill-conditioned where the value that gives it is near zero.
        assert_small(error(denoised, expected), tolerance, "the UNet's phase", 0.99)
        return
    assert not np.imag(denoised).any(), "the imaginary part of a real image"
    if options.get("coils", 1) > 1:
        # So is a root just above the floor.
        floor = sigma * np.sqrt(2 * options["coils"] - 2)
        denoised, expected = (
            np.hypot(denoised, floor),
            np.hypot(expected, floor * expected_sigma[inside] / sigma),
        )
        tolerance += sigma_tolerance * np.sqrt(2 * options["coils"])
    assert_small(error(denoised, expected), tolerance, "the features or the UNet")


@pytest.mark.parametrize("case", CASES)
def test_the_server_computes_the_python_network(client, model, device, case):
    assert_served_as_in_python(client, model, device, *CASES[case])


def test_each_tile_chooses_its_noise_model(client):
    rician = {"plain", "negated", "stray negative", "outliers", "real as complex"}
    rician |= {"wild values", "ripple"}
    for case in rician | {"signed", "mostly negative", "complex", "signed as complex"}:
        chosen = client.run(messages(CASES[case][0])).summary.noise_model
        assert chosen == (RICIAN if case in rician else GAUSSIAN), case


def test_a_random_phase_is_kept_and_its_magnitude_denoised_alone(client, device):
    image, _ = CASES["random phase"]
    denoised, sigma = in_server(client, image)
    alone, _ = in_server(client, np.abs(image))
    errors = np.abs(denoised - alone * image / np.abs(image)) / sigma
    assert_small(errors, 2e-4 if device == "cpu" else 2e-2, "a random phase")


def test_a_raw_complex_image_is_denoised_as_its_two_parts(client):
    image, _ = CASES["complex"]
    whole, real, imag = (
        in_server(client, values.copy(), raw=True, sigma=SIGMA)[0]
        for values in (image, image.real, image.imag)
    )
    np.testing.assert_array_equal(whole, real + 1j * imag)


def test_output_does_not_wait_for_the_noise_model(client):
    frames = np.stack([CASES["plain"][0], CASES["signed"][0]])[:, None]
    first, second = chunks(frames, frames[0].nbytes)
    stream = client.open(header(frames), first)
    assert stream.read(lambda answer: answer.data).data
    answer = stream.send(second).close().read()
    assert answer.same_bits(np.stack([in_server(client, frame[0])[0] for frame in frames]))
    assert answer.summary.noise_model == GAUSSIAN


def test_what_a_mask_leaves_out_changes_no_bit_inside(client):
    for case in "masked", "complex masked":
        image, options = CASES[case]
        mask = options["mask"]
        expected = in_server(client, image, mask=mask)
        for value in -3e38, 0, np.nan:
            served = in_server(client, edited(image, (~mask, value)), mask=mask)
            for actual, reference in zip(served, expected, strict=True):
                np.testing.assert_array_equal(actual[mask], reference[mask], f"{case}, {value}")


def test_the_sigma_output_as_a_map_gives_the_same_bits(client):
    for case in "plain", "flat backgrounds", "complex":
        image, _ = CASES[case]
        denoised, sigma = in_server(client, image)
        np.testing.assert_array_equal(in_server(client, image, sigma=sigma)[0], denoised, case)


def test_intensities_may_have_any_scale(client, device):
    for case in "plain", "complex":
        image, _ = CASES[case]
        denoised, sigma = in_server(client, image)
        for scale in np.float32(1e-32), np.float32(1e32):
            scaled = in_server(client, image * scale)
            tolerance = 1e-3 if device == "cpu" else 2e-2
            np.testing.assert_allclose(scaled[1] / scale, sigma, tolerance, err_msg=case)
            errors = np.abs(np.abs(scaled[0] / scale) - np.abs(denoised)) / sigma
            assert_small(errors, 2 * tolerance, f"{case} times {scale}")


def test_the_largest_values_leave_everything_finite(client):
    largest = np.finfo(np.float32).max
    for case in "plain", "signed", "complex":
        image = edited(CASES[case][0], (np.s_[4:6, 7, 7:10], largest), (np.s_[4, 8, 8], -largest))
        assert np.isfinite(in_server(client, image)).all(), case


def test_an_image_with_no_noise_comes_back_unchanged(client):
    for image in (
        np.zeros(SHAPE),
        np.full(SHAPE, -0.1),
        np.full((1, 1, 1), 7),
        np.full(SHAPE, 1 + 2j),
    ):
        sent = image.astype(np.complex64 if np.iscomplexobj(image) else np.float32)
        for options in {}, {"sigma": 1.0}:
            np.testing.assert_array_equal(in_server(client, sent, **options)[0], sent)


def test_a_mixed_batch_gives_each_job_the_bits_that_it_gets_alone(server):
    shape = 9, 12, 18
    mask = edited(np.ones(shape, bool), (np.s_[:, 2:5], False))
    g_factor = np.abs(scan(shape)) + 100
    settings = [{}, {"sigma": SIGMA}, {"noise": "gaussian"}, {"mask": mask}, {"g_factor": g_factor}]
    jobs = []
    for seed in range(10):
        image = scan(shape, seed) * (1 + seed)
        image = [np.abs(image), image.real.copy(), image][seed % 3]
        first, *rest = messages(image, **settings[seed % len(settings)])
        jobs.append((Connection(server.address), first, rest))
    alone = [connection.run([first, *rest]).output() for connection, first, rest in jobs]

    def mixed_batches():
        return server.metrics()["stillvox_mixed_batches_total"]

    before = mixed_batches()
    with ThreadPoolExecutor(len(jobs)) as pool:
        for _ in range(50):
            streams = [connection.open(first).await_acceptance() for connection, first, _ in jobs]
            for stream, (_, _, rest) in zip(streams, jobs, strict=True):
                stream.send(*rest).close()
            for job, answer in enumerate(pool.map(lambda stream: stream.read(), streams)):
                assert answer.same_bits(alone[job]), f"job {job}"
            if mixed_batches() > before:
                return
    pytest.fail("no batch held tiles of two jobs")


def test_other_widths_and_depths_are_served_too(root, bin_dir, tmp_path, device):
    manifest = default_manifest(root)
    narrow = {"channels": 8, "blocks": 1, "heads": 0}
    manifest["unet"].update(levels=[narrow] * 4, groups=1)
    manifest["noise_estimator"]["unet"].update(levels=[narrow] * 3, groups=2)
    manifest["noise_estimator"]["smoothing"] = 63
    model = AdaptiveDenoiser.load(save_random_model(AdaptiveDenoiser, manifest, tmp_path))
    with serving(bin_dir, tmp_path, device) as server:
        for case in "plain", "complex masked":
            assert_served_as_in_python(Connection(server.address), model, device, *CASES[case])


FILTERS = "noise_estimator.filters.weight"
DAMAGE = {
    "noise_estimator is missing": edit_manifest(lambda m: m.pop("noise_estimator")),
    "noise_estimator.smoothing is 4": edit_manifest(
        lambda m: m["noise_estimator"].update(smoothing=4)
    ),
    "noise_estimator.unet.levels[0].channels is 32": edit_manifest(
        lambda m: m["noise_estimator"]["unet"].update(groups=5)
    ),
    f"{FILTERS} is [3], but": edit_weights(lambda t: t.update({FILTERS: torch.zeros(3)})),
    "unet.complex_stem.weight is missing": edit_weights(
        lambda t: t.pop("unet.complex_stem.weight")
    ),
    "extra has no place": edit_weights(lambda t: t.update(extra=torch.zeros(1))),
    "the known-answer check failed": edit_weights(lambda t: t["unet.head.weight"].mul_(100)),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_damaged_model_is_refused_by_name(bin_dir, folder, tmp_path, message):
    assert message in refusal(bin_dir, folder, DAMAGE[message], tmp_path)
