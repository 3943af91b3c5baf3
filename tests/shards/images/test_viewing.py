"""Files written by other libraries load as a viewer shows them, at their full depth."""

import io
import sys

import cv2
import numpy as np
import pillow_heif
import pytest
import tifffile
from PIL import Image

from cbm_core.images import validation
from cbm_core.images.decoding import decode
from cbm_core.images.inputs import read_pixels
from cbm_core.images.validation import validate_image
from cbm_core.images.viewing import UnusableImage

DEEP = np.random.default_rng(0).integers(0, 65536, (6, 8, 4), np.uint16)
DEEP[0, :2, 3] = 0, 65535
RGBA, GREY = (DEEP >> 8).astype(np.uint8), DEEP[..., 0]


def loaded(content, **options):
    stored = validate_image(content, **options)
    return decode(stored.content, stored.height_offset, stored.orientation)


def saved(image, kind, **options):
    image.save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()


def tiff(array, **options):
    tifffile.imwrite(buffer := io.BytesIO(), array, **options)
    return buffer.getvalue()


def on_white(rgba):
    full = np.iinfo(rgba.dtype).max
    cover = rgba[..., 3:] / full
    return rgba[..., :3] * cover + full * (1 - cover)


def in_colour(grey):
    return np.dstack([grey] * 3)


@pytest.mark.parametrize(
    ("kind", "mode", "options"),
    [
        *[("PNG", mode, {}) for mode in ("RGBA", "LA", "P")],
        ("PNG", "L", {"transparency": int(Image.fromarray(RGBA).convert("L").getpixel((0, 0)))}),
        ("PNG", "RGB", {"transparency": tuple(RGBA[0, 0, :3].tolist())}),
        ("WEBP", "RGBA", {"lossless": True}),
        *[(kind, "RGBA", {}) for kind in ("TIFF", "GIF", "JPEG2000")],
    ],
)
def test_transparency_goes_on_white(kind, mode, options):
    content = saved(Image.fromarray(RGBA).convert(mode), kind, **options)
    opened = Image.open(io.BytesIO(content)).convert("RGBA")
    assert opened.getextrema()[3][0] < 10
    expected = Image.alpha_composite(Image.new("RGBA", opened.size, "white"), opened).convert("RGB")
    np.testing.assert_allclose(loaded(content), expected, atol=1)
    np.testing.assert_allclose(read_pixels(Image.open(io.BytesIO(content))), expected, atol=1)


def test_a_white_drawing_goes_on_black():
    drawing = np.zeros((4, 4, 4), np.uint8)
    drawing[1], drawing[2] = (254, 254, 254, 255), 51  # the second is an edge that resizing has darkened
    assert loaded(saved(Image.fromarray(drawing), "PNG"))[:3, 0, 0].tolist() == [0, 254, 10]


def test_an_alpha_that_hides_everything_is_ignored():
    hidden = RGBA * np.array([1, 1, 1, 0], np.uint8)
    assert np.array_equal(loaded(saved(Image.fromarray(hidden), "TIFF")), RGBA[..., :3])


@pytest.mark.parametrize("tag", ["unassalpha", "unspecified"])
@pytest.mark.parametrize("bands", [RGBA, DEEP], ids=["8", "16"])
def test_a_tiffs_measured_fourth_band_leaves_the_colours_as_they_are(bands, tag):
    bands = bands.copy()
    bands[..., 3] = bands[..., 3] // 2 + 1
    content = tiff(bands, photometric="rgb", extrasamples=[tag])
    assert np.array_equal(loaded(content), bands[..., :3])
    assert validate_image(content).change == "without their fourth band"


def test_a_damaged_avif_is_unusable():
    content = saved(Image.fromarray(RGBA[..., :3]), "AVIF")
    start = content.index(b"mdat") + 4
    with pytest.raises(UnusableImage):
        validate_image(content[:start] + bytes(len(content) - start))


def netpbm(kind, largest, values):
    return f"{kind}\n# a camera\n8 6\n{largest}\n".encode() + values.astype(">u2").tobytes()


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (tiff(GREY, photometric="miniswhite"), in_colour(65535 - GREY)),
        (tiff(GREY, photometric="miniswhite", compression="zlib"), in_colour(65535 - GREY)),
        (tiff(GREY, photometric="miniswhite", byteorder=">"), in_colour(65535 - GREY)),
        (tiff(GREY, byteorder=">"), in_colour(GREY)),
        (tiff(DEEP[..., :3], photometric="rgb"), DEEP[..., :3]),
        (tiff(DEEP, photometric="rgb", extrasamples=["unassalpha"]), on_white(DEEP)),
        (tiff(DEEP, photometric="rgb", extrasamples=["unspecified"]), DEEP[..., :3]),
        (cv2.imencode(".png", DEEP[..., [2, 1, 0, 3]])[1].tobytes(), on_white(DEEP)),
        (netpbm("P5", 65535, GREY), in_colour(GREY)),
        (netpbm("P5", 4095, GREY >> 4), in_colour(GREY >> 4) / 4095 * 65535),
        (netpbm("P6", 65535, DEEP[..., :3]), DEEP[..., :3]),
        (netpbm("P6", 1023, DEEP[..., :3] >> 6), (DEEP[..., :3] >> 6) / 1023 * 65535),
        (saved(Image.fromarray(GREY), "JPEG2000"), in_colour(GREY)),
    ],
    ids=lambda value: "",
)
def test_deep_images_keep_their_depth_and_their_white(content, expected):
    assert loaded(content).dtype == np.uint16
    np.testing.assert_allclose(loaded(content), expected, atol=0.51)


def test_a_deep_jpeg_2000_in_colour():
    colour = np.tile(DEEP[..., :3], (8, 8, 1))
    content = cv2.imencode(".jp2", colour[..., ::-1], [cv2.IMWRITE_JPEG2000_COMPRESSION_X1000, 1000])[1].tobytes()
    assert np.array_equal(loaded(content), colour)


def test_a_deep_colour_tiff_is_turned_once():
    for array, expected in ((DEEP[..., :3], DEEP[..., :3]), (DEEP, on_white(DEEP))):
        content = tiff(array, photometric="rgb", extratags=[(274, "H", 1, 6)])
        np.testing.assert_allclose(loaded(content), np.rot90(expected, -1), atol=0.51)


def test_an_opened_tiff_has_its_tags_read_too():
    opened = Image.open(io.BytesIO(tiff(GREY, photometric="miniswhite")))
    assert np.array_equal(read_pixels(opened), in_colour(65535 - GREY))


def heic(mode, array):
    pillow_heif.from_bytes(mode, array.shape[1::-1], array.tobytes()).save(
        buffer := io.BytesIO(), quality=-1, chroma=444
    )
    return buffer.getvalue()


def test_heic_is_read_at_its_depth():
    colour = np.full((64, 32, 3), (200, 60, 100), np.uint8)
    np.testing.assert_allclose(loaded(heic("RGB", colour)), colour, atol=3)
    deep = colour * np.uint16(257)
    np.testing.assert_allclose(loaded(heic("RGB;16", deep)), deep, atol=3 * 64)


def test_heic_without_its_library_is_named(monkeypatch):
    content = heic("RGB", np.zeros((16, 16, 3), np.uint8))
    validation._add_heic_to_pillow.cache_clear()
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(UnusableImage, match=r"HEIC.*pillow-heif"):
        validate_image(content)


@pytest.mark.parametrize(("kind", "cause"), [(np.int16, "signed"), (np.float32, "32-bit")])
def test_pixels_with_no_white_are_refused(kind, cause):
    with pytest.raises(UnusableImage, match=cause):
        validate_image(tiff(GREY.astype(kind)))


def test_a_model_of_format_1_data_reads_as_it_was_trained():
    with pytest.warns(UserWarning, match="format 1"):
        assert np.array_equal(loaded(saved(Image.fromarray(RGBA), "PNG"), image_reading="raw"), RGBA[..., :3])
    with pytest.warns(UserWarning, match="format 1"):
        assert np.array_equal(loaded(tiff(GREY, photometric="miniswhite"), image_reading="raw"), in_colour(GREY))
