"""The study's page."""

import os
from urllib.parse import unquote_to_bytes

import numpy as np
from PIL import Image
from support.bids_datasets import SHAPE, Page


def picture(out, card, name):
    return np.asarray(Image.open(out / os.fsdecode(unquote_to_bytes(card.pictures[name]))))


def test_outliers_come_first_whatever_the_scale_and_the_protocol(run, fake, study, out):
    # A scan's first voxel says what its noise level is.
    def measure(response):
        if response.HasField("summary"):
            response.summary.sigma = fake.jobs[-1].image.flat[0]

    fake.tamper, fake.compute = measure, lambda image: image
    t1 = [(100, 2), (100, 2.2), (5000, 105), (100, 8), (100, 1.9), (100, 0.8), (1, 0.02)]
    for sub, levels in enumerate(t1):
        for suffix, (signal, sigma) in {"T1w": levels, "FLAIR": (100, 10 + sub / 10)}.items():
            voxels = np.full(SHAPE, float(signal))
            voxels.flat[0] = sigma
            study.image(f"sub-{sub}/anat/sub-{sub}_{suffix}.nii", voxels)
    run("--jobs", 1)
    cards = Page(out).cards
    names = [card.name.rsplit("/")[-1] for card in cards]
    assert names[:4] == ["sub-3_T1w.nii", "sub-5_T1w.nii", "sub-6_FLAIR.nii", "sub-5_FLAIR.nii"]
    assert [card.outlier for card in cards] == [True] * 2 + [False] * 12
    assert "Sigma 8, SNR 12.5" in cards[0].text


def test_the_pictures_are_before_after_and_their_difference(run, fake, study, out):
    voxels = np.full((8, 8, 3), 100.0)
    voxels[:4, :4] = 50  # Left and posterior.
    fake.compute = lambda image: np.where(image == 50, np.float32(45.5), image)
    study.image("sub-01/anat/sub-01_T1w.nii", voxels)
    run()
    [card] = Page(out).cards
    for name, greys in {"before": (128, 255), "after": (116, 255), "residual": (191, 128)}.items():
        pixels = picture(out, card, name)
        assert (pixels[240, 80], pixels[80, 80], pixels[240, 240]) == (*greys, greys[1]), name


def test_names_stay_text(run, fake, study, out):
    def rename(response):
        if response.HasField("summary"):
            response.summary.model = "<u>model"

    fake.tamper = rename
    study.write("dataset_description.json", {"Name": "</title><script>a()</script>"})
    label = "<b onclick=a()>\"'&amp; #?%41é"
    names = [f"sub-{label}/anat/sub-{label}_{suffix}.nii" for suffix in ("T1w", "T2w", "T1map")]
    for name in *names, os.fsdecode(b"sub-1/anat/sub-1_acq-\xe9_T1w.nii"):
        study.image(name)
    study.write(names[1], "no image")
    study.image("sub-1/anat/sub-1_acq-\x1b[2J\n_T1w.nii")
    done = run(status=1)
    page = Page(out)
    assert not page.tags & {"b", "u", "script", "onclick"}
    assert "</title><script>a()</script>, denoised" in page.text
    assert {card.name for card in page.cards} == {names[0], "sub-1/anat/sub-1_acq-�_T1w.nii"}
    assert all(picture(out, card, "after").shape == (320, 480) for card in page.cards)
    assert page.items[0].startswith(f"{names[1]}: it is not a NIfTI file")
    assert f"{names[2]}: it is a fitted or computed map" in page.items
    assert "\x1b" not in done.stdout + done.stderr

    study.image(names[1])
    assert len(run().jobs) == 1
    assert "Scans: 3. Outliers: 0. Failed: 0. Left alone: 2." in Page(out).text
