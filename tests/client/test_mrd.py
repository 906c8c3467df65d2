"""stillvox-mrd, with the ismrmrd package as the scanner."""

import contextlib
import json
import signal
import socket
import struct
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import ismrmrd
import numpy as np
import pytest
from client.fake_server import SIGMA, expected, refuse
from client.images import noise
from client.scanner import PATIENT, Scanner, exam, header, image, run_gateway, slices, untouched
from ismrmrd.serialization import ConfigText
from support.server_process import PATIENCE, eventually

VOLUME = noise(7, 5, 4)


@pytest.fixture
def start(bin_dir, fake):
    with contextlib.ExitStack() as stack:
        yield lambda *flags, server=fake.address: stack.enter_context(
            run_gateway(bin_dir, "--server", server, *flags)
        )


@pytest.fixture
def gateway(start):
    return start()


def stacked(images):
    """The volume that `slices` cut up, indexed [x, y, z, channel]."""
    return np.concatenate([i.data.T for i in sorted(images, key=lambda i: i.position[2])], axis=2)


def is_denoised(images, volume=VOLUME):
    return np.array_equal(stacked(images)[..., 0], expected(volume))


def parameters(**values):
    return json.dumps({"parameters": values})


@pytest.mark.parametrize("dtype", ["u2", "i2", "u4", "i4", "f4", "f8", "c8", "c16"])
@pytest.mark.parametrize("whole", [False, True])
def test_every_pixel_type_returns_under_its_own_header(gateway, fake, dtype, whole):
    volume = noise(7, 5, 4, 2, dtype=dtype) * (1 + 2j if dtype[0] == "c" else 1)
    fields = {"meta": {"ImageProcessingHistory": ["A", "B"]}, "field_of_view": (14, 15, 8)}
    sent = [image(volume, **fields)] if whole else slices(volume, **fields)[::-1]
    replies = exam(gateway, header(), *sent)
    wanted = expected(volume)
    assert np.array_equal(stacked(replies), wanted if dtype[0] in "fc" else wanted.round())
    for before, after in zip(sent, replies, strict=True):
        assert after.to_bytes()[:194] == before.to_bytes()[:194]
        marks = {
            "ImageProcessingHistory": ["A", "B", "STILLVOX_DENOISED"],
            "Keep_image_geometry": "1",
        }
        assert after.meta == {**before.meta, **marks}
    (job,) = fake.jobs
    assert (job.header.spacing.x, job.header.spacing.y, job.header.spacing.z) == (2, 3, 2)
    assert PATIENT not in f"{job.header}{job.metadata}"


def test_shuffled_series_are_sorted_into_their_volumes(gateway):
    rng = np.random.default_rng(3)
    counters = ["image_series_index", "contrast", "phase", "repetition", "set", "average"]
    kinds = [{}, {"image_type": 3}, {"slice_dir": (0, 0.6, 0.8)}, *({name: 1} for name in counters)]
    for _ in range(10):
        volumes = [noise(3, 2, rng.integers(1, 7)) + i for i in range(len(kinds))]
        sent = [
            s for i, kind in enumerate(kinds) for s in slices(volumes[i], measurement_uid=i, **kind)
        ]
        replies = exam(gateway, *(sent[i] for i in rng.permutation(len(sent))))
        for i, volume in enumerate(volumes):
            assert is_denoised([r for r in replies if r.measurement_uid == i], volume)


def test_equal_positions_fall_back_on_the_counters(gateway):
    order = [(1, 0), (0, 9), (1, 2), (0, 3)]
    sent = [
        image(VOLUME[..., z], slice=s, image_index=i)
        for z, (s, i) in zip((2, 1, 3, 0), order, strict=True)
    ]
    replies = sorted(exam(gateway, *sent), key=lambda reply: (reply.slice, reply.image_index))
    assert is_denoised(replies)


@pytest.mark.parametrize(
    ("limits", "sent"),
    [
        (header(slices=4), slices(VOLUME)),
        (header(slices=1, partitions=4), slices(VOLUME, slice=0)),
        (header(), [image(VOLUME)]),
    ],
)
def test_a_whole_volume_returns_before_the_close(gateway, limits, sent):
    with Scanner(gateway) as scanner:
        scanner.send(limits, *slices(VOLUME, contrast=1, slice=0)[:3])
        for _ in range(2):
            scanner.send(*sent)
            assert is_denoised([next(scanner.replies) for _ in sent])
        assert len(scanner.finish()) == 3


def test_limits_that_the_images_contradict_are_ignored(gateway):
    assert is_denoised(exam(gateway, header(slices=2), *slices(VOLUME)))


def test_other_data_passes_through(gateway, fake):
    sent = [
        ismrmrd.Acquisition.from_array(noise(2, 9, dtype="c8"), noise(9, 3)),
        ismrmrd.Waveform.from_array(noise(2, 9, dtype="u4")),
        noise(2, 3, dtype="f8"),
        image(VOLUME, image_type=2),
        image(noise(4, 4, 1, 3, dtype="u2"), image_type=6),
        image(VOLUME, {"DataRole": ["Image", "Gfactor"]}),
        image(VOLUME, {"DataRole": "STD_MAP"}),
    ]
    odd_header = struct.pack("<HI", 3, 9) + b"not XML\0\0"
    assert untouched(exam(gateway, ConfigText("<a/>"), odd_header, "hello", *sent), sent)
    assert exam(gateway) == [] and fake.calls == 0


def test_parameters_and_further_series(start, fake):
    gateway = start("--set", "strength=0.25", "--set", "sigma=9", "--set", "noise=rician")
    text = parameters(sendOriginal="True", sendnoisemap=True, sigma="2.5", strength="7", other=[1])
    sent = slices(VOLUME, image_series_index=3)
    warning, *replies = exam(gateway, header(StillvoxMask="auto", sigma=4), text, *sent)
    assert warning.startswith("WARNING") and "strength cannot be '7'" in warning
    job = fake.jobs[0].header
    assert (job.strength, job.sigma, job.noise_model, job.mask_mode) == (0.25, 2.5, 2, 2)
    series = {n: [r for r in replies if r.image_series_index == n] for n in (3, 1003, 2003)}
    assert is_denoised(series[3])
    assert np.array_equal(stacked(series[1003])[..., 0], VOLUME)
    assert np.array_equal(stacked(series[2003])[..., 0], np.full(VOLUME.shape, SIGMA))
    assert "ImageProcessingHistory" not in series[1003][0].meta
    assert series[2003][0].meta["DataRole"] == "STD_MAP"


@pytest.mark.parametrize(
    ("dtype", "given", "meta", "wanted"),
    [
        ("u2", [0, 4000], {}, [0, 4095]),
        ("i2", [0, 4000], {}, [0, 4095]),
        ("i2", [-2000, 2000], {}, [-2048, 2047]),
        ("u2", [0, 4000], {"BitsStored": 16}, [0, 6001]),
        ("u2", [0, 1000], {"BitsStored": 10}, [0, 1023]),
        ("u2", [0, 60000], {}, [0, 65535]),
    ],
)
def test_16_bit_pixels_stay_within_bits_stored(gateway, dtype, given, meta, wanted):
    (reply,) = exam(gateway, image(np.array(given, dtype), meta))
    assert reply.data.ravel().tolist() == wanted


@pytest.mark.parametrize("fault", ["unreachable", "refuses", "truncates", "hangs"])
def test_originals_return_when_the_server_fails(start, fake, nobody, fault):
    released = threading.Event()
    if fault == "refuses":
        fake.before = refuse("INVALID_ARGUMENT", f"no model {PATIENT}")
    elif fault == "truncates":
        fake.tamper = lambda response: response.ClearField("summary")
    elif fault == "hangs":
        fake.before = lambda number, context: released.wait(PATIENCE)
    timeout = 0.1 if fault == "hangs" else PATIENCE
    server = nobody if fault == "unreachable" else fake.address
    gateway = start("--volume-timeout", timeout, server=server)
    sent = slices(VOLUME)
    warning, *replies = exam(gateway, parameters(sendoriginal=1, sendnoisemap=1), *sent)
    assert warning.startswith("WARNING") and "NOT denoised" in warning
    assert untouched(replies, sent)
    assert untouched(exam(gateway, parameters(sendwarnings=0), *sent), sent)
    assert gateway.log().count("NOT denoised") == 2
    released.set()


def test_an_exam_recovers_with_the_server(gateway, fake):
    fake.before = refuse("UNAVAILABLE")
    with Scanner(gateway) as scanner:
        scanner.send(image(VOLUME))
        assert "NOT denoised" in next(scanner.replies)
        fake.before = None
        scanner.send(image(VOLUME))
        assert is_denoised(scanner.finish()[1:])


def image_start(data_type=5, extent=2, attributes=0):
    head = ismrmrd.ImageHeader(data_type=data_type, channels=extent, matrix_size=(extent,) * 3)
    return struct.pack("<H", 1022) + bytes(head) + struct.pack("<Q", attributes)


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (b"GET / HTTP/1.1\r\n" + bytes(20_000_000), "unknown message id 17735"),
        (image_start(data_type=9), "data type 9"),
        (image_start(extent=1000), "--connection-memory"),
        (image_start(extent=65535), "impossible size"),
        (image_start(attributes=2**64 - 1), "bytes of attributes"),
        (struct.pack("<HI", 3, 2**32 - 1), "4294967295 bytes of text"),
        (struct.pack("<4H2Q", 1030, 5, 0, 2, 2**63, 2), "impossible size"),
        (image_start() + bytes(5), "ends inside a message"),
        (b"", "no close message"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_damage_ends_only_its_own_connection_and_loses_no_image(gateway, damage, words):
    with Scanner(gateway) as other, Scanner(gateway) as scanner:
        other.send(*slices(VOLUME))
        scanner.send(*slices(VOLUME), damage)
        if "ends inside" in words or not damage:
            scanner.socket.shutdown(socket.SHUT_WR)
        *replies, error = scanner.replies
        assert is_denoised(replies)
        assert error.startswith("ERROR") and words in error
        assert is_denoised(other.finish())


def test_connections_run_at_once_up_to_the_limit(start, fake):
    gateway = start("--max-connections", 3)
    together = threading.Barrier(4)
    fake.before = lambda number, context: [together.wait(PATIENCE) for _ in range(2)]
    with ThreadPoolExecutor(3) as pool:
        exams = [pool.submit(exam, gateway, *slices(VOLUME + i)) for i in range(3)]
        together.wait(PATIENCE)
        (error,) = exam(gateway, *slices(VOLUME))
        together.wait(PATIENCE)
        assert all(is_denoised(e.result(), VOLUME + i) for i, e in enumerate(exams))
    assert error.startswith("ERROR") and "--max-connections" in error


def test_back_to_back_exams_fit_a_limit_of_one(start):
    gateway = start("--max-connections", 1)
    sent = [image(VOLUME, image_type=2)]
    with contextlib.ExitStack() as slow_to_hang_up:
        for _ in range(8):
            socket.create_connection(("127.0.0.1", gateway.port)).close()
            assert untouched(exam(gateway, *sent), sent)
            scanner = slow_to_hang_up.enter_context(Scanner(gateway))
            scanner.send(*sent)
            assert untouched(scanner.finish(), sent)


def test_an_exam_larger_than_the_memory_limit_loses_nothing(start):
    gateway = start("--connection-memory", 2)
    volume = noise(32, 32, 16)
    sent = [s for repetition in range(30) for s in slices(volume, repetition=repetition)]
    with Scanner(gateway) as scanner, ThreadPoolExecutor(1) as pool:
        reading = pool.submit(list, scanner.replies)
        scanner.socket.sendall(b"".join(b"\xfe\x03" + s.to_bytes() for s in sent) + b"\x04\x00")
        warning, *replies = reading.result()
    assert "--connection-memory is full" in warning
    assert all(is_denoised(replies[i : i + 16], volume) for i in range(0, len(sent), 16))


def test_a_scanner_that_vanishes_or_idles_frees_its_place(start):
    gateway = start("--max-connections", 1, "--idle-timeout", 0.05)
    with Scanner(gateway) as idle:
        (error,) = idle.replies
    assert "sent nothing for 50ms" in error

    gateway = start("--max-connections", 1)
    with Scanner(gateway) as vanishing:
        vanishing.send(image(noise(128, 128, 128)), *slices(VOLUME))

    def images():
        return [reply for reply in exam(gateway, *slices(VOLUME)) if not isinstance(reply, str)]

    assert is_denoised(eventually(images))


@pytest.mark.parametrize("finishes", [True, False])
def test_sigterm_loses_no_image(start, finishes):
    gateway = start("--drain-timeout", PATIENCE if finishes else 0.001)
    sent = slices(VOLUME)
    with Scanner(gateway) as scanner:
        scanner.send(*sent, noise(1))
        next(scanner.replies)
        gateway.send_signal(signal.SIGTERM)
        eventually(lambda: "stopping" in gateway.log())
        if finishes:
            assert is_denoised(scanner.finish())
        else:
            _, *replies, error = scanner.replies
            assert untouched(replies, sent) and "shutting down" in error
    assert gateway.wait(PATIENCE) == 0


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--server gpu.invalid:50051", "unencrypted"),
        ("--set strenght=1", "strenght=1"),
        ("--listen 9002", "HOST:PORT"),
        ("--tls-ca none.pem", "cannot read the CA file none.pem"),
    ],
)
def test_bad_settings_stop_it_at_once(bin_dir, flags, words):
    command = [bin_dir / "stillvox-mrd", *flags.split()]
    done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
    assert done.returncode != 0 and words in done.stderr
