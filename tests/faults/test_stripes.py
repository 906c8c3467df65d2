"""Striped jobs, from both clients, through load balancers and links that fail."""

import contextlib
import itertools
import socket
import threading
import time
from pathlib import Path

import grpc
import numpy as np
import pytest
import xxhash
from client.fake_server import FakeServer, expected
from faults.test_security import pki, tls_flags  # noqa: F401
from support.load_process import run_load
from support.protocol import Code, Connection, Request, header, noisy
from support.server_process import PATIENCE

import stillvox
from stillvox import _wire

# Just large enough to be striped, with a last chunk that is short.
IMAGE = np.round(noisy(127, 129, 131)).T
# It leaves the stripes time to join, and to carry some of the result.
MODEL = {"shift": 1, "voxels_per_second": 2.5e6}
JOB = "--job", "131x129x127", "--count", 1, "--warmup", 0, "--inputs", 1, "--duration", PATIENCE


class Balancer(contextlib.ExitStack):
    """Gives each connection to the next server. `spoil` gets the bytes that stripes bring back."""

    def __init__(self, servers, spoil=None):
        super().__init__()
        listener = self.enter_context(socket.create_server(("127.0.0.1", 0)))
        self.callback(listener.shutdown, socket.SHUT_RDWR)
        self.address = "{}:{}".format(*listener.getsockname())

        def accept():
            with contextlib.suppress(OSError):
                for server in itertools.cycle(servers):
                    near = self.enter_context(listener.accept()[0])
                    port = int(server.address.rpartition(":")[2])
                    far = self.enter_context(socket.create_connection(("127.0.0.1", port)))
                    far.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)
                    is_stripe = threading.Event()
                    for ends in (near, far, is_stripe, None), (far, near, is_stripe, spoil):
                        threading.Thread(target=_carry, args=ends, daemon=True).start()

        threading.Thread(target=accept, daemon=True).start()


def _carry(source, target, is_stripe, spoil):
    with contextlib.suppress(OSError):
        while data := source.recv(1 << 18):
            if b"DenoiseService/Stripe" in data:
                is_stripe.set()
            if spoil and len(data) > 10_000:
                if not is_stripe.is_set():
                    # The first connection could otherwise carry the whole result.
                    time.sleep(0.002)
                elif not (data := spoil(data)):
                    break
            target.sendall(data)
        target.shutdown(socket.SHUT_RDWR)


@pytest.fixture(params=["direct", "grpcio"])
def either_way(request, monkeypatch):
    """Python's stripes go through grpcio where TLS or a proxy is in use."""
    if request.param == "grpcio":
        monkeypatch.setattr("stillvox._direct_call.can_reach", lambda *_, **__: False)


def stripes_of(server):
    server.wait_until_idle()
    return [call.get("stripes", 0) for call in server.events("call") if call["status"] == "OK"]


@pytest.mark.parametrize("image", [IMAGE, IMAGE.astype("f8", order="C")])
def test_python_stripes_a_large_job_however_it_lies_in_memory(fake_server, monkeypatch, image):
    # Slabs then end inside chunks.
    monkeypatch.setattr("stillvox._arrays._SLAB_BYTES", 3 << 20)
    server, seen = fake_server(model=MODEL), []
    mask = IMAGE > 1050
    with stillvox.Client(server.address) as client:
        result = client.run(image, ["denoised", "residual"], mask=mask, progress=seen.append)
        assert client.run(IMAGE[:9]).connections == 1
    assert np.array_equal(result.maps["denoised"], IMAGE + mask)
    assert np.array_equal(result.maps["residual"], -1.0 * mask)
    assert (result.connections, result.attempts, seen[-1].fraction) == (4, 1, 1)
    assert stripes_of(server) == [3, 0]


def test_an_older_server_gets_one_stream():
    with FakeServer() as server, stillvox.Client(server.address) as client:
        result = client.run(IMAGE)
    assert result.connections == 1 and server.jobs[0].header.stripe_chunk_bytes
    assert np.array_equal(result.maps["denoised"], expected(IMAGE))


@pytest.mark.usefixtures("either_way")
@pytest.mark.parametrize(("replicas", "stripes"), [(2, 1), (4, 0)])
def test_behind_a_balancer_only_the_stripes_that_reach_the_job_carry_it(
    fake_server, replicas, stripes
):
    servers = [fake_server(model=MODEL) for _ in range(replicas)]
    with Balancer(servers) as balancer, stillvox.Client(balancer.address) as client:
        result = client.run(IMAGE)
    assert np.array_equal(result.maps["denoised"], IMAGE + 1)
    assert (result.connections, result.attempts) == (1 + stripes, 1)
    assert [stripes_of(server) for server in servers] == [[stripes]] + [[]] * (replicas - 1)


def test_the_cpp_client_falls_back_behind_a_balancer(fake_server, bin_dir):
    servers = [fake_server(model=MODEL) for _ in range(4)]
    with Balancer(servers) as balancer:
        assert run_load(bin_dir, balancer.address, *JOB)["all"]["ok"] == 1
    assert [count for server in servers for count in stripes_of(server)] == [0, 0]


def flip_a_bit(data):
    return data[:5000] + bytes([data[5000] ^ 1]) + data[5001:]


@pytest.mark.usefixtures("either_way")
@pytest.mark.parametrize("spoil", [flip_a_bit, lambda _: None], ids=["damaged", "cut"])
def test_a_job_whose_stripe_fails_is_sent_again_without_stripes(fake_server, bin_dir, spoil):
    # Most of the result is then ready at once, which is more than one socket holds.
    flags = "--workers-per-device", 1, "--max-batch-tiles", 1000, "--max-batch-voxels", 1 << 23
    server = fake_server(*flags, model=MODEL)
    with Balancer([server], spoil) as balancer:
        with stillvox.Client(balancer.address) as client:
            result = client.run(IMAGE)
        assert np.array_equal(result.maps["denoised"], IMAGE + 1)
        assert (result.connections, result.attempts) == (1, 2)
        figures = run_load(bin_dir, balancer.address, *JOB, "--max-attempts", 2)["all"]
        assert figures["ok"] == 1
    server.wait_until_idle()
    # Two calls of Python's, and more than the load tester's two jobs.
    assert len(server.events("call")) > 4


def test_stripes_work_with_tls_and_tokens(fake_server, bin_dir, pki, tmp_path):  # noqa: F811
    (tmp_path / "token").write_text("secret-of-sixteen-letters\n")
    token = "--token-file", tmp_path / "token"
    server = fake_server(*tls_flags(pki), *token, model=MODEL)
    tls = stillvox.Tls(ca=pki / "ca.pem")
    with stillvox.Client(server.address, tls=tls, token_file=token[1]) as client:
        assert np.array_equal(client.denoise(IMAGE), IMAGE + 1)
    run_load(bin_dir, server.address, *JOB, "--tls-ca", pki / "ca.pem", *token, "--stripes", 2)
    assert stripes_of(server) == [3, 1, 1]


def test_direct_stripes_carry_the_token_and_end_with_their_client(fake_server, tmp_path):
    def sockets():
        return sum(path.is_socket() for path in Path("/proc/self/fd").iterdir())

    (tmp_path / "token").write_text("secret-of-sixteen-letters\n")
    server = fake_server("--token-file", tmp_path / "token", model=MODEL)
    with stillvox.Client(server.address, token_file=tmp_path / "token") as client:
        client.models()
        before = sockets()
        for _ in range(3):
            assert client.run(IMAGE).connections == 4
            assert sockets() <= before + 3
    assert sockets() <= before


@pytest.mark.usefixtures("either_way")
def test_a_striped_job_ends_at_its_deadline_or_with_its_server(fake_server):
    server = fake_server("--max-batch-tiles", 1, model={"voxels_per_second": 5e5})

    def kill(progress):
        if progress.tiles_done:
            server.process.kill()

    with stillvox.Client(server.address, retry=stillvox.Retry(max_attempts=1)) as client:
        with pytest.raises(stillvox.StillvoxError, match="DEADLINE_EXCEEDED"):
            client.denoise(IMAGE, timeout=0.5)
        server.wait_until_idle()
        with pytest.raises(stillvox.StillvoxError, match="UNAVAILABLE"):
            client.denoise(IMAGE, progress=kill)


def test_a_stripe_needs_the_token_and_the_key(fake_server, tmp_path):
    (tmp_path / "token").write_text("secret-of-sixteen-letters\n")
    token = ("authorization", "Bearer secret-of-sixteen-letters")
    connection = Connection(fake_server("--token-file", tmp_path / "token").address)
    image = noisy(2, 32, 32)
    job = connection.open(header(image, stripe_chunk_bytes=4096), metadata=[token])
    key = ("stillvox-stripe-key", job.await_acceptance().answer.accepted.stripe_key)
    stripe = connection.channel.stream_stream(f"/{_wire.SERVICE}/Stripe")
    for metadata, code in [
        ([key], Code.UNAUTHENTICATED),
        ([token], Code.NOT_FOUND),
        ([token, (key[0], key[1][::-1])], Code.NOT_FOUND),
    ]:
        with pytest.raises(grpc.RpcError) as refusal:
            next(stripe(iter([]), timeout=PATIENCE, metadata=metadata))
        assert refusal.value.code() == code

    # As a stock Protobuf library writes and reads them.
    for index in 1, 0:
        data = image[index].tobytes()
        fields = {"index": index, "checksum": xxhash.xxh3_64_intdigest(data), "data": data}
        job.send(Request(stripe_chunk=fields))
    back = [m.stripe_chunk for m in job.close().call if m.HasField("stripe_chunk")]
    assert [(chunk.index, chunk.data) for chunk in back] == list(enumerate(map(bytes, image)))


@pytest.mark.parametrize("size", [1, 4097, 4 << 20])
def test_a_bad_chunk_size_is_named(fake_server, size):
    answer = Connection(fake_server().address).run([header(IMAGE, stripe_chunk_bytes=size)])
    assert (
        answer.code == Code.INVALID_ARGUMENT and f"stripe_chunk_bytes is {size}" in answer.message
    )


@pytest.mark.usefixtures("either_way")
def test_an_input_that_cannot_be_sent_or_an_interrupt_ends_every_stripe(fake_server):
    server, huge = fake_server(model=MODEL), IMAGE.astype("f8")
    huge[-1, -1, -1] = 1e300

    def interrupt(progress):
        if progress.tiles_done:
            raise KeyboardInterrupt

    with stillvox.Client(server.address) as client:
        with pytest.raises(ValueError, match="beyond float32"):
            client.denoise(huge)
        with pytest.raises(ValueError, match="looks like a phase"):
            client.denoise(np.angle(np.exp(0.3j * np.indices(IMAGE.shape).sum(0))))
        with pytest.raises(KeyboardInterrupt):
            client.denoise(IMAGE, progress=interrupt)
        server.wait_until_idle()
