"""What a later command does again, and commands that share a derivative."""

import json
import os
import shutil
import signal
import subprocess
import threading

import nibabel as nib
import numpy as np
import pytest
from client.fake_server import expected
from client.images import load
from support.bids_datasets import SHAPE, Page, images, result, sidecar, snapshot
from support.server_process import write_fake_model

T1 = "sub-01/anat/sub-01_T1w.nii"
DWI = "sub-02/dwi/sub-02_dwi.nii.gz"
ECHO = "sub-03/anat/sub-03_echo-%d_MEGRE.nii.gz"


@pytest.fixture
def done(run, study):
    """Three runs with results, which their numbers of frames tell apart: 1, 3 and 2."""
    study.image(T1)
    study.image(DWI, volumes=3)
    study.write("dwi.json", {"EchoTime": 0.1})
    study.write("dwi.bval", "0 1 1\n")
    for echo in 1, 2:
        study.image(ECHO % echo)
    assert len(run().jobs) == 3


def frames(finished):
    return sorted(job.header.shape.frames for job in finished.jobs)


def test_nothing_is_done_or_written_twice(done, run, study, out, tmp_path):
    before = snapshot(out)
    os.utime(study.root / T1, (0, 0))
    study.write("dwi.json", '{ "EchoTime":\n0.10 }')
    again = run("--jobs", 1, "--priority", "low")
    assert (frames(again), again.stdout.count(": up to date")) == ([], 3)
    assert snapshot(out) == before
    copies = [shutil.copytree(each, tmp_path / "moved" / each.name) for each in (study.root, out)]
    assert frames(run(folders=copies)) == []
    assert frames(run("--force")) == [1, 2, 3]


def test_changed_sources_are_done_again(done, run, study, out):
    old = (study.root / T1).stat()
    voxels = study.image(T1, np.arange(np.prod(SHAPE)).reshape(SHAPE))
    os.utime(study.root / T1, ns=(old.st_atime_ns, old.st_mtime_ns))
    assert frames(run()) == [1]
    np.testing.assert_array_equal(load(result(out, T1)), expected(voxels))
    study.write("dwi.json", {"EchoTime": 0.2})
    assert frames(run()) == [3]
    assert sidecar(out, DWI)["EchoTime"] == 0.2
    study.write("sub-02/sub-02_dwi.bval", "0 2 2\n")
    assert frames(run()) == [3]
    for echo in 3, 4:
        study.image(ECHO % echo)
    assert frames(run()) == [4]
    assert frames(run()) == []


def test_changed_settings_are_done_again(done, run):
    flags = []
    for more in "--strength 0.5", "--type int16", "--frames separate", "--sigma 2", "--mask auto":
        flags += more.split()
        assert len(run(*flags).jobs) == 3, more
    assert run(*flags).jobs == []


def test_another_model_does_all_again(run, study, out, fake_server):
    study.image(T1)
    for fields in {"version": 1}, {"version": 2}, {"version": 2, "name": "other"}:
        server = fake_server(model=fields)
        assert "Runs denoised: 1." in run(server=server.address).stdout
        assert sidecar(out, T1)["Stillvox"]["ModelVersion"] == fields["version"]
    assert "Runs denoised: 0." in run(server=server.address).stdout


def test_a_private_servers_model_is_known_by_its_files(command, study, bin_dir, tmp_path):
    study.image(T1)
    (tmp_path / "bin").mkdir()
    program = shutil.copy(bin_dir / "stillvox", tmp_path / "bin")
    (tmp_path / "bin/stillvox-server").symlink_to(bin_dir / "stillvox-fake-server")
    words = command("--models", tmp_path / "models", server=None)[1:]
    for shift, count in (1, 1), (1, 0), (2, 1):
        write_fake_model(tmp_path / "models/model", shift=shift)
        assert f"Runs denoised: {count}." in subprocess.check_output([program, *words], text=True)


def test_missing_and_damaged_results_are_done_again(done, run, out):
    whole = {path: path.read_bytes() for path in out.rglob("*") if path.is_file()}
    own = [path for path in whole if path.name.startswith("sub-02")]
    assert len(own) == 6
    for path in own:
        path.unlink()
        assert frames(run()) == [3], path
        path.write_bytes(whole[path][: len(whole[path]) // 2])
        assert frames(run()) == [3], path
    (out / "report.html").unlink()
    assert frames(run()) == []
    assert {path: path.read_bytes() for path in out.rglob("*") if path.is_file()} == whole


def test_what_a_user_has_changed_or_added_is_kept(done, run, study, out):
    image = nib.load(result(out, T1), mmap=False)
    nib.save(nib.Nifti1Image(image.get_fdata() + 1, image.affine, image.header), result(out, T1))
    edited = result(out, T1).read_bytes()
    description = out / "dataset_description.json"
    description.write_text(json.dumps({**json.loads(description.read_text()), "License": "CC0"}))
    (study.root / DWI).unlink()
    errors = run(status=1).stderr
    assert f"{result(out, T1)} exists, and is not as stillvox wrote it" in errors
    assert f"{result(out, DWI)}: this earlier result no longer has a scan" in errors
    assert [card.name for card in Page(out).cards if "sub-03" not in card.name] == []
    assert result(out, T1).read_bytes() == edited
    run("--force")
    assert result(out, T1).read_bytes() != edited
    assert result(out, DWI).exists()
    assert json.loads(description.read_text())["License"] == "CC0"


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_an_interrupted_command_is_taken_up(command, run, fake, study, out, number, status):
    for sub in range(3):
        study.image(f"sub-{sub}/anat/sub-{sub}_T1w.nii")
    reached, released = threading.Event(), threading.Event()

    def hold_the_second(count, context):
        if count == 2:
            reached.set()
            released.wait(120)

    fake.before = hold_the_second
    with subprocess.Popen(command("--jobs", 1, "--quiet"), stderr=subprocess.DEVNULL) as process:
        assert reached.wait(120)
        process.send_signal(number)
        assert process.wait(120) == status
    released.set()
    assert len(images(out)) == 1
    assert "Runs denoised: 2. Up to date: 1." in run().stdout
    assert len(Page(out).cards) == 3


def test_participants_in_parallel_give_the_derivative_of_one_command(
    command, run, fake, study, out, tmp_path
):
    for sub in range(6):
        study.image(f"sub-{sub}/anat/sub-{sub}_T1w.nii")
        study.image(f"sub-{sub}/anat/sub-{sub}_T1map.nii")
    study.write("sub-0/anat/sub-0_T2w.nii", "no image")
    together = threading.Barrier(6)
    fake.before = lambda count, context: count > 6 or together.wait(120)
    processes = [subprocess.Popen(command("-q", "--participant-label", sub)) for sub in range(6)]
    assert [process.wait(120) for process in processes] == [1, 0, 0, 0, 0, 0]
    run(folders=(study.root, tmp_path / "once"), status=1)
    parallel, once = (
        {path.relative_to(folder): facts[-1] for path, facts in snapshot(folder).items()}
        for folder in (out, tmp_path / "once")
    )
    assert parallel == once
    assert (len(Page(out).cards), len(Page(out).items)) == (6, 7)
