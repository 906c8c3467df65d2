"""The server that a careful user would write: grpcio around torch.compile of the same model.

It takes a float32 volume whole, so it computes no overlap and blends nothing. Messages bypass
Protobuf where they hold voxels, buffers are pinned, and copies run beside other jobs' computing.
"""

import ctypes
from concurrent.futures import ThreadPoolExecutor

import grpc
import torch
import xxhash
from architectures import denoise, load_model, unets_of
from device import compiled, compute_type
from peers import stock_unet

from stillvox import _wire

Request, Response = map(_wire.message_class, ["DenoiseRequest", "DenoiseResponse"])
THREADS = 16


def _keep_freed_memory():
    """M_MMAP_THRESHOLD, M_TRIM_THRESHOLD and M_TOP_PAD, as our server sets them."""
    for option, value in (-3, 32 << 20), (-1, 1 << 30), (-2, 64 << 20):
        ctypes.CDLL(None).mallopt(option, value)


def _after_varint(message, start):
    while message[start] & 0x80:
        start += 1
    return start + 1


def _chunk_data(message):
    """A chunk is its tag and length, the input's tag and number, and the data's tag and length."""
    if message[0] != _wire._REQUEST_CHUNK:
        return None
    return memoryview(message)[_after_varint(message, _after_varint(message, 1) + 3) :]


def _output_chunk(data):
    fields = _wire.varints(_wire._DATA, len(data))
    return b"".join((_wire.varints(_wire._RESPONSE_CHUNK, len(fields) + len(data)), fields, data))


class PythonServer:
    def __init__(self, setting):
        _keep_freed_memory()
        torch.set_float32_matmul_precision("high")
        self.device = setting.device
        model = load_model(setting.model).to(self.device).requires_grad_(False)
        for network in unets_of(model):
            network.forward = stock_unet(network, [setting.cube], compute_type(self.device))
        self.denoise = torch.no_grad()(compiled(lambda image: denoise(model, image), self.device))
        self.denoise(torch.rand(1, 1, *setting.cube, device=self.device))
        torch.cuda.empty_cache()

    def listen(self):
        """Returns the address."""
        torch.backends.cudnn.benchmark = True
        self.device_thread = ThreadPoolExecutor(1)
        self.server = grpc.server(ThreadPoolExecutor(THREADS))
        methods = {"Denoise": grpc.stream_stream_rpc_method_handler(self._job)}
        self.server.add_generic_rpc_handlers(
            [grpc.method_handlers_generic_handler(_wire.SERVICE, methods)]
        )
        port = self.server.add_insecure_port("127.0.0.1:0")
        self.server.start()
        return f"127.0.0.1:{port}"

    def _compute(self, host):
        if self.device == "cpu":
            host.copy_(self.denoise(host))
            return
        with torch.cuda.stream(torch.cuda.Stream()):
            image = host.to(self.device)
            result, done = self.device_thread.submit(
                lambda: (self.denoise(image), torch.cuda.current_stream().record_event())
            ).result()
            done.wait()
            host.copy_(result)

    def _job(self, messages, _):
        header = Request.FromString(next(messages)).header
        output = {"shape": header.shape, "voxel_type": header.voxel_type}
        yield Response(accepted={"outputs": [output]}).SerializeToString()

        extent = header.shape.z, header.shape.y, header.shape.x
        host = torch.empty(1, 1, *extent, pin_memory=self.device != "cpu")
        voxels, received = memoryview(host.numpy()).cast("B"), 0
        for message in messages:
            if (data := _chunk_data(message)) is not None:
                voxels[received : received + len(data)] = data
                received += len(data)
        self._compute(host)

        checksum = xxhash.xxh3_64()
        for start in range(0, received, _wire.CHUNK_BYTES):
            data = voxels[start : start + _wire.CHUNK_BYTES]
            checksum.update(data)
            yield _output_chunk(data)
        yield Response(summary={"checksums": [checksum.intdigest()]}).SerializeToString()
