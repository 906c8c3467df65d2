"""Turns clean patches into training examples, with the kinds of noise that scans have.

Nothing here reads a value on the host, and every patch takes every step, if only with a strength
of zero. A CUDA graph can therefore replay it.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from stillvox_models.layers import box_mean
from stillvox_models.training.fields import Dice, along, frequencies
from stillvox_models.training.patches import Bank
from stillvox_models.unet import BRICK
from stillvox_models.volumes import FOREGROUND

_SPACE = (2, 3, 4)
# Up to here a sigma is that of a usual clinical scan.
_LOW = 0.035


class Batch(NamedTuple):
    clean: Tensor
    noisy: Tensor
    live: Tensor
    # Where there is anatomy, which in a signed image may have any value.
    foreground: Tensor
    rician: Tensor
    # The noise that was added, and the noise that `clean` has of its own.
    sigma: Tensor
    own_noise: Tensor
    # The patches whose sigma must be estimated.
    blind: Tensor
    bricks: Tensor | None

    def split(self, patches: int) -> list["Batch"]:
        return [
            Batch._make(None if field is None else field[first : first + patches] for field in self)
            for first in range(0, len(self.clean), patches)
        ]


def _draw_window(dice: Dice, slice_axis: Tensor, twofold: Tensor) -> Tensor:
    """A reconstruction's filter in k-space: zero-filling, and an edge that may be soft or round."""
    in_plane = dice.chance(0.5) | (twofold & dice.chance(0.7))
    shared, alike = 1.05 - 0.6 * dice.uniform().square(), dice.chance(0.5)
    reaches = []
    for axis, frequency in enumerate(frequencies(dice.shape, dice.device)):
        kept = torch.where(twofold, 0.495, torch.where(alike, shared, dice.uniform(0.55, 1.2)))
        reaches.append(frequency.abs() * 2 / kept * ~(in_plane & (slice_axis == axis)))
    z, y, x = reaches
    reach = torch.where(dice.chance(0.25), z.hypot(y).hypot(x), z.maximum(y).maximum(x))
    sharp = dice.chance(0.3) | (twofold & dice.chance(0.6))
    softness = torch.where(sharp, 1e-3, dice.uniform(0.02, 0.15))
    window = ((1 - reach) / softness).sigmoid()
    return window / window[..., :1, :1, :1]


def _filter(volumes: Tensor, window: Tensor) -> Tensor:
    spectrum = torch.fft.rfftn(volumes, dim=_SPACE) * window
    filtered: Tensor = torch.fft.irfftn(spectrum, volumes.shape[2:], _SPACE)
    return filtered


def _draw_noise(dice: Dice, window: Tensor) -> tuple[Tensor, Tensor]:
    """Real and imaginary parts of unit deviation. The one is the other, moved far away."""
    real = _filter(dice.white(), window)
    real = real * real.square().mean(_SPACE, keepdim=True).rsqrt()
    return real, real.roll([length // 2 for length in dice.shape], _SPACE)


def _draw_level(dice: Dice, own_noise: Tensor) -> Tensor:
    """Near a scan's own noise the network would learn to keep noise."""
    least = torch.where(dice.chance(0.24), 0.003, _LOW).maximum(2 * own_noise)
    level = least * (0.26 / least) ** dice.uniform()
    # A constant must come back as it is. Anatomy this clean would teach the estimator to take a
    # real scan's noise for texture.
    return torch.where((own_noise == 0) & dice.chance(0.7), dice.log_uniform(3e-6, 4e-3), level)


def _draw_variation(dice: Dice, clean: Tensor, level: Tensor) -> Tensor:
    """Sigma's factor: a parallel reconstruction's, and less in air where a scanner quietens it."""
    slow = dice.smooth(96) * dice.uniform(0, 0.6)
    fast = dice.smooth(20) * dice.uniform(0, 0.25) * dice.chance(0.4)
    cells = functional.avg_pool3d(clean, 4)
    cells = torch.where(dice.chance(0.5), cells, functional.max_pool3d(cells, 3, 1, 1))
    body = (cells / dice.uniform(0.03, 0.12)).clamp_max(1).square()
    quietened = dice.uniform() < torch.where(level > _LOW, 0.3, 0.55)
    air = torch.where(quietened, dice.log_uniform(0.03, 0.7), 1)
    quiet: Tensor = functional.interpolate(air + (1 - air) * body, dice.shape, mode="trilinear")
    return ((slow + fast) * dice.chance(0.3)).exp() * quiet


def _draw_lesions(dice: Dice) -> Tensor:
    """In sigmas. Without them the network takes every faint spot for noise."""
    density = dice.log_uniform(1e-5, 1e-4) * dice.chance(0.4)
    luck = torch.rand(dice.count, 1, *dice.shape, device=dice.device)
    # Below the density, the same number is uniform again, and gives the contrast.
    seeds = torch.where(luck < density, 11 * luck / density.clamp_min(1e-9) - 5, 0)
    return 27 * box_mean(seeds + 1.5 * seeds.sign(), 3)


def _draw_sign(dice: Dice, signed: Tensor) -> tuple[Tensor, Tensor]:
    """A factor and an offset that make a magnitude one part of a complex image, or a signed map."""
    winding = dice.smooth(32) * dice.log_uniform(0.1, 3)
    turned, shifted = dice.chance(0.55), dice.chance(0.3)
    phase = torch.where(turned, dice.uniform(0, 2 * math.pi) + winding, math.pi * dice.chance(0.65))
    return (phase * signed).cos(), dice.uniform(-1, 0.5) * (signed & shifted)


def _draw_bricks(dice: Dice, clean: Tensor) -> Tensor:
    """The bricks that touch the anatomy, a random blob, or all: boolean (n, z, y, x)."""
    anatomy = clean - torch.where(dice.chance(0.35), -1, dice.uniform(0.03, 0.3))
    wanted = torch.where(dice.chance(0.75), anatomy, dice.smooth(40) + dice.uniform(-0.3, 0.7))
    padding = [side for length in dice.shape[::-1] for side in (0, -length % BRICK)]
    live = functional.max_pool3d(functional.pad(wanted, padding), BRICK)[:, 0] > 0
    for axis, length in enumerate(dice.shape, 1):
        live = live.repeat_interleave(BRICK, axis).narrow(axis, 0, length)
    return live.contiguous()


def _draw_live(dice: Dice, clean: Tensor) -> Tensor:
    """A zeroed background, and the padding that the server adds on the far faces."""
    live = box_mean(clean, 3) >= torch.where(dice.chance(0.15), dice.uniform(0.02, 0.2), -1)
    for axis, length in enumerate(dice.shape):
        padding = dice.uniform(1, 4).floor().clamp_max(3) * dice.chance(0.7 if length == 4 else 0.3)
        live &= along(torch.arange(length, device=dice.device)[None], axis) < length - padding
    return live.float()


def draw_batch(bank: Bank, dice: Dice, masked: bool) -> Batch:
    patches = bank.cut(dice)
    # Other contrasts, and a coil's shading.
    gamma = (dice.uniform(-0.3, 0.4) * dice.chance(0.6)).exp()
    clean = patches.voxels**gamma * (dice.smooth(64) * 0.15 * dice.chance(0.5)).exp()
    level = _draw_level(dice, patches.own_noise)
    sigma = level * _draw_variation(dice, clean, level)
    clean = (clean + _draw_lesions(dice) * level * (clean > FOREGROUND)).clamp_min(0)

    # Where the anatomy went through a filter, the noise may have too.
    kind = dice.uniform()
    window = _draw_window(dice, patches.slice_axis, twofold=kind < 0.11)
    correlated = kind < torch.where(level > _LOW, 0.18, 0.45)
    window = torch.where(kind < 0.45, window, 1)
    clean = _filter(clean, window)

    blind = dice.chance(0.4)
    # Grain stands for texture and for the noise of a reference: it is not the noise to remove.
    # No estimate can tell white grain from noise, so blind patches teach the UNet to allow for it.
    # Were it in most of them, the UNet would leave noise in smooth anatomy too.
    if_filtered, if_white = torch.where(correlated, 0.5, 0.65), torch.where(blind, 0.42, 0.18)
    grainy = (level > _LOW) & (dice.uniform() < torch.where(kind < 0.45, if_filtered, if_white))
    grain = grainy * dice.uniform(0.015, 0.05).minimum(level * torch.where(correlated, 0.55, 0.85))
    real, imaginary = _draw_noise(dice, window)
    clean = (clean + grain * real).hypot(grain * imaginary)
    foreground = clean > FOREGROUND
    own_noise = grain.hypot(patches.own_noise * foreground)

    real, imaginary = _draw_noise(dice, torch.where(correlated, window, 1))
    # Where thermal noise is low, pulse and breath add noise in proportion to the signal.
    restless = dice.uniform(0, 0.05) * (dice.chance(0.3) & (level < 0.025) & (level > 0.004))
    sigma = sigma.hypot(restless * clean)
    # Such a sigma would give the clean image away.
    blind = blind | (restless > 0)

    live = _draw_live(dice, clean)
    bricks = _draw_bricks(dice, clean) if masked else None
    if bricks is not None:
        live = live * bricks.unsqueeze(1)

    rician = dice.chance(0.47)
    factor, offset = _draw_sign(dice, ~rician & dice.chance(0.27))
    clean, own_noise = (clean * factor + offset) * live, own_noise * factor.abs()
    noisy = clean + sigma * real
    noisy = torch.where(rician, noisy.hypot(sigma * imaginary), noisy) * live
    return Batch(clean, noisy, live, foreground, rician.float(), sigma, own_noise, blind, bricks)
