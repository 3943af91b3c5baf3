"""Small generated tables and runs for the tests."""

import csv
import os
import subprocess
import sys
from dataclasses import replace
from unittest.mock import patch

import numpy as np
from PIL import Image

import cbm_jobs
from cbm_core import load_model
from cbm_core.answers.answer_file import load_answer_model, save_answer_model
from cbm_core.confidence.stored import split_tensors
from cbm_core.config_parsing import build_config
from cbm_core.events import ignore_event
from cbm_core.ranks import Ranks, Worker
from cbm_core.storage.tensor_files import load_tensors
from cbm_distributed.worker.training import train_run
from cbm_shards.importers.table import TableOptions, import_table
from cbm_shards.loading import loader
from cbm_shards.packing.pack import pack

CLASSES = ["red", "green", "blue"]
# Users' defaults, except for what makes a run tiny and needs no download.
SETTINGS = {"backbone.name": "small-cnn", "image_size": 16, "batch_size": 16, "epochs": 3, "checkpoint_seconds": 0}
# For a test to add, if it is about one of these.
RANDOM_VIEWS = {"augment": "crop-flip"}
CHOOSING_ON_VAL = {"fewest_val_images": 0}  # by default, the toy data's 11 val images are too few to choose an epoch
FP32 = {"precision": "fp32"}  # by default, a backbone computes in bf16 on a CPU that has it
FROZEN = {"backbone.name": "small-cnn", "backbone.frozen": True, "image_size": 16, **FP32}  # its heads are solved
ROLES = {"split": "split", "concepts": ["is_red", "tone", "level"], "privileged": ["annotator", "seconds"]}


def write_table(folder, rows, name="labels.csv"):
    """Write the rows, and an image for each that has none yet, tinted by its label where that is a colour."""
    folder.mkdir(parents=True, exist_ok=True)
    random = np.random.default_rng(0)
    for row in rows:
        path = folder / row["image"]
        if row["image"] and not path.exists():
            pixels = random.integers(0, 120, (*random.integers(18, 30, 2), 3), np.uint8)
            if row.get("label") in CLASSES:
                pixels[..., CLASSES.index(row["label"])] += 120
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(path)
    with (folder / name).open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return folder / name


def rich_rows(train=49, val=11, test=13):
    """Every kind of column, with blank cells, and a second row for each fourth training image."""
    rows = []
    for split, count in {"train": train, "val": val, "test": test}.items():
        for number in range(count):
            for repeat in range(2 if split == "train" and number % 4 == 0 else 1):
                rows.append(
                    {
                        "image": f"{split}/{number}.{'png' if number % 2 else 'jpg'}",
                        "label": CLASSES[number % 3],
                        "split": split,
                        "is_red": "" if number % 5 == 0 else int(number % 3 == 0),
                        "tone": "" if number % 7 == 0 else ["warm", "fresh", "cold"][number % 3],
                        "level": "" if number % 2 == 0 else 10.0 * (number % 3),
                        "annotator": (number + repeat) % 4 if split == "train" else "",
                        "seconds": number * 1.5 if split == "train" else "",
                    }
                )
    return rows


def colour_rows(train, val, test):
    """One row for each image, with two concepts that tell the three classes apart."""
    splits = ["train"] * train + ["val"] * val + ["test"] * test
    return [
        {
            "image": f"{n}.png",
            "label": CLASSES[n % 3],
            "split": split,
            "is_red": int(n % 3 == 0),
            "is_green": int(n % 3 == 1),
        }
        for n, split in enumerate(splits)
    ]


def faint_halves(folder):
    """Write noisy images in which the left or the right half is a little brighter, and return their rows."""
    folder.mkdir()
    random, rows = np.random.default_rng(0), []
    for number, split in enumerate(["train"] * 300 + ["val"] * 100 + ["test"] * 20):
        pixels = random.integers(0, 220, (16, 16, 3), np.uint8)
        pixels[:, 8 * (number % 2) :][:, :8] += 16
        Image.fromarray(pixels).save(folder / f"{number}.png")
        rows.append({"image": f"{number}.png", "label": ["left", "right"][number % 2], "split": split})
    return rows


def source(folder, rows, **roles):
    return import_table(write_table(folder, rows), TableOptions(**{"image": "image", "label": "label", **roles}))


def packed(folder, rows=None, shard_images=1000, max_side=None, **roles):
    rows, roles = (rich_rows(), {**ROLES, **roles}) if rows is None else (rows, roles)
    pack(source(folder / "source", rows, **roles), folder / "data", max_side, shard_images=shard_images)
    return folder / "data"


def die_while_packing(table, out):
    whole = import_table(table, TableOptions("image", "label", **ROLES))
    dying = replace(whole, read_image=lambda name: os._exit(9) if name == "test/0.jpg" else whole.read_image(name))
    pack(dying, out, shard_images=2)


def decoding_in_processes():
    """As for a real data set. Ones as small as these are decoded on threads."""
    return patch.object(loader, "FEWEST_PIXELS_FOR_PROCESSES", 0)


def config(method="baseline", settings=None):
    return build_config({"method.name": method, **SETTINGS}, settings or {})


def train_here(run_config, data, run, emit=ignore_event, store=None):
    """One worker in this process, with neither Ray nor MLflow."""
    return train_run(run_config, data, run, store or run / "stages", Worker(Ranks(), 1, emit))


def fit_answers(run, data, **settings):
    """With settings that make an answer count, whatever a few val images would choose."""
    cbm_jobs.intervene(run, use="evidence", data=data, orders=1, quiet=True)
    answers = load_answer_model(model := load_model(run), run)
    chosen = {"weight": 0.4, "temperature": 1.5, "concept_temperature": 2.0, **settings}
    answers.settings = answers.settings.model_copy(update=chosen)
    save_answer_model(answers, model, run)


def weights(run):
    return split_tensors(load_tensors(run / "model.safetensors"))[0]


def command(*arguments):
    return [sys.executable, "-m", "cbm_jobs", *map(str, arguments)]


def cbm(*arguments, **options):
    return subprocess.run(command(*arguments), capture_output=True, text=True, timeout=900, **options)


def assignments(settings=None):
    return assignments_of({**SETTINGS, **(settings or {})})


def assignments_of(settings):
    return [f"{key}={value}" for key, value in settings.items()]
