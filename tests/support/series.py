"""Simulated series whose truth is known. Arrays are (x, y, z, frame), with white matter near 1."""

import functools
from pathlib import Path

import nibabel as nib
import numpy as np

COLIN27 = Path(__file__).resolve().parents[2] / "samples/colin27_t1w.nii.gz"
B_VALUE = 1.0  # In ms/um^2.


def blur(values, widths):
    """A Gaussian of these widths along the axes, which wraps around."""
    frequencies = np.ix_(*(np.fft.fftfreq(n) for n in values.shape))
    exponent = sum((2 * np.pi * f * w) ** 2 for f, w in zip(frequencies, widths, strict=True))
    return np.fft.ifftn(np.fft.fftn(values) * np.exp(-exponent / 2)).real


@functools.cache
def _scan(path):
    return nib.load(path).get_fdata(dtype=np.float32)


class Brain:
    """Shares of fluid, grey and white matter, in voxels twice as wide as a T1-weighted scan's."""

    def __init__(self, shape, centre=(0.4, 0.5, 0.55), scan=COLIN27):
        whole = _scan(scan)
        starts = (int(c * n) - s for c, n, s in zip(centre, whole.shape, shape, strict=True))
        t1 = whole[tuple(slice(i, i + 2 * s) for i, s in zip(starts, shape, strict=True))]
        t1 = t1 / np.percentile(whole[whole > 0], 90)
        self.shape = shape
        solid, white = np.clip((t1 - 0.3) / 0.3, 0, 1), np.clip((t1 - 0.72) / 0.2, 0, 1)
        fine = np.stack([1 - solid, solid - white, white], -1)
        x, y, z = shape
        self.shares = fine.reshape(x, 2, y, 2, z, 2, 3).mean((1, 3, 5))
        self.head = t1[::2, ::2, ::2] > 0

    @property
    def tissue(self):
        return self.shares[..., 0] < 0.2

    def resample(self, shape):
        nearest = np.ix_(*(np.arange(n) * m // n for n, m in zip(shape, self.shape, strict=True)))
        self.shape, self.shares, self.head = shape, self.shares[nearest], self.head[nearest]

    def field(self, seed, width):
        """Smooth, with a mean of 0 and a standard deviation of 1."""
        values = blur(np.random.default_rng(seed).standard_normal(self.shape), (width,) * 3)
        return (values - values.mean()) / values.std()

    def diffusion(self, count=30):
        """An unweighted frame, then one for each of `directions(count)`."""
        fibres = np.stack([self.field(seed, 3) for seed in range(3)], -1)
        fibres /= np.linalg.norm(fibres, axis=-1, keepdims=True)
        along = (fibres @ directions(count).T) ** 2
        radial = 0.42 + 0.06 * self.field(3, 1.5)[..., None]
        rates = 3 + 0 * along, 0.75 + 0.2 * along, radial + (1.5 - radial) * along
        densities = self.shares * (2.4, 1.35, 1)
        weighted = sum(densities[..., [i]] * np.exp(-B_VALUE * rates[i]) for i in range(3))
        return np.concatenate([densities.sum(-1, keepdims=True), weighted], -1)

    def echoes(self, times):
        """`times` are in ms."""
        rate = self.shares @ (1 / 200, 1 / 55, 1 / 42) * np.exp(0.15 * self.field(4, 1))
        return (self.shares @ (1.1, 1.2, 1))[..., None] * np.exp(-rate[..., None] * times)

    def bold(self, count):
        """Slow fluctuations of 0.5% in four broad networks."""
        walks = blur(np.random.default_rng(5).standard_normal((4, count)), (0, 3))
        maps = np.stack([self.field(6 + seed, 3) for seed in range(4)], -1)
        return (self.shares @ (1.7, 1.25, 1))[..., None] * (1 + 0.0025 * maps @ walks / walks.std())


def directions(count):
    """A spiral over half of the sphere."""
    z, turn = (np.arange(count) + 0.5) / count, np.arange(count) * np.pi * (3 - 5**0.5)
    return np.stack([np.sqrt(1 - z * z) * np.cos(turn), np.sqrt(1 - z * z) * np.sin(turn), z], -1)


def gaussian(clean, sigma, seed=0):
    return (clean + sigma * np.random.default_rng(seed).standard_normal(clean.shape)).astype("f4")


def complex_valued(clean, sigma, seed=0):
    real, imag = np.random.default_rng(seed).standard_normal((2, *clean.shape))
    return (clean + sigma * (real + 1j * imag)).astype("c8")


def rician(clean, sigma, seed=0):
    return np.abs(complex_valued(clean, sigma, seed))


def lead(ours, other, clean):
    """By how many dB of squared error the first is nearer to the truth."""
    errors = [np.mean(np.abs(x - clean) ** 2, dtype=np.float64) for x in (ours, other)]
    return 10 * np.log10(errors[1] / errors[0])
