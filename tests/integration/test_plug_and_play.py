import os
import subprocess
import sys

import numpy as np
import pytest


@pytest.mark.parametrize(("flags", "least"), [([], 38.2), (["--model-version=2"], 37.3)])
def test_the_example_beats_both_baselines(root, server, flags, least):
    example, scan = root / "examples/plug_and_play.py", root / "samples/colin27_t1w.nii.gz"
    command = [sys.executable, example, scan, "--server", server.address, *flags]
    lines = subprocess.check_output(command, text=True).splitlines()
    zero_filling, wavelet, plug_and_play = (float(line.split()[1]) for line in lines)
    assert zero_filling < wavelet < plug_and_play
    assert round(plug_and_play, 1) >= least


def test_every_coefficient_of_the_subspace_example_beats_its_baselines(root, bin_dir):
    example, scan = root / "examples/subspace.py", root / "samples/colin27_t1w.nii.gz"
    environment = os.environ | {"PATH": f"{bin_dir}:{os.environ['PATH']}"}
    command = [sys.executable, example, scan, "--size", "24"]
    lines = subprocess.check_output(command, env=environment, text=True).splitlines()
    *baselines, ours = (np.array(line.split()[-4:], float) for line in lines)
    assert (ours < np.min(baselines, 0)).all() and ours[-1] < 0.7
