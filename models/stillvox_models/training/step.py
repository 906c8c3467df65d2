"""A round of training steps, from the drawing of their patches to the new weights."""

import copy
from typing import NamedTuple

import torch
from torch import Tensor, nn

from stillvox_models.denoiser import Denoiser
from stillvox_models.training.fields import Dice, Shape
from stillvox_models.training.losses import estimator_loss, unet_loss
from stillvox_models.training.noise import draw_batch
from stillvox_models.training.optimizers import Adam, Muon
from stillvox_models.training.patches import Bank

# Drawing takes hundreds of small kernels however many the patches are, so several steps share it.
STEPS_A_ROUND = 4
_AVERAGED_ROUNDS = 100
# Lifts a voxel's gradient into the range of float16. The optimisers are blind to it.
_LOSS_SCALE = 2.0**12


class Layout(NamedTuple):
    """A step's patches."""

    patches: int
    shape: Shape
    masked: bool = False


def _descend(loss: Tensor, network: nn.Module, *optimizers: Adam | Muon) -> Tensor:
    (loss * _LOSS_SCALE).backward()
    nn.utils.clip_grad_norm_(network.parameters(), _LOSS_SCALE)
    for optimizer in optimizers:
        optimizer.step()
    network.zero_grad()
    return loss.detach()


class Stepper:
    """Trains `model`, and keeps a running mean of its weights in `averaged`.

    In a round the estimator takes one step and the UNet several. On a GPU a layout's first round is
    recorded as a CUDA graph, and later ones cost one launch.
    """

    def __init__(self, model: Denoiser, bank: Bank) -> None:
        self.model, self.bank = model, bank
        self.averaged = copy.deepcopy(model)
        # Over the rounds: the UNet's mean loss, and the estimator's.
        self.loss_sums = torch.zeros(2, device=bank.device)
        self._rate = torch.zeros((), device=bank.device)
        self._rounds = torch.zeros((), device=bank.device)
        hidden = [p for p in model.unet.levels.parameters() if p.dim() == 2]
        rest = [p for p in model.unet.parameters() if all(p is not matrix for matrix in hidden)]
        self._of_unet = Muon(hidden, self._rate, weight_decay=0.05), Adam(rest, self._rate)
        self._of_estimator = Adam(model.sigma_estimator.parameters(), self._rate)
        self._graphs: dict[Layout, torch.cuda.CUDAGraph] = {}

    def round(self, layout: Layout, rate: float) -> None:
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
        model, estimator = self.model, self.model.sigma_estimator
        dice = Dice(STEPS_A_ROUND * layout.patches, layout.shape, self.bank.device)
        drawn = draw_batch(self.bank, dice, layout.masked)
        batches = drawn.split(layout.patches)
        with torch.no_grad():
            estimates = model.estimate_sigma(drawn.noisy, drawn.live, drawn.rician)
        for batch, estimate in zip(batches, estimates.split(layout.patches), strict=True):
            loss = _descend(unet_loss(model, batch, estimate), model.unet, *self._of_unet)
            self.loss_sums[0] += loss / STEPS_A_ROUND
        miss = estimator_loss(model, batches[0])
        self.loss_sums[1] += _descend(miss, estimator, self._of_estimator)
        estimator.constrain()
        self._average()

    @torch.no_grad()
    def _average(self) -> None:
        """A short run's mean covers its last quarter, and not the weights that it began with."""
        means: list[Tensor] = list(self.averaged.parameters())
        changes = torch._foreach_sub(list(self.model.parameters()), means)
        torch._foreach_mul_(changes, 1 / (1 + self._rounds / 4).clamp_max(_AVERAGED_ROUNDS))
        torch._foreach_add_(means, changes)
        self._rounds += 1
