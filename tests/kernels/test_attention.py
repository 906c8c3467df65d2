"""Neighbourhood attention against its definition, on the CPU and on the GPU."""

import dataclasses
import math
import random

import pytest
import torch
from kernels import attention_reference
from kernels.accuracy import DTYPES, assert_accurate, poison_free_memory, with_gradients

from stillvox_kernels.attention import neighborhood_attention3d


@dataclasses.dataclass
class Case:
    extent: tuple = (6, 7, 9)
    window: tuple = (5, 5, 5)
    dilation: tuple = (1, 1, 1)
    edge: str = "cut"
    bias: str | None = "relative"
    masked: bool = False
    batch: int = 2
    heads: int = 2
    size: int = 32
    dtype: torch.dtype = torch.float16

    def tensors(self, device):
        """q, k and v as views of one packed tensor, then the bias, the mask and a gradient."""
        torch.manual_seed(0)
        packed = torch.randn(self.batch, *self.extent, 4, self.heads, self.size)
        q, k, v, upstream = packed.to(device, self.dtype).permute(4, 0, 5, 1, 2, 3, 6)
        shapes = {"slot": [math.prod(self.window)], "relative": [2 * w - 1 for w in self.window]}
        bias = torch.randn(self.heads, *shapes[self.bias]).to(device) if self.bias else None
        if self.bias and self.dtype == torch.float64:
            bias = bias.double()
        mask = (torch.rand(self.batch, *self.extent) < 0.6).to(device) if self.masked else None
        return [q, k, v, bias], mask, upstream

    def run(self, tensors, mask, upstream, function=neighborhood_attention3d):
        def call(q, k, v, bias):
            return function(q, k, v, self.window, bias, self.edge, self.dilation, mask)

        return with_gradients(call, tensors, upstream)

    def results(self, tensors, mask, upstream):
        """For the output and each gradient: ours, plain PyTorch's and the exact one."""
        poison_free_memory(upstream.device)
        ours = self.run(tensors, mask, upstream)
        plain = self.run(tensors, mask, upstream, attention_reference.attention)
        wide = [None if t is None else t.double() for t in tensors]
        exact = self.run(wide, mask, upstream, attention_reference.attention)
        names = ["out", "dq", "dk", "dv", "dbias"]
        return {name: results for name, *results in zip(names, ours, plain, exact)}  # noqa: B905

    def check(self, tensors, mask, upstream):
        for name, results in self.results(tensors, mask, upstream).items():
            assert_accurate(*results, self.dtype, f"{name} of {self}")


def random_case(seed, max_voxels):
    rng = random.Random(seed)
    while True:
        edge = rng.choice(["shift", "cut"])
        window = tuple(rng.choice([1, 3, 3, 5, 5, 7, 9]) for _ in range(3))
        dilation = tuple(rng.choice([1, 1, 1, 2, 3]) for _ in range(3))
        least = [w * d if edge == "shift" else 1 for w, d in zip(window, dilation, strict=True)]
        extent = tuple(n + rng.choice([0, 1, 2, 4, 7, 12, 18]) for n in least)
        if math.prod(extent) <= max_voxels:
            break
    return Case(
        extent,
        window,
        dilation,
        edge,
        bias=rng.choice([None, "slot", "relative"]),
        masked=rng.random() < 0.3,
        batch=rng.randint(1, 2),
        heads=rng.randint(1, 3),
        size=[8, 16, 32, 64, 128][seed % 5],
        dtype=[*DTYPES, torch.float16, torch.bfloat16][seed % 6],
    )


@pytest.mark.parametrize("seed", range(60))
def test_random_options_match_the_definition(device, seed):
    case = random_case(seed, max_voxels=400 if device == "cpu" else 4000)
    case.check(*case.tensors(device))


NAMED = {
    "default model": Case(extent=(7, 10, 13)),
    "one voxel": Case(extent=(1, 1, 1)),
    "one slice": Case(extent=(1, 19, 21), dtype=torch.bfloat16),
    "a long z axis": Case(extent=(90, 3, 2), batch=1),
    "every query sees the middle key": Case((9, 9, 9), edge="shift", bias="slot", batch=1),
    "window 7, heads of 64": Case((7, 8, 13), (7, 7, 7), edge="shift", size=64, batch=1),
    "too large for shared memory": Case((1, 17, 17), (1, 9, 9), edge="shift", size=128),
    "dilation beyond the extent": Case(dilation=(1, 50, 2**40)),
    "an empty tile in the short class": Case((5, 17, 3), (3, 3, 3), (2, 2, 2)),
}


@pytest.mark.parametrize("name", NAMED)
def test_corner_cases_match_the_definition(device, name):
    NAMED[name].check(*NAMED[name].tensors(device))


def sm90_case(seed):
    """One of the cases that have kernels of their own on Hopper."""
    rng = random.Random(seed)
    window, size = [(5, 32), (7, 64)][seed % 2]
    edge = ["cut", "shift"][seed // 2 % 2]
    least = window if edge == "shift" else 1
    while math.prod(extent := [least + rng.randrange(22) for _ in range(3)]) > 3000:
        pass
    return Case(
        tuple(extent),
        (window,) * 3,
        edge=edge,
        bias=["relative", "slot", None][seed // 4 % 3],
        masked=edge == "cut" and rng.random() < 0.25,
        batch=rng.randint(1, 2),
        heads=rng.randint(1, 3),
        size=size,
        dtype=rng.choice([torch.float16, torch.bfloat16]),
    )


@pytest.fixture(params=["on", "off"])
def hopper(request, monkeypatch):
    """The GPU, with Hopper's own kernels and then with those of every other card."""
    if not torch.cuda.is_available():
        pytest.skip("no GPU")
    monkeypatch.setenv("STILLVOX_HOPPER", request.param)
    return "cuda"


@pytest.mark.parametrize("seed", range(48))
def test_the_usual_windows_match_the_definition(hopper, seed):
    case = sm90_case(seed)
    case.check(*case.tensors(hopper))


@pytest.mark.parametrize("edge", ["cut", "shift"])
@pytest.mark.parametrize(("window", "size"), [(5, 32), (7, 64)])
def test_every_way_for_a_patch_to_meet_a_face(hopper, window, size, edge):
    least, side = (window, window) if edge == "shift" else (1, 4)
    for n in range(least, least + 17):
        for extent in (n, side, side), (side, n, side + 1), (side + 1, side, n):
            case = Case(extent, (window,) * 3, edge=edge, batch=1, heads=1, size=size)
            case.check(*case.tensors(hopper))


TWO_VOXELS = Case((2, 1, 1), batch=1, heads=1)


def test_two_voxels_match_the_definition_on_the_cpu():
    TWO_VOXELS.check(*TWO_VOXELS.tensors("cpu"))


@pytest.mark.xfail(
    raises=AssertionError,
    strict=True,
    reason="delta comes from the float16 output: an error of 1.9e-3, where the rule allows 1.5e-3",
)
def test_the_float16_bias_gradient_of_two_voxels_meets_the_rule(hopper):
    results = TWO_VOXELS.results(*TWO_VOXELS.tensors(hopper))
    assert_accurate(*results["dbias"], torch.float16, "dbias")


def test_two_voxels_are_no_worse_than_the_manual_says(hopper):
    results = TWO_VOXELS.results(*TWO_VOXELS.tensors(hopper))
    ours, _, exact = results.pop("dbias")
    assert (ours - exact).abs().max() < 2e-3
    for name, others in results.items():
        assert_accurate(*others, torch.float16, name)


@pytest.mark.parametrize("seed", range(4))
def test_hopper_has_kernels_of_its_own_until_they_are_turned_off(monkeypatch, seed):
    if not torch.cuda.is_available() or torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("no Hopper GPU")
    case = dataclasses.replace(sm90_case(seed), masked=False)
    for setting, wanted in ("on", 3), ("off", 0):
        monkeypatch.setenv("STILLVOX_HOPPER", setting)
        with torch.profiler.profile(acc_events=True) as profile:
            case.run(*case.tensors("cuda"))
            torch.cuda.synchronize()
        assert len({event.name for event in profile.events() if "Sm90" in event.name}) == wanted


WIDE = Case((8, 9, 7), (7, 7, 7), size=64)


@pytest.mark.parametrize("dtype", DTYPES[:3])
@pytest.mark.parametrize(("gain", "offset"), [(8, 0), (1, 200), (1, -200)])
@pytest.mark.parametrize("case", [Case(), Case(window=(3, 5, 5)), WIDE])
def test_logits_far_from_zero(device, case, dtype, gain, offset):
    case = dataclasses.replace(case, dtype=dtype, batch=1)
    (q, k, v, bias), mask, upstream = case.tensors(device)
    case.check([q * gain, k, v, bias * gain + offset], mask, upstream)


@pytest.mark.parametrize("value", [-torch.inf, -1e9])
@pytest.mark.parametrize("side", ["before", "after"])
@pytest.mark.parametrize("case", [Case(), Case(window=(3, 5, 5)), WIDE])
def test_a_hugely_negative_bias_blocks_its_taps(device, case, side, value):
    tensors, mask, upstream = case.tensors(device)
    middle = case.window[0] - 1
    tensors[3][:, slice(middle) if side == "before" else slice(middle + 1, None)] = value
    case.check(tensors, mask, upstream)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_dead_keys_may_hold_anything(device, dtype):
    case = Case(masked=True, dtype=dtype)
    (q, k, v, bias), mask, upstream = case.tensors(device)
    mask[1] = False
    clean = case.run([q, k, v, bias], mask, upstream)
    k, v = (t.masked_fill(~mask[:, None, ..., None], torch.nan) for t in (k, v))
    assert all(map(torch.equal, clean, case.run([q, k, v, bias], mask, upstream)))
    assert clean[0][0].any()
    assert not any(result[1].any() for result in clean[:4])


def cubes(case, side, share, device):
    """A mask of whole cubes, with a dead slab across z so that a work tile has a gap."""
    coarse = torch.rand(case.batch, *(-(-n // side) for n in case.extent)) < share
    for axis in (1, 2, 3):
        coarse = coarse.repeat_interleave(side, axis)
    mask = coarse[:, : case.extent[0], : case.extent[1], : case.extent[2]].clone()
    mask[:, 8:21] = False
    return mask.to(device)


SKIPPING = {
    "default model": (Case(extent=(30, 10, 19)), 4, 0.45),
    "small cubes": (Case(extent=(7, 13, 18), heads=4, dtype=torch.bfloat16), 2, 0.45),
    "single voxels": (Case(extent=(5, 9, 11)), 1, 0.3),
    "mostly air, and deep": (Case(extent=(131, 5, 9), batch=1), 2, 0.05),
    "window 3": (Case((30, 10, 19), (3, 3, 3)), 4, 0.45),
    "window 7": (Case((25, 10, 7), (7, 7, 7), size=64, batch=1), 2, 0.45),
    "shifted and dilated": (Case((27, 9, 10), (3, 3, 5), (2, 1, 2), "shift", size=16), 4, 0.45),
    "float32": (Case(dtype=torch.float32), 2, 0.45),
}


def attend_live(case, q, k, v, bias, mask):
    out = neighborhood_attention3d(
        q, k, v, case.window, bias, case.edge, case.dilation, mask, skip_dead_queries=True
    )
    return out.masked_fill(~mask[:, None, ..., None], 0)


@pytest.mark.parametrize("name", SKIPPING)
def test_skipped_voxels_may_hold_anything(device, name):
    case, side, share = SKIPPING[name]
    (*qkv, bias), _, _ = case.tensors(device)
    mask = cubes(case, side, share, device)
    dead = ~mask[:, None, ..., None]
    poison_free_memory(device)
    ours = attend_live(case, *qkv, bias, mask)
    plain, exact = (
        attention_reference.attention(
            *(t.to(dtype) for t in qkv), case.window, bias, case.edge, case.dilation, mask
        ).masked_fill(dead, 0)
        for dtype in (case.dtype, torch.float64)
    )
    assert exact.any()
    assert_accurate(ours, plain, exact, case.dtype, name)
    for junk in (torch.nan, torch.inf, 6e4):
        spoiled = (t.masked_fill(dead, junk) for t in qkv)
        assert torch.equal(attend_live(case, *spoiled, bias, mask), ours)
    # An item with nothing live, beside one that has.
    doubled = (torch.cat([t, t]) for t in qkv)
    beside_air = attend_live(case, *doubled, bias, torch.cat([torch.zeros_like(mask), mask]))
    assert torch.equal(beside_air[case.batch :], ours)


def test_skipping_has_no_gradient(device):
    case = Case(extent=(2, 2, 2), masked=True)
    (q, *others), mask, _ = case.tensors(device)
    with pytest.raises(RuntimeError, match="not implemented"):
        attend_live(case, q.requires_grad_(), *others, mask).sum().backward()


@pytest.mark.parametrize(
    "case",
    [
        Case(),
        Case(dtype=torch.float32),
        Case(window=(3, 5, 5)),
        Case((7, 7, 7), (7, 7, 7), size=64),
        Case((7, 7, 7), (7, 7, 7), edge="shift", size=64),
    ],
)
def test_bits_depend_on_neither_the_run_nor_the_batch(device, case):
    extent = case.extent if device == "cpu" else (41, 30, 35)
    case = dataclasses.replace(case, extent=extent, batch=3)
    (*qkv, bias), mask, upstream = case.tensors(device)
    together = case.run([*qkv, bias], mask, upstream)
    assert all(map(torch.equal, together, case.run([*qkv, bias], mask, upstream)))
    alone = case.run([*(t[1:2] for t in qkv), bias], mask, upstream[1:2])
    assert all(torch.equal(a, b[1:2]) for a, b in zip(alone[:4], together[:4], strict=True))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    "case",
    [
        Case((32, 32, 32), batch=4),
        Case((68, 37, 45), batch=1, masked=True),
        Case((37, 30, 45), edge="shift", batch=1),
        Case((32, 32, 32), (7, 7, 7), batch=1, heads=4, size=64),
        Case((32, 32, 32), (7, 7, 7), edge="shift", batch=1, heads=4, size=64),
    ],
)
def test_large_volumes_on_tensor_cores_match_float64(hopper, case, dtype):
    tensors, mask, upstream = dataclasses.replace(case, dtype=dtype).tensors(hopper)
    exact = case.run([t.double() for t in tensors], mask, upstream)
    for ours, wanted in zip(case.run(tensors, mask, upstream), exact, strict=True):
        assert (ours - wanted).abs().max() <= 2 * torch.finfo(dtype).eps * wanted.abs().max()


@pytest.mark.parametrize("window", [3, 5])
def test_more_than_2_to_the_31_elements(window):
    if not torch.cuda.is_available() or torch.cuda.mem_get_info()[0] < 40 << 30:
        pytest.skip("needs 40 GiB on a GPU")
    case = Case(window=(window,) * 3)
    x = torch.randn(1, 260, 256, 256, 4, 32, device="cuda", dtype=torch.float16).movedim(4, 1)
    bias = torch.randn(4, *[2 * window - 1] * 3, device="cuda")
    whole = case.run([x, x, x, bias], None, x)
    end = x[:, :, -8:].clone()
    # The crop's first planes lack keys. That changes the rounding of a plane that shares their
    # warp, and the gradients next to them.
    for ours, wanted in zip(whole[:4], case.run([end, end, end, bias], None, end)[:4], strict=True):
        assert torch.equal(ours[:, :, -4:], wanted[:, :, -4:])


LAYOUTS = {
    "contiguous": lambda t: t.contiguous(),
    "channels first": lambda t: t.movedim(5, 0).contiguous().movedim(0, 5),
    "z fastest": lambda t: t.transpose(2, 4).contiguous().transpose(2, 4),
    "unaligned": lambda t: torch.nn.functional.pad(t, (1, 2))[..., 1:-2],
    "broadcast": lambda t: t[:1, :, :, :1].expand_as(t),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("window", [3, 5])
def test_strides_change_no_bit(device, layout, window):
    case = Case(extent=(3, 5, 6), window=(window,) * 3)
    (*qkv, bias), mask, upstream = case.tensors(device)
    *qkv, upstream = (LAYOUTS[layout](t) for t in [*qkv, upstream])
    ours = case.run([*qkv, bias.mT.contiguous().mT], mask, upstream)
    dense = case.run([*(t.contiguous() for t in qkv), bias], mask, upstream.contiguous())
    assert all(map(torch.equal, ours, dense))
    assert ours[0].movedim(1, 4).is_contiguous()


@pytest.mark.parametrize(("edge", "bias"), [("shift", "slot"), ("cut", "relative")])
def test_gradients_match_finite_differences(device, edge, bias):
    case = Case((3, 4, 6), (3, 3, 3), (1, 1, 2), edge, bias, True, 1, 1, 8, torch.float64)
    tensors, mask, _ = case.tensors(device)
    assert torch.autograd.gradcheck(
        lambda q, k, v, b: neighborhood_attention3d(q, k, v, 3, b, edge, case.dilation, mask),
        [t.requires_grad_() for t in tensors],
        fast_mode=True,
    )


def test_a_second_derivative_is_refused(device):
    (q, k, v, _), _, _ = Case(extent=(2, 2, 2)).tensors(device)
    out = neighborhood_attention3d(q.requires_grad_(), k, v, 3, edge="cut")
    (gradient,) = torch.autograd.grad(out.sum(), q, create_graph=True)
    with pytest.raises(RuntimeError, match="not implemented"):
        gradient.sum().backward()


def test_an_empty_batch_has_a_zero_bias_gradient(device):
    case = Case(batch=0)
    poison_free_memory(device)
    out, *_, bias_gradient = case.run(*case.tensors(device))
    assert out.shape == (0, 2, 6, 7, 9, 32)
    assert not bias_gradient.any()


def test_autocast_narrows_everything_but_the_bias(device):
    case = Case(extent=(3, 4, 5), dtype=torch.float32)
    (q, k, v, bias), mask, upstream = case.tensors(device)
    with torch.autocast(device, torch.bfloat16):
        ours = case.run([q, k, v.bfloat16(), bias], mask, upstream)
    by_hand = case.run([q.bfloat16(), k.bfloat16(), v.bfloat16(), bias], mask, upstream)
    assert ours[0].dtype == torch.bfloat16
    assert all(map(torch.equal, ours, by_hand))


@pytest.mark.parametrize("dynamic", [False, True])
def test_compiles_as_one_graph(device, dynamic):
    case = Case(extent=(3, 4, 5), masked=True)
    backend = "inductor" if device == "cuda" else "aot_eager"
    compiled = torch.compile(
        lambda q, k, v, _, bias, edge, __, mask: neighborhood_attention3d(
            q, k, v, 5, bias, edge, mask=mask
        ),
        backend=backend,
        fullgraph=True,
        dynamic=dynamic,
    )
    arguments = case.tensors(device)
    assert all(map(torch.equal, case.run(*arguments, compiled), case.run(*arguments)))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: {"window": 4}, "1, 3, 5, 7 or 9"),
        (lambda x: {"window": 11}, "1, 3, 5, 7 or 9"),
        (lambda x: {"window": (3, 3)}, "one number, or three"),
        (lambda x: {"window": 5}, "extent 4 on the z axis.*a cut window takes any"),
        (lambda x: {"dilation": 2}, "needs at least their product"),
        (lambda x: {"dilation": 0}, "at least 1"),
        (lambda x: {"edge": "wrap"}, "'shift' or 'cut'"),
        (lambda x: dict.fromkeys("qkv", x[..., :12]), "8, 16, 32, 64 or 128"),
        (lambda x: dict.fromkeys("qkv", x[0]), r"\(n, heads, z, y, x, d\)"),
        (lambda x: dict.fromkeys("qkv", x.int()), "float16, bfloat16, float32 and float64"),
        (lambda x: {"k": x[:, :1]}, r"k is \[1, 1, 4, 5, 6, 16\]; it must be \[1, 2,"),
        (lambda x: {"v": x.half()}, "v is Half; it must be Float"),
        (
            lambda x: {"bias": x.new_zeros(2, 3, 3, 3)},
            r"\[2, 27\] by window slot or \[2, 5, 5, 5\]",
        ),
        (lambda x: {"skip_dead_queries": True}, "needs a mask"),
        (lambda x: {"mask": x.new_ones(1, 4, 5, 6)}, "mask is Float; it must be Bool"),
        (lambda x: {"mask": x.new_ones(4, 5, 6).bool()}, r"it must be \[1, 4, 5, 6\]"),
    ],
)
def test_an_error_says_what_is_supported(device, change, message):
    x = torch.randn(1, 2, 4, 5, 6, 16, device=device)
    with pytest.raises((ValueError, TypeError), match=message):
        neighborhood_attention3d(**{"q": x, "k": x, "v": x, "window": 3, **change(x)})
