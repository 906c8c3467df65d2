"""Starting, reloading, losing the device, stopping and restarting."""

import shutil
import signal

import numpy as np
import pytest
from support.load_process import LoadProcess
from support.protocol import (
    NOT_SERVING,
    RICIAN,
    SERVING,
    Code,
    Connection,
    assert_recovered,
    chunks,
    header,
    noisy,
)
from support.server_process import ServerProcess, eventually, write_fake_model

# As in fake_runtime.h.
LOSE_DEVICE, HANG = -2e30, -3e30
IMAGE = np.round(noisy(100, 30, 30))
OK = 'stillvox_requests_total{status="OK"}'


def failure(server):
    assert server.wait() == 1
    return server.events("failed")[0]["message"]


@pytest.mark.parametrize(("voxel", "text"), [(LOSE_DEVICE, "fell off"), (HANG, "did not answer")])
def test_a_lost_or_hung_device_ends_the_process(fake_server, voxel, text):
    server = fake_server("--watchdog-timeout", "500ms")
    client = Connection(server.address)
    watch = client.watch_health()
    assert next(watch) == SERVING
    bystander = client.open(header(IMAGE)).await_acceptance()
    culprit = client.denoise(np.full((2, 2, 2), voxel, "float32"))
    assert culprit.code == bystander.read().code == Code.UNAVAILABLE
    assert next(watch) == NOT_SERVING
    assert text in failure(server)


@pytest.mark.parametrize(
    ("model", "text"),
    [
        ({"version": "one"}, "manifest.json"),
        ({"name": "a\nb"}, r"its name is 'a\nb'"),
        ({"shift": 500}, "known-answer check failed"),
        ({"tiling": {"multiple": 0, "overlap": 0, "max_voxels": 9}}, "tile multiple is 0"),
        ({"tiling": {"multiple": 4, "overlap": 8, "max_voxels": 99}}, "too small"),
        ({"tiling": {"multiple": 4, "overlap": 8, "max_voxels": 10**9}}, "the limit is"),
    ],
)
def test_a_bad_model_stops_the_start(fake_server, model, text):
    server = fake_server(model=model, wait=False)
    message = failure(server)
    assert text in message and str(server.models / "model") in message
    assert server.process.stdout.read() == ""


def test_a_missing_model_stops_the_start(fake_server, tmp_path):
    assert "no model in" in failure(fake_server("--models", tmp_path / "none", wait=False))
    assert "--default-model" in failure(fake_server("--default-model", "other", wait=False))


def test_a_corrupt_real_model_is_refused_at_start_and_on_reload(bin_dir, tmp_path):
    model = shutil.copytree(bin_dir.parent / "share/stillvox/models/default", tmp_path / "model")
    (weights,) = model.glob("*.safetensors")
    command = [bin_dir / "stillvox-server", "--models", model, "--device", "cpu"]
    with ServerProcess(*command) as server:
        client, image = Connection(server.address), noisy(8, 8, 8)
        before = client.denoise(image).output()
        weights.write_bytes(weights.read_bytes()[:-100])
        server.process.send_signal(signal.SIGHUP)
        assert weights.name in eventually(lambda: server.events("reload_failed"))[0]["message"]
        assert client.denoise(image).same_bits(before)
    with ServerProcess(*command, wait=False) as server:
        assert weights.name in failure(server)


def test_a_reload_drops_no_job_and_mixes_no_versions(fake_server):
    server = fake_server("--reload-interval", "20ms", model={"shift": 1})
    client, pieces = Connection(server.address), chunks(IMAGE, 200_000)
    old = client.open(header(IMAGE, noise_model=RICIAN), pieces[0])
    old.read(lambda answer: answer.data)

    write_fake_model(server.models / "model", version=2, shift=2)
    eventually(lambda: [model.version for model in client.models()] == [2])
    assert client.denoise(IMAGE).same_bits(IMAGE + 2)
    answer = old.send(*pieces[1:]).close().read()
    assert answer.same_bits(IMAGE + 1) and answer.summary.model_version == 1

    write_fake_model(server.models / "model", version=3, shift=500)
    server.wait_for(lambda metrics: metrics["stillvox_model_load_failures_total"] >= 1)
    assert client.denoise(IMAGE).same_bits(IMAGE + 2)
    write_fake_model(server.models / "model", version=3)
    server.wait_for(lambda metrics: 'stillvox_model_info{model="default",version="3"}' in metrics)
    assert_recovered(server)


def test_sigterm_while_loading(fake_server):
    server = fake_server(model={"load_seconds": 3600}, wait=False)
    client = Connection(eventually(lambda: server.events("loading"))[0]["address"])
    assert (client.health(""), client.health()) == (SERVING, NOT_SERVING)
    assert client.denoise(IMAGE).code == Code.UNAVAILABLE
    assert server.stop() == 0
    assert server.process.stdout.read() == ""


def test_sigterm_while_idle(fake_server):
    server = fake_server("--metrics-listen", "off")
    assert server.metrics_address is None
    assert server.stop() == 0
    assert server.process.stdout.read() == ""


def test_sigterm_lets_admitted_jobs_finish(fake_server):
    server = fake_server(model={"voxels_per_second": IMAGE.size})
    client, pieces = Connection(server.address), chunks(IMAGE, 200_000)
    watch = client.watch_health()
    assert next(watch) == SERVING
    without_header = client.open()
    uploading = client.open(header(IMAGE), pieces[0]).await_acceptance()
    computing = client.open(header(IMAGE), *pieces).close().await_acceptance()
    server.process.send_signal(signal.SIGTERM)
    assert next(watch) == NOT_SERVING
    assert without_header.read().code == client.denoise(IMAGE).code == Code.UNAVAILABLE
    assert computing.read().same_bits(IMAGE)
    assert uploading.send(*pieces[1:]).close().read().same_bits(IMAGE)
    assert server.wait() == 0


@pytest.mark.parametrize("flags", [["--drain-timeout", "300ms"], []], ids=["timeout", "again"])
def test_sigterm_does_not_wait_for_ever_for_a_stalled_reader(fake_server, flags):
    server = fake_server("--stall-timeout", "1h", "--drain-timeout", "1h", *flags)
    image = noisy(64, 256, 256)
    client = Connection(server.address, options=[("grpc.http2.bdp_probe", 0)])
    stalled = client.open(header(image), *chunks(image)).close()
    server.wait_for(lambda metrics: metrics["stillvox_computed_voxels_total"] >= image.size)
    server.process.send_signal(signal.SIGTERM)
    eventually(lambda: server.events("draining"))
    if not flags:
        server.process.send_signal(signal.SIGTERM)
    assert server.wait() == 0
    assert stalled.read().code != Code.OK


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL], ids=["drained", "killed"])
def test_a_rolling_restart_under_load_fails_no_call(bin_dir, fake_server, how):
    model = {"voxels_per_second": 2e7, "mean_gain": 0.01}
    servers = [fake_server(model=model) for _ in range(2)]
    addresses = ",".join(server.address for server in servers)
    # The slow readers are nearly always in the middle of a result.
    jobs = ["--job", "40,clients=4", "--job", "128x128x64,clients=2,slow=2e7"]
    flags = [*jobs, "--max-attempts", 30, "--warmup", 0, "--duration", 300]
    with LoadProcess(bin_dir, addresses, *flags) as load:

        def await_traffic(server):
            done = server.metrics()[OK]
            server.wait_for(lambda m: m[OK] > done + 20 or load.process.poll() is not None)

        for server in servers:
            await_traffic(server)
            server.process.send_signal(how)
            assert server.wait() == (0 if how == signal.SIGTERM else -how)
            await_traffic(fake_server("--listen", server.address, model=model))
        figures = load.interrupt()["runs"][0]["all"]
    assert figures["ok"] > 60
    assert figures["refused"] == figures["failed"] == figures["wrong"] == 0


def test_a_server_killed_in_the_middle_of_a_result_gives_no_success(fake_server):
    server = fake_server(model={"voxels_per_second": IMAGE.size / 2})
    stream = Connection(server.address).open(header(IMAGE, noise_model=RICIAN), *chunks(IMAGE))
    assert stream.read(lambda answer: answer.data).data
    server.process.kill()
    answer = stream.read()
    assert (answer.code, answer.summary) == (Code.UNAVAILABLE, None)


@pytest.mark.parametrize("flag", ["--listen", "--metrics-listen"])
def test_a_port_that_is_taken_is_not_shared(fake_server, flag):
    first = fake_server()
    taken = first.address if flag == "--listen" else first.metrics_address
    message = failure(fake_server(flag, taken, wait=False))
    assert taken in message and flag in message
    assert_recovered(first)


def test_sigterm_does_not_wait_for_a_frozen_client(bin_dir, fake_server):
    # A frozen process does not even empty its socket, so a write can be stuck below gRPC.
    # The model is slow enough for a queue to form even if the clients are short of CPU.
    server = fake_server("--drain-timeout", "300ms", model={"voxels_per_second": 1.5e7})
    flags = ["--job", "192,type=uint16,clients=3", "--inputs", 1, "--duration", 300]
    with LoadProcess(bin_dir, server.address, *flags) as load:
        server.wait_for(lambda metrics: metrics[OK] > 2 and metrics["stillvox_queued_tiles"] > 100)
        load.process.send_signal(signal.SIGSTOP)
        server.wait_for(lambda metrics: metrics["stillvox_queued_tiles"] == 0)
        assert server.stop() == 0
