"""Scores BM4D, DIPY's nlmeans and ANTs DenoiseImage on each input that has no cached score."""

import argparse
import hashlib
import json
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np

from stillvox_models.scoring_inputs import Inputs, add_arguments
from stillvox_models.trials import NoisyScan, Trial, make_trials
from stillvox_models.volumes import Volume, psnr

CACHE = Path(__file__).resolve().parents[1] / "peer_scores.json"


def _invert_rician_mean(mean: Volume, sigma: float) -> Volume:
    """The signal whose magnitude under Rician noise has this mean."""
    from scipy.special import hyp1f1

    snr = np.linspace(0, 200, 20001)
    expected = np.sqrt(np.pi / 2) * hyp1f1(-0.5, 1, -(snr**2) / 2)
    return np.asarray(sigma * np.interp(mean / sigma, expected, snr), np.float32)


def _bm4d(trial: Trial) -> Volume:
    """Its Python package has no Rician mode, so the bias is removed from its result."""
    from bm4d import bm4d

    result = np.asarray(bm4d(trial.noisy, trial.sigma), np.float32)
    return _invert_rician_mean(result, trial.sigma) if trial.noise == "rician" else result


def _nlmeans(trial: Trial) -> Volume:
    from dipy.denoise.nlmeans import nlmeans

    return np.asarray(nlmeans(trial.noisy, trial.sigma, rician=trial.noise == "rician"), np.float32)


def _ants(trial: Trial) -> Volume:
    """It takes no sigma, and estimates its own."""
    import ants

    result = ants.denoise_image(ants.from_numpy(trial.noisy), noise_model=trial.noise.capitalize())
    return np.asarray(result.numpy(), np.float32)


PEERS = {"BM4D": _bm4d, "nlmeans": _nlmeans, "ANTs": _ants}


def _score_trial(trial: Trial) -> dict[str, float]:
    return {name: psnr(run(trial), trial.clean) for name, run in PEERS.items()}


def _score_scan(scan: NoisyScan) -> dict[str, float]:
    """BM4D is told the noise's spectrum, and has its Rician bias removed where that helps."""
    from bm4d import bm4d

    assert scan.power is not None
    # In a file's order of axes, as its users would call it.
    result = np.asarray(bm4d(scan.noisy.T, scan.power.T * scan.noisy.size).T, np.float32)
    unbiased = _invert_rician_mean(result, float(np.sqrt(scan.power.mean())))
    return {"BM4D": max(scan.gain(result), scan.gain(unbiased) if scan.sigma else -np.inf)}


def _key(case: Trial | NoisyScan) -> str:
    if isinstance(case, Trial):
        digest = hashlib.sha256(case.noisy.tobytes()).hexdigest()[:12]
        return f"{case.scan} {case.noise} {case.sigma} {digest}"
    # These have been through sums whose last bits depend on the processor.
    voxels = case.noisy.astype(np.float64)
    return f"{case.name} {voxels.mean():.4f} {voxels.std():.4f}"


def _read_cache() -> dict[str, dict[str, float]]:
    return dict(json.loads(CACHE.read_text())) if CACHE.exists() else {}


def cached_scores(trial: Trial) -> dict[str, float]:
    """Each peer's PSNR on exactly this input; empty if they have not seen it."""
    return _read_cache().get(_key(trial), {})


def cached_gain(scan: NoisyScan) -> float:
    """BM4D's."""
    return _read_cache()[_key(scan)]["BM4D"]


def _work(inputs: Inputs) -> Iterator[tuple[str, Callable[[], dict[str, float]]]]:
    for trial in make_trials(inputs.scans):
        yield _key(trial), partial(_score_trial, trial)
    for scan in inputs.repeats + inputs.acquisitions:
        if scan.power is not None:
            yield _key(scan), partial(_score_scan, scan)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add_arguments(parser)
    parser.add_argument("--check", action="store_true", help="only exit with 1 if one is missing")
    # scripts/score passes all of its options on.
    arguments = parser.parse_known_args()[0]

    for key, score in _work(Inputs.read(arguments)):
        if key in _read_cache():
            continue
        if arguments.check:
            return 1
        scores = {name: round(value, 3) for name, value in score().items()}
        print(key, scores, flush=True)
        unfinished = CACHE.with_suffix(".part")
        unfinished.write_text(json.dumps({**_read_cache(), key: scores}, indent=1) + "\n")
        unfinished.replace(CACHE)
    return 0


if __name__ == "__main__":
    sys.exit(main())
