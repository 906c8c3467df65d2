"""Echoes and parts that are denoised together."""

import subprocess

import numpy as np
import pytest
from client.images import load
from support.bids_datasets import SHAPE, images, result, sidecar

BOLD = "sub-01/func/sub-01_task-a_%s.nii.gz"


def by_frame(image):
    """Treats no two frames alike, and turns a complex voxel a little."""
    gains = np.arange(1, image.shape[-1] + 1, dtype="f4")
    return image * gains * (np.complex64(np.exp(0.1j)) if np.iscomplexobj(image) else 1)


def test_echoes_are_one_job_in_order_and_each_gets_its_own_back(run, fake, study, out):
    fake.compute = by_frame
    names = [BOLD % f"run-1_echo-{echo}_bold" for echo in (1, 2, 10)]
    echoes = [study.image(name, volumes=4) for name in names]
    study.image(BOLD % "run-1_bold", volumes=4)
    study.image(BOLD % "run-2_echo-1_bold", volumes=4)
    study.image(BOLD % "run-1_echo-1_sbref")
    jobs = sorted(run().jobs, key=lambda job: job.header.shape.frames)
    assert [job.header.shape.frames for job in jobs] == [1, 4, 4, 12]
    assert jobs[-1].header.frame_mode != 0
    for echo, (name, voxels) in enumerate(zip(names, echoes, strict=True)):
        gains = np.arange(1, 13, dtype="f4")[echo::3]
        np.testing.assert_array_equal(load(result(out, name)), voxels * gains)
        assert sidecar(out, name)["Stillvox"]["JointFrames"]


@pytest.mark.parametrize(
    ("magnitude", "phase"),
    [("part-mag_bold", "part-phase_bold"), ("bold", "part-phase_bold"), ("bold", "phase")],
)
def test_magnitudes_go_with_their_phases(run, fake, study, out, magnitude, phase):
    fake.compute = by_frame
    names = [(BOLD % f"echo-{e}_{magnitude}", BOLD % f"echo-{e}_{phase}") for e in (1, 2)]
    echoes = [(study.image(m), study.phase(p)) for m, p in names]
    done = run("--noise", "rician", "--coils", 8)
    [job] = done.jobs
    assert (job.header.coils, job.header.noise_model, done.stderr) == (0, 0, "")
    for echo, ((m, p), (size, angle)) in enumerate(zip(names, echoes, strict=True)):
        np.testing.assert_allclose(job.image[..., 0, echo], size * np.exp(1j * angle), rtol=1e-5)
        np.testing.assert_allclose(load(result(out, m)), size * (echo + 1), rtol=1e-5)
        np.testing.assert_allclose(load(result(out, p)), angle + 0.1, atol=1e-5)
        assert sidecar(out, p)["Units"] == "rad"
        assert sidecar(out, p)["Sources"][0] == f"bids:raw:{p}"


def test_the_sidecar_settles_the_units_of_an_unwrapped_phase(run, study):
    size = study.image(BOLD % "part-mag_bold")
    angle = study.image(BOLD % "part-phase_bold", np.indices(SHAPE).sum(0) * 0.9)
    assert "--phase-range" in run(status=1).stderr
    study.write("part-phase_bold.json", {"Units": "rad"})
    [job] = run().jobs
    np.testing.assert_allclose(job.image[..., 0, 0], size * np.exp(1j * angle), rtol=1e-5)


def test_an_echo_without_wraps_takes_the_units_of_a_later_one(run, study):
    ramp = np.indices((40, 40, 6)).sum(0)
    degrees = [ramp / 50, (ramp * 17 + 180) % 360 - 180]
    for echo, phase in enumerate(degrees):
        study.image(BOLD % f"echo-{echo}_part-mag_bold", ramp + 100)
        study.image(BOLD % f"echo-{echo}_part-phase_bold", phase)
    done = run()
    angles = np.angle(done.jobs[0].image[..., 0, 0], deg=True)
    np.testing.assert_allclose(angles, degrees[0], atol=1e-4)
    assert "ambiguous" not in done.stderr


def test_real_and_imaginary_parts_are_one_complex_image(run, fake, study, out):
    fake.compute = by_frame
    names = BOLD % "part-real_bold", BOLD % "part-imag_bold"
    real, imaginary = (study.image(name, volumes=2) for name in names)
    assert len(run().jobs) == 1
    wanted = by_frame(real + 1j * imaginary)
    np.testing.assert_array_equal(load(result(out, names[0])), wanted.real)
    np.testing.assert_array_equal(load(result(out, names[1])), wanted.imag)
    study.image(names[1], volumes=3)
    assert "on one grid" in run(status=1).stderr


def test_echoes_that_do_not_match_are_denoised_apart(run, study, out):
    study.image(BOLD % "echo-1_bold", volumes=4)
    study.image(BOLD % "echo-2_bold", volumes=3)
    study.image(BOLD % "echo-3_bold", volumes=4, affine=np.diag([-1, 1, 1, 1]))
    study.image(BOLD % "echo-4_bold", volumes=4)
    study.phase(BOLD % "echo-4_part-phase_bold", volumes=4)
    study.image(BOLD % "echo-5_bold", volumes=4)
    done = run()
    assert sorted(job.header.shape.frames for job in done.jobs) == [3, 4, 4, 8]
    assert done.stderr.count("denoised apart") == 3
    assert len(images(out)) == 6


def test_a_bad_echo_fails_its_whole_run(run, study, out):
    study.image(BOLD % "echo-1_bold")
    study.write(BOLD % "echo-2_bold", "no image")
    assert "echo-2_bold.nii.gz: it is not a NIfTI file" in run(status=1).stderr
    assert not images(out)


def test_the_real_model_gives_what_denoise_gives(run, study, out, server, bin_dir, root, tmp_path):
    head = load(root / "samples/colin27_t1w.nii.gz").astype("f4")
    x, y, z = np.array(head.shape) // 2
    clean = head[x : x + 24, y : y + 24, z : z + 12, None] * np.exp(-0.3 * np.arange(3))
    sigma = 0.05 * clean.max()
    noisy = np.hypot(*np.random.default_rng(0).normal([clean, 0 * clean], sigma))
    names = [f"sub-01/anat/sub-01_echo-{echo + 1}_MEGRE.nii" for echo in range(3)]
    for echo, name in enumerate(names):
        study.image(name, noisy[..., echo])
    study.image("../stack.nii", noisy)
    run(server=server.address)
    command = [bin_dir / "stillvox", "denoise", "stack.nii", "clean.nii"]
    subprocess.run([*command, "--server", server.address], cwd=tmp_path, check=True)
    denoised = np.stack([load(result(out, name)) for name in names], -1)
    np.testing.assert_array_equal(denoised, load(tmp_path / "clean.nii"))
    for name in names:
        assert sidecar(out, name)["Stillvox"]["NoiseLevel"] == pytest.approx(sigma, rel=0.2)
