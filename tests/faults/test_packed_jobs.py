"""Jobs that send only the voxels which their mask marks."""

import grpc
import numpy as np
import pytest
import xxhash
from client.fake_server import FakeServer
from faults.test_security import pki, tls_flags  # noqa: F401
from faults.test_stripes import Balancer, flip_a_bit
from support.load_process import run_load
from support.protocol import (
    MASK,
    SIGMA_MAP,
    Code,
    Connection,
    Request,
    assert_recovered,
    chunks,
    header,
    noisy,
)
from support.server_process import PATIENCE, eventually

from stillvox import _wire

IMAGE, PROVIDED, JOINT = 1, 1, 1
CHUNK = 4096
MODEL = {"takes_mask": True, "shift": 1}


def runs_of(mask):
    edges = np.flatnonzero(np.diff(mask.ravel() != 0, prepend=False, append=False)).reshape(-1, 2)
    return np.stack([edges[:, 0], np.cumsum(edges[:, 1] - edges[:, 0])], 1).astype("<u4")


def numbered(array, which):
    data = array.tobytes()
    parts = (data[at : at + CHUNK] for at in range(0, len(data), CHUNK))
    fields = ({"data": part, "checksum": xxhash.xxh3_64_intdigest(part)} for part in parts)
    return [Request(stripe_chunk={"array": which, "index": i, **f}) for i, f in enumerate(fields)]


def packed_header(image, runs, **fields):
    packing = {"mask_mode": PROVIDED, "stripe_chunk_bytes": CHUNK, "mask_runs": len(runs)}
    return header(image, **packing | fields)


def gather(messages):
    """Each output's bytes, and the summary."""
    messages, outputs = list(messages), {}
    back = [m.stripe_chunk for m in messages if m.HasField("stripe_chunk")]
    for chunk in sorted(back, key=lambda chunk: chunk.index):
        assert xxhash.xxh3_64_intdigest(chunk.data) == chunk.checksum
        outputs.setdefault(chunk.array, bytearray()).extend(chunk.data)
    return outputs, messages[-1].summary


def assert_packing_changes_nothing(connection, image, mask, sigmas=None, whole=None, **fields):
    """Compares it, with its chunks shuffled, with an ordinary job of `whole` or of the image."""
    maps = [] if sigmas is None else [(sigmas, SIGMA_MAP)]
    if maps:
        fields["sigma_map"] = {}
    inputs = [c for array, which in [(mask, MASK), *maps] for c in chunks(array, which=which)]
    # The last of these leaves all of the image in the server's memory.
    images = [image] if whole is None else [whole, image]
    expected, *_ = (connection.denoise(i, *inputs, mask_mode=PROVIDED, **fields) for i in images)

    runs, inside = runs_of(mask), mask != 0
    job = connection.open(packed_header(image, runs, **fields)).await_acceptance()
    assert job.answer.accepted.packed
    rest = [c for pair in [(image[..., inside], IMAGE), *maps] for c in numbered(*pair)]
    order = np.random.default_rng(len(rest)).permutation(len(rest))
    job.send(*reversed(numbered(runs, MASK)), *(rest[i] for i in order))
    outputs, summary = gather(job.close().call)
    for index in range(len(expected.accepted.outputs)):
        assert outputs[index] == expected.output(index)[..., inside].tobytes(), index
    assert summary.sigma == expected.summary.sigma
    assert summary.noise_model == expected.summary.noise_model
    assert summary.non_finite_voxels == (~np.isfinite(image[..., inside])).sum()


def ball(shape):
    axes = np.meshgrid(*(np.linspace(-1, 1, n) for n in shape), indexing="ij")
    return (sum(axis**2 for axis in axes) < 0.7).astype(np.uint8)


def test_random_jobs_get_the_bits_of_whole_ones_and_nothing_of_an_earlier_job(fake_server):
    # This model adds its tile's mean, so it shows what the server has put outside the mask.
    tiling = {"multiple": 2, "overlap": 2, "max_voxels": 4000}
    server = fake_server(model=MODEL | {"mean_gain": 0.01, "tiling": tiling})
    connection = Connection(server.address)
    for seed in range(40):
        random = np.random.default_rng(seed)
        shape = (*random.integers(1, 3, 2), *random.integers(1, 36, 3))
        dtype = ["float32", "int16", "float16", "complex64"][seed % 4]
        image = noisy(*shape, seed=seed).astype(dtype)
        flips = random.random(shape[2:]) < [0.5, 0.05, 0.0005][seed % 3]
        mask = (np.cumsum(flips).reshape(flips.shape) % 2 * 7).astype(np.uint8)
        mask.flat[random.integers(mask.size)] = 1
        assert_packing_changes_nothing(
            connection,
            image,
            mask,
            sigmas=noisy(*mask.shape) if seed % 5 == 0 else None,
            whole=np.where(mask, image, 0),
            outputs=[{"name": "denoised"}, {"name": "mask", "voxel_type": 2}, {"name": "sigma"}],
        )
    server.wait_until_idle()


@pytest.mark.parametrize(
    ("dtype", "frames", "fields"),
    [
        ("float32", 1, {}),
        ("int16", 1, {"coils": 4, "strength": 0.5}),
        ("complex64", 1, {}),
        ("float32", 1, {"raw": True, "sigma": 30}),
        ("float32", 6, {"frame_mode": JOINT}),
        ("complex64", 6, {"frame_mode": JOINT}),
    ],
)
def test_the_default_model_needs_nothing_from_outside_the_mask(server, dtype, frames, fields):
    mask, random = ball((14, 16, 18)), np.random.default_rng(0)
    real, imaginary = random.normal(0, 30, (2, frames, 1, *mask.shape))
    image = 400 + 200 * np.sin(np.arange(18) / 2) + real + 1j * imaginary
    image = (image if dtype == "complex64" else abs(image)).astype(dtype)
    spoilers = [-30000, 30000, 0] if dtype == "int16" else [-1e30, 1e30, np.nan, np.inf, -5, 0]
    image[..., mask == 0] = random.choice(spoilers, image[..., mask == 0].shape)
    outputs = [{"name": "denoised"}, {"name": "sigma"}]
    assert_packing_changes_nothing(
        Connection(server.address), image, mask, outputs=outputs, **fields
    )


def test_a_model_that_looks_outside_the_mask_gets_the_whole_image(fake_server, server):
    image, mask = noisy(4, 16, 16), ball((4, 16, 16))
    for address, fields in (fake_server().address, {}), (server.address, {"model_version": 1}):
        job = Connection(address).open(packed_header(image, runs_of(mask), **fields))
        assert not job.await_acceptance().answer.accepted.packed
        outputs, _ = gather(job.send(*numbered(mask, MASK), *numbered(image, IMAGE)).close().call)
        assert len(outputs[0]) == image.nbytes


def test_wrong_runs_and_chunks_are_named(fake_server):
    server, image = fake_server(model={"takes_mask": True}), noisy(8, 16, 16)
    connection = Connection(server.address)
    good, voxels = [[10, 1000], [1020, 1500]], numbered(image.ravel()[:1500], IMAGE)

    def job(runs, *rest, **fields):
        runs = np.array(runs, "<u4")
        return [packed_header(image, runs, **fields), *numbered(runs, MASK), *rest]

    for messages, words in [
        (job(good, mask_mode=0), "needs MASK_MODE_PROVIDED and stripe_chunk_bytes"),
        (job(good, stripe_chunk_bytes=0), "needs MASK_MODE_PROVIDED and stripe_chunk_bytes"),
        (job(good, mask_runs=2**32 - 1), "mask_runs is 4294967295; a mask of this shape has at"),
        (job(good, mask_runs=3), "chunk 0 of the mask has 16 bytes; it must have 24"),
        (job([[10, 1000], [1009, 1500]]), "run 1 of the mask has 500 voxels from index 1009"),
        (job([[10, 1000], [1020, 1000]]), "run 1 of the mask has 0 voxels"),
        (job([[10, 1000], [1020, 999]]), "run 1 of the mask has -1 voxels"),
        (job([[2047, 2]]), "lie between 0 and 2048"),
        (job([[2**32 - 1, 2**32 - 1]]), "lie between 0 and 2048"),
        (job(good)[:1], "the mask is too short"),
        ([job(good)[0], voxels[0]], "arrived before the whole mask"),
        (job(good, job([[0, 1], [2, 2]])[1]), "chunk 0 of the mask arrived twice"),
        (job(good, voxels[0]), "the image is too short: 4096 bytes"),
        (job(good, numbered(image, IMAGE)[1]), "has 4096 bytes; it must have 1904"),
        (job([[0, 1024]], voxels[1]), "past its end; the last is 0"),
    ]:
        answer = connection.run(messages)
        assert answer.code == Code.INVALID_ARGUMENT and words in answer.message, answer.message
    damaged = job(good)
    damaged[1].stripe_chunk.checksum ^= 1
    assert connection.run(damaged).code == Code.DATA_LOSS
    assert_recovered(server)


def open_with_a_stripe_that_goes_first(server, image, mask):
    connection = Connection(server.address)
    job = connection.open(packed_header(image, runs_of(mask))).await_acceptance()
    key = "stillvox-stripe-key", job.answer.accepted.stripe_key
    method = connection.channel.stream_stream(
        f"/{_wire.SERVICE}/Stripe",
        Request.SerializeToString,
        _wire.message_class("StripeResponse").FromString,
    )
    stripe = method(iter(numbered(image[mask != 0], IMAGE)), timeout=PATIENCE, metadata=[key])
    assert next(stripe).HasField("joined")
    # A round trip on the same connection, by the end of which the stripe's chunks have arrived.
    connection.models()
    return job, stripe


def test_a_stripe_waits_for_the_mask(fake_server):
    image, mask = noisy(16, 16, 16), ball((16, 16, 16))
    job, stripe = open_with_a_stripe_that_goes_first(fake_server(model=MODEL), image, mask)
    job.send(*numbered(runs_of(mask), MASK)).close()
    outputs, _ = gather([*stripe, *job.call])
    assert outputs[0] == (image[mask != 0] + 1).tobytes()


@pytest.mark.parametrize(
    ("closes", "code"), [(False, Code.DEADLINE_EXCEEDED), (True, Code.INVALID_ARGUMENT)]
)
def test_a_mask_that_never_comes_ends_every_stream(fake_server, closes, code):
    server = fake_server(*([] if closes else ["--stall-timeout", "2s"]), model=MODEL)
    job, stripe = open_with_a_stripe_that_goes_first(server, noisy(8, 8, 8), ball((8, 8, 8)))
    assert (job.close() if closes else job).read().code == code
    with pytest.raises(grpc.RpcError) as ending:
        next(stripe)
    assert ending.value.code() == code
    server.wait_until_idle()


def test_the_runs_count_towards_the_budget_but_keep_no_job_out(fake_server):
    tiling = {"multiple": 2, "overlap": 2, "max_voxels": 1 << 20}
    server = fake_server("--memory-budget", "3MiB", model=MODEL | {"tiling": tiling})
    image, reserved = noisy(64, 64, 64), {}
    for runs in 1, 50_000, 131_072:
        job = Connection(server.address).open(packed_header(image, range(runs)))
        assert job.await_acceptance().answer.accepted.packed == (runs < 131_072)
        reserved[runs] = server.metrics()["stillvox_memory_reserved_bytes"]
        job.call.cancel()
        server.wait_until_idle()
    assert reserved[50_000] > reserved[1] == reserved[131_072]


@pytest.fixture
def masked_load(bin_dir, tmp_path):
    """Fails unless each result has the bits of the first."""
    ball((127, 129, 131)).tofile(tmp_path / "mask")
    job = "--job", f"131x129x127,mask={tmp_path / 'mask'}", "--warmup", 0, "--inputs", 1
    return lambda address, *flags: run_load(bin_dir, address, *job, "--duration", PATIENCE, *flags)


def test_replicas_that_do_and_do_not_pack_give_the_same_bits(fake_server, masked_load):
    servers = [fake_server(model=MODEL), fake_server(model={"shift": 1}), fake_server(model=MODEL)]
    with Balancer(servers) as balancer:
        assert masked_load(balancer.address, "--clients", 3, "--count", 6)["all"]["ok"] == 6
    assert servers[0].events("call") and servers[1].events("call")


def test_an_older_server_gets_the_whole_image(masked_load):
    with FakeServer() as server:
        assert masked_load(server.address, "--count", 1)["all"]["ok"] == 1
    assert server.jobs[0].header.mask_runs


def test_a_damaged_result_is_asked_for_again(fake_server, masked_load):
    flags = "--workers-per-device", 1, "--max-batch-tiles", 1000, "--max-batch-voxels", 1 << 23
    server = fake_server(*flags, model=MODEL | {"voxels_per_second": 2.5e6})
    with Balancer([server], flip_a_bit) as balancer:
        # A result of so few chunks may by chance keep off the stripes.
        once = "--count", 1, "--max-attempts", 2
        eventually(lambda: masked_load(balancer.address, *once)["all"]["retried"])
    server.wait_until_idle()


def test_packing_works_with_tls_and_tokens(fake_server, masked_load, pki, tmp_path):  # noqa: F811
    (tmp_path / "token").write_text("secret-of-sixteen-letters\n")
    token = "--token-file", tmp_path / "token"
    server = fake_server(*tls_flags(pki), *token, model=MODEL)
    figures = masked_load(server.address, "--count", 1, "--tls-ca", pki / "ca.pem", *token)
    assert figures["all"]["ok"] == 1
