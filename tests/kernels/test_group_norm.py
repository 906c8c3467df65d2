"""Group normalisation against its definition, on the CPU and on the GPU."""

import dataclasses
import itertools
import random

import pytest
import torch
from kernels.accuracy import DTYPES, assert_accurate, poison_free_memory, with_gradients
from torch.nn import functional

from stillvox_kernels.group_norm import GroupNormSiLU, group_norm_silu

PARAMETERS = ("weight", "bias", "scale", "shift", "pre")


def reference(x, groups, weight, bias, scale, shift, silu, pre, mask):
    """The definition in plain PyTorch, in x's precision."""

    def spread(vector):
        return vector.to(x.dtype).reshape(-1, x.shape[1], *[1] * (x.dim() - 2))

    live = torch.ones_like(x[:, :1], dtype=torch.bool) if mask is None else mask[:, None]
    y = x if pre is None else x + spread(pre)
    parts = []
    for part in y.split(-(-x.shape[1] // groups), 1):
        # Like torch's own norm, it keeps 16-bit statistics in float32.
        part = part.to(torch.promote_types(x.dtype, torch.float32)) * live
        axes = tuple(range(1, x.dim()))
        count = (live.sum(axes, keepdim=True) * part.shape[1]).clamp_min(1)
        centred = (part - part.sum(axes, keepdim=True) / count) * live
        parts.append(centred / (centred.square().sum(axes, keepdim=True) / count + 1e-5).sqrt())
    y = torch.cat(parts, 1).to(x.dtype)
    y = y if weight is None else y * spread(weight)
    y = y if bias is None else y + spread(bias)
    y = y if scale is None else y * (1 + spread(scale))
    y = y if shift is None else y + spread(shift)
    return (functional.silu(y) if silu else y) * live


def channels_last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


@dataclasses.dataclass
class Case:
    shape: tuple = (2, 32, 6, 7, 8)
    groups: int = 4
    last: bool = True
    dtype: torch.dtype = torch.float16
    given: tuple = PARAMETERS
    silu: bool = True
    masked: bool = False
    narrow_parameters: bool = False
    mean: float = 0.5

    def tensors(self, device):
        torch.manual_seed(0)
        x, upstream = torch.randn(2, *self.shape, dtype=torch.float64, device=device)
        x = (x + self.mean).to(self.dtype)
        wide = torch.promote_types(self.dtype, torch.float32)
        parameters = [
            torch.randn(self.shape[1:2] if name in ("weight", "bias") else self.shape[:2]).to(
                device, self.dtype if self.narrow_parameters else wide
            )
            if name in self.given
            else None
            for name in PARAMETERS
        ]
        mask = torch.rand_like(upstream[:, 0]) < 0.6 if self.masked else None
        return [channels_last(x) if self.last else x, *parameters], mask, upstream.to(self.dtype)

    def run(self, tensors, mask, upstream, function=group_norm_silu):
        def call(x, weight, bias, scale, shift, pre):
            return function(
                x, self.groups, weight, bias, scale, shift, silu=self.silu, pre=pre, mask=mask
            )

        return with_gradients(call, tensors, upstream)

    def check(self, device):
        tensors, mask, upstream = self.tensors(device)
        poison_free_memory(device)
        ours = self.run(tensors, mask, upstream)
        plain = self.run(tensors, mask, upstream, reference)
        wide = [None if t is None else t.double() for t in tensors]
        exact = self.run(wide, mask, upstream, reference)
        names = ["y", "x", *(name for name in PARAMETERS if name in self.given)]
        for name, *results in zip(names, ours, plain, exact, strict=True):
            assert_accurate(*results, self.dtype, f"{name} of {self}")
        assert ours[0].dtype == self.dtype
        assert (ours[0].movedim(1, -1) if self.last else ours[0]).is_contiguous()


@pytest.mark.parametrize("seed", range(120))
def test_random_shapes_and_options(device, seed):
    rng = random.Random(seed)
    width, groups = rng.choice([1, 3, 4, 8, 16, 24, 300]), rng.choice([1, 2, 3, 8])
    channels = width * groups - rng.choice([0, 0, rng.randrange(min(width, groups))])
    sides = [[40, 333, 4096, 9000], [5, 16, 50], [3, 4, 8, 13]]
    axes = rng.randint(1, 3)
    space = [
        min(rng.choice(sides[axes - 1]), int((2e5 / channels) ** (1 / axes))) for _ in range(axes)
    ]
    Case(
        (rng.randint(1, 3), channels, *space),
        groups,
        last=rng.random() < 0.5,
        dtype=rng.choice(DTYPES),
        given=tuple(name for name in PARAMETERS if rng.random() < 0.7),
        silu=rng.random() < 0.7,
        masked=rng.random() < 0.3,
        narrow_parameters=rng.random() < 0.5,
    ).check(device)


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize(
    ("shape", "groups"),
    [((2, 9, 7, 200, 15), 3), ((2, 60, 7, 200, 15), 3), ((3, 512, 8, 8, 8), 32)],
)
def test_awkward_shapes(device, shape, groups, dtype, last):
    Case(shape, groups, last, dtype).check(device)


def packed_case(seed):
    """16-bit values in whole vectors, which a GPU takes in one launch."""
    rng = random.Random(seed)
    width, groups = rng.choice([1, 4, 8, 16, 24, 32, 40, 512]), rng.choice([1, 2, 6, 8, 32])
    channels = max(width * groups // 8 * 8 - rng.choice([0, 0, 8]) * (width > groups * 8), 8)
    voxels = min(rng.choice([8, 72, 512, 1000, 2056, 20000]), 1_000_000 // channels // 8 * 8)
    return Case(
        (rng.choice([1, 2, 5]), channels, voxels),
        -(-channels // width),
        last=rng.random() < 0.5,
        dtype=rng.choice([torch.float16, torch.bfloat16]),
        given=tuple(name for name in PARAMETERS if rng.random() < 0.7),
        silu=rng.random() < 0.7,
        narrow_parameters=rng.random() < 0.5,
        mean=rng.choice([0.5, 0.5, 100]),
    )


@pytest.mark.parametrize("seed", range(80))
def test_random_packed_shapes(device, seed):
    packed_case(seed).check(device)


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize(
    ("shape", "groups"),
    [
        ((3, 200, 40, 40, 37), 5),
        ((700, 24, 2056), 3),
        ((2, 1024, 9000), 2),
        ((2, 256, 40, 40, 40), 32),
        ((1, 8, 170, 170, 160), 2),
        ((300, 64, 40), 8),
    ],
)
def test_more_than_the_card_holds_at_once(device, shape, groups, last):
    if device == "cpu":
        pytest.skip(
            "only a GPU treats these differently; group_norm_tiling_test covers their tiles"
        )
    Case(shape, groups, last).check(device)


def test_streams_and_graphs_side_by_side(device):
    """Kernels whose blocks wait for one another must not starve each other of SMs."""
    if device == "cpu":
        pytest.skip("has no streams")
    cases = [Case((2, 64, side, side, side), 8, last) for side in (8, 40) for last in (False, True)]
    inputs = [case.tensors(device) for case in cases]
    expected = [case.run(*given) for case, given in zip(cases, inputs, strict=True)]
    graphs = [torch.cuda.CUDAGraph() for _ in cases]
    streams = [torch.cuda.Stream(priority=-(i % 2)) for i in range(2 * len(cases))]
    results = []
    for graph, case, given in zip(graphs, cases, inputs, strict=True):
        with torch.cuda.graph(graph):
            results.append(case.run(*given))
    torch.cuda.synchronize()
    for _ in range(10):
        for i, case in enumerate(cases):
            with torch.cuda.stream(streams[i]):
                for _ in range(5):
                    graphs[i].replay()
            with torch.cuda.stream(streams[-1 - i]):
                results.append(case.run(*inputs[i]))
    torch.cuda.synchronize()
    for ours, wanted in zip(results, itertools.cycle(expected)):
        assert all(map(torch.equal, ours, wanted))


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("side", [4, 40])
def test_small_deviation_on_a_large_mean(device, side, last):
    Case((2, 16, side, side, side), 2, last, torch.float32, given=(), mean=1e4).check(device)


@pytest.mark.parametrize("last", [False, True])
def test_more_than_2_to_the_31_elements(device, last):
    """A tensor that repeats a small one has the small one's statistics."""
    if device == "cpu":
        pytest.skip("needs 17 GB; group_norm_tiling_test covers the index arithmetic without a GPU")
    small = torch.randn(1, 128, 1, 256, 256, device=device).half()
    x = small.expand(-1, -1, 257, -1, -1)
    x = (channels_last(x) if last else x.contiguous()).requires_grad_()
    y = group_norm_silu(x, 1)
    (dx,) = torch.autograd.grad(y, x, x.detach())
    exact = with_gradients(
        lambda t: functional.silu(functional.group_norm(t, 1)), [small.double()], small
    )
    for z in 0, 128, 256:
        torch.testing.assert_close(y[:, :, z : z + 1].double(), exact[0], rtol=1e-3, atol=1e-4)
        torch.testing.assert_close(dx[:, :, z : z + 1].double(), exact[1], rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize(
    "shape", [(3, 32, 4, 4, 4), (3, 32, 24, 24, 24), (3, 64, 40, 40, 40), (3, 12, 5, 31, 33)]
)
def test_an_item_has_the_same_bits_alone(device, shape, last):
    case = Case(shape, 4, last, given=("scale", "shift", "pre"))
    tensors, _, upstream = case.tensors(device)
    tensors[0][0] = torch.nan
    together = case.run(tensors, None, upstream)
    alone = case.run([None if t is None else t[2:] for t in tensors], None, upstream[2:])
    for whole, single in zip(together, alone, strict=True):
        assert torch.equal(whole[2:], single)


@pytest.mark.parametrize("last", [False, True])
def test_masked_voxels_may_hold_anything(device, last):
    case = Case(masked=True, last=last)
    tensors, mask, upstream = case.tensors(device)
    mask[0] = False
    expected = case.run(tensors, mask, upstream)
    tensors[0].masked_fill_(~mask[:, None], torch.nan)
    for ours, wanted in zip(case.run(tensors, mask, upstream), expected, strict=True):
        assert torch.equal(ours, wanted)
    assert not expected[0][0].any()


def test_gradients_match_finite_differences(device):
    case = Case((2, 5, 3, 4), 2, dtype=torch.float64, masked=True)
    tensors, mask, _ = case.tensors(device)
    assert torch.autograd.gradcheck(
        lambda x, w, b, scale, shift, pre: group_norm_silu(
            x, 2, w, b, scale, shift, pre=pre, mask=mask
        ),
        [t.requires_grad_() for t in tensors],
    )


@pytest.mark.parametrize("shape", [(2, 16, 64), (2, 16, 8200)])
@pytest.mark.parametrize("last", [False, True])
def test_constant_16_bit_input_has_no_variance(device, shape, last):
    x = torch.full(shape, 60000, dtype=torch.float16, device=device)
    bias = torch.randn(16, device=device).half()
    y, mean, variance = torch.ops.stillvox.group_norm_silu(
        channels_last(x) if last else x, 2, None, bias, None, None, 1e-5, False, None, None
    )
    assert (mean == 60000).all() and not variance.any()
    assert torch.equal(y, bias[:, None].expand(shape))


def test_returns_mean_and_variance(device):
    x = torch.randn(2, 6, 50, device=device) * 3 + 7
    _, mean, variance = torch.ops.stillvox.group_norm_silu(
        x, 3, *[None] * 4, 1e-5, True, None, None
    )
    torch.testing.assert_close((variance, mean), torch.var_mean(x.view(2, 3, -1), 2, correction=0))


def test_other_strides_and_broadcast_parameters(device):
    x = torch.randn(2, 9, 6, 11, device=device)[:, 1:, ::2, 1:].transpose(2, 3)
    scale, shift = torch.randn(1, 16, 1, 1, device=device).chunk(2, 1)
    torch.testing.assert_close(
        group_norm_silu(x, 2, scale=scale, shift=shift),
        functional.silu(functional.group_norm(x, 2) * (1 + scale) + shift),
    )


@pytest.mark.parametrize("shape", [(0, 8, 5), (2, 8, 0)])
def test_empty_input_has_zero_parameter_gradients(device, shape):
    layer = GroupNormSiLU(2, 8).to(device)
    layer(torch.randn(shape, device=device)).sum().backward()
    assert not layer.weight.grad.any() and not layer.bias.grad.any()


@pytest.mark.parametrize("dynamic", [False, True])
def test_compiles_whole_under_autocast(device, dynamic):
    layer = GroupNormSiLU(3, 8).to(device)
    x = channels_last(torch.randn(2, 8, 4, 5, 6, device=device).bfloat16())
    tensors = [x, torch.randn(2, 8, device=device)]
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager", dynamic=dynamic)
    with torch.autocast(device, torch.bfloat16):
        results = [with_gradients(f, tensors, x) for f in (compiled, layer)]
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"groups": 5}, "leave a group empty; use 4 groups"),
        ({"groups": 9}, "from 1 to the 8 channels"),
        ({"groups": 0}, "at least 1"),
        ({"eps": -1.0}, "eps is -1"),
        ({"x": torch.zeros(2, 8)}, "one to three spatial axes"),
        ({"x": torch.zeros(2, 8, 3, dtype=torch.int32)}, "float16, bfloat16"),
        ({"weight": torch.zeros(7)}, r"weight is \[7\]; it must be \[8\]"),
        ({"scale": torch.zeros(3, 8)}, r"scale is \[3, 8\]; it must be \[2, 8\]"),
        ({"mask": torch.zeros(2, 4, dtype=torch.bool)}, r"mask is \[2, 4\]"),
        ({"mask": torch.zeros(2, 3)}, "must be Bool"),
    ],
)
def test_refuses_with_the_reason(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        group_norm_silu(**{"x": torch.zeros(2, 8, 3), "groups": 2, **arguments})
