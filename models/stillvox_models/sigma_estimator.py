"""Reads the noise level off an image. server/models/residual_unet serves the same network.

Learned filters measure the energy in each cell of 4x4x4 voxels. From the ratios between those
energies a small network tells noise from anatomy, and gives each cell a sigma and a trust in it.
The map is the trust-weighted mean over the cells around, so edges borrow from flat regions nearby.
"""

from typing import TypedDict

import torch
from torch import Tensor, nn
from torch.nn import functional

from stillvox_models.layers import Convolution, box_mean, on_channels

CELL = 4
_FLOOR = 1e-4


class SigmaEstimatorSpec(TypedDict):
    filters: int
    channels: int
    smoothing: int


class SigmaEstimator(nn.Module):
    def __init__(self, spec: SigmaEstimatorSpec) -> None:
        super().__init__()
        self.smoothing = spec["smoothing"]
        self.filters = Convolution(1, spec["filters"], kernel=4, stride=2)
        self.mix = nn.Linear(spec["filters"] + 3, spec["channels"])
        self.conv1 = Convolution(spec["channels"], spec["channels"], gain=0.5)
        self.conv2 = Convolution(spec["channels"], spec["channels"], gain=0.5)
        self.head = nn.Linear(spec["channels"], 2)
        self.constrain()

    @torch.no_grad()
    def constrain(self) -> None:
        """Makes each filter blind to a constant and to a slope, and gives it unit norm."""
        weight = self.filters.weight
        ramp = torch.arange(4, device=weight.device) - 1.5
        ramps = [axis.flatten() for axis in torch.meshgrid(ramp, ramp, ramp, indexing="ij")]
        basis = functional.normalize(torch.stack([torch.ones_like(ramps[0]), *ramps]))
        weight.copy_(functional.normalize(weight - weight @ basis.T @ basis))

    def forward(self, image: Tensor, live: Tensor, rician: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the map, and each cell's trust before it is bounded.

        `image` has a root mean square of 1 where `live` is 1. `rician` is (n, 1, 1, 1, 1).
        """
        coverage = functional.avg_pool3d(live, CELL)
        # As a matrix product, because cuDNN's TF32 would not leave the filters blind to a constant.
        windows = functional.pad(image[:, 0], (1,) * 6).unfold(1, 4, 2).unfold(2, 4, 2)
        responses = windows.unfold(3, 4, 2).flatten(4) @ self.filters.weight.T
        energy = (functional.avg_pool3d(responses.movedim(-1, 1).abs(), 2) + _FLOOR).log()
        level = (functional.avg_pool3d(image, CELL).abs() + _FLOOR).log()
        typical = energy.mean(1, keepdim=True)
        features = [energy - typical, (level - typical) / 4, coverage, rician.expand_as(level)]
        hidden = on_channels(self.mix, torch.cat(features, 1))
        hidden = hidden + self.conv1(hidden.relu())
        hidden = hidden + self.conv2(hidden.relu())
        correction, raw_trust = on_channels(self.head, hidden.relu()).chunk(2, 1)
        trust = (6 * raw_trust.tanh()).exp() * (coverage + 1e-6)
        sums = torch.cat([trust * (typical + correction), trust], 1)
        # One box would show its edges around each trusted cell. Two make a tent.
        weighted, total = box_mean(box_mean(sums, self.smoothing), self.smoothing).chunk(2, 1)
        sigma = (weighted / total).exp()
        return functional.interpolate(sigma, image.shape[2:], mode="trilinear"), raw_trust
