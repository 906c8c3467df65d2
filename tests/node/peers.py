"""A scanner and an archive, both pynetdicom on loopback, and the series that they handle."""

import contextlib
import copy
import socket
import socketserver
import threading

import numpy as np
from pydicom import Dataset, uid
from pydicom.dataset import FileMetaDataset
from pynetdicom import AE, evt
from support.server_process import PATIENCE, eventually

EXPLICIT, IMPLICIT = uid.ExplicitVRLittleEndian, uid.ImplicitVRLittleEndian
# Every name, number and UID of a made series has one of these.
PRIVATE = ["Secret", "1.2.999.4711"]


def new_uid():
    return uid.generate_uid(PRIVATE[1] + ".")


def series(slices=4, size=16, **attributes):
    """Classic MR slices, from the lowest up."""
    first = Dataset()
    first.file_meta = FileMetaDataset()
    first.file_meta.TransferSyntaxUID = EXPLICIT
    first.update(
        {
            "SOPClassUID": uid.MRImageStorage,
            "Modality": "MR",
            "ImageType": ["ORIGINAL", "PRIMARY", "M", "ND"],
            "PatientName": "Secret^Name",
            "PatientID": "Secret1",
            "SeriesDescription": "t1 Secret",
            "SeriesNumber": 3,
            "StudyInstanceUID": new_uid(),
            "SeriesInstanceUID": new_uid(),
            "FrameOfReferenceUID": new_uid(),
            "ImageOrientationPatient": [1, 0, 0, 0, 1, 0],
            "PixelSpacing": [1, 1],
            "SliceThickness": 2,
            "SpacingBetweenSlices": 2,
            "EchoTime": 5,
            **attributes,
        }
    )
    images = []
    random = np.random.default_rng(slices)
    for index in range(slices):
        image = copy.deepcopy(first)
        pixels = random.integers(100, 1000, (size, size), np.uint16)
        image.set_pixel_data(pixels, "MONOCHROME2", 12, generate_instance_uid=False)
        image.SOPInstanceUID = new_uid()
        image.InstanceNumber = index + 1
        image.ImagePositionPatient = [0, 0, 2 * index]
        images.append(image)
    return images


def values(image):
    return image.pixel_array * image.get("RescaleSlope", 1) + image.get("RescaleIntercept", 0)


def source_of(result):
    return result.SourceImageSequence[0].ReferencedSOPInstanceUID


def _hurry(event):
    event.assoc.dul.socket.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)


@contextlib.contextmanager
def associate(port, images=(), title="SCANNER", host="127.0.0.1", ae=None, **options):
    """An association that offers verification, and each image's class in its own syntax."""
    ae = ae or AE()
    ae.ae_title = title
    ae.acse_timeout = ae.dimse_timeout = ae.network_timeout = PATIENCE
    ae.add_requested_context("1.2.840.10008.1.1")
    for context in {(image.SOPClassUID, image.file_meta.TransferSyntaxUID) for image in images}:
        ae.add_requested_context(*context)
    options.setdefault("bind_address", (host, 0))
    association = ae.associate(host, port, evt_handlers=[(evt.EVT_CONN_OPEN, _hurry)], **options)
    try:
        yield association
    finally:
        association.release()


def store(port, images, **options):
    """The status of each image; None where there was no answer."""
    with associate(port, images, **options) as association:
        return [association.send_c_store(image).get("Status") for image in images]


def echoes(port, **options):
    with associate(port, **options) as association:
        return association.is_established and association.send_c_echo().get("Status") == 0


class Archive:
    """Keeps its port while it is down. `answer(image)` gives the status; only success stores."""

    def __init__(self):
        self.offered, self.stored = [], []
        self.answer = lambda image: 0
        self._server = None
        self._reserved = socket.socket()
        self._reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._reserved.bind(("127.0.0.1", 0))
        self.port = self._reserved.getsockname()[1]

    def start(self, syntaxes=(EXPLICIT, IMPLICIT), tls=None):
        self.stop()
        ae = AE("PACS")
        ae.require_called_aet = True
        for sop_class in (uid.MRImageStorage, uid.EnhancedMRImageStorage):
            ae.add_supported_context(sop_class, list(syntaxes))
        handlers = [(evt.EVT_C_STORE, self._store), (evt.EVT_CONN_OPEN, _hurry)]
        self._server = ae.make_server(
            ("127.0.0.1", self.port), ssl_context=tls, evt_handlers=handlers
        )
        # pynetdicom's own thread takes half a second to stop, and collects garbage meanwhile.
        self._server.service_actions = lambda: None
        threading.Thread(target=self._server.serve_forever, args=[0.02]).start()

    def _store(self, event):
        image = event.dataset
        image.file_meta = event.file_meta
        self.offered.append(image)
        status = self.answer(image)
        if status == 0:
            self.stored.append(image)
        return status

    def stop(self):
        if self._server:
            socketserver.BaseServer.shutdown(self._server)
            self._server.server_close()
        self._server = None

    def close(self):
        self.stop()
        self._reserved.close()

    def assert_has_results(self, images):
        """Each image has its result, under one UID, and all are in one new series."""
        wanted = {image.SOPInstanceUID: image for image in images}
        eventually(lambda: wanted.keys() <= set(map(source_of, self.stored)))
        results = [each for each in self.offered if source_of(each) in wanted]
        assert len({result.SOPInstanceUID for result in results} - wanted.keys()) == len(wanted)
        (series_uid,) = {result.SeriesInstanceUID for result in results}
        assert series_uid != images[0].SeriesInstanceUID
        for result in results:
            source = wanted[source_of(result)]
            assert result.PatientName == source.PatientName
            assert result.ImagePositionPatient == source.ImagePositionPatient
            np.testing.assert_allclose(values(result), denoised(values(source)), atol=0.51)


def denoised(image):
    """What the tests' server makes of an image."""
    return image * np.float32(0.5)
