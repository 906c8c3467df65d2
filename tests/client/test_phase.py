"""Phase images, with their magnitude and alone, in the command line and the Python client."""

import subprocess
import warnings

import nibabel as nib
import numpy as np
import pytest
from client.images import load, nifti_bytes, save
from client.phases import FIELD, HEAD, acquire, in_units, look_alikes, phases

import stillvox

SIGNAL = acquire(FIELD)
MAGNITUDE, RADIANS = np.abs(SIGNAL).astype("f4"), np.angle(SIGNAL)
ROTATION = 0.4


@pytest.fixture
def client(fake):
    with stillvox.Client(fake.address) as client:
        yield client


@pytest.fixture(autouse=True)
def rotate_and_halve(fake, tmp_path):
    fake.compute = lambda image: (image * 0.5 * np.exp(1j * ROTATION)).astype("c8")
    save(tmp_path / "mag.nii", MAGNITUDE)


@pytest.fixture(params=["command", "python"])
def both(request, denoise, client, tmp_path):
    """Denoises mag.nii with phase.nii. Returns the two images and any warning."""

    def command(turn=None):
        flags = ["--phase-range", f"{turn[0]},{turn[1]}"] if turn else []
        done = denoise("mag.nii", "out.nii", "--phase", "phase.nii", "-q", *flags)
        return nib.load(tmp_path / "out.nii"), nib.load(tmp_path / "out_phase.nii"), done.stderr

    def python(turn=None):
        pair = (nib.load(tmp_path / name) for name in ("mag.nii", "phase.nii"))
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            results = client.denoise_with_phase(*pair, phase_range=turn)
        return *results, "".join(str(warning.message) for warning in caught)

    return command if request.param == "command" else python


def turned(after, before, period):
    """In radians."""
    return np.angle(np.exp(2j * np.pi / period * (after.get_fdata() - before)))


@pytest.mark.parametrize(
    ("stored", "slope", "intercept", "low", "period"),
    [
        (RADIANS.astype("f4"), 1, 0, -np.pi, 2 * np.pi),
        (in_units(RADIANS, 0, 2 * np.pi), 1, 0, 0, 2 * np.pi),
        (in_units(RADIANS, -180, 360), 1, 0, -180, 360),
        (in_units(RADIANS, -4096, 8192, 2), 1, 0, -4096, 8192),
        (in_units(RADIANS, 0, 4096, 1), 1, 0, 0, 4096),
        (in_units(RADIANS, 0, 4096, 1), 2, -4096, -4096, 8192),
        (in_units(RADIANS, 0, 4095, 1), 2 * np.pi / 4095, -np.pi, -np.pi, 2 * np.pi),
        (np.rint(1000 * RADIANS).astype("i2"), 1, 0, -3142, 2000 * np.pi),
        (RADIANS.astype("f4"), 1e-3, 0, -1e-3 * np.pi, 2e-3 * np.pi),
        (in_units(RADIANS, -500, 1000), 1, 0, -500, 1000),
    ],
)
def test_a_phase_returns_in_its_own_units_and_range(
    both, fake, tmp_path, stored, slope, intercept, low, period
):
    (tmp_path / "phase.nii").write_bytes(nifti_bytes(stored, scl_slope=slope, scl_inter=intercept))
    magnitude, phase, warning = both()
    sent = fake.jobs[0].image[..., 0, 0] / SIGNAL
    assert np.allclose(sent, sent[20, 18, 12], atol=4e-3) and not warning
    assert np.allclose(magnitude.get_fdata(), MAGNITUDE / 2)
    assert np.allclose(turned(phase, load(tmp_path / "phase.nii"), period), ROTATION, atol=1e-3)
    turns = (phase.get_fdata() - low) / period
    assert -1e-6 <= turns.min() < 0.01 and 0.99 < turns.max() < 1 + 1e-4


@pytest.mark.parametrize("name", ["philips41_gre2e", "vienna_megre"])
def test_real_phases_are_paired(both, data_dir, tmp_path, name):
    for part in "mag", "phase":
        with nib.openers.Opener(data_dir / f"series/{name}_{part}.nii.gz") as file:
            (tmp_path / f"{part}.nii").write_bytes(file.read())
    before, live = load(tmp_path / "phase.nii"), load(tmp_path / "mag.nii") > 0
    _, phase, warning = both()
    change = turned(phase, before, -2 * before.min())
    assert np.allclose(change, ROTATION * live, atol=1e-3) and not warning


def test_voxels_that_the_server_leaves_keep_their_bits(both, fake, tmp_path):
    fake.compute = lambda image: np.where(HEAD[..., None, None], -image, image)
    magnitude, phase = MAGNITUDE.copy(), in_units(RADIANS, -4096, 8192)
    magnitude[20, 18, 10:13], phase[20, 18, 13] = (0, np.nan, -0.25), np.nan
    save(tmp_path / "mag.nii", magnitude)
    save(tmp_path / "phase.nii", phase)
    size, angle = (image.get_fdata() for image in both()[:2])
    kept = ~HEAD | (magnitude == 0) | np.isnan(magnitude + phase)
    assert np.array_equal(size[kept], magnitude[kept], equal_nan=True)
    assert np.array_equal(angle[kept], phase[kept], equal_nan=True)
    assert np.allclose(size, magnitude, equal_nan=True)
    assert np.allclose(abs(angle - phase)[~kept], 4096, atol=1.01)


def test_a_phase_in_another_orientation_returns_in_it(both, fake, tmp_path):
    phase = nib.Nifti1Image(RADIANS, nib.load(tmp_path / "mag.nii").affine)
    phase = phase.as_reoriented([[1, -1], [2, 1], [0, 1]])
    nib.save(phase, tmp_path / "phase.nii")
    result = both()[1]
    assert np.allclose(fake.jobs[0].image[..., 0, 0], SIGNAL, atol=1e-5)
    assert np.array_equal(result.affine, phase.affine)
    assert np.allclose(turned(result, phase.get_fdata(), 2 * np.pi), ROTATION, atol=1e-5)


@pytest.mark.parametrize(
    ("values", "period"),
    [(FIELD / 20, 2 * np.pi), (np.rint(FIELD * 50) - 300, 8192), (np.rint(FIELD * 50) + 300, 4096)],
)
def test_ambiguous_units_are_named_and_can_be_given(both, tmp_path, values, period):
    save(tmp_path / "phase.nii", values)
    _, phase, warning = both()
    assert "ambiguous" in warning
    assert np.allclose(turned(phase, values, period), ROTATION, atol=1e-3)
    _, phase, warning = both((-2048, 2048))
    assert np.allclose(turned(phase, values, 4096), ROTATION, atol=1e-3) and not warning


def test_an_unwrapped_phase_needs_its_units_and_stays_unwrapped(denoise, refused, client, tmp_path):
    save(tmp_path / "phase.nii", FIELD)
    arguments = "mag.nii", "out.nii", "--phase", "phase.nii"
    assert "ambiguous; give one turn with --phase-range" in refused(*arguments)
    with pytest.raises(ValueError, match="ambiguous"):
        client.denoise_with_phase(MAGNITUDE, FIELD)
    denoise(*arguments, "--phase-range", "radians")
    _, phase = client.denoise_with_phase(MAGNITUDE, FIELD, phase_range=(-np.pi, np.pi))
    for result in phase, load(tmp_path / "out_phase.nii"):
        assert np.allclose(result, FIELD + ROTATION, atol=1e-5)


@pytest.mark.parametrize(
    ("arguments", "name"),
    [
        ("clean.nii.gz", "clean_phase.nii.gz"),
        ("clean_mag.nii", "clean_phase.nii"),
        ("sub-1_part-mag_T2starw.nii", "sub-1_part-phase_T2starw.nii"),
        ("-o clean", "clean/mag_phase.nii"),
        ("clean.nii --phase-out {}_angle.nii", "mag_angle.nii"),
    ],
)
def test_the_phases_file_is_named_beside_the_magnitudes(denoise, tmp_path, arguments, name):
    save(tmp_path / "ph.nii", in_units(RADIANS, -4096, 8192, 2))
    flags = "--phase ph.nii --type same --residual rest.nii --report check.png"
    assert f"phase in {name}" in denoise("mag.nii", *arguments.split(), *flags.split()).stdout
    phase = load(tmp_path / name)
    assert phase.dtype == "i2" and phase.min() >= -4096 and 4090 < phase.max() <= 4094
    assert np.allclose(load(tmp_path / "rest.nii"), MAGNITUDE / 2)


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        ("phase.nii out.nii --phase mag.nii", 1, "phase.nii looks like a phase"),
        ("real.nii out.nii --phase phase.nii", 1, "much of real.nii is negative"),
        ("complex.nii out.nii --phase phase.nii", 1, "has its own phase"),
        ("mag.nii out.nii --phase complex.nii", 1, "is complex"),
        ("series.nii out.nii --phase phase.nii", 1, "give one that is 40x36x24, 2 frames"),
        ("mag.nii out.nii --phase phase.nii --phase-out phase.nii", 1, "is an input"),
        ("mag.nii out.nii --phase phase.nii --phase-out out.nii", 1, "twice"),
        ("mag.nii out.nii --phase phase.nii --coils 4", 2, "excludes"),
        ("mag.nii out.nii --phase phase.nii --phase-range 3,1", 2, "LOW,HIGH"),
        ("mag.nii out.nii --phase-out p.nii", 2, "requires --phase"),
    ],
)
def test_a_wrong_pair_costs_no_computing(refused, fake, tmp_path, arguments, status, words):
    images = {"phase": RADIANS, "real": SIGNAL.real, "complex": SIGNAL}
    for name, values in {**images, "series": np.stack([MAGNITUDE] * 2, -1)}.items():
        save(tmp_path / f"{name}.nii", values)
    assert words in refused(*arguments.split(), status=status)
    assert fake.calls == 0


def refused_as_phase(bin_dir, nobody, paths, tmp_path):
    """By the command line and by Python. Whatever they accept then finds no server."""
    by_command, by_python = set(), set()
    client = stillvox.Client(nobody, retry=stillvox.Retry(max_attempts=1))
    for path in paths:
        command = [bin_dir / "stillvox", "denoise", path, tmp_path / "out.nii", "--server", nobody]
        said = subprocess.run([*command, "--max-attempts", "1"], capture_output=True, text=True)
        with pytest.raises((ValueError, stillvox.StillvoxError)) as error:
            client.denoise(nib.load(path))
        for found, text in (by_command, said.stderr), (by_python, str(error.value)):
            assert "looks like a phase" in text or nobody in text
            if "looks like a phase" in text:
                found.add(path.name.partition(".")[0])
    assert by_command == by_python
    return by_command


def test_a_phase_alone_is_refused_and_nothing_else_is(bin_dir, nobody, tmp_path):
    images = phases() | look_alikes()
    for name, values in images.items():
        save(tmp_path / f"{name}.nii", values)
    paths = [tmp_path / f"{name}.nii" for name in images]
    assert refused_as_phase(bin_dir, nobody, paths, tmp_path) == phases().keys()


def test_of_real_scans_only_the_phases_are_refused(bin_dir, nobody, data_dir, tmp_path):
    paths = [path for path in data_dir.glob("*/*.nii.gz") if path.stat().st_size < 1_500_000]
    wanted = {"philips41_gre2e_phase", "vienna_megre_phase"}
    assert len(paths) > 10 and refused_as_phase(bin_dir, nobody, paths, tmp_path) == wanted


def test_the_check_can_be_overridden(denoise, client, fake, tmp_path):
    fake.compute = None
    save(tmp_path / "phase.nii", RADIANS)
    denoise("phase.nii", "out.nii", "--not-phase")
    assert np.array_equal(client.denoise(RADIANS, not_phase=True), load(tmp_path / "out.nii"))
