"""Links on which one chunk takes longer than the stall timeout."""

import contextlib
import socket
import threading
import time

import numpy as np
from support.protocol import RICIAN, Connection, chunks, header, noisy
from support.server_process import PATIENCE, eventually

# A chunk of 1 MiB takes twice the timeout.
RATE = 512 << 10
FLAGS = ["--stall-timeout", "1s", "--min-transfer-rate", "128KiB"]


class Link(contextlib.ExitStack):
    """Carries one connection to a server on loopback, and holds each direction to a rate."""

    def __init__(self, server, up=None, down=None, cut_after=None):
        super().__init__()
        listener = self.enter_context(socket.create_server(("127.0.0.1", 0)))
        listener.settimeout(PATIENCE)
        self.address = "{}:{}".format(*listener.getsockname())
        far = self.enter_context(socket.socket())
        far.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 15)
        far.connect(("127.0.0.1", int(server.address.rpartition(":")[2])))

        def connect():
            near = self.enter_context(listener.accept()[0])
            threading.Thread(target=_carry, args=(far, near, down, None), daemon=True).start()
            _carry(near, far, up, cut_after)

        threading.Thread(target=connect, daemon=True).start()


def _carry(source, target, rate, most):
    """After `most` bytes it carries nothing more, and leaves the connection open."""
    carried, due = 0, time.monotonic()
    with contextlib.suppress(OSError):
        while (most is None or carried < most) and (data := source.recv(1 << 14)):
            target.sendall(data)
            carried += len(data)
            if rate:
                due = max(due + len(data) / rate, time.monotonic() - 0.1)
                time.sleep(max(due - time.monotonic(), 0))


def test_a_steady_upload_is_no_stall(fake_server):
    image = np.round(noisy(33, 128, 128))
    with Link(fake_server(*FLAGS), up=RATE) as link:
        answer = Connection(link.address).run([header(image), *chunks(image, 2 << 20)])
    assert answer.same_bits(image)


def test_a_steady_download_is_no_stall(fake_server):
    # More than the sockets between the two can hold.
    image = np.round(noisy(96, 128, 128))
    with Link(fake_server(*FLAGS), down=RATE) as link:
        assert Connection(link.address).denoise(image).same_bits(image)


def test_a_link_that_stops_within_a_chunk_is_a_stall_at_once(fake_server):
    # At this rate, waiting out one chunk would take days.
    server = fake_server("--stall-timeout", "1s", "--min-transfer-rate", "1")
    image = noisy(33, 128, 128)
    with Link(server, cut_after=100_000) as link:
        stream = Connection(link.address).open(header(image, noise_model=RICIAN), *chunks(image))
        (call,) = eventually(lambda: server.events("call"))
        stream.call.cancel()
    assert (call["status"], "stalled" in call["message"]) == ("DEADLINE_EXCEEDED", True)
