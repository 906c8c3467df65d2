"""Which voxels of a tile carry noise, and whether they are magnitudes."""

import torch
from torch import Tensor
from torch.nn import functional

from stillvox_models.layers import box_mean

_VOLUME = (1, 2, 3, 4)


def local_range(image: Tensor, inside: Tensor) -> Tensor:
    """The largest less the smallest value among the 3x3x3 voxels around that are `inside`."""
    padded = (
        functional.pad(torch.where(inside, x, -torch.inf), (1,) * 6, value=-torch.inf)
        for x in (image, -image)
    )
    high, negated_low = (functional.max_pool3d(x, 3, 1) for x in padded)
    return high + negated_low


def find_live(image: Tensor, inside: Tensor, tolerance: Tensor | float = 0) -> Tensor:
    """Leaves out what has no noise: flat regions of any value, and zeros that have company.

    A region is flat if a 3x3x3 box of one value, cut to what is `inside`, covers it. That finds
    masked backgrounds and saturated plateaus, but not integers that are equal by chance.
    Values may stray by `tolerance` either way.
    """
    centres = inside & (local_range(image, inside) <= 2 * tolerance)
    zeros = inside & (image.abs() <= tolerance)
    flat = box_mean(centres.float(), 3) > 0
    return inside & ~flat & ~(zeros & (27 * box_mean(zeros.float(), 3) > 2.5))


def is_signed(image: Tensor, inside: Tensor, live: Tensor) -> Tensor:
    """Whether the noise is Gaussian rather than a magnitude's, as (n, 1, 1, 1, 1).

    Resampling leaves a few slightly negative voxels in a magnitude image. So only those count that
    are clearly negative beside their neighbours, and they must be many beside those near zero.
    """
    margin = local_range(image, inside) / 8
    negative = (live & (image < -margin)).sum(_VOLUME, keepdim=True)
    near_zero = (live & (image.abs() <= margin)).sum(_VOLUME, keepdim=True)
    return (negative >= 4) & (50 * negative > near_zero)
