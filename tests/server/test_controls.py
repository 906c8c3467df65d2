"""The noise controls, from the wire to the tiles of a fake model."""

import numpy as np
import pytest
import xxhash
from support.protocol import (
    G_FACTOR,
    GAUSSIAN,
    MASK,
    RICIAN,
    SIGMA_MAP,
    Code,
    Connection,
    Request,
    chunks,
    header,
    noisy,
)
from support.server_process import ServerProcess, write_fake_model

IMAGE = noisy(3, 2, 30, 40, 50)
SIGMAS = np.arange(1, 7, dtype="f4").reshape(3, 2, 1, 1, 1)
EACH = {"values": SIGMAS.ravel().tolist()}
SIGMA = [{"name": "sigma"}]
ESTIMATE = 7
VOLUME_SIGMAS, COILS, G, SCALE = 1, 2, 3, 4


@pytest.fixture(scope="module")
def connection(bin_dir, tmp_path_factory):
    models = tmp_path_factory.mktemp("models")
    write_fake_model(models / "a", name="default", supports_controls=True)
    write_fake_model(models / "b", name="plain")
    with ServerProcess(bin_dir / "stillvox-fake-server", "--models", models) as server:
        yield Connection(server.address)


def test_the_list_says_what_each_model_supports(connection):
    assert {
        m.name: (m.supports_coils, m.supports_g_factor, m.supports_sigma_scale)
        for m in connection.models()
    } == {"default": (True, True, True), "plain": (False, False, False)}


def test_coils_reach_the_model_whatever_the_voxels_signs(connection):
    image = IMAGE - 1100
    answer = connection.denoise(image, coils=128)
    assert answer.same_bits(image + 128)
    assert (answer.accepted.controls, answer.summary.noise_model) == ([COILS], RICIAN)


def test_a_job_without_controls_confirms_none(connection):
    assert connection.denoise(IMAGE, model="plain", sigma_scale=1).accepted.controls == []


@pytest.mark.parametrize(
    ("fields", "level", "controls"),
    [
        ({"sigma_scale": 2}, 2 * ESTIMATE, [SCALE]),
        ({"model": "plain", "sigma": 3, "sigma_scale": 0.5}, 1.5, [SCALE]),
        ({"model": "plain", "volume_sigmas": EACH, "raw": True}, SIGMAS, [VOLUME_SIGMAS]),
        ({"volume_sigmas": EACH, "sigma_scale": 4}, 4 * SIGMAS, [VOLUME_SIGMAS, SCALE]),
    ],
)
def test_sigma_is_scaled_once_in_each_volume(connection, fields, level, controls):
    answer = connection.denoise(IMAGE, outputs=SIGMA, **fields)
    assert answer.accepted.tiles > 6 and answer.accepted.controls == controls
    assert np.all(answer.output() == level)
    assert answer.summary.sigma == pytest.approx(np.mean(level))


def test_any_model_has_its_sigma_map_scaled(connection):
    values = noisy(30, 40, 50, seed=1)
    fields = {"model": "plain", "sigma_map": {}, "sigma_scale": 2, "outputs": SIGMA}
    answer = connection.denoise(IMAGE, *chunks(values, which=SIGMA_MAP), **fields)
    assert np.all(answer.output() == 2 * values)


@pytest.mark.parametrize("per_volume", [False, True])
@pytest.mark.parametrize(
    ("fields", "level"),
    [
        ({}, ESTIMATE),
        ({"sigma_scale": 2}, 2 * ESTIMATE),
        ({"sigma": 3, "sigma_scale": 2}, 6),
        ({"volume_sigmas": EACH}, SIGMAS),
    ],
)
def test_the_noise_level_is_a_multiple_of_the_g_factor(connection, per_volume, fields, level):
    g = noisy(*IMAGE.shape[0 if per_volume else 2 :], seed=1) / 100
    mask = np.zeros(IMAGE.shape[2:], "u1")
    mask[3:, 17:, :29] = 1
    start = header(IMAGE, g_factor={"per_volume": per_volume}, mask_mode=1, outputs=SIGMA, **fields)
    # The map comes last, so no tile may start on the image alone.
    inputs = *chunks(mask, which=MASK), *chunks(IMAGE), *chunks(g, 99_999, G_FACTOR)
    trailer = Request(trailer={"g_factor_checksum": xxhash.xxh3_64_intdigest(g.tobytes())})
    answer = connection.run([start, *inputs, trailer])
    assert G in answer.accepted.controls
    assert np.all(answer.output() == level * g * mask)
    assert answer.summary.sigma == pytest.approx(np.mean(level * g), rel=0.01)
    assert answer.summary.sigma_estimated == (not {"sigma", "volume_sigmas"} & fields.keys())


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"coils": 129}, "coils is 129"),
        ({"coils": 4, "noise_model": GAUSSIAN}, "noise_model is Gaussian; leave coils out"),
        ({"coils": 4, "raw": True, "sigma": 1}, "raw is set; leave coils out"),
        ({"coils": 1, "voxel_type": 5}, "complex; leave coils out"),
        ({"g_factor": {}, "sigma_map": {}}, "g_factor and sigma_map"),
        ({"g_factor": {}, "raw": True}, "raw is set without a noise level"),
        *(({"sigma_scale": k}, f"sigma_scale is {k}") for k in (0, -1, 101, np.nan, np.inf)),
        ({"sigma_scale": 100, "sigma": 1e38}, "beyond float32"),
        ({"volume_sigmas": {}}, "has 0 values; give one for each of the image's 6"),
        ({"volume_sigmas": {"values": [1] * 7}}, "has 7 values"),
        *(({"volume_sigmas": {"values": [1] * 5 + [s]}}, "at index 5") for s in (0, -1, np.nan)),
        ({"model": "plain", "coils": 2}, "coils is set, which this model does not support"),
        ({"model": "plain", "g_factor": {}, "sigma": 1}, "g_factor is set, which this model"),
        ({"model": "plain", "sigma_scale": 2}, "cannot scale its own estimate"),
    ],
)
def test_a_bad_control_is_refused_by_name(connection, fields, words):
    answer = connection.run([header(IMAGE, **fields)])
    assert (answer.code, answer.accepted) == (Code.INVALID_ARGUMENT, None)
    assert words in answer.message


@pytest.mark.parametrize("value", [-1, np.nan, np.inf])
def test_a_bad_g_factor_is_refused(connection, value):
    g = np.ones(IMAGE.shape[2:], "f4")
    g.flat[77] = value
    answer = connection.denoise(IMAGE, *chunks(g, which=G_FACTOR), g_factor={})
    assert f"the g-factor is {value} at index 77" in answer.message


def test_a_g_factor_must_be_announced_whole_and_intact(connection):
    g = chunks(np.ones(IMAGE.shape[2:], "f4"), which=G_FACTOR)
    assert "announces none; set g_factor" in connection.denoise(IMAGE, *g).message
    assert "g-factor is too short" in connection.denoise(IMAGE, g_factor={}).message
    wrong = Request(trailer={"g_factor_checksum": 1})
    answer = connection.run([header(IMAGE, g_factor={}), *g, *chunks(IMAGE), wrong])
    assert answer.code == Code.DATA_LOSS and "g-factor" in answer.message
