"""Phase images of many kinds, and the images that are most easily taken for one."""

import numpy as np

X, Y, Z = np.indices((40, 36, 24))
RADIUS = np.sqrt((X - 20) ** 2 + (Y - 18) ** 2 + 2 * (Z - 12) ** 2)
HEAD = RADIUS < 16
FIELD = X / 2.5 + ((Y - 15) / 9) ** 2 - Z / 7


def gaussian(seed):
    return np.random.default_rng(seed).standard_normal(HEAD.shape)


def acquire(field, sigma=0.05, tissue=HEAD, seed=0):
    return tissue * np.exp(1j * field) + sigma * (gaussian(seed) + 1j * gaussian(seed + 1))


def in_units(radians, low, period, step=None):
    values = low + (radians + np.pi) / (2 * np.pi) * period
    if step is None:
        return values.astype("f4")
    return np.minimum(np.rint(values / step) * step, low + period - step).astype("i2")


def phases():
    usual = np.angle(acquire(FIELD))
    twelve_bits = {
        "12 bits": usual,
        "no air": np.angle(acquire(FIELD, tissue=1)),
        "no noise": np.angle(acquire(FIELD, 0, tissue=1)),
        "low SNR": np.angle(acquire(FIELD, 0.2)),
        "fast ramp": np.angle(acquire(1.7 * X + FIELD / 9)),
        "a jump at each slice": np.angle(acquire(FIELD + Z**2)),
        "flat at the wrap": np.angle(acquire(np.pi, tissue=1)),
        "masked at the bottom": np.where(HEAD, usual, -np.pi),
        "masked at zero": usual * HEAD,
        "one small wrap": np.angle(acquire(4.5 * np.exp(-(RADIUS**2) / 60), 0.03)),
        "one slice": usual[:, :, 12],
        "series": np.stack([np.angle(acquire(FIELD * i, seed=i)) for i in range(4)], -1),
    }
    return {name: in_units(values, 0, 4096, 1) for name, values in twelve_bits.items()} | {
        "radians": usual,
        "positive radians": usual + np.pi,
        "Siemens": in_units(usual, -4096, 8192, 2),
        "odd units": usual * 1.17e-3,
        "ripple outside": np.where(HEAD, usual + np.pi, 1e-4 * gaussian(1)),
        "NaN outside": np.where(HEAD, usual, np.nan),
        "wraps in air alone": np.angle(acquire(FIELD / 20)),
        "Siemens, wraps in air alone": in_units(np.angle(acquire(FIELD / 20)), -4096, 8192, 2),
    }


def mp2rage(kept=1.0, seed=2):
    """From -0.5 to 0.5, of that share of k-space along each axis."""
    angle = np.arcsin(np.clip(np.sin(FIELD) * 1.2, -0.98, 0.98)) / 2
    window = np.abs(np.meshgrid(*map(np.fft.fftfreq, HEAD.shape), indexing="ij")).max(0) <= kept / 2
    first, second = (
        np.fft.ifftn(window * np.fft.fftn(acquire(0, 0.03, HEAD * f(angle), s)))
        for f, s in ((np.sin, seed), (np.cos, seed + 2))
    )
    return (first.conj() * second).real / (abs(first) ** 2 + abs(second) ** 2)


def look_alikes():
    uni = mp2rage()
    uniform = np.random.default_rng(1).random(HEAD.shape)
    return {
        "UNI": np.rint((uni + 0.5) * 4095).astype("i2"),
        "signed UNI": uni,
        "zero-filled UNI": mp2rage(0.5),
        "uniform noise": uniform * 4095,
        "mask": HEAD.astype("u1"),
        "labels": (X // 4 + Y // 5) % 7 * 1.0,
        "phantom": abs(acquire(0, 0.01)),
        "quiet phantom": HEAD + 1e-4 * gaussian(1),
        "phantom with uniform noise": HEAD + 0.02 * uniform,
        "phantom with much uniform noise": HEAD + 0.2 * uniform,
        "clipped phantom": np.clip(HEAD + 0.02 * gaussian(1), 0, 1),
        "saturated": np.minimum(abs(acquire(0)) * 4300, 4095),
        "wild values in air": np.where(HEAD, 1 + 0.05 * gaussian(1), np.exp(12 * uniform - 6)),
        "wild values below": np.where(HEAD, 0.05 * gaussian(1), -(1000**uniform)),
        "real part": acquire(FIELD).real,
        "clipped signed map": np.clip(2500 * gaussian(1), -4096, 4094),
        "z scores": gaussian(1),
        "unwrapped phase": (FIELD + 0.05 * gaussian(1)) * HEAD,
        "zeros": 0.0 * X,
    }
