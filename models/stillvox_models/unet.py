"""The residual UNet. server/models/unet serves the same network."""

from typing import TypedDict

import torch
from torch import Tensor, nn

from stillvox_kernels.attention import neighborhood_attention3d
from stillvox_kernels.group_norm import GroupNormSiLU
from stillvox_models.layers import Convolution

FEATURES = 4
CONDITIONS = 3
# The side of the cubes that a mask keeps or drops whole.
BRICK = 8


class LevelSpec(TypedDict):
    channels: int
    blocks: int
    heads: int


class UNetSpec(TypedDict):
    levels: list[LevelSpec]
    groups: int
    embedding: int
    window: int


class Attention(nn.Module):
    """Neighbourhood attention with cut windows, so that a volume may be as thin as one slice."""

    def __init__(self, spec: UNetSpec, level: LevelSpec) -> None:
        super().__init__()
        channels, self.heads, self.window = level["channels"], level["heads"], spec["window"]
        self.norm = GroupNormSiLU(spec["groups"], channels, silu=False)
        self.qkv = nn.Linear(channels, 3 * channels)
        self.bias = nn.Parameter(torch.zeros(self.heads, *(2 * self.window - 1,) * 3))
        self.out = nn.Linear(channels, channels)

    def forward(self, x: Tensor, mask: Tensor | None) -> Tensor:
        packed = self.qkv(self.norm(x, mask=mask).movedim(1, -1)).unflatten(-1, (3, self.heads, -1))
        q, k, v = (part.movedim(-2, 1) for part in packed.unbind(-3))
        mixed = neighborhood_attention3d(q, k, v, self.window, self.bias, "cut", mask=mask)
        y: Tensor = self.out(mixed.movedim(1, -2).flatten(-2))
        return y.movedim(-1, 1)


class Block(nn.Module):
    """Two convolutions around a scale and shift, then attention if the level has heads."""

    def __init__(self, spec: UNetSpec, level: LevelSpec) -> None:
        super().__init__()
        channels = level["channels"]
        self.norm1 = GroupNormSiLU(spec["groups"], channels)
        self.conv1 = Convolution(channels, channels)
        self.modulation = nn.Linear(spec["embedding"], 2 * channels)
        self.norm2 = GroupNormSiLU(spec["groups"], channels)
        self.conv2 = Convolution(channels, channels, gain=0.3)
        self.attention = Attention(spec, level) if level["heads"] else None

    def forward(self, x: Tensor, embedding: Tensor, mask: Tensor | None) -> Tensor:
        with torch.autocast(x.device.type, enabled=False):
            scale, shift = self.modulation(embedding).chunk(2, 1)
        y = self.conv1(self.norm1(x, mask=mask))
        x = x + self.conv2(self.norm2(y, scale, shift, mask=mask))
        return x if self.attention is None else x + self.attention(x, mask)


def _halve(mask: Tensor) -> Tensor:
    """A coarse voxel is live if any of its fine ones is."""
    n, z, y, x = mask.shape
    return mask.reshape(n, z // 2, 2, y // 2, 2, x // 2, 2).any((2, 4, 6))


class Level(nn.Module):
    """One resolution, and unless it is the last the way to the next and back."""

    def __init__(self, spec: UNetSpec, index: int) -> None:
        super().__init__()
        level = spec["levels"][index]
        self.encoder = nn.ModuleList(Block(spec, level) for _ in range(level["blocks"]))
        if index + 1 < len(spec["levels"]):
            coarse = spec["levels"][index + 1]["channels"]
            self.down = Convolution(level["channels"], coarse, kernel=2, stride=2)
            self.up = nn.Linear(coarse, 8 * level["channels"])
            self.decoder = nn.ModuleList(Block(spec, level) for _ in range(level["blocks"]))

    def forward(
        self, x: Tensor, embedding: Tensor, mask: Tensor | None, coarser: list[nn.Module]
    ) -> Tensor:
        for block in self.encoder:
            x = block(x, embedding, mask)
        if not coarser:
            return x
        halved = None if mask is None else _halve(mask)
        cells = self.up(coarser[0](self.down(x), embedding, halved, coarser[1:]).movedim(1, -1))
        # Each coarse voxel gives the channels of its 2x2x2 fine ones.
        fine = cells.unflatten(-1, (2, 2, -1)).permute(0, 1, 4, 2, 5, 3, 6)
        x = x + fine.reshape(x.movedim(1, -1).shape).movedim(-1, 1)
        for block in self.decoder:
            x = block(x, embedding, mask)
        return x


class UNet(nn.Module):
    """By default it predicts the noise, in units of sigma.

    With `takes_complex` it has a second stem and two more heads, which only complex images use.
    """

    def __init__(
        self,
        spec: UNetSpec,
        conditions: int = CONDITIONS,
        inputs: int = FEATURES,
        outputs: int = 1,
        takes_complex: bool = False,
    ) -> None:
        super().__init__()
        channels = spec["levels"][0]["channels"]
        self.embed = nn.Linear(conditions, spec["embedding"])
        self.stem = Convolution(inputs, channels)
        self.levels = nn.ModuleList(Level(spec, index) for index in range(len(spec["levels"])))
        self.head_norm = GroupNormSiLU(spec["groups"], channels)
        self.head = Convolution(channels, outputs, gain=0.1)
        if takes_complex:
            self.complex_stem = Convolution(FEATURES, channels, gain=0.02)
            self.complex_heads = nn.ModuleList(Convolution(channels, 1, gain=0.1) for _ in range(2))

    def forward(
        self,
        features: Tensor,
        conditions: Tensor,
        mask: Tensor | None = None,
        complex_features: Tensor | None = None,
    ) -> Tensor:
        """`mask` is boolean (n, z, y, x), in whole bricks. The rest counts as outside the volume.

        Every 3x3x3 convolution reads a norm's output, which is zero there.
        """
        with torch.autocast(features.device.type, enabled=False):
            embedding = self.embed(conditions).relu()
        x = self.stem(features)
        if complex_features is not None:
            x = x + self.complex_stem(complex_features)
        finest, *coarser = self.levels
        x = self.head_norm(finest(x, embedding, mask, coarser), mask=mask)
        result: Tensor = self.head(x)
        if complex_features is None:
            return result
        return torch.cat([result, *(head(x) for head in self.complex_heads)], 1)
