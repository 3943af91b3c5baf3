"""Drawn birds whose parts, concepts and backgrounds are known exactly."""

import colorsys

import numpy as np
import pandas as pd
from PIL import Image, ImageDraw

import cbm_jobs

SIDE = 128
# A transformer with random weights, which needs no download. It tells parts apart by their hues alone.
SETTINGS = {"backbone.name": "test_vit", "backbone.pretrained": False, "backbone.frozen": True, "image_size": SIDE}
PARTS = {"crown": (0.5, -0.5), "wing": (-0.05, 0.0), "tail": (-0.72, 0.3), "belly": (0.25, 0.45)}  # from the centre
DRAWN = {  # each concept's colours for no and for yes
    "red crown": ("crown", (250, 170, 30), (215, 30, 35)),
    "blue wing": ("wing", (40, 190, 200), (30, 60, 200)),
    "purple tail": ("tail", (245, 130, 200), (130, 30, 170)),
}
IMPLIED = "migrates"  # no pixel shows it


def class_table(classes):
    """The drawn concepts count through their combinations, and the implied one is the same for a whole class."""
    implied = np.random.default_rng(1).permutation(classes) % 2
    rows = {name: [number >> bit & 1 for number in range(classes)] for bit, name in enumerate(DRAWN)}
    return pd.DataFrame({"class": [f"bird {number}" for number in range(classes)], **rows, IMPLIED: implied})


def draw_bird(row, number, place, random, side=SIDE, hidden=()):
    """Return an image of the class with this `row` and `number` on the ground `place`, and its parts' pixels."""
    large = 3 * side
    ground = 255 * np.array(colorsys.hsv_to_rgb(place * 0.381 % 1, 0.16, 0.45 + 0.13 * (place % 3)))
    noise = random.normal(0, 6, (8, 8, 1))
    image = Image.fromarray((ground + noise).clip(0, 255).astype(np.uint8)).resize((large, large), Image.BICUBIC)
    pen = ImageDraw.Draw(image)
    size = large * random.uniform(0.33, 0.4)
    centre = random.uniform(size * 1.05, large - size * 1.05, 2)
    facing = np.array([random.choice([-1, 1]), 1])

    def at(*point):
        return tuple(centre + size * facing * point)

    def oval(x, y, width, height, colour):
        (left, right), (top, bottom) = map(
            sorted, zip(at(x - width, y - height), at(x + width, y + height), strict=True)
        )
        pen.ellipse((left, top, right, bottom), colour)

    colour = {part: (no, yes)[row[name]] for name, (part, no, yes) in DRAWN.items()}
    if "tail" not in hidden:
        pen.polygon([at(-0.3, 0.0), at(-1.0, 0.1), at(-0.9, 0.62), at(-0.25, 0.35)], colour["tail"])
    for x in (0.0, 0.22):
        pen.line([at(x, 0.5), at(x, 0.92), at(x + 0.12, 0.92)], (60, 45, 30), round(size / 22))
    oval(0.05, 0.15, 0.58, 0.5, (245, 240, 230))
    oval(0.25, 0.43, 0.3, 0.24, (60 + 55 * (number // 8 % 4), 215, 60))  # tells apart classes of equal concepts
    pen.polygon([at(0.7, -0.42), at(1.02, -0.28), at(0.7, -0.18)], (60, 45, 30))
    oval(0.5, -0.33, 0.3, 0.3, (245, 240, 230))
    oval(0.48, -0.53, 0.3, 0.22, colour["crown"])
    oval(0.62, -0.26, 0.045, 0.045, (20, 20, 20))
    oval(-0.08, 0.0, 0.38, 0.25, colour["wing"])
    points = {part: np.array(at(*point)) / 3 for part, point in PARTS.items() if part not in hidden}
    return image.resize((side, side), Image.LANCZOS), points


def write(folder, classes=8, counts=(12, 7, 6), side=SIDE, misleading=False):
    """Write labels.csv, classes.csv and every image's points in all-parts.csv. Every fifth bird has no tail to see.

    With `misleading`, each class has its own ground, but in test the next class's.
    """
    folder.mkdir(parents=True)
    random = np.random.default_rng(0)
    table = class_table(classes)
    rows, clicks = [], []
    for split, count in zip(("train", "val", "test"), counts, strict=True):
        for turn in range(count * classes):
            number, name = turn % classes, f"{split}-{turn}.png"
            place = (number + (split == "test")) % classes if misleading else random.integers(8)
            hidden = ["tail"] if turn % 5 == 4 and not misleading else []
            image, points = draw_bird(table.iloc[number], number, place, random, side, hidden)
            image.save(folder / name, compress_level=1)
            rows.append({"image": name, "class": table["class"][number], "split": split, "place": place})
            clicks += [{"image": name, "part": part, "x": x, "y": y} for part, (x, y) in points.items()]
    table.to_csv(folder / "classes.csv", index=False)
    pd.DataFrame(rows).to_csv(folder / "labels.csv", index=False)
    pd.DataFrame(clicks).round(1).to_csv(folder / "all-parts.csv", index=False)
    return folder


def clicks(folder, images=10):
    table = pd.read_csv(folder / "all-parts.csv")
    return table[table["image"].isin([f"train-{number}.png" for number in range(images)])]


def pack(folder, out, parts=None, **options):
    options = {"image": "image", "label": "class", "class_concepts": folder / "classes.csv", **options}
    cbm_jobs.pack_table(folder / "labels.csv", out, parts=parts, quiet=True, **options)
    return out
