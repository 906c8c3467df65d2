"""The model that a run of training begins with: a new one, another's copy, or the folder's own."""

import importlib.util
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import safe_open
from safetensors.torch import load_file

from stillvox_models.adaptive.denoiser import AdaptiveDenoiser
from stillvox_models.denoiser import Denoiser
from stillvox_models.model_folder import StoredModel, read_manifest
from stillvox_models.training.warm_start import take_weights

_ARCHITECTURES: dict[str, type[StoredModel]] = {
    "adaptive_unet": AdaptiveDenoiser,
    "residual_unet": Denoiser,
}
_SHIPPED_NAME = "default"


@dataclass(frozen=True)
class Start:
    model: StoredModel
    # What the model in the output folder has had.
    steps: int = 0
    seconds: float = 0


def find_model(name: str) -> Path:
    """A model folder, or else the shipped model of that name."""
    wheel = importlib.util.find_spec("stillvox_server")
    shipped = Path(__file__).resolve().parents[2]
    if wheel and wheel.origin:
        shipped = Path(wheel.origin).with_name("share") / "stillvox" / "models"
    for folder in Path(name), shipped / name:
        if (folder / "manifest.json").is_file():
            return folder
    names = " or ".join(sorted(path.parent.name for path in shipped.glob("*/manifest.json")))
    raise SystemExit(f"error: {name} is not a model folder, nor the shipped {names}")


def _class_of(manifest: dict[str, Any]) -> type[StoredModel]:
    if (name := manifest.get("architecture")) not in _ARCHITECTURES:
        raise SystemExit(
            f"error: {name!r} cannot be trained; only {' and '.join(_ARCHITECTURES)} can"
        )
    return _ARCHITECTURES[name]


def _rename(model: StoredModel, folder: Path) -> None:
    """After its folder, so that it is served beside the model that it came from."""
    name = re.sub(r"[^A-Za-z0-9]+", "-", folder.resolve().name).strip("-")[:50]
    origin = f"version {model.manifest['version']} of {model.manifest['name']}"
    model.manifest = model.manifest | {
        "name": name if name not in ("", model.manifest["name"], _SHIPPED_NAME) else "tuned",
        "version": 1,
        "description": f"Trained further from {origin}. For research use only.",
    }


def holds_model(folder: Path) -> bool:
    return (folder / "weights.safetensors").exists()


def resume(folder: Path, as_new_version: bool) -> Start:
    model = _class_of(read_manifest(folder)).load(folder)
    if as_new_version and model.manifest["name"] == _SHIPPED_NAME:
        _rename(model, folder)
    elif as_new_version:
        model.manifest["version"] += 1
    with safe_open(folder / "weights.safetensors", "pt") as file:
        notes = file.metadata() or {}
    return Start(model, int(notes.get("steps", 0)), float(notes.get("seconds", 0)))


def begin(folder: Path, manifest_file: Path | None, source: Path | None) -> Start:
    """Without a manifest it is like `source`, or like the default model."""
    if source and not manifest_file:
        model = _class_of(read_manifest(source)).load(source)
        _rename(model, folder)
        return Start(model)
    manifest_file = manifest_file or find_model(_SHIPPED_NAME) / "manifest.json"
    manifest = json.loads(manifest_file.read_text())
    model = _class_of(manifest)(manifest)
    if source:
        take_weights(model, load_file(source / "weights.safetensors"))
    return Start(model)
