"""One step of training, from the drawing of its patches to the new weights."""

import copy
from typing import NamedTuple

import torch
from torch import Tensor

from stillvox_models.denoiser import Denoiser
from stillvox_models.training.fields import Dice, Shape
from stillvox_models.training.noise import Batch, draw_batch
from stillvox_models.training.optimizers import Adam, Muon
from stillvox_models.training.patches import Bank
from stillvox_models.volumes import FOREGROUND

_VOLUME = (1, 2, 3, 4)
_AVERAGED_STEPS = 400


class Layout(NamedTuple):
    """A step's patches."""

    patches: int
    shape: Shape
    masked: bool = False


def _means(values: Tensor, batch: Batch, air: float) -> Tensor:
    """Each patch's mean over its live voxels, in which air has this weight beside anatomy."""
    weight = batch.live * torch.where(batch.clean > FOREGROUND, 1.0, air)
    return (values * weight).sum(_VOLUME) / weight.sum(_VOLUME).clamp_min(1)


def losses(model: Denoiser, batch: Batch) -> Tensor:
    """The denoiser's loss and the sigma estimator's."""
    estimate, trust = model.sigma_and_trust(batch.noisy, batch.live, batch.rician)
    estimate = estimate.clamp_min(1e-8)
    # Fine texture passes for a scan's own noise, so where there is much the aim is a little low.
    aim = batch.sigma.maximum(0.93 * batch.sigma.hypot(batch.own_noise)).clamp_min(2e-5)
    miss = _means((estimate / aim).log().abs(), batch, air=0.03).mean()
    # A cell that is trusted far more than the rest would print the smoothing's outline on the map.
    miss = miss + 0.02 * trust.square().mean()

    # Given the estimate, the UNet learns what its errors are.
    sigma = torch.where(batch.blind, estimate.detach(), batch.sigma)
    with torch.autocast("cuda", torch.bfloat16, enabled=sigma.is_cuda, cache_enabled=False):
        denoised = model(batch.noisy, batch.live, batch.rician, sigma, batch.bricks)
    variance = _means(batch.sigma.square(), batch, air=0.12) + 2e-5
    error = _means((denoised - batch.clean).square(), batch, air=0.12) / variance
    # The logarithm makes a decibel worth the same at every noise level; the constant keeps an
    # empty patch from outweighing the rest.
    return torch.stack([(error + 0.005).log().mean(), miss])


class Stepper:
    """Trains `model`, and keeps a running mean of its weights in `averaged`.

    On a GPU a layout's first step is recorded as a CUDA graph, and later ones cost one launch.
    """

    def __init__(self, model: Denoiser, bank: Bank) -> None:
        self.model, self.bank = model, bank
        self.averaged = copy.deepcopy(model)
        self.loss_sums = torch.zeros(2, device=bank.device)
        self._rate = torch.zeros((), device=bank.device)
        self._steps = torch.zeros((), device=bank.device)
        hidden = [p for p in model.unet.levels.parameters() if p.dim() == 2]
        rest = [p for p in model.parameters() if all(p is not matrix for matrix in hidden)]
        self._muon = Muon(hidden, self._rate, weight_decay=0.05)
        self._adam = Adam(rest, self._rate)
        self._graphs: dict[Layout, torch.cuda.CUDAGraph] = {}

    def step(self, layout: Layout, rate: float) -> None:
        self._rate.fill_(rate)
        if layout in self._graphs:
            self._graphs[layout].replay()
            return
        self._run(layout)
        if self._rate.is_cuda:
            # No graph leaves a result in its memory, so they can all share it.
            pool = next((graph.pool() for graph in self._graphs.values()), None)
            self._graphs[layout] = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self._graphs[layout], pool):
                self._run(layout)

    def _run(self, layout: Layout) -> None:
        dice = Dice(layout.patches, layout.shape, self.bank.device)
        pair = losses(self.model, draw_batch(self.bank, dice, layout.masked))
        pair.sum().backward()
        for network in self.model.children():
            torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        self._muon.step()
        self._adam.step()
        self.model.zero_grad()
        self.model.sigma_estimator.constrain()
        self.loss_sums += pair.detach()
        self._average()

    @torch.no_grad()
    def _average(self) -> None:
        """A short run's mean covers its last quarter, and not the weights that it began with."""
        means: list[Tensor] = list(self.averaged.parameters())
        changes = torch._foreach_sub(list(self.model.parameters()), means)
        torch._foreach_mul_(changes, 1 / (1 + self._steps / 4).clamp_max(_AVERAGED_STEPS))
        torch._foreach_add_(means, changes)
        self._steps += 1
