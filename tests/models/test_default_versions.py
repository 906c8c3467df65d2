"""The two versions of the default model that ship."""

import math

import numpy as np
import pytest
import torch
from support.scans import Command, brain, magnitude_of
from support.server_process import ServerProcess
from torch.utils.flop_counter import FlopCounterMode

import stillvox
from stillvox_models.adaptive.denoiser import AdaptiveDenoiser
from stillvox_models.denoiser import Denoiser

NOISY = magnitude_of(brain()[:24, :20, :12]).astype("f4")


def test_a_job_gets_version_2_unless_it_names_version_1(server):
    client = stillvox.Client(server.address)
    assert [(model.name, model.version, model.is_default) for model in client.models()] == [
        ("default", 1, False),
        ("default", 2, True),
    ]
    for options, version in ({}, 2), ({"model": "default"}, 2), ({"model_version": 1}, 1):
        assert client.run(NOISY, **options).model_version == version


def test_the_private_server_has_version_1(bin_dir, root, tmp_path):
    """tests/compatibility holds that folder's results to the release's."""
    flags = "--models", root / "models/default-v1", "--device", "cpu"
    with ServerProcess(bin_dir / "stillvox-server", *flags) as alone:
        expected = stillvox.Client(alone.address).denoise(NOISY)
    command = Command(bin_dir, tmp_path, "--device", "cpu")
    np.testing.assert_array_equal(command(NOISY, model="default", model_version=1), expected)
    assert not np.array_equal(command(NOISY), expected)
    assert "model default version 2" in command.said


@torch.no_grad()
def multiply_adds(model, run):
    """Of convolutions, matrix products and attention, in the noise estimator too."""
    keys = model.manifest["unet"]["window"] ** 3
    attention = torch.ops.stillvox._neighborhood_attention3d_forward
    mapping = {attention: lambda queries, *_, **__: 4 * keys * math.prod(queries)}
    with FlopCounterMode(display=False, custom_mapping=mapping) as counter:
        run()
    assert counter.get_flop_counts()["Global"][attention] > 0
    return counter.get_total_flops() // 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
def test_version_2_takes_at_most_1_3_times_the_arithmetic_of_version_1(root, dtype):
    """Even a complex image, which version 1 takes twice, stays within that of a real one."""
    old = Denoiser.load(root / "models/default-v1")
    new = AdaptiveDenoiser.load(root / "models/default")
    image = torch.rand(1, 1, 16, 16, 16, dtype=dtype)
    live, rician = torch.ones(image.shape), torch.ones((1,) * 5)

    def run_old():
        old(image.real, live, rician, old.estimate_sigma(image.real, live, rician), rician)

    assert multiply_adds(new, lambda: new(image)) <= 1.3 * multiply_adds(old, run_old)
