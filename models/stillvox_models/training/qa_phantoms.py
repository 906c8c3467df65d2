"""Made-up quality-assurance phantoms: uniform liquid around sharp inserts, with Gibbs ringing."""

import math
import random

import torch
from torch import Tensor

from stillvox_models.training.fields import Dice, log_uniform

_OVERSAMPLING = 2


def _draw_insert(y: Tensor, x: Tensor, radius: float) -> Tensor:
    """The signed depth within a rod, a plate or a row of bars, in voxels."""
    y, x = (axis - random.uniform(-0.7, 0.7) * radius for axis in (y, x))
    if random.random() < 0.4:
        return random.uniform(0.03, 0.3) * radius - y.hypot(x)
    angle = random.choice((0, 0, random.uniform(0, math.pi)))
    y, x = y * math.cos(angle) + x * math.sin(angle), x * math.cos(angle) - y * math.sin(angle)
    height, width = (random.uniform(0.1, 0.75) ** 2 * radius for _ in range(2))
    depth = torch.minimum(height - y.abs(), width - x.abs())
    if random.random() < 0.25:
        pitch = random.uniform(1.5, 6)
        depth = depth.minimum((x % pitch - pitch / 2).abs() - pitch / 4)
    return depth


def draw_qa_phantom(side: int, device: torch.device) -> Tensor:
    """A cylinder or a sphere as (z, y, x). Its slices are cut off sharply in k-space."""
    fine = torch.arange(_OVERSAMPLING * side, device=device) / _OVERSAMPLING - side / 2
    z, y, x = fine[::_OVERSAMPLING, None, None], fine[:, None], fine
    dice = Dice(1, (side, len(fine), len(fine)), device)
    radius = 0.14 * side * 3.3 ** random.random()
    # No phantom lies quite square, so no two slices are the same.
    upright = y
    y, x = (axis + z * random.gauss(0, log_uniform(0.005, 0.3)) for axis in (y, x))
    along = z * random.choice((0, random.uniform(0.5, 2.5)))
    volume = (2 * (radius - y.hypot(x).hypot(along)) + 0.5).clamp(0, 1)
    liquid = volume
    if random.random() < 0.4:
        # A solid core, with liquid around it and in its holes.
        core = (2 * (radius * random.uniform(0.6, 0.98) - y.hypot(x)) + 0.5).clamp(0, 1)
        volume = volume * (1 - core * (2 * dice.smooth(4)[0, 0, :, :1, :1] + 1).clamp(0, 1))
    for _ in range(random.choice((0, random.randint(2, 16), random.randint(16, 40)))):
        slices = (z - random.uniform(-0.5, 0.5) * side).abs() < random.uniform(0.02, 0.6) * side
        cover = (2 * _draw_insert(y, x, radius) + 0.5).clamp(0, 1) * slices
        volume = volume.lerp(liquid * random.choice((0, 0, 1, random.uniform(0, 1.3))), cover)
    if random.random() < 0.5:
        # An uneven field bends an echo-planar image along y.
        shift = dice.smooth(side // 3 + 1)[0, 0]
        places = (upright + random.uniform(0, 0.02) * side * shift + side / 2) * _OVERSAMPLING
        places = places.clamp(0, len(fine) - 1.001)
        below, above = (volume.gather(1, places.long() + i) for i in range(2))
        volume = below.lerp(above, places.frac())
    # The field also turns the phase, and with it the ringing.
    phase = dice.smooth(random.randint(4, 40))[0, 0] * log_uniform(0.02, 1.5)
    spectrum = torch.fft.fftshift(torch.fft.fft2(torch.polar(volume, phase)), (1, 2))
    first = (_OVERSAMPLING - 1) * side // 2
    kept = torch.fft.ifftshift(spectrum[:, first : first + side, first : first + side], (1, 2))
    shading = Dice(1, (side,) * 3, device).smooth(side // 2 + 1)[0, 0] * random.uniform(0, 0.2)
    result: Tensor = torch.fft.ifft2(kept).abs() * shading.exp() * (0.8 / _OVERSAMPLING**2)
    return result
