"""Reads and writes a model's folder: manifest.json and weights.safetensors."""

import json
import os
import zlib
from pathlib import Path
from typing import Any, Self

from safetensors.torch import load, save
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
        manifest, path = read_manifest(folder), folder / "weights.safetensors"
        weights = path.read_bytes()
        if manifest.pop("crc32", None) not in (None, zlib.crc32(weights)):
            raise ValueError(f"{path} is damaged: its CRC-32 is not the manifest's crc32")
        model = cls(manifest)
        model.load_state_dict(load(weights))
        return model

    def save(self, folder: Path, notes: dict[str, str] | None = None) -> None:
        """Writes UNets in float16. A server that is reading the folder sees whole files."""
        tensors = {
            name: (value.half() if "unet" in name.split(".") else value).cpu().contiguous()
            for name, value in self.state_dict().items()
        }
        weights = save(tensors, notes)
        manifest = self.manifest | {"crc32": zlib.crc32(weights)}
        files = {
            "weights.safetensors": weights,
            "manifest.json": (json.dumps(manifest, indent=2) + "\n").encode(),
        }
        folder.mkdir(parents=True, exist_ok=True)
        # The two belong together, so neither is replaced until both are on the disk.
        for name, content in files.items():
            with (folder / f".{name}.part").open("wb") as partial:
                partial.write(content)
                partial.flush()
                os.fsync(partial.fileno())
        for name in files:
            (folder / f".{name}.part").replace(folder / name)
