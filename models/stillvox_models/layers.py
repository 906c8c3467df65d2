"""Layers that the UNet and the sigma estimator share."""

import torch
from torch import Tensor, nn
from torch.nn import functional

# By input and output channels, as measured on an H200.
_FOLDS = {(4, 32): 4, (32, 32): 2, (32, 1): 8}


def folded_conv3d(x: Tensor, weight: Tensor, fold: int) -> Tensor:
    """A padded 3x3x3 convolution that takes `fold` neighbours along x for one wider voxel.

    `weight` is (out, 3, 3, 3, in). The zeros that widen it cost less than cuDNN loses on a layer of
    under 64 channels.
    """
    outputs, inputs = weight.shape[0], weight.shape[-1]
    padded = functional.pad(weight, (0, 0, 2 * fold - 2, 2 * fold - 2))
    wide = padded.unfold(3, 3 * fold, 1).flip(3).permute(3, 0, 1, 2, 5, 4)
    wide = wide.reshape(fold * outputs, 3, 3, 3, fold * inputs).movedim(-1, 1)
    voxels = x.movedim(1, -1)
    y = functional.conv3d(
        voxels.unflatten(3, (-1, fold)).flatten(4).movedim(-1, 1), wide, padding=1
    )
    return y.movedim(1, -1).reshape(*voxels.shape[:4], outputs).movedim(-1, 1)


class Convolution(nn.Module):
    """A 3D convolution with no bias, whose weight is the matrix (out, z * y * x * in).

    That is both the channels-last layout and the shape that the Muon optimiser works on.
    """

    def __init__(
        self, inputs: int, outputs: int, kernel: int = 3, stride: int = 1, gain: float = 1.0
    ) -> None:
        super().__init__()
        self.kernel, self.stride = kernel, stride
        fan_in = kernel**3 * inputs
        self.weight = nn.Parameter(torch.randn(outputs, fan_in) * gain / fan_in**0.5)

    def forward(self, x: Tensor) -> Tensor:
        """Pads with zeros, so that the extents are divided by the stride."""
        weight = self.weight.unflatten(1, (self.kernel,) * 3 + (-1,))
        fold = _FOLDS.get((weight.shape[-1], len(weight))) if self.kernel == 3 else None
        if fold and x.shape[-1] % fold == 0 and x.is_cuda and torch.is_autocast_enabled():
            return folded_conv3d(x, weight, fold)
        padding = (self.kernel - self.stride) // 2
        return functional.conv3d(x, weight.movedim(-1, 1), None, self.stride, padding)


def on_channels(linear: nn.Linear, x: Tensor) -> Tensor:
    """Applies a linear layer to axis 1."""
    y: Tensor = linear(x.movedim(1, -1))
    return y.movedim(-1, 1)


def box_mean(x: Tensor, side: int) -> Tensor:
    """The mean over a cube of odd side around each voxel, with zeros outside the volume."""
    x = functional.pad(x, (side // 2,) * 6)
    for window in (1, 1, side), (1, side, 1), (side, 1, 1):
        x = functional.avg_pool3d(x, window, 1)
    return x
