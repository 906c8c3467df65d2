"""gRPC calls without grpcio, for the stripes of a job, and the connections that they leave open.

grpcio copies each message once or twice while it holds the interpreter's lock, and so do Python's
HTTP/2 libraries. A stripe needs little of gRPC: a job does without it if it cannot join, and it
reads no status, because the Denoise call ends with the same one.
"""

from __future__ import annotations

import contextlib
import math
import os
import queue
import re
import select
import socket
import struct
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from stillvox import _wire
from stillvox._http2 import Connection, DeadlineError
from stillvox._types import StillvoxError

# Whether a gRPC message is compressed, and its length.
_PREFIX = struct.Struct(">BI")
_MOST_MESSAGE_BYTES = 4 << 20
# More than a chunk has before its data.
_HEAD_BYTES = 64
_CONNECT_SECONDS = 5
_MOST_IDLE_CONNECTIONS = 16
# Nothing reads an idle connection, so the server's pings go unanswered, and a firewall may have
# forgotten it without a word.
_MOST_IDLE_SECONDS = 60
_PROXY_VARIABLES = ("grpc_proxy", "https_proxy", "http_proxy", "GRPC_ADDRESS_HTTP_PROXY")
_ADDRESS = re.compile(r"(?:dns:///)?((?!unix:|unix-abstract:)([\w.-]+|\[[\w:.]+\]):(\d+))")

Fill = Callable[[memoryview], None]
# Gets a message's first bytes, the number of the others, and a function that reads those into
# memory of its choice. Returns whether it has done so.
Taker = Callable[[memoryview, int, Fill], bool]


class DirectCallError(StillvoxError):
    """The connection failed, or the deadline passed."""


def _lost(why: object) -> DirectCallError:
    return DirectCallError("UNAVAILABLE", f"a stripe was lost: {why}")


def can_reach(address: str, *, may_use_proxy: bool) -> bool:
    """Whether grpcio would take the address for a host and port, and connect straight to those."""
    proxied = may_use_proxy and any(map(os.environ.get, _PROXY_VARIABLES))
    return hasattr(select, "poll") and not proxied and _ADDRESS.fullmatch(address) is not None


def _close_all(idle: queue.LifoQueue[tuple[Connection, float]]) -> None:
    with contextlib.suppress(queue.Empty):
        while True:
            idle.get_nowait()[0].close()


class DirectChannel:
    """An address that `can_reach` accepts, and its idle connections.

    Behind a load balancer, a stripe that reaches another replica does not leave one.
    """

    def __init__(self, address: str) -> None:
        match = _ADDRESS.fullmatch(address)
        assert match is not None
        self.authority, self.address = match[1], (match[2].strip("[]"), int(match[3]))
        self._idle: queue.LifoQueue[tuple[Connection, float]]
        self._idle = queue.LifoQueue(_MOST_IDLE_CONNECTIONS)
        weakref.finalize(self, _close_all, self._idle)

    def take(self) -> Connection | None:
        with contextlib.suppress(queue.Empty):
            while True:
                connection, since = self._idle.get_nowait()
                if time.monotonic() < since + _MOST_IDLE_SECONDS:
                    return connection
                connection.close()
        return None

    def keep(self, connection: Connection) -> None:
        try:
            self._idle.put_nowait((connection, time.monotonic()))
        except queue.Full:
            connection.close()

    def close(self) -> None:
        _close_all(self._idle)


def _read(connection: Connection, size: int) -> memoryview:
    connection.fill(data := np.empty(size, np.uint8).data)
    return data


def _read_message(connection: Connection, take: Taker) -> memoryview | None:
    compressed, size = _PREFIX.unpack(_read(connection, _PREFIX.size))
    if compressed or size > _MOST_MESSAGE_BYTES:
        raise _lost(f"a message of {size} bytes is too large or compressed")
    head = _read(connection, min(size, _HEAD_BYTES))
    if take(head, size - len(head), connection.fill):
        return None
    return memoryview(b"".join((head, _read(connection, size - len(head)))))


class DirectCall:
    """Iterating connects and gives the server's messages. The requests follow the first of those.

    Any status ends the iteration. Only `cancel` may be called from another thread.
    """

    def __init__(
        self,
        channel: DirectChannel,
        method: str,
        requests: Iterator[_wire.Parts],
        timeout: float | None,
        metadata: Sequence[tuple[str, str]],
    ) -> None:
        self._channel = channel
        self._fields = {":method": "POST", ":scheme": "http", ":path": method}
        self._fields |= {":authority": channel.authority, "te": "trailers"}
        self._fields |= {"content-type": "application/grpc", **dict(metadata)}
        self._body = (
            (memoryview(_PREFIX.pack(0, len(head) + len(data)) + head), data.data)
            for head, data in requests
        )
        self._deadline = math.inf if timeout is None else time.monotonic() + timeout
        self._changed = threading.Condition()
        self._connection: Connection | None = None
        self._cancelled = self._dialling = False

    def __iter__(self) -> Iterator[memoryview]:
        return self.messages(lambda *_: False)

    def messages(self, take: Taker) -> Iterator[memoryview]:
        """Those that `take` leaves."""
        try:
            connection, answered = self._open(), False
            while connection.await_data():
                if (message := _read_message(connection, take)) is not None:
                    yield message
                if not answered:
                    connection.upload(self._body)
                    answered = True
        except DeadlineError:
            raise DirectCallError("DEADLINE_EXCEEDED", "the deadline passed") from None
        except (OSError, struct.error) as error:
            raise _lost(error) from None
        finally:
            self._release()

    def cancel(self) -> None:
        """Ends the iteration with an error, unless it has ended."""
        with self._changed:
            self._cancelled = True
            self._changed.notify_all()
            if self._connection is not None:
                self._connection.abort()

    def _open(self) -> Connection:
        """The server may have closed an idle connection. No request is lost in finding out."""
        while (idle := self._channel.take()) is not None and self._adopt(idle):
            with contextlib.suppress(OSError):
                idle.open_stream(self._fields, self._deadline)
                idle.await_data()
                return idle
            self._release()
        with self._changed:
            if not self._cancelled:
                # Nothing interrupts a name's look-up, and a job must not wait for it.
                self._dialling = True
                threading.Thread(target=self._dial, daemon=True).start()
            self._changed.wait_for(lambda: self._cancelled or not self._dialling)
            if (connection := self._connection) is None:
                raise _lost("it did not connect")
        connection.open_stream(self._fields, self._deadline)
        return connection

    def _dial(self) -> None:
        with contextlib.suppress(OSError, UnicodeError):
            connected = socket.create_connection(self._channel.address, _CONNECT_SECONDS)
            self._adopt(Connection(connected))
        with self._changed:
            self._dialling = False
            self._changed.notify_all()

    def _adopt(self, connection: Connection) -> bool:
        with self._changed:
            if self._cancelled:
                connection.close()
            else:
                self._connection = connection
            return not self._cancelled

    def _release(self) -> None:
        with self._changed:
            connection, self._connection = self._connection, None
            if connection is None:
                return
            if connection.is_reusable and not self._cancelled:
                self._channel.keep(connection)
            else:
                connection.close()
