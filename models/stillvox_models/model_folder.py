"""Reads and writes a model's folder: manifest.json and weights.safetensors."""

import json
from pathlib import Path
from typing import Any, Self

from safetensors.torch import load_file, save
from torch import nn


def read_manifest(folder: Path) -> dict[str, Any]:
    manifest: dict[str, Any] = json.loads((folder / "manifest.json").read_text())
    return manifest


class StoredModel(nn.Module):
    """A network that is built from its manifest alone."""

    def __init__(self, manifest: dict[str, Any]) -> None:
        super().__init__()
        self.manifest = manifest

    @classmethod
    def load(cls, folder: Path) -> Self:
        model = cls(read_manifest(folder))
        model.load_state_dict(load_file(folder / "weights.safetensors"))
        return model

    def save(self, folder: Path, notes: dict[str, str] | None = None) -> None:
        """Writes UNets in float16. A server that is reading the folder sees whole files."""
        tensors = {
            name: (value.half() if "unet" in name.split(".") else value).cpu().contiguous()
            for name, value in self.state_dict().items()
        }
        files = {
            "weights.safetensors": save(tensors, notes),
            "manifest.json": (json.dumps(self.manifest, indent=2) + "\n").encode(),
        }
        folder.mkdir(parents=True, exist_ok=True)
        for name, content in files.items():
            partial = folder / f".{name}.part"
            partial.write_bytes(content)
            partial.replace(folder / name)
