"""What a denoiser must get right besides its PSNR. Each figure is the worst of its inputs."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import ArrayLike
from scipy import ndimage

from stillvox import Client
from stillvox_models.trials import NOISES, SIGMAS
from stillvox_models.verdict import Verdict, at_least, at_most
from stillvox_models.volumes import FOREGROUND, Volume, add_noise, psnr

# The served model again, with the largest tiles that a manifest allows.
UNTILED_MODEL = "untiled"
UNTILED_VOXELS = 1 << 23


def _rms(values: ArrayLike) -> float:
    return float(np.sqrt(np.mean(np.square(values, dtype=np.float64))))


def _unit_noise(shape: tuple[int, ...]) -> Volume:
    return add_noise(np.zeros(shape, np.float32), 1)


def whole_scan(client: Client, colin: Volume) -> Iterator[Verdict]:
    for sigma, bar in (0.05, 36.8), (0.15, 32.1):
        score = psnr(client.denoise(add_noise(colin, sigma), sigma=sigma, noise="gaussian"), colin)
        yield at_least(f"The whole Colin27 at {sigma:.0%} Gaussian, dB", score, bar)
    change = _rms(client.denoise(colin) - colin) / _rms(colin)
    yield at_most("The clean Colin27: change, % of its RMS", 100 * change, 1)


def uniform(client: Client) -> Iterator[Verdict]:
    flat = np.ones((48, 48, 48), np.float32)
    mean = client.denoise(add_noise(flat, 0.5, rician=True)).mean()
    yield at_most("Uniform, Rician at SNR 2: bias, %", 100 * abs(mean - 1), 3)
    left = max(client.denoise(add_noise(0 * flat, 1, n == "rician")).std() for n in NOISES)
    yield at_most("Pure noise: deviation left, in sigmas", left, 0.15)
    yield at_most("A constant: change, %", 100 * np.abs(client.denoise(flat) - 1).max(), 0.01)


def signed(client: Client, crops: Iterable[Volume]) -> Iterator[Verdict]:
    """A negated image may still be a magnitude. A shifted one cannot, nor may its reference."""
    negated, shifted, offset = [], [], np.float32(0.5)
    for clean, sigma in itertools.product(crops, SIGMAS):
        noisy = add_noise(clean, sigma)
        negated.append(psnr(client.denoise(noisy), clean) - psnr(-client.denoise(-noisy), clean))
        plain = psnr(client.denoise(noisy, noise="gaussian"), clean)
        shifted.append(plain - psnr(client.denoise(noisy - offset) + offset, clean))
    yield at_most("Negated: loss, dB", max(negated), 0.3)
    yield at_most("Shifted below zero: loss, dB", max(shifted), 0.3)


def complex_values(client: Client, crops: Iterable[Volume]) -> Iterator[Verdict]:
    """Compares the result's magnitude with the result of the same input's magnitude."""
    leads: dict[str, list[float]] = defaultdict(list)
    for clean in crops:
        generator = np.random.default_rng(1)
        z, y, x = np.indices(clean.shape)
        phases = {
            "a slow phase": (z + y + x) / 15,
            "a ramp of 1.5 rad a voxel": 1.5 * y,
            "a jump at each slice": generator.uniform(0, 2 * np.pi, len(clean))[z],
            "a random phase at each voxel": generator.uniform(0, 2 * np.pi, clean.shape),
        }
        real, imaginary = generator.standard_normal((2, *clean.shape))
        for (name, phase), sigma in itertools.product(phases.items(), (SIGMAS[0], SIGMAS[-1])):
            image = clean * np.exp(1j * phase) + sigma * (real + 1j * imaginary)
            joint = np.abs(client.denoise(image.astype(np.complex64)))
            alone = client.denoise(np.abs(image).astype(np.float32))
            leads[name].append(psnr(joint, clean) - psnr(alone, clean))
    for name, found in leads.items():
        yield at_least(f"Complex, with {name}: lead over the magnitude alone, dB", min(found), 0)


def coils(client: Client, colin: Volume) -> Iterator[Verdict]:
    """A uniform head in air, whose signal over all coils is twice one coil's sigma."""
    head = ndimage.binary_fill_holes(ndimage.uniform_filter(colin[70:102], 5) > 2 * FOREGROUND)
    inner = ndimage.binary_erosion(head, iterations=3)
    for count in 4, 32:
        squares = np.random.default_rng(0).noncentral_chisquare(2 * count, 4.0 * head)
        for name, sigma in ("given", 1), ("estimated", None):
            result = client.denoise(np.sqrt(squares).astype(np.float32), coils=count, sigma=sigma)
            bias = abs(result[inner].mean() / 2 - 1)
            yield at_most(f"{count} coils at SNR 2, sigma {name}: bias, %", 100 * bias, 3)


def varying_sigma(client: Client, crops: Iterable[Volume]) -> Iterator[Verdict]:
    misses = []
    for clean in crops:
        sigma = np.linspace(SIGMAS[0], 3 * SIGMAS[0], clean.shape[-1], dtype=np.float32)
        found = client.run(clean + sigma * _unit_noise(clean.shape), "sigma").maps["sigma"]
        misses.append(_rms((found / sigma - 1)[clean > FOREGROUND]))
    yield at_most("Sigma varying threefold: RMS error of the map, %", 100 * max(misses), 15)


def lesions(client: Client, crops: Iterable[Volume]) -> Iterator[Verdict]:
    """Compares the results of one noisy input with and without a grid of lesions."""
    kept = []
    for clean in crops:
        centres = np.zeros(clean.shape, bool)
        centres[8:-4:16, 8:-4:24, 8:-4:24] = True
        inside = ndimage.maximum_filter(centres & (clean > 0.2), 3)
        for sigma in SIGMAS:
            noisy, contrast = add_noise(clean, sigma), np.float32(4 * sigma)
            plain, spotted = (
                client.denoise(image, sigma=sigma, noise="gaussian")
                for image in (noisy, noisy + inside * contrast)
            )
            kept.append((spotted - plain)[inside].mean() / contrast)
    yield at_least("Lesions of 3³ voxels and 4 sigma: contrast kept, %", 100 * min(kept), 80)


def tiling(client: Client, colin: Volume) -> Iterator[Verdict]:
    """A seam would make one plane's residual stronger or weaker than it is without tiles."""
    clean, sigma = colin, SIGMAS[1]
    noisy = add_noise(clean, sigma)
    tiled, whole = (client.denoise(noisy, model=name) for name in ("", UNTILED_MODEL))
    yield at_most("Tiled against whole, dB", abs(psnr(tiled, clean) - psnr(whole, clean)), 0.05)
    seams = []
    for plane in (0, 1), (0, 2), (1, 2):
        ratio = (noisy - tiled).std(plane) / (noisy - whole).std(plane)
        seams += [np.abs(ratio - 1).max(), np.abs((tiled - whole).mean(plane)).max() / sigma]
    yield at_most("Tiled against whole: a plane's residual, % of sigma", 100 * max(seams), 2)


def masked(client: Client, colin: Volume) -> Iterator[Verdict]:
    """The server skips the bricks outside a mask, so the network sees less around the head."""
    head = ndimage.binary_fill_holes(ndimage.uniform_filter(colin, 5) > 2 * FOREGROUND)
    noisy = add_noise(colin, SIGMAS[1])
    plain, within = client.denoise(noisy), client.denoise(noisy, mask=head)
    loss = psnr(plain[head], colin[head]) - psnr(within[head], colin[head])
    yield at_most("A masked head: loss inside the mask, dB", loss, 0.1)
