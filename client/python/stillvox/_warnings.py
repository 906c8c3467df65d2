"""When a result should not be trusted unseen. The C++ library's warnings.cc gives the reasons."""

from __future__ import annotations

import math

import numpy as np

from stillvox._arrays import Array

_QUIET_SIGMA, _HIGH_FLOOR = 0.006, 0.15


def _bright_signal(image: Array) -> float:
    """The 99.5th percentile of a few thousand of the first volume's finite voxels, or 0."""
    volume = image[(0,) * (image.ndim - 3)]
    sample = volume.flat[:: (volume.size >> 12) | 1]
    sample = np.abs(sample[np.isfinite(sample)].astype(np.result_type(sample, np.float32)))
    rank = -1 - sample.size // 200
    return float(np.partition(sample, rank)[rank]) if sample.size else 0


def warnings_about(image: Array, sigma: float, coils: int, joint: bool) -> tuple[str, ...]:
    """`image` is indexed [..., z, y, x], and `sigma` was estimated from it."""
    if sigma <= 0 or not (bright := _bright_signal(image)):
        return ()
    sigma /= bright
    floor = sigma * math.sqrt(2 * max(coils - 1, 0))
    if floor > _HIGH_FLOOR:
        return (
            f"the noise floor of its {coils} coils, {floor:.0%} of its bright signal, was taken "
            "off with an estimated sigma, so signal near or below that may be biased by 3% to "
            "30%; give a sigma",
        )
    if sigma < _QUIET_SIGMA and not joint:
        return (
            f"its noise is only {100 * sigma:.2g}% of its bright signal, so denoising gains little "
            "and may remove fine detail; look at what was removed, or give a sigma",
        )
    return ()
