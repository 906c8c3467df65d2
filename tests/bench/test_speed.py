"""Rehearses the speed benchmark on the CPU. Each row checks that its peer computes what we do."""

import json
import subprocess
import sys


def rehearse(root, tmp_path, *words):
    flags = ["--device", "cpu", "--side", "16", "--seconds", "0.3", "--json", tmp_path / "out.json"]
    flags += ["--ants-python", tmp_path / "absent"]
    command = [sys.executable, root / "tests/bench/speed", *words, *flags]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    print(result.stdout, result.stderr)
    rows = json.loads((tmp_path / "out.json").read_text())["rows"]
    assert [name for name, row in rows.items() if "error" in row] == []
    return result, rows


def test_every_row_gives_its_lines(root, tmp_path):
    result, rows = rehearse(root, tmp_path)
    assert [name for name, row in rows.items() if not row["lines"]] == ["convolution", "cpu"]
    lines = [line for row in rows.values() for line in row["lines"]]
    assert all(line["work"] in result.stdout for line in lines)
    assert result.returncode == any(line["holds"] is False for line in lines)
    assert rows["precision"]["lines"][0]["ours"] <= 1e-4
    assert all(1 <= line["ours"] <= 1.125 for line in rows["overlap"]["lines"])


def test_version_1_has_its_peers_too(root, tmp_path):
    words = "network", "eight_clients", "precision", "--model", root / "models/default-v1"
    _, rows = rehearse(root, tmp_path, *words)
    assert all(row["lines"] for row in rows.values())
    assert rows["precision"]["lines"][0]["ours"] <= 1e-4
