"""Every way in tells of a result that may be worse than its input, or biased."""

import json
import warnings

import numpy as np
import pytest
from client.fake_server import SIGMA, FakeServer
from client.images import save
from client.scanner import exam, image, run_gateway

from stillvox import Client

QUIET, FLOOR = "its noise is only 0.25% of its bright", "floor of its 9 coils, 40% of its bright"
# The bright signal in the fake server's sigmas, the options, and what is to be said.
CASES = [
    (400, {}, QUIET),
    (400, {"sigma": SIGMA}, None),
    (400, {"frames": "joint"}, None),
    (100, {}, None),
    (100, {"coils": 9}, None),
    (10, {"coils": 1}, None),
    (10, {"coils": 9}, FLOOR),
    (10, {"coils": 9, "frames": "joint"}, FLOOR),
    (10, {"coils": 9, "sigma": SIGMA}, None),
    (0, {}, None),
]


@pytest.fixture
def fake():
    with FakeServer(joins_frames=True, says_estimated=True) as server:
        yield server


def scan(bright, dtype="f4"):
    """A tenth of it is bright, and one voxel in a thousand far brighter."""
    luck = np.random.default_rng(0).random((30, 28, 21, 2))
    return (bright * SIGMA * np.select([luck < 1e-3, luck < 0.1], [5, 1], 0.2)).astype(dtype)


def said_by_python(fake, voxels, **options):
    with Client(fake.address) as client, warnings.catch_warnings(record=True) as issued:
        warnings.simplefilter("always", RuntimeWarning)
        told = client.run(voxels, not_phase=True, **options).warnings
    assert [str(one.message) for one in issued] == [f"about the image: {text}" for text in told]
    return told


def said_by_the_command(denoise, tmp_path, voxels, **options):
    save(tmp_path / "in.nii", voxels)
    flags = [f"--{name}={value}" for name, value in ({"frames": "separate"} | options).items()]
    lines = denoise("in.nii", "out.nii", "--not-phase", *flags).stderr.splitlines()
    return tuple(line.split("in.nii: ")[1] for line in lines if "warning" in line)


@pytest.mark.parametrize(("bright", "options", "expected"), CASES)
def test_both_libraries_warn_alike(fake, denoise, tmp_path, bright, options, expected):
    told = said_by_python(fake, scan(bright), **options)
    assert [expected in text for text in told] == ([True] if expected else [])
    assert said_by_the_command(denoise, tmp_path, scan(bright), **options) == told


@pytest.mark.parametrize(("dtype", "factor"), [("i2", -1), ("u2", 1), ("f4", -1), ("c8", 1j)])
def test_every_type_and_sign_is_judged_alike(fake, denoise, tmp_path, dtype, factor):
    voxels = scan(400, dtype) * factor
    if dtype in ("f4", "c8"):
        voxels[:3], voxels[3:6] = np.nan, np.inf
    [told] = said_by_python(fake, voxels)
    assert QUIET in told
    assert told in said_by_the_command(denoise, tmp_path, voxels)


def test_the_gateway_warns_once_a_connection(bin_dir, fake):
    volumes = [image(scan(400)[..., 0], repetition=index) for index in range(3)]
    silent = json.dumps({"parameters": {"sendwarnings": False}})
    with run_gateway(bin_dir, "--server", fake.address) as gateway:
        for first, count in ([], 1), ([], 1), ([silent], 0):
            replies = exam(gateway, *first, *volumes)
            assert [QUIET in text for text in replies if isinstance(text, str)] == [True] * count
            assert len(replies) == len(volumes) + count
