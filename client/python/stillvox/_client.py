"""Connections, retries and the public calls."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import math
import random
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, overload

import grpc
import numpy as np
from google.protobuf import wrappers_pb2
from numpy.typing import NDArray

from stillvox import _arrays, _direct_call, _grids, _socket, _tls, _wire
from stillvox._attempt import Attempt
from stillvox._job import Job, layout_of, refuse_phase
from stillvox._phase import PhasePair
from stillvox._retry import RetryState
from stillvox._spare_memory import SpareMemory
from stillvox._types import ImageT, JobOptions, ModelInfo, Result, Retry, StillvoxError, Tls

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack

T = TypeVar("T")
_Metadata = Sequence[tuple[str, str]]
_MOST_STRIPES = 16

# client/library/endpoint.cc gives the reasons.
_CHANNEL_OPTIONS: dict[str, str | int] = {
    "grpc.lb_policy_name": "round_robin",
    "grpc.enable_retries": 0,
    "grpc.keepalive_time_ms": 30_000,
    "grpc.keepalive_timeout_ms": 20_000,
    # A ping waits behind the chunks before it, on a slow link for more than gRPC's one minute.
    "grpc.http2.ping_timeout_ms": 300_000,
    "grpc.http2.max_pings_without_data": 0,
    "grpc.initial_reconnect_backoff_ms": 100,
    "grpc.max_reconnect_backoff_ms": 1000,
    "grpc.dns_min_time_between_resolutions_ms": 1000,
    "grpc.min_reconnect_backoff_ms": 5000,
}


class _Endpoint:
    """One address: a shared-memory socket, or a gRPC target with a connection for each stripe."""

    def __init__(self, address: str, tls: Tls | None) -> None:
        if ":" not in address:
            raise ValueError(f"the server address {address!r} has no port; write it as HOST:PORT")
        self.address = address
        self.shares_memory = address.startswith(_socket.SCHEME)
        self._channels: dict[int, grpc.Channel] = {}
        self._direct: _direct_call.DirectChannel | None = None
        if self.shares_memory:
            return
        self._options = dict(_CHANNEL_OPTIONS)
        if local := address.startswith(("127.", "localhost:", "[::1]:")):
            self._options["grpc.enable_http_proxy"] = 0
        if tls and tls.server_name:
            self._options["grpc.ssl_target_name_override"] = tls.server_name
        self._credentials = _tls.credentials(tls) if tls else None
        if tls is None and _direct_call.can_reach(address, may_use_proxy=not local):
            self._direct = _direct_call.DirectChannel(address)
        self.channel()

    def channel(self, stripe: int = 0) -> grpc.Channel:
        """Made when it is first needed, which with TLS takes a while."""
        if stripe not in self._channels:
            # Channels with equal options would share one connection.
            options = [*self._options.items(), ("stillvox.stripe", stripe)]
            if self._credentials is None:
                channel = grpc.insecure_channel(self.address, options)
            else:
                channel = grpc.secure_channel(self.address, self._credentials, options)
            if self._channels.setdefault(stripe, channel) is not channel:
                channel.close()
        return self._channels[stripe]

    def start_stream(
        self,
        stripe: int,
        method: str,
        requests: Iterator[Any],
        timeout: float | None,
        metadata: _Metadata,
    ) -> Any:  # noqa: ANN401
        if stripe and self._direct:
            return _direct_call.DirectCall(self._direct, method, requests, timeout, metadata)
        call: Any = self.channel(stripe).stream_stream(method, _wire.serialize)
        return call(requests, timeout=timeout, metadata=metadata)

    def open_socket(
        self, method: str, timeout: float | None, metadata: _Metadata
    ) -> _socket.SocketCall:
        token = dict(metadata).get("authorization", "")
        return _socket.SocketCall(self.address, method, timeout, token)

    def ask(self, method: str, request: bytes, timeout: float | None, metadata: _Metadata) -> bytes:
        """A call with one message each way."""
        if not self.shares_memory:
            unary: Any = self.channel().unary_unary(method)
            return bytes(unary(request, timeout=timeout, metadata=metadata))
        with contextlib.closing(self.open_socket(method, timeout, metadata)) as call:
            call.send(request)
            return b"".join(call)

    def close(self) -> None:
        for channel in list(self._channels.values()):
            channel.close()
        if self._direct:
            self._direct.close()


def _bounded(timeout: float | None) -> float | None:
    """None for a timeout of years, whose deadline would overflow gRPC's clock into the past."""
    if timeout is not None and math.isnan(timeout):
        raise ValueError("the timeout is NaN; give seconds, or None for no limit")
    return None if timeout is None or timeout > 1e8 else max(timeout, 0)


@dataclasses.dataclass
class _Try:
    """What one attempt needs, and what it learns even if it fails."""

    endpoint: _Endpoint
    number: int
    timeout: float | None
    metadata: tuple[tuple[str, str], ...]
    request_id: str | None = None

    def start_stream(
        self, stripe: int, method: str, requests: Iterator[Any], metadata: _Metadata = ()
    ) -> Any:  # noqa: ANN401
        method, metadata = f"/{_wire.SERVICE}/{method}", (*self.metadata, *metadata)
        return self.endpoint.start_stream(stripe, method, requests, self.timeout, metadata)


def _describe(error: Any) -> tuple[str, str, float | None]:  # noqa: ANN401
    """The code, message and retry hint in seconds of a StillvoxError or a grpc.RpcError."""
    if isinstance(error, StillvoxError):
        return (
            error.code,
            error.message,
            error.hint if isinstance(error, _socket.SocketError) else None,
        )
    hint = dict(error.trailing_metadata() or ()).get("grpc-retry-pushback-ms")
    return error.code().name, error.details(), None if hint is None else int(hint) / 1000


class Client:
    """Talks to one server, or to several in turn. Safe to use from many threads.

    Args:
        address: HOST:PORT, or several. Jobs also take turns among the addresses of a DNS name.
            shm:PATH is the --shared-memory socket of a server on this host.
        tls: True to verify the server with the system's authorities, or the files to use.
        token: a bearer token.
        token_file: a file that holds one. It is read for each call, so it can be rotated.
        retry: when to send a job again.
        stripes: the most connections, from 1 to 16, that an image of 8 MiB or more is spread over.
    """

    def __init__(
        self,
        address: str | Sequence[str] = "127.0.0.1:50051",
        *,
        tls: Tls | bool | None = None,
        token: str | None = None,
        token_file: str | PathLike[str] | None = None,
        retry: Retry = Retry(),  # noqa: B008 (it is frozen)
        stripes: int = 4,
    ) -> None:
        addresses = [address] if isinstance(address, str) else list(address)
        if not addresses:
            raise ValueError("no server address was given")
        if not 1 <= stripes <= _MOST_STRIPES:
            raise ValueError(f"stripes is {stripes}; it must be from 1 to {_MOST_STRIPES}")
        self._stripes = stripes
        if token is not None and token_file is not None:
            raise ValueError("give a token or a token file, not both")
        self._token, self._token_file, self._retry = token, token_file, retry
        self._metadata()
        security = Tls() if tls is True else tls or None
        self._endpoints = [_Endpoint(address, security) for address in addresses]
        self._turns = itertools.count(random.randrange(len(self._endpoints)))
        self._memory = SpareMemory()

    def close(self) -> None:
        """Closes the connections, and frees the memory that is kept for results."""
        self._memory.clear()
        for endpoint in self._endpoints:
            endpoint.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @overload
    def denoise(
        self, image: np.ndarray[Any, Any], **options: Unpack[JobOptions]
    ) -> NDArray[Any]: ...
    @overload
    def denoise(self, image: ImageT, **options: Unpack[JobOptions]) -> ImageT: ...
    def denoise(self, image: Any, **options: Unpack[JobOptions]) -> Any:
        """Denoises a NumPy array, torch tensor or nibabel image; JobOptions lists the options.

        Returns the same kind of object with the same shape, as float32 or complex64. The order of
        the input in memory does not change the result.

        Raises:
            ValueError, TypeError: the arguments do not fit together.
            StillvoxError: the server refused the job or could not be reached.
        """
        return next(iter(self.run(image, (), **options).maps.values()))

    def denoise_with_phase(
        self,
        magnitude: ImageT,
        phase: ImageT,
        *,
        phase_range: tuple[float, float] | None = None,
        **options: Unpack[JobOptions],
    ) -> tuple[ImageT, ImageT]:
        """Denoises the two as one complex image, and returns both, the phase in its own units.

        `phase_range` is one turn in those units, such as (-4096, 4096). Without it they are found
        from the phase's range and wraps, with a warning or a ValueError where that is ambiguous.
        """
        if options.get("out") is not None:
            raise TypeError("denoise_with_phase has two results, and takes no out")
        array, stored = _arrays.to_array(magnitude, "magnitude"), _arrays.to_array(phase, "phase")
        layout = layout_of(magnitude, array, options)
        refuse_phase(array, layout, options)
        order = _grids.find_reorientation(phase, magnitude, "phase")
        pair = PhasePair(array, order.apply(stored, array.ndim), phase, layout, phase_range)
        # A nibabel image keeps its geometry, by which masks and maps are oriented.
        image = _arrays.like(magnitude, pair.image) if _arrays.is_nibabel(magnitude) else pair.image
        result = self.run(image, ["denoised"], **options).maps["denoised"]
        size, angle = pair.split(_arrays.to_array(result, "result"))
        return _arrays.like(magnitude, size), _arrays.like(phase, order.undo(angle, stored.shape))

    @overload
    def run(
        self,
        image: np.ndarray[Any, Any],
        outputs: Sequence[str] = (),
        **options: Unpack[JobOptions],
    ) -> Result[NDArray[Any]]: ...
    @overload
    def run(
        self, image: ImageT, outputs: Sequence[str] = (), **options: Unpack[JobOptions]
    ) -> Result[ImageT]: ...
    def run(
        self, image: Any, outputs: Sequence[str] = (), **options: Unpack[JobOptions]
    ) -> Result[Any]:
        """Like `denoise`, but returns the named maps and the server's account of the job.

        A denoising model has "denoised", which is the default, "residual", "sigma" and "mask".
        """
        job = Job(image, [outputs] if isinstance(outputs, str) else outputs, options)
        stripes = self._stripes

        def try_once(this: _Try) -> Result[Any]:
            nonlocal stripes
            attempt = Attempt(job, this.number, options.get("progress"), self._memory)
            try:
                if this.endpoint.shares_memory:
                    method = f"/{_wire.SERVICE}/Denoise"
                    call = this.endpoint.open_socket(method, this.timeout, this.metadata)
                    return attempt.in_shared_memory(call)
                starters = [functools.partial(this.start_stream, i) for i in range(stripes)]
                return attempt.over_grpc(starters)
            finally:
                this.request_id = attempt.request_id
                # Something on the way may be what breaks stripes.
                if attempt.request_id is not None:
                    stripes = 1

        result = self._with_retries(try_once, options.get("timeout"))
        for warning in result.warnings:
            warnings.warn(f"about the image: {warning}", RuntimeWarning, stacklevel=2)
        return result

    def models(self, timeout: float | None = 30) -> list[ModelInfo]:
        """The models that jobs can name."""

        def try_once(this: _Try) -> bytes:
            method = f"/{_wire.SERVICE}/ListModels"
            return this.endpoint.ask(method, b"", this.timeout, this.metadata)

        reply = self._with_retries(try_once, timeout)
        return [
            ModelInfo(
                model.name,
                model.version,
                model.description,
                model.is_default,
                model.input_channels,
                tuple(model.outputs),
                model.estimates_sigma,
                model.supports_coils,
                model.supports_g_factor,
                model.supports_sigma_scale,
                model.supports_joint_frames,
            )
            for model in _wire.message_class("ListModelsResponse").FromString(reply).models
        ]

    def ready(self, timeout: float = 5) -> bool:
        """Whether any of the servers is ready for jobs. The timeout applies to each."""
        # These two wrappers have the encoding of grpc.health.v1's messages.
        request = wrappers_pb2.StringValue(value=_wire.SERVICE).SerializeToString()
        method = "/grpc.health.v1.Health/Check"
        for endpoint in self._endpoints:
            try:
                reply = endpoint.ask(method, request, _bounded(timeout), self._metadata())
            except (grpc.RpcError, StillvoxError):
                continue
            if wrappers_pb2.Int32Value.FromString(reply).value == 1:
                return True
        return False

    def _metadata(self) -> tuple[tuple[str, str], ...]:
        token = self._token if self._token_file is None else Path(self._token_file).read_text()
        if token is None:
            return ()
        token = token.strip()
        if not token or not all("!" <= letter <= "~" for letter in token):
            raise ValueError("the token must be one word of printable ASCII")
        return (("authorization", f"Bearer {token}"),)

    def _with_retries(self, try_once: Callable[[_Try], T], timeout: float | None) -> T:
        timeout = _bounded(timeout)
        deadline = None if timeout is None else time.monotonic() + timeout
        state = RetryState(self._retry, len(self._endpoints))
        first = next(self._turns)
        while True:
            index = (first + state.attempt) % len(self._endpoints)
            left = None if deadline is None else deadline - time.monotonic()
            # gRPC would start the call, and an answer could come before its timer fires.
            if left is not None and left <= 0:
                raise StillvoxError("DEADLINE_EXCEEDED", "the timeout has run out")
            this = _Try(self._endpoints[index], state.attempt, left, self._metadata())
            try:
                return try_once(this)
            except (grpc.RpcError, StillvoxError) as error:
                code, message, hint = _describe(error)
            request = "" if this.request_id is None else f", request {this.request_id}"
            message = f"{this.endpoint.address}{request}: {message}"
            wait = state.wait_after(code, accepted=this.request_id is not None, hint=hint)
            if wait is None:
                raise StillvoxError(code, message)
            if deadline is not None and time.monotonic() + wait >= deadline:
                raise StillvoxError(
                    "DEADLINE_EXCEEDED", f"the deadline leaves no time to retry after {message}"
                )
            time.sleep(wait)
