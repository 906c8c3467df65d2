"""What the node makes of the series that it is sent."""

import copy
import signal

import numpy as np
import pytest
from node.peers import (
    EXPLICIT,
    IMPLICIT,
    PRIVATE,
    associate,
    echoes,
    new_uid,
    series,
    source_of,
    values,
)
from pydicom import uid
from pynetdicom import AE
from support.server_process import eventually


def test_a_series_comes_back_denoised_and_leaves_no_trace(start, fake, archive):
    node, images = start(), series()
    assert echoes(node.port, ae_title="ANY TITLE")
    node.send([images[i] for i in (2, 0, 3, 1, 0)])
    archive.assert_has_results(images)
    node.wait_until_empty()
    assert len(archive.offered) == 4
    assert node.metric("instances_total", outcome="stored") == 5
    assert node.metric("series_total", outcome="denoised") == 1
    assert node.metric("results_total", outcome="stored") == 4

    (job,) = fake.jobs
    assert job.image.shape == (16, 16, 4, 1, 1)
    seen = f"{job.header} {job.metadata} {node.metrics()}"
    assert [text for text in PRIVATE if text in seen] == []
    assert node.stop() == 0


def test_a_real_server_lowers_the_noise(start, server, archive):
    images = series(8, 32)
    random = np.random.default_rng(0)
    for image in images:
        image.PixelData = random.normal(500, 20, (32, 32)).astype("<u2").tobytes()
    start(server=server.address).send(images)
    eventually(lambda: len(archive.stored) == 8)
    result = np.stack([values(image) for image in archive.stored])
    assert result.mean() == pytest.approx(500, abs=3)
    assert result.std() < 10


@pytest.mark.parametrize(
    ("sent", "taken"), [(IMPLICIT, EXPLICIT), (EXPLICIT, IMPLICIT), (uid.RLELossless, EXPLICIT)]
)
def test_each_end_has_its_own_transfer_syntax(start, archive, sent, taken):
    archive.start([taken])
    images = series()
    for image in images:
        if sent.is_compressed:
            image.compress(sent, generate_instance_uid=False)
        image.file_meta.TransferSyntaxUID = sent
    start().send(images)
    archive.assert_has_results(images)


def test_explicit_and_lossless_syntaxes_are_preferred(start):
    ae = AE()
    ae.add_requested_context(uid.MRImageStorage, [IMPLICIT, EXPLICIT])
    ae.add_requested_context(uid.MRImageStorage, [uid.JPEGBaseline8Bit, IMPLICIT])
    ae.add_requested_context(uid.MRImageStorage, [uid.JPEGLSLossless, EXPLICIT])
    ae.add_requested_context(uid.MRImageStorage, [uid.MPEG2MPML])
    ae.add_requested_context("1.2.840.10008.1.20.1")  # Storage commitment.
    with associate(start().port, ae=ae) as association:
        chosen = [each.transfer_syntax[0] for each in association.accepted_contexts]
        assert chosen[:3] == [EXPLICIT, IMPLICIT, uid.JPEGLSLossless]
        assert [each.result for each in association.rejected_contexts] == [4, 3]


def test_interleaved_series_stay_apart(start, archive):
    study = {"StudyInstanceUID": new_uid(), "ProtocolName": "Secret protocol"}
    first, second = series(3, **study), series(3, 20, SeriesNumber=4, **study)
    start().send([image for pair in zip(first, second, strict=True) for image in pair])
    archive.assert_has_results(first)
    archive.assert_has_results(second)
    assert len({result.SeriesInstanceUID for result in archive.stored}) == 2


def test_a_magnitude_meets_its_phase_series(start, fake, archive):
    scan = {"StudyInstanceUID": new_uid(), "FrameOfReferenceUID": new_uid()}
    scan |= {"ProtocolName": "gre", "Manufacturer": "SIEMENS", "AcquisitionTime": "120000"}
    phase = {"ImageType": ["ORIGINAL", "PRIMARY", "P", "ND"], "SeriesNumber": 4}
    phase |= {"RescaleSlope": 2, "RescaleIntercept": -4096}
    node = start()
    phases = series(**scan, **phase)
    random = np.random.default_rng(0)
    for image in phases:
        image.PixelData = random.integers(0, 4096, (16, 16), "<u2").tobytes()
    node.send(series(**scan) + phases)
    node.wait_until_empty()
    assert [job.image.dtype.kind for job in fake.jobs] == ["c"]
    assert len(archive.stored) == 8


def test_a_series_with_a_gap_waits_for_its_slice(start, fake, archive):
    node, images = start(), series(5)
    node.send(images[:2] + images[3:])
    node.await_metric("held_series")
    assert "held: incomplete" in node.log()
    assert not fake.jobs
    node.send(images[2:3])
    archive.assert_has_results(images)
    assert [job.image.shape[2] for job in fake.jobs] == [5]


def test_a_series_that_stays_incomplete_is_deleted_aloud(start, archive):
    node, images = start(hold_time=0), series(5)
    node.send(images[:2] + images[3:])
    node.await_metric("series_total", outcome="given_up")
    node.wait_until_empty()
    assert "4 instances are deleted without a result" in node.log()
    assert not archive.offered


def test_late_slices_join_the_result_and_resent_ones_do_not_change_it(start, fake, archive):
    node, images = start(), series(7)
    for part in (images[:4], images[1:2], images[3:5], images):
        node.send(part)
        node.wait_until_empty()
    archive.assert_has_results(images)
    assert len(archive.offered) == 7
    assert [job.image.shape[2] for job in fake.jobs] == [4, 1, 7]
    assert node.metric("late_series_total") == 2


def test_a_series_sent_again_gets_the_same_uids_even_after_a_restart(start, archive):
    node, images = start(), series()
    for _ in range(2):
        node.send(images)
        node.wait_until_empty()
    node.close()
    node = start()
    node.send(images)
    node.wait_until_empty()
    assert len(archive.stored) == 12
    archive.assert_has_results(images)


def test_other_settings_give_another_series(start, fake, archive):
    images = series()
    for strength in (1, 0.5):
        node = start(strength=strength)
        node.send(images)
        node.wait_until_empty()
        node.close()
    assert fake.jobs[1].header.strength == 0.5
    assert len({result.SOPInstanceUID for result in archive.stored}) == 8


def test_results_that_come_back_are_not_denoised_again(start, fake, archive):
    node, images = start(), series()
    node.send(images)
    archive.assert_has_results(images)
    node.wait_until_empty()
    node.close()
    node = start()
    returned = copy.deepcopy(archive.stored)
    for image in returned:
        image.remove_private_tags()
    node.send(returned)
    assert node.metric("instances_total", outcome="own_result") == 4
    assert node.contents() == []
    assert len(fake.jobs) == 1


def test_what_is_no_scan_to_denoise_is_acknowledged_and_dropped(start, archive):
    node = start()
    others = series(1, SOPClassUID=uid.CTImageStorage) + series(
        1, SOPClassUID="1.3.12.2.1107.5.9.1"
    )
    node.send(others + series(3, ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"]))
    node.wait_until_empty()
    assert node.metric("instances_total", outcome="not_taken") == 2
    assert node.metric("series_total", outcome="left_out") == 1
    assert not archive.offered


def test_rules_choose_the_series(start, archive):
    rules = ["--take=SeriesDescription=T1* & ImageType=M", "--take=BodyPartExamined=KNEE"]
    node = start(*rules, "--skip=SeriesNumber=9?")
    taken = series(2) + series(2, SeriesDescription="pd", BodyPartExamined="KNEE")
    dropped = series(2, SeriesDescription="not t1") + series(2, SeriesNumber=91)
    dropped += series(2, ImageType=["ORIGINAL", "PRIMARY", "MIP"])
    node.send(dropped + taken)
    node.wait_until_empty()
    assert set(map(source_of, archive.offered)) == {image.SOPInstanceUID for image in taken}
    assert node.metric("instances_total", outcome="not_taken") == 6


def test_sigterm_lets_an_open_association_finish(start, archive):
    node, images = start(drain_timeout=600), series()
    with associate(node.port, images) as association:
        node.process.send_signal(signal.SIGTERM)
        eventually(lambda: "stopping" in node.log())
        assert [association.send_c_store(image).Status for image in images] == [0] * 4
    assert node.wait() == 0
    start()
    archive.assert_has_results(images)
