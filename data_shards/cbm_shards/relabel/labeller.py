"""The worker of a relabelling: it runs models over one part of the train split at a time."""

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
from cbm_core.gpus import check_device, explain_out_of_memory
from cbm_core.machine import free_memory
from cbm_core.models.precision import resolved_precision
from cbm_core.padding import pad_on_gpu
from cbm_core.ranks import decoder_count
from cbm_core.storage.files import Location
from cbm_shards.format.dataset import Dataset
from cbm_shards.hashed_rng import Indices
from cbm_shards.images.image_reader import ImageReader
from cbm_shards.parallel import run_ahead
from cbm_shards.relabel.annotator_models import LabellingModel, ModelSource
from cbm_shards.relabel.draws import Draws, hash_names

# Fixed, so that the arithmetic is the same on any number of workers. A CPU is fastest on what its cache holds.
BATCH_SIZE = {"cpu": 4, "cuda": 64}
IMAGES_PER_JOB = 64
# On a CPU, decoding and the models take turns: a thread that loses its core stalls all of a convolution's.
JOBS_AHEAD = {"cpu": 0, "cuda": 4}


@dataclass(frozen=True)
class LabellingTask:
    """One piece of work for a labeller: some models label a range of images."""

    part: range  # positions in the train split
    group: tuple[ModelSource, ...]  # the models to hold in memory
    models: tuple[str, ...]  # those of them that have yet to label this part


class LabellerPool(NamedTuple):
    """Running labellers, in this process or on Ray."""

    free_bytes: int  # the free memory of one worker
    label: Callable[
        [Sequence[LabellingTask]], Iterator[tuple[LabellingTask, pd.DataFrame]]
    ]  # yields each task's rows when it ends


class Labeller:
    """Labels parts of the train split. It keeps its models loaded between tasks, and writes no files.

    Args:
        data: The data set's folder.
        draws: The settings of the random choices.
        annotators: The names of all the job's models.
        device: Where the models run.
        threads: The CPU threads that it may use.
        precision: The models' precision.
    """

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
        self.draws = draws
        self.annotators = annotators
        self.device = torch.device(device)
        self.threads = threads
        self.classes = dataset.schema.label.classes
        self.samples = dataset.samples("train")
        self.names = dataset.image_names("train")
        self.reader = ImageReader(self.samples, 1)
        check_device(self.device)
        self.precision = resolved_precision(precision, self.device)
        self.models: dict[str, LabellingModel] = {}

    def free_bytes(self) -> int:
        """Return the free memory of this labeller's device."""
        return torch.cuda.mem_get_info()[0] if self.device.type == "cuda" else free_memory()

    def load(self, group: Sequence[ModelSource]) -> None:
        """Load the models of `group` onto the device in place of the present ones, unless they are already there."""
        if list(self.models) != [source.name for source in group]:
            self.models.clear()
            for source in group:
                model = LabellingModel(source, self.classes, self.precision)
                self.models[source.name] = model.to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    @torch.inference_mode()
    @explain_out_of_memory("Lower --weights-gb, so that fewer models are held at once.")
    def label(self, task: LabellingTask) -> tuple[LabellingTask, pd.DataFrame]:
        """Do one `task`, and return it with a row for each label.

        The columns are sample, annotator, label, top1 (the model's likeliest class) and probability (of the label).
        """
        self.load(task.group)
        keys = hash_names(self.names[task.part.start : task.part.stop].to_pylist())
        positions = self.draws.images_of(keys, self.annotators)
        outputs: dict[str, list[Tensor]] = {name: [] for name in task.models if len(positions[name])}
        # Models that label the same images run as one team, so that each image is decoded only once.
        teams = [task.models] if self.draws.beta else [(name,) for name in outputs]
        jobs = (job for team in teams for job in self._jobs(team, task.part.start + positions[team[0]]))
        threads = torch.get_num_threads()
        torch.set_num_threads(self.threads if self.device.type == "cpu" else 1)
        try:
            for views, _ in run_ahead(jobs, decoder_count(self.device, self.threads), JOBS_AHEAD[self.device.type]):
                for name, view in views.items():
                    batches = view.to(self.device, non_blocking=True).split(BATCH_SIZE[self.device.type])
                    outputs[name] += [self.models[name](pad_on_gpu(batch))[: len(batch)] for batch in batches]
        finally:
            torch.set_num_threads(threads)

        tables = []
        for name, parts in outputs.items():
            log_p = torch.cat(parts).cpu().numpy()
            at = positions[name]
            if len(wrong := at[np.isnan(log_p).any(1)]):
                image = self.names[task.part.start + wrong[0]]
                hint = " Try --precision fp32, with a new --out." if self.precision == "fp16" else ""
                raise CbmError(f"{name} gives no finite probabilities for {image}.{hint}")
            labels = self.draws.labels(log_p, keys[at], name)
            columns = {"sample": task.part.start + at, "annotator": name, "label": labels, "top1": log_p.argmax(1)}
            tables.append(pd.DataFrame({**columns, "probability": np.exp(log_p[np.arange(len(at)), labels])}))
        return task, pd.concat(tables, ignore_index=True) if tables else pd.DataFrame()

    def _jobs(self, team: Sequence[str], samples: Indices) -> Iterator[tuple[dict[str, Tensor], list[partial[None]]]]:
        """Yield jobs for `run_ahead`: an empty batch for each model of `team`, and the tasks that fill the batches."""
        viewers = {self.models[name].view_key: self.models[name] for name in team}
        blank = np.zeros((2, 2, 3), np.uint16 if self.samples.bit_depth == 16 else np.uint8)
        examples = {key: torch.from_numpy(model.view(blank).copy()) for key, model in viewers.items()}
        pinned = self.device.type == "cuda"

        def render(sample: int, targets: list[Tensor]) -> None:
            pixels = self.reader.whole(sample)
            for model, target in zip(viewers.values(), targets, strict=True):
                target.numpy()[...] = model.view(pixels)

        for start in range(0, len(samples), IMAGES_PER_JOB):
            chunk = samples[start : start + IMAGES_PER_JOB]
            batch = {
                key: torch.empty(len(chunk), *example.shape, dtype=example.dtype, pin_memory=pinned)
                for key, example in examples.items()
            }
            tasks = [partial(render, sample, [views[n] for views in batch.values()]) for n, sample in enumerate(chunk)]
            yield {name: batch[self.models[name].view_key] for name in team}, tasks
