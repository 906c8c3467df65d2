"""A gateway process, and a scanner that talks to it with the ismrmrd package."""

import contextlib
import socket
import subprocess
import tempfile

import ismrmrd
import numpy as np
from ismrmrd.image import dtype_mapping, inverse_dtype_mapping
from ismrmrd.serialization import ConfigFile, ProtocolDeserializer, ProtocolSerializer
from support.server_process import PATIENCE

PATIENT = "PATIENT-NAME-MARKER"

# The package takes MRD's 32-bit integer for NumPy's default one, which has 64 bits.
dtype_mapping[ismrmrd.DATATYPE_INT] = np.dtype("int32")
inverse_dtype_mapping[np.dtype("int32")] = ismrmrd.DATATYPE_INT


@contextlib.contextmanager
def run_gateway(bin_dir, *flags):
    command = [bin_dir / "stillvox-mrd", "--listen", "127.0.0.1:0", *map(str, flags)]
    with (
        tempfile.NamedTemporaryFile("r") as log,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True) as process,
    ):
        try:
            process.port = int(process.stdout.readline().rsplit(":", 1)[1])
            process.log = lambda: log.seek(0) or log.read()
            yield process
            assert process.poll() in (None, 0), process.log()
            assert PATIENT not in process.log()
        finally:
            process.kill()


def header(slices=None, partitions=1, **parameters):
    xsd = ismrmrd.xsd
    space = xsd.encodingSpaceType(
        matrixSize=xsd.matrixSizeType(x=8, y=8, z=partitions),
        fieldOfView_mm=xsd.fieldOfViewMm(x=1, y=1, z=1),
    )
    limit = slices and xsd.limitType(minimum=0, maximum=slices - 1, center=0)
    encoding = xsd.encodingType(
        encodedSpace=space,
        reconSpace=space,
        encodingLimits=xsd.encodingLimitsType(slice=limit),
        trajectory=xsd.trajectoryType.CARTESIAN,
    )
    values = [xsd.userParameterStringType(name=k, value=str(v)) for k, v in parameters.items()]
    return xsd.ismrmrdHeader(
        subjectInformation=xsd.subjectInformationType(patientName=PATIENT),
        experimentalConditions=xsd.experimentalConditionsType(H1resonanceFrequency_Hz=1),
        encoding=[encoding],
        userParameters=xsd.userParametersType(userParameterString=values),
    )


def image(pixels, meta=None, **fields):
    """`pixels` is indexed [x, y, z, channel]."""
    made = ismrmrd.Image.from_array(pixels.T, **{"slice_dir": (0, 0, 1), **fields})
    made.meta = ismrmrd.Meta({"PatientName": PATIENT, **(meta or {})})
    return made


def slices(volume, **fields):
    """Positions run against the slice numbers, so that only the right order gives the volume."""
    depth = volume.shape[2]
    return [
        image(
            volume[:, :, z : z + 1], **{"position": (5, 5, 2 * z), "slice": depth - 1 - z, **fields}
        )
        for z in range(depth)
    ]


def untouched(replies, sent):
    """Whether all came back as sent, but for the flag that keeps an image from being turned."""

    def parts(message, **flag):
        if isinstance(message, ismrmrd.Image):
            return message.to_bytes()[:194], {**message.meta, **flag}, message.data.tobytes()
        return message.to_bytes() if hasattr(message, "to_bytes") else message.tobytes()

    return [*map(parts, replies)] == [parts(each, Keep_image_geometry="1") for each in sent]


class Scanner:
    def __init__(self, gateway):
        self.socket = socket.create_connection(("127.0.0.1", gateway.port), PATIENCE)
        self._stream = self.socket.makefile("rwb")
        self.replies = ProtocolDeserializer(self._stream).deserialize()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._stream.close()
        self.socket.close()

    def send(self, *messages):
        for message in messages:
            if isinstance(message, bytes):
                self._stream.write(message)
            else:
                ProtocolSerializer(self._stream).serialize(message)
        self._stream.flush()

    def finish(self):
        """Sends the close, and returns everything up to the gateway's."""
        ProtocolSerializer(self._stream).close()
        return list(self.replies)


def exam(gateway, *messages):
    """Writes everything before it reads anything."""
    with Scanner(gateway) as scanner:
        scanner.send(ConfigFile("stillvox"), *messages)
        return scanner.finish()
