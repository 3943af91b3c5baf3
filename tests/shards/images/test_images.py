"""Pixels against Pillow and torchvision."""

import io

import numpy as np
import pytest
import scipy.stats
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps
from torchvision import transforms

from cbm_core.images.decoding import decode, find_height_offset
from cbm_core.images.resizing import centre_view
from cbm_core.images.validation import validate_image
from cbm_shards.images.augment import random_crops


def picture(width=90, height=150, mode="RGB"):
    coarse = np.random.default_rng(0).integers(0, 256, (height // 5 + 1, width // 5 + 1, 3), np.uint8)
    return Image.fromarray(coarse).resize((width, height)).convert(mode)


def saved(image, kind="JPEG", **options):
    image.save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()


def round_trip(content, max_side=None):
    stored = validate_image(content, max_side)
    return decode(stored.content, stored.height_offset, stored.orientation)


def test_a_thumbnails_header_is_not_taken_for_the_images():
    thumbnail = saved(picture(10, 10))
    content = saved(picture())
    content = content[:2] + b"\xff\xe5" + (len(thumbnail) + 2).to_bytes(2, "big") + thumbnail + content[2:]
    offset = find_height_offset(content)
    assert int.from_bytes(content[offset : offset + 2], "big") == 150


@pytest.mark.parametrize(
    ("kind", "mode", "extension"),
    [
        *[("JPEG", mode, "jpg") for mode in ("RGB", "L", "CMYK")],
        *[("PNG", mode, "png") for mode in ("RGB", "L", "P", "RGBA", "LA", "1")],
        *[(kind, "RGB", "png") for kind in ("BMP", "TIFF", "WEBP", "GIF")],
    ],
)
def test_formats_and_modes_decode_as_in_pillow(kind, mode, extension):
    content = saved(picture(mode=mode), kind)
    assert validate_image(content).extension == extension
    assert (validate_image(content).content == content) == (kind in ("JPEG", "PNG"))
    np.testing.assert_allclose(round_trip(content), Image.open(io.BytesIO(content)).convert("RGB"), atol=1)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation(kind, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    content = saved(picture(), kind, exif=exif)
    expected = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(content))))
    np.testing.assert_allclose(round_trip(content), expected, atol=1)
    assert round_trip(content, max_side=50).shape == (len(expected) // 3, len(expected[0]) // 3, 3)


@pytest.mark.parametrize("kind", ["PNG", "TIFF"])
def test_sixteen_bits_are_kept(kind):
    values = np.arange(1000, 1600, dtype=np.uint16).reshape(20, 30)
    content = saved(Image.fromarray(values), kind)
    assert np.array_equal(round_trip(content), np.stack([values] * 3, -1))
    assert round_trip(content, max_side=15).mean() == pytest.approx(values.mean(), abs=1)


@given(st.integers(8, 200), st.integers(8, 200), st.sampled_from([1.0, 0.95, 0.875]))
def test_the_evaluation_view_is_torchvisions(width, height, fraction):
    image = picture(width, height)
    resized = transforms.Resize(int(32 / fraction), transforms.InterpolationMode.BICUBIC)(image)
    expected = np.asarray(transforms.CenterCrop(32)(resized), int)
    np.testing.assert_allclose(
        centre_view(np.asarray(image), 32, fraction), expected, atol=2
    )  # each of two passes rounds


@pytest.mark.parametrize(("width", "height"), [(500, 375), (40, 600), (1, 1)])
def test_random_crops_are_distributed_as_torchvisions(width, height):
    count = 1500
    ours = random_crops(0, 0, np.arange(count), np.full(count, width), np.full(count, height))
    assert (ours[:, :2] >= 0).all()
    assert (ours[:, 2:] >= 1).all()
    assert (ours[:, :2] + ours[:, 2:] <= (width, height)).all()
    torch.manual_seed(0)
    image = torch.empty(3, height, width)
    drawn = [transforms.RandomResizedCrop.get_params(image, (0.08, 1), (3 / 4, 4 / 3)) for _ in range(count)]
    theirs = np.array(drawn)[:, [1, 0, 3, 2]]
    assert scipy.stats.ks_2samp(ours, theirs, method="asymp").pvalue.min() > 0.001
