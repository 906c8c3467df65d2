"""Neighbourhood attention with cut windows and a relative bias, in FlexAttention.

Tokens lie in bricks of 4x4x4, which are FlexAttention's blocks. The keys' bricks are displaced by
the window's radius, so a brick of queries meets 8 of them at window 5 instead of 27.
"""

import torch
from torch.nn import functional
from torch.nn.attention.flex_attention import BlockMask, flex_attention

SIDE = 4
TOKENS = SIDE**3
OPTIONS = {"BLOCK_M": TOKENS, "BLOCK_N": TOKENS, "IS_DIVISIBLE": True, "num_warps": 4}


def _points(extent, device):
    return torch.cartesian_prod(*(torch.arange(length, device=device) for length in extent))


def _flat(points, extent):
    return (points[..., 0] * extent[1] + points[..., 1]) * extent[2] + points[..., 2]


def _to_bricks(x, grid, margin):
    """From (n, z, y, x, heads, d) to (n, heads, tokens, d)."""
    ends = [SIDE * count - margin - n for count, n in zip(grid, x.shape[1:4], strict=True)]
    x = functional.pad(x, (0, 0, 0, 0, margin, ends[2], margin, ends[1], margin, ends[0]))
    x = x.unflatten(3, (-1, SIDE)).unflatten(2, (-1, SIDE)).unflatten(1, (-1, SIDE))
    return x.permute(0, 7, 1, 3, 5, 2, 4, 6, 8).flatten(2, 7)


def _flex_on_cpu(q, k, v, score_mod, mask, kernel_options):
    """Uncompiled, FlexAttention ignores the lists of blocks. This follows them, for one item."""
    heads = torch.arange(q.shape[1])[:, None, None, None]
    queries = torch.arange(q.shape[2]).view(-1, TOKENS)
    keys = (TOKENS * mask.kv_indices[0, 0, ..., None] + torch.arange(TOKENS)).flatten(1)
    scores = q[0][:, queries].float() @ k[0][:, keys].float().mT / q.shape[-1] ** 0.5
    places = 0, heads, queries[..., None], keys[:, None]
    scores = score_mod(scores, *places).masked_fill(~mask.mask_mod(*places), -torch.inf)
    return (scores.softmax(-1) @ v[0][:, keys].float()).view(q.shape).to(q.dtype)


class Windows:
    """The attention of one layer on one extent. `bias` is (heads, 2w-1, 2w-1, 2w-1)."""

    def __init__(self, extent, bias):
        device, window = bias.device, (bias.shape[1] + 1) // 2
        self.radius = window // 2
        reach = (1 + -(-2 * self.radius // SIDE),) * 3
        self.query_grid = [-(-length // SIDE) for length in extent]
        self.key_grid = [count + reach[0] - 1 for count in self.query_grid]
        queries, keys = _points(self.query_grid, device), _points(self.key_grid, device)
        steps, within = _points(reach, device), _points((SIDE,) * 3, device)

        places = SIDE * keys[:, None] + within - self.radius
        inside = ((places >= 0) & (places < torch.tensor(extent, device=device))).all(-1).flatten()
        met = _flat(queries[:, None] + steps, self.key_grid).int()[None, None]
        self.mask = BlockMask.from_kv_blocks(
            torch.full_like(met[..., 0], len(steps)),
            met,
            BLOCK_SIZE=TOKENS,
            mask_mod=lambda item, head, query, key: inside[key],
            seq_lengths=(TOKENS * len(queries), TOKENS * len(keys)),
            compute_q_blocks=False,
        )

        # The bias and the window in one table, by the query's place in its brick and the key's
        # distance from the first key that the brick meets. Triton reads such rows as vectors.
        offsets = SIDE * steps[:, None] + within - within[:, None, None] - self.radius
        index = _flat(offsets.clamp(-self.radius, self.radius) + window - 1, bias.shape[1:])
        unseen = (offsets.abs() > self.radius).any(-1)
        distances = _flat(steps, self.key_grid)
        table = bias.new_zeros(len(bias), TOKENS, int(distances[-1]) + 1, TOKENS)
        table[:, :, distances] = bias.detach().flatten(1)[:, index].masked_fill(unseen, -torch.inf)
        self.table = table.flatten(2)
        self.first_bricks = _flat(queries, self.key_grid).int().repeat_interleave(TOKENS)

    def add_bias(self, score, item, head, query, key):
        distance = key - TOKENS * self.first_bricks[query]
        return score + self.table[head, query & (TOKENS - 1), distance]

    def __call__(self, q, k, v):
        """Each, and the result, is (n, z, y, x, heads, d)."""
        mixed = (flex_attention if q.is_cuda else _flex_on_cpu)(
            _to_bricks(q, self.query_grid, 0),
            _to_bricks(k, self.key_grid, self.radius),
            _to_bricks(v, self.key_grid, self.radius),
            lambda s, n, h, i, j: self.add_bias(s, n, h, i, j),
            self.mask,
            kernel_options=OPTIONS,
        )
        mixed = mixed.unflatten(2, (*self.query_grid, SIDE, SIDE, SIDE))
        mixed = mixed.permute(0, 2, 5, 3, 6, 4, 7, 1, 8).flatten(5, 6).flatten(3, 4).flatten(1, 2)
        return mixed[:, : q.shape[1], : q.shape[2], : q.shape[3]]
