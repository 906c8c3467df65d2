"""Rehearses the speed benchmark on the CPU. Each row checks that its peer computes what we do."""

import json
import subprocess
import sys


def test_every_row_gives_its_lines(root, tmp_path):
    flags = ["--device", "cpu", "--side", "16", "--seconds", "0.3", "--json", tmp_path / "out.json"]
    flags += ["--ants-python", tmp_path / "absent"]
    command = [sys.executable, root / "tests/bench/speed", *flags]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    print(result.stdout, result.stderr)
    rows = json.loads((tmp_path / "out.json").read_text())["rows"]

    assert [name for name, row in rows.items() if "error" in row] == []
    assert [name for name, row in rows.items() if not row["lines"]] == ["convolution", "cpu"]
    lines = [line for row in rows.values() for line in row["lines"]]
    assert all(line["work"] in result.stdout for line in lines)
    assert result.returncode == any(line["holds"] is False for line in lines)
    assert rows["precision"]["lines"][0]["ours"] <= 1e-4
    assert all(1 <= line["ours"] <= 1.125 for line in rows["overlap"]["lines"])
