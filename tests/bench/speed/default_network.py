"""The default model's UNet beside torch.compile, on the tiles of the large volume."""

import copy
import math

import torch
from architectures import load_model
from device import check_agreement, compiled, compute_type, kernel_ms, median_ms, served, tiles
from peers import stock_unet

from stillvox_models.unet import FEATURES


def random_inputs(model, extent, device):
    dtype = compute_type(device)
    features = torch.randn(1, *extent, FEATURES, device=device, dtype=dtype).movedim(-1, 1)
    return features, torch.rand(1, model.unet.embed.in_features, device=device)


def operations_per_voxel(model):
    """Two for each weight that a real voxel meets, and each key in its window, without padding."""
    total = 0
    for name, weight in model.unet.named_parameters():
        words = name.split(".")
        if words[0].startswith("complex"):
            continue
        level = int(words[1]) + (words[2] in ("down", "up")) if words[0] == "levels" else 0
        if weight.dim() == 2 and words[-2] not in ("embed", "modulation"):
            total += 2 * weight.numel() / 8**level
        elif words[-2:] == ["attention", "bias"]:
            spec = model.manifest["unet"]
            total += 4 * spec["window"] ** 3 * spec["levels"][level]["channels"] / 8**level
    return total


def without_attention(model):
    manifest = copy.deepcopy(model.manifest)
    for level in manifest["unet"]["levels"]:
        level["heads"] = 0
    plain = type(model)(manifest)
    plain.load_state_dict({k: v for k, v in model.state_dict().items() if ".attention." not in k})
    return plain


class Comparison:
    @torch.no_grad()
    def __init__(self, setting, attention):
        model, folder = load_model(setting.model), setting.model
        if not attention:
            model, folder = without_attention(model), setting.scratch / "without-attention"
            model.manifest["untrained"] = True
            model.save(folder)
        extents = tiles(folder, setting.cube)
        self.seconds = setting.seconds
        self.operations = operations_per_voxel(model) * sum(map(math.prod, extents))
        self.inputs = [random_inputs(model, extent, setting.device) for extent in extents]
        ours = served(folder, setting.device)
        self.networks, self.error = {"ours": ours}, None
        if setting.peers:
            stock = stock_unet(model.unet.to(setting.device), extents, compute_type(setting.device))
            self.networks["peer"] = peer = compiled(stock, setting.device)
            self.error = max(check_agreement(ours(*tile), peer(*tile)) for tile in self.inputs)
        torch.cuda.empty_cache()

    def _volume(self, network):
        return lambda: [network(*tile) for tile in self.inputs]

    def measure(self):
        times = {
            f"{name}_ms": median_ms(self._volume(network), self.seconds / 2)
            for name, network in self.networks.items()
        }
        return times | {
            "operations": self.operations,
            "tiles": [tuple(features.shape[2:]) for features, _ in self.inputs],
            "difference": self.error,
        }

    def profile(self):
        return {name: kernel_ms(self._volume(network)) for name, network in self.networks.items()}
