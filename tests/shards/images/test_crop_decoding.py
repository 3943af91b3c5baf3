"""Decoding part of a JPEG, against the same part of a whole decode by OpenCV at the same scale."""

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cbm_core.images.decoding import decode
from cbm_core.images.validation import validate_image
from cbm_shards.images.augment import random_crops
from cbm_shards.images.crop_decoding import decode_region, decode_top, turbojpeg
from servers import skip_or_fail

LAYOUTS = ["grey", "444", "422", "420", "440", "411"]


@st.composite
def cases(draw, layout):
    reduction = draw(st.sampled_from([1, 1, 2, 4, 8]))
    sides = st.integers(1, 150) if reduction == 1 else st.integers(8 * reduction, 60 * reduction)
    width, height = draw(sides), draw(sides)
    noise = np.random.default_rng(width).integers(0, 256, (height, width, 3), np.uint8)
    options = [cv2.IMWRITE_JPEG_PROGRESSIVE, draw(st.integers(0, 1)), cv2.IMWRITE_JPEG_RST_INTERVAL]
    options += [draw(st.sampled_from([0, 3]))]
    if layout != "grey":
        options += [cv2.IMWRITE_JPEG_SAMPLING_FACTOR, getattr(cv2, f"IMWRITE_JPEG_SAMPLING_FACTOR_{layout}")]
    encoded = cv2.imencode(".jpg", noise[..., 0] if layout == "grey" else noise, options)[1]
    flag = cv2.IMREAD_COLOR if reduction == 1 else getattr(cv2, f"IMREAD_REDUCED_COLOR_{reduction}")
    whole = cv2.imdecode(encoded, flag)[..., ::-1]
    height, width = whole.shape[:2]
    left, top = draw(st.integers(0, width - 1)), draw(st.integers(0, height - 1))
    crop = left, top, draw(st.integers(1, width - left)), draw(st.integers(1, height - top))
    return encoded.tobytes(), crop, reduction, cut(whole, crop)


def cut(pixels, crop):
    left, top, width, height = crop
    return pixels[top : top + height, left : left + width]


def library():
    return turbojpeg() or skip_or_fail("libjpeg-turbo 3 is not installed: make install-turbojpeg")


@pytest.mark.parametrize("layout", LAYOUTS)
@given(data=st.data())
def test_stopping_early_gives_the_pixels_of_a_whole_decode(layout, data):
    content, crop, reduction, expected = data.draw(cases(layout))
    assert np.array_equal(decode_top(content, validate_image(content).height_offset, crop, reduction), expected)


@pytest.mark.integration
@pytest.mark.parametrize("layout", LAYOUTS)
@settings(max_examples=400)
@given(data=st.data())
def test_a_region_has_the_pixels_of_a_whole_decode(layout, data):
    content, crop, reduction, expected = data.draw(cases(layout))
    assert np.array_equal(
        decode_region(library(), content, validate_image(content).height_offset, crop, reduction), expected
    )


@pytest.mark.integration
def test_both_agree_with_a_whole_decode_on_photographs(real_data):
    compared = 0
    for number, path in enumerate(sorted(real_data.glob("imagenet/**/*.[jJ][pP]*[gG]"))):
        image = validate_image(path.read_bytes())
        if image.height_offset:
            whole = decode(image.content, image.height_offset, 1)
            sizes = np.full((2, 3), [[image.width], [image.height]])
            for crop in random_crops(0, number, np.arange(3), *sizes).tolist():
                assert np.array_equal(decode_top(image.content, image.height_offset, crop), cut(whole, crop))
                region = decode_region(library(), image.content, image.height_offset, crop)
                assert np.array_equal(region, cut(whole, crop))
                compared += 1
    assert compared > 900
