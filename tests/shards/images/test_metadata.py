"""Shards keep the pixels and how to show them, and nothing about who took a picture, or where."""

import io

import numpy as np
import pytest
import webdataset
from PIL import Image, ImageCms, ImageOps, PngImagePlugin

import cbm_jobs
from cbm_core.images.decoding import decode
from cbm_core.images.validation import validate_image

SECRET = b"Ada Private"
PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


def segment(marker, body):
    return bytes([0xFF, marker]) + (len(body) + 2).to_bytes(2, "big") + body


def tagged(kind, mode="RGB", orientation=6, seed=0, **options):
    """A file with the secret in every place that its format has."""
    image = Image.fromarray(np.random.default_rng(seed).integers(0, 256, (24, 40, 3), np.uint8)).convert(mode)
    exif = Image.Exif()
    exif.update({0x0112: orientation, 0x013B: SECRET.decode(), 0x8825: {1: "N", 2: (51.0, 30.0, 0.0)}})
    text = PngImagePlugin.PngInfo()
    text.add_text("Author", SECRET.decode())
    text.add_text("Comment", SECRET.decode(), zip=True)
    text.add_itxt("XML:com.adobe.xmp", SECRET.decode())
    text.add(b"prVt", SECRET, after_idat=True)
    options |= {"exif": exif, "xmp": SECRET, "comment": SECRET, "pnginfo": text, "icc_profile": PROFILE}
    image.save(buffer := io.BytesIO(), kind, **options)
    content = buffer.getvalue()
    if kind in ("JPEG", "MPO"):  # IPTC, and a comment before the last scan
        scan = content.rindex(b"\xff\xda")
        content = content[:scan] + segment(0xED, b"Photoshop 3.0\0" + SECRET) + segment(0xFE, SECRET) + content[scan:]
    return content + SECRET


def as_shown(content):
    return np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(content))).convert("RGB"))


@pytest.mark.parametrize(
    ("kind", "mode", "options"),
    [
        ("JPEG", "RGB", {}),
        ("JPEG", "RGB", {"progressive": True, "restart_marker_blocks": 1}),
        ("JPEG", "RGB", {"keep_rgb": True}),
        ("JPEG", "CMYK", {}),
        ("MPO", "RGB", {"save_all": True, "append_images": [Image.new("RGB", (8, 8))]}),
        ("PNG", "RGB", {}),
        ("PNG", "P", {}),
    ],
)
@pytest.mark.parametrize("orientation", [1, 6])
def test_only_the_orientation_and_the_colour_profile_stay(kind, mode, options, orientation):
    content = tagged(kind, mode, orientation, **options)
    stored = validate_image(content)
    assert SECRET not in stored.content
    opened = Image.open(io.BytesIO(stored.content))
    assert dict(opened.getexif()) == ({0x0112: 6} if orientation == 6 else {})
    assert not getattr(opened, "text", None)
    assert opened.info["icc_profile"] == PROFILE
    assert np.array_equal(as_shown(stored.content), as_shown(content))
    ours = decode(stored.content, stored.height_offset, stored.orientation)
    np.testing.assert_allclose(ours, as_shown(content), atol=1)
    if stored.height_offset:
        assert int.from_bytes(stored.content[stored.height_offset :][:2], "big") == 24
    assert validate_image(stored.content).content == stored.content


def test_a_stock_reader_finds_the_pictures_and_no_secret(tmp_path):
    files = {f"{'ab'[n % 2]}/{n}.{kind}": tagged(kind, seed=n) for n, kind in enumerate(["JPEG", "PNG", "WEBP"])}
    for name, content in files.items():
        (tmp_path / "top" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "top" / name).write_bytes(content)
    cbm_jobs.pack_folder(tmp_path / "top", tmp_path / "data", test_only=True, quiet=True)
    (shard,) = tmp_path.glob("data/shards/*")
    assert SECRET not in shard.read_bytes()
    samples = list(webdataset.WebDataset([str(shard)], shardshuffle=False).decode("pil").to_tuple("jpg;png", "json"))
    assert len(samples) == 3
    for image, document in samples:
        assert np.array_equal(ImageOps.exif_transpose(image), as_shown(files[document["image"]]))
