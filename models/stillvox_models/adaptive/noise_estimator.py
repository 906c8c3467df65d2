"""Reads the noise's level, its variation in space and its spectrum off an image.

Learned filters measure the energy in each cell of 4x4x4 voxels. A small UNet over the cells tells
noise from anatomy by the ratios between those energies, and by comparing a cell with those around
it. It gives each cell a sigma, an autocorrelation and a confidence in them. Means that are weighted
by the confidence make the results, so rough anatomy borrows from flat tissue and from air.

Every feature is a ratio, so the results scale with the image and no outlier sets a scale.
"""

from typing import NamedTuple, TypedDict

import torch
from torch import Tensor, nn
from torch.nn import functional

from stillvox_models.adaptive.cells import TINY, Cells, weighted_mean
from stillvox_models.layers import Convolution, box_mean, half_precision
from stillvox_models.unet import UNet, UNetSpec

# The spectrum is told by the noise's autocorrelation at these many lags along z, y and x.
LAGS = 3
FILTERS = 24
# The UNet's channels at both ends, which is the least that the fused convolutions take.
_WIDTH = 32
# Of the tile's mean, which decides only where no cell nearby has confidence.
_PRIOR_WEIGHT = 0.01


class NoiseEstimatorSpec(TypedDict):
    unet: UNetSpec
    smoothing: int


class Estimate(NamedTuple):
    # (n, 1, z, y, x). It is 0 in a tile that shows no noise at all.
    sigma: Tensor
    # The same for each cell, from which that is interpolated.
    cell_sigma: Tensor
    # (n, 3 * LAGS), with the lag fastest.
    autocorrelation: Tensor
    # For each cell: the logarithm of its own sigma, its weight, and its confidence before that is
    # bounded.
    votes: Tensor
    weights: Tensor
    logits: Tensor


def noise_model_conditions(coils: Tensor) -> Tensor:
    """`coils` is (n, 1, 1, 1, 1), and 0 for Gaussian noise. Returns (n, 2)."""
    return torch.cat([coils.clamp_max(1), coils.clamp_min(1).log() / 2], 1).flatten(1)


class NoiseEstimator(nn.Module):
    def __init__(self, spec: NoiseEstimatorSpec) -> None:
        super().__init__()
        self.smoothing = spec["smoothing"]
        self.multiple = 2 ** (len(spec["unet"]["levels"]) - 1)
        self.filters = Convolution(1, FILTERS, kernel=4, stride=2)
        self.unet = UNet(spec["unet"], conditions=2, inputs=_WIDTH, outputs=_WIDTH)
        self.constrain()

    @torch.no_grad()
    def constrain(self) -> None:
        """Gives each filter unit norm."""
        self.filters.weight.copy_(functional.normalize(self.filters.weight))

    def features(self, cells: Cells) -> tuple[Tensor, Tensor, Tensor]:
        """Also returns each cell's mean log energy, and its coverage if it has any energy."""
        # As a matrix product in float32: cuDNN would round away a zero-filled image's empty bands.
        windows = functional.pad(cells.detail[:, 0], (1,) * 6).unfold(1, 4, 2).unfold(2, 4, 2)
        responses = (windows.unfold(3, 4, 2).flatten(4) @ self.filters.weight.T).abs()
        n, z, y, x, _ = responses.shape
        energies = responses.view(n, z // 2, 2, y // 2, 2, x // 2, 2, -1).mean((2, 4, 6))
        energies = energies.movedim(-1, 1)
        mean = energies.mean(1, keepdim=True)
        usable = (cells.coverage > 0) & (mean > TINY)
        mean = torch.where(usable, mean, 1)
        shares = (energies / mean + 0.003).log()
        mean_share = shares.mean(1, keepdim=True)
        energy, coverage = mean.log() + mean_share, cells.coverage * usable
        reference = weighted_mean(energy, coverage)
        level, roughness, peak = (
            (x + 0.01 * mean).log() for x in (cells.level, cells.roughness, cells.peak)
        )
        ratios = [(energy - reference) / 2, (level - energy) / 2, (level - reference) / 2]
        ratios += [roughness - energy, peak - roughness]
        others = [cells.polarity.abs(), coverage, torch.ones_like(coverage)]
        features = torch.cat([shares - mean_share, *ratios, *others], 1).clamp(-5, 5)
        return features * usable, energy, coverage

    def forward(self, cells: Cells, coils: Tensor) -> Estimate:
        features, energy, coverage = self.features(cells)
        z, y, x = coverage.shape[2:]
        padding = [side for length in (x, y, z) for side in (0, -length % self.multiple)]
        padded = functional.pad(features, padding).contiguous(memory_format=torch.channels_last_3d)
        with half_precision(features.device):
            answers = self.unet(padded, noise_model_conditions(coils))
        answers = answers[:, : 2 + 3 * LAGS, :z, :y, :x].float()
        correction, logits, correlations = answers.split([1, 1, 3 * LAGS], 1)

        votes, weights = energy + correction, (6 * (logits / 3).tanh()).exp() * coverage
        sums = torch.cat([weights * votes, weights], 1)
        # One box would show its edges around each confident cell. Two make a tent.
        smoothed = box_mean(box_mean(sums, self.smoothing), self.smoothing)
        weighted, total = (smoothed + _PRIOR_WEIGHT * sums.mean((2, 3, 4), True)).chunk(2, 1)
        cell_sigma = (weighted / total.clamp_min(1e-20)).exp() * (total > 0)
        sigma = functional.interpolate(cell_sigma, cells.detail.shape[2:], mode="trilinear")
        autocorrelation = weighted_mean(correlations, weights).flatten(1).clamp(-1, 1)
        return Estimate(sigma, cell_sigma, autocorrelation, votes, weights, logits)
