"""For each architecture: how a batch becomes its estimator's loss and its UNet's."""

from collections.abc import Callable
from typing import NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor, nn

from stillvox_models.adaptive.cells import Cells
from stillvox_models.adaptive.denoiser import AdaptiveDenoiser, prepare
from stillvox_models.adaptive.noise_estimator import Estimate
from stillvox_models.denoiser import Denoiser
from stillvox_models.layers import half_precision
from stillvox_models.model_folder import StoredModel
from stillvox_models.training import losses
from stillvox_models.training.examples import Batch

_Fields = TypeVar("_Fields", bound=NamedTuple)

# Returns the UNet's loss on some of the batch's patches.
UNetLoss = Callable[[slice], Tensor]


def _select(fields: _Fields, patches: slice) -> _Fields:
    return fields._make(None if field is None else field[patches] for field in fields)


class Objective(Protocol):
    """Blind patches get the estimate for their sigma, so the UNet learns what its errors are."""

    takes_complex: bool

    @property
    def model(self) -> StoredModel: ...

    @property
    def unet(self) -> nn.Module: ...

    @property
    def estimator(self) -> nn.Module: ...

    def estimate(self, batch: Batch) -> tuple[Tensor, Callable[[], UNetLoss]]:
        """The estimator's loss, and a function that makes the batch ready for the UNet."""

    def constrain(self) -> None:
        """Follows each step of the estimator."""


class AdaptiveObjective:
    takes_complex = True

    def __init__(self, model: AdaptiveDenoiser) -> None:
        self.model, self.unet, self.estimator = model, model.unet, model.noise_estimator

    def estimate(self, batch: Batch) -> tuple[Tensor, Callable[[], UNetLoss]]:
        cells = Cells.of(batch.noisy.abs() if batch.noisy.is_complex() else batch.noisy, batch.live)
        estimate = self.estimator(cells, batch.coils)

        def make_ready() -> UNetLoss:
            found = estimate._make(field.detach() for field in estimate)
            sigma = torch.where(batch.blind, found.sigma, batch.sigma)
            prepared = prepare(batch.noisy, batch.live, batch.coils, cells, sigma, found)

            def unet_loss(patches: slice) -> Tensor:
                part, inputs = _select(batch, patches), _select(prepared, patches)
                denoised, phase = self.model.subtract_noise(part.noisy, inputs, part.bricks)
                return self.unet_loss(denoised, phase, part)

            return unet_loss

        return self.estimator_loss(estimate, batch), make_ready

    def estimator_loss(self, estimate: Estimate, batch: Batch) -> Tensor:
        return losses.estimator_loss(estimate, batch)

    def unet_loss(self, denoised: Tensor, phase: Tensor | None, batch: Batch) -> Tensor:
        loss = losses.denoising_loss(denoised, batch)
        return loss if phase is None else loss + 0.12 * losses.phase_loss(phase, batch)

    def constrain(self) -> None:
        self.estimator.constrain()


class ResidualObjective:
    """It is not made for several coils or outliers, so their patches do not count."""

    takes_complex = False

    def __init__(self, model: Denoiser) -> None:
        self.model, self.unet, self.estimator = model, model.unet, model.sigma_estimator

    def estimate(self, batch: Batch) -> tuple[Tensor, Callable[[], UNetLoss]]:
        usable = (batch.coils < 2) & (batch.noisy.abs().amax((2, 3, 4), keepdim=True) < 5)
        batch = batch._replace(foreground=batch.foreground & usable, air=batch.air & usable)
        batch = batch._replace(coils=batch.coils.clamp_max(1))
        found, confidence = self.model.sigma_and_trust(batch.noisy, batch.live, batch.coils)
        sigma = torch.where(batch.blind, found.detach(), batch.sigma)

        def unet_loss(patches: slice) -> Tensor:
            part = _select(batch, patches)
            inputs = part.noisy, part.live, part.coils, sigma[patches], part.blind.float()
            with half_precision(sigma.device):
                denoised = self.model(*inputs, part.bricks)
            return losses.denoising_loss(denoised, part)

        return losses.sigma_loss(
            found, batch
        ) + 0.02 * confidence.square().mean(), lambda: unet_loss

    def constrain(self) -> None:
        self.estimator.constrain()


def objective_of(model: StoredModel) -> Objective:
    if isinstance(model, AdaptiveDenoiser):
        return AdaptiveObjective(model)
    assert isinstance(model, Denoiser)
    return ResidualObjective(model)
