"""A server whose "denoising" is plain arithmetic, so that tests know every voxel to expect."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import grpc
import numpy as np
import xxhash

from stillvox import _wire
from stillvox._arrays import VOXEL_TYPES

Request = _wire.message_class("DenoiseRequest")
Response = _wire.message_class("DenoiseResponse")
Models = _wire.message_class("ListModelsResponse")
SIGMA = 3.0
JOINT, JOINT_IF_SUPPORTED = 1, 2
CONTROLS = {"volume_sigmas": 1, "coils": 2, "g_factor": 3, "sigma_scale": 4, "frame_mode": 5}


def expected(image, gain=1.5):
    """What comes back for an array indexed [x, y, z, ...]. No two positions are treated alike."""
    image = np.asarray(image)
    image = image.astype(np.complex64 if np.iscomplexobj(image) else np.float32)
    grids = np.indices(image.shape, np.float32, sparse=True)
    return image * np.float32(gain) + sum(w * g for w, g in zip((1, 2, 4), grids, strict=False))


@dataclass
class Received:
    """A job's arrays, indexed [x, y, z, channel, frame]."""

    header: object
    image: np.ndarray
    sigma_map: np.ndarray
    mask: np.ndarray
    g_factor: np.ndarray
    metadata: dict


@dataclass
class FakeServer:
    """`before(number, context)` and `tamper(response)` let a test make it misbehave."""

    before: object = None
    tamper: object = None
    gain: float = 1.5
    joins_frames: bool = False
    says_estimated: bool = False
    # In place of `expected`: a function of the image, indexed [x, y, z, channel, frame].
    compute: object = None
    jobs: list = field(default_factory=list)
    calls: int = 0

    def __enter__(self):
        self._lock = threading.Lock()
        methods = {
            "Denoise": grpc.stream_stream_rpc_method_handler(
                self._denoise, Request.FromString, self._serialise
            ),
            "ListModels": grpc.unary_unary_rpc_method_handler(self._list_models),
        }
        handler = grpc.method_handlers_generic_handler(_wire.SERVICE, methods)
        self._server = grpc.server(
            ThreadPoolExecutor(8), [handler], options=[("grpc.so_reuseport", 0)]
        )
        self.address = f"127.0.0.1:{self._server.add_insecure_port('127.0.0.1:0')}"
        self._server.start()
        return self

    def __exit__(self, *exception):
        self._server.stop(0).wait()

    def _serialise(self, response):
        if self.tamper:
            self.tamper(response)
        return response.SerializeToString()

    @staticmethod
    def _list_models(request, context):
        outputs = ["denoised", "residual", "sigma"]
        models = [
            {"name": "fake", "is_default": True, "input_channels": 1},
            {"name": "pairs", "input_channels": 2},
        ]
        return Models(
            models=[{**m, "version": 1, "outputs": outputs} for m in models]
        ).SerializeToString()

    def _denoise(self, requests, context):
        with self._lock:
            self.calls += 1
            number = self.calls
        header = next(requests).header
        if self.before:
            self.before(number, context)
        dtype = VOXEL_TYPES[header.voxel_type]
        names = [output.name for output in header.outputs] or ["denoised"]
        types = [5 if dtype.kind == "c" and name != "sigma" else 4 for name in names]
        infos = [
            {"name": name, "shape": header.shape, "voxel_type": kind}
            for name, kind in zip(names, types, strict=True)
        ]
        accepted = {"request_id": f"job{number}", "outputs": infos, "tiles": 2}
        is_set = {field.name for field, _ in header.ListFields()}
        controls = [number for name, number in CONTROLS.items() if name in is_set]
        if header.frame_mode == JOINT_IF_SUPPORTED and not self.joins_frames:
            controls.remove(CONTROLS["frame_mode"])
        yield Response(accepted={**accepted, "controls": controls})

        data, trailer = {number: bytearray() for number in (1, 2, 3, 4)}, None
        for request in requests:
            if request.HasField("trailer"):
                trailer = request.trailer
            else:
                data[request.chunk.input] += request.chunk.data
        if trailer is None:
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, "short upload")
        sums = trailer.image_checksum, trailer.sigma_map_checksum, trailer.mask_checksum
        sums += (trailer.g_factor_checksum,)
        assert sums == tuple(xxhash.xxh3_64_intdigest(d) if d else 0 for d in data.values())
        volume = header.shape.x, header.shape.y, header.shape.z
        shape = (*volume, header.shape.channels, header.shape.frames)
        image = np.frombuffer(data[1], dtype).reshape(shape, order="F")
        sigma_map, mask, g_factor = (
            np.frombuffer(data[i], kind).reshape((*volume, -1), order="F")
            for i, kind in ((2, "f4"), (3, "u1"), (4, "f4"))
        )
        metadata = dict(context.invocation_metadata())
        self.jobs.append(Received(header, image, sigma_map, mask, g_factor, metadata))
        yield Response(progress={"tiles_done": 1, "tiles": 2})

        with np.errstate(all="ignore"):
            denoised = self.compute(image) if self.compute else expected(image, self.gain)
            maps = {"denoised": denoised, "sigma": np.full(shape, SIGMA, "f4")}
            maps["residual"] = image - maps["denoised"]
        payloads = [maps[name].tobytes("F") for name in names]
        for index, payload in enumerate(payloads):
            for start in range(0, len(payload), 999_999):
                yield Response(chunk={"output": index, "data": payload[start : start + 999_999]})
        yield Response(
            summary={
                "checksums": [xxhash.xxh3_64_intdigest(payload) for payload in payloads],
                "model": "fake",
                "model_version": 1,
                "sigma": header.sigma or SIGMA,
                "sigma_estimated": self.says_estimated and not header.sigma,
                "noise_model": 1,
                "non_finite_voxels": np.count_nonzero(~np.isfinite(image)),
            }
        )


def forget_controls(response):
    """A `tamper` that confirms no control, like a server that drops the fields it does not know."""
    if response.HasField("accepted"):
        response.accepted.ClearField("controls")


def refuse(code, message="refused", hint=None, times=10**9):
    """A `before` that turns down the first jobs."""

    def before(number, context):
        if number <= times:
            if hint is not None:
                context.set_trailing_metadata([("grpc-retry-pushback-ms", str(hint))])
            context.abort(grpc.StatusCode[code], message)

    return before
