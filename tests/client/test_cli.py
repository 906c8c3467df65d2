"""The options, safety and failures of `stillvox denoise`."""

import os
import pty
import resource
import signal
import subprocess
import threading

import nibabel as nib
import numpy as np
import pytest
from client.fake_server import SIGMA, expected, refuse
from client.images import load, noise, save, save_cfl
from matplotlib.image import imread

IMAGE = noise(7, 5, 3, 2)


@pytest.fixture(autouse=True)
def scan(tmp_path):
    save(tmp_path / "in.nii", IMAGE)


def test_options_reach_the_server_and_maps_return(denoise, fake, tmp_path):
    mask = noise(7, 5, 3).round(-2)
    mask[0, 0, 0] = np.nan
    save(tmp_path / "mask.nii", mask)
    save(tmp_path / "sigma.nii", noise(7, 5, 3, dtype="i2"))
    (tmp_path / "token").write_text("secret\n")
    flags = "--mask mask.nii --sigma-map sigma.nii --noise rician --strength 0.5 --priority low"
    flags += " --noise-map {}_sigma.nii --residual rest.nii.gz --token-file token"
    denoise("in.nii", "out.nii", *flags.split())
    job = fake.jobs[0]
    assert (job.header.noise_model, job.header.strength, job.header.priority) == (2, 0.5, 1)
    assert (job.header.spacing.x, job.header.spacing.z) == (1, 3)
    assert job.metadata["authorization"] == "Bearer secret"
    assert np.array_equal(job.mask[..., 0], mask > 0)
    assert np.array_equal(job.sigma_map[..., 0], load(tmp_path / "sigma.nii"))
    assert np.array_equal(load(tmp_path / "rest.nii.gz"), IMAGE - expected(IMAGE))
    assert np.array_equal(load(tmp_path / "in_sigma.nii"), np.full(IMAGE.shape, SIGMA))

    denoise("in.nii", "out.nii", "--mask", "auto", "--sigma", "2.5", "--model", "pairs")
    header = fake.jobs[1].header
    assert (header.mask_mode, header.sigma) == (2, 2.5)
    assert (header.shape.channels, header.shape.frames) == (2, 1)


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        ("out.nii --mask other.nii", 1, "other.nii is 5x7x3, but the image in.nii is 7x5x3x2"),
        ("out.nii --sigma-map other.nii", 1, "sigma map other.nii is 5x7x3"),
        ("out.nii --sigma nan", 2, "'nan' is not a positive number"),
        ("out.nii --strength 1.5", 2, "'1.5' is not from 0 to 1"),
        ("out.nii --noise pink", 2, "pink"),
        ("out.nii --model best", 1, "no model 'best'; it has fake version 1"),
        ("out.nii --device cpu", 1, "private server"),
        ("out.cfl --type int16", 1, "complex"),
        ("out.txt", 1, "end the name with .nii"),
        ("nowhere/out.nii", 1, "cannot write in the folder nowhere"),
        ("out.nii --residual ./out.nii", 1, "twice"),
        ("other.nii out.nii", 1, "--out-dir"),
        ("other.nii -o . --residual r.nii", 1, "is an input"),
        ("other.nii -o out --residual r.nii", 1, "for both in.nii and other.nii"),
        ("", 1, "name an output"),
    ],
)
def test_mistakes_cost_no_computing(refused, fake, tmp_path, arguments, status, words):
    save(tmp_path / "other.nii", noise(5, 7, 3))
    assert words in refused("in.nii", *arguments.split(), status=status)
    assert fake.calls == 0


def test_no_scan_is_overwritten_by_accident(denoise, refused, tmp_path):
    (tmp_path / "link.nii").symlink_to("in.nii")
    save(tmp_path / "second.nii", noise(7, 5, 3))
    save_cfl(tmp_path / "recon", IMAGE)
    for arguments in ("in.nii ./in.nii", "link.nii in.nii", "in.nii link.nii", "recon recon.img"):
        assert "is an input" in refused(*arguments.split())
    assert "is an input" in refused("in.nii", "second.nii", "--mask", "second.nii")
    assert "--force" in refused("in.nii", "second.nii")

    for out in ("out.nii", "out.nii", "out.cfl", "out.cfl"):
        denoise("in.nii", out)
    (tmp_path / "in.nii").chmod(0o600)
    denoise("in.nii", "in.nii", "--force")
    assert np.array_equal(load(tmp_path / "in.nii"), expected(IMAGE))
    assert (tmp_path / "in.nii").stat().st_mode & 0o777 == 0o600


def test_files_are_pipelined_and_a_bad_one_spoils_only_itself(denoise, fake, tmp_path):
    together = threading.Barrier(3)
    fake.before = lambda number, context: together.wait(120)
    save(tmp_path / "b.nii.gz", 2 * IMAGE)
    save(tmp_path / "c.nii", 3 * IMAGE)
    done = denoise("in.nii", "gone.nii", "b.nii.gz", "c.nii", "out/", status=1)
    assert "gone.nii" in done.stderr and "1 of 4 files" in done.stderr
    for gain, name in enumerate(["in.nii", "b.nii.gz", "c.nii"], 1):
        assert np.array_equal(load(tmp_path / "out" / name), expected(gain * IMAGE))


def test_a_failure_leaves_no_output_and_spares_the_old_one(denoise, refused, fake, nobody):
    denoise("in.nii", "out.nii", "--type", "uint8")
    assert f"{nobody}, attempt" in refused("in.nii", "out.nii", server=nobody)

    def full_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (800, 800))

    # The result fits and the residual does not.
    flags = ("--type", "uint8", "--residual", "rest.nii")
    fake.gain = 2
    assert "rest.nii: cannot write it" in refused("in.nii", "out.nii", *flags, preexec_fn=full_disk)
    fake.tamper = lambda response: response.ClearField("summary")
    assert "before the job's summary" in refused("in.nii", "out.nii")
    fake.before = refuse("RESOURCE_EXHAUSTED", "too large")
    assert "too large" in refused("in.nii", "out.nii")


@pytest.mark.parametrize("timeout", ["7e9", "1e10", "1e300"])
def test_a_vast_timeout_is_none(denoise, tmp_path, timeout):
    denoise("in.nii", "out.nii", "--timeout", timeout)
    assert np.array_equal(load(tmp_path / "out.nii"), expected(IMAGE))


def test_a_memory_cap_ends_in_a_result_or_an_error_and_leaves_nothing(bin_dir, fake, tmp_path):
    if b"libasan" in (bin_dir / "stillvox").read_bytes():
        pytest.skip("the sanitizer reserves terabytes")
    save(tmp_path / "in.nii", noise(128, 128, 128, 2))
    command = [bin_dir / "stillvox", "denoise", "in.nii", "out.nii.gz", "--server", fake.address]
    statuses = []
    for mib in (90, 120, 150, 1000):
        capped = ["prlimit", "--core=0", f"--as={mib << 20}", *command]
        done = subprocess.run(capped, cwd=tmp_path, capture_output=True, text=True, timeout=300)
        statuses.append(done.returncode)
        assert done.returncode == 0 or (done.returncode == 1 and "memory" in done.stderr), done
        assert {path.name for path in tmp_path.iterdir()} <= {"in.nii", "out.nii.gz"}
    assert statuses[0] == 1 and statuses[-1] == 0


def test_an_interrupt_cancels_the_job(bin_dir, fake, tmp_path):
    started, ended = threading.Event(), threading.Event()

    def hold(number, context):
        context.add_callback(ended.set)
        started.set()
        ended.wait(120)

    fake.before = hold
    command = [bin_dir / "stillvox", "denoise", "in.nii", "out.nii", "--server", fake.address]
    with subprocess.Popen(command, cwd=tmp_path) as process:
        assert started.wait(120)
        process.send_signal(signal.SIGINT)
    assert process.returncode == 130 and ended.wait(120)
    assert [path.name for path in tmp_path.iterdir()] == ["in.nii"]


def test_a_terminal_gets_a_progress_bar(bin_dir, fake, tmp_path):
    screen, terminal = pty.openpty()
    command = [bin_dir / "stillvox", "denoise", "in.nii", "out.nii", "--server", fake.address]
    subprocess.run(command, cwd=tmp_path, stderr=terminal, check=True)
    os.close(terminal)
    assert os.read(screen, 4096).startswith(b"\r[....")
    os.close(screen)


def test_the_report_shows_anatomy_whatever_the_storage_order(denoise, fake, tmp_path):
    fake.gain = 1000
    volume = np.zeros((9, 9, 9), "f4")
    volume[6:, 4:, 4:] = 1000
    upright = nib.Nifti1Image(volume, np.eye(4))
    turned = upright.as_reoriented(np.array([[2, -1], [0, 1], [1, -1]]))
    by_qform = nib.Nifti1Image(turned.get_fdata(), None)
    by_qform.set_qform(turned.affine, 1)
    for image in (upright, turned, by_qform):
        nib.save(image, tmp_path / "in.nii")
        denoise("in.nii", "out.nii", "--report", "report.png")
        axial_result = imread(tmp_path / "report.png")[76 : 76 + 384, 400 : 400 + 384]
        corners = axial_result[10::360, 10::360].round()
        assert corners.tolist() == [[0, 1], [0, 0]], "right anterior is at the top right"
