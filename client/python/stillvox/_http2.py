"""As much of an HTTP/2 client (RFC 9113) as a stripe needs: one stream at a time, on plain TCP.

It reads no headers. The kernel reads and fills the caller's memory while other threads run.
"""

from __future__ import annotations

import collections
import contextlib
import itertools
import math
import select
import socket
import struct
import time
from collections.abc import Iterator, Mapping, Sequence

from stillvox import _wire

_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
_DATA, _HEADERS, _RST_STREAM, _SETTINGS, _PING, _GOAWAY, _WINDOW_UPDATE = 0, 1, 3, 4, 6, 7, 8
_CONTINUATION = 9
_END_STREAM = _ACK = 1
_END_HEADERS, _PADDED = 4, 8
_ENABLE_PUSH, _INITIAL_WINDOW_SIZE, _MAX_FRAME_SIZE = 2, 4, 5
_CONNECTION, _LAST_STREAM = 0, 0x7FFF_FFFF
_DEFAULT_WINDOW, _DEFAULT_FRAME_BYTES = 65_535, 1 << 14
# A frame's length and type in one word, its flags and its stream.
_FRAME = struct.Struct(">IBI")
_SETTING, _WORD = struct.Struct(">HI"), struct.Struct(">I")

_WINDOW, _MOST_FRAME_BYTES = 32 << 20, 4 << 20
# As in the options of grpcio's channels.
_KEEPALIVE_SECONDS, _PING_TIMEOUT_SECONDS = 30, 300


class DeadlineError(Exception):
    """The stream's deadline passed. Every other fault is an OSError or a struct.error."""


def _literal(text: str) -> bytes:
    """HPACK's string without Huffman coding (RFC 7541, section 5.2)."""
    data = text.encode()
    return (bytes([len(data)]) if len(data) < 127 else _wire.varints(127, len(data) - 127)) + data


class Connection:
    """It sends only while it is read. Only `abort` may be called from another thread."""

    def __init__(self, connected: socket.socket) -> None:
        self._socket = connected
        connected.setblocking(True)
        # So that a read that waits comes back to look at the deadline.
        connected.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", 0, 20_000))
        connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # Closing then resets it, so that a stream of jobs leaves no ports in TIME_WAIT.
        connected.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self._stream, self._deadline, self._going_away = -1, math.inf, False
        # What is still to be uploaded: None before `upload` and after its end.
        self._body: Iterator[Sequence[memoryview]] | None = None
        self._uploaded = self._ended = False
        # What is left of the body's latest part, and the frames that wait for the socket.
        self._unframed: collections.deque[memoryview] = collections.deque()
        self._outgoing = collections.deque([memoryview(_PREFACE)])
        self._credit = {_CONNECTION: _DEFAULT_WINDOW}
        self._initial_window, self._frame_bytes = _DEFAULT_WINDOW, _DEFAULT_FRAME_BYTES
        # Of the DATA frame that is being read.
        self._data_left = self._padding = 0
        self._unacknowledged = 0
        settings = {_ENABLE_PUSH: 0, _INITIAL_WINDOW_SIZE: _WINDOW}
        settings[_MAX_FRAME_SIZE] = _MOST_FRAME_BYTES
        self._put(_SETTINGS, 0, _CONNECTION, b"".join(_SETTING.pack(*s) for s in settings.items()))
        self._put(_WINDOW_UPDATE, 0, _CONNECTION, _WORD.pack(_WINDOW - _DEFAULT_WINDOW))

    @property
    def is_reusable(self) -> bool:
        """Whether both sides have ended the stream, and the server would take another."""
        finished = self._ended and self._uploaded and not self._outgoing
        return finished and not self._going_away and self._stream < _LAST_STREAM

    def open_stream(self, fields: Mapping[str, str], deadline: float) -> None:
        """`deadline` is on the clock of time.monotonic."""
        if self._unacknowledged:
            self._put(_WINDOW_UPDATE, 0, _CONNECTION, _WORD.pack(self._unacknowledged))
        self._stream, self._deadline, self._unacknowledged = self._stream + 2, deadline, 0
        self._credit = {_CONNECTION: self._credit[_CONNECTION], self._stream: self._initial_window}
        self._uploaded = self._ended = False
        block = b"".join(b"\0" + _literal(name) + _literal(text) for name, text in fields.items())
        for start in range(0, len(block), _DEFAULT_FRAME_BYTES):
            end = start + _DEFAULT_FRAME_BYTES
            flags = _END_HEADERS if end >= len(block) else 0
            self._put(_CONTINUATION if start else _HEADERS, flags, self._stream, block[start:end])

    def upload(self, body: Iterator[Sequence[memoryview]]) -> None:
        """Each part is drawn when the last has been sent."""
        self._body = body

    def await_data(self) -> bool:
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

    def fill(self, rest: memoryview) -> None:
        """With the stream's next bytes, from as many frames as hold them."""
        while rest:
            if not self.await_data():
                raise ConnectionError("it ended within a message")
            part, rest = rest[: self._data_left], rest[self._data_left :]
            self._read_into(part)
            self._data_left -= len(part)

    def abort(self) -> None:
        """Makes any read fail."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._socket.close()

    def _put(self, kind: int, flags: int, stream: int, payload: bytes | memoryview = b"") -> None:
        self._outgoing.append(memoryview(_FRAME.pack(len(payload) << 8 | kind, flags, stream)))
        if payload:
            self._outgoing.append(memoryview(payload))

    def _frame_body(self) -> None:
        """Makes DATA frames of one part, as far as the server's windows allow."""
        if not self._unframed and self._body is not None:
            if (buffers := next(self._body, None)) is None:
                self._body, self._uploaded = None, True
                self._put(_DATA, _END_STREAM, self._stream)
                return
            self._unframed.extend(buffers)
        while self._unframed and (size := min(self._frame_bytes, *self._credit.values())) > 0:
            part = self._unframed.popleft()
            if len(part) > size:
                self._unframed.appendleft(part[size:])
            self._put(_DATA, 0, self._stream, part := part[:size])
            for stream in self._credit:
                self._credit[stream] -= len(part)

    def _send(self) -> None:
        """Sends all that the socket and the server's windows take at once."""
        while True:
            if not self._outgoing:
                self._frame_body()
            if not self._outgoing:
                return
            try:
                buffers = itertools.islice(self._outgoing, 512)
                flags = socket.MSG_DONTWAIT | getattr(socket, "MSG_NOSIGNAL", 0)
                sent = self._socket.sendmsg(buffers, (), flags)
            except (BlockingIOError, ConnectionError):
                # A server that has closed may have sent all of its data before.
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
            events.register(self._socket, select.POLLIN | select.POLLOUT * bool(self._outgoing))
            if (left := self._deadline - time.monotonic()) <= 0:
                raise DeadlineError
            if ready := events.poll(1000 * min(left, _KEEPALIVE_SECONDS)):
                if ready[0][1] != select.POLLOUT:
                    return
            elif (pings := pings + 1) == 1:
                self._put(_PING, 0, _CONNECTION, bytes(8))
            elif pings * _KEEPALIVE_SECONDS > _PING_TIMEOUT_SECONDS:
                raise ConnectionError("the server does not answer")

    def _read_into(self, target: memoryview) -> None:
        while target:
            # With nothing to send, one call does, and the interpreter's lock changes hands once.
            sending = self._outgoing or self._body is not None
            try:
                flags = socket.MSG_DONTWAIT if sending else socket.MSG_WAITALL
                if (size := self._socket.recv_into(target, 0, flags)) == 0:
                    raise ConnectionError("the connection closed")
                target = target[size:]
            except BlockingIOError:
                pass
            if target:
                self._wait()

    def _read(self, size: int) -> bytearray:
        self._read_into(memoryview(data := bytearray(size)))
        return data

    def _start_data(self, size: int, *, padded: bool) -> None:
        self._padding = self._read(1)[0] if padded else 0
        self._data_left = size - padded - self._padding
        if self._data_left < 0:
            raise ConnectionError("a frame is shorter than its padding")
        self._unacknowledged += size
        if self._unacknowledged >= _WINDOW // 4:
            for stream in self._credit:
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
                    self._credit[self._stream] += value - self._initial_window
                    self._initial_window = value
                elif setting == _MAX_FRAME_SIZE:
                    self._frame_bytes = value
            self._put(_SETTINGS, _ACK, _CONNECTION)
        # A GOAWAY names the last stream that may still finish.
        elif kind == _GOAWAY and _WORD.unpack_from(payload)[0] >= self._stream:
            self._going_away = True
        elif kind == _GOAWAY or (kind == _RST_STREAM and stream == self._stream):
            raise ConnectionError("the server reset it")
