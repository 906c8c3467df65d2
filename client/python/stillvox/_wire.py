"""The protocol's messages.

They are built from a descriptor, since generated Python works only with Protobuf versions near its
generator's. After a change to the protocol, run in proto/:

    protoc -o ../client/python/stillvox/denoise.binpb stillvox/v1/denoise.proto
"""

from __future__ import annotations

import ctypes
import struct
from importlib import resources
from typing import Any, NamedTuple

import numpy as np
import xxhash
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from numpy.typing import NDArray

SERVICE = "stillvox.v1.DenoiseService"
CHUNK_BYTES = 1 << 20
# Larger than in C++, because each message costs time in the interpreter.
STRIPE_CHUNK_BYTES = 2 << 20

_FILE = descriptor_pb2.FileDescriptorSet.FromString(
    resources.files("stillvox").joinpath("denoise.binpb").read_bytes()
).file[0]
# A pool of its own cannot clash with an application's copy of the protocol.
_POOL: Any = descriptor_pool.DescriptorPool()
_POOL.AddSerializedFile(_FILE.SerializeToString())
# Every class is made at once: older Protobuf crashes on a field whose class does not exist yet.
_CLASSES: dict[str, Any] = {
    message.name: message_factory.GetMessageClass(
        _POOL.FindMessageTypeByName(f"{_FILE.package}.{message.name}")
    )
    for message in _FILE.message_type
}

# Tags: the field's number times 8, plus 0 for a varint or 2 for a length and bytes.
_REQUEST_CHUNK, _RESPONSE_CHUNK, _ARRAY, _DATA = 2 * 8 + 2, 3 * 8 + 2, 1 * 8, 2 * 8 + 2
# For a StripeChunk. Its second and third fields have eight bytes each.
_STRIPE_CHUNK, _INDEX, _CHECKSUM, _STRIPE_DATA = 5 * 8 + 2, 2 * 8 + 1, 3 * 8 + 1, 4 * 8 + 2
_STAMP = struct.Struct("<BQBQ")

# gRPC takes only `bytes`, and Python holds its lock while it makes those from an array. Its C API
# gives them unfilled.
_new_bytes = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_char_p, ctypes.c_ssize_t)(
    ("PyBytes_FromStringAndSize", ctypes.pythonapi)
)
_address_of_bytes = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object)(
    ("PyBytes_AsString", ctypes.pythonapi)
)


class Parts(NamedTuple):
    """A message whose contiguous data have not been copied to its head."""

    head: bytes
    data: NDArray[np.uint8]


def message_class(name: str) -> Any:  # noqa: ANN401
    """The class of a message in denoise.proto."""
    return _CLASSES[name]


def varints(*values: int) -> bytes:
    """Seven bits a byte, lowest first."""
    encoded = bytearray()
    for value in values:
        while value >= 0x80:
            encoded.append(value & 0x7F | 0x80)
            value >>= 7
        encoded.append(value)
    return bytes(encoded)


def encode_chunk(array: int, data: memoryview) -> bytes:
    """A DenoiseRequest that holds an InputChunk, with one copy where Protobuf makes three."""
    fields = varints(_ARRAY, array, _DATA, len(data))
    return b"".join((varints(_REQUEST_CHUNK, len(fields) + len(data)), fields, data))


def checksum(data: Any) -> int:  # noqa: ANN401
    """The protocol's. Other threads run during `update`."""
    state = xxhash.xxh3_64()
    state.update(data)
    return state.intdigest()


def encode_stripe_chunk(array: int, index: int, data: NDArray[np.uint8]) -> Parts:
    """A message that holds a StripeChunk."""
    stamp = _STAMP.pack(_INDEX, index, _CHECKSUM, checksum(data))
    fields = varints(_ARRAY, array) + stamp + varints(_STRIPE_DATA, len(data))
    return Parts(varints(_STRIPE_CHUNK, len(fields) + len(data)) + fields, data)


def serialize(request: bytes | Parts) -> bytes:
    """The message in one piece, made while other threads run."""
    if isinstance(request, bytes):
        return request
    head, data = request
    message: bytes = _new_bytes(None, len(head) + len(data))
    address = _address_of_bytes(message)
    ctypes.memmove(address, head, len(head))
    ctypes.memmove(address + len(head), data.ctypes.data, len(data))
    return message


class _Reader:
    def __init__(self, message: bytes | memoryview, unread: int = 0) -> None:
        self._message, self._size = message, len(message) + unread
        self._position = 0

    def varint(self) -> int:
        value = 0
        for index, byte in enumerate(self._message[self._position : self._position + 5]):
            value |= (byte & 0x7F) << 7 * index
            if byte < 0x80:
                self._position += index + 1
                return value
        return -1

    def take(self, size: int) -> bytes | memoryview:
        self._position += size
        return self._message[self._position - size : self._position]

    def length_reaches_end(self) -> bool:
        return self.varint() == self._size - self._position

    def rest(self) -> memoryview:
        return memoryview(self._message)[self._position :]


def decode_chunk(message: bytes) -> tuple[int, memoryview] | None:
    """The output and data of a DenoiseResponse, if it is a chunk in the usual encoding."""
    reader = _Reader(message)
    if reader.varint() != _RESPONSE_CHUNK or not reader.length_reaches_end():
        return None
    output, tag = 0, reader.varint()
    if tag == _ARRAY:
        output, tag = reader.varint(), reader.varint()
    return (output, reader.rest()) if tag == _DATA and reader.length_reaches_end() else None


def decode_stripe_chunk(
    message: bytes | memoryview, unread: int = 0
) -> tuple[int, int, int, memoryview] | None:
    """The four fields of a message's StripeChunk, if it has them all, in order.

    `unread` further bytes of the message, and of the chunk's data, are still to come.
    """
    reader = _Reader(message, unread)
    if reader.varint() != _STRIPE_CHUNK or not reader.length_reaches_end():
        return None
    tag, array, stamp = reader.varint(), reader.varint(), reader.take(_STAMP.size)
    if tag != _ARRAY or reader.varint() != _STRIPE_DATA or not reader.length_reaches_end():
        return None
    first, index, second, digest = _STAMP.unpack(stamp)
    return (array, index, digest, reader.rest()) if (first, second) == (_INDEX, _CHECKSUM) else None
