"""Reads the scans that training and scoring use, and the score itself."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import nibabel
import numpy as np
from numpy.typing import NDArray

Volume = NDArray[np.float32]

FOREGROUND = 0.05


def find_scans(folder: Path) -> list[Path]:
    scans = sorted(p for p in folder.glob("*") if p.name.lower().endswith((".nii", ".nii.gz")))
    if not scans:
        raise SystemExit(f"error: {folder} has no .nii or .nii.gz files")
    return scans


def read_series(path: Path) -> Volume:
    """The file's 3D volumes, as (volume, z, y, x). Of complex ones, the magnitude."""
    image = nibabel.load(path)
    assert isinstance(image, nibabel.Nifti1Image)
    if image.get_data_dtype().kind == "c":
        values = np.atleast_3d(np.abs(np.asarray(image.dataobj))).T
    else:
        values = np.atleast_3d(image.get_fdata(dtype=np.float32)).T
    return np.ascontiguousarray(values.reshape(-1, *values.shape[-3:]), dtype=np.float32)


def read_voxels(path: Path) -> Volume:
    """The file's first 3D volume."""
    return np.array(read_series(path)[0])


def read_scan(path: Path) -> Volume:
    """A magnitude scan, divided by its 99.9th percentile."""
    values = np.nan_to_num(read_voxels(path), posinf=0, neginf=0)
    # In float32 the last digit depends on NumPy's version, and cached scores would be missed.
    bright = float(np.percentile(values.astype(np.float64), 99.9))
    if bright <= 0:
        raise SystemExit(f"error: {path} has too few positive voxels to be a magnitude scan")
    return values / np.float32(bright)


def read_folder(folder: Path) -> dict[str, Volume]:
    """Each scan, by its file's name."""
    paths = find_scans(folder)
    with ThreadPoolExecutor(8) as pool:
        return dict(zip((path.name for path in paths), pool.map(read_scan, paths), strict=True))


def add_noise(clean: Volume, sigma: float, rician: bool = False) -> Volume:
    """The same noise on every call."""
    generator = np.random.default_rng(0)
    noisy = clean + sigma * generator.standard_normal(clean.shape, np.float32)
    if rician:
        noisy = np.hypot(noisy, sigma * generator.standard_normal(clean.shape, np.float32))
    return noisy.astype(np.float32)


def psnr(volume: Volume, clean: Volume) -> float:
    """In dB with a peak of 1, over the clean volume's foreground."""
    error = (volume - clean)[clean > FOREGROUND].astype(np.float64)
    return float(-10 * np.log10(np.mean(error**2)))
