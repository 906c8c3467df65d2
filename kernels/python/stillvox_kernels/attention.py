"""3D neighbourhood attention."""

import math
from typing import Literal

import torch
from torch import Tensor, nn

from stillvox_kernels._axes import PerAxis, triple

Edge = Literal["shift", "cut"]


def neighborhood_attention3d(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    window: PerAxis,
    bias: Tensor | None = None,
    edge: Edge = "shift",
    dilation: PerAxis = 1,
    mask: Tensor | None = None,
    skip_dead_queries: bool = False,
) -> Tensor:
    """Lets each voxel attend to a window of voxels around it.

    Args:
        q, k, v: (n, heads, z, y, x, d), with d one of 8, 16, 32, 64 and 128. Views of a packed
            channels-last projection are read in place.
        window: odd, from 1 to 9.
        bias: added to q.k / sqrt(d). Either (heads, wz * wy * wx), by the key's slot in the window,
            or (heads, 2wz-1, 2wy-1, 2wx-1), by its position relative to the query.
        edge: at a face, a window slides inwards ("shift") or loses the keys outside ("cut").
        dilation: the step between a window's keys.
        mask: boolean (n, z, y, x), true at the keys that take part. A query with none gives zeros.
        skip_dead_queries: spend no time outside the mask, where the result may then hold anything.
            There are no gradients.

    Returns:
        A tensor of q's shape that lies in memory as (n, z, y, x, heads, d).
    """
    ops = torch.ops.stillvox
    attend = (
        ops.live_neighborhood_attention3d if skip_dead_queries else ops.neighborhood_attention3d
    )
    out: Tensor = attend(
        q, k, v, triple(window, "window"), bias, edge, triple(dilation, "dilation"), mask
    )
    return out


class NeighborhoodAttention3d(nn.Module):
    """Self-attention over a window, with its projections and a learned bias.

    Takes and returns channels-last (n, z, y, x, channels). `bias` is "relative", "slot" or None;
    neighborhood_attention3d describes that and the other options.
    """

    def __init__(
        self,
        channels: int,
        heads: int,
        window: PerAxis,
        bias: Literal["relative", "slot"] | None = "relative",
        edge: Edge = "shift",
        dilation: PerAxis = 1,
    ) -> None:
        super().__init__()
        if heads < 1 or channels % heads != 0:
            raise ValueError(f"{channels} channels do not divide into {heads} heads")
        self.heads, self.edge = heads, edge
        self.window, self.dilation = triple(window, "window"), triple(dilation, "dilation")
        shapes = {"relative": [2 * w - 1 for w in self.window], "slot": [math.prod(self.window)]}
        if bias is not None and bias not in shapes:
            raise ValueError(f"bias is {bias!r}; it must be 'relative', 'slot' or None")
        self.qkv = nn.Linear(channels, 3 * channels)
        self.bias = nn.Parameter(torch.zeros(heads, *shapes[bias])) if bias else None
        self.projection = nn.Linear(channels, channels)

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        q, k, v = (split_heads(t, self.heads) for t in self.qkv(x).chunk(3, -1))
        out = neighborhood_attention3d(
            q, k, v, self.window, self.bias, self.edge, self.dilation, mask
        )
        projected: Tensor = self.projection(merge_heads(out))
        return projected


def split_heads(x: Tensor, heads: int) -> Tensor:
    """Views (n, z, y, x, channels) as (n, heads, z, y, x, d)."""
    if x.dim() != 5:
        raise ValueError(f"the input has {x.dim()} axes; it must be (n, z, y, x, channels)")
    return torch.unflatten(x, 4, (heads, -1)).movedim(4, 1)


def merge_heads(x: Tensor) -> Tensor:
    """The reverse of split_heads."""
    return x.movedim(1, 4).flatten(4)
