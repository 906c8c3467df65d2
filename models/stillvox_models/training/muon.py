"""The Muon optimiser of Jordan et al., 2024.

PyTorch's own takes matrices one by one, in over a thousand small kernels for the default model.
This takes all those of one shape together.
"""

from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor

_MOMENTUM = 0.95


def _orthogonalise(matrices: Tensor) -> Tensor:
    """Takes the singular values of (n, rows, columns) to about 1, by Newton-Schulz iteration."""
    if matrices.shape[1] > matrices.shape[2]:
        return _orthogonalise(matrices.mT).mT
    x = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp_min(1e-12)
    x = x.bfloat16() if x.is_cuda else x
    for _ in range(5):
        gram = x @ x.mT
        x = x.baddbmm(gram.baddbmm(gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x.float()


class Muon:
    """An update is about as large as AdamW's at the same `rate`, which is read at each step."""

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
            average.lerp_(gradients, 1 - _MOMENTUM)
            update = _orthogonalise(gradients.lerp(average, _MOMENTUM))
            update *= 0.2 * max(update.shape[1:]) ** 0.5
            update = update.add(torch.stack(group), alpha=self.weight_decay) * self.rate
            torch._foreach_sub_(group, update.contiguous().unbind())
