"""Measures both forms of `cbm relabel` with the 16 models, each against the same forward passes on ready tensors.

The weights are random, which costs the same. Start-up does not count: the models are loaded once, and warmed up.

Run: python benchmarks/relabel.py IMAGENET
"""

import argparse
import statistics
import tempfile
import time
from itertools import cycle
from pathlib import Path

import torch
from timing import format_median

from cbm_core.allocator import keep_freed_memory
from cbm_core.machine import usable_cores
from cbm_core.models.precision import autocast
from cbm_shards.format.dataset import Dataset
from cbm_shards.importers.imagenet import import_imagenet
from cbm_shards.packing.pack import pack
from cbm_shards.relabel.annotator_models import DEFAULT_MODELS, CheckedModel, ModelSource
from cbm_shards.relabel.draws import Draws
from cbm_shards.relabel.labeller import BATCH_SIZE, Labeller
from cbm_shards.relabel.parts import RelabellingParts

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def pack_images(source: Path, count: int, folder: Path) -> Path:
    """Pack `count` images. If the source has fewer, they are repeated under new names."""
    for number, image in zip(range(count), cycle(sorted(source.resolve().glob("train/*/*"))), strict=False):
        (link := folder / "train" / image.parent.name / f"{number}.JPEG").parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(image)
    pack(import_imagenet(folder, None, 0, 0), folder / "data")
    return folder / "data"


def time_job_and_bare(labeller: Labeller, data: Path) -> tuple[float, float]:
    """Return the seconds per image of the whole job, from shards to stored labels, and of its forward passes alone."""
    cards = [CheckedModel(ModelSource(name, random_weights=True), 0, "") for name in labeller.annotators]
    with tempfile.TemporaryDirectory() as folder:
        parts = RelabellingParts(Path(folder), Dataset(data), labeller.draws)
        started = time.perf_counter()
        for task in parts.tasks_left([cards]):
            parts.commit(*labeller.label(task))
        counts = parts.assemble(labeller.annotators)["annotator"].value_counts()
        job = time.perf_counter() - started

    bare = 0.0
    size = BATCH_SIZE[DEVICE]
    for name, model in labeller.models.items():
        shape = model.network.pretrained_cfg["input_size"]
        images = torch.randn(size, *shape, device=DEVICE).contiguous(memory_format=torch.channels_last)
        count = counts.get(name, 0)
        started = time.perf_counter()
        with torch.inference_mode(), autocast(labeller.device, labeller.precision):
            outputs = [model.network(images[: count - done]) for done in range(0, count, size)]
            if outputs:
                outputs[-1].cpu()  # waits for the device
        bare += time.perf_counter() - started
    return job / len(labeller.samples), bare / len(labeller.samples)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("imagenet", type=Path, help="a folder with train/SYNSET/")
    parser.add_argument("--images", type=int, default=334, help="for the paper's form")
    parser.add_argument("--all-images", type=int, default=24, help="for --all-annotators")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--models", nargs="+", default=DEFAULT_MODELS)
    parser.add_argument("--precision", default="fastest")
    arguments = parser.parse_args()
    keep_freed_memory()
    torch.set_num_threads(usable_cores() if DEVICE == "cpu" else 1)
    forms = {
        "one annotator": (Draws(random_share=0.1), arguments.images),
        "all annotators": (Draws(beta=0.5), arguments.all_images),
    }
    with tempfile.TemporaryDirectory() as folder:
        jobs = []
        models = {}  # both jobs share the loaded networks
        for name, (draws, count) in forms.items():
            data = pack_images(arguments.imagenet, count, Path(folder) / name)
            jobs.append((Labeller(data, draws, arguments.models, DEVICE, usable_cores(), arguments.precision), data))
            jobs[-1][0].models = models
        rounds = []
        for turn in ["warming up", *(f"turn {n + 1}" for n in range(arguments.repeats))]:
            rounds.append([])
            for name, job in zip(forms, jobs, strict=True):
                rounds[-1].append(times := time_job_and_bare(*job))
                print(f"{turn}, {name}: {1 / times[0]:,.1f} images per second, bare {1 / times[1]:,.1f}", flush=True)
        del rounds[0]

    print("| form | images per second | share of bare forward throughput | times as fast as all annotators |")
    print("| --- | --- | --- | --- |")
    for position, name in enumerate(forms):
        rate = 1 / statistics.median(times[position][0] for times in rounds)
        share = format_median([times[position][1] / times[position][0] for times in rounds])
        gain = "" if position else format_median([times[1][0] / times[0][0] for times in rounds])
        print(f"| {name} | {rate:,.1f} | {share} | {gain} |")


if __name__ == "__main__":
    main()
