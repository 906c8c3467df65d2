"""A norm, a SiLU and a 3x3x3 convolution in one kernel, against cuDNN behind our own norm."""

import math

import torch
from timing import copy_us, median_us, print_row
from torch.nn import functional

from stillvox_kernels.group_norm import group_norm_silu

# Channels in and out, the extent, and whether a residual is added. After the first come the default
# model's layers on a slab of 256^3.
SHAPES = [
    (32, 32, (128, 128, 128), False),
    (4, 32, (60, 256, 256), False),
    (32, 32, (60, 256, 256), True),
    (64, 64, (30, 128, 128), True),
    (128, 128, (15, 64, 64), False),
    (128, 128, (15, 64, 64), True),
    (32, 1, (60, 256, 256), False),
]
GROUPS = 8


def times_us(inputs=32, outputs=32, extent=(128, 128, 128), adds=False):
    """Ours and the peer's. Ours takes the input's moments from the layer before, and so is timed
    making those of its own output."""
    ops = torch.ops.stillvox
    x = torch.randn(1, *extent, 4, device="cuda", dtype=torch.float16)
    norm = {}
    if inputs > 4:
        first = ops.pack_conv3d(torch.randn(inputs, 108, device="cuda") / 10, "3x3x3", 4, inputs)
        x, moments = ops.fused_conv3d(x, first, "3x3x3", inputs)
        gain, offset = torch.randn(2, inputs, device="cuda")
        norm = {"moments": moments, "groups": GROUPS, "norm_weight": gain, "norm_bias": offset}
    weight = (torch.randn(outputs, 27 * inputs, device="cuda") / (27 * inputs) ** 0.5).half()
    packed = ops.pack_conv3d(weight, "3x3x3", inputs, outputs)
    taps = weight.unflatten(1, (3, 3, 3, -1)).movedim(-1, 1)

    def ours():
        return ops.fused_conv3d(x, packed, "3x3x3", outputs, residual=x if adds else None, **norm)[
            0
        ]

    def peer():
        y = group_norm_silu(x.movedim(-1, 1), GROUPS, gain, offset) if norm else x.movedim(-1, 1)
        y = functional.conv3d(y, taps, padding=1).movedim(1, -1)
        return y.add_(x) if adds else y

    with torch.backends.cudnn.flags(enabled=True, benchmark=True):
        torch.testing.assert_close(ours(), peer(), rtol=1e-2, atol=1e-2)
        return median_us(ours), median_us(peer)


def run():
    for inputs, outputs, extent, adds in SHAPES:
        ours, peer = times_us(inputs, outputs, extent, adds)
        rate = 2 * 27 * inputs * outputs * math.prod(extent) / ours / 1e6
        size = "x".join(map(str, extent))
        name = f"conv {inputs} to {outputs}{' + residual' * adds}, {size}, {rate:.0f} TFLOP/s"
        floor = copy_us(2 * (inputs + outputs) * math.prod(extent))
        print_row(name, ours, floor, "our norm, then cuDNN" if inputs > 4 else "cuDNN", peer)
