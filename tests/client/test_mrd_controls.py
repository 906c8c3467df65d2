"""The gateway's noise controls, and its use of a scanner's g-factor images."""

import json

import numpy as np
import pytest
from client.fake_server import forget_controls
from client.images import noise
from client.scanner import Scanner, exam, header, image, run_gateway, slices, untouched

VOLUME = noise(7, 5, 4)
G = 1 + VOLUME[::-1] / 64


@pytest.fixture
def gateway(bin_dir, fake):
    with run_gateway(bin_dir, "--server", fake.address, "--connection-memory", 2) as gateway:
        yield gateway


def parameters(**values):
    return json.dumps({"parameters": values})


def g_slices(values=G, meta=None, **fields):
    return slices(values, meta=meta or {"DataRole": "Gfactor"}, image_series_index=12, **fields)


def used(fake):
    """Each job's g-factor, in the order of the jobs' brightness."""
    jobs = sorted(fake.jobs, key=lambda job: job.image.max())
    return [job.g_factor[..., 0].tolist() if job.g_factor.size else None for job in jobs]


def warnings(replies):
    return [reply for reply in replies if isinstance(reply, str)]


def test_parameters_become_controls(gateway, fake):
    pair = noise(7, 5, 4, 2)
    text = parameters(coils=16, sigmaScale="1.5", sigma="2,3")
    assert not warnings(exam(gateway, text, image(pair)))
    exam(gateway, parameters(coils=16, raw=True, sigma=2), image(VOLUME.astype("c8")))
    first, second = (job.header for job in fake.jobs)
    assert (first.coils, first.sigma_scale, first.volume_sigmas.values) == (16, 1.5, [2, 3])
    assert (second.coils, second.raw, second.sigma) == (0, True, 2)
    bad = parameters(coils=1.5, sigmascale=0, sigma="1,-1", gfactor="yes", raw="perhaps")
    assert len(warnings(exam(gateway, bad))) == 5


@pytest.mark.parametrize("key", ["DataRole", "GADGETRON_DataRole"])
@pytest.mark.parametrize("limits", [header(), header(slices=4)], ids=["open", "limits"])
@pytest.mark.parametrize("order", ["before", "after", "interleaved"])
def test_a_g_factor_is_applied_and_returns_as_it_came(gateway, fake, key, limits, order):
    volume, maps = slices(VOLUME), g_slices(meta={key: ["Image", "Gfactor"]})[::-1]
    mixed = [each for pair in zip(volume, maps, strict=True) for each in pair]
    sent = {"before": maps + volume, "after": volume + maps, "interleaved": mixed}[order]
    replies = exam(gateway, limits, *sent)
    assert used(fake) == [G.tolist()] and len(replies) == 8
    assert untouched([reply for reply in replies if reply.image_series_index == 12], maps)


@pytest.mark.parametrize("counter", ["contrast", "repetition", "image_series_index"])
@pytest.mark.parametrize("order", ["AaBb", "aAbB", "ABab", "abAB"])
def test_each_volume_takes_its_own_g_factor(gateway, fake, counter, order):
    other = {} if counter == "image_series_index" else {counter: 1}
    parts = {"A": slices(VOLUME), "B": slices(VOLUME + 1, **{counter: 1})}
    parts |= {"a": g_slices(), "b": g_slices(2 * G, **other)}
    exam(gateway, header(slices=4), *(each for letter in order for each in parts[letter]))
    assert used(fake) == [G.tolist(), (2 * G).tolist()]


def test_one_g_factor_serves_a_series_and_holds_nothing_until_the_close(gateway, fake):
    with Scanner(gateway) as scanner:
        scanner.send(image(G.astype("c8") * 1j, {"DataRole": "Gfactor"}))
        next(scanner.replies)
        for repetition in range(3):
            scanner.send(image(np.stack([VOLUME] * 2, -1), repetition=repetition))
            assert next(scanner.replies).repetition == repetition
        assert scanner.finish() == []
    assert [np.array_equal(job.g_factor, np.stack([G] * 2, -1)) for job in fake.jobs] == [True] * 3


def test_a_g_factor_that_is_late_or_elsewhere_is_reported(gateway, fake):
    with Scanner(gateway) as scanner:
        scanner.send(image(VOLUME))
        next(scanner.replies)
        scanner.send(image(G, {"DataRole": "Gfactor"}))
        assert "1 of the volumes had no g-factor" in scanner.finish()[-1]
    for maps in g_slices()[1:], g_slices(G[1:]), g_slices(read_dir=(0, 1, 0)):
        assert "had no g-factor" in exam(gateway, *maps, *slices(VOLUME))[-1]
    assert used(fake) == [None] * 4


def test_a_volume_can_wait_for_its_g_factor(gateway, fake):
    with Scanner(gateway) as scanner:
        # The first volume returns only once the gateway has stopped waiting of its own accord.
        scanner.send(image(VOLUME[1:] / 2), parameters(gfactor="wait", sigma=2), image(VOLUME))
        next(scanner.replies)
        scanner.send(image(G * 128, {"DataRole": "Gfactor", "GADGETRON_ScaleRatio": 128}))
        next(scanner.replies)
        scanner.finish()
    assert used(fake) == [None, G.tolist()] and fake.jobs[1].header.sigma == 2


@pytest.mark.parametrize("values", [{"gfactor": "none"}, {"sigma": 2}])
def test_a_g_factor_can_be_left_unused(gateway, fake, values):
    assert not warnings(exam(gateway, parameters(**values), *g_slices(), *slices(VOLUME)))
    assert used(fake) == [None]


def test_a_server_without_g_factors_still_denoises_unless_one_was_asked_for(gateway, fake):
    fake.tamper = forget_controls
    (warning,) = warnings(exam(gateway, *g_slices(), *slices(VOLUME)))
    assert "denoised without its g-factor" in warning and used(fake) == [None]
    for values in {"gfactor": "wait"}, {"gfactor": "none", "coils": 8}:
        (warning,) = warnings(exam(gateway, parameters(**values), *g_slices(), *slices(VOLUME)))
        assert "NOT denoised" in warning and "too old" in warning


def test_waiting_and_kept_g_factors_stay_within_the_memory_limit(gateway):
    volume = noise(64, 64, 4)
    sent = [image(volume, {"DataRole": "Gfactor"}, position=(9, 9, i)) for i in range(40)]
    sent += [image(volume, repetition=i) for i in range(7)]
    with Scanner(gateway) as scanner:
        scanner.send(parameters(gfactor="wait"))
        for each in sent[:40]:
            scanner.send(each)
            next(scanner.replies)
        scanner.send(*sent[40:])
        assert next(scanner.replies).repetition == 0
        assert [reply.repetition for reply in scanner.finish()[:-1]] == [*range(1, 7)]


@pytest.mark.parametrize("key", ["DataRole", "GADGETRON_DataRole"])
def test_maps_are_not_denoised(gateway, fake, key):
    sent = [image(VOLUME, {key: role}) for role in ("Gfactor", "STD_MAP", "Quantitative")]
    assert untouched(exam(gateway, *sent), sent)
    assert fake.calls == 0
