"""A bank of clean cubes on the training device, and the patches that are cut from it."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from stillvox_models.training.anatomy import Anatomy
from stillvox_models.training.fields import Dice, along
from stillvox_models.volumes import FOREGROUND

_CELL = 4
_CENTRES = 256


@dataclass
class Patches:
    # (n, 1, z, y, x).
    voxels: Tensor
    # These are (n, 1, 1, 1, 1): the fields of each one's `Cube`, and the axis across its slices.
    own_noise: Tensor
    physiological: Tensor
    slice_axis: Tensor


class Bank:
    """Its tensors never move, so a CUDA graph that cuts patches sees each cube that is renewed."""

    def __init__(self, anatomy: Anatomy, size: int) -> None:
        self.anatomy, self.device = anatomy, anatomy.device
        self.cubes = torch.empty(size, *(anatomy.side,) * 3, device=self.device)
        self.own_noise, self.physiological = torch.empty(2, size, device=self.device)
        self.centres = torch.empty(size, _CENTRES, 3, dtype=torch.long, device=self.device)
        self.renewals = 0
        self.refill()

    def refill(self) -> None:
        for _ in self.cubes:
            self.renew()

    def renew(self) -> None:
        """Replaces the oldest cube."""
        slot = self.renewals % len(self.cubes)
        self.renewals += 1
        cube = self.anatomy.draw()
        self.cubes[slot] = cube.voxels
        self.own_noise[slot].fill_(cube.own_noise)
        self.physiological[slot].fill_(cube.physiological)
        # Most patches are centred on anatomy.
        tissue = functional.avg_pool3d((self.cubes[slot, None] > FOREGROUND).float(), _CELL)[0]
        cells = torch.multinomial(tissue.flatten() + 0.03, _CENTRES, replacement=True)
        for axis in range(3):
            self.centres[slot, :, axis] = cells // len(tissue) ** (2 - axis) % len(tissue) * _CELL

    def cut(self, dice: Dice) -> Patches:
        """Flips and orders the axes at random. Most keep their slices along z, as files do."""
        count, side, device = dice.count, self.anatomy.side, self.device
        slots = torch.randint(len(self.cubes), (count,), device=device)
        keys = torch.rand(count, 3, device=device)
        keys[:, 0] *= 0.4
        order = keys.argsort(1)
        centres = self.centres[slots, torch.randint(_CENTRES, (count,), device=device)]
        centres = centres.gather(1, order) + torch.randint(_CELL, (count, 3), device=device)
        strides = torch.where(order == 0, side**2, torch.where(order == 1, side, 1))
        index = slots.view(-1, 1, 1, 1, 1) * side**3
        for axis, length in enumerate(dice.shape):
            first = (centres[:, axis, None] - length // 2).clamp(0, side - length)
            steps = torch.arange(length, device=device)
            steps = torch.where(dice.chance(0.5).view(-1, 1), steps, length - 1 - steps)
            index = index + along((first + steps) * strides[:, axis, None], axis)
        numbers = self.own_noise[slots], self.physiological[slots], order.argmin(1)
        return Patches(self.cubes.take(index), *(x.view(-1, 1, 1, 1, 1) for x in numbers))
