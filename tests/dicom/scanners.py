"""Makes DICOM series as scanners lay them out. Arrays are indexed [slice, row, column]."""

import struct
from itertools import count

import numpy as np
from pydicom import Dataset, config, dcmread
from pydicom.dataset import FileMetaDataset
from pydicom.uid import (
    EnhancedMRImageStorage,
    ExplicitVRLittleEndian,
    MRImageStorage,
)

config.settings.writing_validation_mode = config.IGNORE
config.settings.reading_validation_mode = config.IGNORE

AXIAL = (1, 0, 0, 0, 1, 0)
CORONAL = (1, 0, 0, 0, 0, -1)
SAGITTAL = (0, 1, 0, 0, 0, -1)
SPACING = 2.5
_numbers = count(1)


def new_uid():
    return f"2.25.{next(_numbers)}"


def voxels(*shape, seed=0):
    """Slices of 12 rows and 16 columns."""
    return np.random.default_rng(seed).integers(200, 1000, (*shape, 12, 16)).astype(np.uint16)


def item(**attributes):
    return update(Dataset(), **attributes)


def update(dataset, **attributes):
    """None removes an attribute."""
    for name, value in attributes.items():
        if value is None:
            dataset.pop(name, None)
        else:
            setattr(dataset, name, value)
    return dataset


def private(dataset, group, creator, element, vr, value):
    usual = 0x14 if creator.endswith("005") else 0x10
    dataset.add_new((group, usual), "LO", creator)
    dataset.add_new((group, usual << 8 | element), vr, value)


def position(index, orientation=AXIAL):
    normal = np.cross(orientation[:3], orientation[3:])
    return [round(float(v), 4) for v in (-20, -15, 5) + SPACING * index * normal]


def image(pixels, series=1, **attributes):
    """A classic MR image in which dciodvfy finds no error."""
    dataset = item(
        ImageType=["ORIGINAL", "PRIMARY", "M", "ND"],
        SOPClassUID=MRImageStorage,
        SOPInstanceUID=new_uid(),
        StudyDate="20200101",
        StudyTime="120000",
        AccessionNumber="",
        Modality="MR",
        Manufacturer="SIEMENS",
        ReferringPhysicianName="",
        SeriesDescription="scan",
        ProtocolName="scan",
        PatientName="Phantom^Test",
        PatientID="P1",
        PatientBirthDate="",
        PatientSex="",
        BodyPartExamined="BRAIN",
        ScanningSequence="GR",
        SequenceVariant="NONE",
        ScanOptions="",
        MRAcquisitionType="2D",
        SliceThickness=2,
        RepetitionTime=1000,
        EchoTime=5,
        EchoTrainLength=1,
        SpacingBetweenSlices=SPACING,
        PatientPosition="HFS",
        StudyInstanceUID="2.25.9000001",
        SeriesInstanceUID=f"2.25.8000{series}",
        StudyID="1",
        SeriesNumber=series,
        InstanceNumber=1,
        ImagePositionPatient=position(0),
        ImageOrientationPatient=list(AXIAL),
        FrameOfReferenceUID="2.25.9000002",
        PositionReferenceIndicator="",
        SamplesPerPixel=1,
        PhotometricInterpretation="MONOCHROME2",
        Rows=pixels.shape[-2],
        Columns=pixels.shape[-1],
        PixelSpacing=[1.5, 1.25],
        BitsAllocated=8 * pixels.itemsize,
        BitsStored=min(12, 8 * pixels.itemsize),
        HighBit=min(12, 8 * pixels.itemsize) - 1,
        PixelRepresentation=int(pixels.dtype.kind == "i"),
    )
    dataset.add_new("PixelData", "OW" if pixels.itemsize > 1 else "OB", pixels.tobytes())
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
    return update(dataset, **attributes)


def classic(volume, orientation=AXIAL, first=1, places=None, **attributes):
    """A file for each slice. `places` are in units of the spacing."""
    images = []
    for index, pixels in enumerate(volume):
        place = index if places is None else places[index]
        own = {
            "InstanceNumber": first + index,
            "ImagePositionPatient": position(place, orientation),
            "ImageOrientationPatient": list(orientation),
        }
        images.append(image(pixels, **{**own, **attributes}))
    return images


def classic_series(volumes, each=lambda index: {"AcquisitionNumber": index + 1}, **attributes):
    """`each(index)` gives the attributes of a volume."""
    return [
        dataset
        for index, volume in enumerate(volumes)
        for dataset in classic(volume, first=1 + index * len(volume), **attributes, **each(index))
    ]


def tile(volume, across, down):
    tiles = np.zeros((down * across, *volume.shape[1:]), volume.dtype)
    tiles[: len(volume)] = volume
    return np.block([list(row) for row in tiles.reshape(down, across, *volume.shape[1:])])


def csa_header(**fields):
    header = struct.pack("<4s4sII", b"SV10", b"\4\3\2\1", len(fields), 77)
    for name, values in fields.items():
        header += struct.pack("<64sI4sIII", name.encode(), len(values), b"IS", 6, len(values), 77)
        for value in values:
            text = f"{value}\0".encode()
            header += struct.pack("<4I", len(text), len(text), 77, len(text))
            header += text + bytes(-len(text) % 4)
    return header


def mosaic(volume, number=1, csa=None, **attributes):
    side = int(np.ceil(np.sqrt(len(volume))))
    own = {
        "ImageType": ["ORIGINAL", "PRIMARY", "M", "ND", "MOSAIC"],
        "InstanceNumber": number,
        "AcquisitionNumber": number,
    }
    dataset = image(tile(volume, side, side), **{**own, **attributes})
    fields = {"SliceNormalVector": [0, 0, 1], "NumberOfImagesInMosaic": [len(volume)]}
    header = csa_header(**{**fields, **(csa or {})})
    private(dataset, 0x29, "SIEMENS CSA HEADER", 0x10, "OB", header)
    return dataset


def grid(volume, number=1, places=None):
    across = int(np.ceil(np.sqrt(len(volume))))
    dataset = image(
        tile(volume, across, -(-len(volume) // across)),
        Manufacturer="UIH",
        ImageType=["ORIGINAL", "PRIMARY", "M", "VFRAME"],
        InstanceNumber=number,
        ImagePositionPatient=None,
    )
    tiles = [item(ImagePositionPatient=position(i)) for i in places or range(len(volume))]
    private(dataset, 0x65, "Image Private Header", 0x50, "DS", len(volume))
    private(dataset, 0x65, "Image Private Header", 0x51, "SQ", tiles)
    return dataset


def frame(place, time=1, slope=1, component="MAGNITUDE", orientation=AXIAL, **groups):
    kind = item(
        FrameType=["ORIGINAL", "PRIMARY", "T1", "NONE"],
        PixelPresentation="MONOCHROME",
        VolumetricProperties="VOLUME",
        VolumeBasedCalculationTechnique="NONE",
        ComplexImageComponent=component,
        AcquisitionContrast="T1",
    )
    content = item(
        StackID="1",
        InStackPositionNumber=place + 1,
        TemporalPositionIndex=time,
        DimensionIndexValues=[1, place + 1, time],
    )
    scale = item(RescaleIntercept=0, RescaleSlope=slope, RescaleType="US")
    own = {
        "MREchoSequence": [item(EffectiveEchoTime=5)],
        "MRImageFrameTypeSequence": [kind],
        "FrameContentSequence": [content],
        "PlanePositionSequence": [item(ImagePositionPatient=position(place, orientation))],
        "PlaneOrientationSequence": [item(ImageOrientationPatient=list(orientation))],
        "PixelValueTransformationSequence": [scale],
    }
    return item(**{**own, **groups})


def enhanced(pixels, frames, **attributes):
    """`pixels` has a slice for each of `frames`."""
    moved = "ImagePositionPatient ImageOrientationPatient PixelSpacing SliceThickness EchoTime"
    pointers = (0x00209056, 0x00209057, 0x00209128)
    own = {
        **dict.fromkeys(moved.split()),
        "SOPClassUID": EnhancedMRImageStorage,
        "ImageType": ["ORIGINAL", "PRIMARY", "T1", "NONE"],
        "NumberOfFrames": len(frames),
        "DimensionIndexSequence": [
            item(DimensionIndexPointer=tag, FunctionalGroupPointer=0x00209111) for tag in pointers
        ],
        "SharedFunctionalGroupsSequence": [
            item(PixelMeasuresSequence=[item(PixelSpacing=[1.5, 1.25], SliceThickness=2)])
        ],
        "PerFrameFunctionalGroupsSequence": frames,
    }
    return image(pixels, **{**own, **attributes})


def save(folder, datasets, prefix=""):
    """Returns the paths. Their names are not in the order of the datasets."""
    folder.mkdir(parents=True, exist_ok=True)
    names = np.random.default_rng(0).permutation(len(datasets))
    paths = [folder / f"{prefix}IM{name}" for name in names]
    for dataset, path in zip(datasets, paths, strict=True):
        dataset.save_as(path, enforce_file_format=True)
    return paths


def read_all(folder):
    return [dcmread(path) for path in sorted(folder.rglob("*")) if path.is_file()]


def source_of(result):
    """The UID that a result refers to."""
    if "PerFrameFunctionalGroupsSequence" in result:
        result = result.PerFrameFunctionalGroupsSequence[0].DerivationImageSequence[0]
    return result.SourceImageSequence[0].ReferencedSOPInstanceUID


def results_of(sources, folder):
    """The result of each of `sources`, which must be all that the folder holds."""
    results = read_all(folder)
    by_source = {source_of(result): result for result in results}
    assert len(results) == len(sources)
    return [by_source[source.SOPInstanceUID] for source in sources]
