"""Times work on a device, and runs the server's networks there."""

import statistics
import time

import torch
from setting import BUILD

torch.ops.load_library(BUILD / "lib/libstillvox_bench.so")


def median_ms(work, seconds):
    """Runs `work` back to back for that long, so that the card's clock settles as under load."""
    torch.backends.cudnn.benchmark = True
    wait = torch.cuda.synchronize if torch.cuda.is_available() else lambda: None
    times = []
    with torch.no_grad():
        work()
        wait()
        while len(times) < 3 or sum(times) < seconds:
            start = time.perf_counter()
            work()
            wait()
            times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times)


def kernel_ms(work):
    """The milliseconds that one call spends in each kernel, longest first."""
    if not torch.cuda.is_available():
        return {}
    activities = [torch.profiler.ProfilerActivity.CUDA]
    with torch.no_grad(), torch.profiler.profile(activities=activities) as profile:
        work()
        torch.cuda.synchronize()
    kernels = sorted(profile.key_averages(), key=lambda kernel: -kernel.device_time_total)
    return {k.key: k.device_time_total / 1000 for k in kernels if k.device_time_total}


def check_agreement(ours, theirs, allowed=0.02):
    """A peer that computes something else would make a comparison worthless."""
    error = ((ours.float() - theirs.float()).norm() / theirs.float().norm()).item()
    if not error < allowed:
        raise ValueError(f"our result and the peer's differ by {error:.1%} RMS")
    return error


def compute_type(device):
    return torch.float32 if device == "cpu" else torch.float16


def compiled(function, device):
    """The CPU only rehearses the benchmark. It traces, but would take minutes to compile."""
    backend = "eager" if device == "cpu" else "inductor"
    return torch.compile(function, dynamic=False, fullgraph=True, backend=backend)


def served(folder, device, precision="auto", estimator=False):
    """The network of a model folder, or that of its noise estimator, as the server computes it."""
    device = torch.empty(0, device=device).device
    number = torch.ops.stillvox_bench.load(str(folder), device, precision, estimator)
    return lambda *inputs: torch.ops.stillvox_bench.run(number, inputs)


def masked_tiles(folder, mask):
    """Each tile's padded (z, y, x), and its bricks as flat bytes, as the server cuts them."""
    extents, bricks = torch.ops.stillvox_bench.tiles(str(folder), mask)
    return list(zip(map(tuple, extents), bricks, strict=True))


def tiles(folder, extent):
    return [tile for tile, _ in masked_tiles(folder, torch.ones(extent, dtype=torch.uint8))]
