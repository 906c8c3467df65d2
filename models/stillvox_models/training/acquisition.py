"""The noise of an acquisition: its window in k-space, its level, and its variation in space."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from stillvox_models.adaptive.noise_estimator import LAGS
from stillvox_models.layers import box_mean
from stillvox_models.training.fields import Dice, along

SPACE = (2, 3, 4)
# Up to here a sigma is that of a usual clinical scan.
LOW = 0.035


def _frequencies(dice: Dice) -> list[Tensor]:
    return [
        along(torch.fft.fftfreq(length, device=dice.device)[None], axis)
        for axis, length in enumerate(dice.shape)
    ]


def _draw_zero_filling(dice: Dice) -> Tensor:
    """The share of an axis of k-space that was acquired."""
    kind = dice.uniform()
    kept = torch.where(kind < 0.66, 0.495, dice.log_uniform(0.45, 0.95))
    kept = torch.where(kind > 0.9, dice.uniform(0.235, 0.45), kept)
    return torch.where(kind < 0.5, 1.01, kept)


def draw_window(dice: Dice, slice_axis: Tensor) -> Tensor:
    """Zero filling, partial Fourier and a filter, in any combination, for `fftn`'s result."""
    in_plane, alike = dice.chance(0.65), dice.chance(0.75)
    shared_kept = _draw_zero_filling(dice)
    tapered, shared_taper = dice.chance(0.5), dice.uniform()
    window = torch.ones(dice.count, 1, 1, 1, 1, device=dice.device)
    reaches = []
    for axis, frequency in enumerate(_frequencies(dice)):
        encoded = ~(in_plane & (slice_axis == axis)) & (dice.shape[axis] > 4)
        own = ~alike | (slice_axis == axis)
        kept = torch.where(own & dice.chance(0.7), _draw_zero_filling(dice), shared_kept)
        # From -1 to 1 over what was acquired.
        reach = 2 * frequency / kept * encoded
        fraction = torch.where(dice.chance(0.22), dice.uniform(0.6, 0.9), 1e3)
        # Some reconstructions sharpen a little.
        taper = 4 * torch.where(dice.chance(0.4), dice.uniform(), shared_taper) ** 2.5 - 0.25
        window = window * (reach > 1 - 2 * fraction) * (-taper * tapered * reach.square()).exp()
        reaches.append(reach.abs())
    z, y, x = reaches
    reach = torch.where(dice.chance(0.15), z.hypot(y).hypot(x), z.maximum(y).maximum(x))
    softness = torch.where(dice.chance(0.6), 1e-4, dice.uniform(0.02, 0.15))
    window = window * ((1 - reach) / softness).sigmoid()
    return window / window[..., :1, :1, :1]


def reconstruct(volumes: Tensor, window: Tensor) -> Tensor:
    """Complex, since a partial-Fourier window is not symmetric."""
    result: Tensor = torch.fft.ifftn(torch.fft.fftn(volumes, dim=SPACE) * window, dim=SPACE)
    return result


def draw_noise(dice: Dice, window: Tensor) -> Tensor:
    """Complex, with unit deviation in each part."""
    spectrum = torch.complex(dice.white(), dice.white())
    spectrum = spectrum * (window * window.square().mean(SPACE, keepdim=True).rsqrt())
    noise: Tensor = torch.fft.ifftn(spectrum, dim=SPACE, norm="ortho")
    return noise


def autocorrelation_of(window: Tensor, dice: Dice) -> Tensor:
    """Of either part of the noise, and so of a bright magnitude's, as (n, 3 * LAGS)."""
    power, columns = window.square(), []
    for axis, frequency in enumerate(_frequencies(dice)):
        marginal = power.sum([other for other in SPACE if other != axis + 2], keepdim=True)
        for lag in range(1, LAGS + 1):
            # No lag can be read off a slice or two.
            turn = (2 * math.pi * lag * frequency).cos() * (dice.shape[axis] > 4)
            columns.append((marginal * turn).sum(SPACE) / marginal.sum(SPACE))
    return torch.cat(columns, 1)


def draw_level(dice: Dice, own_noise: Tensor) -> Tensor:
    """Near a scan's own noise the network would learn to keep noise."""
    quiet = dice.uniform() < torch.where(own_noise < 4e-4, 0.8, (own_noise < 0.005) * 0.33 + 0.09)
    least = torch.where(quiet, 0.0012, LOW).maximum(3 * own_noise)
    most = torch.where(quiet, LOW, torch.where(dice.chance(0.08), 0.6, 0.2)).maximum(1.5 * least)
    return least * (most / least) ** dice.uniform()


def is_accelerated(physiological: Tensor) -> Tensor:
    """Scans with much physiological noise are single shots, nearly all with parallel imaging."""
    return physiological > 0.01


def draw_sigma(dice: Dice, clean: Tensor, level: Tensor, physiological: Tensor) -> Tensor:
    """A g-factor and an intensity correction, which are both highest deep in the body.

    Where thermal noise is low, pulse and breath add noise in proportion to the signal.
    """
    accelerated = is_accelerated(physiological) & (level <= LOW)
    varies = dice.uniform() < torch.where(level > LOW, 0.24, 0.6) + 0.35 * accelerated
    slow = dice.smooth(96) * dice.uniform(0, 0.5)
    fast = dice.smooth(20) * dice.uniform(0, 0.25) * dice.chance(0.5)
    cells = functional.avg_pool3d(clean, 4)
    both = torch.cat([(10 * cells).clamp(0, 1), torch.ones_like(cells)], 1)
    body, whole = box_mean(box_mean(both, 5), 5).chunk(2, 1)
    deepens = varies & (dice.uniform() < 0.4 + 0.45 * accelerated)
    depth = 1 + dice.uniform(0, 1.5) * (1 + 0.6 * accelerated) * deepens * (body / whole).square()
    restless = dice.uniform() * physiological * (dice.chance(0.7) & (level < 0.025))
    coarse = (level * depth / depth.mean(SPACE, keepdim=True)).hypot(restless * cells)
    sigma: Tensor = functional.interpolate(coarse, dice.shape, mode="trilinear")
    return sigma * ((slow + fast) * varies).exp()


def draw_other_coils(dice: Dice, coils: Tensor, noise: Tensor) -> Tensor:
    """What all coils but one add to the sum of squares, in units of sigma squared.

    That is a chi-squared field. It is Wilson and Hilferty's cube of a normal one, which is the
    first coil's noise moved far away.
    """
    freedom = 2 * (coils - 1).clamp_min(0)
    spread = 2 / (9 * freedom.clamp_min(1))
    normal = noise.imag.roll([length // 2 for length in dice.shape], SPACE)
    return freedom * (1 - spread + normal * spread.sqrt()).clamp_min(0) ** 3


def draw_phase(dice: Dice, clean: Tensor, slice_axis: Tensor) -> Tensor:
    """Field maps, tissue's own phase, ramps, a jump at each slice, and at times no order at all."""
    phase = dice.uniform(0, 2 * math.pi) + dice.smooth(32) * dice.log_uniform(0.1, 5)
    phase = phase + dice.smooth(6) * dice.log_uniform(0.03, 1) * dice.chance(0.4)
    phase = phase + clean * dice.uniform(-2, 2) * dice.chance(0.3)
    jumping = dice.chance(0.3)
    for axis, length in enumerate(dice.shape):
        places = along(torch.arange(length, device=dice.device)[None], axis)
        phase = phase + places * math.pi * dice.uniform(-1, 1) ** 3 * dice.chance(0.35)
        jumps = along(2 * math.pi * torch.rand(dice.count, length, device=dice.device), axis)
        phase = phase + jumps * ((jumping & (slice_axis == axis)) | dice.chance(0.04))
    return phase + dice.white() * dice.log_uniform(0.2, 1.6) * dice.chance(0.14)
