"""The fused convolutions against float64 references written from their definitions."""

import random
from dataclasses import dataclass, replace

import pytest
import torch
from kernels.accuracy import assert_accurate, poison_free_memory
from torch.nn import functional

import stillvox_kernels  # noqa: F401

ops = torch.ops.stillvox

SHAPES = [
    ("3x3x3", 4, 32),
    ("3x3x3", 32, 32),
    ("3x3x3", 64, 64),
    ("3x3x3", 128, 128),
    ("3x3x3", 32, 1),
    ("3x3x3", 32, 64),
    ("3x3x3", 128, 32),
    ("1x1x1", 64, 64),
    ("1x1x1", 64, 192),
    ("1x1x1", 128, 128),
    ("1x1x1", 128, 384),
    ("down", 32, 64),
    ("down", 64, 128),
    ("up", 64, 32),
    ("up", 128, 64),
]

FP8_SHAPES = [shape for shape in SHAPES if shape[0] == "3x3x3" and min(shape[1:]) >= 32]


@pytest.fixture(params=["cpu", "cuda", "cuda:sm80"])
def device(request, monkeypatch):
    """The last is the GPU with the kernels, and the shared memory, of an A10 or L4."""
    device, _, family = request.param.partition(":")
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("no GPU")
    if device == "cuda" and torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("not an Ampere or later GPU")
    if family:
        monkeypatch.setenv("STILLVOX_HOPPER", "off")
    return device


@pytest.fixture(params=["cpu", "cuda"])
def fp8_device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("no GPU")
    if request.param == "cuda" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("not a Hopper GPU")
    return request.param


def e4m3(values):
    return values.clamp(-448, 448).to(torch.float8_e4m3fn).double()


def moments_of(x, live):
    """The sum, squares and voxels of each four channels, in float64."""
    fours = torch.where(live[..., None], x.double(), 0).flatten(1, 3).unflatten(-1, (-1, 4))
    voxels = live.sum((1, 2, 3))[:, None].expand(-1, fours.shape[2])
    return torch.stack([fours.sum((1, 3)), fours.square().sum((1, 3)), voxels], -1)


def encode(moments):
    words = moments.new_zeros(*moments.shape[:2], 16, dtype=torch.int64)
    words[..., [0, 2, 4]] = moments.floor().long()
    words[..., [1, 3]] = (moments[..., :2] % 1 * 2**24).round().long()
    return words


def decode(words):
    moments = words[..., [0, 2, 4]].double()
    moments[..., :2] += words[..., [1, 3]].double() / 2**24
    return moments


def enlarge(mask, factor):
    for axis in 1, 2, 3:
        mask = mask.repeat_interleave(factor, axis)
    return mask


@dataclass
class Case:
    kind: str
    inputs: int
    outputs: int
    extent: tuple = (5, 11, 19)
    items: int = 2
    groups: int = 8
    modulated: bool = True
    biased: bool = True
    residual: bool = True
    brick: int = 0
    mean: float = 0.5
    fp8: bool = False

    def tensors(self):
        """On the CPU. Dead voxels hold NaN."""
        torch.manual_seed(0)
        live = torch.ones(self.items, *self.extent, dtype=torch.bool)
        t = {}
        if self.brick:
            t["bricks"] = torch.rand(self.items, *(-(-n // self.brick) for n in self.extent)) < 0.6
            live = enlarge(t["bricks"], self.brick)[tuple(map(slice, live.shape))]
        t["live_in"] = enlarge(live, 2 if self.kind == "down" else 1)
        t["live_out"] = enlarge(live, 2 if self.kind == "up" else 1)

        def volume(live, channels, mean):
            values = torch.randn(*live.shape, channels) + mean
            return values.masked_fill(~live[..., None], torch.nan).half()

        rows = self.outputs * (8 if self.kind == "up" else 1)
        columns = self.inputs * {"3x3x3": 27, "down": 8}.get(self.kind, 1)
        t["x"] = volume(t["live_in"], self.inputs, self.mean)
        t["weight"] = (torch.randn(rows, columns) / columns**0.5).half()
        if self.biased:
            t["bias"] = torch.randn(rows)
        if self.residual and self.kind != "down":
            t["residual"] = volume(t["live_out"], self.outputs, 0)
        if self.groups and self.kind in ("3x3x3", "1x1x1") and self.inputs >= 32:
            t["moments"] = encode(moments_of(t["x"], live))
            t["norm_weight"], t["norm_bias"] = torch.randn(2, self.inputs)
            if self.modulated:
                t["modulation"] = torch.randn(self.items, 2 * self.inputs) / 2
        return t

    def run(self, t, device):
        given = {name: value.to(device) for name, value in t.items() if "live" not in name}
        shape = self.kind, self.inputs, self.outputs
        given["weight"] = ops.pack_conv3d(given["weight"], *shape, fp8=self.fp8)
        poison_free_memory(device)
        y, moments = ops.fused_conv3d(
            kind=self.kind, outputs=self.outputs, groups=self.groups, brick=self.brick, **given
        )
        return y.cpu(), moments.cpu()

    def normalise(self, t, rounded):
        x = t["x"].double()
        for item, live in zip(x, t["live_in"], strict=True):
            if live.any():
                groups = item[live].unflatten(1, (self.groups, -1))
                variance, mean = torch.var_mean(groups, (0, 2), correction=0, keepdim=True)
                item[live] = ((groups - mean) / (variance + 1e-5).sqrt()).flatten(1)
        x = rounded(x * t["norm_weight"] + t["norm_bias"])
        if "modulation" in t:
            scale, shift = t["modulation"].double()[:, None, None, None].chunk(2, -1)
            x = rounded(x * (1 + scale) + shift)
        return rounded(functional.silu(x)) if self.kind == "3x3x3" else x

    def reference(self, t, dtype):
        """Rounds to `dtype` wherever plain PyTorch would store a tensor."""

        def rounded(values):
            return values.to(dtype).double()

        x = self.normalise(t, rounded) if "moments" in t else t["x"].double()
        x, weight = torch.where(t["live_in"][..., None], x, 0), t["weight"].double()
        if self.fp8:
            scale = t["weight"].float().abs().max() / 448
            x, weight = e4m3(x), e4m3(t["weight"].float() / scale) * scale
        if self.kind in ("3x3x3", "down"):
            side, stride, padding = (3, 1, 1) if self.kind == "3x3x3" else (2, 2, 0)
            weight = weight.unflatten(1, (side, side, side, -1)).movedim(-1, 1)
            y = functional.conv3d(x.movedim(-1, 1), weight, None, stride, padding).movedim(1, -1)
        else:
            y = x @ weight.T
        y = rounded(y + t.get("bias", 0))
        if self.kind == "up":
            y = y.unflatten(-1, (2, 2, 2, -1)).permute(0, 1, 4, 2, 5, 3, 6, 7)
            y = y.reshape(*t["live_out"].shape, -1)
        return torch.where(t["live_out"][..., None], rounded(y + t.get("residual", 0)), 0)

    def check(self, device):
        t = self.tensors()
        y, moments = self.run(t, device)
        plain, exact = (self.reference(t, dtype) for dtype in (torch.float16, torch.float64))
        if self.fp8:
            # Rounding the operands costs 3.6%, and the reference has that too. What is left are
            # the tensor cores' short sums, and the inputs that a norm's last bit rounds otherwise.
            allowed = 0.012 if "moments" in t else 0.003
            assert (y - exact).norm() <= allowed * exact.norm(), self
            assert (y - exact).abs().max() <= 3 * allowed * exact.abs().max(), self
        else:
            assert_accurate(y, plain, exact, torch.float16, str(self))
        if 32 <= self.outputs <= 128:
            ours, wanted = decode(moments), moments_of(y, t["live_out"])
            assert torch.equal(ours[..., 2], wanted[..., 2])
            # They are of the values before rounding.
            assert ((ours - wanted).abs() <= 1e-3 * (wanted[..., 1:2] + wanted[..., 2:])).all()


def random_case(seed, shapes=SHAPES):
    rng = random.Random(seed)
    return Case(
        *shapes[seed % len(shapes)],
        extent=(rng.randint(1, 10), rng.randint(1, 18), rng.randint(1, 18)),
        items=rng.randint(1, 3),
        groups=rng.choice([0, 1, 2, 8, 8]),
        modulated=rng.random() < 0.5,
        biased=rng.random() < 0.5,
        residual=rng.random() < 0.5,
        brick=rng.choice([0, 0, 1, 2, 4, 8, 16]),
    )


@pytest.mark.parametrize("seed", range(6 * len(SHAPES)))
def test_random_shapes_and_options(device, seed):
    random_case(seed).check(device)


@pytest.mark.parametrize("seed", range(4 * len(FP8_SHAPES)))
def test_random_shapes_and_options_in_fp8(fp8_device, seed):
    replace(random_case(seed, FP8_SHAPES), fp8=True).check(fp8_device)


def test_fp8_rounds_every_float16_as_torch_does(fp8_device):
    """Through a convolution that copies. Infinities and all else past 448 saturate."""
    x = torch.arange(-(2**15), 2**15).short().view(torch.float16).view(1, 8, 16, 16, 32)
    x = x.masked_fill(x.isnan(), 0)
    weight = torch.zeros(32, 27, 32)
    weight[:, 13] = torch.eye(32)
    t = {"x": x, "weight": weight.flatten(1)}
    assert torch.equal(Case("3x3x3", 32, 32, fp8=True).run(t, fp8_device)[0].double(), e4m3(x))


@pytest.mark.parametrize("gain", [1e2, 1e5])
def test_outliers_saturate_in_fp8(fp8_device, gain):
    """The norm's result is past the range of e4m3, and then past that of float16."""
    case = Case("3x3x3", 32, 32, extent=(3, 9, 9), modulated=False, fp8=True, mean=0)
    t = case.tensors()
    t["x"][:, 1, 4, 4] = torch.tensor([60000, -60000]).repeat(16)
    t["moments"] = encode(moments_of(t["x"], t["live_in"]))
    t["norm_weight"] *= gain
    y, _ = case.run(t, fp8_device)
    wanted = case.reference(t, torch.float64)
    assert (y - wanted).norm() < 0.02 * wanted.norm()


def test_fp8_takes_a_weight_of_zeros(fp8_device):
    case = Case("3x3x3", 32, 32, extent=(2, 3, 4), residual=False, fp8=True)
    t = case.tensors()
    y, _ = case.run(t | {"weight": 0 * t["weight"]}, fp8_device)
    torch.testing.assert_close(y, t["bias"].half().expand_as(y), rtol=2e-3, atol=0)


@pytest.mark.parametrize("shape", [s for s in SHAPES if s not in FP8_SHAPES], ids=str)
def test_other_shapes_have_no_fp8(shape):
    case = Case(*shape, extent=(1, 1, 1), fp8=True)
    with pytest.raises(ValueError, match="takes FP8"):
        case.run(case.tensors(), "cpu")


@pytest.mark.parametrize("brick", [0, 8])
def test_more_columns_than_workers(device, brick):
    side = 170 if device == "cuda" else 42
    Case("3x3x3", 4, 32, (11, side, side), items=1, brick=brick).check(device)
    Case("3x3x3", 32, 1, (3, side, side), items=1, brick=brick).check(device)


@pytest.mark.parametrize("brick", [0, 2])
@pytest.mark.parametrize("shape", SHAPES[:5] + SHAPES[7:], ids=str)
def test_a_worker_takes_deep_stacks_of_several_items(device, shape, brick):
    items = 100 if device == "cuda" else 2
    Case(*shape, extent=(45, 1, 2), items=items, brick=brick).check(device)


@pytest.mark.parametrize("depth", [3, 6, 7, 10, 13])
def test_whole_stacks_of_each_depth(device, depth):
    """The sm80 kernel has code for tiles of four, six and eight planes."""
    items = 17 if device == "cuda" else 1
    Case("3x3x3", 32, 128, (depth, 9, 9), items=items).check(device)


@pytest.mark.parametrize("shape", FP8_SHAPES[:3], ids=str)
def test_a_worker_takes_deep_stacks_in_fp8(fp8_device, shape):
    items = 100 if fp8_device == "cuda" else 2
    Case(*shape, extent=(45, 1, 2), items=items, brick=2, fp8=True).check(fp8_device)


def test_a_norm_survives_a_large_mean(device):
    """The moments come from the kernel, and the mean is 100 deviations."""
    case = Case("1x1x1", 64, 64, groups=0, residual=False, mean=0)
    t = case.tensors()
    x, moments = case.run(t | {"bias": torch.full((64,), 100.0)}, device)
    case = replace(case, groups=8)
    t = case.tensors() | {"x": x, "moments": moments}
    error = case.run(t, device)[0] - case.reference(t, torch.float64)
    assert error.abs().max() < 0.01


@pytest.mark.parametrize("brick", [0, 4])
@pytest.mark.parametrize("shape", SHAPES[:5] + SHAPES[7:], ids=str)
def test_bits_do_not_depend_on_the_batch(device, shape, brick):
    assert_batch_is_ignored(Case(*shape, brick=brick), device)


@pytest.mark.parametrize("brick", [0, 4])
@pytest.mark.parametrize("shape", FP8_SHAPES[:3], ids=str)
def test_fp8_bits_do_not_depend_on_the_batch(fp8_device, shape, brick):
    assert_batch_is_ignored(Case(*shape, brick=brick, fp8=True), fp8_device)


def assert_batch_is_ignored(case, device):
    case = replace(case, extent=(9, 40, 33) if device == "cuda" else (5, 9, 6), items=3)
    t = case.tensors()
    shared = "weight", "bias", "norm_weight", "norm_bias"
    alone = {name: value if name in shared else value[1:2] for name, value in t.items()}
    for whole, part in zip(case.run(t, device), case.run(alone, device), strict=True):
        assert torch.equal(whole[1:2], part)


def test_nothing_live_gives_nothing(device):
    case = Case("3x3x3", 32, 32, brick=8)
    t = case.tensors()
    y, moments = case.run(t | {"bricks": torch.zeros_like(t["bricks"])}, device)
    assert not y.any()
    assert not moments.any()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"kind": "ring"}, "3x3x3, 1x1x1, down or up"),
        ({"outputs": 48}, "no kernel from 32 channels to 48"),
        ({"groups": 16}, "multiple of 4"),
        ({"x": torch.zeros(2, 5, 11, 19, 32)}, "must be Half"),
        ({"residual": torch.zeros(2, 5, 11, 18, 32).half()}, r"must be \[2, 5, 11, 19, 32\]"),
        ({"moments": None}, "needs the moments"),
        ({"norm_bias": None}, "needs a weight and a bias"),
        ({"bricks": torch.ones(2, 1, 2, 2).bool()}, r"must be \[2, 1, 2, 3\]"),
        ({"bricks": torch.ones(2, 1, 2, 4).bool(), "brick": 6}, "power of two"),
    ],
)
def test_what_is_unsupported_is_refused(change, message):
    t = {k: v for k, v in Case("3x3x3", 32, 32).tensors().items() if "live" not in k}
    t |= {"weight": ops.pack_conv3d(t["weight"], "3x3x3", 32, 32), "kind": "3x3x3", "outputs": 32}
    with pytest.raises((ValueError, TypeError), match=message):
        ops.fused_conv3d(**t | change)


@pytest.mark.parametrize(("kind", "other_name"), [("3x3x3", "cube"), ("1x1x1", "point")])
def test_a_kind_answers_to_both_its_names(kind, other_name):
    x = torch.randn(1, 2, 3, 4, 64).half()
    weight = torch.randn(64, 64 * (27 if kind == "3x3x3" else 1)) / 10
    first, second = (
        ops.fused_conv3d(x, ops.pack_conv3d(weight, name, 64, 64), name, 64)[0]
        for name in (kind, other_name)
    )
    assert first.any() and torch.equal(first, second)


def test_a_card_before_ampere_is_refused(device, monkeypatch):
    if device == "cpu":
        pytest.skip("the CPU has one path")
    monkeypatch.setenv("STILLVOX_AMPERE", "off")
    case = Case("3x3x3", 32, 32)
    with pytest.raises(ValueError, match="needs an Ampere or later GPU"):
        case.run(case.tensors(), device)


def test_fp8_is_refused_on_other_cards(fp8_device, monkeypatch):
    if fp8_device == "cpu":
        pytest.skip("the CPU has one path")
    monkeypatch.setenv("STILLVOX_HOPPER", "off")
    case = Case("3x3x3", 32, 32, fp8=True)
    with pytest.raises(ValueError, match="FP8 needs a Hopper GPU"):
        case.run(case.tensors(), fp8_device)
