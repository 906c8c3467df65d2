"""The noise controls of the command line and the Python client, and the orientation of maps."""

import itertools

import nibabel as nib
import numpy as np
import pytest
from client.fake_server import forget_controls
from client.images import noise, save

import stillvox

IMAGE, MAP = noise(7, 5, 3, 2), noise(7, 5, 3)
OBLIQUE = nib.affines.from_matvec(
    nib.eulerangles.euler2mat(0.3, -0.2, 0.1) * [0.8, 1, 3], [-90, 20, 7]
)


@pytest.fixture
def client(fake):
    with stillvox.Client(fake.address) as client:
        yield client


@pytest.fixture(autouse=True)
def files(tmp_path):
    save(tmp_path / "in.nii", IMAGE)
    save(tmp_path / "g.nii", MAP)
    save(tmp_path / "g4.nii", IMAGE + 1)


def test_controls_reach_the_server(denoise, client, fake):
    flags = "--sigma 2,0.5 in.nii out.nii --coils 32 --sigma-scale 1.5 --g-factor g.nii"
    assert "32-coil noise" in denoise(*flags.split()).stdout
    client.denoise(IMAGE, sigma=[2, 0.5], coils=32, sigma_scale=1.5, g_factor=MAP)
    denoise("in.nii", "out.nii", "--raw", "--sigma", "4", "--g-factor", "g4.nii")
    client.denoise(IMAGE, raw=True, sigma=4, g_factor=IMAGE + 1)
    for job in fake.jobs[:2]:
        header = job.header
        assert (header.volume_sigmas.values, header.coils) == ([2, 0.5], 32)
        assert (header.sigma_scale, header.g_factor.per_volume, header.raw) == (1.5, False, False)
        assert np.array_equal(job.g_factor[..., 0], MAP)
    for job in fake.jobs[2:]:
        assert (job.header.raw, job.header.sigma, job.header.g_factor.per_volume) == (True, 4, True)
        assert np.array_equal(job.g_factor, IMAGE + 1)


@pytest.mark.parametrize("shape", [(2, 3), (2, 3, 1, 1, 1)])
def test_each_volume_gets_its_own_sigma_whatever_the_axes(client, fake, shape):
    sigmas = np.arange(1.0, 7).reshape(2, 3)
    image = np.broadcast_to(sigmas[..., None, None, None], (2, 3, 4, 5, 6))
    client.denoise(image, axes=(-1, -2, -3), channel_axis=1, sigma=sigmas.reshape(shape))
    (job,) = fake.jobs
    assert job.header.volume_sigmas.values == job.image[0, 0, 0].ravel("F").tolist()


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        ("--coils 4", {"coils": 4}),
        ("--sigma 1,2", {"sigma": [1, 2]}),
        ("--sigma-scale 2", {"sigma_scale": 2}),
        ("--g-factor g.nii", {"g_factor": MAP}),
    ],
)
def test_a_server_that_would_ignore_a_control_gets_no_voxel(refused, client, fake, flags, options):
    fake.tamper = forget_controls
    assert "too old" in refused("in.nii", "out.nii", *flags.split())
    with pytest.raises(stillvox.StillvoxError, match=r"too old.*UNIMPLEMENTED"):
        client.denoise(IMAGE, **options)
    assert (fake.calls, fake.jobs) == (2, [])


def test_an_old_server_takes_controls_that_change_nothing(denoise, client, fake):
    fake.tamper = forget_controls
    denoise("in.nii", "out.nii", "--sigma-scale", "1")
    client.denoise(IMAGE, sigma_scale=1, coils=None, g_factor=None)
    assert len(fake.jobs) == 2


@pytest.mark.parametrize(
    ("flags", "status", "words"),
    [
        ("--coils 0", 2, "from 1 to 128"),
        ("--coils 2.5", 2, "--coils"),
        ("--coils 4 --raw", 2, "excludes"),
        ("--sigma-scale 0", 2, "from 0.01 to 100"),
        ("--sigma 1,,2", 2, "'1,,2' is not a positive number"),
        ("--sigma 1,0", 2, "'1,0' is not a positive number"),
        ("--sigma 1,2,3", 1, "there are 3 sigmas, but the image is 7x5x3, 2 frames"),
        ("--g-factor g.nii --sigma-map g.nii", 2, "excludes"),
        ("--g-factor none.nii", 1, "none.nii"),
        ("--g-factor g.nii --residual g.nii", 1, "is an input"),
    ],
)
def test_bad_flags_cost_no_computing(refused, fake, flags, status, words):
    assert words in refused("in.nii", "out.nii", *flags.split(), status=status)
    assert fake.calls == 0


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"coils": 0}, "from 1 to 128"),
        ({"coils": 2.5}, "whole number"),
        ({"sigma": [1, 2, 3]}, "there are 3 sigmas"),
        ({"sigma": MAP, "g_factor": MAP}, "not both"),
        ({"g_factor": MAP[1:]}, "g-factor has the shape"),
        ({"g_factor": MAP * 1j}, "complex"),
    ],
)
def test_bad_options_cost_no_computing(client, fake, options, words):
    with pytest.raises(ValueError, match=words):
        client.denoise(IMAGE, **options)
    assert fake.calls == 0


def test_maps_in_every_orientation_arrive_in_the_images(denoise, client, fake, tmp_path):
    # Two equal extents, so that the shape alone cannot tell the permutation.
    image, values = nib.Nifti1Image(noise(5, 5, 3, 2), OBLIQUE), noise(5, 5, 3, 2) + 1
    mask = (values[..., 0] > 50).astype("u1")
    ways = itertools.product(itertools.permutations(range(3)), itertools.product((1, -1), repeat=3))
    for i, way in enumerate(ways):
        turned = {
            name: nib.Nifti1Image(array, OBLIQUE).as_reoriented(np.transpose(way))
            for name, array in (("mask", mask), ("map", values))
        }
        turned["mask"].set_qform(turned["mask"].affine, 1)
        turned["mask"].set_sform(None, 0)
        for name, each in {**turned, "in": image}.items():
            nib.save(each, tmp_path / f"in{i}_{name}.nii".replace("_in", ""))
        client.denoise(image, mask=turned["mask"], **{("sigma", "g_factor")[i % 2]: turned["map"]})
    for flag, start in ("--sigma-map", 0), ("--g-factor", 1):
        inputs = [f"in{i}.nii" for i in range(start, 48, 2)]
        denoise(*inputs, "-o", "out", "--mask", "{}_mask.nii", flag, "{}_map.nii")
    assert len(fake.jobs) == 96
    for job in fake.jobs:
        assert np.array_equal(job.mask[..., 0], mask)
        assert np.array_equal(job.g_factor if job.g_factor.size else job.sigma_map, values)


@pytest.mark.parametrize(
    "change",
    [
        nib.affines.from_matvec(np.eye(3), [0.5, 0, 0]),
        nib.affines.from_matvec(nib.eulerangles.euler2mat(0.1)),
        np.diag([1.2, 1, 1, 1]),
        np.diag([-1, 1, 1, 1]),
    ],
    ids=["shifted", "rotated", "stretched", "mirrored elsewhere"],
)
def test_a_map_on_another_grid_is_refused(denoise, refused, client, fake, tmp_path, change):
    image, mask = nib.Nifti1Image(IMAGE, OBLIQUE), nib.Nifti1Image(MAP, OBLIQUE @ change)
    nib.save(image, tmp_path / "in.nii")
    nib.save(mask, tmp_path / "mask.nii")
    with pytest.raises(ValueError, match="another grid") as error:
        client.denoise(image, mask=mask)
    for text in str(error.value), refused("in.nii", "out.nii", "--mask", "mask.nii"):
        assert all(f"affine [{each.affine[0, 0]:.5g} " in text for each in (image, mask))
    assert fake.calls == 0
    denoise("in.nii", "out.nii", "--sigma-map", "mask.nii", "--ignore-geometry")
    assert np.array_equal(fake.jobs[0].sigma_map[..., 0], MAP)


@pytest.mark.parametrize("affine", [None, OBLIQUE + np.eye(4) * [1e-3, 0, 0, 0], np.eye(4)])
def test_a_map_with_no_geometry_or_either_of_the_images_fits(
    denoise, client, fake, tmp_path, affine
):
    image = nib.Nifti1Image(IMAGE, OBLIQUE)
    image.set_qform(np.eye(4), 1)
    nib.save(image, tmp_path / "in.nii")
    nib.save(nib.Nifti1Image(MAP, affine), tmp_path / "g.nii")
    denoise("in.nii", "out.nii", "--g-factor", "g.nii")
    client.denoise(image, g_factor=nib.load(tmp_path / "g.nii"))
    assert [np.array_equal(job.g_factor[..., 0], MAP) for job in fake.jobs] == [True, True]
