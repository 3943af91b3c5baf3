"""Measures how many edited copies `cbm pack` finds among a table's images, and what it finds among the originals.

Run: python benchmarks/copies.py TABLE LABEL
"""

import argparse
import io
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image, ImageEnhance

from cbm_shards.packing.copies import find_copies
from cbm_shards.packing.work import PackingWork

COPIES_PER_EDIT = 100
RANDOM = np.random.default_rng(0)


def as_jpeg(image: Image.Image, quality: int = 90) -> bytes:
    image.save(buffer := io.BytesIO(), "JPEG", quality=quality)
    return buffer.getvalue()


def add_noise(image: Image.Image) -> Image.Image:
    pixels = np.asarray(image)
    return Image.fromarray((pixels + RANDOM.normal(0, 8, pixels.shape)).clip(0, 255).astype(np.uint8))


def random_crop(image: Image.Image, share: float) -> Image.Image:
    """Return a random part of the image, with this `share` of each side."""
    left, top = RANDOM.uniform(0, 1 - share, 2) * image.size
    return image.crop((left, top, left + share * image.width, top + share * image.height))


EDITS: dict[str, Callable[[Image.Image], bytes]] = {
    "JPEG of quality 50": lambda image: as_jpeg(image, 50),
    "resized to 3/4": lambda image: as_jpeg(image.resize((image.width * 3 // 4, image.height * 3 // 4))),
    "20% brighter, with noise": lambda image: as_jpeg(add_noise(ImageEnhance.Brightness(image).enhance(1.2))),
    "mirrored or quarter-turned": lambda image: as_jpeg(image.transpose(Image.Transpose(RANDOM.integers(7)))),
    "shifted by 4%": lambda image: as_jpeg(image.rotate(0, translate=(image.width // 25, image.height // 25))),
    "rotated by 5 degrees": lambda image: as_jpeg(image.rotate(5, Image.Resampling.BILINEAR)),
    "cropped to 90% of each side": lambda image: as_jpeg(random_crop(image, 0.9)),
    "rotated by 10 degrees": lambda image: as_jpeg(image.rotate(10, Image.Resampling.BILINEAR)),
    "cropped to 80% of each side": lambda image: as_jpeg(random_crop(image, 0.8)),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path, help="A CSV with the column `image`.")
    parser.add_argument("label", help="Its column of classes.")
    arguments = parser.parse_args()
    rows = pd.read_csv(arguments.table).drop_duplicates("image")
    root = arguments.table.parent
    names = rows["image"].tolist()
    classes = pd.factorize(rows[arguments.label])[0]
    originals = RANDOM.choice(len(names), (len(EDITS), COPIES_PER_EDIT), replace=False)
    edited = {
        f"edited/{position}.jpg": edit(Image.open(root / names[position]).convert("RGB"))
        for edit, positions in zip(EDITS.values(), originals, strict=True)
        for position in positions
    }

    def read(name: str) -> bytes:
        return edited.get(name) or (root / name).read_bytes()

    start = time.process_time()
    sets = find_copies([*names, *edited], np.append(classes, classes[originals]), read, PackingWork()).near
    print(f"{len(sets):,} images, {1000 * (time.process_time() - start) / len(sets):.1f} CPU-ms each")
    sizes = np.bincount(sets[: len(names)])
    print(f"{(sizes > 1).sum():,} sets among the table's {len(names):,} images. The largest has {sizes.max()}")
    mixed = (pd.Series(classes).groupby(sets[: len(names)]).nunique() > 1).sum()
    print(f"{mixed:,} of those sets have images of several classes")
    for kind, are_found in zip(EDITS, sets[originals] == sets[len(names) :].reshape(originals.shape), strict=True):
        print(f"{kind}: {are_found.mean():.0%}")


if __name__ == "__main__":
    main()
