"""The tree, the names and the sidecars, judged by pybids and the BIDS validator."""

import json
import os
import random

import nibabel as nib
import numpy as np
import pytest
from bids import BIDSLayout
from client.fake_server import SIGMA, expected
from client.images import load
from support.bids_datasets import images, result, sidecar, snapshot, validator_errors

T1 = "sub-01/anat/sub-01_T1w.nii.gz"
ASL = {
    "ArterialSpinLabelingType": "PCASL",
    "PostLabelingDelay": 1.8,
    "LabelingDuration": 1.5,
    "BackgroundSuppression": False,
    "M0Type": "Separate",
    "TotalAcquiredPairs": 1,
    "MagneticFieldStrength": 3,
    "MRAcquisitionType": "3D",
    "EchoTime": 0.01,
    "RepetitionTimePreparation": 4,
}


def test_the_validator_and_pybids_accept_a_study_of_every_kind(run, study):
    study.write(
        "task-rest_bold.json", b'\xef\xbb\xbf{"TaskName": "r\xc3\xa9st", "RepetitionTime": 1}'
    )
    study.write("dwi.bval", "0 1000 1000\n")
    study.write("dwi.bvec", "0 1 0\n0 0 1\n0 0 0\n")
    scans = {}

    def add(folder, name, make=study.image, **options):
        path = f"sub-01/ses-a/{folder}/sub-01_ses-a_{name}"
        scans[path] = make(path, **options)
        return path

    t1 = add("anat", "T1w.nii")
    dwi = add("dwi", "dwi.nii.gz", volumes=3)
    asl = add("perf", "asl.nii.gz", volumes=2, **ASL)
    context = "sub-01/ses-a/perf/sub-01_ses-a_aslcontext.tsv"
    study.write(context, "volume_type\ncontrol\nlabel\n")
    m0 = add("perf", "m0scan.nii.gz", IntendedFor=asl.removeprefix("sub-01/"), **ASL)
    for echo in 1, 2:
        name = f"task-rest_echo-{echo}_part-%s_bold.nii.gz"
        bold = add("func", name % "mag", volumes=4, EchoTime=echo / 50)
        add("func", name % "phase", study.phase, volumes=4, EchoTime=echo / 50)
        add("anat", f"echo-{echo}_MEGRE.nii.gz", EchoTime=echo / 100)
    t1_map = "sub-01/ses-a/anat/sub-01_ses-a_T1map.nii.gz"
    study.image(t1_map)
    targets = [f"bids::{bold}", f"bids::{t1_map}"]
    encoding = {"PhaseEncodingDirection": "j", "TotalReadoutTime": 0.05}
    epi = add("fmap", "dir-AP_epi.nii.gz", IntendedFor=targets, **encoding)
    study.image("derivatives/other/sub-01/anat/sub-01_T1w.nii.gz")
    study.image("sourcedata/sub-01/anat/sub-01_T1w.nii.gz")
    before = snapshot(study.root)
    out = study.root / "derivatives/stillvox"

    run(folders=(".", "derivatives/stillvox/"), cwd=study.root)

    assert {k: v for k, v in snapshot(study.root).items() if out not in k.parents} == before
    assert images(out) == {result(out, scan) for scan in scans}
    assert validator_errors(out) == []
    # pybids cannot read the source's byte order mark.
    study.write("task-rest_bold.json", {})
    layout = BIDSLayout(study.root, derivatives=out)
    found = layout.get(scope="stillvox", desc="denoised", extension=[".nii", ".nii.gz"])
    assert len(found) == len(scans)
    metadata = layout.get_metadata(result(out, bold))
    assert (metadata["TaskName"], metadata["EchoTime"]) == ("rést", 0.04)
    assert metadata["Sources"][0] == f"bids:raw:{bold}"
    assert len(set(metadata["Sources"])) == 4
    links = json.loads((out / "dataset_description.json").read_text())["DatasetLinks"]
    assert (out / links["raw"]).resolve() == study.root
    for table in dwi.replace(".nii.gz", ".bval"), dwi.replace(".nii.gz", ".bvec"):
        assert result(out, table).read_text() == (study.root / f"dwi{table[-5:]}").read_text()
    assert layout.get_bval(result(out, dwi)) == str(result(out, dwi.replace(".nii.gz", ".bval")))
    assert (out / context).read_text() == (study.root / context).read_text()
    here = result(out, asl).relative_to(out), result(out, bold).relative_to(out)
    assert sidecar(out, m0)["IntendedFor"] == f"bids::{here[0]}"
    assert sidecar(out, epi)["IntendedFor"] == [f"bids::{here[1]}", f"bids:raw:{t1_map}"]
    for scan in t1, dwi, asl:
        np.testing.assert_array_equal(load(result(out, scan)), expected(scans[scan]))


def test_inheritance_is_that_of_pybids(run, study, out):
    chance = random.Random(0)
    scans = [
        f"sub-{sub}/ses-{ses}/func/sub-{sub}_ses-{ses}_task-{task}_run-{number}_bold.nii"
        for sub in ("1", "11")
        for ses in "ab"
        for task in ("x", "xy")
        for number in (1, 2)
    ]
    for scan in scans:
        study.image(scan, volumes=2)
        *folders, name = scan.split("/")
        sub, ses, task, *_ = name.split("_")
        names = [task, f"{sub}_{task}", f"{sub}_{ses}_{task}", name.removesuffix("_bold.nii")]
        for level, stem in enumerate(names):
            if chance.random() < 0.4:
                path = "/".join(
                    [*folders[:level], f"{stem}_{chance.choice(['bold'] * 3 + ['sbref'])}"]
                )
                study.write(f"{path}.json", {f"K{k}": path for k in chance.sample(range(6), 3)})
    run()
    layout = BIDSLayout(study.root)
    inherited = [dict(layout.get_metadata(study.root / scan)) for scan in scans]
    assert max(len(set(values.values())) for values in inherited) >= 3
    for scan, values in zip(scans, inherited, strict=True):
        assert {k: v for k, v in sidecar(out, scan).items() if k.startswith("K")} == values


def test_the_nearest_gradient_table_is_taken(run, study, out):
    study.write("dwi.bval", "0 1\n")
    study.write("acq-b_dwi.bval", "0 2\n")
    study.write("sub-02/sub-02_dwi.bval", "0 3\n")
    cases = {("01", "a"): "0 1\n", ("01", "b"): "0 2\n", ("02", "b"): "0 3\n"}
    for sub, acq in cases:
        study.image(f"sub-{sub}/dwi/sub-{sub}_acq-{acq}_dwi.nii", volumes=2)
    run()
    for (sub, acq), text in cases.items():
        assert result(out, f"sub-{sub}/dwi/sub-{sub}_acq-{acq}_dwi.bval").read_text() == text


def test_sidecar_and_header_say_what_made_the_result(run, study, out, root):
    study.image(T1, SkullStripped=True)
    [job] = run("--strength", 0.5, "--mask", "auto").jobs
    assert job.header.strength == 0.5
    record = sidecar(out, T1)["Stillvox"]
    version = (root / "VERSION.txt").read_text().strip()
    assert (record["Version"], record["Model"], record["ModelVersion"]) == (version, "fake", 1)
    assert record["NoiseLevel"] == SIGMA
    assert record["Settings"].items() >= {"strength": 0.5, "mask": "auto"}.items()
    assert nib.load(result(out, T1)).header.extensions[0].json().items() <= record.items()
    assert sidecar(out, T1)["SkullStripped"] is True
    description = json.loads((out / "dataset_description.json").read_text())
    assert description["GeneratedBy"] == [{"Name": "stillvox", "Version": version}]
    assert description["DatasetLinks"] == {"raw": study.root.as_uri()}


def test_what_is_not_a_scan_is_left_alone_with_the_reason(run, study, out):
    study.image(T1)
    reasons = {
        "anat/sub-01_desc-brain_mask": "mask",
        "anat/sub-01_dseg": "segmentation",
        "anat/sub-01_mod-T1w_defacemask": "mask",
        "anat/sub-01_T2starmap": "fitted",
        "anat/sub-01_desc-denoised_T2w": "denoised already",
        "anat/sub-01_T1w_old": "not a BIDS name",
        "anat/sub-01_part-phase_T2starw": "without a magnitude",
        "dwi/sub-01_FA": "fitted",
        "dwi/sub-01_acq-adc_dwi": "ImageType, ADC",
        "fmap/sub-01_phasediff": "field map",
        "func/sub-01_task-a_noRF": "no MR scan",
        "perf/sub-01_asl": "blood flow",
        "pet/sub-01_pet": "no MR scan",
    }
    for name in reasons:
        study.image(f"sub-01/{name}.nii.gz")
    study.write("sub-01/dwi/sub-01_acq-adc_dwi.json", {"ImageType": ["DERIVED", "PRIMARY", "ADC"]})
    study.write("sub-01/perf/sub-01_aslcontext.tsv", "volume_type\r\ncbf\r\n")
    study.write("sub-01/anat/._sub-01_T1w.nii.gz", "what macOS leaves")
    lines = run().stdout.splitlines()
    assert images(out) == {result(out, T1)}
    for name, reason in reasons.items():
        assert any(f"{name}.nii.gz: left alone" in line and reason in line for line in lines), name


def test_sources_with_a_description_keep_it(run, study, out):
    for name in "T1w.nii", "desc-preproc_T1w.nii":
        study.image(f"sub-01/anat/sub-01_{name}")
    run()
    names = {"sub-01_desc-denoised_T1w.nii", "sub-01_desc-preprocDenoised_T1w.nii"}
    assert {path.name for path in images(out)} == names


def test_participant_labels(run, study, out):
    for sub in "1", "10", "2", "3":
        study.image(f"sub-{sub}/anat/sub-{sub}_T1w.nii")
    assert "no participant sub-01" in run("--participant-label", "2", "01", status=1).stderr
    assert not out.exists()
    done = run("--participant-label", "1", "sub-3", "sub-1")
    assert {path.name[:6] for path in images(out)} == {"sub-1_", "sub-3_"}
    assert [f"[{n}/2]" in done.stdout for n in (1, 2)] == [True, True]
    assert len(run("--participant_label", "10").jobs) == 1


def test_links_are_followed_and_their_targets_stay_as_they_are(run, study, out, tmp_path):
    voxels = study.image(T1, EchoTime=0.002)
    store = tmp_path / "annex"
    store.mkdir()
    for number, link in enumerate(sorted((study.root / "sub-01/anat").iterdir())):
        link.rename(store / str(number)).chmod(0o444)
        link.symlink_to(store / str(number))
    (study.root / "sub-01").rename(store / "elsewhere")
    (study.root / "sub-01").symlink_to(store / "elsewhere")
    (store / "elsewhere/anat/loop").symlink_to("loop")
    before = snapshot(store)
    run()
    np.testing.assert_array_equal(load(result(out, T1)), expected(voxels))
    assert sidecar(out, T1)["EchoTime"] == 0.002
    assert snapshot(store) == before


def test_bad_files_are_named_and_the_rest_is_done(run, study, out):
    def scan(sub, extension=".nii.gz"):
        return f"sub-{sub}/anat/sub-{sub}_T1w{extension}"

    whole = (study.image(scan("z")), study.path(scan("z")).read_bytes())[1]
    causes = {
        scan("cut"): (whole[:500], "truncated"),
        scan("empty"): (b"", "empty"),
        scan("pointer"): (b"/annex/objects/MD5E-s1--00.nii.gz\n", "datalad get"),
        scan("comma", ".json"): (b'{"A": 1,}', "not valid JSON"),
        scan("latin", ".json"): (b'{"A": "\xe9"}', "UTF-8"),
        scan("wide", ".json"): ("{}".encode("utf-16"), "UTF-16"),
        scan("list", ".json"): (b"[]", "no JSON object"),
        scan("deep", ".json"): (b'{"A":' + b"[" * 10**5 + b"]" * 10**5 + b"}", "nests"),
    }
    for name, (contents, _) in causes.items():
        study.write(name.replace(".json", ".nii.gz"), whole)
        study.write(name, contents)
    causes |= {scan("link"): (None, "datalad get"), "sub-gone": (None, "cannot read the folder")}
    for name in scan("link"), "sub-gone":
        study.path(name).symlink_to("nowhere")
    os.mkfifo(study.path(scan("pipe")))
    study.image(scan("z", ".nii"))
    causes |= {scan("pipe"): (None, "no file"), scan("z"): (None, "second image")}
    lines = run(status=1).stderr.splitlines()
    for name, (_, cause) in causes.items():
        assert any(f"{name}: " in line and cause in line for line in lines), name
    assert f"{len(causes)} of {len(causes) + 1} runs were not denoised" in lines[-1]
    assert images(out) == {result(out, scan("z", ".nii"))}


@pytest.mark.parametrize(
    "target", ["study", "study/sub-01/new", "link", "other", "notes", "raw", "mixed"]
)
def test_no_other_dataset_is_written_to(run, study, tmp_path, target):
    study.image(T1)
    (tmp_path / "link").symlink_to(study.root)
    study.write("../other/dataset_description.json", {"GeneratedBy": [{"Name": "fMRIPrep"}]})
    study.write("../notes/report.html", "mine")
    study.image(f"../raw/{T1}")
    study.write("../mixed/.stillvox/lock", "")
    study.path("../mixed/sub-01").symlink_to(study.root / "sub-01")
    before = snapshot(study.root if target == "mixed" else tmp_path)
    assert target in run("--force", folders=(study.root, tmp_path / target), status=1).stderr
    assert snapshot(study.root if target == "mixed" else tmp_path) == before


def test_bad_usage(run, study, out):
    assert "no BIDS dataset" in run(status=1).stderr
    assert "cannot read the folder" in run(folders=(study.root / "x", out), status=1).stderr
    assert "group" in run(folders=(study.root, out, "group"), status=2).stderr
    assert not out.exists()
