"""What repeats from scan to scan, and so is not noise, though it can look like it."""

import math
import random

import torch
from torch import Tensor

from stillvox_models.layers import box_mean
from stillvox_models.training.fields import Dice, frequencies, log_uniform


def _smooth(cube: Tensor, spacing: int) -> Tensor:
    z, y, x = cube.shape
    return Dice(1, (z, y, x), cube.device).smooth(spacing)[0, 0]


def _draw_pattern(cube: Tensor) -> Tensor:
    """Of unit deviation: grain, streaks or ripples, which often run on through the slices."""
    z, y, x = cube.shape
    amplitudes = torch.ones((), device=cube.device)
    for axis, frequency in enumerate(frequencies((z, y, x), cube.device)):
        centre = random.choice((0, 0, random.uniform(0.1, 0.5))) if axis else 0
        width = log_uniform(0.08 if axis else 0.02, 1)
        amplitudes = amplitudes / (1 + ((frequency[0, 0].abs() - centre) / width).square())
    white = torch.randn(amplitudes.shape, dtype=torch.complex64, device=cube.device)
    pattern: Tensor = torch.fft.irfftn(white * amplitudes, cube.shape)
    return pattern / pattern.std()


def add_texture(cube: Tensor) -> Tensor:
    """No real object is as regular as a made-up one, least of all at its edges.

    A network that has only seen exact edges and flat liquid takes the difference for noise.
    """
    volume = cube[None, None]
    detail = volume - box_mean(volume, 3) / box_mean(torch.ones_like(volume), 3)
    roughness = box_mean(detail.abs(), 3)[0, 0]
    for size in roughness * log_uniform(0.02, 0.5), cube * log_uniform(1e-4, 6e-3):
        cube = cube + size * (_smooth(cube, 16) / 2).exp() * _draw_pattern(cube)
    return cube.abs()


def add_ghost(cube: Tensor) -> Tensor:
    """An echo-planar readout's, which interferes with the image by the phase between them."""
    ghost = cube.roll(random.randint(len(cube) // 5, len(cube) // 2), random.choice((1, 2)))
    ghost = ghost * random.uniform(0, 0.05)
    phase = random.uniform(0, 3) * _smooth(cube, random.randint(16, 64))
    phase = phase + random.uniform(0, 2 * math.pi)
    return (cube + ghost * phase.cos()).hypot(ghost * phase.sin())


def vary_slices(cube: Tensor) -> Tensor:
    """Slices that are excited one by one differ in brightness."""
    gains = torch.randn(len(cube), 1, 1, device=cube.device) * random.uniform(0, 0.02)
    gains[::2] += random.uniform(0, 0.04)
    return cube * (1 + gains)
