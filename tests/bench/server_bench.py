"""Measures a server of its own with stillvox-load, and exits with 1 if a bar is missed.

    scripts/python tests/bench/server_bench.py urgent overload restart soak

With --simulate the backend is a fake that sleeps, which leaves the serving path by itself.
"""

import argparse
import os
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from support.load_process import LoadProcess, run_load
from support.server_process import ServerProcess, write_fake_model

BIN = Path(os.environ.get("STILLVOX_BUILD", Path(__file__).parents[2] / "build")).resolve() / "bin"
MIB = 1 << 20
RESIDENT = "process_resident_memory_bytes"


def verdict(text, holds):
    print(f"{'ok    ' if holds else 'MISSED'} {text}", flush=True)
    return holds


def latency(figures):
    times = figures["latency_ms"]
    return f"p50 {times['p50']:.1f} ms, p99 {times['p99']:.1f} ms over {figures['ok']} jobs"


def urgent(start, options):
    """An urgent job on an idle server, and behind more large jobs than the budget holds."""
    flags = ["--job", "128,priority=urgent,rate=5", "--warmup", 3]
    seconds = options.seconds or 30
    with start("--memory-budget", "2GiB") as server:
        idle = run_load(BIN, server.address, *flags, "--duration", seconds / 3)["jobs"][0]
        crowd = ["--job", "256,clients=16", "--duration", seconds]
        busy, large = run_load(BIN, server.address, *flags, *crowd)["jobs"]
    print(f"       urgent 128^3, idle: {latency(idle)}")
    print(f"       large jobs: {large['jobs_per_second']:.1f} jobs/s, {large['refused']} refused")
    added = busy["latency_ms"]["p99"] - idle["latency_ms"]["p50"]
    text = f"urgent 128^3, full queue: {latency(busy)}, {busy['refused']} refused"
    text += f"; p99 is {added:.1f} ms above the idle median"
    return verdict(text, added <= 100 and busy["refused"] == 0)


def overload(start, options):
    """Ten times the rate that a closed loop reaches."""
    budget = 256 * MIB
    with start("--memory-budget", budget) as server:
        at_rest = server.metrics()[RESIDENT]
        job = ["--job", options.overload_job]
        peak = run_load(BIN, server.address, *job, "--clients", 16)["all"]["jobs_per_second"]
        flags = ["--rate", 10 * peak, "--duration", options.seconds or 120, "--max-in-flight", 512]
        most = 0
        with LoadProcess(BIN, server.address, *job, *flags) as load:
            while load.process.poll() is None:
                most = max(most, server.metrics()[RESIDENT])
                time.sleep(0.5)
            figures = load.report()["runs"][0]["all"]
    rate, refusal = figures["jobs_per_second"], figures["refusal_latency_ms"]["p99"]
    counts = ", ".join(f"{figures[k]} {k}" for k in ["ok", "refused", "unsent", "failed", "wrong"])
    memory = f"{most / MIB:.0f} MiB resident; {at_rest / MIB:.0f} at rest, budget {budget // MIB}"
    return all(
        [
            verdict(f"offered {10 * peak:.0f} jobs/s: {counts}", figures["unsent"] == 0),
            verdict(f"throughput {rate:.1f} jobs/s, peak {peak:.1f}", rate >= 0.9 * peak),
            verdict(f"refusals: p99 {refusal:.1f} ms", refusal <= 50),
            verdict(memory, most <= at_rest + budget + 512 * MIB),
        ]
    )


def restart(start, _):
    """Two servers under load, each drained and replaced in turn."""
    with ExitStack() as stack:
        servers = [stack.enter_context(start()) for _ in range(2)]
        addresses = ",".join(server.address for server in servers)
        flags = ["--job", 24, "--clients", 4, "--max-attempts", 30, "--warmup", 0]
        load = stack.enter_context(LoadProcess(BIN, addresses, *flags, "--duration", 600))
        for server in servers:
            time.sleep(4)
            assert server.stop() == 0
            stack.enter_context(start("--listen", server.address))
        time.sleep(4)
        figures = load.interrupt()["runs"][0]["all"]
    counts = ", ".join(f"{figures[k]} {k}" for k in ["ok", "retried", "refused", "failed"])
    return verdict(f"rolling restart: {counts}", figures["refused"] + figures["failed"] == 0)


def soak(start, options):
    """Twenty rounds of mixed jobs and cancellations, each from a new client process."""
    kinds = ["16", "24x20x12,cancel=0.3", "20x28x9x2,type=int16,expire=0.2", "17,type=complex64"]
    flags = [word for kind in kinds for word in ("--job", kind)]
    flags += ["--rate", options.soak_rate, "--max-in-flight", 16, "--inputs", 1, "--warmup", 0]
    flags += ["--duration", (options.seconds or 1200) / 20]
    history = []
    with start() as server:
        for seed in range(20):
            figures = run_load(BIN, server.address, *flags, "--seed", seed, timeout=None)["all"]
            server.wait_until_idle()
            m = server.metrics()
            history.append((m[RESIDENT] / MIB, m["process_open_fds"], m["process_threads"]))
            state = "{:.1f} MiB, {:.0f} descriptors, {:.0f} threads".format(*history[-1])
            print(
                f"       {figures['ok']} ok, {figures['cancelled']} cancelled: {state}", flush=True
            )
    # The first rounds fill the caches.
    early, late = (list(map(max, zip(*part, strict=True))) for part in (history[2:7], history[15:]))
    grown = [b - a for a, b in zip(early, late, strict=True)]
    text = "soak: {:+.1f} MiB, {:+.0f} descriptors, {:+.0f} threads from rounds 3-7 to 16-20"
    return verdict(text.format(*grown), grown[0] <= 0.03 * early[0] and max(grown[1:]) <= 4)


def main():
    scenarios = {s.__name__: s for s in [urgent, overload, restart, soak]}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenarios", nargs="+", choices=scenarios)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--simulate", type=float, metavar="VOXELS_PER_SECOND")
    parser.add_argument("--seconds", type=float, help="the length of each measurement")
    parser.add_argument("--overload-job", default="64")
    parser.add_argument("--soak-rate", type=float, default=1)
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        command = [BIN / "stillvox-server"]
        if options.simulate is not None:
            tiling = {"multiple": 4, "overlap": 8, "max_voxels": 2_600_000}
            write_fake_model(Path(folder), tiling=tiling, voxels_per_second=options.simulate)
            command = [BIN / "stillvox-fake-server", "--models", folder]

        def start(*flags):
            return ServerProcess(*command, "--device", options.device, *flags)

        verdicts = [scenarios[name](start, options) for name in options.scenarios]
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
