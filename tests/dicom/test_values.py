"""Pixel encodings, scales and phases."""

import subprocess

import numpy as np
import pytest
from dicom.scanners import (
    classic,
    classic_series,
    enhanced,
    frame,
    grid,
    item,
    mosaic,
    private,
    read_all,
    results_of,
    save,
    update,
    voxels,
)
from dicom.syntaxes import SYNTAXES, transcode
from pydicom.uid import ExplicitVRLittleEndian, ImplicitVRLittleEndian
from support.installation import TOOLS


@pytest.fixture
def add(fake):
    """Makes the server add a constant."""

    def add(constant):
        fake.compute = lambda image: image + np.float32(constant)

    return add


def stored(datasets):
    return np.array([dataset.pixel_array for dataset in datasets])


def philips(datasets, scales):
    for dataset, scale in zip(datasets, scales, strict=True):
        dataset.Manufacturer = "Philips"
        private(dataset, 0x2005, "Philips MR Imaging DD 001", 0x0E, "FL", scale)
    return datasets


@pytest.mark.parametrize("syntax", SYNTAXES)
def test_every_transfer_syntax_gives_the_same_result(denoise, add, tmp_path, syntax):
    add(7)
    signed = (voxels(2).astype(np.int16) - 600) * 40
    sources = [
        *classic(voxels(2)),
        *classic(signed, series=2, BitsStored=16, HighBit=15),
        *classic((voxels(2) // 5).astype(np.uint8), series=3),
        *classic(voxels(2).astype(np.int16) - 600, series=4),
        enhanced(voxels(3), [frame(i) for i in range(3)], series=5),
        mosaic(voxels(3), series=6),
        update(grid(voxels(5)), SeriesInstanceUID="2.25.7"),
    ]
    for path in save(tmp_path / "in", sources):
        transcode(path, syntax)
    denoise("in", "out")
    for source, result in zip(sources, results_of(sources, tmp_path / "out"), strict=True):
        tiled = source.Rows > 12
        expected = source.pixel_array + np.where(tiled & (source.pixel_array == 0), 0, 7)
        np.testing.assert_array_equal(result.pixel_array, expected)
        implicit = syntax in ("implicit", "bare")
        plain = ImplicitVRLittleEndian if implicit else ExplicitVRLittleEndian
        assert result.file_meta.TransferSyntaxUID == plain


def test_a_very_quiet_series_gets_one_warning(run, fake):
    fake.says_estimated = True
    assert run(classic(voxels(2))).count("its noise is only") == 1


def test_lossy_compression_is_told_and_stays_on_record(denoise, tmp_path):
    for path in save(tmp_path / "in", classic(voxels(2))):
        subprocess.run([TOOLS / "dcmcjpeg", "+ee", path, path], check=True)
    assert "compressed with loss" in denoise("in", "out").stderr
    assert [each.LossyImageCompression for each in read_all(tmp_path / "out")] == ["01", "01"]


def test_bits_beside_the_stored_ones_are_no_signal(run, fake):
    volume = voxels(2)
    run(classic(volume | 0x9000) + classic(volume << 2 | 0x8003, series=2, HighBit=13))
    for job in fake.jobs:
        np.testing.assert_array_equal(job.image[:, ::-1, :, 0, 0].T, volume)
    assert len(fake.jobs) == 2


@pytest.mark.parametrize("layout", ["classic", "enhanced"])
def test_each_slice_keeps_its_own_scale(run, add, fake, tmp_path, layout):
    add(12)
    volume, slopes = voxels(3), np.array([0.5, 2, 3])
    if layout == "classic":
        intercepts = np.array([0, -100, 40])
        sources = classic(volume)
        for source, slope, intercept in zip(sources, slopes, intercepts, strict=True):
            update(source, RescaleSlope=slope, RescaleIntercept=int(intercept))
    else:
        intercepts = np.zeros(3)
        sources = [enhanced(volume, [frame(i, slope=slopes[i]) for i in range(3)])]
    run(sources)
    np.testing.assert_array_equal(
        fake.jobs[0].image[:, ::-1, :, 0, 0], volume.T * slopes + intercepts
    )
    results = stored(results_of(sources, tmp_path / "out")).reshape(volume.shape)
    np.testing.assert_array_equal(results.T, volume.T + 12 / slopes)


@pytest.mark.parametrize("syntax", ["explicit", "implicit"])
def test_philips_values_are_its_floating_point_ones(denoise, add, fake, tmp_path, syntax):
    add(100)
    volume, scales = voxels(3), np.array([0.25, 0.5, 0.125])
    sources = philips(classic(volume, RescaleSlope=3, RescaleIntercept=0), scales)
    for path in save(tmp_path / "in", sources):
        transcode(path, syntax)
    denoise("in", "out")
    np.testing.assert_array_equal(fake.jobs[0].image[:, ::-1, :, 0, 0], volume.T / scales)
    results = stored(results_of(sources, tmp_path / "out"))
    np.testing.assert_allclose(results.T, volume.T + 100 * scales, atol=0.5)


def test_a_result_beyond_the_stored_bits_gets_more_of_them(run, add, tmp_path):
    add(3500)
    sources = classic(np.stack([voxels() // 4, voxels()]))
    assert "clamped" not in run(sources)
    results = results_of(sources, tmp_path / "out")
    np.testing.assert_array_equal(stored(results), stored(sources) + 3500)
    assert [(each.BitsStored, each.HighBit) for each in results] == [(16, 15)] * 2


@pytest.mark.parametrize("shift", [-500, 3500])
def test_what_cannot_be_stored_is_clamped_and_counted(run, add, tmp_path, shift):
    add(shift)
    mapping = item(RealWorldValueFirstValueMapped=0, RealWorldValueLastValueMapped=4095)
    sources = classic(voxels(2), RealWorldValueMappingSequence=[mapping])
    wanted = stored(sources).astype(int) + shift
    count = np.count_nonzero((wanted < 0) | (wanted > 4095))
    assert f"{count} voxels were clamped" in run(sources)
    np.testing.assert_array_equal(
        stored(results_of(sources, tmp_path / "out")), wanted.clip(0, 4095)
    )


def test_padding_stays_padding(run, add, tmp_path):
    add(7)
    volume = voxels(2).astype(np.int16)
    volume[:, :3] = -2000
    sources = classic(volume)
    for source in sources:
        source.add_new("PixelPaddingValue", "SS", -2000)
    run(sources)
    results = stored(results_of(sources, tmp_path / "out"))
    np.testing.assert_array_equal(results, np.where(volume < 0, volume, volume + 7))


PHASE = {
    "ImageType": ["ORIGINAL", "PRIMARY", "P", "ND"],
    "RescaleSlope": 2,
    "RescaleIntercept": -4096,
}


def echoes(volumes, **attributes):
    return classic_series(volumes, lambda i: {"EchoTime": 5 * (i + 1)}, **attributes)


@pytest.mark.parametrize("vendor", ["siemens", "philips", "ge", "enhanced", "narrow"])
def test_a_magnitude_is_denoised_with_its_phase(run, fake, tmp_path, vendor):
    fake.compute = lambda image: image * np.complex64(2j)
    magnitude = voxels(2, 3)
    low, high = (2100, 2900) if vendor == "narrow" else (0, 4096)
    phase = np.random.default_rng(1).integers(low, high, magnitude.shape).astype(np.uint16)
    turn, origin = 4096, 2048
    if vendor in ("siemens", "narrow"):
        sources = echoes(magnitude, series=4) + echoes(phase, series=5, **PHASE)
    elif vendor == "philips":
        kind = ["ORIGINAL", "PRIMARY", "PHASE MAP", "P", "FFE"]
        scale = {"RescaleSlope": 1.53455, "RescaleIntercept": -3142}
        sources = philips(echoes(magnitude), [1] * 6)
        sources += philips(echoes(phase, ImageType=kind, **scale), [651.74] * 6)
    elif vendor == "ge":
        turn, origin = 2000 * np.pi, 0
        phase = np.rint((phase / 4096 - 0.5) * turn).astype(np.int16)
        ge = {"ImageType": ["ORIGINAL", "PRIMARY", "OTHER"], "BitsStored": 16, "HighBit": 15}
        sources = echoes(magnitude.astype(np.int16), **ge) + echoes(phase, **ge)
        for i, source in enumerate(sources):
            private(source, 0x43, "GEMS_PARM_01", 0x2F, "SS", i // 6)
    else:
        frames = [
            frame(z, component=component, MREchoSequence=[item(EffectiveEchoTime=5 + echo)])
            for component in ("MAGNITUDE", "PHASE")
            for echo in range(2)
            for z in range(3)
        ]
        sources, origin = [enhanced(np.stack([magnitude, phase]), frames)], 0
    assert "16x12x3x2 with phase" in run(sources)

    (job,) = fake.jobs
    wanted = magnitude * np.exp(2j * np.pi * (phase.astype(int) - origin) / turn)
    np.testing.assert_allclose(job.image[:, ::-1, :, 0].T, wanted, atol=2)
    results = stored(results_of(sources, tmp_path / "out")).reshape(2, *magnitude.shape)
    np.testing.assert_array_equal(results[0], 2 * magnitude)
    error = (results[1].astype(int) - phase - turn / 4 + turn / 2) % turn - turn / 2
    assert np.abs(error).max() <= 1.5
    assert results[1].max() < 4096


def test_a_phase_goes_with_the_magnitude_of_its_own_acquisition(run, fake):
    phase = np.random.default_rng(1).integers(0, 4096, (1, 3, 12, 16)).astype(np.uint16)
    first, repeat = voxels(1, 3), voxels(1, 3, seed=1)
    sources = echoes(first, series=3, AcquisitionTime="100000")
    sources += echoes(repeat, series=4, AcquisitionTime="100500")
    sources += echoes(phase, series=5, AcquisitionTime="100000", **PHASE)
    sources += echoes(phase, series=6, AcquisitionTime="101000", **PHASE)
    said = run(sources)
    assert [job.image.dtype.kind for job in fake.jobs] == ["c", "u"]
    np.testing.assert_allclose(np.abs(fake.jobs[0].image[:, ::-1, :, 0].T), first, rtol=1e-5)
    assert any("series 6" in line and "left out: a phase" in line for line in said.splitlines())


def test_a_phase_difference_is_not_paired_with_an_echo(run, fake, tmp_path):
    magnitudes = echoes(voxels(2, 3))
    said = run(magnitudes + classic(4 * voxels(3), series=2, EchoTime=10, **PHASE))
    assert "left out: a phase or phase difference" in said
    assert [(job.image.dtype.kind, job.image.shape[-1]) for job in fake.jobs] == [("u", 2)]
    results_of(magnitudes, tmp_path / "out")


def test_a_phase_of_unknown_units_is_not_guessed(run, fake):
    phase = classic(voxels(3) // 100 + 500, series=2, ImageType=PHASE["ImageType"])
    assert "left out: a phase whose units" in run(classic(voxels(3)) + phase)
    assert [job.image.dtype.kind for job in fake.jobs] == ["u"]


def test_an_unlabelled_phase_is_known_by_its_wraps(run, denoise, fake):
    z, y, x = np.indices((4, 48, 48))
    wrapped = ((x * 200 + y * 90 + z * 50) % 4096).astype(np.uint16)
    said = run(classic(wrapped, ImageType=["ORIGINAL", "PRIMARY", "OTHER"]), status=1)
    assert "--not-phase" in said
    assert fake.jobs == []
    denoise("in", "out", "--not-phase")
