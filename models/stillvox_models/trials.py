"""The noisy crops on which a model and its peers are compared."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from stillvox_models.volumes import Volume, add_noise, find_scans, read_scan

Noise = Literal["gaussian", "rician"]

NOISES: list[Noise] = ["gaussian", "rician"]
SIGMAS = [0.05, 0.09, 0.15]
# The peers would take hours on whole volumes.
CROP = 96, 96, 96


@dataclass(frozen=True)
class Trial:
    scan: str
    noise: Noise
    sigma: float
    clean: Volume
    noisy: Volume


@dataclass(frozen=True)
class NoisyScan:
    """A magnitude image with a scanner's noise, real or simulated."""

    name: str
    noisy: Volume
    reference: Volume
    judged: NDArray[np.bool_]
    # The noise's power spectrum in the order of `fftn`, whose mean is its variance; None if white.
    power: NDArray[np.float64] | None
    # 0 if it is not known.
    sigma: float | Volume = 0
    reference_variance: float = 0

    def gain(self, result: Volume) -> float:
        """In dB of PSNR over the noisy image, less the reference's own noise."""
        before, after = (
            np.mean(np.square((x - self.reference)[self.judged], dtype=np.float64))
            for x in (self.noisy, result)
        )
        before, after = before - self.reference_variance, after - self.reference_variance
        # A reference's variance is itself an estimate, and may exceed a good result's error.
        return float(10 * np.log10(before / max(after, before / 100)))


def central_crop(volume: Volume, extent: tuple[int, int, int] = CROP) -> Volume:
    starts = [max(length - side, 0) // 2 for length, side in zip(volume.shape, extent, strict=True)]
    return volume[tuple(slice(i, i + side) for i, side in zip(starts, extent, strict=True))].copy()


def read_scans(folder: Path) -> dict[str, Volume]:
    return {path.name.split(".")[0]: read_scan(path) for path in find_scans(folder)}


def make_trials(scans: dict[str, Volume]) -> Iterator[Trial]:
    for noise in NOISES:
        for scan, whole in scans.items():
            clean = central_crop(whole)
            for sigma in SIGMAS:
                yield Trial(scan, noise, sigma, clean, add_noise(clean, sigma, noise == "rician"))
