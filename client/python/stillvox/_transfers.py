"""The three ways in which an accepted job's voxels reach the server and come back."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import grpc
import numpy as np
import xxhash

from stillvox import _arrays, _shared_memory, _wire
from stillvox._arrays import Array
from stillvox._direct_call import DirectCall, DirectCallError, Fill
from stillvox._types import StillvoxError

_Request = _wire.message_class("DenoiseRequest")
_StripeResponse = _wire.message_class("StripeResponse")

_Opener = Callable[[Iterator[_wire.Parts]], Any]
# How a stream can end, as opposed to a fault in what it carries.
CALL_ERRORS = grpc.RpcError, DirectCallError
_STATUS_WAIT_SECONDS = 0.02

IMAGE, SIGMA_MAP, MASK, G_FACTOR = 1, 2, 3, 4
_CHECKSUM_FIELDS = {
    IMAGE: "image_checksum",
    SIGMA_MAP: "sigma_map_checksum",
    MASK: "mask_checksum",
    G_FACTOR: "g_factor_checksum",
}


class Input(NamedTuple):
    """An array indexed [..., z, y, x], and the type in which it is sent."""

    kind: int
    array: Array
    dtype: np.dtype[Any]

    @property
    def size(self) -> int:
        """In bytes, as it is sent."""
        return self.array.size * self.dtype.itemsize


def broken(what: str) -> StillvoxError:
    """The error for a message that no server may send."""
    return StillvoxError("INTERNAL", f"the server broke the protocol: {what}")


def _damaged() -> StillvoxError:
    return StillvoxError("DATA_LOSS", "the result does not match the server's checksum")


class Transfer:
    """`outputs` are the bytes to fill."""

    connections = 1

    def __init__(self, inputs: Sequence[Input], outputs: Sequence[Array]) -> None:
        self._inputs, self._outputs = inputs, outputs
        self.sent = self.received = 0
        self.error: Exception | None = None
        """What went wrong on another thread."""

    def requests(self) -> Iterator[bytes | _wire.Parts]:
        """The Denoise stream's messages after the header, drawn on a thread of gRPC's."""
        raise NotImplementedError

    def take_chunk(self, message: bytes) -> bool:
        """Takes the message if it is a chunk in the usual encoding."""
        return False

    def on_chunk(self, response: Any) -> None:  # noqa: ANN401
        """Takes a chunk in any other encoding."""
        raise broken("it sent a chunk of the wrong kind")

    def finish(self, checksums: Sequence[int]) -> None:
        """After a summary and OK: returns once the outputs are whole and verified."""
        raise NotImplementedError

    def close(self) -> None:
        """Afterwards nothing is written to the outputs."""


class StreamTransfer(Transfer):
    """In order, on the Denoise stream."""

    def __init__(self, inputs: Sequence[Input], outputs: Sequence[Array]) -> None:
        super().__init__(inputs, outputs)
        self._rest = list(outputs)
        self._checksums = [xxhash.xxh3_64() for _ in outputs]
        self._closed = False

    def requests(self) -> Iterator[bytes]:
        checksums = {}
        try:
            for kind, array, dtype in self._inputs:
                checksum = xxhash.xxh3_64()
                for slab in _arrays.packed(array, dtype):
                    for start in range(0, len(slab), _wire.CHUNK_BYTES):
                        if self._closed:
                            return
                        data = slab[start : start + _wire.CHUNK_BYTES]
                        checksum.update(data)
                        self.sent += len(data)
                        yield _wire.encode_chunk(kind, data)
                checksums[_CHECKSUM_FIELDS[kind]] = checksum.intdigest()
        except Exception as error:
            # gRPC would only log it. The short upload ends the call, and the caller raises it.
            self.error = error
            return
        yield _Request(trailer=checksums).SerializeToString()

    def take_chunk(self, message: bytes) -> bool:
        if chunk := _wire.decode_chunk(message):
            self._append(*chunk)
        return chunk is not None

    def on_chunk(self, response: Any) -> None:  # noqa: ANN401
        if not response.HasField("chunk"):
            super().on_chunk(response)
        self._append(response.chunk.output, memoryview(response.chunk.data))

    def _append(self, output: int, data: memoryview) -> None:
        if not 0 <= output < len(self._rest):
            raise broken(f"it sent a chunk of unannounced output {output}")
        rest = self._rest[output]
        if len(data) > len(rest):
            raise broken(f"it sent too many bytes of output {output}")
        rest[: len(data)] = np.frombuffer(data, np.uint8)
        self._rest[output] = rest[len(data) :]
        self._checksums[output].update(data)
        self.received += len(data)

    def finish(self, checksums: Sequence[int]) -> None:
        if any(map(len, self._rest)) or [*checksums] != [c.intdigest() for c in self._checksums]:
            raise _damaged()

    def close(self) -> None:
        self._closed = True


def _cut(source: Input) -> Iterator[Array]:
    """An input's bytes in the chunks of a striped job."""
    size, lasting = _wire.STRIPE_CHUNK_BYTES, _arrays.is_packed(source.array, source.dtype)
    carried = np.empty(0, np.uint8)
    for slab in _arrays.packed(source.array, source.dtype):
        rest = np.frombuffer(slab, np.uint8)
        while len(carried) + len(rest) >= size:
            chunk, rest = rest[: size - len(carried)], rest[size - len(carried) :]
            yield chunk if lasting else np.concatenate([carried, chunk])
            carried = carried[:0]
        carried = np.concatenate([carried, rest])
    if len(carried):
        yield carried


@functools.cache
def _keep_freed_memory() -> None:
    """glibc keeps up to twice the largest block that it has unmapped, if that is under 32 MiB.

    With less it hands gRPC's buffers back to the kernel, and each chunk faults them in again.
    """
    np.empty(30 << 20, np.uint8)


class StripedTransfer(Transfer):
    """In numbered chunks, which each stream takes whenever it can send one.

    So a stripe that is slow carries little, and one that never joins, as behind a load balancer, is
    not missed. Only one thread runs Python at a time, so every copy here is one that lets go of the
    interpreter.
    """

    def __init__(self, inputs: Sequence[Input], outputs: Sequence[Array]) -> None:
        super().__init__(inputs, outputs)
        _keep_freed_memory()
        self._chunks = ((one.kind, *chunk) for one in inputs for chunk in enumerate(_cut(one)))
        self._cutting = threading.Lock()
        self._changed = threading.Condition()
        self._missing = {
            (number, index)
            for number, output in enumerate(outputs)
            for index in range(-(-len(output) // _wire.STRIPE_CHUNK_BYTES))
        }
        self._streams: list[Any] = []
        self._threads: list[threading.Thread] = []
        # The stripes that have not ended, and those of them that have joined.
        self._running = self._joined = 0
        self._closed = False
        self._cancel: Callable[[], object] = lambda: None

    def start(self, openers: Sequence[_Opener], cancel: Callable[[], object]) -> None:
        """Each opener starts a Stripe call with its requests. `cancel` ends the Denoise stream."""
        self._cancel, self._running = cancel, len(openers)
        for opener in openers:
            thread = threading.Thread(target=self._run_stripe, args=[opener], daemon=True)
            thread.start()
            self._threads.append(thread)

    def _run_stripe(self, opener: _Opener) -> None:
        answered, joined = threading.Event(), False

        def requests() -> Iterator[_wire.Parts]:
            answered.wait()
            if joined:
                yield from self.requests()

        try:
            stream = opener(requests())
            with self._changed:
                self._streams.append(stream)
                if self._closed:
                    stream.cancel()
            for message in (
                stream.messages(self._read_in_place) if isinstance(stream, DirectCall) else stream
            ):
                if not self.take_chunk(message):
                    response = _StripeResponse.FromString(bytes(message))
                    if response.HasField("stripe_chunk"):
                        self.on_chunk(response)
                    elif response.HasField("joined"):
                        joined = True
                        with self._changed:
                            self.connections += 1
                            self._joined += 1
                answered.set()
        except Exception as error:
            if joined or not isinstance(error, CALL_ERRORS):
                self._fail(error)
        finally:
            answered.set()
            with self._changed:
                self._running -= 1
                self._joined -= joined
                self._changed.notify_all()

    def _fail(self, error: Exception) -> None:
        with self._changed:
            if self.error is None and not self._closed:
                self.error = error
        self._cancel()

    def requests(self) -> Iterator[_wire.Parts]:
        while not self._closed:
            try:
                with self._cutting:
                    kind, index, data = next(self._chunks)
                    self.sent += len(data)
            except StopIteration:
                return
            except Exception as error:
                self._fail(error)
                return
            yield _wire.encode_stripe_chunk(kind, index, data)

    def _read_in_place(self, head: memoryview, unread: int, fill: Fill) -> bool:
        """Has a chunk read straight into its place."""
        if chunk := _wire.decode_stripe_chunk(head, unread):
            output, index, checksum, start = chunk
            place = self._claim(output, index, len(start) + unread)
            place.data[: len(start)] = start
            fill(place.data[len(start) :])
            self._verify(place, checksum)
        return chunk is not None

    def take_chunk(self, message: bytes | memoryview) -> bool:
        if chunk := _wire.decode_stripe_chunk(message):
            self._place(*chunk)
        return chunk is not None

    def on_chunk(self, response: Any) -> None:  # noqa: ANN401
        if not response.HasField("stripe_chunk"):
            super().on_chunk(response)
        chunk = response.stripe_chunk
        self._place(chunk.array, chunk.index, chunk.checksum, memoryview(chunk.data))

    def _place(self, output: int, index: int, checksum: int, data: memoryview) -> None:
        place = self._claim(output, index, len(data))
        place[:] = np.frombuffer(data, np.uint8)
        self._verify(place, checksum)

    def _claim(self, output: int, index: int, size: int) -> Array:
        try:
            self._missing.remove((output, index))
        except KeyError:
            raise broken(f"it sent chunk {index} of output {output} twice or unasked") from None
        start = index * _wire.STRIPE_CHUNK_BYTES
        place = self._outputs[output][start : start + _wire.STRIPE_CHUNK_BYTES]
        if size != len(place):
            raise broken(f"its chunk {index} of output {output} has {size} bytes")
        return place

    def _verify(self, place: Array, checksum: int) -> None:
        if _wire.checksum(place) != checksum:
            raise _damaged()
        with self._changed:
            self.received += len(place)
            if not self._missing:
                self._changed.notify_all()

    def finish(self, checksums: Sequence[int]) -> None:
        size = sum(map(len, self._outputs))
        # The summary can overtake the last chunks of the other connections.
        with self._changed:
            self._changed.wait_for(lambda: self.received == size or self.error or not self._running)
            if self.received < size:
                raise self.error or StillvoxError("DATA_LOSS", "the outputs are incomplete")
            # The server has ended the stripes. One that reads its status keeps its connection.
            self._changed.wait_for(lambda: not self._joined, _STATUS_WAIT_SECONDS)

    def close(self) -> None:
        with self._changed:
            self._closed = True
        for stream in self._streams:
            stream.cancel()
        for thread in self._threads:
            thread.join()


class SharedTransfer(Transfer):
    """In shared memory. An array that lies elsewhere goes through a block of scratch."""

    def __init__(self, inputs: Sequence[Input], outputs: Sequence[Array]) -> None:
        super().__init__(inputs, outputs)
        self._blocks: list[_shared_memory.Block] = []
        self._copies: list[tuple[Array, Array]] = []

    def _borrow(self, size: int) -> tuple[Array, tuple[int, int]]:
        self._blocks.append(block := _shared_memory.scratch.take(size))
        return block.array(size), (block.descriptor, 0)

    def hand_over(self) -> tuple[bytes, list[int]]:
        """The one message after the header, and its descriptors."""
        places = []
        for one in self._inputs:
            place = _arrays.is_packed(one.array, one.dtype) and _shared_memory.find(one.array)
            if not place:
                copy, place = self._borrow(one.size)
                _arrays.pack_into(one.array, copy.view(one.dtype).reshape(one.array.shape))
            places.append(place)
            self.sent += one.size
        for output in self._outputs:
            if not (place := _shared_memory.find(output)):
                copy, place = self._borrow(len(output))
                self._copies.append((copy, output))
            places.append(place)
        descriptors, offsets = zip(*places, strict=True)
        kinds = [one.kind for one in self._inputs]
        arrays = {
            "inputs": [{"input": k, "offset": at} for k, at in zip(kinds, offsets, strict=False)],
            "output_offsets": offsets[len(kinds) :],
        }
        return _Request(shared_arrays=arrays).SerializeToString(), list(descriptors)

    def finish(self, checksums: Sequence[int]) -> None:
        for copy, output in self._copies:
            output[:] = copy
        self.received = sum(map(len, self._outputs))
        # Not after a failure, when a server that has not answered may still write to them.
        _shared_memory.scratch.keep(self._blocks)
