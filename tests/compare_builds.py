"""Checks that the servers of two builds give the same bits, and exits with 1 if they do not.

    scripts/python tests/compare_builds.py OLD_BUILD NEW_BUILD [--device cpu|cuda]

Both serve version 1 of their own default model, and the same imported models with random weights.
"""

import argparse
import json
import shutil
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import torch
from support.server_process import ServerProcess
from torch import Tensor, nn

import stillvox
from stillvox_models import import_model
from stillvox_models.diffusion_unet import DiffusionUNet

SIGMA = 20.0
# What importing a small DiffusionModelUNet of MONAI's gives, without needing MONAI.
MONAI_UNET = {
    "levels": [
        {"channels": 8, "blocks": 1, "heads": 0},
        {"channels": 16, "blocks": 1, "heads": 2},
    ],
    "middle": {"heads": 2},
    "groups": 4,
    "epsilon": 1e-6,
    "embedding": 32,
    "conditioning": "add",
    "resampling": "convolution",
}


class Script(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.convolution = nn.Conv3d(inputs, outputs, 3, padding=1)

    def forward(self, image: Tensor, level: Tensor) -> Tensor:
        return torch.tanh(self.convolution(image)) * (1 + level)


@torch.no_grad()
def import_models(folder):
    def install(kind, name, options):
        arguments = [kind, folder / "source.pt", folder / name, "--no-check", *options.split()]
        import_model.main([str(argument) for argument in arguments])

    torch.manual_seed(0)
    unet = DiffusionUNet(MONAI_UNET, 1, 1)
    for parameter in unet.parameters():
        parameter.add_(0.05 * torch.randn_like(parameter))
    torch.save(unet.state_dict(), folder / "source.pt")
    (folder / "spec.json").write_text(json.dumps(MONAI_UNET))
    noise = "--prediction epsilon --sigma-gain 2 --max-voxels 8000 --overlap 4"
    install("unet", "diffusion", f"--spec {folder / 'spec.json'} {noise}")
    torch.jit.script(Script(1, 1)).save(folder / "source.pt")
    install("torchscript", "script", noise)
    torch.jit.script(Script(2, 3)).save(folder / "source.pt")
    maps = "--channels 2 --map a:1 --map b:2 --sigma-gain 2 --tile 16 12 10 --overlap 4"
    install("torchscript", "maps", maps)


def copy_default_model(build, folder):
    """As "default", and as "small-tiles", which cuts even a volume that a CPU does quickly."""
    own = build / "share/stillvox/models"
    for path in [*own.glob("*/manifest.json"), *own.glob("*/*/manifest.json")]:
        manifest = json.loads(path.read_text())
        if (manifest["name"], manifest["version"]) == ("default", 1):
            break
    else:
        sys.exit(f"error: {own} does not have version 1 of the default model")
    for name in ("default", "small-tiles"):
        shutil.copytree(path.parent, folder / name)
    manifest["name"] = "small-tiles"
    manifest["tiling"]["max_voxels"] = 32**3
    (folder / "small-tiles/manifest.json").write_text(json.dumps(manifest))


def scan(shape, frames=()):
    """A complex image of a ball in air, and the ball."""
    axes = np.ogrid[tuple(slice(-1, 1, side * 1j) for side in shape)]
    ball = sum((axis + 0.45) ** 2 for axis in axes) < 0.25
    clean = (ball * (600 + 200 * np.sin(9 * axes[0]))).reshape(shape + (1,) * len(frames))
    noise = np.random.default_rng(0).standard_normal((2, *shape, *frames), np.float32) * SIGMA
    return (clean + noise[0] + 1j * noise[1]).astype(np.complex64), ball


def jobs(shape, estimates_sigma):
    """Each job's name, image and options."""
    signal, ball = scan(shape)
    image, series = np.abs(signal), np.abs(scan(shape, (2,))[0])
    late, holes = series.copy(), image.copy()
    late[-1, -1, -1, -1] = -1
    holes[2:5, 3:9, 4] = np.nan
    level = {} if estimates_sigma else {"sigma": SIGMA}
    yield "plain", image, level
    yield "given sigma", image.astype(np.uint16), {"sigma": 1.5 * SIGMA, "strength": 0.75}
    yield "sigma map", image, {"sigma": SIGMA + image / 100}
    yield "masked, with NaN", holes, level | {"mask": ball}
    yield "auto-masked", image, level | {"mask": "auto"}
    yield "complex", signal, level
    yield "frames", series.astype(np.int16), level
    yield "late negative", late, level


def cases(gpu):
    """Each case's name, whether it must have several tiles, image, outputs and options."""
    small, cut = (20, 18, 14), (36, 24, 44)
    sizes = [("default", small), ("small-tiles", cut), ("script", small), ("script", cut)]
    sizes += [("diffusion", (12, 10, 9)), ("diffusion", (24, 14, 28))]
    if gpu:
        sizes.append(("default", (192, 176, 132)))
    for model, shape in sizes:
        tiled = np.prod(shape) > {"default": 4 << 20, "small-tiles": 32**3}.get(model, 8000)
        for name, image, options in jobs(shape, model in ("default", "small-tiles")):
            outputs = ["denoised", "residual", "sigma", "mask"]
            yield f"{model} {shape} {name}", tiled, image, outputs, options | {"model": model}
    image, ball = scan(cut, (2, 2))
    options = {"model": "maps", "sigma": SIGMA, "channel_axis": 3, "mask": ball}
    yield "maps of two channels", True, np.abs(image), ["b", "a"], options


def answer(client, image, outputs, options):
    tiles = [0]
    result = client.run(
        image, outputs, model_version=1, progress=lambda now: tiles.append(now.tiles), **options
    )
    fields = ("sigma", "sigma_estimated", "noise", "non_finite_voxels")
    summary = {field: getattr(result, field) for field in fields} | {"tiles": max(tiles)}
    return summary | {f"the map {name}": array.tobytes() for name, array in result.maps.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("builds", type=Path, nargs=2, help="folders with bin/stillvox-server")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    arguments = parser.parse_args()
    gpu = arguments.device == "cuda"
    with ExitStack() as stack:
        folders = [Path(stack.enter_context(tempfile.TemporaryDirectory())) for _ in range(2)]
        import_models(folders[0])
        shutil.copytree(folders[0], folders[1], dirs_exist_ok=True)
        servers = []
        for build, folder in zip(arguments.builds, folders, strict=True):
            copy_default_model(build, folder)
            flags = ["--models", folder, "--device", "cuda:0" if gpu else "cpu"]
            server = ServerProcess(build / "bin/stillvox-server", *flags, wait=False)
            servers.append(stack.enter_context(server))
        for server in servers:
            server.wait_until_ready()
        clients = [stack.enter_context(stillvox.Client(server.address)) for server in servers]
        pool = stack.enter_context(ThreadPoolExecutor(2))

        wrong = []
        for name, tiled, *job in cases(gpu):
            old, new = (run.result() for run in [pool.submit(answer, c, *job) for c in clients])
            assert not tiled or old["tiles"] > np.prod(job[0].shape[3:]), f"{name} is one tile"
            differences = [key for key in old if old[key] != new[key]]
            wrong.append(bool(differences))
            verdict = "DIFFERS in " + ", ".join(differences) if differences else "same"
            print(f"{name}: {verdict} ({old['tiles']} tiles, {old['noise']})", flush=True)
    print(f"{len(wrong) - sum(wrong)} of {len(wrong)} jobs have the same bits")
    return int(any(wrong))


if __name__ == "__main__":
    sys.exit(main())
