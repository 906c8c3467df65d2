"""A round of training steps, from the drawing of their patches to the new weights."""

import copy
from functools import partial
from typing import NamedTuple, Protocol, runtime_checkable

import torch
from torch import Tensor, nn

from stillvox_models.training.examples import Batch, draw_batch
from stillvox_models.training.fields import Dice, Shape
from stillvox_models.training.objectives import Objective
from stillvox_models.training.optimizers import Adam, Muon
from stillvox_models.training.patches import Bank

# Drawing takes hundreds of small kernels however many the patches are, so several steps share it.
STEPS_A_ROUND = 4
_AVERAGED_ROUNDS = 100
# Lifts a voxel's gradient into the range of float16. The optimisers are blind to it.
_LOSS_SCALE = 2.0**12
# A rare patch has thirty times the median gradient, and would dominate the momentum.
_MOST_GRADIENT_NORM = 0.3
# The highest learning rate of a new network.
FULL_RATE = 2e-3


class Layout(NamedTuple):
    """A step's patches."""

    patches: int
    shape: Shape
    masked: bool = False
    is_complex: bool = False


@runtime_checkable
class Source(Protocol):
    """Makes its own batches, where a bank's are simulated from clean cubes."""

    device: torch.device

    def draw(self, dice: Dice, masked: bool, is_complex: bool) -> Batch: ...

    def renew(self) -> None: ...


class _Learner:
    """A network with its optimisers: Muon for the hidden matrices and Adam for the rest."""

    def __init__(self, network: nn.Module, rate: float, device: torch.device) -> None:
        # Gains and conditions must adapt even where the matrices are to change little.
        self.network, self._peaks = network, (rate, (rate * FULL_RATE) ** 0.5, FULL_RATE)
        self._rates = of_muon, of_adam, of_complex = torch.zeros(3, device=device).unbind()
        named = dict(network.named_parameters())
        hidden = [named.pop(n) for n, p in list(named.items()) if "levels." in n and p.dim() == 2]
        # These have a gradient in some steps only.
        self._of_complex = [named.pop(n) for n in list(named) if n.startswith("complex_")]
        self._always = Muon(hidden, of_muon, weight_decay=0.05), Adam(named.values(), of_adam)
        self._at_times = Adam(self._of_complex, of_complex)

    def set_rate(self, share: float) -> None:
        for rate, peak in zip(self._rates, self._peaks, strict=True):
            rate.fill_(share * peak)

    def descend(self, loss: Tensor) -> Tensor:
        (loss * _LOSS_SCALE).backward()
        nn.utils.clip_grad_norm_(self.network.parameters(), _MOST_GRADIENT_NORM * _LOSS_SCALE)
        for optimizer in self._always:
            optimizer.step()
        if any(weight.grad is not None for weight in self._of_complex):
            self._at_times.step()
        self.network.zero_grad()
        return loss.detach()


class Stepper:
    """Trains the objective's model, and keeps a running mean of its weights in `averaged`.

    In a round the estimator takes one step and the UNet several. On a GPU the first round of each
    kind is recorded as a CUDA graph, and later ones cost one launch.
    """

    def __init__(
        self,
        objective: Objective,
        bank: Bank | Source,
        rate: float = FULL_RATE,
        estimator_rate: float = FULL_RATE,
    ) -> None:
        self.objective, self.model, self.bank = objective, objective.model, bank
        self._draw = bank.draw if isinstance(bank, Source) else partial(draw_batch, bank)
        self.averaged = copy.deepcopy(self.model)
        # Over the rounds: the UNet's mean loss, and the estimator's.
        self.loss_sums = torch.zeros(2, device=bank.device)
        self._rounds = torch.zeros((), device=bank.device)
        self._unet = _Learner(objective.unet, rate, bank.device)
        self._estimator = _Learner(objective.estimator, estimator_rate, bank.device)
        self._graphs: dict[tuple[Layout, bool], torch.cuda.CUDAGraph] = {}

    def round(self, layout: Layout, share: float, estimator_only: bool = False) -> None:
        """`share` is that of the highest learning rate."""
        self._unet.set_rate(share)
        self._estimator.set_rate(share)
        if (kind := (layout, estimator_only)) in self._graphs:
            self._graphs[kind].replay()
            return
        self._run(*kind)
        if self._rounds.is_cuda:
            # No graph leaves a result in its memory, so they can all share it.
            pool = next((graph.pool() for graph in self._graphs.values()), None)
            self._graphs[kind] = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self._graphs[kind], pool):
                self._run(*kind)

    def _run(self, layout: Layout, estimator_only: bool) -> None:
        dice = Dice(STEPS_A_ROUND * layout.patches, layout.shape, self.bank.device)
        batch = self._draw(dice, layout.masked, layout.is_complex)
        miss, make_ready = self.objective.estimate(batch)
        self.loss_sums[1] += self._estimator.descend(miss)
        self.objective.constrain()
        if not estimator_only:
            unet_loss = make_ready()
            for first in range(0, dice.count, layout.patches):
                loss = self._unet.descend(unet_loss(slice(first, first + layout.patches)))
                self.loss_sums[0] += loss / STEPS_A_ROUND
        self._average()

    @torch.no_grad()
    def _average(self) -> None:
        """A short run's mean covers its last quarter, and not the weights that it began with."""
        means: list[Tensor] = list(self.averaged.parameters())
        changes = torch._foreach_sub(list(self.model.parameters()), means)
        torch._foreach_mul_(changes, 1 / (1 + self._rounds / 4).clamp_max(_AVERAGED_ROUNDS))
        torch._foreach_add_(means, changes)
        self._rounds += 1
