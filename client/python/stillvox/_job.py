"""One job as the protocol has it, and one attempt at running it."""

from __future__ import annotations

import dataclasses
import math
import numbers
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import xxhash

from stillvox import _arrays, _grids, _phase, _wire
from stillvox._arrays import VOXEL_TYPES, Array
from stillvox._types import JobOptions, Progress, Result, StillvoxError

_Request = _wire.message_class("DenoiseRequest")
_Response = _wire.message_class("DenoiseResponse")

_IMAGE, _SIGMA_MAP, _MASK, _G_FACTOR = 1, 2, 3, 4
_CHECKSUM_FIELDS = {
    _IMAGE: "image_checksum",
    _SIGMA_MAP: "sigma_map_checksum",
    _MASK: "mask_checksum",
    _G_FACTOR: "g_factor_checksum",
}
# The header's fields that the server must confirm, each with its number in the protocol's Control.
_CONTROLS = {"volume_sigmas": 1, "coils": 2, "g_factor": 3, "sigma_scale": 4, "frame_mode": 5}
_FRAME_MODES = {"separate": 0, "joint": 1}
_JOINT_IF_SUPPORTED = 2
_NOISE_MODELS = {"auto": 0, "gaussian": 1, "rician": 2}
_PRIORITIES = {"low": 1, "normal": 2, "urgent": 3}


def _choose(name: str, value: str, choices: dict[str, int]) -> int:
    if value not in choices:
        raise ValueError(f"{name} is {value!r}; it must be one of {', '.join(choices)}")
    return choices[value]


def _xyz(name: str, values: Sequence[float]) -> dict[str, float]:
    if len(values) > 3:
        raise ValueError(f"{name} is {tuple(values)}; give one value for each of x, y and z")
    return dict(zip("xyz", values, strict=False))


def _coils(coils: int | None) -> int | None:
    if coils is not None and not (isinstance(coils, numbers.Integral) and 1 <= coils <= 128):
        raise ValueError(f"coils is {coils!r}; it must be a whole number from 1 to 128")
    return coils


def layout_of(image: object, array: Array, options: JobOptions) -> _arrays.Layout:
    """The meaning of the axes of `image`, whose voxels are `array`."""
    if _arrays.is_tensor(image) and array.ndim > 3 and options.get("axes") is None:
        raise ValueError(
            f"the tensor has the shape {array.shape}; say which axes are x, y and z, "
            "for example axes=(-1, -2, -3) for [N, C, D, H, W]"
        )
    return _arrays.Layout(array.shape, options.get("axes"), options.get("channel_axis"))


def refuse_phase(array: Array, layout: _arrays.Layout, options: JobOptions) -> None:
    """Denoising a phase as if it were a magnitude would smear its wraps."""
    if not options.get("not_phase") and (sign := _phase.phase_sign(layout.to_wire(array))):
        raise ValueError(
            f"the image looks like a phase, by its {sign}, and denoising it alone would damage it; "
            "use denoise_with_phase(magnitude, phase), or not_phase=True if it is no phase"
        )


class Job:
    """A header and the arrays that follow it, checked as far as only the client can."""

    def __init__(self, image: object, outputs: Sequence[str], options: JobOptions) -> None:
        if unknown := options.keys() - JobOptions.__annotations__.keys():
            raise TypeError(
                f"unknown option {', '.join(sorted(unknown))}; "
                f"the options are {', '.join(JobOptions.__annotations__)}"
            )
        self.image = image
        array = _arrays.to_array(image, "image")
        self.layout = layout_of(image, array, options)
        refuse_phase(array, self.layout, options)
        spacing = options.get("spacing")
        if spacing is None:
            spacing = _arrays.spacing_of(image, self.layout.axes)
        header: dict[str, Any] = {
            "shape": self.layout.extents,
            "voxel_type": _arrays.voxel_type(array),
            "spacing": _xyz("spacing", spacing),
            "noise_model": _choose("noise", options.get("noise", "auto"), _NOISE_MODELS),
            "priority": _choose("priority", options.get("priority", "normal"), _PRIORITIES),
            "tile_offset": _xyz("tile_offset", options.get("tile_offset", ())),
            "outputs": [{"name": name} for name in outputs],
            "coils": _coils(options.get("coils")),
        }
        for name in ("model", "model_version", "strength", "intensity_scale", "raw", "request_id"):
            header[name] = options.get(name)
        if options.get("sigma_scale") != 1:
            header["sigma_scale"] = options.get("sigma_scale")

        if (frames := options.get("frames")) is not None:
            header["frame_mode"] = _choose("frames", frames, _FRAME_MODES)
        elif _arrays.is_nibabel(image) and array.ndim > 3:
            header["frame_mode"] = _JOINT_IF_SUPPORTED

        # The image goes last, so that the server can start on its first slices.
        self.inputs: list[tuple[int, Array, np.dtype[Any]]] = []
        self._add_mask(options.get("mask"), header)
        self._add_sigma(options.get("sigma"), header)
        self._add_g_factor(options.get("g_factor"), header)
        self.inputs.append((_IMAGE, self.layout.to_wire(array), VOXEL_TYPES[header["voxel_type"]]))
        self.header: bytes = _Request(header=header).SerializeToString()
        self.outputs = outputs
        self.controls = [name for name in _CONTROLS if header.get(name) is not None]
        if frames != "joint" and "frame_mode" in self.controls:
            self.controls.remove("frame_mode")

    def _add_mask(self, mask: object, header: dict[str, Any]) -> None:
        if isinstance(mask, str):
            header["mask_mode"] = _choose("mask", mask, {"auto": 2})
        elif mask is not None:
            header["mask_mode"] = 1
            values = _grids.oriented_array(mask, self.image, "mask")
            values = self.layout.companion_to_wire(values, "mask", per_volume=False)
            self.inputs.append((_MASK, (values != 0) & (values == values), np.dtype(bool)))

    def _add_sigma(self, sigma: object, header: dict[str, Any]) -> None:
        if sigma is None:
            return
        values = _grids.oriented_array(sigma, self.image, "sigma")
        if values.dtype.kind == "c":
            raise ValueError("sigma is complex; give the real level of each component")
        if values.ndim == 0:
            header["sigma"] = float(values)
        elif (each := self.layout.per_volume_to_wire(values)) is not None:
            header["volume_sigmas"] = {"values": each.astype(float).tolist()}
        elif values.ndim == 1 and len(self.layout.axes) > 1:
            raise ValueError(
                f"there are {len(values)} sigmas, but the image has the shape {self.layout.shape}; "
                "give one for each volume, shaped like the axes that are not space"
            )
        else:
            header["sigma_map"] = self._add_map(_SIGMA_MAP, values, "sigma map")

    def _add_g_factor(self, g_factor: object, header: dict[str, Any]) -> None:
        if g_factor is None:
            return
        if "sigma_map" in header:
            raise ValueError("give a sigma map or a g-factor, not both")
        values = _grids.oriented_array(g_factor, self.image, "g-factor")
        if values.dtype.kind == "c":
            raise ValueError("the g-factor is complex; give a real one")
        header["g_factor"] = self._add_map(_G_FACTOR, values, "g-factor")

    def _add_map(self, kind: int, values: Array, what: str) -> dict[str, bool]:
        """Returns the header's field that announces it."""
        values = self.layout.companion_to_wire(values, what, per_volume=True)
        self.inputs.append((kind, values, np.dtype("<f4")))
        return {"per_volume": math.prod(values.shape[:-3]) > 1}


def _broken(what: str) -> StillvoxError:
    return StillvoxError("INTERNAL", f"the server broke the protocol: {what}")


class _Download:
    """One output as it arrives."""

    def __init__(self, info: Any, layout: _arrays.Layout) -> None:  # noqa: ANN401
        shape = info.shape
        extents = {name: getattr(shape, name) for name in layout.extents}
        if info.voxel_type not in VOXEL_TYPES or extents != {
            **layout.extents,
            "channels": max(shape.channels, 1),
        }:
            raise _broken(f"it announced {info.name!r} as {extents} of type {info.voxel_type}")
        flat = np.empty(math.prod(extents.values()), VOXEL_TYPES[info.voxel_type])
        self.name: str = info.name
        self.array = layout.from_wire(flat, shape.channels)
        self.rest = flat.view(np.uint8)
        self.checksum = xxhash.xxh3_64()

    def add(self, data: memoryview) -> None:
        if len(data) > len(self.rest):
            raise _broken(f"it sent too many bytes of {self.name!r}")
        self.rest[: len(data)] = np.frombuffer(data, np.uint8)
        self.rest = self.rest[len(data) :]
        self.checksum.update(data)


class Attempt:
    """Both directions of one stream. gRPC draws `requests()` on a thread of its own."""

    def __init__(self, job: Job, number: int, report: Callable[[Progress], object] | None) -> None:
        self._job = job
        self._report = report
        self._progress = Progress(
            number, bytes_to_send=sum(array.size * dtype.itemsize for _, array, dtype in job.inputs)
        )
        self._answered = threading.Event()
        self._closed = False
        self._downloads: list[_Download] = []
        self._summary: Any = None
        self._joint = False
        self.request_id: str | None = None
        """Known once the job is accepted."""
        self.input_error: Exception | None = None

    def requests(self) -> Iterator[bytes]:
        """The messages to send."""
        yield self._job.header
        # Waiting costs one round trip, and makes a refusal cost no upload.
        self._answered.wait()
        checksums = {}
        try:
            for kind, array, dtype in self._job.inputs:
                checksum = xxhash.xxh3_64()
                for slab in _arrays.packed(array, dtype):
                    for start in range(0, len(slab), _wire.CHUNK_BYTES):
                        if self._closed:
                            return
                        data = slab[start : start + _wire.CHUNK_BYTES]
                        checksum.update(data)
                        self._progress.bytes_sent += len(data)
                        yield _wire.encode_chunk(kind, data)
                checksums[_CHECKSUM_FIELDS[kind]] = checksum.intdigest()
        except Exception as error:
            # gRPC would only log it. The short upload ends the call, and the caller raises it.
            self.input_error = error
            return
        yield _Request(trailer=checksums).SerializeToString()

    def close(self) -> None:
        """Lets the sending thread end."""
        self._closed = True
        self._answered.set()

    def receive(self, message: bytes) -> None:
        """Takes the server's next message."""
        progress = self._progress
        chunk = _wire.decode_chunk(message)
        if chunk is None:
            response = _Response.FromString(message)
            if response.HasField("accepted"):
                self._accept(response.accepted)
            elif response.HasField("chunk"):
                chunk = response.chunk.output, memoryview(response.chunk.data)
            elif response.HasField("progress"):
                progress.tiles_done = response.progress.tiles_done
                progress.tiles = response.progress.tiles
            elif response.HasField("summary"):
                self._summary = response.summary
                progress.tiles_done = progress.tiles = max(progress.tiles, 1)
        if chunk is not None:
            output, data = chunk
            if not 0 <= output < len(self._downloads):
                raise _broken(f"it sent a chunk of unannounced output {output}")
            self._downloads[output].add(data)
            progress.bytes_received += len(data)
        if self._report:
            self._report(dataclasses.replace(progress))

    def _accept(self, accepted: Any) -> None:  # noqa: ANN401
        names = [info.name for info in accepted.outputs]
        if self.request_id is not None or not names or names != (list(self._job.outputs) or names):
            raise _broken(f"it announced the outputs {names}")
        self.request_id = accepted.request_id
        for name in self._job.controls:
            if _CONTROLS[name] not in accepted.controls:
                raise StillvoxError(
                    "UNIMPLEMENTED",
                    f"this server is too old for {name} and would ignore it; upgrade the server",
                )
        self._joint = _CONTROLS["frame_mode"] in accepted.controls
        self._downloads = [_Download(info, self._job.layout) for info in accepted.outputs]
        self._progress.tiles = accepted.tiles
        self._progress.bytes_to_receive = sum(len(output.rest) for output in self._downloads)
        self._answered.set()

    def result(self) -> Result[Any]:
        """The verified result of a stream that has ended with OK."""
        summary = self._summary
        if summary is None or self.request_id is None:
            raise StillvoxError("DATA_LOSS", "the stream ended before the job's summary")
        checksums = [output.checksum.intdigest() for output in self._downloads]
        if any(len(output.rest) for output in self._downloads) or checksums != [*summary.checksums]:
            raise StillvoxError("DATA_LOSS", "the result does not match the server's checksum")
        stages = ("receive", "queue", "compute", "send", "total")
        return Result(
            maps={out.name: _arrays.like(self._job.image, out.array) for out in self._downloads},
            sigma=summary.sigma,
            sigma_estimated=summary.sigma_estimated,
            noise="rician" if summary.noise_model == _NOISE_MODELS["rician"] else "gaussian",
            non_finite_voxels=summary.non_finite_voxels,
            model=summary.model,
            model_version=summary.model_version,
            request_id=self.request_id,
            seconds={stage: getattr(summary.times, f"{stage}_seconds") for stage in stages},
            attempts=self._progress.attempt,
            frames="joint" if self._joint else "separate",
        )
