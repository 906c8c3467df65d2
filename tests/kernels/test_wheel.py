"""The stillvox-kernels wheel, and how stillvox.ops and stillvox.nn find it."""

import os
import shutil
import subprocess
import sys

import pytest

from stillvox import nn, ops


def run_python(code, folder, *path):
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, path))}
    environment.pop("STILLVOX_BUILD", None)
    command = [sys.executable, "-c", code]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


@pytest.mark.parametrize("module", [ops, nn])
def test_every_public_name_loads(module):
    assert [getattr(module, name).__name__ for name in module.__all__] == module.__all__
    assert not hasattr(module, "conv3d")


def test_without_the_wheel_only_first_use_fails(root, tmp_path):
    code = """
import sys, stillvox
stillvox.ops, stillvox.nn
print("torch" in sys.modules)
stillvox.nn.SparseConv3d
"""
    result = run_python(code, tmp_path, root / "client/python")
    assert result.stdout == "False\n"
    assert "install the stillvox-kernels wheel" in result.stderr


def test_the_wheel_works_away_from_the_checkout(root, tmp_path):
    script = root / "scripts/kernels-wheel"
    if not script.exists():
        pytest.skip("needs a checkout")
    subprocess.run([script, tmp_path], check=True)
    (wheel,) = tmp_path.glob("stillvox_kernels-*-py3-none-linux_x86_64.whl")
    shutil.unpack_archive(wheel, tmp_path / "site", "zip")
    code = """
import torch, stillvox
v = torch.arange(3.0).reshape(1, 1, 1, 1, 3, 1).expand(-1, -1, -1, -1, -1, 8)
print(stillvox.ops.neighborhood_attention3d(0 * v, v, v, 3, edge="cut")[..., 0].flatten().tolist())
"""
    result = run_python(code, tmp_path, root / "client/python", tmp_path / "site")
    assert result.stdout == "[0.5, 1.0, 1.5]\n", result.stderr
