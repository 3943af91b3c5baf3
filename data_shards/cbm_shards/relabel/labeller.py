"""Runs models over one part of the train split. It keeps them loaded between parts, and writes nothing."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from cbm_core.config import Precision
from cbm_core.errors import CbmError
from cbm_core.gpus import check_device, explaining_memory
from cbm_core.machine import free_memory
from cbm_core.models.precision import resolved_precision
from cbm_core.ranks import decoders_for
from cbm_core.storage.files import Location
from cbm_shards.format.dataset import Dataset
from cbm_shards.hashed_rng import Indices
from cbm_shards.images.image_reader import ImageReader
from cbm_shards.parallel import run_ahead
from cbm_shards.relabel.annotator_models import AnnotatorModel, ModelSource
from cbm_shards.relabel.draws import Draws, keys_of

# Fixed, so that the arithmetic is the same on any number of workers. A CPU is fastest on what its cache holds.
BATCH_SIZE = {"cpu": 4, "cuda": 64}
IMAGES_PER_JOB = 64
# On a CPU, decoding and the models take turns: a thread that loses its core stalls all of a convolution's.
JOBS_AHEAD = {"cpu": 0, "cuda": 4}


@dataclass(frozen=True)
class Task:
    part: range  # positions in the train split
    group: tuple[ModelSource, ...]  # the models to hold in memory
    models: tuple[str, ...]  # those of them that have yet to label this part


class LabellerPool(NamedTuple):
    free_bytes: int  # for one worker
    label: Callable[[Sequence[Task]], Iterator[tuple[Task, pd.DataFrame]]]  # as they finish


class Labeller:
    def __init__(
        self,
        data: Location,
        draws: Draws,
        annotators: Sequence[str],
        device: str,
        threads: int,
        precision: Precision = "fp32",
    ) -> None:
        dataset = Dataset(data)
        self.draws, self.annotators, self.device, self.threads = draws, annotators, torch.device(device), threads
        self.classes, self.samples = dataset.schema.label.classes, dataset.samples("train")
        self.names, self.reader = dataset.image_names("train"), ImageReader(self.samples, 1)
        check_device(self.device)
        self.precision = resolved_precision(precision, self.device)
        self.models: dict[str, AnnotatorModel] = {}

    def free_bytes(self) -> int:
        return torch.cuda.mem_get_info()[0] if self.device.type == "cuda" else free_memory()

    def load(self, group: Sequence[ModelSource]) -> None:
        if list(self.models) != [source.name for source in group]:
            self.models.clear()
            for source in group:
                model = AnnotatorModel(source, self.classes, self.precision)
                self.models[source.name] = model.to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    @torch.inference_mode()
    @explaining_memory("Lower --weights-gb, so that fewer models are held at once.")
    def label(self, task: Task) -> tuple[Task, pd.DataFrame]:
        """A row for each label: sample, annotator, label, its probability, and the model's top class."""
        self.load(task.group)
        keys = keys_of(self.names[task.part.start : task.part.stop].to_pylist())
        positions = self.draws.images_of(keys, self.annotators)
        outputs: dict[str, list[Tensor]] = {name: [] for name in task.models if len(positions[name])}
        # When all label the same images they go together, and each image is decoded once.
        teams = [task.models] if self.draws.beta else [(name,) for name in outputs]
        jobs = (job for team in teams for job in self._jobs(team, task.part.start + positions[team[0]]))
        threads = torch.get_num_threads()
        torch.set_num_threads(self.threads if self.device.type == "cpu" else 1)
        try:
            for views, _ in run_ahead(jobs, decoders_for(self.device, self.threads), JOBS_AHEAD[self.device.type]):
                for name, view in views.items():
                    batches = view.to(self.device, non_blocking=True).split(BATCH_SIZE[self.device.type])
                    outputs[name] += map(self.models[name], batches)
        finally:
            torch.set_num_threads(threads)

        tables = []
        for name, parts in outputs.items():
            log_p, at = torch.cat(parts).cpu().numpy(), positions[name]
            if len(wrong := at[np.isnan(log_p).any(1)]):
                image = self.names[task.part.start + wrong[0]]
                hint = " Try --precision fp32, with a new --out." * (self.precision == "fp16")
                raise CbmError(f"{name} gives no finite probabilities for {image}.{hint}")
            labels = self.draws.labels(log_p, keys[at], name)
            columns = {"sample": task.part.start + at, "annotator": name, "label": labels, "top1": log_p.argmax(1)}
            tables.append(pd.DataFrame({**columns, "probability": np.exp(log_p[np.arange(len(at)), labels])}))
        return task, pd.concat(tables, ignore_index=True) if tables else pd.DataFrame()

    def _jobs(self, team: Sequence[str], samples: Indices) -> Iterator[tuple[dict[str, Tensor], list[partial[None]]]]:
        """Each model's batch, still to be filled in, and a task for each image."""
        viewers = {self.models[name].view_key: self.models[name] for name in team}
        blank = np.zeros((2, 2, 3), np.uint16 if self.samples.bit_depth == 16 else np.uint8)
        examples = {key: torch.from_numpy(model.view(blank).copy()) for key, model in viewers.items()}
        size, pinned = IMAGES_PER_JOB, self.device.type == "cuda"

        def render(sample: int, targets: list[Tensor]) -> None:
            pixels = self.reader.whole(sample)
            for model, target in zip(viewers.values(), targets, strict=True):
                target.numpy()[...] = model.view(pixels)

        for start in range(0, len(samples), size):
            own = samples[start : start + size]
            batch = {k: torch.empty(len(own), *e.shape, dtype=e.dtype, pin_memory=pinned) for k, e in examples.items()}
            tasks = [partial(render, sample, [views[n] for views in batch.values()]) for n, sample in enumerate(own)]
            yield {name: batch[self.models[name].view_key] for name in team}, tasks
