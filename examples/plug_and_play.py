"""Reconstructs undersampled 3D k-space with a Stillvox server as the prior.

    python examples/plug_and_play.py SCAN.nii.gz [--server HOST:PORT] [--model-version N]

It simulates a noisy, four-fold undersampled acquisition of the middle of a clean scan, and prints
the PSNR of zero-filling, of L1-wavelet reconstruction (BART's if it is installed, or else SigPy's)
and of plug-and-play.
"""

import argparse
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
import sigpy.mri  # type: ignore[import-untyped]
from numpy.typing import NDArray

import stillvox

Array = NDArray[Any]

NOISE = 0.02
ACCELERATION = 4


def fft(image: Array) -> Array:
    return np.fft.fftshift(np.fft.fftn(np.fft.ifftshift(image), norm="ortho"))


def ifft(kspace: Array) -> Array:
    return np.fft.fftshift(np.fft.ifftn(np.fft.ifftshift(kspace), norm="ortho"))


def plug_and_play(
    client: stillvox.Client, kspace: Array, sampled: Array, steps: int, version: int
) -> Array:
    """ADMM, with the server in place of a regulariser's proximal step."""
    prior = ifft(kspace)
    dual = np.zeros_like(prior)
    for step, sigma in enumerate(np.geomspace(4 * NOISE, 1.25 * NOISE, steps)):
        weight = 0.25 * (NOISE / sigma) ** 2
        image = ifft((kspace + weight * fft(prior - dual)) / (sampled + weight))
        prior = client.denoise(
            image + dual, sigma=sigma, raw=True, model_version=version, tile_offset=[13 * step] * 3
        )
        dual += image - prior
    return prior


def sigpy_wavelet(kspace: Array, weight: float) -> Array:
    coil = np.ones_like(kspace[None])
    app = sigpy.mri.app.L1WaveletRecon(
        kspace[None], coil, weight, wave_name="haar", show_pbar=False
    )
    return np.asarray(app.run())


def bart_wavelet(kspace: Array, weight: float) -> Array:
    with tempfile.TemporaryDirectory() as folder:
        for name, array in {"kspace": kspace, "coil": np.ones_like(kspace)}.items():
            Path(folder, f"{name}.hdr").write_text("# Dimensions\n{} {} {}\n".format(*array.shape))
            Path(folder, f"{name}.cfl").write_bytes(array.tobytes("F"))
        command = f"bart pics -S -w1 -l1 -r{weight} -i100 kspace coil image".split()
        subprocess.run(command, cwd=folder, check=True, capture_output=True)
        return np.fromfile(Path(folder, "image.cfl"), np.complex64).reshape(kspace.shape, order="F")


def load_middle(path: str, size: int) -> Array:
    """A cube of the scan, with bright tissue at 1 and a smooth phase."""
    volume = nib.Nifti1Image.from_filename(path).get_fdata()
    volume /= np.percentile(volume, 99.9)
    volume = volume[tuple(slice(max(n - size, 0) // 2, (n + size) // 2) for n in volume.shape)]
    x, y, z = np.meshgrid(*(np.linspace(-1, 1, n) for n in volume.shape), indexing="ij")
    return np.asarray(volume * np.exp(1j * (x + 0.5 * y * y - 0.7 * z)), np.complex64)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scan")
    parser.add_argument("--server", default="127.0.0.1:50051")
    parser.add_argument("--size", type=int, default=48, help="the cube's edge in voxels")
    parser.add_argument("--steps", type=int, default=20)
    # Version 1 of the default model is the better prior here, and 0 asks for the newest.
    parser.add_argument("--model-version", type=int, default=1)
    arguments = parser.parse_args()

    truth = load_middle(arguments.scan, arguments.size)
    sampled = sigpy.mri.poisson(truth.shape[1:], ACCELERATION, calib=(8, 8), dtype=float, tol=0.2)
    noise = np.random.default_rng(0).normal(0, NOISE, (2, *truth.shape))
    kspace = (sampled * (fft(truth) + noise[0] + 1j * noise[1])).astype(np.complex64)

    def psnr(image: Array) -> float:
        error = (np.abs(image) - np.abs(truth))[np.abs(truth) > 0.05]
        return float(-10 * np.log10(np.mean(error**2)))

    print(f"zero-filling:  {psnr(ifft(kspace)):.2f} dB")
    # BART is the stronger, as it shifts its wavelets. The weight is chosen by looking at the truth.
    baseline = bart_wavelet if shutil.which("bart") else sigpy_wavelet
    weights = (0.0003, 0.001, 0.003, 0.01, 0.03)
    best, weight = max((psnr(baseline(kspace, weight)), weight) for weight in weights)
    print(f"L1-wavelet:    {best:.2f} dB ({baseline.__name__}, weight {weight})")
    with stillvox.Client(arguments.server) as client:
        image = plug_and_play(client, kspace, sampled, arguments.steps, arguments.model_version)
    print(f"plug-and-play: {psnr(image):.2f} dB")


if __name__ == "__main__":
    main()
