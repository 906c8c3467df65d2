"""Where the project's files are, and what one run of the benchmark is asked for."""

import os
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[3]
BUILD = Path(os.environ.get("STILLVOX_BUILD", ROOT / "build")).resolve()
BIN = BUILD / "bin"
COLIN27 = ROOT / "samples/colin27_t1w.nii.gz"


@dataclass(frozen=True)
class Setting:
    device: str
    # Of the large volume. The other sizes are in proportion, and the bars are for 256.
    side: int
    # Of each timing.
    seconds: float
    scratch: Path
    ants_python: Path
    # The folder of either version of the default model, or of another of their architectures.
    model: Path
    # Whether torch.compile, the Python server, the echo and ANTs are measured too.
    peers: bool

    @property
    def cube(self):
        return (self.side,) * 3

    def scaled(self, *lengths):
        """These extents, which are for a side of 256."""
        return tuple(max(length * self.side // 256, 1) for length in lengths)
