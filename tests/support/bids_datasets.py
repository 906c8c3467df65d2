"""Makes BIDS datasets, and reads derivatives, without any of Stillvox's code."""

import json
import subprocess
import sys
import zlib
from dataclasses import dataclass, field
from html.parser import HTMLParser
from importlib.util import find_spec
from pathlib import Path

import nibabel as nib
import numpy as np

SHAPE = (6, 7, 5)


class Dataset:
    def __init__(self, root):
        self.root = root
        self.write("dataset_description.json", {"Name": "Study", "BIDSVersion": "1.10.0"})

    def path(self, name):
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        return self.root / name

    def write(self, name, contents):
        text = json.dumps(contents) if isinstance(contents, dict) else contents
        self.path(name).write_bytes(text.encode() if isinstance(text, str) else text)

    def image(self, name, voxels=None, *, volumes=None, affine=None, **sidecar):
        """By default its voxels are unlike any other image's. Returns them."""
        if voxels is None:
            random = np.random.default_rng(zlib.crc32(name.encode(errors="replace")))
            voxels = random.gamma(9, 10, (*SHAPE, volumes) if volumes else SHAPE)
        voxels = voxels.astype("f4")
        image = nib.Nifti1Image(voxels, np.eye(4) if affine is None else affine)
        image.header.set_xyzt_units("mm", "sec")
        image.to_filename(self.path(name))
        if sidecar:
            self.write(name.split(".nii")[0] + ".json", sidecar)
        return voxels

    def phase(self, name, volumes=None, **sidecar):
        random = np.random.default_rng(zlib.crc32(name.encode()))
        voxels = random.uniform(-3, 3, (*SHAPE, volumes) if volumes else SHAPE)
        return self.image(name, voxels, Units="rad", **sidecar)


def result(out, source):
    """The path of a source file's result."""
    start, end = source.rsplit("_", 1)
    return out / f"{start}_desc-denoised_{end}"


def sidecar(out, source):
    return json.loads(result(out, source.split(".nii")[0] + ".json").read_text())


def images(out):
    return set(out.rglob("*.nii*"))


def snapshot(folder):
    """Shows a file that was written again, even with the same bytes."""
    files = [path for path in folder.rglob("*") if path.is_file()]
    return {
        path: (path.stat().st_ino, path.stat().st_mtime_ns, path.read_bytes()) for path in files
    }


def validator_errors(folder):
    """Runs the BIDS validator offline: its own launcher would allow it the network."""
    bundle = Path(find_spec("bids_validator_deno").origin).with_name("bids-validator.js")
    deno = Path(sys.executable).with_name("deno")
    command = [deno, "run", "--no-prompt", "--allow-read", "--allow-env", bundle, folder, "--json"]
    environment = {"DENO_NO_UPDATE_CHECK": "1", "DENO_DIR": str(folder.parent / ".deno")}
    done = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=300)
    assert done.stdout, done.stderr
    report = json.loads(done.stdout)
    assert report["summary"]["subjects"]
    return [issue for issue in report["issues"]["issues"] if issue["severity"] == "error"]


@dataclass
class Card:
    outlier: bool
    name: str = ""
    text: str = ""
    pictures: dict = field(default_factory=dict)


class Page(HTMLParser):
    def __init__(self, out):
        super().__init__()
        self.cards, self.items, self.tags, self._open = [], [], set(), []
        self.text = ""
        self.feed((out / "report.html").read_text(errors="replace"))

    def handle_starttag(self, tag, attributes):
        attributes = dict(attributes)
        self.tags |= {tag, *attributes}
        if tag == "article":
            self.cards.append(Card(attributes.get("class") == "outlier"))
        elif tag == "img":
            self.cards[-1].pictures[attributes["alt"]] = attributes["src"]
        elif tag == "li":
            self.items.append("")
        self._open.append(tag)

    def handle_endtag(self, tag):
        while self._open.pop() != tag:
            pass

    def handle_data(self, text):
        self.text += text
        if "h3" in self._open:
            self.cards[-1].name += text
        elif "article" in self._open:
            self.cards[-1].text += text
        elif "li" in self._open:
            self.items[-1] += text
