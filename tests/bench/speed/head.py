"""Colin27, enlarged until its head fills 35% of the large volume."""

import numpy as np
from scipy import ndimage
from setting import COLIN27

from stillvox_models.volumes import FOREGROUND, add_noise, read_scan

SHARE = 0.35
SIGMA = 0.05


class Head:
    """Volumes are (z, y, x). `job` and `masked_job` are kinds for stillvox-load."""

    def __init__(self, setting):
        colin = read_scan(COLIN27)
        # The scan ends in the neck, so holes are closed a slice at a time.
        solid = np.stack([ndimage.binary_fill_holes(plane > FOREGROUND) for plane in colin])
        step = (solid.sum() / SHARE) ** (1 / 3) / setting.side
        offset = (np.array(colin.shape) - step * setting.side) / 2

        def enlarged(volume, order):
            return ndimage.affine_transform(volume, [step] * 3, offset, setting.cube, order=order)

        self.clean, self.mask = enlarged(colin, 1), enlarged(solid.view(np.uint8), 0)
        self.noisy = add_noise(self.clean, SIGMA, rician=True)
        self.noisy.tofile(setting.scratch / "head")
        self.mask.tofile(setting.scratch / "mask")
        self.job = f"{setting.side},image={setting.scratch / 'head'}"
        self.masked_job = f"{self.job},mask={setting.scratch / 'mask'}"

    def psnr_inside(self, volume):
        error = (volume - self.clean)[self.mask > 0]
        return float(-10 * np.log10(np.mean(np.square(error), dtype=np.float64)))
