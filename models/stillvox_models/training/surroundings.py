"""What files hold besides tissue and its noise: masks, padding, odd backgrounds and outliers."""

import torch
from torch import Tensor
from torch.nn import functional

from stillvox_models.layers import box_mean
from stillvox_models.training.fields import Dice, along
from stillvox_models.unet import BRICK


def draw_air_gain(dice: Dice, clean: Tensor, accelerated: Tensor) -> Tensor:
    """The factor on the noise where a scanner quietens it in air, which it does unevenly."""
    cells = functional.avg_pool3d(clean, 4)
    cells = torch.where(dice.chance(0.5), cells, functional.max_pool3d(cells, 3, 1, 1))
    body = (cells / dice.uniform(0.03, 0.15)).clamp_max(1).square()
    body = body.maximum(box_mean(body, 5) * dice.uniform(0, 1) * dice.chance(0.6))
    body = functional.interpolate(body, dice.shape, mode="trilinear")
    air = dice.log_uniform(0.02, 0.6) * (dice.smooth(20) * dice.uniform(0, 0.8)).exp()
    air = torch.where(dice.uniform() < 0.28 + 0.3 * accelerated, air.clamp_max(1), 1)
    return air + (1 - air) * body


def draw_body(dice: Dice, local_mean: Tensor) -> Tensor:
    """What a mask would keep: the anatomy, or a blob whose edge cuts through it."""
    blob = dice.smooth(40) > dice.uniform(-0.8, 0.3)
    return (local_mean >= dice.uniform(0.02, 0.2)) & (blob | dice.chance(0.6))


def draw_filling(dice: Dice, level: Tensor, may_be_signed: Tensor) -> Tensor:
    """For outside the body: a fitted map's wild values, resampling's ripple, or louder noise."""
    normal = dice.white()
    wild = torch.where(dice.chance(0.5), torch.rand_like(normal), normal.abs() ** 3 / 4)
    wild = wild * torch.where(dice.chance(0.35), dice.uniform(0.7, 1.5), dice.log_uniform(1, 300))
    wild = torch.where(dice.chance(0.3), (normal * dice.uniform(1, 4)).exp().clamp_max(1e4), wild)
    offset = dice.uniform(0, 0.3) * dice.chance(0.3)
    ripple = (offset + normal * level * dice.log_uniform(1e-5, 2e-2)).abs()
    loud = normal * level * dice.log_uniform(1.3, 6)
    positive = torch.where(dice.chance(0.65), wild, ripple)
    return torch.where(may_be_signed & dice.chance(0.3), loud, positive)


def draw_outliers(dice: Dice) -> Tensor:
    """Very bright voxels and small clusters of them, on zeros."""
    luck = torch.rand(dice.count, 1, *dice.shape, device=dice.device)
    spots = luck < dice.log_uniform(1e-5, 3e-4) * dice.chance(0.06)
    clustered = dice.chance(0.35)
    for axis in 2, 3, 4:
        spots = spots | (spots.roll(1, axis) & clustered)
    return spots * dice.log_uniform(2, 1e4)


def draw_inside(dice: Dice) -> Tensor:
    """All but missing voxels, and the padding that the server adds on the far faces."""
    luck = torch.rand(dice.count, 1, *dice.shape, device=dice.device)
    inside = luck >= dice.log_uniform(1e-4, 2e-2) * dice.chance(0.04)
    for axis, length in enumerate(dice.shape):
        thinned = torch.where(dice.chance(0.5), 3, dice.uniform(0, 3).floor())
        padding = thinned if length == 4 else dice.uniform(1, 4).floor() * dice.chance(0.3)
        places = along(torch.arange(length, device=dice.device)[None], axis)
        inside = inside & (places < length - padding.clamp_max(3))
    return inside


def bricks_around(live: Tensor) -> Tensor:
    """The bricks that have a live voxel, as boolean (n, z, y, x)."""
    shape = live.shape[2:]
    padding = [side for length in shape[::-1] for side in (0, -length % BRICK)]
    bricks = functional.max_pool3d(functional.pad(live, padding), BRICK)[:, 0] > 0
    for axis, length in enumerate(shape, 1):
        bricks = bricks.repeat_interleave(BRICK, axis).narrow(axis, 0, length)
    return bricks.contiguous()
