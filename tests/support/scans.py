"""Small pieces of the bundled scan, and the command line that denoises them."""

import functools
import subprocess
from pathlib import Path

import numpy as np
from client.images import load, save
from support.server_process import PATIENCE

from stillvox_models.volumes import read_scan

SIGMA = 0.05


@functools.cache
def _colin():
    return read_scan(Path(__file__).resolve().parents[2] / "samples/colin27_t1w.nii.gz").T


def brain():
    """(x, y, z), with bright tissue at 1."""
    return _colin()[52:92, 70:110, 84:112]


def head_and_air():
    return _colin()[4:44, 36:76, 84:112]


def complex_noise(shape, sigma=SIGMA, seed=0):
    real, imag = np.random.default_rng(seed).standard_normal((2, *shape))
    return sigma * (real + 1j * imag)


def magnitude_of(clean, sigma=SIGMA, seed=0):
    return np.abs(clean + complex_noise(clean.shape, sigma, seed))


def psnr(image, clean, where=...):
    """With a peak of 1."""
    return -10 * np.log10(np.mean(np.abs(image - clean)[where] ** 2, dtype=np.float64))


class Command:
    """`stillvox denoise` in a folder. An option that is an array goes through a file."""

    def __init__(self, bin_dir, folder, *flags):
        self._program, self._folder, self._flags = bin_dir / "stillvox", folder, flags

    def __call__(self, image, *flags, **options):
        words = ["denoise", self._file("in", image), "out.nii", "--force", *self._flags, *flags]
        for name, value in options.items():
            words.append("--" + name.replace("_", "-"))
            words.append(self._file(name, value) if np.ndim(value) else str(value))
        done = subprocess.run(
            [self._program, *words],
            cwd=self._folder,
            capture_output=True,
            text=True,
            timeout=PATIENCE,
        )
        self.said = done.stdout + done.stderr
        assert done.returncode == 0, self.said
        return self.read("out.nii")

    def read(self, name):
        return load(self._folder / name).copy()

    def _file(self, name, array):
        stored = {"b": "u1", "f": "f4", "c": "c8"}.get(array.dtype.kind, array.dtype)
        save(self._folder / f"{name}.nii", array.astype(stored))
        return f"{name}.nii"
