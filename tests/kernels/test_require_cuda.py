"""A run on a GPU host can be told to fail where it would skip a CUDA test."""

import os
import re
import subprocess
import sys

import pytest

TESTS = """
import pytest

def test_reason(): pytest.skip("no GPU")

@pytest.mark.skipif(True, reason="needs a Hopper GPU")
def test_marker(): pass

@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_parameter(device): pytest.skip("only a GPU has that" if device == "cpu" else "no scans")

def test_unrelated(): pytest.skip("no scans")

@pytest.mark.xfail(reason="wrong on a GPU")
def test_expected_failure(): assert False
"""


def run(command, setting, folder):
    environment = os.environ | {"STILLVOX_REQUIRE_CUDA": setting, "CUDA_VISIBLE_DEVICES": ""}
    return subprocess.run(command, env=environment, cwd=folder, capture_output=True, text=True)


@pytest.mark.parametrize(("options", "setting"), [([], "0"), ([], "1"), (["--require-cuda"], "")])
def test_pytest_fails_only_the_skipped_gpu_tests(root, tmp_path, monkeypatch, options, setting):
    (tmp_path / "test_a.py").write_text(TESTS)
    (tmp_path / "test_b.py").write_text(
        'import pytest\npytest.skip("no GPU", allow_module_level=True)'
    )
    monkeypatch.setenv("PYTHONPATH", str(root / "tests"), prepend=os.pathsep)
    command = [sys.executable, "-m", "pytest", "-p", "support.require_cuda", *options]
    result = run([*command, "--continue-on-collection-errors"], setting, tmp_path)
    failed = set(re.findall(r"^(?:FAILED|ERROR) (?:\S+::)?(\S+)", result.stdout, re.MULTILINE))
    wanted = {"test_reason", "test_marker", "test_parameter[cuda]", "test_b.py"}
    assert (result.returncode, failed) == ((0, set()) if setting == "0" else (1, wanted))


@pytest.mark.parametrize(("setting", "status"), [("0", 0), ("1", 1)])
def test_a_cpp_test_honours_the_variable(bin_dir, tmp_path, setting, status):
    result = run([bin_dir / "volume_queue_test", "--gtest_filter=TwinsTest.*"], setting, tmp_path)
    assert result.returncode == status
    assert "no GPU" in result.stdout
