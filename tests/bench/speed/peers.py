"""Our networks as stock PyTorch would run them: the same modules, with our operators replaced."""

import torch
from flex import Windows
from torch import nn
from torch.nn import functional

from stillvox_kernels.group_norm import GroupNormSiLU
from stillvox_models import unet


class PlainNorm(nn.Module):
    """torch's group norm returns its channels first, so `layout` restores what cuDNN wants."""

    def __init__(self, norm, layout):
        super().__init__()
        self.groups, self.eps, self.silu, self.layout = norm.num_groups, norm.eps, norm.silu, layout
        self.weight, self.bias = norm.weight, norm.bias

    def forward(self, x, scale=None, shift=None, mask=None):
        y = functional.group_norm(x, self.groups, self.weight, self.bias, self.eps)
        if scale is not None:
            y = y * (1 + scale[..., None, None, None]) + shift[..., None, None, None]
        return (functional.silu(y) if self.silu else y).contiguous(memory_format=self.layout)


class FlexAttention(nn.Module):
    def __init__(self, attention, extents):
        super().__init__()
        self.norm, self.qkv, self.out = attention.norm, attention.qkv, attention.out
        self.heads = attention.heads
        self.windows = {extent: Windows(extent, attention.bias) for extent in extents}

    def forward(self, x, mask):
        packed = self.qkv(self.norm(x).movedim(1, -1)).unflatten(-1, (3, self.heads, -1))
        mixed = self.windows[tuple(x.shape[2:])](*packed.unbind(-3))
        return self.out(mixed.flatten(-2)).movedim(-1, 1)


def _replace(network, kind, replacement):
    for parent in list(network.modules()):
        for name, child in list(parent.named_children()):
            if isinstance(child, kind):
                setattr(parent, name, replacement(child))


def with_plain_norms(network, layout=torch.channels_last_3d):
    _replace(network, GroupNormSiLU, lambda norm: PlainNorm(norm, layout))
    return network.eval().requires_grad_(False)


def stock_unet(network, extents, dtype):
    """Turns a UNet, on its device, into its peer for tiles of these extents."""
    for index, level in enumerate(network.to(dtype).levels):
        halved = {tuple(length >> index for length in extent) for extent in extents}
        _replace(level, unet.Attention, lambda old, halved=halved: FlexAttention(old, halved))
    forward = with_plain_norms(network).forward

    def run(x, conditions, mask=None, complex_features=None):
        # A caller's autocast would take the norms to float32.
        with torch.autocast(x.device.type, enabled=False):
            return forward(x.to(dtype), conditions.to(dtype))

    return run
