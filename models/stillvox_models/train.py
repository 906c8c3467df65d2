"""Trains a model on a folder of NIfTI scans: python -m stillvox_models.train SCANS OUT."""

import argparse
import json
import random
import signal
import threading
import time
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import load_file

from stillvox_models.adaptive.denoiser import AdaptiveDenoiser
from stillvox_models.denoiser import Denoiser
from stillvox_models.model_folder import StoredModel, read_manifest
from stillvox_models.training.anatomy import Anatomy
from stillvox_models.training.objectives import objective_of
from stillvox_models.training.patches import Bank
from stillvox_models.training.step import FULL_RATE, STEPS_A_ROUND, Layout, Stepper
from stillvox_models.training.warm_start import take_weights

DEFAULT_MANIFEST = Path(__file__).resolve().parents[1] / "default" / "manifest.json"

_ARCHITECTURES: dict[str, type[StoredModel]] = {
    "adaptive_unet": AdaptiveDenoiser,
    "residual_unet": Denoiser,
}

# Each layout's share of the steps. Group statistics depend on a tile's size, so the networks also
# meet slabs, and thin tiles along each axis.
LAYOUTS = {
    Layout(12, (48, 48, 48)): 0.41,
    Layout(12, (48, 48, 48), is_complex=True): 0.12,
    Layout(12, (48, 48, 48), masked=True): 0.04,
    Layout(10, (16, 96, 96)): 0.17,
    Layout(3, (64, 96, 96)): 0.13,
    Layout(2, (48, 128, 128), masked=True): 0.05,
    Layout(12, (4, 128, 128)): 0.05,
    Layout(12, (128, 4, 128)): 0.015,
    Layout(12, (128, 128, 4)): 0.015,
}
_WARM_UP_STEPS = 50
_ROUNDS_A_CUBE = 3
_SAVE_SECONDS = 20


def _progress(folder: Path) -> tuple[int, float] | None:
    """The steps and seconds that the folder's model has had, if there is one."""
    if not (weights := folder / "weights.safetensors").exists():
        return None
    with safe_open(weights, "pt") as file:
        notes = file.metadata() or {}
    return int(notes.get("steps", 0)), float(notes.get("seconds", 0))


def _make_model(arguments: argparse.Namespace, resumes: bool) -> StoredModel:
    manifest = (
        read_manifest(arguments.out) if resumes else json.loads(arguments.manifest.read_text())
    )
    if (name := manifest.get("architecture")) not in _ARCHITECTURES:
        raise SystemExit(
            f"error: {name!r} cannot be trained; only {' and '.join(_ARCHITECTURES)} can"
        )
    if resumes:
        return _ARCHITECTURES[name].load(arguments.out)
    model = _ARCHITECTURES[name](manifest)
    if arguments.start:
        take_weights(model, load_file(arguments.start / "weights.safetensors"))
    return model


def _choose(layouts: dict[Layout, float]) -> Layout:
    return random.choices(list(layouts), list(layouts.values()))[0]


def _train_estimator(
    stepper: Stepper,
    layouts: dict[Layout, float],
    seconds: float,
    share: float,
    stop: threading.Event,
) -> None:
    """A new estimator must be of some use before the UNet learns to rely on it."""
    real = {layout: share for layout, share in layouts.items() if not layout.is_complex}
    start, rounds = time.monotonic(), 0
    while time.monotonic() < start + seconds and not stop.is_set():
        rounds += 1
        stepper.round(_choose(real), share * min(rounds / _WARM_UP_STEPS, 1), estimator_only=True)
        if rounds % (2 * _ROUNDS_A_CUBE) == 0:
            stepper.bank.renew()
        if rounds % 500 == 0:
            print(f"estimator step {rounds}: {stepper.loss_sums[1] / 500:.3f}", flush=True)
            stepper.loss_sums.zero_()
    stepper.loss_sums.zero_()


def train(arguments: argparse.Namespace, stop: threading.Event) -> None:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    progress = _progress(arguments.out)
    step, seconds = progress or (0, 0.0)
    random.seed(step)
    torch.manual_seed(step)
    objective = objective_of(_make_model(arguments, progress is not None).to(device))
    layouts, side = LAYOUTS, 128
    if arguments.patch:
        cube, side = (arguments.patch,) * 3, 2 * arguments.patch
        layouts = {
            Layout(8, cube): 0.7,
            Layout(8, cube, True): 0.2,
            Layout(8, cube, False, True): 0.1,
        }
    if not objective.takes_complex:
        layouts = {layout: share for layout, share in layouts.items() if not layout.is_complex}
    if arguments.clean and not isinstance(objective.model, AdaptiveDenoiser):
        raise SystemExit("error: --clean needs a model of the architecture adaptive_unet")
    anatomy = Anatomy(arguments.scans, side, device)
    bank = Bank(anatomy, 192 if device.type == "cuda" else 16)
    stepper = Stepper(objective, bank, arguments.rate)

    def scheduled() -> float:
        return float(min(max(1 - seconds / arguments.seconds, 0) / 0.8, 1))

    print(f"Training on {device} from step {step}, with {len(anatomy.scans)} scans", flush=True)
    _train_estimator(stepper, layouts, arguments.estimator_seconds, scheduled(), stop)
    if arguments.clean and isinstance(stepper.averaged, AdaptiveDenoiser):
        anatomy.add_cleaned_copies(stepper.averaged)
        bank.refill()
    first_step, start = step, time.monotonic() - seconds
    saved_step, saved_seconds = step, seconds
    while seconds < arguments.seconds:
        # Adam's and Muon's averages are not saved, so a resumed run warms up again.
        warm_up = min((step - first_step + STEPS_A_ROUND) / _WARM_UP_STEPS, 1)
        stepper.round(_choose(layouts), warm_up * scheduled())
        if step // STEPS_A_ROUND % _ROUNDS_A_CUBE == 0:
            bank.renew()

        step, seconds = step + STEPS_A_ROUND, time.monotonic() - start
        if stop.is_set() or seconds >= min(saved_seconds + _SAVE_SECONDS, arguments.seconds):
            unet, estimator = stepper.loss_sums * STEPS_A_ROUND / (step - saved_step)
            print(f"step {step}, {seconds:.0f} s: loss {unet:.3f}, estimator {estimator:.3f}")
            if not (unet + estimator).isfinite():
                raise SystemExit("error: the loss is not finite; the last good weights are kept")
            stepper.averaged.save(arguments.out, {"steps": str(step), "seconds": f"{seconds:.1f}"})
            stepper.loss_sums.zero_()
            saved_step, saved_seconds = step, seconds
            if stop.is_set():
                return


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scans", type=Path, help="a folder of clean magnitude scans")
    parser.add_argument("out", type=Path, help="the model folder; training resumes if it exists")
    parser.add_argument("--seconds", type=float, default=300, help="training time, in all runs")
    parser.add_argument("--manifest", type=Path, default=DEFAULT_MANIFEST, help="for a new model")
    parser.add_argument(
        "--from", type=Path, dest="start", help="a model whose weights a new one starts with"
    )
    parser.add_argument(
        "--estimator-seconds", type=float, default=0, help="first train the estimator alone"
    )
    parser.add_argument("--rate", type=float, default=FULL_RATE, help="the UNet's learning rate")
    parser.add_argument(
        "--clean", action="store_true", help="also train on scans that the model has denoised"
    )
    parser.add_argument("--patch", type=int, help="use cubes of this side, a multiple of 4")
    arguments = parser.parse_args()
    if arguments.patch is not None and (arguments.patch < 4 or arguments.patch % 4):
        parser.error(f"--patch is {arguments.patch}; it must be a positive multiple of 4")
    stop = threading.Event()
    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, lambda *_: stop.set())
    train(arguments, stop)


if __name__ == "__main__":
    main()
