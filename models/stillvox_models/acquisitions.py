"""Simulated acquisitions: noise as reconstructions shape it, on clean scans."""

from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import NDArray

from stillvox_models.trials import NoisyScan, central_crop
from stillvox_models.volumes import FOREGROUND, Volume

_SIGMA = 0.04
_CROP = 32, 64, 64

_Grid = NDArray[np.float64]


def _partial_fourier(frequency: _Grid, eighths: int) -> _Grid:
    return (frequency >= 0.5 - eighths / 8).astype(np.float64)


def _zero_filled(factor: float, *frequencies: _Grid) -> _Grid:
    return np.asarray(np.prod([np.abs(f) < 0.5 / factor for f in frequencies], 0), np.float64)


def _hamming(*frequencies: _Grid) -> _Grid:
    return np.asarray(np.prod([0.54 + 0.46 * np.cos(2 * np.pi * f) for f in frequencies], 0))


def _fermi(y: _Grid, x: _Grid) -> _Grid:
    return np.asarray(1 / (1 + np.exp((np.hypot(y, x) - 0.45) / 0.025)))


# The window in k-space, from the frequencies along z, y and x in cycles a voxel.
_WINDOWS: dict[str, Callable[[_Grid, _Grid, _Grid], _Grid]] = {
    "partial Fourier 7/8": lambda _z, y, _x: _partial_fourier(y, 7),
    "partial Fourier 6/8": lambda _z, y, _x: _partial_fourier(y, 6),
    "partial Fourier 5/8": lambda _z, y, _x: _partial_fourier(y, 5),
    "zero-filled twofold in plane": lambda _z, y, x: _zero_filled(2, y, x),
    "zero-filled fourfold in plane": lambda _z, y, x: _zero_filled(4, y, x),
    "Hamming filter in plane": lambda _z, y, x: _hamming(y, x),
    "Fermi filter, 6/8": lambda _z, y, x: _fermi(y, x) * _partial_fourier(y, 6),
    "twofold, Fermi filter, 6/8 across slices": lambda z, y, x: (
        _zero_filled(2, y, x) * _fermi(2 * y, 2 * x) * _partial_fourier(z, 6)
    ),
}


def _acquire(
    name: str, anatomy: Volume, sigma: float | Volume, window: _Grid | None = None
) -> NoisyScan:
    """A magnitude image, whose anatomy and noise have both passed through the window."""
    real, imaginary = np.random.default_rng(0).standard_normal((2, *anatomy.shape))
    signal, noise, power = anatomy + 0j, real + 1j * imaginary, None
    if window is not None:
        gain = np.sqrt(np.mean(window**2))
        signal, noise = (np.fft.ifftn(np.fft.fftn(x) * window) for x in (signal, noise / gain))
        # A magnitude has the noise's part along the signal, whose spectrum is symmetric.
        mirrored = np.roll(np.flip(window), 1, (0, 1, 2))
        power = (window**2 + mirrored**2) / 2 * (sigma / gain) ** 2
    clean, noisy = (np.abs(x).astype(np.float32) for x in (signal, signal + sigma * noise))
    return NoisyScan(name, noisy, clean, clean > FOREGROUND, power, sigma)


def _coarsen(volume: Volume, factor: int) -> Volume:
    """As if only the centre of k-space had been acquired, with no zero filling."""
    sizes = [length // factor for length in volume.shape]
    kept = np.ix_(*((np.arange(n) + n // 2) % n - n // 2 for n in sizes))
    coarse = np.abs(np.fft.ifftn(np.fft.fftn(volume, norm="forward")[kept], norm="forward"))
    return np.asarray(coarse, np.float32)


def simulate(name: str, scan: Volume) -> Iterator[NoisyScan]:
    crop = central_crop(scan, _CROP)
    z, y, x = np.meshgrid(*map(np.fft.fftfreq, crop.shape), indexing="ij")
    for protocol, window in _WINDOWS.items():
        yield _acquire(f"{name}, {protocol}", crop, _SIGMA, window(z, y, x))
    middle = len(scan) // 2
    slab = scan[max(middle - 8, 0) : middle + 8]
    across, along = (np.linspace(-1, 1, length) for length in slab.shape[1:])
    g_factor = 1 + 1.5 * np.exp(-5 * across[:, None] ** 2 - 3 * along**2) + 0 * slab
    yield _acquire(f"{name}, g-factor up to 2.5", slab, (_SIGMA / 2 * g_factor).astype(np.float32))
    yield _acquire(f"{name}, one slice", scan[middle : middle + 1], _SIGMA)
    yield _acquire(f"{name}, two slices", scan[middle : middle + 2], _SIGMA)


def simulate_all(scans: dict[str, Volume], colin: Volume) -> Iterator[NoisyScan]:
    for name, scan in scans.items():
        yield from simulate(name, scan)
    yield _acquire("colin27_t1w at 3 mm, 0.3% noise", _coarsen(colin, 3), 0.003)
