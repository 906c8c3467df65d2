"""A served model beside its peers, on the trials of trials.py."""

from collections.abc import Container, Iterator
from dataclasses import dataclass
from statistics import mean

import stillvox
from stillvox_models.peers import PEERS, cached_scores
from stillvox_models.trials import Trial, make_trials
from stillvox_models.verdict import Verdict, at_least, at_most
from stillvox_models.volumes import Volume, psnr


@dataclass
class Row:
    trial: Trial
    peers: dict[str, float]
    given: float
    blind: float
    # The estimate over the added noise.
    sigma_ratio: float


def _score(client: stillvox.Client, trial: Trial) -> Row:
    given = client.denoise(trial.noisy, sigma=trial.sigma, noise=trial.noise)
    blind = client.run(trial.noisy)
    scores = (psnr(volume, trial.clean) for volume in (given, blind.maps["denoised"]))
    return Row(trial, cached_scores(trial), next(scores), next(scores), blind.sigma / trial.sigma)


def compare(
    client: stillvox.Client, scans: dict[str, Volume], clean: Container[str]
) -> Iterator[Verdict]:
    """Prints a table of PSNR in dB, a row at a time, and then judges it."""
    titles = ["Scan", "Noise", "Noisy", *PEERS, "Sigma given", "No settings", "Estimate / sigma"]
    print(f"| {' | '.join(titles)} |\n{'|---' * len(titles)}|")
    rows = []
    for trial in make_trials(scans):
        rows.append(row := _score(client, trial))
        scores = [psnr(trial.noisy, trial.clean), *(row.peers[name] for name in PEERS)]
        figures = [f"{x:.2f}" for x in (*scores, row.given, row.blind, row.sigma_ratio)]
        cells = [trial.scan, f"{trial.sigma:.0%} {trial.noise.capitalize()}", *figures]
        print(f"| {' | '.join(cells)} |", flush=True)
    print()

    leads = [row.given - row.peers["BM4D"] for row in rows if row.trial.noise == "gaussian"]
    yield at_least("Gaussian: mean lead over BM4D, dB", mean(leads), 1)
    yield at_least("Gaussian: least lead over BM4D, dB", min(leads), 0)
    leads = [row.given - max(row.peers.values()) for row in rows if row.trial.noise == "rician"]
    yield at_least("Rician: mean lead over each trial's best peer, dB", mean(leads), 1)
    # With no settings a scan's own noise is removed too, which its reference would count as error.
    rows = [row for row in rows if row.trial.scan in clean]
    yield at_most("No settings: largest loss, dB", max(r.given - r.blind for r in rows), 0.3)
    miss = max(abs(row.sigma_ratio - 1) for row in rows)
    yield at_most("No settings: largest error of sigma, %", 100 * miss, 10)
