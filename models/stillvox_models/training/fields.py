"""Random numbers and random fields, made on the device so that a CUDA graph can replay them."""

import math
import random
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

Shape = tuple[int, int, int]


def log_uniform(low: float, high: float) -> float:
    """One number, on the host."""
    return math.exp(random.uniform(math.log(low), math.log(high)))


def along(values: Tensor, axis: int) -> Tensor:
    """Views (n, length) as (n, 1, z, y, x), with its length on one of the three spatial axes."""
    return values.view(len(values), 1, *(-1 if other == axis else 1 for other in range(3)))


def frequencies(shape: Shape, device: torch.device) -> list[Tensor]:
    """For each axis of `rfftn`'s result, in cycles a voxel and as (1, 1, z, y, x)."""
    full = [torch.fft.fftfreq(length, device=device) for length in shape[:2]]
    halved = torch.fft.rfftfreq(shape[2], device=device)
    return [along(values[None], axis) for axis, values in enumerate([*full, halved])]


@dataclass(frozen=True)
class Dice:
    """Draws for each patch of a batch. A number comes as (n, 1, 1, 1, 1)."""

    count: int
    shape: Shape
    device: torch.device

    def uniform(self, low: float = 0, high: float = 1) -> Tensor:
        return torch.empty(self.count, 1, 1, 1, 1, device=self.device).uniform_(low, high)

    def log_uniform(self, low: float, high: float) -> Tensor:
        return self.uniform(math.log(low), math.log(high)).exp()

    def chance(self, share: float) -> Tensor:
        return self.uniform() < share

    def white(self) -> Tensor:
        return torch.randn(self.count, 1, *self.shape, device=self.device)

    def smooth(self, spacing: int) -> Tensor:
        """A field that is linear between normal values, about `spacing` voxels apart."""
        knots = [1 + math.ceil(length / spacing) for length in self.shape]
        # The knots of a thin axis are as far apart as any, so the field hardly changes along it.
        knots = [1 if 4 * n < spacing else k for n, k in zip(self.shape, knots, strict=True)]
        coarse = torch.randn(self.count, 1, *knots, device=self.device)
        field: Tensor = functional.interpolate(
            coarse, self.shape, mode="trilinear", align_corners=True
        )
        return field
