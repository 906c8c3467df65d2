"""A smooth estimate of a complex image's phase, however fast that winds or jumps between slices.

Neighbours are averaged after each is turned by the usual phase step between the two. That step is
a mean over a square across the step's axis, so it follows a ramp as well as a jump at one plane.
"""

import torch
from torch import Tensor
from torch.nn import functional

_SQUARE = 7
_REPEATS = 2
# A mean step shorter than this is mostly noise, and the neighbour then counts for less.
_WEAK_STEP = 0.02


def _shifted(values: Tensor, axis: int, by: int) -> Tensor:
    """Each voxel gets the value `by` (1 or -1) further along the axis, or 0 past the end."""
    return functional.pad(values, [0, 0] * (4 - axis) + [-by, by])


def _mean_across(values: Tensor, axis: int) -> Tensor:
    parts = torch.cat([values.real, values.imag], 1)
    for other in {2, 3, 4} - {axis}:
        window = [_SQUARE if a == other else 1 for a in (2, 3, 4)]
        padded = functional.pad(parts, [0, 0] * (4 - other) + [_SQUARE // 2] * 2)
        parts = functional.avg_pool3d(padded, window, 1)
    return torch.complex(*parts.chunk(2, 1))


def smooth_phasors(phasors: Tensor, live: Tensor) -> Tensor:
    """`phasors` is complex (n, 1, z, y, x), at most 1 long, and 0 wherever `live` is."""
    result = phasors
    for axis in 4, 3, 2:
        step = _mean_across(_shifted(phasors, axis, 1) * phasors.conj(), axis)
        step = step * (step.abs().square() + _WEAK_STEP**2).rsqrt()
        share = live / (1 + _shifted(live, axis, 1) + _shifted(live, axis, -1))
        for _ in range(_REPEATS):
            ahead, behind = (
                _shifted(result, axis, 1) * step.conj(),
                _shifted(result * step, axis, -1),
            )
            result = (result + ahead + behind) * share
    return result
