"""Backgrounds that are not flat: a faint ripple, and the wild values of a fitted map.

The estimator would take wild values for the noise, and either kind can make a magnitude look
signed. Both are told by their roughness beside the tissue's, which is `reference` throughout.

Voxel by voxel, a skull looks wild too. So nothing is left out of a tile unless many of its cells
are plainly of one of these kinds.
"""

import itertools

import torch
from torch import Tensor
from torch.nn import functional

from stillvox_models.adaptive.background import find_live, local_range
from stillvox_models.adaptive.cells import CELL, Cells, live_mean, weighted_mean
from stillvox_models.layers import box_mean

# Of a tile's live cells.
_LEAST_TISSUE, _LEAST_BACKGROUND = 0.02, 0.1
# The roughness of a cell of ripple, and how far its voxels may stray.
_RIPPLE, _RIPPLE_TOLERANCE = 0.003, 0.01


def _to_voxels(of_cells: Tensor) -> Tensor:
    for axis in 2, 3, 4:
        of_cells = of_cells.repeat_interleave(CELL, axis)
    return of_cells


def _dilate(flags: Tensor) -> Tensor:
    return box_mean(flags.float(), 3) > 0


def _share(flags: Tensor, cells: Cells) -> Tensor:
    return weighted_mean(flags.float(), (cells.coverage > 0).float())


def _has_many_turning_points(values: Tensor, least_step: Tensor) -> Tensor:
    """Two thirds of independent values are turning points, and few at an edge, however steep.

    They are counted along each axis, within each cell.
    """
    for axis in 2, 3, 4:
        values = values.unfold(axis, CELL, CELL)
    least, within = least_step[..., None, None, None], (-3, -2, -1)
    turns, triples = (values.new_zeros(values.shape[:-3]) for _ in range(2))
    for axis in within:
        steps = values.diff(dim=axis)
        up, down = steps.narrow(axis, 0, 2), -steps.narrow(axis, 1, 2)
        turns += ((up.minimum(down) > least) | (up.maximum(down) < -least)).sum(within)
        triples += (~(up + down).isnan()).sum(within)
    return (triples >= 16) & (5 * turns > 2 * triples)


def _find_wild_cells(values: Tensor, cells: Cells, reference: Tensor, sigma: Tensor) -> Tensor:
    """A magnitude's air has a roughness of 0.4 of its level, as has MP2RAGE's salt and pepper.

    The networks cope with those better than with holes, unless they dwarf the tissue.
    """
    least = 2.5 * reference.maximum(sigma)
    rough = cells.roughness > least.maximum(0.7 * cells.level)
    rough |= cells.roughness > (8 * least).maximum(0.3 * cells.level)
    return rough & _has_many_turning_points(values, 1.25 * reference)


def _is_isolated(values: Tensor, reference: Tensor) -> Tensor:
    """Whether under a fifth of a voxel's neighbours are like it."""
    padded = functional.pad(values, (1,) * 6, value=torch.nan)
    tolerance = 4 * reference + 0.15 * values.abs()
    # Each voxel finds itself too.
    similar, neighbours = -torch.ones_like(values), -torch.ones_like(values)
    for corner in itertools.product(range(3), repeat=3):
        z, y, x = (slice(i, i + n) for i, n in zip(corner, values.shape[2:], strict=True))
        similar += (padded[..., z, y, x] - values).abs() <= tolerance
        neighbours += ~padded[..., z, y, x].isnan()
    return 5 * similar < neighbours


def _is_smooth(image: Tensor, live: Tensor, wild_cells: Tensor, reference: Tensor) -> Tensor:
    """Whether a 3x3x3 box covers a voxel that is far from wild cells, or has a tissue's range."""
    largest = functional.max_pool3d(functional.pad(image.abs() * live, (1,) * 6), 3, 1)
    noise_range = torch.where(_to_voxels(wild_cells), 5, 8) * reference
    centres = local_range(image, live) <= noise_range + 0.45 * largest
    return _dilate(live & (centres | ~_to_voxels(_dilate(wild_cells))))


def find_rough_background(
    image: Tensor, inside: Tensor, live: Tensor, sigma: Tensor | float
) -> Tensor:
    """`sigma` is the one that was given, or 0. Noise of that level is not wild."""
    cells, values = Cells.of(image * live, live.float()), torch.where(live, image, torch.nan)
    # What is left among the zeros of air that was rounded to integers says nothing.
    fully_live = cells.coverage == functional.avg_pool3d(inside.float(), CELL)
    fully_live &= cells.coverage >= 0.25
    # The few wild values of a cell in a single slice are more often similar by chance.
    tissue = fully_live & (cells.level > torch.where(cells.coverage < 0.5, 3, 2) * cells.peak)
    # Weighted by itself, so that a quiet background that is not zero counts for nothing.
    reference = weighted_mean(cells.roughness, cells.roughness.double() * tissue).float()
    has_tissue = _share(tissue, cells) > _LEAST_TISSUE

    rough, rippled = torch.zeros_like(live), fully_live & (cells.roughness < _RIPPLE * reference)
    cell_sigma = live_mean(sigma * live.float(), cells.coverage)
    wild = _find_wild_cells(values, cells, reference, cell_sigma)
    # One graph cannot branch on its values, so a compiled one takes every step.
    found = has_tissue & (_share(wild, cells) > _LEAST_BACKGROUND)
    if torch.compiler.is_compiling() or found.any():
        rough |= found & (
            _is_isolated(values, reference) | ~_is_smooth(image, live, wild, reference)
        )
    found = has_tissue & (_share(rippled, cells) > _LEAST_BACKGROUND)
    if torch.compiler.is_compiling() or found.any():
        rough |= found & ~find_live(image, live, _RIPPLE_TOLERANCE * reference)
    return live & rough
