"""dcm2niix and dciodvfy, the independent readers."""

import json
import re
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest

# What a result may say otherwise than its source.
CHANGED = {"SeriesNumber", "SeriesDescription", "ImageType", "RawImage", "ProtocolName"}


def need(program):
    return shutil.which(program) or pytest.skip(f"no {program}")


@dataclass
class Converted:
    path: Path
    values: np.ndarray
    affine: np.ndarray
    step: float
    sidecar: dict
    gradients: list


def convert(folder, scratch):
    """Each image that dcm2niix finds, by its source's series number and its suffixes."""
    out = Path(tempfile.mkdtemp(dir=scratch))
    command = [need("dcm2niix"), "-g", "i", "-f", "%s", "-o", out, folder]
    subprocess.run(command, check=True, capture_output=True, timeout=300)
    found = {}
    for path in sorted(out.glob("*.nii")):
        number, suffix = re.fullmatch(r"(\d+)(.*)", path.stem).groups()
        image = nib.load(path)
        texts = [path.with_suffix(end) for end in (".json", ".bval", ".bvec")]
        sidecar, *gradients = (text.read_text() if text.exists() else "{}" for text in texts)
        found[f"{int(number) % 10000}{suffix}"] = Converted(
            path,
            image.get_fdata(),
            image.affine,
            image.dataobj.slope,
            json.loads(sidecar),
            gradients,
        )
    return found


def assert_same_scan(source, result):
    assert result.values.shape == source.values.shape
    np.testing.assert_array_equal(result.affine, source.affine)
    assert result.gradients == source.gradients
    kept = [
        {name: value for name, value in image.sidecar.items() if name not in CHANGED}
        for image in (source, result)
    ]
    assert kept[0] == kept[1]


def errors_in(path):
    command = [need("dciodvfy"), path]
    said = subprocess.run(command, capture_output=True, timeout=300).stderr
    return {line for line in said.decode("latin-1").splitlines() if line.startswith("Error")}
