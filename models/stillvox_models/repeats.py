"""Real noise: one of a scan's repeats is denoised, and the mean of the others judges it."""

import csv
from pathlib import Path

import numpy as np
from scipy import ndimage

from stillvox_models.trials import NoisyScan, central_crop
from stillvox_models.volumes import Volume, read_series

_CROP = 16, 96, 96
_TISSUE = 0.15
# The share of the tissue that is judged. Motion and pulse dominate the rest.
_STEADY = 0.8
# Repeats differ by drift too, so only this share of their variance is taken for the mean's noise.
_NOISE_SHARE = 0.8


def _judge_middle(name: str, repeats: Volume) -> NoisyScan:
    count, mean = len(repeats), repeats.mean(0)
    tissue = (ndimage.gaussian_filter(mean, 1) > _TISSUE) & (repeats.min(0) > 0)
    repeats = np.stack([x * (x[tissue] @ mean[tissue] / (x[tissue] @ x[tissue])) for x in repeats])
    unrest = ndimage.gaussian_filter(repeats.var(0), 1)
    steady = tissue & (unrest < np.quantile(unrest[tissue], _STEADY))
    noisy = repeats[count // 2]
    others = (repeats.sum(0) - noisy) / (count - 1)
    difference = np.where(steady, noisy - others, 0)

    periodogram = np.abs(np.fft.fftn(difference)) ** 2
    power = ndimage.gaussian_filter(periodogram, [n / 24 for n in noisy.shape], mode="wrap")
    power *= difference[steady].var() * (count - 1) / count / power.mean()
    of_reference = _NOISE_SHARE * float(np.mean(difference[steady] ** 2)) / count
    return NoisyScan(name, noisy, others, steady, power, reference_variance=of_reference)


def read_repeats(path: Path, frames: list[int] | None) -> NoisyScan:
    series = read_series(path)
    frames = frames or list(range(len(series)))
    if len(set(frames)) < 2 or not all(0 <= frame < len(series) for frame in frames):
        raise SystemExit(f"error: {path} has {len(series)} volumes; name two or more as repeats")
    series = np.moveaxis(series, 1 + int(np.argmin(series.shape[1:])), 1)
    repeats = np.stack([central_crop(series[frame], _CROP) for frame in frames])
    bright = np.float32(np.percentile(repeats.astype(np.float64), 99.5))
    return _judge_middle(path.name.split(".")[0], repeats / bright)


def read_listing(path: Path) -> list[tuple[Path, list[int] | None]]:
    """Its columns are `file`, relative to it, and `frames`, with commas, or empty for all."""
    with path.open(newline="") as lines:
        rows = list(csv.DictReader(lines, delimiter="\t"))
    return [
        (path.parent / row["file"], [int(n) for n in row["frames"].split(",") if n]) for row in rows
    ]
