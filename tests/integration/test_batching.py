"""The real server and network: a job's bits do not depend on its company."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
from support.protocol import Connection, chunks, header, noisy
from support.server_process import ServerProcess

SHAPES = [(16, 20, 24), (24, 16, 16), (7, 29, 31), (1, 40, 33)]
# Enough jobs at once to keep tiles waiting however fast the device is.
ROUNDS = 20


def test_eight_clients_at_once_get_the_same_bits_as_alone(bin_dir, device):
    images = [noisy(2, 1, *SHAPES[i % len(SHAPES)], seed=i) * (1 + i) for i in range(8)]
    images[5][..., 3:5, 3:5] = np.nan
    settings = [{"sigma": 50.0 * (1 + i)} if i % 3 else {} for i in range(8)]
    name = "cuda:0" if device == "cuda" else "cpu"
    with ServerProcess(bin_dir / "stillvox-server", "--device", name) as server:
        clients = [Connection(server.address) for _ in images]
        jobs = list(zip(clients, images, settings, strict=True))
        alone = [client.denoise(image, **fields).output() for client, image, fields in jobs]
        assert server.metrics()["stillvox_mixed_batches_total"] == 0

        with ThreadPoolExecutor(len(jobs)) as pool:
            for _ in range(ROUNDS):
                streams = [c.open(header(i, **f)).await_acceptance() for c, i, f in jobs]
                for stream, image in zip(streams, images, strict=True):
                    stream.send(*chunks(image)).close()
                for answer, bits in zip(pool.map(lambda s: s.read(), streams), alone, strict=True):
                    assert answer.same_bits(bits)
                if server.metrics()["stillvox_mixed_batches_total"] > 0:
                    break
        assert server.metrics()["stillvox_mixed_batches_total"] > 0
        assert server.stop() == 0
