"""Muon and Adam. Each reads its rate from a tensor at every step, also inside a CUDA graph.

PyTorch's Muon takes matrices one by one, in hundreds of small kernels, and any of its optimisers
imports the compiler, which can add eight seconds to a start.

A gradient that has overflowed counts as zero.
"""

import math
from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor

_MOMENTUM = 0.95
_BETAS = 0.9, 0.98


def _orthogonalise(matrices: Tensor) -> Tensor:
    """Takes the singular values of (n, rows, columns) to about 1, by Newton-Schulz iteration."""
    if matrices.shape[1] > matrices.shape[2]:
        return _orthogonalise(matrices.mT).mT
    x: Tensor = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp_min(1e-12)
    x = x.bfloat16() if x.is_cuda else x
    for _ in range(5):
        gram = x @ x.mT
        x = x.baddbmm(gram.baddbmm(gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x.float()


class Muon:
    """Takes all matrices of one shape together. An update is about as large as Adam's."""

    def __init__(self, matrices: Iterable[Tensor], rate: Tensor, weight_decay: float) -> None:
        self.rate, self.weight_decay = rate, weight_decay
        by_shape = defaultdict(list)
        for matrix in matrices:
            by_shape[matrix.shape].append(matrix)
        self.groups = [(group, torch.zeros_like(torch.stack(group))) for group in by_shape.values()]

    @torch.no_grad()
    def step(self) -> None:
        for group, average in self.groups:
            gradients = torch.stack([matrix.grad for matrix in group if matrix.grad is not None])
            average.lerp_(gradients.nan_to_num_(0, 0, 0), 1 - _MOMENTUM)
            update = _orthogonalise(gradients.lerp(average, _MOMENTUM))
            update *= 0.2 * max(update.shape[1:]) ** 0.5
            update = update.add(torch.stack(group), alpha=self.weight_decay) * self.rate
            torch._foreach_sub_(group, update.contiguous().unbind())


class Adam:
    """Takes all weights together, as one vector."""

    def __init__(self, weights: Iterable[Tensor], rate: Tensor) -> None:
        self.weights, self.rate = list(weights), rate
        self.sizes = [weight.numel() for weight in self.weights]
        self.mean, self.square = rate.new_zeros(2, sum(self.sizes))
        self.steps = rate.new_zeros(())

    @torch.no_grad()
    def step(self) -> None:
        gradient = torch.cat([w.grad.flatten() for w in self.weights if w.grad is not None])
        gradient.nan_to_num_(0, 0, 0)
        self.steps += 1
        mean = self.mean.lerp_(gradient, 1 - _BETAS[0])
        square = self.square.lerp_(gradient.square(), 1 - _BETAS[1])
        mean_share, square_share = (-(self.steps * math.log(beta)).expm1() for beta in _BETAS)
        update = mean * (self.rate / mean_share) / ((square / square_share).sqrt() + 1e-8)
        parts = zip(update.split(self.sizes), self.weights, strict=True)
        torch._foreach_sub_(self.weights, [part.view_as(weight) for part, weight in parts])
