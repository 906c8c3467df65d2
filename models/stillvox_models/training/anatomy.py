"""Clean cubes of anatomy: the scans as other subjects, contrasts and protocols might show them."""

import json
import math
import random
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from stillvox_models.adaptive.denoiser import AdaptiveDenoiser, pad_to_cells
from stillvox_models.layers import box_mean
from stillvox_models.training import artefacts
from stillvox_models.training.acquisition import is_accelerated
from stillvox_models.training.fields import Dice
from stillvox_models.training.phantoms import Painter
from stillvox_models.training.qa_phantoms import draw_qa_phantom
from stillvox_models.volumes import FOREGROUND, Volume

_LEAST_NOISE = 6e-4
# A quieter scan is not cleaned, and about this share of a cleaned one's noise is left.
_NOISY, _LEFT = 0.002, 0.25
# A single shot's noise is read too low, and what a cleaned copy kept would be learnt as anatomy.
_UNDERESTIMATE = 1.5
# The physiological noise of an echo-planar scan.
_SINGLE_SHOT = 0.035

# For any file's name, the keyword arguments of `Scan.of`.
Notes = dict[str, dict[str, float]]


def read_notes(folder: Path) -> Notes:
    path = folder / "training.json"
    notes: Notes = json.loads(path.read_bytes()) if path.exists() else {}
    return notes


def _haar_sigma(voxels: Tensor, lag: int) -> float:
    """The median size of the 3D Haar detail in the foreground, as a Gaussian's sigma."""
    detail = voxels.diff(dim=-3)
    detail = detail[..., lag:, :] - detail[..., :-lag, :]
    detail = (detail[..., lag:] - detail[..., :-lag])[voxels[..., 1:, lag:, lag:] > 0.1]
    return float(detail.abs().median()) / 0.6745 / 8**0.5 if detail.numel() else 0.0


def _without_air(voxels: Tensor) -> Tensor:
    """True air has no signal, and a magnitude's noise floor would pass for one."""
    local = box_mean(voxels[None, None], 3)[0, 0]
    air = local[(local > 0) & (local < 1.5 * FOREGROUND)]
    floor = 1.5 * float(air.median()) if air.numel() else 0.0
    return voxels * ((local - floor) / (floor + 0.005)).clamp(0, 1)


def _lengthen(voxels: Tensor) -> Tensor:
    """Stacks a thin scan on flipped copies, so that a patch that wraps holds no voxel twice."""
    axis = voxels.shape.index(min(voxels.shape))
    for other in {0, 1, 2} - {axis}:
        if voxels.shape[axis] < 48 <= voxels.shape[other]:
            voxels = torch.cat([voxels, voxels.flip(other)], axis)
    return voxels


class Cube(NamedTuple):
    # (z, y, x).
    voxels: Tensor
    own_noise: float = _LEAST_NOISE
    # The most noise that pulse and breath add to such an image, as a share of its signal.
    physiological: float = 0


@dataclass
class Scan:
    # (z, y, x), with any thick slices along z.
    voxels: Tensor
    without_air: Tensor
    # The standard deviation of the noise that it already has.
    own_noise: float
    thick: bool
    # How often it is drawn, beside other scans.
    weight: float
    physiological: float

    @classmethod
    def of(
        cls,
        voxels: Tensor,
        noise: float | None = None,
        weight: float = 1,
        physiological: float = 0.004,
    ) -> "Scan":
        # Headers are often wrong, so the slices are found where neighbours differ most.
        steps = [float(voxels.diff(dim=axis).abs().mean().nan_to_num(1)) for axis in range(3)]
        thick = max(steps) > 1.45 * min(steps)
        if thick:
            voxels = voxels.movedim(steps.index(max(steps)), 0).contiguous()
        # Thick slices hold little that is truly 3D.
        weight *= float((voxels > FOREGROUND).sum()) ** (1 / 3) * (1 if thick else 2.5)
        if noise is None:
            # An interpolated scan has little of its noise at the finest scale.
            finest, coarser = (_haar_sigma(voxels, lag) for lag in (1, 2))
            noise = 1.5 * finest if coarser > 1.7 * finest else finest
        voxels = _lengthen(voxels.clamp_min(0))
        return cls(voxels, _without_air(voxels), noise, thick, weight, physiological)

    @property
    def is_fine_and_quiet(self) -> bool:
        return not self.thick and min(self.voxels.shape) >= 135 and self.own_noise < 0.0066

    @torch.no_grad()
    def with_cleaned_copy(self, cleaner: AdaptiveDenoiser) -> list["Scan"]:
        """No real scan is both sharp and free of noise, and quiet examples need one that is."""
        if self.own_noise < _NOISY:
            return [self]
        z, y, x = self.voxels.shape
        image = pad_to_cells(self.voxels[None, None])
        sigma = cleaner(image, coils=1)[1].clamp_min(self.own_noise)
        sigma *= _UNDERESTIMATE if is_accelerated(torch.tensor(self.physiological)) else 1
        cleaned = cleaner(image, coils=1, sigma=sigma)[0][0, 0, :z, :y, :x].contiguous()
        noise = float(sigma[image > FOREGROUND].median())
        raw = replace(self, own_noise=noise, weight=self.weight / 2)
        airless = _without_air(cleaned)
        return [raw, replace(raw, voxels=cleaned, without_air=airless, own_noise=_LEFT * noise)]


def _warp(voxels: Tensor, thick: bool) -> Tensor:
    """Rotates and bends. Thick slices stay in their planes."""
    shape, device = voxels.shape, voxels.device
    free = torch.tensor([not thick, 1.0, 1.0])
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
    return functional.grid_sample(voxels[None, None], places, align_corners=False)[0, 0]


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
    elif kernel in ("fourier", "ringing"):
        lobes = random.choice((4, 8, 32)) if kernel == "fourier" else 128
        weights = offsets.sinc() * (offsets / lobes).clamp(-1, 1).sinc()
    else:
        weights = (-0.5 * (offsets / random.uniform(0.45, 0.75)).square()).exp()
    return weights / weights.sum(1, keepdim=True)


class Anatomy:
    """Draws cubes of one side from scans, and makes some up."""

    def __init__(
        self, scans: dict[str, Volume], side: int, device: torch.device, notes: Notes
    ) -> None:
        self.side, self.device = side, device
        self.painter = Painter(side, device)
        self.scans = [
            Scan.of(torch.from_numpy(volume).to(device), **notes.get(name, {}))
            for name, volume in scans.items()
        ]

    def add_cleaned_copies(self, cleaner: AdaptiveDenoiser) -> None:
        self.scans = [copy for scan in self.scans for copy in scan.with_cleaned_copy(cleaner)]

    def draw(self) -> Cube:
        """With some of the artefacts that repeat from scan to scan, and so are not noise."""
        cube = self._draw()
        voxels = cube.voxels
        if random.random() < (0.2 if cube.physiological else 0.5):
            voxels = artefacts.add_ghost(voxels)
        if random.random() < 0.12:
            voxels = artefacts.vary_slices(voxels)
        if not cube.physiological and cube.own_noise and random.random() < 0.9:
            voxels = artefacts.add_texture(voxels)
        return cube._replace(voxels=voxels)

    def _draw(self) -> Cube:
        kind = random.random()
        if kind < 0.01:
            level = random.choice((0.0, random.uniform(0.1, 1)))
            return Cube(torch.full((self.side,) * 3, level, device=self.device), 0)
        if kind < 0.1:
            return Cube(draw_qa_phantom(self.side, self.device), _LEAST_NOISE / 2)
        if kind < 0.145:
            steps = [random.choice((1, random.uniform(1, 3))), 1, 1]
            return Cube(self.resample(self.painter.phantom(), steps, ["slice"] * 3)[0])
        if kind < 0.2 and (fine := [scan for scan in self.scans if scan.is_fine_and_quiet]):
            return self._coarsen(random.choice(fine))
        scan = random.choices(self.scans, [scan.weight for scan in self.scans])[0]
        voxels = scan.without_air if random.random() < 0.7 else scan.voxels
        physiological = scan.physiological
        if kind < 0.44:
            cube, gain = self.resample(voxels, [1, 1, 1], ["slice"] * 3)
        else:
            cube, gain, is_coarse = self._vary(voxels, scan.thick)
            # Most coarse scans are single shots, and there are too few of those to learn from.
            if is_coarse and physiological and random.random() < 0.4:
                physiological = _SINGLE_SHOT
        if random.random() < 0.1:
            cube = cube.lerp(self.painter.add_detail(cube), (cube * 8 - 0.4).clamp(0, 1))
        return Cube(cube, max(scan.own_noise * gain, _LEAST_NOISE), physiological)

    def resample(
        self, voxels: Tensor, steps: list[float], kernels: list[str]
    ) -> tuple[Tensor, float]:
        """Also returns about the share of white noise's deviation that is left."""
        gain = 1.0
        for step, kernel in zip(steps, kernels, strict=True):
            matrix = _sampler(len(voxels), self.side, step, kernel, self.device)
            voxels = torch.tensordot(voxels, matrix, ([0], [1]))
            gain *= (0.8 if kernel == "smooth" else 1) / max(step, 1) ** 0.5
        return voxels.abs(), gain

    def _coarsen(self, scan: Scan) -> Cube:
        """Sharp anatomy at about 3 mm, which is as rough as noise and has next to none.

        Its edges ring far into the air, where the noise is then read.
        """
        voxels = _warp(scan.without_air, False) if random.random() < 0.5 else scan.without_air
        voxels = voxels.permute(random.sample(range(3), 3))
        cube, _ = self.resample(voxels, [random.uniform(2.2, 3.8)] * 3, ["ringing"] * 3)
        return Cube(cube, _LEAST_NOISE / 2, physiological=0.001)

    def _vary(self, voxels: Tensor, thick: bool) -> tuple[Tensor, float, bool]:
        """As `resample`, and whether the scan is now under 130 voxels across."""
        gain = 1.0
        if random.random() < 0.5:
            voxels, gain = _warp(voxels, thick), 0.6
        if random.random() < 0.25:
            voxels, gain = _recolour(voxels), 1.5 * gain
        # No scan is made coarser than about 60 voxels across.
        coarsest = max(max(voxels.shape) / 60, 1.1)
        step = 0.7 * (coarsest / 0.7) ** (random.random() ** 0.85)
        kernel = "smooth" if random.random() < 0.2 else "fourier"
        steps = [step * math.exp(random.gauss(0, 0.08)) for _ in range(3)]
        kernels = [kernel] * 3
        if thick:
            steps[0], kernels[0] = 1, "slice"
        else:
            voxels = voxels.permute(random.sample(range(3), 3))
            if random.random() < 0.3:
                steps[0], kernels[0] = random.uniform(max(step, 1), coarsest + 1.5), "slice"
        cube, left = self.resample(voxels, steps, kernels)
        return cube, gain * left, max(voxels.shape) < 130 * step
