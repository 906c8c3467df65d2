"""Re-encodes a file with DCMTK's and OpenJPEG's own programs."""

import subprocess

from pydicom import dcmread
from pydicom.encaps import encapsulate
from pydicom.uid import JPEG2000Lossless
from support.installation import TOOLS

COMMANDS = {
    "explicit": ["dcmconv", "+te", "-e"],
    "implicit": ["dcmconv", "+ti", "+g"],
    "bare": ["dcmconv", "+ti", "--write-dataset"],
    "big-endian": ["dcmconv", "+tb"],
    "deflated": ["dcmconv", "+td"],
    "jpeg-lossless": ["dcmcjpeg", "+e1"],
    "jpeg-lossless-fragments": ["dcmcjpeg", "+el", "+fs", "1", "-ot"],
    "jpeg-ls": ["dcmcjpls", "+el"],
    "rle": ["dcmcrle"],
}
SYNTAXES = [*COMMANDS, "jpeg-2000", "jpeg-2000-fragments"]


def transcode(path, syntax):
    if syntax in COMMANDS:
        program, *flags = COMMANDS[syntax]
        subprocess.run([TOOLS / program, *flags, path, path], check=True)
        return
    dataset = dcmread(path)
    split = syntax.endswith("fragments")
    raw, packed = path.with_suffix(".rawl"), path.with_suffix(".jp2" if split else ".j2k")
    sign = "us"[dataset.PixelRepresentation]
    size = f"{dataset.Columns},{dataset.Rows},1,{dataset.BitsStored},{sign}"
    frames = []
    for pixels in dataset.pixel_array.reshape(-1, dataset.Rows, dataset.Columns):
        raw.write_bytes(pixels.tobytes())
        command = [TOOLS / "opj_compress", "-i", raw, "-o", packed, "-F", size, "-n", "2"]
        subprocess.run(command, check=True, capture_output=True)
        frames.append(packed.read_bytes())
    raw.unlink()
    packed.unlink()
    dataset.PixelData = encapsulate(frames, 3 if split else 1, has_bot=not split)
    dataset["PixelData"].VR = "OB"
    dataset.file_meta.TransferSyntaxUID = JPEG2000Lossless
    dataset.save_as(path)
