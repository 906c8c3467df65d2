"""Reads the scans that training and scoring use, and the score itself."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
from numpy.typing import NDArray

from stillvox_models.exported import NIFTI, find_inputs, read_input

Volume = NDArray[np.float32]

FOREGROUND = 0.05


def find_scans(folder: Path) -> list[Path]:
    scans = sorted(p for p in folder.glob("*") if p.name.lower().endswith(NIFTI))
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


def _normalise(values: NDArray[Any], path: Path) -> NDArray[Any]:
    values = np.nan_to_num(np.asarray(values), posinf=0, neginf=0)
    real = np.abs(values) if np.iscomplexobj(values) else values
    # In float32 the last digit depends on NumPy's version, and cached scores would be missed.
    bright = float(np.percentile(real.astype(np.float64), 99.9))
    if bright <= 0:
        raise SystemExit(f"error: {path} has too few positive voxels to be a magnitude scan")
    return values / np.float32(bright)


def read_scan(path: Path) -> Volume:
    """A magnitude scan, divided by its 99.9th percentile."""
    return _normalise(read_voxels(path), path)


def _read_images(path: Path) -> dict[str, NDArray[Any]]:
    if path.is_file() and path.name.lower().endswith(NIFTI):
        # Plain NIfTI needs no build. What nibabel cannot read, stillvox reads or explains.
        with suppress(Exception):
            image = nibabel.load(path)
            if isinstance(image, nibabel.Nifti1Image) and image.get_data_dtype().kind != "c":
                return {path.name: read_scan(path)}
    return {name: _normalise(series[0], path) for name, series in read_input(path).items()}


def read_folder(folder: Path) -> dict[str, NDArray[Any]]:
    """The scans in any format, by name, as `read_scan` gives them. Complex ones stay complex."""
    with ThreadPoolExecutor(8) as pool:
        found = pool.map(_read_images, find_inputs(folder))
        return {name: scan for scans in found for name, scan in scans.items()}


def magnitudes(scans: dict[str, NDArray[Any]]) -> dict[str, Volume]:
    return {name: np.abs(scan) if np.iscomplexobj(scan) else scan for name, scan in scans.items()}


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
