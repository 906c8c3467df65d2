"""stillvox-load, against servers whose pace and answers are known."""

import os
import subprocess
from xml.etree import ElementTree

import pytest
from support.load_process import LoadProcess, run_load
from support.server_process import write_fake_model

# Each 16^3 job takes the device 20 ms.
PACED = {"voxels_per_second": 50 * 16**3}
NO_WARMUP = ["--warmup", 0]


def test_a_mix_is_sent_as_asked_and_reported_three_ways(bin_dir, fake_server, tmp_path):
    server = fake_server()
    kinds = ["8,weight=3,type=int16,sigma=given", "9x5x3x2,priority=urgent,type=complex64"]
    flags = ["--job", kinds[0], "--job", kinds[1], "--clients", 3, "--count", 200, "--inputs", 3]
    flags += ["--duration", 100, "--plot", tmp_path / "plot.svg", *NO_WARMUP]
    with LoadProcess(bin_dir, server.address, *flags) as load:
        (run,) = load.report()["runs"]
    first, second = run["jobs"]
    assert first["ok"] + second["ok"] == run["all"]["ok"] == 200
    assert 120 < first["ok"] < 180
    assert run["all"]["jobs_per_second"] == pytest.approx(200 / run["seconds"])
    assert 0 < first["server_ms"]["total"]["p50"] < first["latency_ms"]["p50"]
    seen = [(call["voxels"], call["priority"]) for call in server.events("call")]
    assert seen.count((512, "normal")) == first["ok"] + 3
    assert seen.count((270, "urgent")) == second["ok"] + 3
    labels = [node.text for node in ElementTree.parse(tmp_path / "plot.svg").iter()]
    assert all(kind in labels and kind in load.output for kind in kinds)


def test_the_plot_is_xml_whatever_a_file_is_called(bin_dir, fake_server, tmp_path):
    name = os.fsdecode("<a>&]]>é\x1b\uffff".encode() + b"\xfc.raw")
    (tmp_path / name).write_bytes(bytes(4 * 8**3))
    command = [bin_dir / "stillvox-load", "--server", fake_server().address, "--plot", "plot.svg"]
    command += ["--job", f"8,image={name}", "--count", "3", "--warmup", "0"]
    subprocess.run(command, cwd=tmp_path, capture_output=True, check=True)
    labels = [node.text for node in ElementTree.parse(tmp_path / "plot.svg").iter()]
    assert "8,image=<a>&]]>é \ufffd\ufffd.raw" in labels


def test_open_loop_latency_counts_from_the_scheduled_send(bin_dir, fake_server):
    # Forty jobs are due almost at once, and one sender has to take them in turn.
    flags = ["--job", 16, "--rate", 10_000, "--count", 40, "--max-in-flight", 1, "--duration", 100]
    figures = run_load(bin_dir, fake_server(model=PACED).address, *flags, *NO_WARMUP)["all"]
    assert figures["ok"] == 40
    assert figures["latency_ms"]["p50"] >= 20 * 20 - 10
    assert figures["latency_ms"]["max"] >= 40 * 20 - 10


def test_a_slow_client_is_slow(bin_dir, fake_server):
    flags = ["--job", f"16,slow={10 * 8 * 16**3}", "--count", 3, "--duration", 100, *NO_WARMUP]
    assert run_load(bin_dir, fake_server().address, *flags)["all"]["latency_ms"]["p50"] >= 100


def test_a_wrong_result_fails_the_run(bin_dir, fake_server):
    server = fake_server("--reload-interval", "10ms")
    done = 'stillvox_requests_total{status="OK"}'
    with LoadProcess(bin_dir, server.address, "--job", 8, "--duration", 300) as load:
        server.wait_for(lambda metrics: metrics[done] > 5)
        write_fake_model(server.models / "model", shift=0.001)
        server.wait_for(lambda _: server.events("model_dropped"))
        before = server.metrics()[done]
        server.wait_for(lambda metrics: metrics[done] > before + 5)
        assert load.interrupt(exit_code=1)["runs"][0]["all"]["wrong"] > 0
    assert "the bits differ" in load.output


def test_a_server_that_dies_is_a_failure_and_not_a_refusal(bin_dir, fake_server):
    server = fake_server(model=PACED)
    flags = ["--job", 16, "--count", 100, "--duration", 300, *NO_WARMUP]
    with LoadProcess(bin_dir, server.address, *flags) as load:
        server.wait_for(lambda metrics: metrics["stillvox_tiles_total"] > 3)
        server.process.kill()
        figures = load.report(exit_code=1)["runs"][0]["all"]
    assert figures["failed"] > 0 == figures["refused"]


def test_a_search_that_no_rate_passes_says_so(bin_dir, fake_server, tmp_path):
    flags = ["--job", 16, "--p99-target", 10, "--search-steps", 2, "--rate", 40, "--count", 5]
    flags += ["--plot", tmp_path / "plot.svg", *NO_WARMUP]
    with LoadProcess(bin_dir, fake_server(model=PACED).address, *flags) as load:
        report = load.report(exit_code=1)
    assert ([run["rate"] for run in report["runs"]], report["highest_rate"]) == ([40, 20], None)
    assert "target" in [node.text for node in ElementTree.parse(tmp_path / "plot.svg").iter()]


@pytest.mark.parametrize(
    ("flags", "text"),
    [
        (["--job", "64x64"], "must start with a shape"),
        (["--job", "0"], "--job 0"),
        (["--job", "9999"], "at most 16 GiB"),
        (["--job", "8,colour=red"], "'colour' must be one of"),
        (["--job", "8,cancel=2"], "from 0 to 1"),
        (["--job", "8,type=double"], "int16, uint16"),
        (["--job", "8,mask="], "auto or a file"),
        (["--job", "8,mask=."], "cannot read ."),
        (["--job", f"2,image={__file__}"], "the job's shape needs 32"),
        (["--rate", "nan"], "not a number from"),
        (["--rate", "5", "--clients", "5"], "excludes"),
        (["--job", "8", "--json", "."], "cannot write"),
    ],
)
def test_bad_flags(bin_dir, fake_server, flags, text):
    command = [bin_dir / "stillvox-load", "--server", fake_server().address, *flags]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (result.returncode, text in result.stderr) == (2, True), result.stderr
