"""Layers that the UNet and the sigma estimator share."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from stillvox_models import narrow_convolution


def half_precision(device: torch.device) -> torch.autocast:
    """Float16 on a GPU, as in the server. Casts are not cached, so a CUDA graph repeats them."""
    return torch.autocast("cuda", torch.float16, device.type == "cuda", cache_enabled=False)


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
        if self.kernel == 3 and narrow_convolution.applies(x, self.weight):
            return narrow_convolution.convolve(x, self.weight)
        weight = self.weight.unflatten(1, (self.kernel,) * 3 + (-1,))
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
