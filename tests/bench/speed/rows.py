"""The rows, in the order of measuring. A row's parameters name the parts that it needs."""

import math
import os
import re
import shutil
import subprocess
import time
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import numpy as np
from parts import certificate, load, start_server
from setting import BIN, COLIN27
from support.load_process import run_load
from support.series import Brain, rician
from table import Line, against, faster

import stillvox
from stillvox_models.volumes import add_noise, psnr, read_scan, read_voxels

ZYX = {"axes": (2, 1, 0)}


class Unavailable(Exception):
    """This machine cannot measure the row."""


def _name(extent):
    return f"{extent[0]}^3" if len(set(extent)) == 1 else "x".join(map(str, extent))


def _median(figures):
    return figures["latency_ms"]["p50"]


def _peak_resident_mb(server):
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) * 1024 / 1e6


def _gpu_gb(server):
    """As the driver counts, CUDA's own context included. In a container it may not tell."""
    query = ["nvidia-smi", "--query-compute-apps=pid,used_memory", "--format=csv,noheader,nounits"]
    listing = subprocess.check_output(query, text=True) if shutil.which(query[0]) else ""
    if match := re.search(rf"^{server.process.pid}, (\d+)$", listing, re.MULTILINE):
        return int(match[1]) * 2**20 / 1e9
    samples = server.metrics().items()
    return sum(n for name, n in samples if name.startswith("stillvox_device_memory_bytes")) / 1e9


def sizes(setting, server):
    """It comes first, while the server's memory is as it was at the start."""

    def run(extent, count):
        flags = ["--count", count, "--duration", 600, "--warmup", 0, "--inputs", 1]
        figures = run_load(BIN, server.address, "--job", "x".join(map(str, extent)), *flags)["all"]
        return _median(figures), _peak_resident_mb(server) - at_rest, _gpu_gb(server)

    # Forgets the peak of loading the model.
    Path(f"/proc/{server.process.pid}/clear_refs").write_text("5")
    at_rest, at_start = _peak_resident_mb(server), _gpu_gb(server)
    tenth, double = setting.scaled(238, 238, 237), setting.scaled(512, 512, 512)
    small, usual, large = run(tenth, 9), run(setting.cube, 1), run(double, 3)
    yield Line("GPU memory at the start", at_start, "GB", at_most=12)
    if at_start:
        for extent, (*_, held) in (setting.cube, usual), (double, large):
            yield against(f"  after {_name(extent)}", held, "GB", "the start", at_start, at_most=1)
    work = f"{math.prod(double) / math.prod(tenth):.1f} times the voxels, {_name(double)}"
    yield against(f"{work}: time", large[0], "ms", _name(tenth), small[0], at_most=11)
    growth = max(small[1], 1)
    yield against("  host memory above idle", large[1], "MB", _name(tenth), growth, at_most=11)


def convolution(setting, card):
    if setting.device == "cpu":
        raise Unavailable("it needs a GPU")
    ours, theirs = card.convolution_us()
    work = "norm + convolution, 32 to 32 at 128^3"
    yield faster(work, ours / 1000, "our norm, then cuDNN", theirs / 1000, 2, 3)


def _network(work, part, facts, bar=None, aim=None):
    found = part.measure()
    ours, half, theirs = (found.pop(f"{name}_ms", None) for name in ("ours", "fp16", "peer"))
    if theirs is None:
        yield Line(work, ours, "ms", details=found)
        yield Line("  with --precision fp16", half, "ms")
    else:
        yield faster(work, ours, "torch.compile", theirs, bar, aim, **found)
        yield faster("  with --precision fp16", half, "torch.compile", theirs, 2.5)
    if rate := facts["matrix_tflops"]:
        tflops = found["operations"] / ours / 1e9
        yield against("  its rate", tflops, "TFLOP/s", "matrix rate", rate, at_least=0.4, aim=0.6)


def network(setting, facts, unet):
    yield from _network(f"the network on {_name(setting.cube)}", unet, facts, 4.5, 6)


def no_attention(facts, plain_unet):
    yield from _network("the network with attention left out", plain_unet, facts, 2.5, 4)


def ampere(ampere_unet):
    found = ampere_unet.measure()
    work = "the network on sm80 kernels in 99 KB"
    ours, theirs = found.pop("fused_ms"), found.pop("layered_ms")
    yield faster(work, ours, "the layered path", theirs, 1.6, **found)


def diffusion(setting, diffusion_unet):
    found = diffusion_unet.measure()
    widths = "-".join(map(str, setting.scaled(128, 256, 512)))
    work, ours = f"a {widths} UNet on 3x{_name(setting.scaled(64))}", found["ours"]
    if not setting.peers:
        yield Line(work, ours, "ms")
        return
    yield faster(work, ours, "eager autocast", found["eager"], 2, 3)
    difference = found["difference"]
    yield faster(work, ours, "torch.compile", found["compiled"], 1.2, 1.5, difference=difference)


def mask(setting, head, card, server):
    whole, masked = card.network_ms(), card.network_ms(head.mask)
    work = f"a head with {head.mask.mean():.0%} foreground, masked: network"
    yield faster(work, masked, "unmasked", whole, 1.6, 2.2)
    ways = {"  eight clients": server.address, "  the same in shared memory": server.shared_memory}
    for work, address in ways.items():
        whole, masked = (
            load(setting, address, job, 1.5, clients=8)["jobs_per_second"]
            for job in (head.job, head.masked_job)
        )
        yield against(work, masked, "jobs/s", "unmasked", whole, at_least=1.5)
    with stillvox.Client(server.address) as client:
        whole, masked = (
            head.psnr_inside(client.denoise(head.noisy, **ZYX, **options))
            for options in ({}, {"mask": head.mask})
        )
    yield Line("  PSNR inside the mask", masked, "dB", "unmasked", whole)
    yield Line("  lost there", whole - masked, "dB", at_most=0.1)


def _beside_echo(work, setting, server, echo, flags=(), **bar):
    ours = load(setting, server.address, setting.side, flags=flags)
    if not setting.peers:
        return Line(work, _median(ours), "ms", details={"load": ours})
    floor = load(setting, echo.address, setting.side, flags=flags)
    figures = _median(ours), "ms", "one-stream echo", _median(floor)
    return against(work, *figures, details={"load": ours, "echo": floor}, **bar)


def _python_ms(setting, address, image, **options):
    """The median of calls on a volume of noise, after some that warm up."""
    image[...] = np.random.default_rng(0).rayleigh(50, image.shape[::-1]).T
    times, end = [], time.perf_counter() + setting.seconds
    with stillvox.Client(address) as client:
        while (start := time.perf_counter()) < end or len(times) < 4:
            result = client.denoise(image, **options)
            times.append(1000 * (time.perf_counter() - start))
            del result
    return float(np.median(times[len(times) // 3 :]))


def job(setting, server, echo):
    work = f"one {_name(setting.cube)} job"
    yield (ours := _beside_echo(work, setting, server, echo, at_most=0.55, aim=0.35))
    python = _python_ms(setting, server.address, np.empty(setting.cube, np.float32, order="F"))
    yield against("  from Python", python, "ms", "C++", ours.ours, at_most=1.3)
    # Set by a variable, which a build that has no such flag ignores.
    with patch.dict(os.environ, STILLVOX_CLIENT_STRIPES="1"):
        single = load(setting, server.address, setting.side, 0.5)
    yield against("  on one connection", _median(single), "ms", "striped", ours.ours)


def tls(setting, tls_server, tls_echo):
    work, flags = f"one {_name(setting.cube)} job with TLS", ("--tls-ca", certificate(setting))
    yield _beside_echo(work, setting, tls_server, tls_echo, flags)


def shared_memory(setting, server, card):
    alone, cpp = card.network_ms(), load(setting, server.shared_memory, setting.side)
    image, out = (stillvox.shared_array(setting.cube) for _ in range(2))
    python = _python_ms(setting, server.shared_memory, image, out=out)
    for name, ours, details in ("C++", _median(cpp), {"load": cpp}), ("Python", python, {}):
        work = f"one {_name(setting.cube)} job in shared memory, {name}"
        yield against(work, ours, "ms", "the network alone", alone, details=details)
        yield Line(f"  more than the network, {name}", ours - alone, "ms", at_most=10)


def eight_clients(setting, server, echo, card, python_server):
    ours = load(setting, server.address, setting.side, 1.25, clients=8)
    work, rate = f"eight clients of {_name(setting.cube)}", ours["jobs_per_second"]
    if not setting.peers:
        yield Line(work, rate, "jobs/s", details={"load": ours})
        return
    echoes = load(setting, echo.address, setting.side, clients=8)
    limits = {"the network's own rate": 1000 / card.network_ms()}
    limits["eight bare echoes"] = echoes["jobs_per_second"]
    lower = min(limits, key=limits.get)
    details = {"load": ours, "limits": limits}
    yield against(
        work, rate, "jobs/s", lower, limits[lower], at_least=0.85, aim=0.95, details=details
    )
    # The peer never promised the same bits on every run.
    python = load(setting, python_server.listen(), setting.side, 1.5, clients=8, same_bits=False)
    peer = "grpcio around torch.compile"
    yield against(
        work, rate, "jobs/s", peer, python["jobs_per_second"], at_least=3, details={"peer": python}
    )


def small_jobs(setting, server, unbatched_server):
    (side,) = setting.scaled(64)
    ours, single = (
        load(setting, part.address, side, clients=64) for part in (server, unbatched_server)
    )
    figures = ours["jobs_per_second"], "jobs/s", "batching off", single["jobs_per_second"]
    yield Line(f"64 clients of {side}^3", *figures, at_least=3000, details={"load": ours})


def overlap(card):
    for extent in (256, 256, 256), (181, 217, 181), (320, 320, 36):
        share = card.computed_voxels(extent[::-1]) / math.prod(extent)
        yield Line(f"voxels computed over asked, {_name(extent)}", share, "", at_most=1.3, aim=1.15)


def _precision_cases(setting, card):
    """Each one's name, noisy and clean image, settings, and result in float32."""
    colin = read_scan(COLIN27)
    sides = zip(colin.shape, setting.scaled(64, 192, 128), strict=True)
    # It is one tile, so that only the arithmetic differs.
    clean = colin[tuple(slice((n - side) // 2, (n + side) // 2) for n, side in sides)]
    gaussian = [(level, level, "gaussian") for level in (0.02, 0.15)]
    for level, sigma, noise in gaussian + [(x, None, "rician") for x in (0.001, 0.005, 0.05)]:
        noisy = add_noise(clean, level, noise == "rician")
        wanted = card.float32_result(noisy, sigma, noise == "rician")
        yield f"{level:.1%} {noise}", noisy, clean, {"sigma": sigma, "noise": noise, **ZYX}, wanted
    # The PyTorch model takes no series, but the server computes in float32 on the CPU.
    clean = Brain([max(n, 8) for n in setting.scaled(48, 48, 24)]).diffusion(11)
    noisy = rician(clean, 0.05).astype("f4")
    with start_server(replace(setting, device="cpu")) as server:
        server.wait_until_ready()
        with stillvox.Client(server.address) as client:
            yield "a series", noisy, clean, {}, client.denoise(noisy)


def precision(setting, card):
    cases = list(_precision_cases(setting, card))
    # On the CPU they are all float32.
    bars = {"auto": 0.05} | ({} if setting.device == "cpu" else {"fp16": 0.02, "fp8": None})
    for name, bar in bars.items():
        with start_server(setting, "--precision", name) as server:
            server.wait_until_ready()
            with stillvox.Client(server.address) as client:
                scores = {
                    case: [psnr(x, clean) for x in (client.denoise(noisy, **options), wanted)]
                    for case, noisy, clean, options, wanted in cases
                }
        worst = max(abs(ours - theirs) for ours, theirs in scores.values())
        work = f"PSNR's distance from float32's, {name}"
        yield Line(work, worst, "dB", at_most=bar, details={"scores": scores})


def _series_job(setting, server, scan, count):
    """A GPU's first jobs load kernels and lock their memory, so it runs `count` of them."""
    with stillvox.Client(server.address) as client:
        mode = "joint" if client.models()[0].supports_joint_frames else "separate"
    flags = ["--job", f"{scan.job},frames={mode}", "--inputs", 1, "--warmup", 0]
    flags += ["--count", 1 if setting.device == "cpu" else count]
    flags += ["--duration", 3600, "--timeout", 3600]
    figures = run_load(BIN, server.address, *flags, timeout=3600)["all"]
    return f"a series of {scan.name}, {mode}", figures


def long_series(setting, server, long_scans):
    tenth, whole = long_scans
    _, short = _series_job(setting, server, tenth, 3)
    work, long = _series_job(setting, server, whole, 3)
    yield against(work, _median(long), "ms", tenth.name, _median(short), at_most=15)
    yield Line("  GPU memory", _gpu_gb(server), "GB", at_most=8)


def series(setting, server, scan):
    """dwidenoise has every core that this process may use, and its files are not compressed."""
    work, figures = _series_job(setting, server, scan, 7)
    ours = _median(figures)
    if setting.peers and shutil.which("dwidenoise") and min(scan.shape) >= 5:
        files = scan.as_nifti(), setting.scratch / "peer.nii"
        cores, start = len(os.sched_getaffinity(0)), time.perf_counter()
        subprocess.run(["dwidenoise", "-quiet", "-nthreads", str(cores), *files], check=True)
        theirs = 1000 * (time.perf_counter() - start)
        bars = (1, None) if setting.device == "cpu" else (100, 250)
        yield faster(work, ours, f"dwidenoise on {cores} cores", theirs, *bars, load=figures)
    else:
        yield Line(work, ours, "ms", details={"load": figures})


_TIME_ANTS = """
import sys, time, ants, numpy
image = ants.from_numpy(numpy.load(sys.argv[1]))
start = time.perf_counter()
ants.denoise_image(image, noise_model="Rician")
print(time.perf_counter() - start)
"""


def cpu(setting):
    """Both have every core that this process may use, and neither's start-up counts."""
    if not setting.peers:
        raise Unavailable("it is a comparison with ANTs")
    if not setting.ants_python.exists():
        raise Unavailable(f"there is no {setting.ants_python}; scripts/score installs ANTs")
    colin = read_voxels(COLIN27)
    colin = colin[tuple(map(slice, setting.scaled(*colin.shape)))]
    with start_server(replace(setting, device="cpu")) as server:
        server.wait_until_ready()
        with stillvox.Client(server.address) as client:
            start = time.perf_counter()
            client.denoise(colin, **ZYX)
            ours = time.perf_counter() - start
    np.save(setting.scratch / "colin.npy", colin.T)
    command = [setting.ants_python, "-c", _TIME_ANTS, setting.scratch / "colin.npy"]
    theirs = float(subprocess.check_output(command))
    work = f"Colin27 on {len(os.sched_getaffinity(0))} CPU cores"
    yield Line(work, ours, "s", "ANTs DenoiseImage", theirs, theirs / ours, at_least=1, aim=3)


ROWS = {
    row.__name__: row
    for row in (
        sizes,
        convolution,
        network,
        no_attention,
        ampere,
        diffusion,
        mask,
        job,
        tls,
        shared_memory,
        eight_clients,
        small_jobs,
        overlap,
        precision,
        long_series,
        series,
        cpu,
    )
}
