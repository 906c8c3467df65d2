"""What joint denoising does to a study's findings, beside dwidenoise, on simulations.

scripts/python tests/bench/series_findings.py [--server HOST:PORT]
"""

import argparse
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import nibabel as nib
import numpy as np
from scipy.ndimage import binary_dilation

sys.path.append(str(Path(__file__).resolve().parents[1]))

from support.series import B_VALUE, Brain, directions, rician
from support.server_process import ServerProcess

import stillvox

SHAPE = 40, 40, 20


def dwidenoise(series):
    with tempfile.TemporaryDirectory() as folder:
        nib.save(nib.Nifti1Image(series, np.eye(4)), f"{folder}/in.nii")
        subprocess.run(["dwidenoise", "-quiet", "in.nii", "out.nii"], cwd=folder, check=True)
        return nib.load(f"{folder}/out.nii").get_fdata()


def fit(series, design):
    """Fits the logarithm, weighted by the signal that an unweighted fit predicts."""
    logs = np.log(np.maximum(series, 1e-3))
    weights = np.exp(2 * logs @ (design @ np.linalg.pinv(design)))
    normal = np.einsum("vt,ti,tj->vij", weights, design, design)
    return np.linalg.solve(normal, ((weights * logs) @ design)[..., None])[..., 0]


def tensor_maps(series):
    g = np.vstack([np.zeros(3), directions(series.shape[-1] - 1)])
    rows, columns = np.triu_indices(3)
    terms = -B_VALUE * g[:, rows] * g[:, columns] * np.where(rows == columns, 1, 2)
    tensors = np.zeros((len(series), 3, 3))
    tensors[:, columns, rows] = fit(series, np.column_stack([terms, np.ones(len(g))]))[:, :6]
    values = np.linalg.eigvalsh(tensors)
    return {"FA": np.sqrt(1.5 * values.var(1) / (values**2).mean(1)), "MD": values.mean(1)}


def compare_maps(methods, clean, sigma, where, maps_of):
    truth, noisy = maps_of(clean[where]), rician(clean, sigma)
    for method, denoise in methods.items():
        result = denoise(noisy)[where]
        yield "signal: RMS error, in sigmas", method, np.std(result - clean[where]) / sigma
        for name, values in maps_of(result).items():
            error = 100 * (values - truth[name]) / truth[name].mean()
            yield f"{name}: RMS error, %", method, np.sqrt(np.mean(error**2))
            yield f"{name}: bias, %", method, error.mean()


def diffusion(methods, brain):
    """One unweighted volume and 30 directions at b = 1000; SNR 20 in unweighted white matter."""
    return compare_maps(methods, brain.diffusion(30), 1 / 20, brain.tissue, tensor_maps)


def relaxometry(methods, brain):
    """Six echoes from 7 to 42 ms; SNR 30 at time 0."""
    times = np.arange(1, 7) * 7.0
    design = np.column_stack([-times, np.ones(6)])

    def maps_of(series):
        return {"T2*": 1 / np.maximum(fit(series, design)[:, 0], 1 / 500)}

    return compare_maps(methods, brain.echoes(times), 1 / 30, brain.tissue, maps_of)


def correlation(values, axis):
    values = np.moveaxis(values, axis, 0)
    return (values[1:] * values[:-1]).mean() / (values**2).mean()


def activation(methods, brain):
    """100 volumes at SNR 50, with blocks of 10 in 36 spots of 19 voxels, of three strengths."""
    sigma, count = 1 / 50, 100
    course = np.arange(count) // 10 % 2 * 2.0 - 1
    strength = np.zeros(SHAPE)
    places = np.moveaxis(np.indices(SHAPE), 0, -1)
    sizes = 0.2, 0.4, 1
    for cell in np.ndindex(4, 3, 3):
        centre = np.multiply(cell, (10, 13, 6)) + np.array([5, 6, 3])
        strength[((places - centre) ** 2).sum(-1) <= 2] = sizes[sum(cell) % 3]
    rest = brain.bold(count)
    # Fluctuations that happened to follow the task would be real findings.
    rest -= (rest @ course / count)[..., None] * course
    active = rest + sigma * strength[..., None] * course
    beside = binary_dilation(strength == 1) & (strength == 0)
    far = ~binary_dilation(strength > 0, iterations=2)

    def effect_and_t(series):
        effect = series @ course / count
        error = (series - effect[..., None] * course).std(-1, ddof=2)
        return effect / sigma, effect / error * count**0.5

    for method, denoise in methods.items():
        effect, t = effect_and_t(denoise(rician(active, sigma)))
        threshold = np.quantile(t[strength == 0], 0.999)
        for size in sizes:
            spots = strength == size
            yield (
                f"{size} sigma: voxels found at 0.1% false, %",
                method,
                100 * np.mean(t[spots] > threshold),
            )
            yield f"{size} sigma: effect kept, %", method, 100 * effect[spots].mean() / size
        yield "1 sigma: effect in the next voxel, %", method, 100 * effect[beside].mean()
        yield "false at a nominal 0.1%, %", method, 100 * np.mean(t[far] > 3.17)
        # The difference of two draws has no anatomy that both lost.
        noise = denoise(rician(rest, sigma, 1)) - denoise(rician(rest, sigma, 2))
        yield "noise left, in sigmas", method, noise.std() / sigma / 2**0.5
        yield "its correlation with the next voxel", method, correlation(noise, 0)
        yield "its correlation with the next volume", method, correlation(noise, 3)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--server", help="by default it starts build/bin/stillvox-server")
    address = parser.parse_args().server
    with ExitStack() as stack:
        if address is None:
            program = Path(__file__).resolve().parents[2] / "build/bin/stillvox-server"
            address = stack.enter_context(ServerProcess(program)).address
        client = stack.enter_context(stillvox.Client(address))
        methods = {
            "noisy": lambda series: series,
            "joint": lambda series: client.denoise(series, frames="joint"),
            "dwidenoise": dwidenoise,
        }
        for study in diffusion, relaxometry, activation:
            rows = {}
            for name, _, value in study(methods, Brain(SHAPE)):
                rows.setdefault(name, []).append(value)
            print(f"{study.__doc__}\n{'':44}", *(f"{method:>10}" for method in methods))
            for name, values in rows.items():
                print(f"{name:44}", *(f"{value:10.2f}" for value in values), flush=True)


if __name__ == "__main__":
    main()
