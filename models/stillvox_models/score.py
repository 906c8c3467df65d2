"""Scores a model through a server of its own, and exits with 1 if it misses a bar."""

import argparse
import itertools
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from shutil import copytree
from typing import Any

import stillvox
from stillvox_models import cases
from stillvox_models.comparison import compare
from stillvox_models.figure import draw_figure
from stillvox_models.trials import read_crops
from stillvox_models.volumes import read_scan, read_series

_ROOT = Path(__file__).resolve().parents[2]


class _FileOrderClient(stillvox.Client):
    """Volumes here are (z, y, x). The server gets them as the command line would send the file."""

    def run(self, image: Any, outputs: Sequence[str] = (), **options: Any) -> stillvox.Result[Any]:  # noqa: ANN401
        return super().run(image, outputs, axes=(2, 1, 0), **options)


@contextmanager
def serve(program: Path, model: Path) -> Iterator[stillvox.Client]:
    """Serves the model as the default, and an untiled copy of it."""
    manifest = json.loads((model / "manifest.json").read_text())
    with tempfile.TemporaryDirectory() as folder:
        copytree(model, Path(folder, "tiled"))
        tiling = {**manifest["tiling"], "max_voxels": cases.UNTILED_VOXELS}
        untiled = json.dumps({**manifest, "name": cases.UNTILED_MODEL, "tiling": tiling})
        (copytree(model, Path(folder, "untiled")) / "manifest.json").write_text(untiled)
        command = [str(program), "--models", folder, "--default-model", manifest["name"]]
        command += ["--listen", "127.0.0.1:0", "--metrics-listen", "off", "--log-level", "warning"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
            try:
                assert server.stdout is not None
                if not (line := server.stdout.readline()):
                    raise SystemExit("error: the server did not start")
                with _FileOrderClient(line.split()[2]) as client:
                    yield client
            finally:
                server.terminate()


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/score", description=__doc__)
    parser.add_argument("scans", type=Path, help="a folder of clean scans")
    parser.add_argument("--program", type=Path, required=True, help=argparse.SUPPRESS)
    parser.add_argument("--model", type=Path, default=_ROOT / "models/default", help="a folder")
    parser.add_argument("--series", type=Path, help="a real 4D scan with repeated volumes")
    parser.add_argument("--repeats", type=int, nargs="+", help="which; the default is all")
    parser.add_argument("--figure", type=Path, help="also draw Colin27 into this PNG file")
    arguments = parser.parse_args()

    crops = read_crops(arguments.scans)
    colin = read_scan(_ROOT / "samples/colin27_t1w.nii.gz")
    with serve(arguments.program, arguments.model) as client:
        if arguments.figure:
            draw_figure(client, colin, arguments.figure)
        groups = [
            list(compare(client, crops)),
            cases.whole_scan(client, colin),
            cases.uniform(client),
            cases.signed(client, crops.values()),
            cases.varying_sigma(client, crops.values()),
            cases.zero_filled(client, crops.values()),
            cases.lesions(client, crops.values()),
            cases.tiling(client, colin),
            cases.masked(client, colin),
        ]
        if arguments.series:
            series = read_series(arguments.series)
            chosen = arguments.repeats or range(len(series))
            groups.append(cases.repeats(client, [series[i] for i in chosen]))
        print("| Case | Figure | Bar | Holds |\n|---|---|---|---|")
        missed = False
        for verdict in itertools.chain(*groups):
            print(verdict, flush=True)
            missed |= not verdict.holds
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
