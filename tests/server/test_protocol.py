"""Each field of denoise.proto, over loopback, with a model whose answer is known."""

import numpy as np
import pytest
import xxhash
from support.protocol import (
    DTYPES,
    GAUSSIAN,
    MASK,
    RICIAN,
    SERVING,
    SIGMA_MAP,
    TYPE_NUMBERS,
    Code,
    Connection,
    Request,
    chunks,
    header,
    noisy,
)
from support.server_process import ServerProcess, write_fake_model

SHAPE = (37, 41, 53)


@pytest.fixture(scope="module")
def client(bin_dir, tmp_path_factory):
    """The default model adds 8, or 10 to Rician noise."""
    models = tmp_path_factory.mktemp("models")
    write_fake_model(models / "a", shift=8, rician_shift=2)
    write_fake_model(models / "other/1", name="other", shift=1, estimates_sigma=False)
    write_fake_model(models / "other/3", name="other", version=3, shift=3)
    write_fake_model(models / "b", name="by-tile", mean_gain=0.01)
    with ServerProcess(bin_dir / "stillvox-fake-server", "--models", models) as server:
        yield Connection(server.address)


def integers(*shape, dtype="float32"):
    return np.round(noisy(*shape)).astype(dtype)


def maps(*names):
    return [{"name": name} for name in names]


@pytest.mark.parametrize("sent", ["int16", "uint16", "float16", "float32"])
@pytest.mark.parametrize("wanted", ["int16", "uint16", "float16", "float32"])
def test_real_voxel_types(client, sent, wanted):
    image = integers(2, 3, *SHAPE, dtype=sent)
    outputs = [{"name": "denoised", "voxel_type": TYPE_NUMBERS[wanted]}]
    answer = client.denoise(image, outputs=outputs)
    assert answer.output().shape == image.shape
    assert answer.same_bits((image + 10).astype(wanted))


def test_complex_voxels_are_two_gaussian_planes(client):
    image = (integers(2, 1, *SHAPE) + 2j * integers(*SHAPE)[::-1]).astype("complex64")
    answer = client.denoise(image, outputs=maps("sigma", "denoised", "residual"), sigma=3)
    assert [DTYPES[o.voxel_type] for o in answer.accepted.outputs[:2]] == ["float32", "complex64"]
    assert np.all(answer.output(0) == 3)
    assert answer.same_bits(image + (8 + 8j), 1)
    assert np.all(answer.output(2) == -8 - 8j)
    assert answer.summary.noise_model == GAUSSIAN


def test_integer_output_is_rounded_and_clamped(client):
    image = np.array([[[-9e9, -20, -7.5, -6.5, 2.6, 7e4, np.nan, np.inf]]], "float32")
    for name, expected in [
        ("int16", [-32768, -12, 0, 2, 11, 32767, 0, 32767]),
        ("uint16", [0, 0, 0, 2, 11, 65535, 0, 65535]),
    ]:
        outputs = [{"name": "denoised", "voxel_type": TYPE_NUMBERS[name]}]
        assert client.denoise(image, outputs=outputs).output().ravel().tolist() == expected


@pytest.mark.parametrize(
    ("last_voxel", "fields", "model"),
    [
        (5, {}, RICIAN),
        (-0.0, {}, RICIAN),
        (-np.inf, {}, RICIAN),
        (-1, {}, GAUSSIAN),
        (-1, {"noise_model": RICIAN}, RICIAN),
        (5, {"noise_model": GAUSSIAN}, GAUSSIAN),
        (5, {"raw": True, "sigma": 1}, GAUSSIAN),
    ],
)
def test_noise_model(client, last_voxel, fields, model):
    image = integers(200, 30, 30)
    image[-1, -1, -1] = last_voxel
    answer = client.run([header(image, **fields), *chunks(image, 10_000)])
    assert answer.summary.noise_model == model
    assert answer.same_bits(image + (10 if model == RICIAN else 8))


def test_sigma_is_given_or_estimated(client):
    given = client.denoise(noisy(*SHAPE), sigma=0.1).summary
    assert (given.sigma, given.sigma_estimated) == (0.1, False)
    answer = client.denoise(noisy(*SHAPE), outputs=maps("sigma"))
    assert (answer.summary.sigma, answer.summary.sigma_estimated) == (7, True)
    assert np.all(answer.output() == 7)


@pytest.mark.parametrize("per_volume", [False, True])
@pytest.mark.parametrize("image_first", [False, True])
def test_sigma_map(client, per_volume, image_first):
    image = noisy(3, 1, *SHAPE)
    sigma = noisy(*(image.shape if per_volume else SHAPE), seed=1)
    first = header(image, sigma_map={"per_volume": per_volume}, outputs=maps("sigma"))
    inputs = [chunks(sigma, 50_001, SIGMA_MAP), chunks(image)][:: -1 if image_first else 1]
    answer = client.run([first, *inputs[0], *inputs[1]])
    assert answer.same_bits(np.broadcast_to(sigma, image.shape))
    assert answer.summary.sigma == pytest.approx(sigma.mean(), rel=1e-3)
    assert not answer.summary.sigma_estimated


@pytest.mark.parametrize("strength", [0, 0.5, 1])
def test_mask_strength_and_residual(client, strength):
    image = integers(2, 2, *SHAPE)
    mask = (noisy(*SHAPE, seed=2) > 1100).astype("uint8") * 128
    fields = {"mask_mode": 1, "strength": strength, "outputs": maps("denoised", "residual")}
    answer = client.denoise(image, *chunks(mask, which=MASK), **fields)
    assert answer.same_bits(np.where(mask, image + np.float32(10 * strength), image))
    assert answer.same_bits(image - answer.output(), 1)


@pytest.mark.parametrize("dtype", ["float16", "float32", "complex64"])
def test_non_finite_voxels_come_back_and_are_counted(client, dtype):
    image = integers(*SHAPE, dtype=dtype)
    image[:20, :20, :20] = np.nan
    image[30, 30, 30:32] = np.inf, -np.inf
    answer = client.denoise(image, noise_model=GAUSSIAN)
    shift = 8 + 8j if dtype == "complex64" else 8
    expected = np.where(np.isfinite(image), image + shift, image)
    np.testing.assert_array_equal(answer.output()[0, 0], expected)
    assert answer.summary.non_finite_voxels == 20**3 + 2


def test_tile_offset_moves_the_cuts(client):
    image = np.broadcast_to(np.arange(90, dtype="float32")[:, None, None], (90, 40, 40)).copy()
    offsets = [{}, {"x": 3, "y": 5, "z": 7}, {"x": 2**32 - 1, "y": 2**31, "z": 2**32 - 2}]
    results = [client.denoise(image, model="by-tile", tile_offset=o).output() for o in offsets]
    assert len({result.tobytes() for result in results}) == len(offsets)
    for offset in offsets:
        assert client.denoise(image, tile_offset=offset).same_bits(image + 10)


def test_models_and_versions(client):
    listed = [(m.name, m.version, m.is_default, m.estimates_sigma) for m in client.models()]
    assert listed == [
        ("by-tile", 1, False, True),
        ("default", 1, True, True),
        ("other", 1, False, False),
        ("other", 3, False, True),
    ]
    assert client.models()[0].outputs == ["denoised", "residual", "sigma", "mask"]
    image = integers(4, 4, 4)
    for asked, version in [(0, 3), (1, 1), (3, 3)]:
        answer = client.denoise(image, model="other", model_version=asked, sigma=1)
        assert answer.same_bits(image + version)
        assert (answer.summary.model, answer.summary.model_version) == ("other", version)
    refused = client.denoise(image, model="other", model_version=1)
    assert (refused.code, "cannot estimate" in refused.message) == (Code.INVALID_ARGUMENT, True)


def test_results_stream_back_during_the_upload(client):
    image = integers(400, 30, 30)
    pieces = chunks(image, 100_000)
    stream = client.open(header(image, noise_model=GAUSSIAN), *pieces[:5])
    early = stream.read(lambda answer: answer.data)
    assert 0 < len(early.data[0]) < 500_000
    trailer = Request(trailer={"image_checksum": xxhash.xxh3_64_intdigest(image.tobytes())})
    answer = stream.send(*pieces[5:], trailer).close().read()
    assert answer.same_bits(image + 8)
    assert answer.progress == sorted(set(answer.progress))
    assert answer.progress[-1] == answer.accepted.tiles
    times = answer.summary.times
    stages = [times.receive_seconds, times.queue_seconds, times.compute_seconds, times.send_seconds]
    assert all(0 < stage <= times.total_seconds for stage in stages)


def test_a_chunk_in_an_unusual_encoding_is_understood(client):
    image = integers(2, 2, 2)
    unknown_field = b"\x78\x01"
    answer = client.run([header(image), chunks(image)[0].SerializeToString() + unknown_field])
    assert answer.same_bits(image + 10)


def test_health_and_reflection(client):
    assert client.health() == client.health("") == SERVING
    reflect = client.channel.stream_stream(
        "/grpc.reflection.v1.ServerReflection/ServerReflectionInfo"
    )
    list_services = b"\x3a\x00"
    assert b"stillvox.v1.DenoiseService" in next(reflect(iter([list_services])))
    for service, method in (
        (b"stillvox.v1.DenoiseService", b"ListModels"),
        (b"grpc.health.v1.Health", b"Watch"),
    ):
        file_containing_symbol = bytes([0x22, len(service)]) + service
        assert method in next(reflect(iter([file_containing_symbol])))
