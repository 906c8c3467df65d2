"""The UNet of diffusion models. server/models/imported serves the same network."""

import math
from typing import Literal, TypedDict

import torch
from torch import Tensor, nn
from torch.nn import functional

from stillvox_kernels.attention import Edge, merge_heads, neighborhood_attention3d, split_heads
from stillvox_kernels.group_norm import GroupNormSiLU
from stillvox_models.layers import on_channels

Resample = Literal["keep", "halve", "double"]


class _Windows(TypedDict, total=False):
    edge: Edge
    bias: Literal["none", "relative", "slot"]


class _Window(TypedDict, total=False):
    window: int


class AttentionSpec(_Window):
    heads: int


class LevelSpec(AttentionSpec):
    channels: int
    blocks: int


class DiffusionUNetSpec(_Windows):
    """The manifest's `unet`, which docs/own-models.md describes."""

    levels: list[LevelSpec]
    middle: AttentionSpec
    groups: int
    epsilon: float
    embedding: int
    conditioning: Literal["add", "scale_shift"]
    resampling: Literal["convolution", "block"]


def _resampled(x: Tensor, how: Resample) -> Tensor:
    if how == "halve":
        return functional.avg_pool3d(x, 2)
    return functional.interpolate(x, scale_factor=2.0) if how == "double" else x


class Attention(nn.Module):
    """Over a neighbourhood if `kind` has a window, and otherwise over the whole volume."""

    def __init__(self, spec: DiffusionUNetSpec, channels: int, kind: AttentionSpec) -> None:
        super().__init__()
        self.heads, self.window = kind["heads"], kind.get("window", 0)
        self.norm = GroupNormSiLU(spec["groups"], channels, spec["epsilon"], silu=False)
        self.qkv = nn.Linear(channels, 3 * channels)
        self.out = nn.Linear(channels, channels)
        if self.window:
            self.edge = spec["edge"]
            shape = {"none": [], "relative": [2 * self.window - 1] * 3, "slot": [self.window**3]}
            sizes = shape[spec["bias"]]
            self.bias = nn.Parameter(torch.zeros(self.heads, *sizes)) if sizes else None

    def forward(self, x: Tensor) -> Tensor:
        packed = self.qkv(self.norm(x).movedim(1, -1))
        q, k, v = (split_heads(part, self.heads) for part in packed.chunk(3, -1))
        if self.window:
            mixed = neighborhood_attention3d(q, k, v, self.window, self.bias, self.edge)
        else:
            rows = q.flatten(2, 4), k.flatten(2, 4), v.flatten(2, 4)
            mixed = functional.scaled_dot_product_attention(*rows).reshape(q.shape)
        y: Tensor = self.out(merge_heads(mixed))
        return x + y.movedim(-1, 1)


class Block(nn.Module):
    """A residual block, then attention if that has heads."""

    def __init__(
        self,
        spec: DiffusionUNetSpec,
        inputs: int,
        outputs: int,
        attention: AttentionSpec | None = None,
        resample: Resample = "keep",
    ) -> None:
        super().__init__()
        self.resample = resample
        self.scale_shift = spec["conditioning"] == "scale_shift"
        self.norm1 = GroupNormSiLU(spec["groups"], inputs, spec["epsilon"])
        self.conv1 = nn.Conv3d(inputs, outputs, 3, padding=1)
        self.modulation = nn.Linear(spec["embedding"], (1 + self.scale_shift) * outputs)
        self.norm2 = GroupNormSiLU(spec["groups"], outputs, spec["epsilon"])
        self.conv2 = nn.Conv3d(outputs, outputs, 3, padding=1)
        self.skip = nn.Linear(inputs, outputs) if inputs != outputs else None
        self.attention = (
            Attention(spec, outputs, attention) if attention and attention["heads"] else None
        )

    def forward(self, x: Tensor, embedding: Tensor) -> Tensor:
        y = self.conv1(_resampled(self.norm1(x), self.resample))
        modulation = self.modulation(embedding)
        if self.scale_shift:
            y = self.norm2(y, *modulation.chunk(2, 1))
        else:
            y = self.norm2(y, pre=modulation)
        x = _resampled(x, self.resample)
        x = self.conv2(y) + (x if self.skip is None else on_channels(self.skip, x))
        return x if self.attention is None else self.attention(x)


class ResamplingConvolution(nn.Conv3d):
    """Halves by its stride, or follows a doubling."""

    def __init__(self, channels: int, how: Resample) -> None:
        super().__init__(channels, channels, 3, stride=2 if how == "halve" else 1, padding=1)
        self.how = how

    def forward(self, input: Tensor, embedding: Tensor | None = None) -> Tensor:
        return super().forward(_resampled(input, "double") if self.how == "double" else input)


class Level(nn.Module):
    """One resolution. `down` leads to the coarser one, and `up` to the finer."""

    def __init__(self, spec: DiffusionUNetSpec, index: int) -> None:
        super().__init__()
        levels = spec["levels"]
        level, is_last = levels[index], index + 1 == len(levels)
        channels = level["channels"]
        finer = levels[max(index - 1, 0)]["channels"]
        coarser = levels[index if is_last else index + 1]["channels"]
        same = [channels] * level["blocks"]

        def resampler(how: Resample) -> nn.Module:
            if spec["resampling"] == "block":
                return Block(spec, channels, channels, resample=how)
            return ResamplingConvolution(channels, how)

        self.encoder = nn.ModuleList(Block(spec, n, channels, level) for n in [finer, *same[1:]])
        self.down = None if is_last else resampler("halve")
        self.decoder = nn.ModuleList(
            Block(spec, n + skip, channels, level)
            for n, skip in zip([coarser, *same], [*same, finer], strict=True)
        )
        self.up = resampler("double") if index else None


class DiffusionUNet(nn.Module):
    """Takes an image (n, inputs, ...) with three axes of space, and timesteps (n).

    Each extent must be a multiple of 2 ** (levels - 1).
    """

    def __init__(self, spec: DiffusionUNetSpec, inputs: int = 1, outputs: int = 1) -> None:
        super().__init__()
        first, last = spec["levels"][0]["channels"], spec["levels"][-1]["channels"]
        self.embed1 = nn.Linear(first // 2 * 2, spec["embedding"])
        self.embed2 = nn.Linear(spec["embedding"], spec["embedding"])
        self.stem = nn.Conv3d(inputs, first, 3, padding=1)
        self.levels = nn.ModuleList(Level(spec, index) for index in range(len(spec["levels"])))
        self.middle = nn.ModuleList(
            [Block(spec, last, last, spec["middle"]), Block(spec, last, last)]
        )
        self.head_norm = GroupNormSiLU(spec["groups"], first, spec["epsilon"])
        self.head = nn.Conv3d(first, outputs, 3, padding=1)

    def forward(self, image: Tensor, timesteps: Tensor) -> Tensor:
        count = self.embed1.in_features // 2
        frequencies = (torch.arange(count, device=image.device) * -math.log(1e4) / count).exp()
        angles = timesteps[:, None].float() * frequencies
        hidden = functional.silu(self.embed1(torch.cat([angles.cos(), angles.sin()], 1)))
        embedding = functional.silu(self.embed2(hidden))

        levels = [level for level in self.levels if isinstance(level, Level)]
        skips = [self.stem(image)]
        for level in levels:
            for block in level.encoder:
                skips.append(block(skips[-1], embedding))
            if level.down is not None:
                skips.append(level.down(skips[-1], embedding))
        x = skips[-1]
        for block in self.middle:
            x = block(x, embedding)
        for level in reversed(levels):
            for block in level.decoder:
                x = block(torch.cat([x, skips.pop()], 1), embedding)
            if level.up is not None:
                x = level.up(x, embedding)
        answer: Tensor = self.head(self.head_norm(x))
        return answer


def parameter_shapes(
    spec: DiffusionUNetSpec, inputs: int, outputs: int
) -> dict[str, tuple[int, ...]]:
    """The state dict's shapes, with no memory spent on its values."""
    with torch.device("meta"):
        state = DiffusionUNet(spec, inputs, outputs).state_dict()
    return {name: tuple(value.shape) for name, value in state.items()}


def stored(state: dict[str, Tensor]) -> dict[str, Tensor]:
    """A state dict as a model folder holds it, where a convolution's weight is a matrix."""
    return {
        name: (value.movedim(1, -1).flatten(1) if value.dim() == 5 else value).contiguous()
        for name, value in state.items()
    }
