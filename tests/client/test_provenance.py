"""`--provenance`, read back by each format's own tools."""

import json
import shutil
import subprocess

import nibabel as nib
import numpy as np
import pytest
from client.fake_server import SIGMA, expected
from client.images import bart, load, load_cfl, needs_bart, noise, save, save_cfl

DEFAULTS = {"noise": "auto", "frames": "auto", "strength": 1, "sigma-scale": 1}


def records(path):
    comments = [e for e in nib.load(path).header.extensions if e.get_code() == 6]
    return [comment.json() for comment in comments]


def test_the_record_is_written_only_on_request(denoise, tmp_path, root):
    save(tmp_path / "in.nii", noise(5, 6, 7))
    denoise("in.nii", "plain.nii")
    denoise("in.nii", "out.nii", "--provenance", "--noise-map", "sigma.nii")
    assert records(tmp_path / "plain.nii") == []
    record = {
        "Program": "stillvox",
        "Version": (root / "VERSION.txt").read_text().strip(),
        "Model": "fake",
        "ModelVersion": 1,
        "Settings": DEFAULTS,
        "NoiseLevel": SIGMA,
        "NoiseLevelEstimated": False,
        "NoiseModel": "gaussian",
        "JointFrames": False,
        "Complex": False,
    }
    assert records(tmp_path / "out.nii") == records(tmp_path / "sigma.nii") == [record]
    # The signature covers the record, so the result can be replaced.
    denoise("in.nii", "out.nii")


def test_settings_are_recorded_without_file_names(denoise, tmp_path):
    save(tmp_path / "in.nii", noise(5, 6, 7, 2))
    save(tmp_path / "patient.nii", np.ones((5, 6, 7), "f4"))
    flags = "--sigma 2,4 --strength 0.5 --coils 8 --noise rician --frames separate --sigma-scale 2"
    files = "--mask", "patient.nii", "--g-factor", "patient.nii"
    denoise("in.nii", "out.nii", "--provenance", *flags.split(), *files)
    assert records(tmp_path / "out.nii")[0]["Settings"] == {
        "noise": "rician",
        "frames": "separate",
        "strength": 0.5,
        "sigma-scale": 2,
        "sigma": [2, 4],
        "coils": 8,
        "mask": "given",
        "g-factor": "given",
    }
    assert b"patient" not in (tmp_path / "out.nii").read_bytes()


@pytest.mark.parametrize(
    ("kind", "order", "out"),
    [
        (nib.Nifti1Image, ">", "out.nii.gz"),
        (nib.Nifti2Image, "<", "out.nii"),
        (nib.Nifti1Image, "<", "out.img"),
    ],
)
def test_a_nifti_file_keeps_its_extensions_and_voxels(denoise, tmp_path, kind, order, out):
    voxels = noise(5, 6, 7)
    image = kind(voxels, np.eye(4), kind.header_class(endianness=order))
    image.header.extensions.append(nib.nifti1.Nifti1Extension(4, b"<afni/>"))
    nib.save(image, tmp_path / "in.nii")
    denoise("in.nii", out, "--provenance", "--sigma", 7)
    assert nib.load(tmp_path / out).header.extensions[0].content == b"<afni/>"
    np.testing.assert_array_equal(load(tmp_path / out), expected(voxels))
    denoise(out, "again.nii", "--provenance", "--sigma", 2)
    assert [record["NoiseLevel"] for record in records(tmp_path / "again.nii")] == [7, 2]


def test_a_phase_has_the_record_too(denoise, tmp_path):
    save(tmp_path / "in.nii", noise(5, 6, 7))
    save(tmp_path / "phase.nii", noise(5, 6, 7))
    denoise("in.nii", "out.nii", "--provenance", "--phase", "phase.nii", "--phase-range", "0,100")
    [record] = records(tmp_path / "out_phase.nii")
    assert (record["Complex"], record["PhaseTurn"]) == (True, "0 to 100")
    assert records(tmp_path / "out.nii") == [record]


@pytest.mark.skipif(not shutil.which("mrinfo"), reason="MRtrix is not installed")
def test_mrtrix_reads_the_record_whatever_the_model_is_called(denoise, fake, tmp_path):
    name = 'a#b\nEND\n"é'

    def rename(response):
        if response.HasField("summary"):
            response.summary.model = name

    fake.tamper = rename
    save(tmp_path / "in.nii", noise(5, 6, 7))
    denoise("in.nii", "out.mif", "--provenance")
    command = ["mrinfo", tmp_path / "out.mif", "-property", "stillvox_provenance"]
    record = json.loads(subprocess.check_output(command))
    assert (record["Model"], record["NoiseLevel"]) == (name, SIGMA)


@needs_bart
@pytest.mark.parametrize("volumes", [1, 600])
def test_bart_reads_past_the_record(denoise, tmp_path, volumes):
    save_cfl(tmp_path / "in", noise(3, 4, 2, volumes))
    sigmas = ",".join(str(1 + i / 7) for i in range(volumes))
    denoise("in", "out", "--provenance", "--sigma", sigmas)
    _, record = (tmp_path / "out.hdr").read_text().split("# Provenance\n")
    assert json.loads(record)["Model"] == "fake"
    bart("copy", tmp_path / "out", tmp_path / "copy")
    np.testing.assert_array_equal(load_cfl(tmp_path / "copy"), load_cfl(tmp_path / "out"))
