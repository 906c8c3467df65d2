"""Neighbourhood attention against FlexAttention, which is given no bias and so has less to do."""

import torch
from timing import copy_us, median_us, print_row
from torch._inductor.choices import InductorChoices
from torch._inductor.template_heuristics.triton import FlexBwDConfig
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from stillvox_kernels.attention import neighborhood_attention3d

# Side of the cube, heads, head size, window.
SHAPES = [(64, 2, 32, 5), (32, 4, 64, 7)]


def to_bricks(x):
    """From (n, heads, z, y, x, d) to tokens in 4x4x4 bricks: FlexAttention's best order."""
    n, heads, side, *_, size = x.shape
    x = x.reshape(n, heads, side // 4, 4, side // 4, 4, side // 4, 4, size)
    return x.permute(0, 1, 2, 4, 6, 3, 5, 7, 8).reshape(n, heads, -1, size)


def cut_window_mask(side, window, device):
    """Each brick meets the 27 around it. Those that it sees whole are spared the mask."""
    bricks = side // 4
    bits = bricks.bit_length() - 1

    def coordinate(token, axis):
        return ((token >> (6 + bits * axis)) & (bricks - 1)) * 4 + ((token >> (2 * axis)) & 3)

    def sees(item, head, query, key):
        x, y, z = ((coordinate(query, a) - coordinate(key, a)).abs() for a in range(3))
        return (x <= window // 2) & (y <= window // 2) & (z <= window // 2)

    def listed(chosen):
        order = chosen.int().argsort(dim=-1, descending=True, stable=True)
        return chosen.sum(-1).int()[None, None], order.int()[None, None]

    place = torch.cartesian_prod(*[torch.arange(bricks, device=device)] * 3)
    distance = (place[:, None] - place).abs().amax(-1)
    whole = 4 * distance + 3 <= window // 2
    return BlockMask.from_kv_blocks(
        *listed((distance <= 1) & ~whole), *listed(whole), BLOCK_SIZE=64, mask_mod=sees
    )


def flex(side, window):
    # Inductor's own backward tiles can be 128 wide, which a block of 64 tokens cannot hold.
    InductorChoices.get_flex_attention_bwd_configs = lambda *_: [
        FlexBwDConfig(64, 64, 64, 64, 3, 4)
    ]
    mask = cut_window_mask(side, window, "cuda")
    options = {"fwd_BLOCK_M": 64, "fwd_BLOCK_N": 64, "fwd_num_warps": 4}
    compiled = torch.compile(flex_attention, dynamic=False)
    return lambda q, k, v: compiled(q, k, v, block_mask=mask, kernel_options=options)


def times(function, inputs, upstream):
    """Forward alone, then forward and backward."""
    leaves = [t.detach().requires_grad_() for t in inputs]
    return (
        median_us(lambda: function(*inputs)),
        median_us(lambda: torch.autograd.grad(function(*leaves), leaves, upstream)),
    )


def compare(side, heads, size, window):
    packed = torch.randn(1, side, side, side, 4, heads, size, device="cuda", dtype=torch.float16)
    *qkv, upstream = packed.permute(4, 0, 5, 1, 2, 3, 6)
    peer = flex(side, window)
    bricked = [to_bricks(t) for t in qkv]
    unbiased = neighborhood_attention3d(*qkv, window, edge="cut")
    torch.testing.assert_close(peer(*bricked), to_bricks(unbiased), atol=3e-3, rtol=0)
    peer_times = times(peer, bricked, to_bricks(upstream))
    # Forward moves q, k, v and the output. Backward moves those again, and a gradient for each.
    floors = [copy_us(packed.nbytes), copy_us(3 * packed.nbytes)]
    bias = torch.randn(heads, *[2 * window - 1] * 3, device="cuda")
    for edge in ("cut", "shift"):

        def ours(q, k, v, bias, edge=edge):
            return neighborhood_attention3d(q, k, v, window, bias, edge)

        rows = zip(times(ours, [*qkv, bias], upstream), floors, peer_times, strict=True)
        for passes, (time, floor, peer_time) in zip(("fwd", "fwd+bwd"), rows, strict=True):
            name = f"attention {passes} {side}^3 {heads}x{size} window {window} {edge}"
            print_row(name, time, floor, "FlexAttention, cut, no bias", peer_time)


def compare_skipping():
    """The default model's largest attention, where only an ellipsoid of 4x4x4 cubes is live."""
    extent = (30, 128, 128)
    packed = torch.randn(1, *extent, 3, 2, 32, device="cuda", dtype=torch.float16)
    arguments = (*packed.permute(4, 0, 5, 1, 2, 3, 6), 5, torch.randn(2, 9, 9, 9).cuda(), "cut")
    z, y, x = (((torch.arange(n) // 4 * 4 + 2) * 2 / n - 1) ** 2 for n in extent)
    mask = (z[:, None, None] + y[:, None] + x < 0.9)[None].cuda()
    live = mask.float().mean().item()
    print_row(
        f"attention fwd 30x128x128 2x32 window 5 cut, {live:.0%} live",
        median_us(lambda: neighborhood_attention3d(*arguments, mask=mask, skip_dead_queries=True)),
        copy_us(int(live * packed.nbytes * 4 / 3)),
        "ours with no mask",
        median_us(lambda: neighborhood_attention3d(*arguments)),
    )


def run():
    for shape in SHAPES:
        compare(*shape)
    compare_skipping()
