"""Measures the CPU time and the peak memory of the commands that solve, audit and analyse, as the rows grow.

The images are generated, 8 px wide, in 1,000 classes. Each has one annotation row by one of 50 simulated annotators,
in which 10% of the labels and 3% of the concept values are wrong. 5% of the images are val, and 5% test. The backbone
is a frozen `small-cnn`, with 64 features. Each command runs in a process of its own, on one thread.

The data and the features stay in FOLDER, and are reused.

Run: python benchmarks/many_rows.py FOLDER [COMMAND]... [--rows 100000 1000000] [--concepts 100]
"""

import argparse
import hashlib
import os
import shlex
import shutil
import subprocess
import sys
import zlib
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import cv2
import numpy as np
import pyarrow as pa
import torch

from cbm_core.ranks import Ranks, Worker
from cbm_core.schema import Concept, Label, Privileged, Schema
from cbm_core.storage.files import file_checksum
from cbm_distributed.worker.features import FeatureStage
from cbm_distributed.worker.initial_weights import initial_method
from cbm_jobs.runs.recipe_files import load_config
from cbm_shards.format.dataset import Dataset
from cbm_shards.format.image_identity import SIGNATURE_BYTES
from cbm_shards.format.manifest import Manifest, Shard, Split
from cbm_shards.format.source import concept_column, privileged_column
from cbm_shards.format.stored_images import GROUP, INDEX_FIELDS, SIGNATURE
from cbm_shards.packing.shard_writer import write_parquet

CLASSES = 1000
ANNOTATORS = 50
SIDE = 8
TRAITS = 12  # hidden numbers of a class, from which its pixels and its concepts follow
SETTINGS = {
    "backbone.name": "small-cnn",
    "backbone.frozen": True,
    "image_size": SIDE,
    "augment": "none",
    "precision": "fp32",
    "batch_size": 1024,
    "epochs": 2,
    "optimizer.lr": 0.02,
}
TRAIN = "--data data --stages stages --cpus-per-worker 1 " + " ".join(f"{k}={v}".lower() for k, v in SETTINGS.items())
# Each command's name is also the name of its output, which later commands may read.
COMMANDS = {
    "baseline": f"train baseline --out baseline {TRAIN} head_fit=steps",
    "post-hoc": f"train post-hoc --out post-hoc {TRAIN}",
    "rules": f"train post-hoc --out rules {TRAIN} method.concepts_per_class=5",
    "audit.csv": "audit rules --out audit.csv --cpus-per-worker 1",
    "cleaned": "clean data --out cleaned --audit audit.csv --audit audit-concepts.csv",
    "probe": "probe rules --cpus-per-worker 1",
    "leakage": "leakage rules --cpus-per-worker 1",
    "report.html": "report rules --out report.html --cpus-per-worker 1",
    "baseline.html": "report baseline --out baseline.html --cpus-per-worker 1",
    "solved": f"train baseline --out solved {TRAIN} head_fit=solved",
}


def generate(folder: Path, rows: int, concepts: int) -> None:
    """Write the data set `data` with so many `rows` and binary `concepts` into `folder`, and its stored features.

    The files are written directly, because `cbm pack` and the pass through the backbone would take longer than the
    commands that are measured. A shard is only its images, one after another.
    """
    random = np.random.default_rng(0)
    traits = random.standard_normal((CLASSES, TRAITS), np.float32)
    patterns = random.standard_normal((TRAITS, SIDE * SIDE * 3), np.float32)
    class_concepts = traits @ random.standard_normal((TRAITS, concepts)) > 0
    classes, people = [f"class{n}" for n in range(CLASSES)], [f"person{n}" for n in range(ANNOTATORS)]
    schema = Schema(
        label=Label(name="label", classes=classes),
        concepts=[Concept(name=f"concept{n}", kind="binary", group=f"concept{n}") for n in range(concepts)],
        privileged=[Privileged(name="annotator", kind="categorical", categories=people)],
    )
    pixels, splits = {}, {}
    for split, count in {"train": rows * 9 // 10, "val": rows // 20, "test": rows // 20}.items():
        truth = random.integers(CLASSES, size=count)
        seen = traits[truth] + 0.3 * random.standard_normal((count, TRAITS), np.float32)
        blocks = [(128 + 12 * block @ patterns).clip(0, 255).astype(np.uint8) for block in np.array_split(seen, 100)]
        pixels[split] = np.concatenate(blocks).reshape(count, SIDE, SIDE, 3)
        label = np.where(random.random(count) < 0.1, random.integers(CLASSES, size=count), truth)
        annotator = random.integers(ANNOTATORS, size=count)
        table = {
            "sample": np.arange(count, dtype=np.int32),
            "source_row": np.arange(count),
            "label": pa.DictionaryArray.from_arrays(label, classes),
            privileged_column("annotator"): pa.DictionaryArray.from_arrays(annotator, people),
        }
        for concept, of_class in zip(schema.concepts, class_concepts.T, strict=True):
            table[concept_column(concept.name)] = (of_class[truth] ^ (random.random(count) < 0.03)).astype(np.int8)
        splits[split] = write_split(folder / "data", split, pixels[split], pa.table(table))
    Manifest(bit_depth=8, splits=splits, columns=schema).write(folder / "data")
    store_features(folder, pixels)


def write_split(data: Path, split: str, pixels: np.ndarray, annotations: pa.Table) -> Split:
    """Write one split of the data set `data`, with one row of `annotations` for each image."""
    count = len(pixels)
    files = [cv2.imencode(".png", image[..., ::-1])[1].tobytes() for image in pixels]
    shard = data / f"{split}.images"
    data.mkdir(parents=True, exist_ok=True)
    shard.write_bytes(b"".join(files))
    index = np.zeros(count, INDEX_FIELDS)
    index["size"] = list(map(len, files))
    index["offset"] = index["size"].cumsum() - index["size"]
    index["crc32"] = list(map(zlib.crc32, files))
    index["width"] = index["height"] = SIDE
    index["orientation"] = 1
    columns = {
        "image": [f"{split}/{number}.png" for number in range(count)],
        **{field: index[field].copy() for field in INDEX_FIELDS.names},
        GROUP: np.arange(count),
        SIGNATURE: [hashlib.shake_128(file).digest(SIGNATURE_BYTES) for file in files],
    }
    return Split(
        images=count,
        rows=count,
        shards=[Shard(path=shard.name, bytes=shard.stat().st_size, sha256=file_checksum(shard), images=count)],
        index=write_parquet(data, f"index/{split}.parquet", pa.table(columns)),
        annotations=write_parquet(data, f"annotations/{split}.parquet", annotations),
    )


def store_features(folder: Path, pixels: dict[str, np.ndarray]) -> None:
    """Pass each split's `pixels` through the backbone in large batches, and store the result as a finished stage."""
    dataset, store, worker = Dataset(folder / "data"), folder / "stages", Worker(Ranks(), threads=1)
    config = load_config("baseline", SETTINGS)
    encoder = initial_method(config, dataset.schema, store).method.predictor.encoder.eval()
    encoder.place(worker.ranks.device, "fp32", ranks=1)
    for split, images in pixels.items():
        batches = torch.from_numpy(images).permute(0, 3, 1, 2).split(512)
        features = torch.cat([encoder.backbone_output(batch) for batch in batches]).numpy()
        stage = FeatureStage(encoder, config, dataset, split, store, worker).stage
        stage.folder.mkdir(parents=True)
        np.save(stage.folder / "features.npy", features)
        result = {"images": len(features), "crc32": zlib.crc32(features.data)}
        stage.ensure(result.copy, dict, worker.ranks, worker.emit)


def measure(folder: Path, name: str) -> str:
    """Run the command `name` in `folder`, and return its CPU time and the peak memory of its largest process."""
    shutil.rmtree(folder / name, ignore_errors=True)
    for stage in folder.glob("stages/*"):
        if stage.is_dir() and not stage.name.startswith("features"):
            shutil.rmtree(stage)
    environment = os.environ | {"OMP_NUM_THREADS": "1", "MLFLOW_TRACKING_URI": f"sqlite:///{folder}/mlflow.db"}
    command = [sys.executable, "-m", "cbm_jobs", *shlex.split(COMMANDS[name])]
    with (folder / f"{name}.log").open("w") as log:
        process = subprocess.Popen(command, cwd=folder, env=environment, stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        return f"failed: see {log.name}"
    return f"{usage.ru_utime + usage.ru_stime:,.0f} CPU-seconds, {usage.ru_maxrss * 1024 / 1e9:.2f} GB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("commands", nargs="*", help=f"Of {', '.join(COMMANDS)}. By default, all.")
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--concepts", type=int, default=100)
    arguments = parser.parse_args()
    for rows in arguments.rows:
        folder = arguments.folder.resolve() / f"{rows}x{arguments.concepts}"
        if not (folder / "data").exists():
            with ProcessPoolExecutor(1, get_context("spawn")) as fresh:  # a command would inherit our peak memory
                fresh.submit(generate, folder, rows, arguments.concepts).result()
        for name in arguments.commands or COMMANDS:
            print(f"{name}, {rows:,} rows: {measure(folder, name)}", flush=True)


if __name__ == "__main__":
    main()
