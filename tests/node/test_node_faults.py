"""What the node has acknowledged is delivered, whatever fails meanwhile."""

import os
import re
import shutil
import signal
import socket
import threading
from pathlib import Path

import pytest
from client.fake_server import refuse
from deploy.node import why_unavailable
from deploy.programs import attempt
from node.peers import associate, series, store
from node.process import is_running
from support.server_process import PATIENCE, eventually

OUT_OF_RESOURCES = 0xA700


def kill(node):
    children = node.children()
    node.close()
    eventually(lambda: not any(map(is_running, children)))
    return children


def test_sigkill_while_receiving(start, fake, archive):
    node, images = start(), series()
    with associate(node.port, images) as association:
        assert [association.send_c_store(image).Status for image in images[:3]] == [0] * 3
        assert kill(node)
    node = start(quiet_time=600)
    node.send(images[3:])
    kill(node)
    node = start()
    archive.assert_has_results(images)
    node.wait_until_empty()
    assert len(fake.jobs) == 1


@pytest.mark.parametrize("stage", ["denoising", "delivering"])
def test_sigkill_while(start, fake, archive, stage):
    reached, killed = threading.Event(), threading.Event()

    def stall(*_):
        if stage == "denoising" or len(archive.offered) == 3:
            reached.set()
            killed.wait(PATIENCE)
        return 0

    if stage == "denoising":
        fake.before = stall
    else:
        archive.answer = stall
    node, images = start(), series()
    node.send(images)
    assert reached.wait(PATIENCE)
    assert kill(node)
    killed.set()
    start().wait_until_empty()
    archive.assert_has_results(images)
    assert fake.calls == (2 if stage == "denoising" else 1)


def test_a_child_that_dies_is_replaced(start, fake, archive):
    def kill_the_child(number, _):
        if number == 1:
            for pid in node.children():
                if b"--child=denoise" in Path(f"/proc/{pid}/cmdline").read_bytes():
                    os.kill(pid, signal.SIGKILL)

    fake.before = kill_the_child
    node, images = start(), series()
    node.send(images)
    archive.assert_has_results(images)
    assert node.metric("series_total", outcome="failed") == 1


def test_a_server_and_a_destination_that_are_down(start, fake_server, archive):
    with socket.socket() as reserved:
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{reserved.getsockname()[1]}"
        archive.stop()
        node = start("--max-attempts=1", server=address, hold_time=0)
        node.send(series())
        node.await_metric("postponements_total", stage="denoise")
        assert node.metric("waiting_series", stage="denoise") == 1
        fake_server("--listen", address)
    node.await_metric("postponements_total", stage="deliver")
    assert node.metric("longest_wait_seconds", stage="deliver") > 0
    archive.start()
    node.wait_until_empty()
    assert len(archive.stored) == 4


def test_a_failed_job_and_a_refused_result_are_tried_again(start, fake, archive):
    fake.before = refuse("INTERNAL", times=1)
    archive.answer = lambda image: OUT_OF_RESOURCES if len(archive.offered) == 2 else 0
    node, images = start(), series()
    node.send(images)
    node.wait_until_empty()
    archive.assert_has_results(images)
    assert len(archive.offered) == 5
    assert "status a700" in node.log()


def test_a_result_that_is_always_refused_holds_up_no_other(start, archive):
    archive.answer = lambda image: 0xC000 if image.Rows == 20 else 0
    node, images = start(), series()
    node.send(series(size=20))
    node.await_metric("results_total", outcome="refused")
    node.send(images)
    archive.assert_has_results(images)
    eventually(lambda: node.metric("waiting_series", stage="deliver") == 1)


def send_too_much(node, archive):
    """Returns the images that were refused, once the others have their results."""
    images = series(10, 256)
    statuses = store(node.port, images)
    taken = statuses.count(0)
    assert 0 < taken < 10
    assert statuses[taken:] == [OUT_OF_RESOURCES] * (10 - taken)
    archive.assert_has_results(images[:taken])
    node.wait_until_empty()
    return images[taken:]


def test_a_full_spool_refuses_until_it_has_emptied(start, archive):
    node = start(max_spool=1)
    refused = send_too_much(node, archive)
    assert node.metric("instances_total", outcome="no_room") == len(refused)
    node.send(refused)
    archive.assert_has_results(refused)


def test_a_full_disk_refuses_and_keeps_room_for_results(start, archive, tmp_path):
    if reason := why_unavailable():
        pytest.skip(reason)
    small_disk = ["bwrap", "--unshare-user", "--die-with-parent", "--dev-bind", "/", "/"]
    node = start(prefix=[*small_disk, "--size", 2 << 20, "--tmpfs", tmp_path / "spool"])
    assert store(node.port, series(1, 1100)) == [OUT_OF_RESOURCES]
    assert "No space left on device" in node.log()
    send_too_much(node, archive)


def test_an_instance_that_cannot_be_written_is_refused(start):
    node = start(prefix=["prlimit", "--fsize=65536"], quiet_time=600)
    assert store(node.port, series(1, 256) + series(1)) == [OUT_OF_RESOURCES, 0]
    assert len(list(node.spool.rglob("*.dcm"))) == len(node.contents()) == 1


def test_files_are_synced_before_they_are_acknowledged_or_their_sources_go(start, tmp_path):
    # The children forbid core dumps, which also hides their descriptors from all but root.
    if os.geteuid() != 0 or not shutil.which("strace") or attempt("strace", "true").returncode:
        pytest.skip("needs root, and an strace that may trace")
    calls = "trace=fsync,rename,unlink,unlinkat,write,sendto"
    trace = tmp_path / "trace"
    # With -D the node stays this test's child, and strace ends when the node does.
    node = start(prefix=["strace", "-Dfyy", "-s1", "-e", calls, "-o", trace])
    node.send(series(2))
    node.wait_until_empty()
    steps = {
        "file": r"fsync\(\d+<\S+/unfinished/\w+>",
        "named": r"rename\(.*/incoming/",
        "folder": r"fsync\(\d+<\S+/incoming/\w+>",
        "answer": rf'<TCP:\[127.0.0.1:{node.port}->\S+, "\\4"',
        "result": r"fsync\(\d+<\S+/results/",
        "parcel": r"fsync\(\d+<\S+/outgoing>",
        "deleted": r"unlink.*/incoming/\w+/",
    }
    lines = trace.read_text().splitlines()
    order = " ".join(name for line in lines for name in steps if re.search(steps[name], line))
    assert re.match(r"((file )+named folder (answer )+){2}result result parcel deleted", order), (
        order
    )
