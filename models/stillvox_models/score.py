"""Scores a model through a server of its own, and exits with 1 if a figure is outside its limit."""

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
from stillvox_models import cases, scanner_noise
from stillvox_models.comparison import compare
from stillvox_models.figure import draw_figure
from stillvox_models.scoring_inputs import Inputs, add_arguments
from stillvox_models.trials import central_crop
from stillvox_models.verdict import Verdict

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


def judge(client: stillvox.Client, inputs: Inputs) -> Iterator[Verdict]:
    """Prints the tables that have peers before it returns."""
    colin, crops = inputs.colin, [central_crop(scan) for scan in inputs.scans.values()]
    clean = [central_crop(scan) for scan in inputs.clean.values()]
    return itertools.chain(
        list(scanner_noise.real(client, inputs.repeats)) if inputs.repeats else [],
        list(scanner_noise.simulated(client, inputs.acquisitions)),
        list(compare(client, inputs.scans, inputs.clean)),
        cases.whole_scan(client, colin),
        cases.uniform(client),
        cases.coils(client, colin) if client.models()[0].supports_coils else [],
        cases.signed(client, clean),
        cases.complex_values(client, clean),
        cases.varying_sigma(client, clean),
        cases.lesions(client, crops),
        cases.tiling(client, colin),
        cases.masked(client, colin),
    )


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/score", description=__doc__)
    add_arguments(parser)
    parser.add_argument("--program", type=Path, required=True, help=argparse.SUPPRESS)
    parser.add_argument("--model", type=Path, default=_ROOT / "models/default", help="a folder")
    parser.add_argument("--figure", type=Path, help="also draw a result into this PNG file")
    arguments = parser.parse_args()

    inputs = Inputs.read(arguments)
    with serve(arguments.program, arguments.model) as client:
        if arguments.figure:
            draw_figure(client, inputs, arguments.figure)
        verdicts = judge(client, inputs)
        print("| Case | Figure | Limit | Within |\n|---|---|---|---|")
        failed = False
        for verdict in verdicts:
            print(verdict, flush=True)
            failed |= not verdict.holds
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
