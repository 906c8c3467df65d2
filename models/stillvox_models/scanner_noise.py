"""A served model with no settings on real and simulated scanner noise, beside BM4D."""

from collections.abc import Iterable, Iterator
from statistics import mean

import numpy as np

from stillvox import Client
from stillvox_models.peers import cached_gain
from stillvox_models.trials import NoisyScan
from stillvox_models.verdict import Verdict, at_least, at_most


def real(client: Client, scans: Iterable[NoisyScan]) -> Iterator[Verdict]:
    """Prints a table of gains in PSNR, and then judges it."""
    print("| Scan | BM4D | No settings |\n|---|---|---|")
    gains, leads = [], []
    for scan in scans:
        gain, peer = scan.gain(client.denoise(scan.noisy)), cached_gain(scan)
        print(f"| {scan.name} | {peer:.2f} | {gain:.2f} |", flush=True)
        gains.append(gain)
        leads.append(gain - peer)
    print()
    yield at_least("Real repeats: mean lead over BM4D, dB", mean(leads), 0)
    yield at_least("Real repeats: least gain, dB", min(gains), -0.2)


def simulated(client: Client, scans: Iterable[NoisyScan]) -> Iterator[Verdict]:
    """Likewise."""
    print(
        "| Acquisition | BM4D | Sigma given | No settings | Estimate / sigma |\n" + "|---" * 5 + "|"
    )
    losses, misses, leads = [], [], []
    for scan in scans:
        maps = client.run(scan.noisy, ["denoised", "sigma"]).maps
        blind = scan.gain(maps["denoised"])
        given = scan.gain(client.denoise(scan.noisy, sigma=scan.sigma))
        ratio = float(np.mean((maps["sigma"] / scan.sigma)[scan.judged]))
        losses.append(given - blind)
        misses.append(abs(ratio - 1))
        peer = ""
        if scan.power is not None:
            leads.append(blind - cached_gain(scan))
            peer = f"{cached_gain(scan):.2f}"
        print(f"| {scan.name} | {peer} | {given:.2f} | {blind:.2f} | {ratio:.2f} |", flush=True)
    print()
    yield at_most("Acquisitions, no settings: largest loss, dB", max(losses), 0.5)
    yield at_most("Acquisitions: largest error of sigma, %", 100 * max(misses), 15)
    yield at_least("Correlated noise: mean lead over BM4D, dB", mean(leads), 1)
