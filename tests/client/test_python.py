"""The Python client, against a server whose results are known."""

import pickle
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import nibabel as nib
import numpy as np
import pytest
from client.fake_server import SIGMA, FakeServer, expected, refuse
from client.images import noise

import stillvox
from stillvox._retry import RetryState

QUICK = stillvox.Retry(initial_backoff=0.001)


@pytest.fixture
def client(fake):
    with stillvox.Client(fake.address, retry=QUICK) as client:
        yield client


def test_the_descriptor_is_the_protocols(root, tmp_path):
    protoc = [f"{sys.prefix}/bin/protoc", "-o", tmp_path / "now", "stillvox/v1/denoise.proto"]
    subprocess.run(protoc, cwd=root / "proto", check=True)
    shipped = (root / "client/python/stillvox/denoise.binpb").read_bytes()
    assert shipped == (tmp_path / "now").read_bytes(), "regenerate it as stillvox/_wire.py says"


@pytest.mark.parametrize("timeout", [float("inf"), 1e300, 1e10])
def test_a_vast_timeout_is_none(client, timeout):
    assert client.denoise(noise(3, 3, 3), timeout=timeout).shape == (3, 3, 3)
    assert client.models(timeout)


def test_a_timeout_that_is_no_time(client):
    with pytest.raises(ValueError, match="NaN"):
        client.denoise(noise(3, 3, 3), timeout=float("nan"))
    with pytest.raises(stillvox.StillvoxError, match="DEADLINE_EXCEEDED"):
        client.models(-float("inf"))


def test_importing_the_package_loads_no_grpc():
    code = "import stillvox, sys; sys.exit('grpc' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize(
    "arrange",
    [
        np.ascontiguousarray,
        np.asfortranarray,
        lambda a: a[::-1, ::2, 1:],
        lambda a: a.transpose(1, 2, 0),
        lambda a: np.broadcast_to(a[:1], a.shape),
        lambda a: a.astype(">f4"),
    ],
)
def test_any_order_or_stride(client, arrange):
    image = arrange(noise(131, 67, 75))
    assert np.array_equal(client.denoise(image), expected(image))


def test_a_volume_of_several_slabs(client):
    image = noise(300, 203, 151)
    assert np.array_equal(client.denoise(image), expected(image))


@pytest.mark.parametrize("dtype", ["?", "u1", "i2", ">i2", "u2", "i8", "f2", "f8", "c8", "c16"])
def test_every_type(client, fake, dtype):
    image = noise(5, 4, 3, dtype=dtype)
    if image.dtype.kind == "c":
        image *= 1 - 2j
    assert np.array_equal(client.denoise(image), expected(image))
    assert (fake.jobs[0].image.itemsize == 2) == (image.itemsize == 2)


@pytest.mark.parametrize(
    "shape", [(7,), (7, 5), (7, 5, 1), (1, 1, 1), (7, 5, 3, 2), (4, 5, 3, 1, 2)]
)
def test_shapes_come_back(client, shape):
    image = noise(*shape)
    assert np.array_equal(client.denoise(image), expected(image))


def test_axes_channels_mask_and_sigma_map(client, fake):
    image, sigma, mask = noise(2, 3, 4, 5, 6), noise(4, 5, 6), noise(1, 1, 4, 5, 6) - 50
    mask[mask < 0] = 0
    result = client.denoise(image, axes=(-1, -2, -3), channel_axis=1, sigma=sigma, mask=mask)
    assert np.array_equal(result, expected(image.T).T)
    job = fake.jobs[0]
    assert np.array_equal(job.image, image.T)
    assert np.array_equal(job.sigma_map[..., 0], sigma.T)
    assert np.array_equal(job.mask[..., 0], mask[0, 0].T > 0)
    assert job.header.HasField("sigma_map") and not job.header.sigma_map.per_volume
    client.denoise(image.T, sigma=image.T, mask="auto")
    assert fake.jobs[1].header.sigma_map.per_volume and fake.jobs[1].header.mask_mode == 2


def test_options_reach_the_server_and_maps_return(fake):
    image, seen = noise(5, 4, 3), []
    result = stillvox.Client(fake.address, token="secret").run(
        image,
        ["sigma", "denoised"],
        sigma=np.float32(2),
        noise="rician",
        strength=0,
        priority="urgent",
        raw=True,
        tile_offset=np.array([1, 2, 3]),
        spacing=np.array([1, 2, 3.5], "f4"),
        progress=lambda progress: seen.append(progress.fraction),
    )
    header = fake.jobs[0].header
    assert (header.sigma, header.noise_model, header.priority, header.raw) == (2, 2, 3, True)
    assert header.HasField("strength") and (header.tile_offset.z, header.spacing.z) == (3, 3.5)
    assert fake.jobs[0].metadata["authorization"] == "Bearer secret"
    assert np.all(result.maps["sigma"] == SIGMA)
    assert np.array_equal(result.maps["denoised"], expected(image))
    assert seen == sorted(seen) and seen[-1] == 1


def test_torch_tensors(client):
    import torch

    tensor = torch.from_numpy(noise(5, 4, 3)).requires_grad_()
    for each in (tensor, tensor.bfloat16(), (tensor * 1j).conj(), tensor.permute(2, 0, 1)):
        wide = each.detach().resolve_conj().to(torch.promote_types(each.dtype, torch.float32))
        assert torch.equal(client.denoise(each), torch.from_numpy(expected(wide.numpy())))
    with pytest.raises(ValueError, match="say which axes"):
        client.denoise(tensor[None, None])
    assert client.denoise(tensor[None, None], axes=(4, 3, 2)).is_contiguous()


def test_nibabel_images_keep_their_geometry(client, fake, tmp_path):
    image = nib.Nifti1Image(noise(5, 4, 3, 2), np.diag([2, 3, 4, 1]), dtype="i2")
    image.set_qform(np.diag([-2, 3, 4, 1]), 1)
    nib.save(image, tmp_path / "in.nii")
    image = nib.load(tmp_path / "in.nii")
    nib.save(client.denoise(image), tmp_path / "out.nii")
    result = nib.load(tmp_path / "out.nii")
    assert np.array_equal(result.get_fdata(), expected(image.get_fdata()))
    assert np.array_equal(result.get_qform(), image.get_qform())
    assert np.array_equal(result.get_sform(), image.get_sform())
    assert fake.jobs[0].header.spacing.y == 3


@pytest.mark.parametrize(
    ("image", "options", "words"),
    [
        ("scan.nii", {}, "pass an array"),
        (np.zeros((3, 0, 3)), {}, "no volume"),
        (noise(3, 4, 5), {"mask": noise(5, 4, 3)}, r"\(5, 4, 3\), but the image has \(3, 4, 5\)"),
        (noise(3, 4, 5), {"axes": (0, 1, 3)}, "do not fit"),
        (noise(3, 4, 5), {"sgima": 1}, "unknown option sgima"),
        (noise(3, 4, 5), {"noise": "pink"}, "'pink'"),
        (np.full((3, 4, 5), 1e200), {}, r"1e\+200, beyond float32"),
    ],
)
def test_bad_arguments(client, image, options, words):
    with pytest.raises((ValueError, TypeError), match=words):
        client.denoise(image, **options)


def test_refusals_are_retried_and_bad_requests_are_not(fake):
    fake.before = refuse("UNAVAILABLE", hint=1, times=5)
    retry = stillvox.Retry(initial_backoff=0.001, unreachable_timeout=0)
    client = stillvox.Client(fake.address, retry=retry)
    assert client.run(noise(3, 3, 3)).attempts == 6
    fake.before = refuse("INVALID_ARGUMENT", "sigma is -1")
    with pytest.raises(stillvox.StillvoxError, match="sigma is -1") as caught:
        client.denoise(noise(3, 3, 3))
    assert (pickle.loads(pickle.dumps(caught.value)).code, fake.calls) == ("INVALID_ARGUMENT", 7)


def test_waits_follow_the_hint_and_the_backoff():
    state = RetryState(stillvox.Retry(unreachable_timeout=1e6, max_attempts=5), addresses=2)
    waits = [state.wait_after("UNAVAILABLE", accepted=False, hint=h) for h in (7, 9, None, None, 1)]
    assert waits == [0, pytest.approx(7.05, abs=0.05), 0, pytest.approx(0.15, abs=0.05), None]


@pytest.mark.parametrize("damage", [lambda d: d[:-1], lambda d: d[:-1] + bytes([d[-1] ^ 1]), None])
def test_a_damaged_result_is_never_returned(client, fake, damage):
    def tamper(response):
        if damage and response.HasField("chunk"):
            response.chunk.data = damage(response.chunk.data)
        elif not damage:
            response.ClearField("summary")

    fake.tamper = tamper
    with pytest.raises(stillvox.StillvoxError, match="DATA_LOSS"):
        client.denoise(noise(3, 3, 3))
    assert fake.calls == QUICK.max_runs


def test_several_addresses_and_threads(fake, nobody):
    images = [noise(9, 8, depth) for depth in range(1, 13)]
    with FakeServer() as other, ThreadPoolExecutor(4) as pool:
        client = stillvox.Client([fake.address, nobody, other.address])
        for image, result in zip(images, pool.map(client.denoise, images), strict=True):
            assert np.array_equal(result, expected(image))
    assert min(fake.calls, other.calls) >= 4


def test_an_unreachable_server_is_named(nobody):
    client = stillvox.Client(nobody, retry=stillvox.Retry(max_attempts=2))
    assert not client.ready()
    with pytest.raises(stillvox.StillvoxError, match=f"{nobody}.*UNAVAILABLE"):
        client.denoise(noise(3, 3, 3))


def test_a_timeout_and_an_interrupt_end_the_call(client, fake):
    ended = threading.Event()
    fake.before = lambda number, context: context.add_callback(ended.set)

    def interrupt(progress):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        client.denoise(noise(3, 3, 3), progress=interrupt)
    assert ended.wait(60)

    release = threading.Event()
    fake.before = lambda number, context: release.wait(60)
    with pytest.raises(stillvox.StillvoxError, match="DEADLINE_EXCEEDED"):
        client.denoise(noise(3, 3, 3), timeout=0.05)
    release.set()
