"""Measures `cbm predict` on a folder: its speed as a share of the bare forward pass, and its growth with the images.

`speed` times the whole call, from loading the model to the finished file. `growth` makes a model of 1,000 classes and
folders of tiny images, and reports the peak memory and the CPU time of the command. Its folders repeat 256 images, so
that the Parquet file stays small. CSV is printed, and thrown away.

Run: python benchmarks/predicting.py speed RUN IMAGES
     python benchmarks/predicting.py growth SCRATCH
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from timing import format_median, format_ratio, seconds_taken, take_turns

import cbm_jobs
from cbm_core import load_model
from cbm_core.allocator import keep_freed_memory
from cbm_core.config_parsing import build_config
from cbm_core.saved.model import SavedModel, create_method
from cbm_core.schema import Label, Schema
from cbm_jobs.prediction.image_batches import move_to_fastest_device
from cbm_jobs.prediction.image_files import find_images

BATCH_SIZES = (4, 8, 16, 64)
CLASSES = 1000
DIFFERENT_IMAGES = 256
FOLDER_IMAGES = 1000


def measure_speed(arguments: argparse.Namespace) -> None:
    keep_freed_memory()
    clock = time.process_time if arguments.cpu_time else time.perf_counter
    count = len(find_images(arguments.images)[0])
    model = load_model(arguments.run)
    move_to_fastest_device(model, with_heads=True)
    side = model.config.image_size
    pixels = torch.rand(max(BATCH_SIZES), 3, side, side, device=model.device)

    @torch.no_grad()
    def forward(size: int, images: int) -> None:
        batches = (pixels[: min(size, images - start)] for start in range(0, images, size))
        torch.cat([model.predictor.encoder(batch) for batch in batches]).cpu()

    forward(len(pixels), len(pixels))
    best = min(BATCH_SIZES * 2, key=lambda size: seconds_taken(partial(forward, size, len(pixels)), clock))
    with tempfile.TemporaryDirectory() as folder:
        predict = partial(cbm_jobs.predict, arguments.run, arguments.images, out=f"{folder}/out.csv", quiet=True)
        measures = {"bare": partial(forward, best, count), "predict": predict}
        timed = {name: partial(seconds_taken, work, clock) for name, work in measures.items()}
        times = take_turns(timed, arguments.repeats, warm_up=0)
    print(f"{count:,} images. The bare forward pass is fastest in batches of {best}.")
    for name, measured in times.items():
        rate = format_median([count / taken for taken in measured])
        print(f"{name}: {rate} images/s, {format_ratio(times['bare'], measured)} of bare")


def write_model(run: Path) -> None:
    """Write an untrained small model with many classes."""
    config = build_config({"method.name": "baseline", "backbone.name": "small-cnn", "image_size": 16})
    schema = Schema(label=Label(name="label", classes=tuple(f"class {number}" for number in range(CLASSES))))
    SavedModel(create_method(config, schema).predictor.eval(), schema, config, 0).save(run)


def write_images(folder: Path, count: int) -> None:
    """Fill `folder` with `count` tiny PNGs, most of which are hard links."""
    random = np.random.default_rng(0)
    for number in range(count):
        path = folder / str(number // FOLDER_IMAGES) / f"{number}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        if number < DIFFERENT_IMAGES:
            Image.fromarray(random.integers(256, size=(16, 16, 3), dtype=np.uint8)).save(path)
        else:
            path.hardlink_to(folder / "0" / f"{number % DIFFERENT_IMAGES}.png")


def measure_growth(arguments: argparse.Namespace) -> None:
    write_model(run := arguments.scratch / "run")
    for count in arguments.counts:
        if not (folder := arguments.scratch / f"images-{count}").exists():
            write_images(folder, count)
        for form in arguments.forms:
            out = arguments.scratch / f"{count}.{form}"
            flags = ["--csv"] if form == "printed" else ["--out", str(out)]
            command = [sys.executable, "-m", "cbm_jobs", "predict", str(run), str(folder), *flags]
            started = time.perf_counter()
            _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
            assert status == 0
            seconds = f"{usage.ru_utime + usage.ru_stime:.0f} CPU-seconds in {time.perf_counter() - started:.0f} s"
            print(f"{count:,} images, {form}: {usage.ru_maxrss * 1024 / 1e9:.2f} GB, {seconds}", flush=True)
            out.unlink(missing_ok=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    speed = commands.add_parser("speed")
    speed.add_argument("run", help="a finished run")
    speed.add_argument("images", help="a folder")
    speed.add_argument("--repeats", type=int, default=3)
    speed.add_argument("--cpu-time", action="store_true", help="count CPU-seconds, as on a busy machine")
    speed.set_defaults(measure=measure_speed)
    growth = commands.add_parser("growth")
    growth.add_argument("scratch", type=Path, help="a folder for the model and the images")
    growth.add_argument("--counts", type=int, nargs="+", default=[100_000, 1_000_000])
    growth.add_argument("--forms", nargs="+", choices=["parquet", "csv", "printed"], default=["parquet", "printed"])
    growth.set_defaults(measure=measure_growth)
    arguments = parser.parse_args()
    arguments.measure(arguments)


if __name__ == "__main__":
    main()
