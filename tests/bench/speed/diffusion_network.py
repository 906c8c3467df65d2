"""A 128-256-512 channel scale/shift UNet on three volumes, beside eager and compiled torch."""

import copy
import json

import torch
from device import check_agreement, compiled, compute_type, kernel_ms, median_ms, served
from peers import with_plain_norms

from stillvox_models import import_model
from stillvox_models.diffusion_unet import DiffusionUNet

ITEMS = 3


def _spec(widths):
    return {
        "levels": [{"channels": channels, "blocks": 2, "heads": 0} for channels in widths],
        "middle": {"heads": 8},
        "groups": widths[0] // 4,
        "epsilon": 1e-5,
        "embedding": widths[-1],
        "conditioning": "scale_shift",
        "resampling": "convolution",
    }


def _import(network, spec, scratch):
    torch.save(network.state_dict(), scratch / "diffusion.pt")
    (scratch / "spec.json").write_text(json.dumps(spec))
    files = [
        "unet",
        scratch / "diffusion.pt",
        scratch / "diffusion",
        "--spec",
        scratch / "spec.json",
    ]
    flags = ["--no-check", "--timestep", "0", "--prediction", "sample"]
    import_model.main([*map(str, files), *flags])
    return scratch / "diffusion"


def _stock(network):
    """Channels first, which is the faster layout for both peers at these widths."""
    return with_plain_norms(copy.deepcopy(network), torch.contiguous_format)


class Comparison:
    @torch.no_grad()
    def __init__(self, setting):
        device, spec = setting.device, _spec(setting.scaled(128, 256, 512))
        torch.manual_seed(0)
        with torch.device(device):
            network = DiffusionUNet(spec)
            images = torch.randn(ITEMS, 1, *setting.scaled(64, 64, 64))
            timesteps = 1000 * torch.rand(ITEMS)
        ours = served(_import(network, spec, setting.scratch), device)
        # The server takes a batch an item at a time, and the peers take it whole.
        items = list(zip(images.split(1), timesteps.split(1), strict=True))
        self.work = {"ours": lambda: torch.cat([ours(*item) for item in items])}
        self.seconds, self.error = setting.seconds, None
        if setting.peers:
            autocast = torch.autocast("cuda", torch.float16, enabled=device != "cpu")
            eager = autocast(_stock(network).forward)
            # Weights in float16 spare it their conversion on every call.
            peer = autocast(compiled(_stock(network).to(compute_type(device)).forward, device))
            self.work["eager"] = lambda: eager(images, timesteps)
            self.work["compiled"] = lambda: peer(images, timesteps)
            self.error = check_agreement(self.work["ours"](), self.work["compiled"]())
        del network
        torch.cuda.empty_cache()

    def measure(self):
        times = {name: median_ms(work, self.seconds / 3) for name, work in self.work.items()}
        return times | {"difference": self.error}

    def profile(self):
        return {name: kernel_ms(work) for name, work in self.work.items() if name != "eager"}
