"""Phase images: how to know one, what its units are, and its way into a complex image and back.

client/formats/phase_check.cc and phase_range.cc apply the same rules, and give their reasons.
"""

from __future__ import annotations

import math
import warnings
from typing import Any, NamedTuple

import numpy as np

from stillvox import _arrays
from stillvox._arrays import Array


class PhaseRange(NamedTuple):
    """`low + period` is the same angle as `low`. No result lies above `top`."""

    low: float
    period: float
    top: float

    def holds(self, lowest: float, highest: float) -> bool:
        """Whether the values lie within it, but for rounding."""
        slack = 1e-3 * self.period
        return lowest >= self.low - slack and highest <= self.low + self.period + slack

    def filled_by(self, lowest: float, highest: float, share: float) -> bool:
        """Whether they also span that share of it."""
        return self.holds(lowest, highest) and highest - lowest >= share * self.period


# The first four are the ranges that no other kind of image fills.
_RANGES = [
    PhaseRange(-math.pi, math.tau, math.pi),
    PhaseRange(0, math.tau, math.tau),
    PhaseRange(-4096, 8192, 4094),
    PhaseRange(-1000 * math.pi, 1000 * math.tau, 1000 * math.pi),
    PhaseRange(0, 4096, 4095),
    PhaseRange(-2048, 4096, 2047),
    PhaseRange(-180, 360, 180),
    PhaseRange(0, 360, 360),
    PhaseRange(-32768, 65536, 32767),
    PhaseRange(0, 65536, 65535),
]


def _sample_lines(image: Array) -> list[Array]:
    """For each of the last three axes, lines along it from all over the array."""
    budget = min(max(image.size // 16, 1 << 14), 1 << 17)
    samples = []
    for axis in (-1, -2, -3):
        along = np.moveaxis(image, axis, -1)
        count, wanted = image.size // along.shape[-1], max(budget // along.shape[-1], 1)
        if along.shape[-1] < 6:
            continue
        picks = np.arange(count if count < 2 * wanted else wanted)
        if len(picks) < count:
            picks = (picks * 0.6180339887498949 % 1 * count).astype(int)
        samples.append(along[np.unravel_index(picks, along.shape[:-1])].astype(np.float32))
    return samples


def _wrap(turns: Array) -> Array:
    wrapped: Array = turns - np.rint(turns)
    return wrapped


def _has_wraps(samples: list[Array], lowest: float, highest: float, lopsided: bool) -> bool:
    found = []
    for lines in samples:
        jumps = np.flatnonzero(np.abs(lines[:, 3:-2] - lines[:, 2:-3]) > (highest - lowest) / 2)
        line, start = np.divmod(jumps, lines.shape[1] - 5)
        found.append(lines[line[:, None], start[:, None] + np.arange(6)])
    runs = np.concatenate(found).astype(float)
    runs = runs[((runs > lowest) & (runs <= highest)).all(1)]
    first, before, across, after, last = _wrap(np.diff(runs) / (highest - lowest)).T
    bend = _wrap(after - before)
    slope = _wrap(before + bend / 2)
    error = np.abs(_wrap(across - slope))
    roughness = np.abs([bend, _wrap(before - first), _wrap(last - after)]).max(0)
    sloped = (np.abs(slope) < 0.35) & (before != 0) & (after != 0)
    clipped = (runs[:, 1:5] == highest).any(1)
    dithered = (np.abs(np.diff(runs)) > (highest - lowest) / 2).sum(1) > 1
    allowance = np.where(dithered, 2, 1) * np.abs(bend) + 0.5 * np.abs(slope)
    for roughest in 0.04, 0.12:
        steady = sloped & (roughness < roughest) & ~(dithered & lopsided)
        wraps = steady & ~clipped & (error < 0.1)
        chance = (steady & (clipped | (error > 0.3))).sum() / 2
        enough = max(8, 1.5 * chance, chance + 6 * math.sqrt(1.5 * chance))
        near = steady & ~clipped & (error < 0.15)
        if wraps.sum() >= enough and error[near].sum() <= allowance[near].sum():
            return True
    return False


def phase_sign(image: Array) -> str | None:
    """What shows that an array indexed [..., z, y, x] is a phase: "wraps", "range" or nothing."""
    if image.dtype.kind in "bc":
        return None
    with np.errstate(all="ignore"):
        samples = _sample_lines(image)
        values = np.concatenate([np.empty(0, "f4"), *(lines.ravel() for lines in samples)])
        values = values[np.isfinite(values)]
        if not len(values) or (lowest := float(values.min())) == (highest := float(values.max())):
            return None
        rim = 0.02 * (highest - lowest)
        bottom = np.count_nonzero((values > lowest) & (values < lowest + rim))
        top = np.count_nonzero((values < highest) & (values > highest - rim))
        lopsided = bool(max(bottom, top) > 30 * (min(bottom, top) + 1))
        if _has_wraps(samples, lowest, highest, lopsided):
            return "wraps"
    if not any(known.filled_by(lowest, highest, 0.996) for known in _RANGES[:4]):
        return None
    dense = min(bottom, top) >= 20 and top > np.count_nonzero(values == highest)
    return "range" if dense else None


def _find_range(phase: Array, lowest: float, highest: float, original: object) -> PhaseRange:
    slope, intercept = _arrays.scaling_of(original)
    stored = [
        PhaseRange(slope * low + intercept, slope * period, slope * top + intercept)
        for low, period, top in (_RANGES if slope > 0 and (slope, intercept) != (1, 0) else [])
    ]
    for known in _RANGES + stored:
        if known.filled_by(lowest, highest, 0.98):
            return known
    if phase_sign(phase) == "wraps":
        return PhaseRange(lowest, highest - lowest, highest)
    usual = [_RANGES[0], _RANGES[1], *stored[:2]]
    if highest - lowest > math.tau and np.array_equal(phase, np.rint(phase), equal_nan=True):
        usual = [_RANGES[4], _RANGES[2]]
    elif stored and highest - lowest < 0.1:
        usual = stored[:2] + _RANGES[:2]
    spans = f"the phase spans {lowest:g} to {highest:g}"
    for known in usual:
        if known.holds(lowest, highest):
            warnings.warn(
                f"{spans} and has no wraps, so its units are ambiguous; one turn is taken to be "
                f"{known.low:g} to {known.low + known.period:g}. Say otherwise with phase_range",
                stacklevel=4,
            )
            return known
    raise ValueError(
        f"{spans} and has no wraps, so its units are ambiguous; give one turn as "
        "phase_range=(low, high), for example (-math.pi, math.pi)"
    )


class PhasePair:
    """A magnitude and its phase as one complex image."""

    def __init__(
        self,
        magnitude: Array,
        phase: Array,
        original: object,
        layout: _arrays.Layout,
        turn: tuple[float, float] | None,
    ) -> None:
        """`phase` holds the voxels of `original` in the magnitude's orientation."""
        if np.iscomplexobj(magnitude) or np.iscomplexobj(phase):
            raise ValueError("the magnitude and the phase must be real; denoise a complex image")
        if phase.shape != magnitude.shape:
            raise ValueError(
                f"the phase has the shape {phase.shape}, but the magnitude has {magnitude.shape}"
            )
        if 4 * np.count_nonzero(magnitude < 0) > np.count_nonzero(magnitude):
            raise ValueError("much of the magnitude is negative; pass the magnitude first")
        self._magnitude, self._phase = magnitude.astype(np.float32), phase.astype(np.float32)
        finite = self._phase[np.isfinite(self._phase)]
        lowest, highest = (float(finite.min()), float(finite.max())) if len(finite) else (0, 0)
        if turn is None:
            found = _find_range(layout.to_wire(self._phase), lowest, highest, original)
        elif len(turn) == 2 and -math.inf < turn[0] < turn[1] < math.inf:
            found = PhaseRange(turn[0], turn[1] - turn[0], turn[1])
        else:
            raise ValueError(f"phase_range is {turn}; give the low and high ends of one turn")
        self._range, self._wrapped = found, found.holds(lowest, highest)
        with np.errstate(invalid="ignore"):
            self.image: Array = self._magnitude * np.exp(1j * math.tau / found.period * self._phase)

    def split(self, result: Array) -> tuple[Any, Any]:
        """The magnitude and phase of a result. A voxel that has not changed keeps its bits."""
        low, period, top = self._range
        with np.errstate(invalid="ignore"):
            change = np.angle(result.astype(complex) * self.image.conj())
            phase = self._phase + change * (period / math.tau)
            if self._wrapped:
                phase = low + (phase - low) % period
                phase = np.where(phase > (top + low + period) / 2, low, np.minimum(phase, top))
        kept = (result == self.image) | ~np.isfinite(self.image)
        return (
            np.where(kept, self._magnitude, np.copysign(np.abs(result), self._magnitude)),
            np.where(kept | (change == 0), self._phase, phase.astype(np.float32)),
        )
