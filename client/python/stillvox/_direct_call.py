"""A gRPC call on a TCP connection of its own, without grpcio, for the stripes of a job.

grpcio copies each message once or twice while it holds the interpreter's lock, and so do Python's
HTTP/2 libraries. Here the kernel reads and fills arrays while other threads run. A stripe needs
little of HTTP/2 (RFC 9113): it has one stream, a job does without it if it cannot join, and it
reads no headers, because the Denoise call ends with the same status.
"""

from __future__ import annotations

import collections
import contextlib
import itertools
import math
import os
import re
import select
import socket
import struct
import threading
import time
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from stillvox import _wire
from stillvox._types import StillvoxError

_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
_DATA, _HEADERS, _RST_STREAM, _SETTINGS, _PING, _GOAWAY, _WINDOW_UPDATE = 0, 1, 3, 4, 6, 7, 8
_CONTINUATION = 9
_END_STREAM = _ACK = 1
_END_HEADERS, _PADDED = 4, 8
_ENABLE_PUSH, _INITIAL_WINDOW_SIZE, _MAX_FRAME_SIZE = 2, 4, 5
_CONNECTION, _STREAM = 0, 1
_DEFAULT_WINDOW, _DEFAULT_FRAME_BYTES = 65_535, 1 << 14
# A frame's length and type in one word, its flags and its stream.
_FRAME = struct.Struct(">IBI")
_SETTING, _WORD = struct.Struct(">HI"), struct.Struct(">I")
# Whether a gRPC message is compressed, and its length.
_PREFIX = struct.Struct(">BI")

_WINDOW = 32 << 20
_MOST_MESSAGE_BYTES = 4 << 20
# More than a chunk has before its data.
_HEAD_BYTES = 64
# As in the options of grpcio's channels.
_CONNECT_SECONDS, _KEEPALIVE_SECONDS, _PING_TIMEOUT_SECONDS = 5, 30, 300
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


def _literal(text: str) -> bytes:
    """HPACK's string without Huffman coding (RFC 7541, section 5.2)."""
    data = text.encode()
    return (bytes([len(data)]) if len(data) < 127 else _wire.varints(127, len(data) - 127)) + data


class DirectCall:
    """Iterating connects and gives the server's messages. The requests follow the first of those.

    Any status ends the iteration. Only `cancel` may be called from another thread.
    """

    def __init__(
        self,
        address: str,
        method: str,
        requests: Iterator[_wire.Parts],
        timeout: float | None,
        metadata: Sequence[tuple[str, str]],
    ) -> None:
        match = _ADDRESS.fullmatch(address)
        assert match is not None
        self._address = match[2].strip("[]"), int(match[3])
        self._deadline = math.inf if timeout is None else time.monotonic() + timeout
        # None once they have ended.
        self._requests: Iterator[_wire.Parts] | None = requests
        self._answered = False
        self._socket: socket.socket | None = None
        self._lock, self._dialled = threading.Lock(), threading.Event()
        # What is left of the request that is being sent, and the frames that wait for the socket.
        self._unframed: collections.deque[memoryview] = collections.deque()
        self._outgoing = collections.deque([memoryview(_PREFACE)])
        self._credit = dict.fromkeys((_CONNECTION, _STREAM), _DEFAULT_WINDOW)
        self._initial_window, self._frame_bytes = _DEFAULT_WINDOW, _DEFAULT_FRAME_BYTES
        # Of the DATA frame that is being read.
        self._data_left = self._padding = 0
        self._unacknowledged = 0
        self._ended = False
        self._greet(match[1], method, metadata)

    def __iter__(self) -> Iterator[memoryview]:
        return self.messages(lambda *_: False)

    def messages(self, take: Taker) -> Iterator[memoryview]:
        """Those that `take` leaves."""
        # Nothing interrupts a name's look-up, and a job must not wait for it.
        threading.Thread(target=self._dial, daemon=True).start()
        self._dialled.wait()
        if (connection := self._socket) is None:
            raise _lost("it did not connect")
        self._connection = connection
        try:
            connection.setblocking(True)
            # So that a read that waits comes back to look at the deadline.
            connection.setsockopt(
                socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", 0, 20_000)
            )
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            # Closing then resets it, so that a stream of jobs leaves no ports in TIME_WAIT.
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            while self._await_data():
                compressed, size = _PREFIX.unpack(self._read_data(_PREFIX.size))
                if compressed or size > _MOST_MESSAGE_BYTES:
                    raise _lost(f"a message of {size} bytes is too large or compressed")
                head = self._read_data(min(size, _HEAD_BYTES))
                if not take(head, size - len(head), self._fill_data):
                    yield memoryview(b"".join((head, self._read_data(size - len(head)))))
                self._answered = True
        except (OSError, struct.error) as error:
            raise _lost(error) from None
        finally:
            with self._lock:
                connection.close()

    def cancel(self) -> None:
        """Ends the iteration with an error, unless it has ended."""
        with self._lock, contextlib.suppress(OSError):
            self._dialled.set()
            if (connection := self._socket) is not None:
                connection.shutdown(socket.SHUT_RDWR)

    def _dial(self) -> None:
        with contextlib.suppress(OSError, UnicodeError):
            connection = socket.create_connection(self._address, _CONNECT_SECONDS)
            with self._lock:
                if self._dialled.is_set():
                    connection.close()
                else:
                    self._socket = connection
        self._dialled.set()

    def _greet(self, authority: str, method: str, metadata: Sequence[tuple[str, str]]) -> None:
        settings = {_ENABLE_PUSH: 0, _INITIAL_WINDOW_SIZE: _WINDOW}
        settings[_MAX_FRAME_SIZE] = _MOST_MESSAGE_BYTES
        self._put(_SETTINGS, 0, _CONNECTION, b"".join(_SETTING.pack(*s) for s in settings.items()))
        self._put(_WINDOW_UPDATE, 0, _CONNECTION, _WORD.pack(_WINDOW - _DEFAULT_WINDOW))
        fields = {":method": "POST", ":scheme": "http", ":path": method, ":authority": authority}
        fields |= {"te": "trailers", "content-type": "application/grpc", **dict(metadata)}
        block = b"".join(b"\0" + _literal(name) + _literal(text) for name, text in fields.items())
        for start in range(0, len(block), _DEFAULT_FRAME_BYTES):
            end = start + _DEFAULT_FRAME_BYTES
            flags = _END_HEADERS if end >= len(block) else 0
            self._put(_CONTINUATION if start else _HEADERS, flags, _STREAM, block[start:end])

    def _put(self, kind: int, flags: int, stream: int, payload: bytes | memoryview = b"") -> None:
        self._outgoing.append(memoryview(_FRAME.pack(len(payload) << 8 | kind, flags, stream)))
        if payload:
            self._outgoing.append(memoryview(payload))

    def _frame_request(self) -> None:
        """Makes DATA frames of one request, as far as the server's windows allow."""
        if not self._unframed and self._answered and self._requests is not None:
            if (request := next(self._requests, None)) is None:
                self._requests = None
                self._put(_DATA, _END_STREAM, _STREAM)
                return
            prefix = _PREFIX.pack(0, len(request.head) + len(request.data))
            self._unframed.extend((memoryview(prefix + request.head), request.data.data))
        while self._unframed and (size := min(self._frame_bytes, *self._credit.values())) > 0:
            part = self._unframed.popleft()
            if len(part) > size:
                self._unframed.appendleft(part[size:])
            self._put(_DATA, 0, _STREAM, part := part[:size])
            for stream in self._credit:
                self._credit[stream] -= len(part)

    def _send(self) -> None:
        """Sends all that the socket and the server's windows take at once."""
        while True:
            if not self._outgoing:
                self._frame_request()
            if not self._outgoing:
                return
            try:
                buffers = itertools.islice(self._outgoing, 512)
                flags = socket.MSG_DONTWAIT | getattr(socket, "MSG_NOSIGNAL", 0)
                sent = self._connection.sendmsg(buffers, (), flags)
            except (BlockingIOError, ConnectionError):
                # A server that has closed may have sent all of its chunks before.
                return
            while self._outgoing and sent >= len(self._outgoing[0]):
                sent -= len(self._outgoing.popleft())
            if sent:
                self._outgoing[0] = self._outgoing[0][sent:]
                return

    def _wait(self) -> None:
        """Sends until there is something to read."""
        events, pings = select.poll(), 0
        while True:
            self._send()
            events.register(self._connection, select.POLLIN | select.POLLOUT * bool(self._outgoing))
            if (left := self._deadline - time.monotonic()) <= 0:
                raise DirectCallError("DEADLINE_EXCEEDED", "the deadline passed")
            if ready := events.poll(1000 * min(left, _KEEPALIVE_SECONDS)):
                if ready[0][1] != select.POLLOUT:
                    return
            elif (pings := pings + 1) == 1:
                self._put(_PING, 0, _CONNECTION, bytes(8))
            elif pings * _KEEPALIVE_SECONDS > _PING_TIMEOUT_SECONDS:
                raise _lost("the server does not answer")

    def _fill(self, target: memoryview) -> None:
        while target:
            # With nothing to send, one call does, and the interpreter's lock changes hands once.
            sending = self._outgoing or self._requests is not None
            try:
                flags = socket.MSG_DONTWAIT if sending else socket.MSG_WAITALL
                if (size := self._connection.recv_into(target, 0, flags)) == 0:
                    raise _lost("the connection closed")
                target = target[size:]
            except BlockingIOError:
                pass
            if target:
                self._wait()

    def _read(self, size: int) -> bytearray:
        self._fill(memoryview(data := bytearray(size)))
        return data

    def _read_data(self, size: int) -> memoryview:
        self._fill_data(data := np.empty(size, np.uint8).data)
        return data

    def _fill_data(self, rest: memoryview) -> None:
        """With the stream's next bytes, from as many frames as hold them."""
        while rest:
            if not self._await_data():
                raise _lost("it ended within a message")
            part, rest = rest[: self._data_left], rest[self._data_left :]
            self._fill(part)
            self._data_left -= len(part)

    def _await_data(self) -> bool:
        """Handles frames up to the stream's next byte, and says whether there is one."""
        while not self._data_left and not self._ended:
            # The server waits for the upload, so that goes first.
            self._send()
            head = self._read(self._padding + _FRAME.size)
            word, flags, stream = _FRAME.unpack_from(head, self._padding)
            size, kind = divmod(word, 1 << 8)
            self._padding = 0
            self._ended = kind in (_DATA, _HEADERS) and bool(flags & _END_STREAM)
            if kind == _DATA:
                self._start_data(size, padded=bool(flags & _PADDED))
            else:
                self._handle(kind, flags, stream, self._read(size))
        return self._data_left > 0

    def _start_data(self, size: int, *, padded: bool) -> None:
        self._padding = self._read(1)[0] if padded else 0
        self._data_left = size - padded - self._padding
        if self._data_left < 0:
            raise _lost("a frame is shorter than its padding")
        self._unacknowledged += size
        if self._unacknowledged >= _WINDOW // 4:
            for stream in _CONNECTION, _STREAM:
                self._put(_WINDOW_UPDATE, 0, stream, _WORD.pack(self._unacknowledged))
            self._unacknowledged = 0

    def _handle(self, kind: int, flags: int, stream: int, payload: bytearray) -> None:
        if kind == _WINDOW_UPDATE and stream in self._credit:
            self._credit[stream] += _WORD.unpack(payload)[0] & 0x7FFF_FFFF
        elif kind == _PING and not flags & _ACK:
            self._put(_PING, _ACK, _CONNECTION, bytes(payload))
        elif kind == _SETTINGS and not flags & _ACK:
            for setting, value in _SETTING.iter_unpack(payload):
                if setting == _INITIAL_WINDOW_SIZE:
                    self._credit[_STREAM] += value - self._initial_window
                    self._initial_window = value
                elif setting == _MAX_FRAME_SIZE:
                    self._frame_bytes = value
            self._put(_SETTINGS, _ACK, _CONNECTION)
        # A GOAWAY names the last stream that may still finish.
        elif kind == _RST_STREAM or (kind == _GOAWAY and _WORD.unpack_from(payload)[0] < _STREAM):
            raise _lost("the server reset it")
