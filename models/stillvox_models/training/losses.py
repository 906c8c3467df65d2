"""What the UNet and the sigma estimator are each trained to lower."""

import torch
from torch import Tensor

from stillvox_models.denoiser import Denoiser
from stillvox_models.layers import half_precision
from stillvox_models.training.noise import Batch

_VOLUME = (1, 2, 3, 4)
# About a sixth of the patches pull harder than this.
_MOST_PULL = 0.8


def _weights(batch: Batch, air: float) -> Tensor:
    """Each voxel's, where anatomy has 1."""
    return batch.live * torch.where(batch.foreground, 1.0, air)


def _means(values: Tensor, weights: Tensor) -> Tensor:
    """Each patch's, as (n, 1, 1, 1, 1)."""
    total = weights.sum(_VOLUME, keepdim=True).clamp_min(1)
    return (values * weights).sum(_VOLUME, keepdim=True) / total


def estimator_loss(model: Denoiser, batch: Batch) -> Tensor:
    estimate, trust = model.sigma_and_trust(batch.noisy, batch.live, batch.rician)
    # Fine texture passes for a scan's own noise, so where there is much the aim is a little low.
    aim = batch.sigma.maximum(0.93 * batch.sigma.hypot(batch.own_noise)).clamp_min(2e-5)
    miss = _means((estimate.clamp_min(1e-8) / aim).log().abs(), _weights(batch, air=0.03)).mean()
    # A cell that is trusted far more than the rest would print the smoothing's outline on the map.
    return miss + 0.02 * trust.square().mean()


def unet_loss(model: Denoiser, batch: Batch, estimate: Tensor) -> Tensor:
    """Blind patches get `estimate` for their sigma, so the UNet learns what its errors are."""
    sigma = torch.where(batch.blind, estimate, batch.sigma)
    with half_precision(sigma.device):
        denoised = model(
            batch.noisy, batch.live, batch.rician, sigma, batch.blind.float(), batch.bricks
        )
    return denoising_loss(denoised, batch)


def denoising_loss(denoised: Tensor, batch: Batch) -> Tensor:
    """The patches' mean log squared error, so that a decibel is worth the same at every sigma."""
    weights = _weights(batch, air=0.12)
    variance = _means(batch.sigma.square(), weights) + 2e-5
    miss = denoised - batch.clean
    # The constant keeps an empty patch from outweighing the rest.
    error = _means(miss.square(), weights) + 0.005 * variance
    with torch.no_grad():
        # An error that runs through a whole patch, as a wrong sigma's does, has a gradient up to 50
        # times the usual one. It shows in the pull on an offset and on a gain of the removed noise.
        offset, gain = (_means(miss * x, weights) for x in (batch.sigma, batch.noisy - denoised))
        pull = 2 * offset.hypot(gain) / error
        shares = weights.mean(_VOLUME, keepdim=True) * (_MOST_PULL / pull).clamp_max(1)
    return (shares * (error / variance).log()).sum() / shares.sum().clamp_min(1e-6)
