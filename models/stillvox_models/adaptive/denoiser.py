"""A whole model: what happens to a tile before and after the UNet."""

import itertools
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from stillvox_models.adaptive.background import find_live, is_signed
from stillvox_models.adaptive.cells import CELL, TINY, Cells, live_mean, weighted_mean
from stillvox_models.adaptive.noise_estimator import (
    LAGS,
    Estimate,
    NoiseEstimator,
    noise_model_conditions,
)
from stillvox_models.adaptive.phase_reference import smooth_phasors
from stillvox_models.adaptive.rough_background import find_rough_background
from stillvox_models.layers import box_mean, half_precision
from stillvox_models.model_folder import StoredModel
from stillvox_models.unet import UNet

CONDITIONS = 5 + 3 * LAGS
_LEAST_SIGMA = 1e-4
# In sigmas. An outlier moves its neighbours' detail by no more than a 27th of this.
_LARGEST_STEP = 32
# The share of its phasors' length that smoothing leaves a tile whose phase is not trusted, and one
# whose phase is. A random phase leaves 0.1 to 0.3, and a smooth one at an SNR of 2 about 0.8.
_INCOHERENT, _COHERENT = 0.35, 0.65


class Prepared(NamedTuple):
    """The UNet's inputs, and what turns its answer into an image."""

    features: Tensor
    conditions: Tensor
    # One unit of the answer at each voxel: sigma, negated if the tile was, and 0 if not live.
    unit: Tensor
    # Of a complex image: four more features, and the phasor that they are relative to. Both are
    # scaled by the trust in its phase.
    complex_features: Tensor | None = None
    reference: Tensor | None = None


def _compress(values: Tensor, knee: float) -> Tensor:
    return knee * (values / knee).asinh()


def _unit(values: Tensor) -> Tensor:
    size = values.abs()
    return torch.where(size > TINY, values / size.clamp_min(TINY), 1)


def _stack(features: list[Tensor], live: Tensor) -> Tensor:
    """With channels last."""
    return (torch.stack(features, -1) * live.unsqueeze(-1)).squeeze(1).movedim(-1, 1)


def _detail(image: Tensor, live: Tensor, sigma: Tensor) -> Tensor:
    """A voxel's mean step to the live ones around it, itself included, in sigmas."""
    padded, padded_live = (functional.pad(x, (1,) * 6) for x in (image, live))
    highest = _LARGEST_STEP * sigma
    lowest, total = -highest, torch.zeros_like(image)
    for corner in itertools.product(range(3), repeat=3):
        z, y, x = (slice(i, i + n) for i, n in zip(corner, image.shape[2:], strict=True))
        step = (image - padded[..., z, y, x]).clamp_(lowest, highest)
        total.addcmul_(step, padded_live[..., z, y, x])
    return total / (27 * box_mean(live, 3)).clamp_min(1) / sigma


def _read_phase(
    image: Tensor, live: Tensor, sigmas: Tensor, cells: Cells, weights: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The trust in each tile's phase, from 0 to 1, its features, and its reference.

    With no trust a tile is denoised exactly as its magnitude is, and keeps its phase.
    """
    direction, strength = _unit(image), sigmas * (sigmas.square() + 4).rsqrt()
    smoothed = smooth_phasors(direction * strength, live)
    length, reference = smoothed.abs(), _unit(smoothed)
    left, whole = (weighted_mean(live_mean(x, cells.coverage), weights) for x in (length, strength))
    trust = ((left / whole.clamp_min(TINY) - _INCOHERENT) / (_COHERENT - _INCOHERENT)).clamp(0, 1)
    offset = (direction * reference.conj() - 1) * sigmas
    features = [_compress(offset.real, 2), _compress(offset.imag, 2), length, strength]
    return trust, _stack(features, live * trust), reference * trust


def prepare(
    image: Tensor, live: Tensor, coils: Tensor, cells: Cells, sigma: Tensor, estimate: Estimate
) -> Prepared:
    """`cells` are those of the image, or of a complex one's magnitude."""
    cell_sigma = live_mean(sigma * live, cells.coverage).clamp_min(TINY)
    weights = cells.tissue_weights(cell_sigma)
    # Geometric means, which no outlier moves.
    scale, typical = (
        weighted_mean(x.log(), weights).exp() for x in (cells.level.hypot(cell_sigma), cell_sigma)
    )
    # If sigma is less than the noise that the tile shows, the rest is to be kept.
    excess = weighted_mean(estimate.cell_sigma.clamp_min(TINY).log(), weights) - typical.log()
    # A tile and its negative are the same problem.
    sign = torch.where((coils == 0) & (weighted_mean(cells.polarity, weights) < -0.5), -1.0, 1.0)
    relative, typical = (
        (x / scale).clamp(_LEAST_SIGMA, 1 / _LEAST_SIGMA) for x in (sigma, typical)
    )
    x = ((image.abs() if image.is_complex() else sign * image) / scale).clamp(-1e12, 1e12)
    # Fine detail in units of sigma, which 16 bits would lose beside a bright image.
    detail = _detail(x, live, relative)
    floor = relative * coils.sqrt()
    nearness = floor / (x - detail * relative).hypot(floor).clamp_min(TINY)
    features = [_compress(x, 4), _compress(detail, 2), (relative / typical).clamp_max(16), nearness]
    level = typical.log().flatten(1) / 2 + 1
    trust, of_phase, reference = torch.zeros_like(typical), None, None
    if image.is_complex():
        trust, of_phase, reference = _read_phase(image, live, x / relative, cells, weights)
    conditions = [level, noise_model_conditions(coils), trust.flatten(1)]
    conditions += [2 * estimate.autocorrelation, 4 * excess.clamp(0, 1).flatten(1)]
    unit = sign * sigma * live
    return Prepared(_stack(features, live), torch.cat(conditions, 1), unit, of_phase, reference)


class AdaptiveDenoiser(StoredModel):
    """Volumes are (n, 1, z, y, x), float32 or complex64, with extents that are multiples of 4.

    `coils` is (n, 1, 1, 1, 1): 0 for Gaussian noise, 1 for Rician noise and for a complex image,
    and otherwise the number of images whose root sum of squares this is.
    """

    def __init__(self, manifest: dict[str, Any]) -> None:
        super().__init__(manifest)
        self.noise_estimator = NoiseEstimator(manifest["noise_estimator"])
        self.unet = UNet(manifest["unet"], CONDITIONS, takes_complex=True)

    def subtract_noise(
        self, image: Tensor, prepared: Prepared, bricks: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """Returns the image or its magnitude, and for a complex one a value that has its phase.

        Of a root sum of squares it leaves the floor that all coils but one add.
        """
        with half_precision(image.device):
            noise = self.unet(
                prepared.features, prepared.conditions, bricks, prepared.complex_features
            )
        noise = noise.float() * prepared.unit
        if prepared.reference is None:
            return image - noise, None
        of_magnitude, along, across = noise.chunk(3, 1)
        return image.abs() - of_magnitude, image - torch.complex(along, across) * prepared.reference

    def forward(
        self,
        image: Tensor,
        *,
        inside: Tensor | None = None,
        coils: int | None = None,
        sigma: Tensor | float | None = None,
        g_factor: Tensor | None = None,
        sigma_scale: float = 1,
        raw: bool = False,
        bricks: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """All that the server does to a tile. Returns it denoised, and the sigma that was applied.

        `inside` is false in padding and outside a mask, and `bricks` is the UNet's mask around it.
        Without `coils` the tile decides between 0 and 1. Voxels that are not live come back as
        they are, and so do those whose sigma or g-factor is 0.
        """
        real = image.abs() if image.is_complex() else image
        inside = torch.ones_like(real, dtype=torch.bool) if inside is None else inside
        for given in sigma, g_factor:
            inside = inside if given is None else inside & (given > 0)
        is_live = inside
        if not raw:
            is_live = find_live(real, inside)
            is_live &= ~find_rough_background(real, inside, is_live, 0 if sigma is None else sigma)
        live = is_live.float()
        count = live.new_full((len(live), 1, 1, 1, 1), 1 if coils is None else coils)
        if image.is_complex():
            count = torch.ones_like(count)
        elif coils is None:
            count = count * ~is_signed(real, inside, is_live)

        cells = Cells.of(real * live, live)
        estimate = self.noise_estimator(cells, count)
        if sigma is None and g_factor is not None:
            of_cells = live_mean(g_factor * live, cells.coverage).clamp_min(TINY)
            level = weighted_mean(estimate.votes - of_cells.log(), estimate.weights).exp()
            sigma = level * g_factor * (estimate.sigma > 0)
        applied = (estimate.sigma if sigma is None else sigma) * sigma_scale * inside
        prepared = prepare(image * live, live, count, cells, applied, estimate)
        result, phase = self.subtract_noise(image, prepared, bricks)

        floor = applied * (2 * (count - 1).clamp_min(0)).sqrt()
        magnitude = (result - floor).clamp_min(0).sqrt() * (result + floor).clamp_min(0).sqrt()
        result = torch.where(count > 0, magnitude, result)
        if phase is not None:
            result = result * _unit(phase)
        # What is not positive is no magnitude's noise: a masked voxel, or a sign of something else.
        return torch.where(is_live & ((count == 0) | (real > 0)), result, image), applied


def pad_to_cells(volume: Tensor) -> Tensor:
    """Adds zeros at the far faces."""
    return functional.pad(volume, [side for n in volume.shape[:1:-1] for side in (0, -n % CELL)])
