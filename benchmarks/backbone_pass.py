"""Times the pass through the default backbone against plain timm, and the whole `cbm train` against that pass.

Run: python benchmarks/backbone_pass.py DATA [--whole]
"""

import argparse
import copy
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import timm
import torch
from timing import format_median, format_ratio, seconds_taken, take_turns

from cbm_core import load_model
from cbm_core.allocator import keep_freed_memory
from cbm_core.machine import usable_cores
from cbm_core.ranks import Ranks, Worker
from cbm_core.saved.model import create_method, move_to_device
from cbm_distributed.worker.features import FeatureStage
from cbm_jobs.runs.recipe_files import load_config
from cbm_shards import Loader
from cbm_shards.format.dataset import Dataset

IMAGES = 64


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a packed data set")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument(
        "--whole", action="store_true", help="also time one whole command and pass, and compare accuracy"
    )
    arguments = parser.parse_args()
    keep_freed_memory()
    config, dataset = load_config("baseline"), Dataset(arguments.data)
    encoder = create_method(config, dataset.schema).predictor.encoder.eval()
    move_to_device(encoder, config, Ranks())
    images = next(iter(Loader(arguments.data, "val", batch_size=IMAGES, image_size=config.image_size))).image
    pixels = (images / 255 - encoder.pixel_mean) / encoder.pixel_std
    plain = timm.create_model(config.backbone.name, pretrained=True, num_classes=0, img_size=config.image_size).eval()

    def in_batches(network: torch.nn.Module, inputs: torch.Tensor, size: int) -> torch.Tensor:
        return torch.cat([network(batch) for batch in inputs.split(size)]).float()

    passes = {"ours": partial(in_batches, encoder.backbone_output, images, 32)}
    passes["timm in fp32, batches of 8"] = partial(in_batches, plain, pixels, 8)
    if encoder.precision == "bf16":
        for size in (8, 32):
            passes[f"timm in bf16, batches of {size}"] = partial(
                in_batches, copy.deepcopy(plain).bfloat16(), pixels.bfloat16(), size
            )
    exact = in_batches(plain, pixels, 8)
    errors = {name: ((run() - exact).norm() / exact.norm()).item() for name, run in passes.items()}
    times = take_turns({name: partial(seconds_taken, run) for name, run in passes.items()}, arguments.repeats, 0)
    for name, seconds in times.items():
        rate = format_median([IMAGES / value for value in seconds])
        ratio = format_ratio(seconds, times["ours"])
        print(f"{name}: {rate} images/s, error {errors[name]:.1%}. Ours is {ratio} times as fast.")

    if arguments.whole:
        with tempfile.TemporaryDirectory() as folder:
            worker = Worker(Ranks(), usable_cores())
            stages = [
                FeatureStage(encoder, config, dataset, split, Path(folder), worker) for split in dataset.manifest.splits
            ]
            alone = seconds_taken(lambda: [stage.features() for stage in stages])
            command = [sys.executable, "-m", "cbm_jobs", "train", f"--data={arguments.data}", f"--out={folder}/run"]
            whole = seconds_taken(partial(subprocess.run, command, check=True))
            predictor = load_model(f"{folder}/run").predictor
        plain.to(dtype := torch.bfloat16 if encoder.precision == "bf16" else torch.float32)
        is_right = []
        for batch in Loader(arguments.data, "test", batch_size=8, image_size=config.image_size, shuffle=False):
            features = plain(((batch.image / 255 - encoder.pixel_mean) / encoder.pixel_std).to(dtype)).float()
            is_right += (batch.per_row(predictor(features).label).argmax(1) == batch.label).tolist()
        print(f"With plain timm's features, the model's test accuracy is {sum(is_right) / len(is_right):.4f}.")
        print(f"The pass takes {alone:.0f} s, and the whole command {whole:.0f} s: {whole / alone:.2f} times as long.")


if __name__ == "__main__":
    main()
