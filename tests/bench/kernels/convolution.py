"""A norm, a SiLU and a 3x3x3 convolution in one kernel, against cuDNN behind our own norm."""

import torch
from timing import copy_us, median_us, print_row
from torch.nn import functional

from stillvox_kernels.group_norm import group_norm_silu

# Channels in and out, and the side of the cube.
SHAPES = [(32, 32, 128), (64, 64, 128), (128, 128, 64), (4, 32, 128), (32, 1, 128)]
GROUPS = 8


def times_us(inputs=32, outputs=32, side=128):
    """Ours and the peer's. Ours takes the input's moments from the layer before, and so is timed
    making those of its own output."""
    ops = torch.ops.stillvox
    x = torch.randn(1, side, side, side, 4, device="cuda", dtype=torch.float16)
    norm = {}
    if inputs > 4:
        first = ops.pack_conv3d(torch.randn(inputs, 108, device="cuda") / 10, "cube", 4, inputs)
        x, moments = ops.fused_conv3d(x, first, "cube", inputs)
        gain, offset = torch.randn(2, inputs, device="cuda")
        norm = {"moments": moments, "groups": GROUPS, "norm_weight": gain, "norm_bias": offset}
    weight = (torch.randn(outputs, 27 * inputs, device="cuda") / (27 * inputs) ** 0.5).half()
    packed = ops.pack_conv3d(weight, "cube", inputs, outputs)
    taps = weight.unflatten(1, (3, 3, 3, -1)).movedim(-1, 1)

    def ours():
        return ops.fused_conv3d(x, packed, "cube", outputs, **norm)[0]

    def peer():
        y = group_norm_silu(x.movedim(-1, 1), GROUPS, gain, offset) if norm else x.movedim(-1, 1)
        return functional.conv3d(y, taps, padding=1).movedim(1, -1)

    with torch.backends.cudnn.flags(enabled=True, benchmark=True):
        torch.testing.assert_close(ours(), peer(), rtol=1e-2, atol=1e-2)
        return median_us(ours), median_us(peer)


def run():
    for inputs, outputs, side in SHAPES:
        ours, peer = times_us(inputs, outputs, side)
        rate = 2 * 27 * inputs * outputs * side**3 / ours / 1e6
        name = f"convolution {inputs} to {outputs} at {side}^3, {rate:.0f} TFLOP/s"
        floor = copy_us(2 * (inputs + outputs) * side**3)
        print_row(name, ours, floor, "our norm, then cuDNN" if inputs > 4 else "cuDNN", peer)
