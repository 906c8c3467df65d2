"""Imports one small model of each kind that the import command takes."""

import json
import re
import shlex
import shutil
import zipfile

import torch
from support.own_models import install, randomised
from torch import Tensor, nn

from stillvox_models.diffusion_unet import DiffusionUNet

SPEC = {
    "levels": [
        {"channels": 4, "blocks": 1, "heads": 0},
        {"channels": 8, "blocks": 1, "heads": 1, "window": 3},
    ],
    "middle": {"heads": 1},
    "groups": 2,
    "epsilon": 1e-5,
    "embedding": 8,
    "conditioning": "scale_shift",
    "resampling": "block",
    "edge": "cut",
    "bias": "relative",
}


class Convolution(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.convolution = nn.Conv3d(inputs, outputs, 3, padding=1)

    def forward(self, image: Tensor, level: Tensor) -> Tensor:
        return torch.tanh(self.convolution(image)) * (1 + level)


def _compile(network, scratch):
    """For any x86-64: torch would compile for this very processor."""
    compiler = scratch / "g++"
    real = shlex.quote(shutil.which("x86_64-conda-linux-gnu-g++"))
    compiler.write_text(f'#!/bin/bash\nexec {real} "${{@/-march=native/-march=x86-64}}" -s\n')
    compiler.chmod(0o755)
    settings = {"cpp.cxx": (str(compiler),), "cpp.vec_isa_ok": False}
    settings["aot_inductor.precompile_headers"] = False
    program = torch.export.export(network, (torch.zeros(1, 1, 12, 10, 8), torch.zeros(1)))
    compiled = torch._inductor.aoti_compile_and_package(
        program, package_path=str(scratch / "compiled.pt2"), inductor_configs=settings
    )
    # Blanks the checkout's path, which torch and the linker write into the files.
    with zipfile.ZipFile(compiled) as old, zipfile.ZipFile(scratch / "model.pt2", "w") as new:
        for name in old.namelist():
            blanked = re.sub(rb"/[\w/-]+/\.env", lambda path: b"/" * len(path[0]), old.read(name))
            new.writestr(name, blanked)
    return scratch / "model.pt2"


def write(models, scratch):
    from monai.networks.nets import DiffusionModelUNet

    source, tiling = scratch / "model.pt", "--max-voxels 1500 --overlap 2"
    network = DiffusionModelUNet(
        3, 1, 1, 1, (4, 8), (False, True), norm_num_groups=2, num_head_channels=4
    )
    torch.save(randomised(network).state_dict(), source)
    flags = "--norm-num-groups 2 --num-head-channels 4 --prediction epsilon --schedule linear_beta"
    install("monai", source, models / "monai", f"{flags} --range -1 1")

    torch.save(randomised(DiffusionUNet(SPEC)).state_dict(), source)
    (scratch / "spec.json").write_text(json.dumps(SPEC))
    flags = f"--spec {scratch / 'spec.json'} --prediction residual --log-sigma-gain 10 --axes zyx"
    install("unet", source, models / "unet", f"{flags} {tiling}")

    torch.jit.script(randomised(Convolution(2, 3))).save(source)
    flags = "--channels 2 --map rate:2 --intensity-map density --timestep 0.5"
    install("torchscript", source, models / "torchscript", f"{flags} {tiling}")

    package = _compile(randomised(Convolution(1, 1)), scratch)
    flags = "--prediction sample --sigma-gain 2 --tile 12 10 8 --overlap 2"
    install("aotinductor", package, models / "aotinductor", flags)
