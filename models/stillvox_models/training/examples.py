"""Turns clean patches into training examples, as a scanner and a file would.

Nothing here reads a value on the host, and every patch takes every step, if only with a strength
of zero. A CUDA graph can therefore replay it.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from stillvox_models.layers import box_mean
from stillvox_models.training import acquisition, surroundings
from stillvox_models.training.acquisition import LOW, SPACE
from stillvox_models.training.fields import Dice
from stillvox_models.training.patches import Bank
from stillvox_models.volumes import FOREGROUND


class Batch(NamedTuple):
    # Both are complex or both real. Of several coils `clean` has the floor of all but one.
    clean: Tensor
    noisy: Tensor
    live: Tensor
    # Where there is anatomy, which in a signed image may have any value, and where there is air.
    # Outliers and made-up backgrounds are neither.
    foreground: Tensor
    air: Tensor
    # As the model is told: 0 for Gaussian noise, and at times 1 for several.
    coils: Tensor
    # The noise in tissue, continued smoothly through whatever a scanner does to air.
    sigma: Tensor
    autocorrelation: Tensor
    # The noise that `clean` has of its own.
    own_noise: Tensor
    # The patches whose sigma must be estimated, and those in which it cannot be.
    blind: Tensor
    grainy: Tensor
    bricks: Tensor | None


def _draw_lesions(dice: Dice) -> Tensor:
    """In sigmas. Without them the network takes every faint spot for noise."""
    density = dice.log_uniform(1e-5, 1e-4) * dice.chance(0.4)
    luck = torch.rand(dice.count, 1, *dice.shape, device=dice.device)
    # Below the density, the same number is uniform again, and gives the contrast.
    seeds = torch.where(luck < density, 11 * luck / density.clamp_min(1e-9) - 5, 0)
    return 27 * box_mean(seeds + 1.5 * seeds.sign(), 3)


def _draw_sign(dice: Dice, signed: Tensor) -> tuple[Tensor, Tensor]:
    """A factor and an offset that make a magnitude one part of a complex image, or a signed map."""
    winding = dice.uniform(0, 2 * math.pi) + dice.smooth(32) * dice.log_uniform(0.1, 3)
    turned = dice.chance(0.45)
    shifted = signed & (~turned | dice.chance(0.2))
    return (winding * (signed & turned)).cos(), dice.uniform(-1, 0.5) * shifted


def _draw_coils(dice: Dice, level: Tensor) -> tuple[Tensor, Tensor]:
    """The true count, and the one that the model is told.

    Many scanners save a root sum of squares, and few users know of how many coils.
    """
    kind = dice.uniform()
    told = torch.where(kind < 0.09, dice.log_uniform(1.6, 128).round(), (kind < 0.58).float())
    untold = (told == 1) & (dice.uniform() < torch.where(level > LOW, 0.05 * (level < 0.1), 0.3))
    return torch.where(untold, dice.log_uniform(3.5, 40).round(), told), told


def draw_batch(bank: Bank, dice: Dice, masked: bool = False, is_complex: bool = False) -> Batch:
    patches = bank.cut(dice)
    # Other contrasts, and a coil's shading.
    gamma = (dice.uniform(-0.3, 0.4) * dice.chance(0.6)).exp()
    anatomy = patches.voxels**gamma * (dice.smooth(64) * 0.15 * dice.chance(0.5)).exp()
    level = acquisition.draw_level(dice, patches.own_noise)
    coils, told = (torch.ones_like(level),) * 2 if is_complex else _draw_coils(dice, level)
    # The floor of several coils matters most where the signal is weak.
    anatomy = anatomy * torch.where((told > 1) & (level > LOW), dice.log_uniform(0.15, 1), 1)
    sigma = acquisition.draw_sigma(dice, anatomy, level, patches.physiological)
    anatomy = (anatomy + _draw_lesions(dice) * level * (anatomy > FOREGROUND)).clamp_min(0)

    # Noise nearly always shares the anatomy's window. White noise on filtered anatomy is what
    # a user gets who adds noise to a scan.
    window, kind = acquisition.draw_window(dice, patches.slice_axis), dice.uniform()
    correlated = kind < torch.where(level > LOW, 0.27, 0.75)
    filtered = (kind > 0.04) & (kind < torch.where(level > LOW, 0.52, 0.77))
    of_noise, of_anatomy = (torch.where(chosen, window, 1) for chosen in (correlated, filtered))
    noise = acquisition.draw_noise(dice, of_noise)

    # Strong noise is read better from a tile than from a patch, whose errors would mislead.
    blind = dice.uniform() < torch.where(level > LOW, 0.33, 0.6)
    # A given sigma may be less than all the noise. The rest, the grain, is then to be kept.
    grainy = ~blind & (level > LOW) & (coils < 2) & (not is_complex)
    share = torch.where(correlated, 0.15, torch.where(filtered, 0.65, 0.3))
    grainy = grainy & (dice.uniform() < share)
    grain = grainy * dice.uniform(0.012, 0.05).minimum(level)
    grain = grain * of_anatomy.square().mean(SPACE, keepdim=True).rsqrt()
    signal = acquisition.reconstruct(
        torch.complex(anatomy + grain * dice.white(), grain * dice.white()), of_anatomy
    )
    clean = signal.abs()
    foreground = clean > FOREGROUND

    air = surroundings.draw_air_gain(
        dice, anatomy, acquisition.is_accelerated(patches.physiological)
    )
    heard = sigma * torch.where(coils > 1, 1, air)
    measured = signal + heard * noise
    if is_complex:
        turn = torch.polar(
            torch.ones_like(clean), acquisition.draw_phase(dice, clean, patches.slice_axis)
        )
        clean, noisy = signal * turn, measured * turn
        odd = torch.zeros_like(foreground)
    else:
        others = acquisition.draw_other_coils(dice, coils, noise)
        magnitude = (measured.abs().square() + heard.square() * others).sqrt()
        factor, offset = _draw_sign(dice, (coils == 0) & dice.chance(0.3))
        floor = heard * (2 * (coils - 1).clamp_min(0)).sqrt()
        clean = clean.hypot(floor) * factor + offset
        noisy = torch.where(coils > 0, magnitude, clean + heard * noise.real)
        # Files hold integers, which at times are coarse or saturate.
        step = level * torch.where(dice.chance(0.5), dice.log_uniform(0.01, 1.2), 1e-3)
        ceiling = torch.where(dice.chance(0.04) & (coils < 2), dice.uniform(0.5, 1), 1e3)
        noisy, clean = ((noisy / step).round() * step).minimum(ceiling), clean.minimum(ceiling)
        outliers = surroundings.draw_outliers(dice)
        noisy, odd = noisy + outliers, (outliers > 0) | (clean >= ceiling)

    body = surroundings.draw_body(dice, box_mean(anatomy, 3))
    kind = dice.uniform()
    live = surroundings.draw_inside(dice) & (body | (kind > (0.7 if masked else 0.15)))
    if not is_complex:
        filled = ~body & (kind > 0.86)
        filling = surroundings.draw_filling(dice, level, may_be_signed=told < 2)
        noisy, odd = torch.where(filled, filling, noisy), odd | filled
        # Air of both signs hides from the server that the tissue is a magnitude.
        told = told * ((filled & (filling < 0)).sum(SPACE, keepdim=True) < 50)
    counted, live = live & ~odd, live.float()
    return Batch(
        clean * live,
        noisy * live,
        live,
        foreground & counted,
        ~foreground & counted,
        told,
        sigma,
        acquisition.autocorrelation_of(of_noise, dice),
        patches.own_noise,
        blind,
        grainy,
        surroundings.bricks_around(live) if masked else None,
    )
