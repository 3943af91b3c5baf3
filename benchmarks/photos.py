"""Writes images and their table for the other benchmarks: those of a folder, or generated JPEGs like ImageNet's.

Run: python benchmarks/photos.py OUT [--images FOLDER]
"""

import argparse
import csv
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path

import cv2
import numpy as np

WIDTH, HEIGHT = 500, 375
MIN_IMAGES = 16
SYNSETS = ("n01440764", "n01443537")


def generate_jpeg(number: int) -> bytes:
    """Return a JPEG of about 110 kB. It has noise at every scale, so that it is as slow to decode as a photograph."""
    random = np.random.default_rng(number)
    pixels = np.full((HEIGHT, WIDTH, 3), 128, np.float32)
    for scale in (1, 4, 16, 64):
        noise = random.standard_normal((HEIGHT // scale, WIDTH // scale, 3), np.float32)
        pixels += cv2.resize(noise, (WIDTH, HEIGHT)) * 13 * scale**0.25
    return cv2.imencode(".jpg", pixels.clip(0, 255).astype(np.uint8), [cv2.IMWRITE_JPEG_QUALITY, 94])[1].tobytes()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="gets labels.csv and train/SYNSET/")
    parser.add_argument("--count", type=int, default=512)
    parser.add_argument("--images", type=Path, help="a folder with JPEGs at any depth")
    arguments = parser.parse_args()
    if arguments.images:
        found = (path for path in arguments.images.rglob("*") if path.suffix.lower() in (".jpg", ".jpeg"))
        contents = [path.read_bytes() for path in islice(found, arguments.count)]
        if len(contents) < MIN_IMAGES:
            parser.error(f"{arguments.images} has {len(contents)} JPEGs, and at least {MIN_IMAGES} are needed")
    else:
        with ThreadPoolExecutor() as pool:
            contents = list(pool.map(generate_jpeg, range(arguments.count)))
    rows = [(f"train/{SYNSETS[n % 2]}/{n}.JPEG", SYNSETS[n % 2]) for n in range(len(contents))]
    for (name, _), content in zip(rows, contents, strict=True):
        (arguments.out / name).parent.mkdir(parents=True, exist_ok=True)
        (arguments.out / name).write_bytes(content)
    with (arguments.out / "labels.csv").open("w") as table:
        csv.writer(table).writerows([("image", "synset"), *rows])
    origin = arguments.images or "generated"
    mean = sum(map(len, contents)) / len(contents)
    print(f"{len(contents)} JPEGs ({origin}) of {mean / 1000:.0f} kB on average, with made-up labels")


if __name__ == "__main__":
    main()
