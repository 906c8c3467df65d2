"""A whole model, and its folder. server/models/residual_unet does the same arithmetic."""

from typing import Any

import torch
from torch import Tensor

from stillvox_models.layers import box_mean
from stillvox_models.model_folder import StoredModel
from stillvox_models.sigma_estimator import SigmaEstimator
from stillvox_models.unet import UNet

_LEAST_SIGMA = 1e-4
_VOLUME = (1, 2, 3, 4)


def _live_mean(values: Tensor, live: Tensor) -> Tensor:
    return (values * live).sum(_VOLUME, keepdim=True) / live.sum(_VOLUME, keepdim=True).clamp_min(1)


def _rms(image: Tensor, live: Tensor) -> Tensor:
    return _live_mean(image.square(), live).sqrt().clamp_min(torch.finfo(image.dtype).tiny)


class Denoiser(StoredModel):
    """Volumes are float32 (n, 1, z, y, x), with extents that are multiples of 4.

    `live` is 0 where the image is zeroed background or padding, and 1 elsewhere. `rician` and
    `estimated` are (n, 1, 1, 1, 1), and 1 or 0.
    """

    def __init__(self, manifest: dict[str, Any]) -> None:
        super().__init__(manifest)
        self.sigma_estimator = SigmaEstimator(manifest["sigma_estimator"])
        self.unet = UNet(manifest["unet"])

    def estimate_sigma(self, image: Tensor, live: Tensor, rician: Tensor) -> Tensor:
        return self.sigma_and_trust(image, live, rician)[0]

    def sigma_and_trust(self, image: Tensor, live: Tensor, rician: Tensor) -> tuple[Tensor, Tensor]:
        rms = _rms(image, live)
        sigma, trust = self.sigma_estimator(image / rms, live, rician)
        return sigma * rms, trust

    def forward(
        self,
        image: Tensor,
        live: Tensor,
        rician: Tensor,
        sigma: Tensor,
        estimated: Tensor,
        bricks: Tensor | None = None,
    ) -> Tensor:
        """Returns the denoised image, which the server also keeps above 0 if it is Rician.

        `estimated` says that sigma is `estimate_sigma`'s, which the UNet trusts less than a given
        one. `bricks` is the UNet's mask. The image and `live` are 0 outside it.
        """
        with torch.autocast(image.device.type, enabled=False):
            rms = _rms(image, live)
            x = image / rms
            relative = (sigma / rms).clamp(_LEAST_SIGMA, 1 / _LEAST_SIGMA)
            typical = _live_mean(relative, live).clamp_min(_LEAST_SIGMA)
            local = box_mean(x, 3) / box_mean(live, 3).clamp_min(1 / 27)
            # Fine detail in units of sigma, which 16 bits would lose beside a bright image.
            detail = 2 * ((x - local) / relative / 2).asinh()
            # How near a voxel is to the Rician noise floor.
            floor = rician * relative / local.hypot(relative)
            features = torch.stack([x, detail, (relative / typical).clamp_max(16), floor], -1)
            features = (features * live.unsqueeze(-1)).squeeze(1).movedim(-1, 1)
            conditions = torch.cat([typical.log() / 2 + 1, rician, estimated], 1).flatten(1)
        noise: Tensor = self.unet(features, conditions, bricks)
        return image - noise * live * sigma
