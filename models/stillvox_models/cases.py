"""What a denoiser must get right besides its PSNR. Each figure is the worst of its inputs."""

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


def _blurs(volume: Volume) -> Iterator[Volume]:
    """Gaussian blurs with any widths in and across the slices, which lie along the first axis."""
    for across in 0, 0.3, 0.4, 0.5, 0.6, 0.8, 1, 1.3, 1.6:
        for within in 0.3, 0.4, 0.5, 0.6, 0.8, 1, 1.3, 1.6, 2, 2.5:
            yield ndimage.gaussian_filter(volume, (across, within, within))


def whole_scan(client: Client, colin: Volume) -> Iterator[Verdict]:
    for sigma, bar in (0.05, 36.3), (0.15, 31.2):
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
    """Each form has the noise of the magnitude that it is compared with, in every component."""
    losses, gains = [], []
    for clean in crops:
        for sigma in SIGMAS:
            noisy = add_noise(clean, sigma)
            plain = psnr(client.denoise(noisy, noise="gaussian"), clean)
            for sign, offset in np.array([(-1, 0), (1, -0.5)], np.float32):
                result = client.denoise(sign * noisy + offset)
                losses.append(plain - psnr(sign * (result - offset), clean))
            # One turn of phase along each axis.
            turns = sum(np.ix_(*(np.arange(length) / length for length in clean.shape)))
            phase = np.exp(2j * np.pi * turns)
            noise = noisy - clean
            image = clean * phase + noise + 1j * noise[::-1, ::-1, ::-1]
            magnitude = np.abs(client.denoise(image.astype(np.complex64)))
            gains.append(psnr(magnitude, clean) - plain)
    yield at_most("Negated, or shifted below zero: loss, dB", max(losses), 0.3)
    yield at_most("Complex, with a winding phase: loss of the magnitude, dB", -min(gains), 2)


def varying_sigma(client: Client, crops: Iterable[Volume]) -> Iterator[Verdict]:
    misses = []
    for clean in crops:
        sigma = np.linspace(SIGMAS[0], 3 * SIGMAS[0], clean.shape[-1], dtype=np.float32)
        found = client.run(clean + sigma * _unit_noise(clean.shape), "sigma").maps["sigma"]
        misses.append(_rms((found / sigma - 1)[clean > FOREGROUND]))
    yield at_most("Sigma varying threefold: RMS error of the map, %", 100 * max(misses), 15)


def _zero_fill(volume: Volume) -> Volume:
    """Keeps the middle half of k-space along y and x."""
    kept = np.outer(*(np.abs(np.fft.fftfreq(length)) < 0.25 for length in volume.shape[1:]))
    return np.fft.ifft2(np.fft.fft2(volume) * kept).real.astype(np.float32)


def zero_filled(client: Client, crops: Iterable[Volume]) -> Iterator[Verdict]:
    gains, leads = [], []
    for clean in map(_zero_fill, crops):
        noise = _zero_fill(_unit_noise(clean.shape))
        for sigma in SIGMAS:
            noisy = clean + noise * np.float32(sigma / noise.std())
            score = psnr(client.denoise(noisy), clean)
            gains.append(score - psnr(noisy, clean))
            leads.append(score - max(psnr(blurred, clean) for blurred in _blurs(noisy)))
    yield at_least("Zero-filled twofold in plane: gain, dB", min(gains), 3)
    yield at_least("Zero-filled twofold in plane: lead over the best blur, dB", min(leads), 1)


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


def repeats(client: Client, scans: list[Volume]) -> Iterator[Verdict]:
    """Judges each real repeat by the mean of the others, scaled to its brightness."""
    leads = []
    for i, scan in enumerate(scans):
        others = np.mean(scans[:i] + scans[i + 1 :], 0)
        noisy = np.asarray(scan / np.percentile(scan, 99.9), np.float32)
        target = others * (noisy.sum() / others.sum())
        best = max(psnr(volume, target) for volume in (noisy, *_blurs(noisy)))
        leads.append(psnr(client.denoise(noisy), target) - best)
    yield at_least("Real repeats: lead over the input and the best blur, dB", min(leads), 0)
