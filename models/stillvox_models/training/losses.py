"""What a UNet and an estimator are each trained to lower."""

import torch
from torch import Tensor
from torch.nn import functional

from stillvox_models.adaptive.cells import CELL, weighted_mean
from stillvox_models.adaptive.noise_estimator import Estimate
from stillvox_models.training.examples import Batch

_VOLUME = (1, 2, 3, 4)
# About a sixth of the patches pull harder than this.
_MOST_PULL = 0.8
# Under this sigma a scan has little to gain, and its anatomy to lose. There an excess of log sigma
# beyond the harmless one costs twofold.
_QUIET, _HARMLESS_EXCESS = 0.006, 0.03


def _weights(batch: Batch, air: float) -> Tensor:
    """Each voxel's, where anatomy has 1."""
    return batch.foreground + air * batch.air


def _over_patches(values: Tensor, shares: Tensor) -> Tensor:
    return (shares * values).sum() / shares.sum().clamp_min(1e-6)


def _estimator_shares(batch: Batch, weights: Tensor) -> Tensor:
    """Air alone does not show what the noise in tissue would be.

    The floor of several coils is taken off by sigma, which therefore has to be more exact.
    """
    tissue = (6 * weights.mean(_VOLUME, keepdim=True)).clamp_max(1)
    return tissue * ~batch.grainy * torch.where(batch.coils > 1, 3, 1)


def sigma_loss(sigma: Tensor, batch: Batch) -> Tensor:
    """The root keeps patches whose noise can hardly be read from costing others their precision."""
    weights = _weights(batch, air=0.05)
    miss = (sigma.clamp_min(1e-8) / batch.sigma.hypot(batch.own_noise)).log()
    excess = (miss - _HARMLESS_EXCESS).relu() * (batch.sigma < _QUIET)
    error = weighted_mean(miss.abs() + excess, weights)
    tolerance = torch.where(batch.coils > 1, 0.004, 0.015)
    return _over_patches((error + tolerance).sqrt(), _estimator_shares(batch, weights))


def estimator_loss(estimate: Estimate, batch: Batch) -> Tensor:
    weights = _weights(batch, air=0.05)
    shares = _estimator_shares(batch, weights)
    miss = (estimate.autocorrelation - batch.autocorrelation).abs().mean(1).view_as(shares)
    # Cells without confidence learn too, or they would never earn any.
    aim, cells = (functional.avg_pool3d(x, CELL) for x in (batch.sigma, weights))
    votes = weighted_mean((estimate.votes - aim.log()).abs(), cells)
    # A cell that is trusted far more than the rest would print the smoothing's outline on the map.
    uneven = estimate.logits.square().mean()
    others = _over_patches(2 * miss + 0.1 * votes, shares) + 0.002 * uneven
    return sigma_loss(estimate.sigma, batch) + others


def _harm(denoised: Tensor, noisy: Tensor, clean: Tensor, batch: Batch) -> Tensor:
    """The log of the factor by which each patch's anatomy got worse, or 0. Air does not count.

    Nor does a grainy patch, where grain makes quiet air pass for anatomy.
    """
    weights = _weights(batch, air=0) * ~batch.grainy
    after, before = (weighted_mean((x - clean).square(), weights) + 2e-7 for x in (denoised, noisy))
    return (after / before).log().clamp(0, 1)


def denoising_loss(denoised: Tensor, batch: Batch) -> Tensor:
    """The patches' mean log squared error, so that a decibel is worth the same at every sigma.

    Of complex patches `denoised` is the magnitude.
    """
    clean, noisy = (x.abs() if x.is_complex() else x for x in (batch.clean, batch.noisy))
    weights = _weights(batch, air=0.12)
    variance = weighted_mean(batch.sigma.square(), weights) + 2e-7
    miss = denoised - clean
    # The constant keeps an empty patch from outweighing the rest.
    error = weighted_mean(miss.square(), weights) + 0.005 * variance
    with torch.no_grad():
        # An error that runs through a whole patch, as a wrong sigma's does, has a gradient up to 50
        # times the usual one. It shows in the pull on an offset and on a gain of the removed noise.
        offset, gain = (weighted_mean(miss * x, weights) for x in (batch.sigma, noisy - denoised))
        pull = 2 * offset.hypot(gain) / error
        shares = weights.mean(_VOLUME, keepdim=True) * (_MOST_PULL / pull).clamp_max(1)
    return _over_patches(
        (error / variance).log() + 3 * _harm(denoised, noisy, clean, batch), shares
    )


def phase_loss(denoised: Tensor, batch: Batch) -> Tensor:
    """As above, of the complex value that gives the result its phase."""
    weights = _weights(batch, air=0.03)
    variance = weighted_mean(batch.sigma.square(), weights) + 2e-7
    miss = denoised - batch.clean
    error = weighted_mean(miss.real.square() + miss.imag.square(), weights)
    return _over_patches((error / variance + 0.02).log(), weights.mean(_VOLUME, keepdim=True))
