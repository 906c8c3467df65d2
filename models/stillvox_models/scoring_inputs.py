"""The scans that the options of scripts/score name, for a model and for its peers."""

import argparse
from dataclasses import dataclass
from pathlib import Path

from stillvox_models.acquisitions import simulate_all
from stillvox_models.repeats import read_listing, read_repeats
from stillvox_models.trials import NoisyScan, read_scans
from stillvox_models.volumes import Volume, read_scan

_COLIN = Path(__file__).resolve().parents[2] / "samples/colin27_t1w.nii.gz"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("scans", type=Path, help="a folder of clean scans")
    parser.add_argument(
        "--grainy", nargs="+", default=[], metavar="NAME", help="scans with noise of their own"
    )
    parser.add_argument("--series", type=Path, help="a real 4D scan with repeated volumes")
    parser.add_argument("--repeats", type=int, nargs="+", help="which; the default is all")
    parser.add_argument("--real", type=Path, help="a TSV file that lists more such scans")


@dataclass(frozen=True)
class Inputs:
    colin: Volume
    scans: dict[str, Volume]
    # Those of them that are fit to judge an estimate of the noise by.
    clean: dict[str, Volume]
    acquisitions: list[NoisyScan]
    repeats: list[NoisyScan]

    @classmethod
    def read(cls, arguments: argparse.Namespace) -> "Inputs":
        colin, scans = read_scan(_COLIN), read_scans(arguments.scans)
        clean = {name: scan for name, scan in scans.items() if name not in arguments.grainy}
        if not clean or set(arguments.grainy) - set(scans):
            raise SystemExit(f"error: --grainy must name some, not all, of {', '.join(scans)}")
        series = read_listing(arguments.real) if arguments.real else []
        if arguments.series:
            series.append((arguments.series, arguments.repeats))
        repeats = [read_repeats(path, frames) for path, frames in series]
        return cls(colin, scans, clean, list(simulate_all(clean, colin)), repeats)
