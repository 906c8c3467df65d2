"""Reconstructs an undersampled multi-echo scan in a temporal subspace, with Stillvox as the prior.

    python examples/subspace.py SCAN.nii.gz [--size N] [--steps N]

The middle of a clean scan gives each voxel a density and a T2. Each echo samples other points of
k-space, as in T2 shuffling, and the unknowns are the complex coefficients of four decay curves.
It prints each coefficient's NRMSE for zero-filling, for BART's locally low-rank reconstruction if
`bart` is installed, and for plug-and-play. It needs no running server: Stillvox starts its
own, which reads and writes the iteration's arrays in shared memory.
"""

import argparse
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
from numpy.typing import NDArray

import stillvox

Array = NDArray[Any]

ECHO_TIMES = 10.0 * np.arange(1, 17)
COEFFICIENTS = 4
NOISE = 0.01
ACCELERATION = 4
SPACE = (0, 1, 2)


def fft(image: Array) -> Array:
    return np.fft.fftshift(np.fft.fftn(np.fft.ifftshift(image, SPACE), None, SPACE, "ortho"), SPACE)


def ifft(kspace: Array) -> Array:
    return np.asarray(fft(kspace.conj()).conj())


def decays(t2: Array) -> Array:
    return np.asarray(np.exp(-ECHO_TIMES / t2[..., None]))


def simulate(path: str, size: int) -> tuple[Array, Array]:
    """The noisy, fully sampled k-space (x, y, z, echo), and the true echoes."""
    volume: Array = nib.Nifti1Image.from_filename(path).get_fdata()
    volume /= np.percentile(volume, 99.9)
    volume = volume[tuple(slice(max(n - size, 0) // 2, (n + size) // 2) for n in volume.shape)]
    # Fluid is dark in a T1-weighted scan, and white matter bright.
    t2 = np.interp(volume, (0.15, 0.45, 0.7), (300, 100, 60))
    density = np.interp(volume, (0.02, 0.15, 0.7), (0, 1, 0.7))
    x, y, z = np.meshgrid(*(np.linspace(-1, 1, n) for n in volume.shape), indexing="ij")
    echoes = (density * np.exp(1j * (x + 0.5 * y * y - 0.7 * z)))[..., None] * decays(t2)
    noise = np.random.default_rng(0).normal(0, NOISE, (2, *echoes.shape))
    return fft(echoes) + noise[0] + 1j * noise[1], echoes


def draw_sampling(shape: tuple[int, ...]) -> Array:
    """(1, y, z, echo): whole lines along x, most of them near the centre."""
    y, z = np.meshgrid(*(np.linspace(-1, 1, n) for n in shape[1:3]), indexing="ij")
    density = 1 / (1 + (np.hypot(y, z) / 0.3) ** 2)
    chance = density[..., None] / density.mean() / ACCELERATION
    return np.asarray(np.random.default_rng(1).random((1, *shape[1:])) < chance)


def plug_and_play(kspace: Array, sampled: Array, basis: Array, sizes: Array, steps: int) -> Array:
    """ADMM. With one coil, its data step is a small linear system at each point of k-space."""
    # The denoiser knows nothing of how small a weak coefficient is, and at the strong ones' sigma
    # would keep its aliasing as anatomy. So each is solved for in a unit that follows its size.
    units = np.sqrt(sizes / sizes[0])
    basis = basis * units
    normal, data = np.einsum("ti,...t,tj->...ij", basis, sampled, basis), kspace @ basis
    # The server works on these two in place, so the client sends and copies no image.
    noisy, prior = (stillvox.shared_array(data.shape, np.complex64) for _ in range(2))
    dual = np.zeros_like(data)
    for sigma in np.geomspace(20 * NOISE, 2 * NOISE, steps):
        weight = 0.5 * (NOISE / sigma) ** 2
        inverse = np.linalg.inv(normal + weight * np.eye(COEFFICIENTS))
        image = ifft(np.einsum("...ij,...j->...i", inverse, data + weight * fft(prior - dual)))
        np.add(image, dual, out=noisy)
        stillvox.denoise(noisy, out=prior, sigma=sigma, raw=True, frames="joint", progress=None)
        dual += image - prior
    return np.asarray(prior * units)


def locally_low_rank(kspace: Array, basis: Array, weight: float) -> Array:
    """BART has echoes on its axis 5, and coefficients on axis 6."""
    arrays = {
        "kspace": kspace[:, :, :, None, None],
        "coil": np.ones(kspace.shape[:3]),
        "basis": basis.reshape(1, 1, 1, 1, 1, *basis.shape),
    }
    with tempfile.TemporaryDirectory() as folder:
        for name, array in arrays.items():
            sizes = " ".join(map(str, array.shape))
            Path(folder, f"{name}.hdr").write_text(f"# Dimensions\n{sizes}\n")
            Path(folder, f"{name}.cfl").write_bytes(array.astype(np.complex64).tobytes("F"))
        command = f"bart pics -S -w1 -e -i100 -b4 -RL:7:7:{weight} -B basis kspace coil image"
        subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
        image = np.fromfile(Path(folder, "image.cfl"), np.complex64)
    return image.reshape((*kspace.shape[:3], COEFFICIENTS), order="F")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scan")
    parser.add_argument("--size", type=int, default=32, help="the cube's edge in voxels")
    parser.add_argument("--steps", type=int, default=10)
    arguments = parser.parse_args()

    kspace, echoes = simulate(arguments.scan, arguments.size)
    sampled = draw_sampling(kspace.shape)
    kspace *= sampled
    curves, sizes, _ = np.linalg.svd(decays(np.geomspace(20, 400, 100)).T)
    basis, sizes = curves[:, :COEFFICIENTS], sizes[:COEFFICIENTS]
    truth = echoes @ basis

    def errors(image: Array) -> list[float]:
        squares = (np.abs(image - truth) ** 2).sum(SPACE) / (np.abs(truth) ** 2).sum(SPACE)
        return list(np.sqrt(squares))

    def show(name: str, found: Array | list[float]) -> None:
        print(f"{name + ':':18}", *(f"{error:.3f}" for error in found), flush=True)

    show("zero-filling", errors(ifft(kspace @ basis)))
    if shutil.which("bart"):
        # Each coefficient gets the weight that suits it best, by looking at the truth.
        weights = (0.0003, 0.001, 0.003, 0.01)
        tried = [errors(locally_low_rank(kspace, basis, weight)) for weight in weights]
        show("locally low rank", np.min(tried, 0))
    show("plug-and-play", errors(plug_and_play(kspace, sampled, basis, sizes, arguments.steps)))


if __name__ == "__main__":
    main()
