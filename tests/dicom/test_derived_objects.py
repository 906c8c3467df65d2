"""What a result's header says."""

import numpy as np
import pytest
from dicom import peers
from dicom.scanners import (
    SAGITTAL,
    classic,
    enhanced,
    frame,
    grid,
    item,
    mosaic,
    read_all,
    results_of,
    save,
    voxels,
)
from pydicom import dcmread
from support.installation import run as run_program

SOURCES = {
    "classic": lambda: classic(voxels(3), IconImageSequence=[item(Rows=1)]),
    "signed": lambda: classic(voxels(3).astype(np.int16) - 900),
    "mosaic": lambda: [mosaic(voxels(3))],
    "grid": lambda: [grid(voxels(3))],
    "enhanced": lambda: [enhanced(voxels(3), [frame(i) for i in range(3)])],
}


@pytest.mark.parametrize("kind", SOURCES)
def test_a_result_is_a_new_derived_object(run, bin_dir, tmp_path, kind):
    sources = SOURCES[kind]()
    run(sources, "--sigma", "12.5", "--strength", "0.75")
    results = results_of(sources, tmp_path / "out")
    uids = [each.SOPInstanceUID for each in sources + results]
    assert len(set(uids)) == len(uids)
    (series,) = {result.SeriesInstanceUID for result in results}
    assert series.is_valid
    version = run_program(bin_dir / "stillvox", "--version", cwd=tmp_path).strip()

    for source, result in zip(sources, results, strict=True):
        assert series != source.SeriesInstanceUID
        assert result.SOPInstanceUID.is_valid
        assert result.SOPInstanceUID == result.file_meta.MediaStorageSOPInstanceUID
        assert (result.SeriesNumber, result.SeriesDescription) == (10001, "scan denoised")
        assert result.ImageType[0] == "DERIVED"
        assert result.ImageType[2:] == source.ImageType[2:]
        assert result.SmallestImagePixelValue == result.pixel_array.min()
        assert result.LargestImagePixelValue == result.pixel_array.max()
        assert "IconImageSequence" not in result
        changed = {each.keyword for each in source if result.get(each.tag) != each}
        changed -= {"MRAcquisitionType"} if kind == "enhanced" else set()
        changed -= {"PerFrameFunctionalGroupsSequence", "IconImageSequence", "PixelData"}
        names = "ImageType SOPInstanceUID SeriesInstanceUID SeriesNumber SeriesDescription"
        assert changed == set(names.split())

        (equipment,) = result.ContributingEquipmentSequence
        assert equipment.Manufacturer == "Stillvox"
        texts = [equipment.ContributionDescription]
        for number, groups in enumerate(result.get("PerFrameFunctionalGroupsSequence", []), 1):
            assert groups.MRImageFrameTypeSequence[0].FrameType[:2] == ["DERIVED", "PRIMARY"]
            (derivation,) = groups.DerivationImageSequence
            assert derivation.SourceImageSequence[0].ReferencedFrameNumber == number
            texts.append(derivation.DerivationDescription)
        if kind != "enhanced":
            texts.append(result.DerivationDescription)
        for words in (version, "model fake version 1", "sigma 12.5", "strength=0.75"):
            assert all(words in text for text in texts)


@pytest.mark.parametrize("kind", SOURCES)
def test_dciodvfy_finds_no_new_error(run, tmp_path, kind):
    run(SOURCES[kind]())
    result = min((tmp_path / "out").glob("*/*"))
    assert peers.errors_in(result) <= peers.errors_in(tmp_path / "in/IM0")


ACQUISITIONS = {
    "3D": {
        "MRAcquisitionType": "3D",
        "PulseSequenceName": "tse3d",
        "EchoPulseSequence": "SPIN",
        "MultipleSpinEcho": "YES",
        "CoverageOfKSpace": "FULL",
        "GeometryOfKSpaceTraversal": "RECTILINEAR",
        "RectilinearPhaseEncodeReordering": "LINEAR",
    },
    "flow": {
        "PhaseContrast": "YES",
        "VelocityEncodingAcquisitionSequence": [item(VelocityEncodingDirection=[0, 0, 1])],
        "BulkMotionCompensationTechnique": "REALTIME",
        "BulkMotionSignalSource": "NAVIGATOR",
    },
    "ASL": {
        "ImageType": ["ORIGINAL", "PRIMARY", "ASL", "NONE"],
        "ArterialSpinLabelingContrast": "PULSED",
    },
    "not gated": {
        "CardiacSynchronizationTechnique": "NONE",
        "RespiratoryMotionCompensationTechnique": "NONE",
    },
    "breath-hold": {
        "CardiacSynchronizationTechnique": "REALTIME",
        "CardiacSignalSource": "ECG",
        "CardiacRRIntervalSpecified": 900,
        "IntervalsAcquired": 20,
        "IntervalsRejected": 1,
        "RespiratoryMotionCompensationTechnique": "BREATH_HOLD",
        "RespiratorySignalSource": "NONE",
    },
    "gated": {
        "CardiacSynchronizationTechnique": "RETROSPECTIVE",
        "CardiacSignalSource": "ECG",
        "CardiacRRIntervalSpecified": 900,
        "CardiacBeatRejectionTechnique": "RR_INTERVAL",
        "LowRRValue": 700,
        "HighRRValue": 1100,
        "IntervalsAcquired": 20,
        "IntervalsRejected": 1,
        "RespiratoryMotionCompensationTechnique": "GATING",
        "RespiratorySignalSource": "BELT",
        "RespiratoryTriggerDelayThreshold": 10,
        "RespiratoryTriggerType": "TIME",
    },
}


@pytest.mark.parametrize("kind", ACQUISITIONS)
def test_a_derived_enhanced_image_suits_both_peers(run, as_nifti, tmp_path, kind):
    groups = {}
    if kind == "gated":
        heart = item(NominalCardiacTriggerDelayTime=0, RRIntervalTimeNominal=900)
        breath = item(RespiratoryIntervalTime=4000, NominalRespiratoryTriggerDelayTime=0)
        groups = {
            "CardiacSynchronizationSequence": [heart],
            "RespiratorySynchronizationSequence": [breath],
        }
    frames = [frame(i, orientation=SAGITTAL, **groups) for i in range(3)]
    run([enhanced(voxels(3), frames, **ACQUISITIONS[kind])])
    (result,) = (tmp_path / "out").glob("*/*")
    assert peers.errors_in(result) - peers.errors_in(tmp_path / "in/IM0") == set()
    as_nifti()


def test_sources_that_share_a_uid_get_one_each(run, tmp_path):
    uids = {"SOPInstanceUID": "2.25.1", "SeriesInstanceUID": "2.25.2"}
    run(classic(voxels(3), **uids) + classic(voxels(4), series=2, **uids))
    results = read_all(tmp_path / "out")
    assert len({result.SOPInstanceUID for result in results}) == 7
    assert len({result.SeriesInstanceUID for result in results}) == 2


@pytest.mark.parametrize(
    ("character_set", "patient", "description"),
    [
        ("ISO_IR 100", "Müller^Jürgen", "Schädel"),
        ("ISO_IR 144", "Иванов^Иван", "Голова " * 9),
        ("ISO_IR 192", "王^小东", "头部" * 10),
        ("GB18030", "王^小东", "T1 " + "头部" * 15),
        (["", "ISO 2022 IR 87"], "Yamada^Tarou=山田^太郎", "T1 頭部"),
        (["", "ISO 2022 IR 87"], "Yamada^Tarou=山田^太郎", "T1 " + "頭部" * 13),
    ],
)
def test_text_keeps_its_character_set(run, tmp_path, character_set, patient, description):
    names = {"PatientName": patient, "SeriesDescription": description.strip()}
    said = run(classic(voxels(2), SpecificCharacterSet=character_set, **names))
    assert f'"{description.strip()}"' in said
    result = dcmread(min((tmp_path / "out").glob("*/*")))
    assert len(result.get_item("SeriesDescription").value) <= 64
    assert result.PatientName == patient
    kept, _, suffix = result.SeriesDescription.rpartition(" ")
    if character_set == "GB18030" or (isinstance(character_set, list) and len(description) > 20):
        assert result.SeriesDescription == description
    else:
        assert suffix == "denoised"
        assert len(kept) >= min(18, len(description))
        assert description.startswith(kept)


def test_text_in_a_file_reaches_no_path_and_no_terminal(run, tmp_path):
    said = run(classic(voxels(2), SeriesDescription="../../x\x1b[2J\n", SeriesInstanceUID="../y"))
    assert "\x1b" not in said
    assert {path.name for path in tmp_path.iterdir()} == {"in", "out"}
    (folder,) = (tmp_path / "out").iterdir()
    assert folder.name.startswith("10001_x_2J_")


def test_an_installation_has_its_own_dictionary(installation, fake, tmp_path):
    sources = classic(voxels(2))
    for source in sources:
        source.file_meta.TransferSyntaxUID = "1.2.840.10008.1.2"
    save(tmp_path / "in", sources)
    command = [installation / "bin/stillvox", "denoise", "in", "out", "--server", fake.address]
    run_program(*command, cwd=tmp_path, bare=True)
    results_of(sources, tmp_path / "out")
