"""Times `stillvox denoise` on DICOM series beside dcm2niix, and on ever longer series.

scripts/python tests/bench/dicom_bench.py [--bin DIR] [--rounds N] [--like FILE...]

The server returns its input, so Stillvox's time is that of starting, reading, sending the voxels
there and back, and writing. "Files" is that less the job's time as the server logs it. dcm2niix
writes one uncompressed NIfTI file.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from pydicom import dcmread

sys.path.insert(0, str(Path(__file__).parents[1]))
from dicom import scanners
from support.server_process import ServerProcess, write_fake_model


def write_series(folder, header, side, slices, volumes):
    folder.mkdir()
    rng = np.random.default_rng(0)
    orientation = [*map(float, header.ImageOrientationPatient)]
    header.Rows = header.Columns = side
    header.SpacingBetweenSlices = scanners.SPACING
    for i in range(slices * volumes):
        header.SOPInstanceUID = scanners.new_uid()
        header.InstanceNumber = i + 1
        header.AcquisitionNumber = i // slices + 1
        header.ImagePositionPatient = scanners.position(i % slices, orientation)
        header.PixelData = rng.integers(0, 1000, (side, side), np.uint16).tobytes()
        header.save_as(folder / f"{i}.dcm", enforce_file_format=True)


def measure(command, out):
    """Seconds by the clock, and of the processor."""
    shutil.rmtree(out, ignore_errors=True)
    out.mkdir()
    start = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    elapsed = time.perf_counter() - start
    process.returncode = os.waitstatus_to_exitcode(status)
    assert process.returncode == 0, command
    return elapsed, usage.ru_utime + usage.ru_stime


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bin", type=Path, default=Path(__file__).parents[2] / "build/bin")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--files", type=int, nargs="*", default=[2000, 5000, 10000, 20000])
    parser.add_argument(
        "--like", type=Path, nargs="*", default=[], help="classic images that lend their headers"
    )
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        source, out, models = (Path(temporary, name) for name in ("in", "out", "models"))
        write_fake_model(models / "model")
        with ServerProcess(arguments.bin / "stillvox-fake-server", "--models", models) as server:
            ours = [arguments.bin / "stillvox", "denoise", source, out, "--server", server.address]
            theirs = ["dcm2niix", "-g", "i", "-z", "n", "-o", out, source]

            def compare(header, side, slices, volumes, rounds):
                write_series(source, header, side, slices, volumes)
                runs = []
                for _ in range(rounds):
                    runs.append([measure(theirs, out), measure(ours, out)])
                    assert len(list(out.glob("*/*.dcm"))) == slices * volumes
                shutil.rmtree(source)
                calls = server.events("call")[-rounds:]
                job = np.median([call["total_seconds"] for call in calls])
                (peer, peer_cpu), (seconds, cpu) = np.median(runs, axis=0)
                print(
                    f"{header.Manufacturer[:12]:12} {slices * volumes:6} {side:5} {seconds:10.3f}"
                    f" {peer:10.3f} {seconds / peer:6.1f} {1e3 * seconds / slices / volumes:9.2f}"
                    f" {cpu:7.2f} {peer_cpu:10.2f}"
                    f" {seconds - job:8.3f} {(seconds - job) / peer:6.1f}",
                    flush=True,
                )

            print(
                "header        files  side stillvox s dcm2niix s  ratio ms a file"
                "   CPU s  peer's CPU  files s  ratio"
            )
            plain = scanners.image(scanners.voxels(), Manufacturer="synthetic")
            for header in [plain, *map(dcmread, arguments.like)]:
                compare(header, 256, 200, 1, arguments.rounds)
            for files in arguments.files:
                compare(plain, 64, 40, files // 40, min(3, arguments.rounds))


if __name__ == "__main__":
    main()
