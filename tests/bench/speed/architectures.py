"""The PyTorch form of either version of the default model."""

import torch

from stillvox_models.adaptive.denoiser import AdaptiveDenoiser
from stillvox_models.denoiser import Denoiser
from stillvox_models.model_folder import read_manifest
from stillvox_models.unet import UNet

_CLASSES = {"adaptive_unet": AdaptiveDenoiser, "residual_unet": Denoiser}


def load_model(folder):
    return _CLASSES[read_manifest(folder)["architecture"]].load(folder)


def unets_of(model):
    """The denoising one, and the noise estimator's if it has one."""
    return [module for module in model.modules() if isinstance(module, UNet)]


def denoise(model, image, sigma=None, rician=None):
    """What the server makes of one real tile. It decides what is None, as the server does."""
    if isinstance(model, AdaptiveDenoiser):
        return model(image, sigma=sigma, coils=None if rician is None else int(rician))[0]
    live = (image != 0).float()
    kind = image.min() >= 0 if rician is None else image.new_tensor(rician)
    kind = kind.float().view((1,) * 5)
    level = model.estimate_sigma(image, live, kind) if sigma is None else sigma * live
    result = model(image, live, kind, level, torch.full_like(kind, sigma is None))
    return torch.where(kind > 0, result.clamp_min(0), result)
