"""Streams and headers that are wrong, and some that only look it."""

import re
from pathlib import Path

import numpy as np
import pytest
import xxhash
from support.protocol import (
    MASK,
    RICIAN,
    SIGMA_MAP,
    Code,
    Connection,
    Request,
    Stream,
    assert_recovered,
    chunks,
    header,
    noisy,
)
from support.server_process import ServerProcess, write_fake_model

IMAGE = noisy(4, 5, 6)
COMPLEX = IMAGE.astype("complex64")
HEADER, (CHUNK,) = header(IMAGE), chunks(IMAGE)
TRAILER = Request(trailer={})
INVALID = Code.INVALID_ARGUMENT


@pytest.fixture(scope="module")
def identity(bin_dir, tmp_path_factory):
    model = write_fake_model(tmp_path_factory.mktemp("model"))
    program = bin_dir / "stillvox-fake-server"
    with ServerProcess(program, "--models", model, "--memory-budget", "256MiB") as server:
        yield server


def case(name, messages, text, code=INVALID):
    return pytest.param(messages, code, text, id=name)


def bad_field(text, image=IMAGE, code=INVALID, **fields):
    return case(text, [header(image, **fields)], text, code)


def bad_sigma_map(value):
    sigma = IMAGE.copy()
    sigma[1, 0, 2] = value
    messages = [header(IMAGE, sigma_map={}), *chunks(sigma, 7, SIGMA_MAP)]
    return case(f"sigma map of {value}", messages, f"sigma map is {value} at index 32")


@pytest.mark.parametrize(
    ("messages", "code", "text"),
    [
        case("empty stream", [], "no header"),
        case("chunk first", [CHUNK], "chunk arrived before the header"),
        case("trailer first", [TRAILER], "trailer arrived before the header"),
        case("two headers", [HEADER, HEADER], "second header"),
        case("no chunks", [HEADER], "too short: 0 bytes"),
        case("short", [HEADER, *chunks(IMAGE[:3])], "too short: 360 bytes.* 480"),
        case("long", [HEADER, CHUNK, CHUNK], "too long.* 960 bytes.* 480"),
        case("early trailer", [HEADER, TRAILER, CHUNK], "too short"),
        case("two trailers", [HEADER, CHUNK, TRAILER, TRAILER], "after the trailer"),
        case("late chunk", [HEADER, CHUNK, TRAILER, CHUNK], "after the trailer"),
        case("no payload", [HEADER, Request()], "no payload"),
        case("not protobuf", [b"\xff\xff\xff"], "not a stillvox.v1.DenoiseRequest"),
        case("unknown input", [HEADER, *chunks(IMAGE, which=9)], "chunk.input is 9"),
        case("stray mask", [HEADER, *chunks(IMAGE, which=MASK)], "announces none; set mask_mode"),
        case("missing mask", [header(IMAGE, mask_mode=1), CHUNK], "mask is too short"),
        case(
            "checksum",
            [HEADER, CHUNK, Request(trailer={"image_checksum": 0xABC})],
            "trailer says abc",
            Code.DATA_LOSS,
        ),
        *map(bad_sigma_map, [np.nan, np.inf, -1]),
        bad_field("voxel_type is 0", voxel_type=0),
        bad_field("voxel_type is 77", voxel_type=77),
        bad_field("noise_model is 9", noise_model=9),
        bad_field("mask_mode is -1", mask_mode=-1),
        bad_field("priority is 4", priority=4),
        bad_field("sigma is 0", sigma=0),
        bad_field("sigma is nan", sigma=np.nan),
        bad_field("sigma is 1e-60", sigma=1e-60),
        bad_field("sigma is 1e.60", sigma=1e60),
        bad_field("strength is 1.5", strength=1.5),
        bad_field("strength is nan", strength=np.nan),
        bad_field("spacing.y is -1", spacing={"y": -1}),
        bad_field("intensity_scale is inf", intensity_scale=np.inf),
        bad_field("raw is set without", raw=True),
        bad_field("raw job is Gaussian", raw=True, sigma=1, noise_model=RICIAN),
        bad_field("complex job is Gaussian", COMPLEX, noise_model=RICIAN),
        bad_field("outputs names 'x'", outputs=[{"name": "x"}]),
        bad_field("'sigma' twice", outputs=[{"name": "sigma"}] * 2),
        bad_field("map is real", outputs=[{"name": "denoised", "voxel_type": 5}]),
        bad_field("map is complex", COMPLEX, outputs=[{"name": "residual", "voxel_type": 4}]),
        bad_field("request_id is 'a b'", request_id="a b"),
        bad_field("no model '../x'.*has default", code=Code.NOT_FOUND, model="../x"),
        bad_field("with version 2", code=Code.NOT_FOUND, model_version=2),
    ],
)
def test_a_bad_stream_gets_a_status_that_names_the_cause(identity, messages, code, text):
    answer = Connection(identity.address).run(messages)
    assert (answer.code, answer.summary) == (code, None)
    assert re.search(text, answer.message), answer.message
    assert_recovered(identity)


def test_a_message_above_the_limit_ends_the_call(identity):
    image = noisy(128, 128, 128)
    answer = Connection(identity.address).run([header(image), *chunks(image, 5 << 20)])
    assert (answer.code, "larger than max" in answer.message) == (Code.RESOURCE_EXHAUSTED, True)
    assert_recovered(identity)


@pytest.mark.parametrize(
    ("shape", "code", "text"),
    [
        ((0, 1, 1), INVALID, "shape.x is 0"),
        ((1, 2**64 - 5, 1), INVALID, "shape.y is -5"),
        ((2**32, 2**32, 1), Code.RESOURCE_EXHAUSTED, "shape.x is 4294967296"),
        ((1, 1, 1, 1, 2**62), Code.RESOURCE_EXHAUSTED, "shape.frames is"),
        ((65536,) * 5, Code.RESOURCE_EXHAUSTED, "voxels; the limit is"),
        ((1, 1, 1, 65536, 65536), Code.RESOURCE_EXHAUSTED, "tiles; the limit is"),
        ((512, 512, 512), Code.RESOURCE_EXHAUSTED, "--memory-budget is 268435456"),
    ],
)
def test_impossible_extents_are_refused_before_anything_is_allocated(identity, shape, code, text):
    cached = identity.metrics()["stillvox_memory_cached_bytes"]
    fields = dict(zip(["x", "y", "z", "channels", "frames"], shape, strict=False))
    answer = Connection(identity.address).open(header(IMAGE, shape=fields)).read()
    assert (answer.code, answer.accepted) == (code, None)
    assert text in answer.message
    assert identity.metrics()["stillvox_memory_cached_bytes"] <= cached
    assert_recovered(identity)


@pytest.mark.parametrize("size", [1, 3, 7, 479])
def test_chunks_may_split_voxels(identity, size):
    for image in [IMAGE, COMPLEX[:2]]:
        messages = [header(image), Request(chunk={}), *chunks(image, size)]
        assert Connection(identity.address).run(messages).same_bits(image)


@pytest.mark.parametrize(
    "shape",
    [(1, 1, 1), (1, 311, 317), (53, 59, 61), (65521, 1, 1), (1, 3, 65536), (500, 1, 1, 1, 1)],
)
def test_every_voxel_of_an_odd_shape_comes_back(identity, shape):
    image = noisy(*shape)
    assert Connection(identity.address).denoise(image).same_bits(image)


def test_a_client_may_write_everything_before_it_reads(identity):
    image = noisy(100, 256, 256)
    stream = Connection(identity.address).open(header(image, noise_model=RICIAN), *chunks(image))
    before = identity.metrics()["stillvox_computed_voxels_total"]
    stream.close().await_acceptance()
    identity.wait_for(lambda m: m["stillvox_computed_voxels_total"] - before >= image.size)
    assert stream.read().same_bits(image)


def free_memory():
    available = re.search(r"MemAvailable: +(\d+)", Path("/proc/meminfo").read_text())
    limit = Path("/sys/fs/cgroup/memory.max")
    limit = limit.read_text().strip() if limit.exists() else "max"
    return min(int(available[1]) << 10, int(limit) if limit.isdigit() else np.inf)


@pytest.mark.skipif(free_memory() < 15e9, reason="needs 15 GB of free memory")
def test_a_series_of_five_gigabytes(fake_server):
    tiling = {"multiple": 4, "overlap": 8, "max_voxels": 2_600_000}
    server = fake_server("--memory-budget", "11GB", model={"tiling": tiling})
    frame, frames = noisy(96, 160, 160), 509
    assert frames * frame.nbytes > 5e9
    sent, received = xxhash.xxh3_64(), xxhash.xxh3_64()

    def messages():
        yield header(frame, shape={"x": 160, "y": 160, "z": 96, "frames": frames})
        for index in range(frames):
            for chunk in chunks(frame + index, 3 << 20):
                sent.update(chunk.chunk.data)
                yield chunk

    for response in Stream(Connection(server.address).channel, messages()).call:
        received.update(response.chunk.data)
    assert response.summary.checksums == [sent.intdigest()] == [received.intdigest()]
    assert_recovered(server)
