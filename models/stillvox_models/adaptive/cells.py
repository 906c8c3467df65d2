"""Statistics of the cells of 4x4x4 voxels on which the noise is estimated."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from stillvox_models.layers import box_mean

CELL = 4
# Keeps a logarithm or a quotient finite where a cell holds nothing.
TINY = 1e-37
_VOLUME = (2, 3, 4)


def weighted_mean(values: Tensor, weights: Tensor) -> Tensor:
    """Of each item and channel, as (n, c, 1, 1, 1). It is 0 if there is no weight."""
    total = weights.sum(_VOLUME, keepdim=True).clamp_min(1e-20)
    return (values * weights).sum(_VOLUME, keepdim=True) / total


def live_mean(values: Tensor, coverage: Tensor) -> Tensor:
    """Each cell's mean over its live voxels. `values` is 0 at the others."""
    return functional.avg_pool3d(values, CELL) / coverage.clamp_min(CELL**-3)


class Cells(NamedTuple):
    # At each voxel: its value less the mean of the live ones around it.
    detail: Tensor
    # The rest is for each cell. The share of its voxels that are live:
    coverage: Tensor
    # The mean absolute value, and the mean over that, from -1 to 1:
    level: Tensor
    polarity: Tensor
    # The mean and the largest absolute detail:
    roughness: Tensor
    peak: Tensor

    @classmethod
    def of(cls, image: Tensor, live: Tensor) -> "Cells":
        """`image` is 0 wherever `live` is."""
        detail = (image - box_mean(image, 3) / box_mean(live, 3).clamp_min(1 / 27)) * live
        coverage = functional.avg_pool3d(live, CELL)
        level, size = live_mean(image.abs(), coverage), detail.abs()
        polarity = live_mean(image, coverage) / level.clamp_min(TINY)
        peak = functional.max_pool3d(size, CELL)
        return cls(detail, coverage, level, polarity, live_mean(size, coverage), peak)

    def tissue_weights(self, sigma: Tensor) -> Tensor:
        """High where a cell is bright beside both its sigma and its own roughness.

        Air therefore counts for little, whether it holds noise or a fitted map's wild values.
        """
        darkness = 8 * torch.maximum(sigma, self.roughness) / self.level.clamp_min(TINY)
        return self.coverage * (1 / (1 + darkness.clamp_max(1e3) ** 4) + 1e-3)
