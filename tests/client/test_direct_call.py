"""The Python client's own HTTP/2, against grpcio's and against a peer that a test scripts."""

import contextlib
import itertools
import random
import socket
import struct
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest
from support.server_process import PATIENCE

from stillvox import _direct_call, _http2
from stillvox._direct_call import DirectCall, DirectCallError, DirectChannel
from stillvox._wire import Parts

DATA, HEADERS, RST_STREAM, SETTINGS, PING, GOAWAY, WINDOW_UPDATE = 0, 1, 3, 4, 6, 7, 8
END_STREAM, ACK, END_HEADERS, PADDED = 1, 1, 4, 8


def frame(kind, payload=b"", flags=0, stream=1):
    return len(payload).to_bytes(3, "big") + struct.pack(">BBI", kind, flags, stream) + payload


def prefixed(message):
    return struct.pack(">BI", 0, len(message)) + message


def parts(messages):
    return (Parts(message[:7], np.frombuffer(message[7:], np.uint8)) for message in messages)


GREETING = frame(DATA, prefixed(b"hello"))
TRAILERS = frame(HEADERS, flags=END_STREAM | END_HEADERS)


class Peer(contextlib.ExitStack):
    """The server's end of a call, whose messages `received` gives once it has ended."""

    def __init__(self, requests=(), timeout=PATIENCE):
        super().__init__()
        self._listener = self.enter_context(socket.create_server(("127.0.0.1", 0)))
        self._listener.settimeout(PATIENCE)
        self.channel = DirectChannel("{}:{}".format(*self._listener.getsockname()))
        self.start(requests, timeout)
        self.accept()

    def start(self, requests=(), timeout=PATIENCE):
        call = self.call = DirectCall(self.channel, "/a/b", parts(requests), timeout, ())
        pool = self.enter_context(ThreadPoolExecutor(1))
        self.callback(call.cancel)
        self.received = pool.submit(lambda: [*map(bytes, call)]).result

    def accept(self):
        self.socket = self.enter_context(self._listener.accept()[0])
        self.socket.settimeout(PATIENCE)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.send = self.socket.sendall
        self._reader = self.enter_context(self.socket.makefile("rb"))
        assert self._reader.read(24) == b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
        self.read_until(HEADERS)

    def read(self):
        """A frame's type, flags and payload."""
        head = self._reader.read(9)
        return head[3], head[4], self._reader.read(int.from_bytes(head[:3], "big"))

    def read_until(self, kind):
        return next(found[1:] for found in iter(self.read, None) if found[0] == kind)

    def serve(self, stream=1, notice=b""):
        """Greets, and returns what was uploaded. The call ends as it should, after the notice."""
        self.send(frame(DATA, prefixed(b"hello"), 0, stream))
        uploaded = b""
        while not (found := self.read_until(DATA))[0] & END_STREAM:
            uploaded += found[1]
        self.send(notice + frame(HEADERS, b"", END_STREAM | END_HEADERS, stream))
        assert self.received() == [b"hello"]
        return uploaded


@pytest.mark.parametrize("small", [False, True])
def test_grpcio_understands_it_with_any_windows(monkeypatch, small):
    options = {}
    if small:
        monkeypatch.setattr(_http2, "_WINDOW", 100_000)
        options = {"bdp_probe": 0, "lookahead_bytes": 1000, "max_frame_size": 1 << 14}
    # Around the lengths at which HPACK needs another byte, and HTTP/2 another frame.
    metadata = [(f"key-{size}", "v" * size) for size in (1, 126, 127, 128, 254, 255, 40_000)]
    sent = [random.Random(size).randbytes(size) for size in (0, 3, 7, 8, 70_000, 3 << 20, 1 << 20)]
    seen, peers = [], set()

    def echo(requests, context):
        peers.add(context.peer())
        seen.extend(map(tuple, context.invocation_metadata()))
        yield b"hello"
        yield from requests

    options = [(f"grpc.http2.{name}", value) for name, value in options.items()]
    server = grpc.server(
        ThreadPoolExecutor(1), options=[*options, ("grpc.max_metadata_size", 1 << 16)]
    )
    methods = {"b": grpc.stream_stream_rpc_method_handler(echo)}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("a", methods)])
    channel = DirectChannel(f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}")
    server.start()
    try:
        # Together they pass the connection's window.
        for _ in range(10):
            call = DirectCall(channel, "/a/b", parts(sent), PATIENCE, metadata)
            assert [*map(bytes, call)] == [b"hello", *sent]
        assert set(seen) >= set(metadata) and len(peers) == 1
        assert not [*DirectCall(channel, "/a/unknown", parts(sent), PATIENCE, ())]
    finally:
        server.stop(None).wait()


@pytest.mark.parametrize("seed", range(20))
def test_messages_are_the_same_however_they_are_cut_into_frames(seed):
    rng = random.Random(seed)
    messages = [rng.randbytes(rng.choice([0, 1, 300, 100_000])) for _ in range(6)]
    rest, wire = b"".join(map(prefixed, messages)), frame(HEADERS, b"\x88", END_HEADERS)
    while rest:
        size, padding = rng.choice([0, 1, 4, 9, 16_000, 90_000]), rng.choice([None, 0, 255])
        data, rest = rest[:size], rest[size:]
        flags = END_STREAM * (not rest and seed % 2)
        if padding is not None:
            data, flags = bytes([padding]) + data + bytes(padding), flags | PADDED
        wire += frame(DATA, data, flags)
        # Neither an unknown frame nor a server that drains ends the call.
        wire += rng.choice([b"", frame(99, b"?", 255), frame(GOAWAY, b"\0\0\0\1\0\0\0\0", 0, 0)])
    wire += b"" if seed % 2 else TRAILERS
    cuts = sorted(rng.randrange(len(wire)) for _ in range(30))
    with Peer() as peer:
        # It may close before the last padding.
        with contextlib.suppress(ConnectionError):
            for start, end in itertools.pairwise([0, *cuts, None]):
                peer.send(wire[start:end])
        assert peer.received() == messages


def test_it_sends_no_more_than_either_window_allows():
    message = random.Random(0).randbytes(200_000)
    uploaded = bytearray()

    def allow(grant, total):
        """By the second answer to a ping, the client has sent all that it is going to."""
        peer.send(grant)
        for _ in range(2):
            peer.send(frame(PING, b"12345678", 0, 0))
            while (found := peer.read()) != (PING, ACK, b"12345678"):
                if found[0] == DATA:
                    assert len(found[2]) <= 1 << 14
                    uploaded.extend(found[2])
        assert len(uploaded) == total

    def initial_window(size):
        return frame(SETTINGS, struct.pack(">HI", 4, size), 0, 0)

    def update(stream, size):
        return frame(WINDOW_UPDATE, struct.pack(">I", size), 0, stream)

    with Peer([message]) as peer:
        peer.send(initial_window(100))
        assert peer.read_until(SETTINGS) == (ACK, b"")
        allow(b"", 0)
        allow(GREETING, 100)
        allow(initial_window(40) + update(1, 60), 100)
        allow(update(1, 1), 101)
        allow(update(1, 70_000), 65_535)
        allow(update(0, 10**6), 70_101)
        peer.send(initial_window(10**6))
        while not (found := peer.read_until(DATA))[0] & END_STREAM:
            uploaded.extend(found[1])
        assert uploaded == prefixed(message)


@pytest.mark.parametrize(
    ("wire", "why"),
    [
        (b"", "closed"),
        (GREETING[:-1], "closed"),
        (frame(DATA, prefixed(b"hello")[:-1]) + TRAILERS, "within a message"),
        (frame(RST_STREAM, bytes(4)), "reset it"),
        (frame(GOAWAY, bytes(8), 0, 0), "reset it"),
        (frame(DATA, b"\1\0\0\0\1x"), "compressed"),
        (frame(DATA, b"\0\0\x40\0\1"), "too large"),
        (frame(DATA, b"\5abc", PADDED), "padding"),
        (frame(WINDOW_UPDATE, b"\1"), "lost"),
        (b"HTTP/1.1 400 Bad Request\r\n\r\n", "closed"),
    ],
)
def test_a_peer_that_fails_is_unavailable(wire, why):
    with Peer() as peer:
        peer.send(wire)
        with contextlib.suppress(OSError):
            peer.socket.shutdown(socket.SHUT_WR)
        with pytest.raises(DirectCallError, match=f"{why}.*UNAVAILABLE"):
            peer.received()


def test_a_call_takes_the_connection_of_the_last_and_is_not_ended_with_it():
    with Peer() as peer:
        peer.serve()
        peer.call.cancel()
        peer.start([b"the second call"])
        peer.read_until(HEADERS)
        peer.send(frame(RST_STREAM, bytes(4), stream=1))
        assert peer.serve(stream=3) == prefixed(b"the second call")


@pytest.mark.parametrize("why", ["closed", "went away", "was going away", "old", "refused"])
def test_a_connection_that_is_of_no_more_use_is_replaced(monkeypatch, why):
    goaway = frame(GOAWAY, struct.pack(">II", 1, 0), 0, 0)
    with Peer() as peer:
        if why == "refused":
            peer.send(TRAILERS)
            assert not peer.received()
        else:
            peer.serve(notice=goaway if why == "was going away" else b"")
        if why == "closed":
            peer.socket.shutdown(socket.SHUT_RDWR)
        elif why == "went away":
            peer.send(goaway)
        elif why == "old":
            monkeypatch.setattr(_direct_call, "_MOST_IDLE_SECONDS", 0)
        peer.start([b"the second call"])
        peer.accept()
        assert peer.serve() == prefixed(b"the second call")


def test_closing_a_channel_closes_its_idle_connections():
    with Peer() as peer:
        peer.serve()
        peer.channel.close()
        with pytest.raises(ConnectionResetError):
            peer.socket.recv(1)


def test_a_silent_peer_is_pinged_and_then_given_up(monkeypatch):
    monkeypatch.setattr(_http2, "_KEEPALIVE_SECONDS", 0.01)
    monkeypatch.setattr(_http2, "_PING_TIMEOUT_SECONDS", 0.5)
    with Peer() as peer:
        assert peer.read_until(PING) == (0, bytes(8))
        with pytest.raises(DirectCallError, match="does not answer"):
            peer.received()


def test_a_deadline_or_a_cancel_ends_a_wait():
    with Peer(timeout=0.5) as peer, pytest.raises(DirectCallError, match="DEADLINE_EXCEEDED"):
        peer.received()
    with Peer(timeout=None) as peer:
        peer.call.cancel()
        with pytest.raises(DirectCallError, match="UNAVAILABLE"):
            peer.received(PATIENCE)


def test_a_cancel_does_not_wait_for_the_name_to_resolve(monkeypatch):
    call = DirectCall(DirectChannel("localhost:1"), "/a/b", parts([]), None, ())
    released = threading.Event()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        near, far = socket.create_connection(listener.getsockname()), listener.accept()[0]

    def connect(*_):
        call.cancel()
        released.wait(PATIENCE)
        return near

    monkeypatch.setattr(socket, "create_connection", connect)
    with far:
        with pytest.raises(DirectCallError, match="did not connect"):
            next(iter(call))
        assert near.fileno() >= 0
        released.set()
        far.settimeout(PATIENCE)
        with pytest.raises(ConnectionResetError):
            far.recv(1)


def test_only_a_host_and_port_without_a_proxy_are_reached_directly(monkeypatch):
    def direct(address, may_use_proxy=True):
        return _direct_call.can_reach(address, may_use_proxy=may_use_proxy)

    proxies = "grpc_proxy", "https_proxy", "http_proxy"
    for name in proxies:
        monkeypatch.delenv(name, raising=False)
    assert all(map(direct, ["127.0.0.1:1", "[::1]:1", "gpu-1.lab:50051", "dns:///gpu:1"]))
    assert not any(map(direct, ["unix:1", "unix:/a:1", "ipv4:127.0.0.1:1", "dns://ns/gpu:1"]))
    for name in proxies:
        with monkeypatch.context() as patch:
            patch.setenv(name, "http://127.0.0.1:1")
            assert not direct("gpu:1") and direct("127.0.0.1:1", may_use_proxy=False)
