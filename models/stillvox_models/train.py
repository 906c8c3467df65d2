"""Trains a model on a folder of NIfTI scans: python -m stillvox_models.train SCANS OUT."""

import argparse
import copy
import json
import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from safetensors import safe_open

from stillvox_models.denoiser import Denoiser
from stillvox_models.layers import half_precision
from stillvox_models.training.anatomy import Anatomy
from stillvox_models.training.patches import Bank
from stillvox_models.training.step import STEPS_A_ROUND, Layout, Stepper

DEFAULT_MANIFEST = Path(__file__).resolve().parents[1] / "default" / "manifest.json"

# Each layout's share of the steps. Group statistics depend on a tile's size, so the network also
# meets slabs, and thin tiles along each axis.
LAYOUTS = {
    Layout(12, (48, 48, 48)): 0.68,
    Layout(12, (48, 48, 48), masked=True): 0.12,
    Layout(2, (48, 128, 128), masked=True): 0.125,
    Layout(12, (4, 128, 128)): 0.025,
    Layout(12, (128, 4, 128)): 0.025,
    Layout(12, (128, 128, 4)): 0.025,
}
_RATE = 2e-3
_WARM_UP_STEPS = 50
_SAVE_SECONDS = 20


def _progress(folder: Path) -> tuple[int, float] | None:
    """The steps and seconds that the folder's model has had, if there is one."""
    if not (weights := folder / "weights.safetensors").exists():
        return None
    with safe_open(weights, "pt") as file:
        notes = file.metadata() or {}
    return int(notes.get("steps", 0)), float(notes.get("seconds", 0))


def _load_libraries(model: Denoiser, device: torch.device) -> None:
    """The first pass on a GPU takes seconds, which are better spent while the scans are read."""
    image = torch.ones(1, 1, 8, 8, 8, device=device)
    yes = image[..., :1, :1, :1]
    with half_precision(device):
        denoised = model(image, image, yes, image, yes)
    denoised.sum().backward()


def train(arguments: argparse.Namespace, stop: threading.Event) -> None:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    progress = _progress(arguments.out)
    step, seconds = progress or (0, 0.0)
    random.seed(step)
    torch.manual_seed(step)
    if progress:
        model = Denoiser.load(arguments.out)
    else:
        model = Denoiser(json.loads(arguments.manifest.read_text()))
    layouts, side = LAYOUTS, 128
    if arguments.patch:
        cube, side = (arguments.patch,) * 3, 2 * arguments.patch
        layouts = {Layout(8, cube): 0.8, Layout(8, cube, masked=True): 0.2}
    with ThreadPoolExecutor(1) as pool:
        loading = pool.submit(_load_libraries, copy.deepcopy(model.to(device)), device)
        anatomy = Anatomy(arguments.scans, side, device)
        loading.result()
    bank = Bank(anatomy, 128 if device.type == "cuda" else 16, cleaner=model)
    stepper = Stepper(model, bank)

    first_step, start = step, time.monotonic() - seconds
    saved_step, saved_seconds = step, seconds
    print(f"Training on {device} from step {step}, with {len(anatomy.scans)} scans", flush=True)
    while seconds < arguments.seconds:
        # Adam's and Muon's averages are not saved, so a resumed run warms up again.
        warm_up = min((step - first_step + STEPS_A_ROUND) / _WARM_UP_STEPS, 1)
        rate = _RATE * warm_up * min((1 - seconds / arguments.seconds) / 0.8, 1)
        stepper.round(random.choices(list(layouts), list(layouts.values()))[0], rate)
        bank.renew()

        step, seconds = step + STEPS_A_ROUND, time.monotonic() - start
        if stop.is_set() or seconds >= min(saved_seconds + _SAVE_SECONDS, arguments.seconds):
            means = stepper.loss_sums * STEPS_A_ROUND / (step - saved_step)
            print(f"step {step}, {seconds:.0f} s: loss {means[0]:.3f}, sigma {means[1]:.3f}")
            if not means.isfinite().all():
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
