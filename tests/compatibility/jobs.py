"""A user's program: jobs.py ADDRESS RESULTS.npz MODEL... runs each kind of job on each model."""

import sys

import numpy as np

import stillvox


def jobs(model):
    """Yields a name, an image, the maps to ask for, and the options."""
    # Unlike Generator's, this stream is the same in every NumPy.
    random = np.random.RandomState(0)
    x, y, z = np.ogrid[-1:1:16j, -1:1:14j, -1:1:10j]
    ball = x**2 + y**2 + z**2 < 0.8
    clean = 100 + 500 * ball + 80 * np.sin(4 * x + y)

    def noisy(signal):
        return (signal + 30 * random.standard_normal(signal.shape)).astype(np.float32)

    if model.input_channels > 1:
        echoes = np.stack([clean / (1 + n) for n in range(model.input_channels)], -1)
        yield "maps", noisy(echoes), model.outputs, {"channel_axis": 3, "sigma": 30}
        return
    options = {} if model.estimates_sigma else {"sigma": 30}
    yield "plain", np.abs(noisy(clean)), model.outputs, options
    yield "masked", np.abs(noisy(clean)), (), options | {"mask": ball}
    if model.estimates_sigma:
        turned = clean * np.exp(2j * x)
        yield "complex", noisy(turned.real) + 1j * noisy(turned.imag), (), {}
        yield "series", np.stack([noisy(clean), noisy(clean / 2)], -1).astype(np.int16), (), {}
        yield "cut", noisy(clean), (), {"sigma": 30, "tile_offset": (8, 0, 0), "strength": 0.7}
        yield "raw", noisy(clean), (), {"sigma": 30, "raw": True}


def main(address, path, *names):
    results = {}
    with stillvox.Client(address) as client:
        assert client.ready()
        models = {model.name: model for model in client.models()}
        for name in names:
            for job, image, outputs, options in jobs(models[name]):
                maps = client.run(image, outputs, model=name, **options).maps
                results |= {f"{name} {job} {output}": maps[output] for output in maps}
    np.savez(path, **results)


if __name__ == "__main__":
    main(*sys.argv[1:])
