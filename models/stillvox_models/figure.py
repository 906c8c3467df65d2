"""Draws one axial slice before and after denoising, and what was removed."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from stillvox import Client
from stillvox_models.scoring_inputs import Inputs
from stillvox_models.trials import central_crop
from stillvox_models.volumes import add_noise

_SIGMA = 0.09
_SLICES = 40


def draw_figure(client: Client, inputs: Inputs, path: Path) -> None:
    """Of the first real scan, or without one of the sample with added noise."""
    if inputs.repeats:
        title, noisy = "As scanned", inputs.repeats[0].noisy
    else:
        slab = central_crop(inputs.colin, (_SLICES, *inputs.colin.shape[1:]))
        title, noisy = f"With {_SIGMA:.0%} noise", add_noise(slab, _SIGMA)
    denoised = client.denoise(noisy)
    removed = noisy - denoised
    brightest, widest = np.percentile(denoised, 99.8), np.percentile(np.abs(removed), 99.8)
    panels = [
        (title, noisy, (0, brightest)),
        ("Denoised, no settings", denoised, (0, brightest)),
        ("Removed", removed, (-widest, widest)),
    ]
    figure = Figure((9, 3.4), layout="constrained")
    for axes, (title, volume, limits) in zip(figure.subplots(1, 3), panels, strict=True):
        axes.imshow(
            volume[len(volume) // 2], "gray", clim=limits, origin="lower", interpolation="nearest"
        )
        axes.set_title(title)
        axes.set_axis_off()
    figure.savefig(path, dpi=100)
