"""One job as the protocol has it."""

from __future__ import annotations

import functools
import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from stillvox import _arrays, _grids, _phase, _wire
from stillvox._arrays import VOXEL_TYPES, Array
from stillvox._transfers import G_FACTOR, IMAGE, MASK, SIGMA_MAP, Input
from stillvox._types import JobOptions
from stillvox._warnings import warnings_about

_Request = _wire.message_class("DenoiseRequest")

# The header's fields that the server must confirm, each with its number in the protocol's Control.
CONTROLS = {"volume_sigmas": 1, "coils": 2, "g_factor": 3, "sigma_scale": 4, "frame_mode": 5}
_FRAME_MODES = {"separate": 0, "joint": 1}
_JOINT_IF_SUPPORTED = 2
NOISE_MODELS = {"auto": 0, "gaussian": 1, "rician": 2}
_PRIORITIES = {"low": 1, "normal": 2, "urgent": 3}
_LEAST_VOXELS_CHECKED_LATE = 1 << 21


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
        self.finish_checks: Callable[[], None] = functools.cache(
            functools.partial(refuse_phase, array, self.layout, options)
        )
        """For a large image this takes half as long as a GPU, so it runs while the server works."""
        if array.size < _LEAST_VOXELS_CHECKED_LATE:
            self.finish_checks()
        spacing = options.get("spacing")
        if spacing is None:
            spacing = _arrays.spacing_of(image, self.layout.axes)
        header: dict[str, Any] = {
            "shape": self.layout.extents,
            "voxel_type": _arrays.voxel_type(array),
            "spacing": _xyz("spacing", spacing),
            "noise_model": _choose("noise", options.get("noise", "auto"), NOISE_MODELS),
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
        self.inputs: list[Input] = []
        self._add_mask(options.get("mask"), header)
        self._add_sigma(options.get("sigma"), header)
        self._add_g_factor(options.get("g_factor"), header)
        self.inputs.append(
            Input(IMAGE, self.layout.to_wire(array), VOXEL_TYPES[header["voxel_type"]])
        )
        self._request = _Request(header=header)
        self.out = self._check_out(options.get("out"))
        self.outputs = outputs
        self.controls = [name for name in CONTROLS if header.get(name) is not None]
        if frames != "joint" and "frame_mode" in self.controls:
            self.controls.remove("frame_mode")

    def header(self, stripe_chunk_bytes: int = 0) -> bytes:
        """The first message."""
        self._request.header.stripe_chunk_bytes = stripe_chunk_bytes
        return bytes(self._request.SerializeToString())

    def warnings(self, estimated_sigma: float, joint: bool) -> tuple[str, ...]:
        """What the user should know about the result."""
        image, coils = self.inputs[-1].array, self._request.header.coils
        return warnings_about(image, estimated_sigma, coils, joint)

    def _check_out(self, out: object) -> Array | None:
        if out is None:
            return None
        if not isinstance(out, np.ndarray) or not out.flags.writeable:
            raise TypeError("out must be a NumPy array that can be written to")
        # A retry sends the inputs again, so no result may be written over them.
        if any(np.may_share_memory(out, one.array) for one in self.inputs):
            raise ValueError("out overlaps one of the job's inputs; give it memory of its own")
        return out

    def _add_mask(self, mask: object, header: dict[str, Any]) -> None:
        if isinstance(mask, str):
            header["mask_mode"] = _choose("mask", mask, {"auto": 2})
        elif mask is not None:
            header["mask_mode"] = 1
            values = _grids.oriented_array(mask, self.image, "mask")
            values = self.layout.companion_to_wire(values, "mask", per_volume=False)
            self.inputs.append(Input(MASK, (values != 0) & (values == values), np.dtype(bool)))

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
            header["sigma_map"] = self._add_map(SIGMA_MAP, values, "sigma map")

    def _add_g_factor(self, g_factor: object, header: dict[str, Any]) -> None:
        if g_factor is None:
            return
        if "sigma_map" in header:
            raise ValueError("give a sigma map or a g-factor, not both")
        values = _grids.oriented_array(g_factor, self.image, "g-factor")
        if values.dtype.kind == "c":
            raise ValueError("the g-factor is complex; give a real one")
        header["g_factor"] = self._add_map(G_FACTOR, values, "g-factor")

    def _add_map(self, kind: int, values: Array, what: str) -> dict[str, bool]:
        """Returns the header's field that announces it."""
        values = self.layout.companion_to_wire(values, what, per_volume=True)
        self.inputs.append(Input(kind, values, np.dtype("<f4")))
        return {"per_volume": math.prod(values.shape[:-3]) > 1}
