"""Starts a new model from the weights of another, which may be of an older architecture."""

import torch
from torch import Tensor

from stillvox_models.model_folder import StoredModel

# The conditions that all architectures begin with: the noise level, and whether it is Rician.
_SHARED_CONDITIONS = 2
_LAST_OF_A_BRANCH = ("conv2.weight", "attention.out.weight", "attention.out.bias")


@torch.no_grad()
def take_weights(model: StoredModel, weights: dict[str, Tensor]) -> None:
    """Copies those that fit. The UNet's new blocks and conditions start with no effect."""
    for name, own in model.named_parameters():
        given = weights.get(name)
        if given is not None and given.shape == own.shape:
            own.copy_(given)
        elif name == "unet.embed.weight" and given is not None and len(given) == len(own):
            own.zero_()
            own[:, :_SHARED_CONDITIONS] = given[:, :_SHARED_CONDITIONS]
        elif name.startswith("unet.") and name.endswith(_LAST_OF_A_BRANCH):
            own.zero_()
