"""Clean cubes of anatomy: the scans as other subjects, contrasts and protocols might show them."""

import math
import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional

from stillvox_models.training.fields import Dice
from stillvox_models.training.phantoms import Painter
from stillvox_models.volumes import FOREGROUND, find_scans, read_scan

_LEAST_NOISE = 1.5e-3


def own_noise_of(voxels: Tensor) -> float:
    """The median size of the finest 3D Haar detail in the foreground, as a Gaussian's sigma."""
    detail = voxels.diff(dim=-3).diff(dim=-2).diff(dim=-1)[voxels[..., 1:, 1:, 1:] > 0.1]
    return float(detail.abs().median()) / 0.6745 / 8**0.5 if detail.numel() else 0.0


@dataclass
class Scan:
    # (z, y, x), with any thick slices along z.
    voxels: Tensor
    # The standard deviation of the noise that it already has.
    own_noise: float
    thick: bool
    # How often it is drawn, beside other scans.
    weight: float

    @classmethod
    def of(cls, voxels: Tensor) -> "Scan":
        # Headers are often wrong, so the slices are found where neighbours differ most.
        steps = [float(voxels.diff(dim=axis).abs().mean().nan_to_num(1)) for axis in range(3)]
        thick = max(steps) > 1.45 * min(steps)
        if thick:
            voxels = voxels.movedim(steps.index(max(steps)), 0).contiguous()
        # Thick slices hold little that is truly 3D.
        weight = float((voxels > FOREGROUND).sum()) ** (1 / 3) * (1 if thick else 2.5)
        return cls(voxels.clamp_min(0), own_noise_of(voxels), thick, weight)


def _warp(scan: Scan) -> Tensor:
    """Rotates and bends. Thick slices stay in their planes."""
    shape, device = scan.voxels.shape, scan.voxels.device
    free = torch.tensor([not scan.thick, 1.0, 1.0])
    spin = torch.randn(3, 3) * 0.25 * free * free[:, None]
    rotation = torch.matrix_exp(spin - spin.T).tolist()
    dice = Dice(3, (shape[0], shape[1], shape[2]), device)
    bends = dice.smooth(max(shape) // 6 + 1)[:, 0] * random.uniform(0, 0.012) * max(shape)
    z, y, x = (torch.arange(length, device=device) - (length - 1) / 2 for length in shape)
    grid = [
        (a * z[:, None, None] + b * y[:, None] + c * x + bend * moves) * (2 / length)
        for (a, b, c), bend, moves, length in zip(
            rotation, bends, free.tolist(), shape, strict=True
        )
    ]
    places = torch.stack(grid[::-1], -1)[None]
    return functional.grid_sample(scan.voxels[None, None], places, align_corners=False)[0, 0]


def _recolour(voxels: Tensor) -> Tensor:
    """Another contrast, by a random curve that need not rise. Air stays dark."""
    knots = sorted(random.uniform(0.12, 0.9) for _ in range(random.randint(2, 4)))
    places = [FOREGROUND, *(knot + 0.08 * i for i, knot in enumerate(knots))]
    levels = [random.uniform(0.1, 1) for _ in knots]
    if random.random() < 0.5:
        # Fluid is dark in most 3D scans, and bright in T2 and diffusion.
        levels = [1, *sorted((level * 0.45 for level in levels[1:]), reverse=True)]
    levels = [FOREGROUND, *(level / max(levels) for level in levels)]
    result = voxels.clamp_max(FOREGROUND)
    for i in range(len(knots)):
        width = places[i + 1] - places[i]
        result.add_(
            (voxels - places[i]).clamp_(0, width), alpha=(levels[i + 1] - levels[i]) / width
        )
    return result


def _sampler(length: int, side: int, step: float, kernel: str, device: torch.device) -> Tensor:
    """The (side, length) matrix that samples an axis every `step` voxels, wrapping at its ends.

    A mirror at the ends would teach the network to look for a second copy of each voxel.
    """
    room = max(length - side * step, 0)
    first = round((length - side * step) / 2 + room * random.triangular(-0.5, 0.5))
    places = first + step * torch.arange(side, device=device)
    offsets = places[:, None] - torch.arange(length, device=device)
    offsets = ((offsets + length / 2) % length - length / 2) / max(step, 1)
    if kernel == "slice":
        weights = ((0.5 - offsets.abs()) * max(step, 1) + 0.5).clamp(0, 1)
    elif kernel == "fourier":
        weights = offsets.sinc() * (offsets / 6).clamp(-1, 1).sinc()
    else:
        weights = (-0.5 * (offsets / random.uniform(0.45, 0.75)).square()).exp()
    return weights / weights.sum(1, keepdim=True)


class Anatomy:
    """Draws cubes of one side from a folder of scans, and makes some up."""

    def __init__(self, folder: Path, side: int, device: torch.device) -> None:
        self.side, self.device = side, device
        self.painter = Painter(side, device)
        with ThreadPoolExecutor(4) as pool:
            volumes = pool.map(read_scan, find_scans(folder))
            self.scans = [Scan.of(torch.from_numpy(volume).to(device)) for volume in volumes]

    def draw(self) -> tuple[Tensor, float]:
        """Returns (z, y, x) and its own noise, which is 0 only for a constant."""
        kind = random.random()
        if kind < 0.015:
            level = random.choice((0.0, random.uniform(0.1, 1)))
            return torch.full((self.side,) * 3, level, device=self.device), 0.0
        if kind < 0.115:
            steps = [random.choice((1, random.uniform(1, 3))), 1, 1]
            return self.resample(self.painter.phantom(), steps, ["slice"] * 3)[0], _LEAST_NOISE
        scan = random.choices(self.scans, [scan.weight for scan in self.scans])[0]
        if kind < 0.34:
            cube, gain = self.resample(scan.voxels, [1, 1, 1], ["slice"] * 3)
        else:
            cube, gain = self._vary(scan)
        if random.random() < 0.1:
            cube = cube.lerp(self.painter.add_detail(cube), (cube * 8 - 0.4).clamp(0, 1))
        return cube, max(scan.own_noise * gain, _LEAST_NOISE)

    def resample(
        self, voxels: Tensor, steps: list[float], kernels: list[str]
    ) -> tuple[Tensor, float]:
        """Also returns about the share of white noise's deviation that is left."""
        gain = 1.0
        for step, kernel in zip(steps, kernels, strict=True):
            matrix = _sampler(len(voxels), self.side, step, kernel, self.device)
            voxels = torch.tensordot(voxels, matrix, ([0], [1]))
            gain *= (0.8 if kernel == "smooth" else 1) / max(step, 1) ** 0.5
        return voxels.clamp_min(0), gain

    def _vary(self, scan: Scan) -> tuple[Tensor, float]:
        voxels, gain = scan.voxels, 1.0
        if random.random() < 0.5:
            voxels, gain = _warp(scan), 0.6
        if random.random() < 0.25:
            voxels, gain = _recolour(voxels), 1.5 * gain
        # No scan is made coarser than about 80 voxels across.
        coarsest = max(max(voxels.shape) / 80, 1.1)
        step = math.exp(random.uniform(math.log(0.7), math.log(coarsest)))
        kernel = "smooth" if random.random() < 0.3 else "fourier"
        steps = [step * math.exp(random.gauss(0, 0.08)) for _ in range(3)]
        kernels = [kernel] * 3
        if scan.thick:
            steps[0], kernels[0] = 1, "slice"
        else:
            voxels = voxels.permute(random.sample(range(3), 3))
            if random.random() < 0.3:
                steps[0], kernels[0] = random.uniform(max(step, 1), coarsest + 1.5), "slice"
        cube, left = self.resample(voxels, steps, kernels)
        return cube, gain * left
