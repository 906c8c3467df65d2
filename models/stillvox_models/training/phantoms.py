"""Made-up anatomy with no noise: organs, folded layers, sheets, vessels, spots and textures."""

import math
import random

import torch
from torch import Tensor

from stillvox_models.training.fields import frequencies, log_uniform


def _inside(depth: Tensor) -> Tensor:
    """The share of a voxel that lies inside a surface, from its centre's depth in voxels."""
    return (4 * depth).sigmoid()


class Painter:
    """Paints cubes of one side. They are periodic, so they can be tiled without a seam."""

    def __init__(self, side: int, device: torch.device) -> None:
        self.shape = (side, side, side)
        self.device = device
        self.frequencies = [axis[0, 0] for axis in frequencies(self.shape, device)]

    def phantom(self) -> Tensor:
        volume = torch.full(self.shape, random.uniform(0.1, 0.8), device=self.device)
        for _ in range(random.randint(1, 3)):
            tissue = random.random() * self._texture()
            volume = volume.lerp(tissue, _inside(self._depth(log_uniform(15, 90), 0.6)))
        if random.random() < 0.7:
            volume = self._add_cortex(volume)
        volume = self.add_detail(volume)
        if random.random() < 0.4:
            volume = volume * _inside(self._depth(120, -0.6))
        return volume

    def add_detail(self, volume: Tensor) -> Tensor:
        """Adds some of sheets, vessels and spots, each in only a part of the volume."""
        for draw in random.sample([self._sheets, self._vessels, self._spots], random.randint(1, 3)):
            cover = draw() * (4 * self._field(60) + random.uniform(-3, 3)).sigmoid()
            volume = volume + cover * (random.choice((0.05, 1, random.random())) - volume)
        return volume

    def _add_cortex(self, volume: Tensor) -> Tensor:
        """Folds of an even thickness around a core, with a narrow cleft where two meet."""
        wavelength = log_uniform(12, 40)
        depth = self._depth(wavelength, 0)
        region = _inside(self._depth(100, -0.5))
        thickness = wavelength * random.uniform(0.06, 0.16)
        cleft = random.uniform(0.2, 1.2) + 0.5 * self._field(30)
        folds = (random.random() * self._texture()).lerp(
            random.uniform(0.2, 0.8) * self._texture(), _inside(thickness + cleft - depth.abs())
        )
        folds = folds + _inside(cleft - depth.abs()) * (random.choice((0.1, 1.0)) - folds)
        return volume.lerp(folds, region)

    def _sheets(self) -> Tensor:
        depth, half = self._depth(log_uniform(20, 90), 0), random.uniform(0.2, 1.2)
        return _inside(depth + half) - _inside(depth - half)

    def _vessels(self) -> Tensor:
        """Two surfaces cross in curves."""
        wavelength = log_uniform(20, 70)
        radius = log_uniform(0.5, 2) * (0.3 * self._field(40)).exp()
        return _inside(radius - self._depth(wavelength, 0).hypot(self._depth(wavelength, 0)))

    def _spots(self) -> Tensor:
        return _inside(self._depth(log_uniform(6, 20), random.uniform(2.2, 3)))

    def _texture(self) -> Tensor:
        """A factor around 1 with a power-law spectrum, stretched at times as fibres are."""
        spectrum = (self._radius(random.choice((0.2, 1.0))) + 0.02) ** -random.uniform(1.2, 2.5)
        return (self._shaped(spectrum) * log_uniform(0.01, 0.2)).exp()

    def _depth(self, wavelength: float, level: float) -> Tensor:
        """About the signed distance to the surface on which a random field has this level."""
        field = self._field(wavelength)
        slopes = torch.stack([field.roll(1, axis) - field.roll(-1, axis) for axis in range(3)])
        return (field - level) * (slopes.square().sum(0) / 4 + wavelength**-2).rsqrt()

    def _field(self, wavelength: float) -> Tensor:
        cycles = self._radius(0.3) * min(wavelength, self.shape[0])
        return self._shaped(cycles.square() / (1 + cycles.square()) ** 4)

    def _radius(self, stretch: float) -> Tensor:
        """Each frequency's length, after a random stretch and shear."""
        z, y, x = (axis * math.exp(random.gauss(0, stretch)) for axis in self.frequencies)
        y, x = y + random.gauss(0, stretch) * z, x + random.gauss(0, stretch) * y
        return (z.square() + y.square() + x.square()).sqrt()

    def _shaped(self, spectrum: Tensor) -> Tensor:
        """Gaussian noise with these amplitudes, a mean of 0 and a deviation of 1."""
        white = torch.randn(spectrum.shape, dtype=torch.complex64, device=self.device)
        field: Tensor = torch.fft.irfftn(white * spectrum, self.shape)
        deviation, mean = torch.std_mean(field)
        return (field - mean) / deviation
