"""A program that was written against a release works with this build."""

import shutil

import numpy as np
import pytest
import torch
from compatibility import names
from support.installation import TOOLS, build_project, run

import stillvox_kernels  # noqa: F401


def missing(old, new):
    assert old
    return sorted(set(old) - set(new))


def test_the_protocol_only_grows(release, root):
    run(TOOLS / "buf", "breaking", "proto", "--against", release.folder / "proto", cwd=root)


def test_the_old_python_client_uses_todays_default_model(release, server, tmp_path):
    results = release.run_jobs(release.folder, server, ["default"], tmp_path)
    old = {name: result for name, result in release.results.items() if name.startswith("default ")}
    assert missing(old, results) == []
    for name, expected in old.items():
        assert (results[name].shape, results[name].dtype) == (expected.shape, expected.dtype), name
        if name.endswith(" denoised"):
            # The model may be another, but not by as much as the noise, whose sigma is 30.
            assert np.sqrt(np.mean(np.abs(results[name] - expected) ** 2)) < 30, name


def test_old_cpp_programs_build_and_run(release, installation, fake_server, tmp_path):
    source = shutil.copytree(release.folder / "examples/cpp", tmp_path / "source")
    shutil.copy(release.folder / "declarations.cc", source)
    with (source / "CMakeLists.txt").open("a") as lists:
        lists.write("add_executable(declarations declarations.cc)\n")
        lists.write("target_link_libraries(declarations stillvox::client stillvox::kernels)\n")
    build_project(source, installation, tmp_path)
    run("build/declarations", cwd=tmp_path, bare=True)
    printed = run("build/denoise", fake_server(model={"shift": 1}).address, cwd=tmp_path, bare=True)
    assert float(printed) == pytest.approx(101)


def test_flags_and_variables_remain(release, bin_dir):
    for command, old in release.record["flags"].items():
        assert missing(old, names.flags(bin_dir, command)) == [], command


def test_metrics_and_their_labels_remain(release, server_of_old_models):
    assert missing(release.record["metrics"], names.metrics(server_of_old_models)) == []


def test_python_names_and_arguments_remain(release):
    assert missing(release.record["python"], names.python()) == []


def test_torch_operators_take_the_old_calls(release):
    today, parse = names.operators(), torch._C.parse_schema
    for name, old in release.record["operators"].items():
        assert parse(today[name]).is_backward_compatible_with(parse(old)), today[name]


@pytest.mark.parametrize(
    ("kind", "inputs", "outputs", "shape"),
    [
        ("cube", 32, 32, (32, 27 * 32)),
        ("point", 64, 64, (64, 64)),
        ("down", 32, 64, (64, 8 * 32)),
        ("up", 64, 32, (8 * 32, 64)),
    ],
)
def test_convolutions_keep_their_released_names(kind, inputs, outputs, shape):
    """They are strings, which a schema does not list."""
    weight = torch.ones(shape)
    assert torch.ops.stillvox.pack_conv3d(weight, kind, inputs, outputs).numel() == weight.numel()
