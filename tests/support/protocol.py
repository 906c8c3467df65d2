"""A client that sends whatever a test wants, in any order, with no checks and no retries."""

import queue
from dataclasses import dataclass, field

import grpc
import numpy as np
import xxhash
from support.server_process import PATIENCE

from stillvox._wire import SERVICE, message_class

Request = message_class("DenoiseRequest")
Response = message_class("DenoiseResponse")
Code = grpc.StatusCode
DTYPES = {1: "int16", 2: "uint16", 3: "float16", 4: "float32", 5: "complex64"}
TYPE_NUMBERS = {name: number for number, name in DTYPES.items()}
SIGMA_MAP, MASK, G_FACTOR = 2, 3, 4
GAUSSIAN, RICIAN = 1, 2
SERVING, NOT_SERVING = b"\x08\x01", b"\x08\x02"


def noisy(*shape, seed=0):
    """Positive float32 voxels, indexed [frame][channel][z][y][x]."""
    return 1000 + 200 * np.random.default_rng(seed).random(shape, dtype=np.float32)


def header(image, **fields):
    shape = dict(zip(["x", "y", "z", "channels", "frames"], image.shape[::-1], strict=False))
    return Request(header={"shape": shape, "voxel_type": TYPE_NUMBERS[image.dtype.name], **fields})


def chunks(array, size=1 << 20, which=0):
    data = array.tobytes()
    starts = range(0, len(data), size)
    return [Request(chunk={"input": which, "data": data[at : at + size]}) for at in starts]


@dataclass
class Answer:
    code: grpc.StatusCode = None
    message: str = ""
    metadata: dict = field(default_factory=dict)
    accepted: object = None
    summary: object = None
    progress: list = field(default_factory=list)
    data: dict = field(default_factory=dict)

    def output(self, index=0):
        """A verified map, with five axes."""
        assert self.code == Code.OK, self.message
        info, data = self.accepted.outputs[index], self.data[index]
        assert xxhash.xxh3_64_intdigest(data) == self.summary.checksums[index]
        s = info.shape
        voxels = np.frombuffer(data, DTYPES[info.voxel_type])
        return voxels.reshape(s.frames, s.channels, s.z, s.y, s.x)

    def same_bits(self, array, index=0):
        return self.output(index).tobytes() == array.tobytes()


class Stream:
    """One call. It reads only when it is told to."""

    def __init__(self, channel, messages=None, timeout=PATIENCE, metadata=None):
        method = channel.stream_stream(
            f"/{SERVICE}/Denoise",
            lambda message: message if isinstance(message, bytes) else message.SerializeToString(),
            Response.FromString,
        )
        self._outbox = queue.SimpleQueue()
        messages = iter(self._outbox.get, None) if messages is None else iter(messages)
        self.call = method(messages, timeout=timeout, metadata=metadata)
        self.call.add_callback(self.close)
        self.answer = Answer()

    def send(self, *messages):
        for message in messages:
            self._outbox.put(message)
        return self

    def close(self):
        self._outbox.put(None)
        return self

    def read(self, until=lambda _: False):
        """Reads until the condition holds or the call ends."""
        answer = self.answer
        while answer.code is None and not until(answer):
            try:
                response = next(self.call)
            except (StopIteration, grpc.RpcError):
                answer.code, answer.message = self.call.code(), self.call.details()
                answer.metadata = dict(self.call.trailing_metadata() or ())
                break
            kind = response.WhichOneof("payload")
            if kind == "chunk":
                answer.data.setdefault(response.chunk.output, bytearray()).extend(
                    response.chunk.data
                )
            elif kind == "progress":
                answer.progress.append(response.progress.tiles_done)
            else:
                setattr(answer, kind, getattr(response, kind))
        return answer

    def await_acceptance(self):
        assert self.read(lambda answer: answer.accepted).accepted, self.answer.message
        return self


class Connection:
    """A connection of its own to a server on loopback."""

    def __init__(self, address, credentials=None, options=()):
        options = [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0), *options]
        options.append(("grpc.enable_retries", 0))
        if credentials:
            self.channel = grpc.secure_channel(address, credentials, options)
        else:
            self.channel = grpc.insecure_channel(address, options)

    def open(self, *messages, **options):
        return Stream(self.channel, **options).send(*messages)

    def run(self, messages, **options):
        return Stream(self.channel, messages, **options).read()

    def denoise(self, image, *inputs, metadata=None, **fields):
        return self.run([header(image, **fields), *inputs, *chunks(image)], metadata=metadata)

    def models(self, metadata=None):
        method = self.channel.unary_unary(f"/{SERVICE}/ListModels")
        reply = method(b"", timeout=PATIENCE, metadata=metadata)
        return message_class("ListModelsResponse").FromString(reply).models

    def health(self, service=SERVICE):
        method = self.channel.unary_unary("/grpc.health.v1.Health/Check")
        return method(_health_request(service), timeout=PATIENCE)

    def watch_health(self):
        method = self.channel.unary_stream("/grpc.health.v1.Health/Watch")
        return method(_health_request(SERVICE), timeout=PATIENCE)


def _health_request(service):
    return bytes([10, len(service)]) + service.encode()


def assert_recovered(server, connection=None):
    """After any fault: nothing is held, and a fresh job gets the identity model's answer."""
    server.wait_until_idle()
    image = noisy(9, 40, 100)
    assert (connection or Connection(server.address)).denoise(image).same_bits(image)
