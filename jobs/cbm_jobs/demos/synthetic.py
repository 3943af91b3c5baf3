"""Draws the demo's synthetic images, with true concepts and simulated annotators."""

import csv
import math
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image, ImageDraw

from cbm_shards.format.dataset import Dataset
from cbm_shards.format.source import concept_column

IMAGE_SIZE = 32
OVERSAMPLING = 3
COLOURS = {"red": (210, 60, 50), "green": (60, 180, 80), "blue": (70, 100, 220)}
CORNERS = {"triangle": 3, "square": 4, "circle": 40}
CLASSES = [f"{colour} {shape}" for colour in COLOURS for shape in CORNERS]
ANNOTATORS = 10
CARELESS = 8  # of the annotators
CARELESS_RATE = 0.9  # the share of a careless annotator's labels that ignore the image
MISTAKE_RATE = 0.15
COUNTS = {"train": 2000, "val": 500, "test": 1000}


def draw_table(folder: Path, seed: int = 0) -> Path:
    """Write images and their labels.csv to `folder`, and return the table's path. `seed` fixes every draw.

    In train, the careless annotators mostly answer with a favourite class. Val and test have the true labels.
    """
    random = np.random.default_rng(seed)
    favourites = random.permutation(CLASSES)[:CARELESS]
    (folder / "images").mkdir(parents=True, exist_ok=True)
    table = folder / "labels.csv"
    with table.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(["image", "label", "split", "annotator", "colour", "shape", "hollow", "radius"])
        for split, count in COUNTS.items():
            for number in range(count):
                label = CLASSES[number % len(CLASSES)]
                colour, shape = label.split()
                hollow = int(random.integers(2))
                radius = round(random.uniform(9, 14), 1)
                name = f"images/{split}-{number:04d}.png"
                draw_shape(random, colour, shape, hollow, radius).save(folder / name)
                annotator = int(random.integers(ANNOTATORS))
                if split == "train" and annotator < CARELESS and random.random() < CARELESS_RATE:
                    label = favourites[annotator]
                who = f"simulated-{annotator}" if split == "train" else ""
                writer.writerow([name, label, split, who, colour, shape, hollow, radius])
    return table


def simulated_answers(dataset: Dataset, seed: int = 0) -> pd.DataFrame:
    """Return a simulated person's answers about the colour and shape of each image of `dataset`.

    A share `MISTAKE_RATE` of them is wrong, and `seed` fixes which.
    """
    random = np.random.default_rng(seed)
    splits = dataset.manifest.splits
    answers = pd.DataFrame({"image": dataset.all_image_names()})
    for concept, values in (("colour", list(COLOURS)), ("shape", list(CORNERS))):
        truth = [
            values.index(value)
            for split in splits
            for value in dataset.rows(split)[concept_column(concept)].to_pylist()
        ]
        steps = random.integers(1, len(values), len(answers)) * (random.random(len(answers)) < MISTAKE_RATE)
        answers[concept] = np.array(values)[(truth + steps) % len(values)]
    return answers


def draw_shape(random: np.random.Generator, colour: str, shape: str, hollow: int, radius: float) -> Image.Image:
    """Return an image of one shape on a dark, noisy background.

    Args:
        random: Draws the shape's place, angle and shade, and the noise.
        colour: A key of `COLOURS`.
        shape: A key of `CORNERS`.
        hollow: 1 for an outline, and 0 for a filled shape.
        radius: The distance from the centre to the corners, in pixels.
    """
    side = IMAGE_SIZE * OVERSAMPLING
    canvas = Image.new("RGB", (side, side), tuple(random.integers(10, 70, 3).tolist()))
    centre = side / 2 + random.uniform(-2, 2, 2) * OVERSAMPLING
    angles = random.uniform(-0.3, 0.3) + 2 * math.pi * (np.arange(CORNERS[shape]) + 0.5) / CORNERS[shape]
    corners = centre + radius * OVERSAMPLING * np.stack([np.sin(angles), np.cos(angles)], axis=1)
    ink = tuple((COLOURS[colour] + random.integers(-35, 35, 3)).tolist())
    ImageDraw.Draw(canvas).polygon(corners.ravel().tolist(), None if hollow else ink, ink, 2 * OVERSAMPLING)
    pixels = np.asarray(canvas.reduce(OVERSAMPLING)) + random.normal(0, 15, (IMAGE_SIZE, IMAGE_SIZE, 3))
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))
