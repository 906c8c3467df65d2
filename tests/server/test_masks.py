"""Given and automatic masks, with a model that adds 8 and spoils the bricks that it may skip."""

import numpy as np
import pytest
from support.protocol import GAUSSIAN, MASK, TYPE_NUMBERS, Code, Connection, chunks, header, noisy
from support.server_process import ServerProcess, write_fake_model

from stillvox_models.volumes import add_noise, read_scan, read_series

GIVEN, AUTOMATIC = 1, 2
SHAPE = (61, 70, 83)


@pytest.fixture(scope="module")
def server(bin_dir, tmp_path_factory):
    models = write_fake_model(tmp_path_factory.mktemp("models") / "a", shift=8).parent
    with ServerProcess(bin_dir / "stillvox-fake-server", "--models", models) as running:
        yield running


@pytest.fixture(scope="module")
def client(server):
    return Connection(server.address)


def ball(radius, centre=(30, 33, 40)):
    return np.linalg.norm(np.moveaxis(np.indices(SHAPE), 0, -1) - centre, axis=-1) < radius


def outputs(*names):
    return [{"name": name} for name in names]


def found(client, image, chunk_bytes=1 << 20):
    first = header(image, mask_mode=AUTOMATIC, outputs=outputs("mask"))
    masks = client.run([first, *chunks(image, chunk_bytes)]).output()
    assert (masks == masks[0, 0]).all()
    return masks[0, 0].astype(bool)


# A head with a dark skull, and a cavity that is open to the air.
HEAD = ball(20)
CAVITY = ball(7, (30, 33, 50)) | (ball(3, (30, 33, 58)) & HEAD)
TISSUE = HEAD & ~CAVITY & ~(ball(18) & ~ball(15))
CLEAN = np.where(TISSUE, 1000, 0).astype(np.float32)
FAR = ~ball(34)


@pytest.mark.parametrize("offset", [{}, {"x": 5, "y": 11, "z": 3}])
@pytest.mark.parametrize("dtype", ["int16", "float16", "float32", "complex64"])
def test_no_dead_brick_reaches_a_voxel_and_the_rest_keeps_its_bits(client, dtype, offset):
    mask = ball(14, (20, 28, 30)) | (np.random.default_rng(1).random(SHAPE) < 2e-4)
    image = np.round(noisy(2, 1, *SHAPE)).astype(dtype)
    # Any bits at all, signalling NaN among them.
    outside = image[..., ~mask]
    image[..., ~mask] = np.frombuffer(
        np.random.default_rng(2).bytes(outside.nbytes), dtype
    ).reshape(outside.shape)
    wanted = [{"name": "denoised", "voxel_type": TYPE_NUMBERS[dtype]}, *outputs("sigma", "mask")]
    fields = {"mask_mode": GIVEN, "outputs": wanted, "tile_offset": offset}
    answer = client.denoise(image, *chunks(mask, which=MASK), **fields)
    image[..., mask] += 8 + 8j if dtype == "complex64" else 8
    assert answer.same_bits(image)
    assert (answer.output(1) == 7 * mask).all()
    assert (answer.output(2) == mask).all()
    assert answer.summary.sigma == 7


def test_an_empty_mask_returns_the_input_without_the_model(server, client):
    image, before = noisy(*SHAPE), server.metrics()["stillvox_tiles_total"]
    answer = client.denoise(image, *chunks(np.zeros(SHAPE, bool), which=MASK), mask_mode=GIVEN)
    assert answer.same_bits(image)
    assert answer.summary.sigma == 0
    assert server.metrics()["stillvox_tiles_total"] == before


def test_without_a_mask_every_voxel_is_inside(client):
    assert (client.denoise(noisy(*SHAPE), outputs=outputs("mask")).output() == 1).all()


def coils(count, signal=2 * CLEAN):
    noise = 20 * np.random.default_rng(0).standard_normal((2 * count, *SHAPE), np.float32)
    noise[0] += signal
    return np.linalg.norm(noise, axis=0)


# From 0 to 1 along the first axis.
DEPTH = np.linspace(0, 1, SHAPE[0], dtype=np.float32)[:, None, None]


RICIAN = add_noise(CLEAN, 100, rician=True)
WITH_AIR = {
    "rician": RICIAN,
    "strong noise": add_noise(CLEAN, 300, rician=True),
    "signed": add_noise(-CLEAN, 100),
    "complex": (add_noise(0 * CLEAN, 100) + 1j * add_noise(CLEAN, 100)[::-1]).astype("complex64"),
    "eight coils": coils(8),
    "surface coil": coils(1, 0.1 * CLEAN * 2000**DEPTH),
    "eight surface coils": coils(8, 0.2 * CLEAN * 2000**DEPTH),
    "uneven noise": add_noise(CLEAN, 1, rician=True) * (1 + 9 * DEPTH * ~HEAD),
    "int16": add_noise(CLEAN, 100).astype("int16"),
    "coarse integers": np.round(RICIAN / 60).astype("uint16"),
    "float16": RICIAN.astype("float16"),
    "tiny": RICIAN * np.float32(1e-30),
    "huge": RICIAN * np.float32(2e35),
    "zeroed": RICIAN * HEAD,
    "zeroed corners": RICIAN * ball(42),
    "NaN for air": np.where(HEAD, RICIAN, np.float32("nan")),
    "scattered infinities": np.where(noisy(*SHAPE) < 1001, np.float32("inf"), RICIAN),
}


@pytest.mark.parametrize("case", WITH_AIR)
def test_the_whole_head_is_kept_and_the_air_is_not(client, case):
    mask = found(client, WITH_AIR[case])
    assert mask[HEAD].all()
    assert not mask[FAR].any()


NO_AIR = {
    "constant": np.full(SHAPE, 5, np.float32),
    "noise alone": add_noise(0 * CLEAN, 1, rician=True),
    "dim tissue all round": add_noise(CLEAN + 150, 40, rician=True),
    "dark tissue all round": add_noise(CLEAN + 40, 2, rician=True),
    "tissue fading from a coil": coils(1, 120 * 40**DEPTH),
    "tissue fading from eight coils": coils(8, 150 * 100**DEPTH),
    "tissue fading to a plateau": coils(1, 150 + 6000 * np.exp(-8 * DEPTH)),
    "air below zero": add_noise(CLEAN - 1000, 30),
    "one voxel": np.ones((1, 1, 1), np.float32),
    "one row": noisy(1, 1, 500),
}


@pytest.mark.parametrize("case", NO_AIR)
def test_in_doubt_everything_is_kept(client, case):
    assert found(client, NO_AIR[case]).all()


def test_a_sliver_of_air_does_not_make_air_of_dim_tissue(client):
    signal = np.broadcast_to(120 * 40**DEPTH * (DEPTH < 0.92), SHAPE)
    assert found(client, coils(1, signal))[signal > 0].all()


@pytest.mark.parametrize("axis", range(3))
def test_a_single_slice(client, axis):
    mask = found(client, np.moveaxis(RICIAN[30:31], 0, axis))
    mask = np.moveaxis(mask, axis, 0)[0]
    assert mask[HEAD[30]].all()
    assert not mask[0, 0] and not mask[-1, -1]


def test_a_series_has_one_mask_that_covers_each_volume(client):
    moved = ball(6, (52, 60, 12))
    dim = add_noise(moved.astype(np.float32), 0.1, rician=True)
    mask = found(client, np.stack([RICIAN, 0 * RICIAN, dim])[:, None])
    assert mask[HEAD | moved].all()
    assert mask.mean() < 0.4


def test_the_mask_does_not_depend_on_the_chunks(client):
    assert (found(client, RICIAN, 1001) == found(client, RICIAN)).all()


def test_an_automatic_mask_is_applied_as_a_given_one(client):
    fields = {"mask_mode": AUTOMATIC, "noise_model": GAUSSIAN}
    answer = client.denoise(RICIAN, **fields)
    expected = np.where(found(client, RICIAN), RICIAN + 8, RICIAN)
    np.testing.assert_array_equal(answer.output()[0, 0], expected)
    assert client.denoise(0 * CLEAN, **fields).same_bits(0 * CLEAN)
    assert client.denoise(RICIAN, *chunks(HEAD, which=MASK), **fields).code == Code.INVALID_ARGUMENT


@pytest.mark.parametrize("sigma", [0.01, 0.05, 0.15])
def test_the_bundled_scan(root, client, sigma):
    clean = read_scan(root / "samples/colin27_t1w.nii.gz")
    mask = found(client, add_noise(clean, sigma, rician=True))
    assert mask[clean > 0.05].mean() > 0.999
    assert mask.mean() < 0.8


def test_a_diffusion_series_as_the_scanner_wrote_it(client, data_dir):
    series = read_series(data_dir / "noisy/nottingham_dwi_b1000.nii.gz")
    mask = found(client, series[:, None])
    assert mask[series[0] > 0.1 * np.percentile(series[0], 99.9)].all()
    assert not mask.all()
