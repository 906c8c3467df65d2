"""One attempt at running a job on one server."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import grpc
import numpy as np

from stillvox import _arrays, _wire
from stillvox._arrays import VOXEL_TYPES, Array
from stillvox._job import CONTROLS, NOISE_MODELS, Job
from stillvox._socket import SocketCall
from stillvox._spare_memory import SpareMemory
from stillvox._transfers import (
    CALL_ERRORS,
    SharedTransfer,
    StreamTransfer,
    StripedTransfer,
    Transfer,
    broken,
)
from stillvox._types import Progress, Result, StillvoxError

_Response = _wire.message_class("DenoiseResponse")
# A smaller image has crossed one connection by the time that others have joined.
_LEAST_STRIPED_BYTES = 8 << 20


class _Output:
    """One map, and the bytes that are to become it."""

    def __init__(
        self,
        info: Any,  # noqa: ANN401
        layout: _arrays.Layout,
        out: Array | None,
        memory: SpareMemory,
    ) -> None:
        shape = info.shape
        extents = {name: getattr(shape, name) for name in layout.extents}
        if info.voxel_type not in VOXEL_TYPES or extents != {
            **layout.extents,
            "channels": max(shape.channels, 1),
        }:
            raise broken(f"it announced {info.name!r} as {extents} of type {info.voxel_type}")
        dtype = VOXEL_TYPES[info.voxel_type]
        flat = memory.take(math.prod(extents.values()) * dtype.itemsize).view(dtype)
        self.name: str = info.name
        self.array = layout.from_wire(flat, shape.channels)
        if out is not None:
            if (out.shape, out.dtype) != (self.array.shape, self.array.dtype):
                raise ValueError(
                    f"out is {out.shape} of {out.dtype}, but {self.name!r} is "
                    f"{self.array.shape} of {self.array.dtype}"
                )
            if out.squeeze().strides == self.array.squeeze().strides:
                self.array, flat = out, out.squeeze().ravel("K")
        self.bytes = flat.view(np.uint8)


class Attempt:
    """Runs once, through one of its two methods."""

    def __init__(
        self,
        job: Job,
        number: int,
        report: Callable[[Progress], object] | None,
        memory: SpareMemory,
    ) -> None:
        self._job, self._memory = job, memory
        self._report = report
        self._progress = Progress(number, bytes_to_send=sum(one.size for one in job.inputs))
        self._outputs: list[_Output] = []
        self._transfer: Transfer | None = None
        self._summary: Any = None
        self._joint = False
        self.request_id: str | None = None
        """Known once the job is accepted."""

    def over_grpc(self, connections: Sequence[Callable[..., Any]]) -> Result[Any]:
        """Each connection starts a call, given its method, requests and further metadata."""
        job, answered = self._job, threading.Event()
        striped = len(connections) > 1 and job.inputs[-1].size >= _LEAST_STRIPED_BYTES

        def requests() -> Iterator[bytes | _wire.Parts]:
            yield job.header(_wire.STRIPE_CHUNK_BYTES if striped else 0)
            # Waiting costs one round trip, and makes a refusal cost no upload.
            answered.wait()
            if self._transfer:
                yield from self._transfer.requests()

        def start(accepted: Any, outputs: list[Array]) -> None:  # noqa: ANN401
            if not striped or not accepted.stripe_key:
                self._transfer = StreamTransfer(job.inputs, outputs)
                answered.set()
                return
            self._transfer = transfer = StripedTransfer(job.inputs, outputs)
            answered.set()
            key = [("stillvox-stripe-key", accepted.stripe_key)]
            openers = [functools.partial(call, "Stripe", metadata=key) for call in connections[1:]]
            transfer.start(openers, stream.cancel)

        stream = connections[0]("Denoise", requests())
        try:
            for message in stream:
                self._receive(message, start)
            return self._result()
        except grpc.RpcError as error:
            cause = self._transfer and self._transfer.error
            # A stripe's error is the cause only if it is what cancelled this stream.
            if not cause or (isinstance(cause, CALL_ERRORS) and not stream.cancelled()):
                raise
            raise cause from error
        finally:
            stream.cancel()
            answered.set()
            if self._transfer:
                self._transfer.close()

    def in_shared_memory(self, call: SocketCall) -> Result[Any]:
        """`call` is a Denoise call on which nothing has been sent."""

        def start(_: object, outputs: list[Array]) -> None:
            self._transfer = transfer = SharedTransfer(self._job.inputs, outputs)
            call.send(*transfer.hand_over())

        with contextlib.closing(call):
            call.send(self._job.header())
            for message in call:
                self._receive(message, start)
        return self._result()

    def _receive(self, message: bytes, start: Callable[[Any, list[Array]], None]) -> None:
        transfer = self._transfer
        if not (transfer and transfer.take_chunk(message)):
            response = _Response.FromString(message)
            payload = response.WhichOneof("payload")
            if payload == "accepted":
                self._accept(response.accepted)
                self._tell()
                start(response.accepted, [output.bytes for output in self._outputs])
                self._job.finish_checks()
            elif payload == "progress":
                self._progress.tiles_done = response.progress.tiles_done
                self._progress.tiles = response.progress.tiles
            elif payload and not transfer:
                raise broken(f"it sent a {payload} before it accepted the job")
            elif payload == "summary":
                self._summary = response.summary
            elif payload and transfer:
                transfer.on_chunk(response)
        self._tell()

    def _tell(self) -> None:
        if self._report:
            sent, received = (t.sent, t.received) if (t := self._transfer) else (0, 0)
            self._report(
                dataclasses.replace(self._progress, bytes_sent=sent, bytes_received=received)
            )

    def _accept(self, accepted: Any) -> None:  # noqa: ANN401
        job, names = self._job, [info.name for info in accepted.outputs]
        if self.request_id is not None or not names or names != (list(job.outputs) or names):
            raise broken(f"it announced the outputs {names}")
        self.request_id = accepted.request_id
        for name in job.controls:
            if CONTROLS[name] not in accepted.controls:
                raise StillvoxError(
                    "UNIMPLEMENTED",
                    f"this server is too old for {name} and would ignore it; upgrade the server",
                )
        self._joint = CONTROLS["frame_mode"] in accepted.controls
        self._outputs = [
            _Output(info, job.layout, None if index else job.out, self._memory)
            for index, info in enumerate(accepted.outputs)
        ]
        self._progress.tiles = accepted.tiles
        self._progress.bytes_to_receive = sum(len(output.bytes) for output in self._outputs)

    def _result(self) -> Result[Any]:
        """The verified result of a call that has ended with OK."""
        job, summary, transfer = self._job, self._summary, self._transfer
        if summary is None or transfer is None or self.request_id is None:
            raise StillvoxError("DATA_LOSS", "the stream ended before the job's summary")
        transfer.finish(summary.checksums)
        self._progress.tiles_done = self._progress.tiles = max(self._progress.tiles, 1)
        self._tell()
        first = self._outputs[0]
        if job.out is not None and first.array is not job.out:
            job.out[...] = first.array
            first.array = job.out
        stages = ("receive", "queue", "compute", "send", "total")
        return Result(
            maps={out.name: _arrays.like(job.image, out.array) for out in self._outputs},
            sigma=summary.sigma,
            sigma_estimated=summary.sigma_estimated,
            noise="rician" if summary.noise_model == NOISE_MODELS["rician"] else "gaussian",
            non_finite_voxels=summary.non_finite_voxels,
            model=summary.model,
            model_version=summary.model_version,
            request_id=self.request_id,
            seconds={stage: getattr(summary.times, f"{stage}_seconds") for stage in stages},
            attempts=self._progress.attempt,
            frames="joint" if self._joint else "separate",
            connections=transfer.connections,
            warnings=job.warnings(summary.sigma, self._joint) if summary.sigma_estimated else (),
        )
