"""The values that go into and come out of a Client."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from os import PathLike
from typing import Generic, Literal, TypedDict, TypeVar

ImageT = TypeVar("ImageT")


class StillvoxError(RuntimeError):
    """A call failed. `code` is the name of its gRPC status, such as "UNAVAILABLE"."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message

    def __str__(self) -> str:
        return f"{self.message} ({self.code})"


@dataclass(frozen=True)
class Tls:
    """Paths of PEM files. Without `ca`, the system's authorities verify the server."""

    ca: str | PathLike[str] | None = None
    cert: str | PathLike[str] | None = None
    """With `key`, this client's identity for mutual TLS."""
    key: str | PathLike[str] | None = None
    server_name: str | None = None
    """The name to expect in the certificate, if not the address's."""


@dataclass(frozen=True)
class Retry:
    """When to send a job again: the server was busy, unreachable or lost, or a checksum failed."""

    max_attempts: int = 30
    """Attempts of every kind. 1 turns retries off."""
    max_runs: int = 3
    """Attempts that a server accepted. This stops one volume from taking down every replica."""
    unreachable_timeout: float = 2.0
    """Seconds to go on while no server accepts the job or says when to come back."""
    initial_backoff: float = 0.1
    max_backoff: float = 5.0


@dataclass
class Progress:
    """The state of the current attempt. A retry starts again from zero."""

    attempt: int = 1
    bytes_sent: int = 0
    bytes_to_send: int = 0
    tiles_done: int = 0
    tiles: int = 0
    bytes_received: int = 0
    bytes_to_receive: int = 0

    @property
    def fraction(self) -> float:
        """From 0 to 1, for a progress bar."""
        return (
            self.bytes_sent / max(self.bytes_to_send, 1)
            + 8 * self.tiles_done / max(self.tiles, 1)
            + self.bytes_received / max(self.bytes_to_receive, 1)
        ) / 10


class JobOptions(TypedDict, total=False):
    """The keyword arguments of `Client.denoise` and `Client.run`."""

    sigma: object
    """The noise's standard deviation in each real component, in the image's units: a number, a
    sequence with one for each volume, or a map with the shape of the image or of one volume. By
    default the server estimates it."""
    sigma_scale: float
    """Multiplies the given or estimated sigma: from 0.01 to 100."""
    g_factor: object
    """How the noise's level varies in space, shaped like a map of sigma. The level is this times
    the given sigma, or times a factor that the server estimates."""
    coils: int | None
    """The image is the root sum of squares of this many coils' images, from 1 to 128. Sigma is then
    that of each coil's real part."""
    frames: Literal["joint", "separate"]
    """Whether the volumes are one scan, which is denoised as a whole. By default those of a nibabel
    image are, if the model supports it, and those of an array or tensor are not."""
    not_phase: bool
    """Denoises an image even if it looks like a phase."""
    noise: Literal["auto", "gaussian", "rician"]
    """"auto" is Rician unless the image is complex or signed."""
    mask: object
    """One volume that is non-zero where voxels are to be denoised, or "auto"."""
    strength: float
    """From 0 (the input) to 1 (the default)."""
    axes: Sequence[int] | None
    """The axes that are x, y and z; by default the first three. The others count volumes."""
    channel_axis: int | None
    """The axis whose entries a model with several input channels takes together."""
    spacing: Sequence[float] | None
    """Millimetres along x, y and z. A nibabel image supplies its own."""
    model: str
    model_version: int
    priority: Literal["low", "normal", "urgent"]
    raw: bool
    """Applies the model as a plain denoiser of Gaussian noise, for plug-and-play. Needs sigma."""
    intensity_scale: float
    """The intensity of bright tissue; by default the server finds it."""
    tile_offset: Sequence[int]
    """Moves the cuts between tiles along x, y and z."""
    request_id: str
    """Names the job in the server's log."""
    out: object
    """A NumPy array with the shape and type of the result, or of the first map, which is written
    into it. After an error its contents mean nothing."""
    timeout: float | None
    """Seconds for the whole call, retries included. None and infinity set no limit."""
    progress: Callable[[Progress], object] | None
    """Called on the caller's thread. An exception from it cancels the job."""


@dataclass(frozen=True)
class Result(Generic[ImageT]):
    """The maps of one job, by name, and the server's account of it."""

    maps: Mapping[str, ImageT]
    sigma: float
    """The mean, if it varies."""
    sigma_estimated: bool
    noise: Literal["gaussian", "rician"]
    non_finite_voxels: int
    """NaN and infinite voxels, which were left as they were."""
    model: str
    model_version: int
    request_id: str
    seconds: Mapping[str, float]
    """The server's time to "receive", "queue", "compute" and "send", and its "total"."""
    attempts: int
    frames: Literal["joint", "separate"] = "separate"
    """Whether the volumes were denoised as one scan."""
    connections: int = 1
    """Those that carried the job."""
    warnings: tuple[str, ...] = ()
    """Why the result may be worse than the input, or biased. Each was also a RuntimeWarning."""


@dataclass(frozen=True)
class ModelInfo:
    """One version of a model."""

    name: str
    version: int
    description: str
    is_default: bool
    input_channels: int
    outputs: tuple[str, ...]
    estimates_sigma: bool
    supports_coils: bool = False
    supports_g_factor: bool = False
    supports_sigma_scale: bool = False
    """Of an estimated sigma; a given one can always be scaled."""
    supports_joint_frames: bool = False
