"""Divide a relabelling into parts, save each part's labels when it ends, and join them at the end."""

import json
import math
from collections.abc import Iterator, Sequence
from typing import NotRequired, TypedDict

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from cbm_core.storage.files import Location, atomic_write
from cbm_shards.format.arrow_buffers import arrow_reader
from cbm_shards.format.dataset import Dataset
from cbm_shards.relabel.annotator_models import CheckedModel
from cbm_shards.relabel.draws import RANDOM_LABELLER, Draws, hash_names
from cbm_shards.relabel.labeller import LabellingTask

# A part is a shard, or a piece of one where that would be too much to lose in a crash.
IMAGES_PER_PART = {"one annotator": 2048, "all annotators": 256}
BYTES_PER_PARAMETER = 4


def model_groups(cards: Sequence[CheckedModel], most_bytes: float) -> list[list[CheckedModel]]:
    """Divide the models `cards` into groups whose weights fit in `most_bytes` of memory.

    Each model joins the first group with room. A model that is too large for any group is a group by itself.
    """
    groups: list[list[CheckedModel]] = []
    for card in cards:
        room = most_bytes / BYTES_PER_PARAMETER - card.parameters
        if (group := next((g for g in groups if sum(other.parameters for other in g) <= room), None)) is None:
            groups.append(group := [])
        group.append(card)
    return groups


class RelabellingParts:
    """The parts of a `dataset`'s train split, and their labels so far, which are Parquet files in `folder`.

    Only the driver process writes them, so a task that runs twice is still stored once.
    """

    def __init__(self, folder: Location, dataset: Dataset, draws: Draws) -> None:
        self.folder = folder
        self.dataset = dataset
        self.draws = draws
        most = IMAGES_PER_PART["all annotators" if draws.beta else "one annotator"]
        self.ranges: list[range] = []
        for shard in dataset.split("train").shards:
            start = self.ranges[-1].stop if self.ranges else 0
            count = math.ceil(shard.images / most)
            self.ranges += [
                range(start + shard.images * n // count, start + shard.images * (n + 1) // count) for n in range(count)
            ]

    def finished_models(self, part: range) -> list[str]:
        """Return the names of the models whose labels for `part` are saved. A damaged file counts as none."""
        try:
            stored = self._open(part)
        except FileNotFoundError:
            return []
        try:
            table = pq.read_table(stored, page_checksum_verification=True)
            return list(json.loads((table.schema.metadata or {})[b"models"]))
        except (OSError, ValueError, KeyError):  # a damaged part is done again
            return []

    def tasks_left(self, groups: Sequence[Sequence[CheckedModel]]) -> Iterator[LabellingTask]:
        """Yield the unfinished tasks, one of the `groups` after another, so that a worker loads each model once."""
        finished = {part: self.finished_models(part) for part in self.ranges}
        for group in groups:
            sources = tuple(card.source for card in group)
            for part in self.ranges:
                if left := tuple(source.name for source in sources if source.name not in finished[part]):
                    yield LabellingTask(part, sources, left)

    def commit(self, task: LabellingTask, rows: pd.DataFrame) -> None:
        """Add the `rows` of a finished `task` to its part's file, atomically."""
        path = self._path(task.part)
        earlier = self.finished_models(task.part)
        table = pa.Table.from_pandas(
            _joined([pd.read_parquet(self._open(task.part)), rows]) if earlier else rows, preserve_index=False
        )
        with atomic_write(path) as scratch:
            table = table.replace_schema_metadata({"models": json.dumps([*earlier, *task.models])})
            pq.write_table(table, scratch, write_page_checksum=True)

    def assemble(self, models: Sequence[str]) -> pd.DataFrame:
        """Return the labels of all `models` in one table, sorted by image and then by annotator.

        The random labeller's labels are drawn here. It has no likeliest class, so its `top1` is -1.
        """
        keys = hash_names(self.dataset.image_names("train").to_pylist())
        classes = len(self.dataset.schema.label.classes)
        expected = self.draws.images_of(keys, models)
        kinds = {"sample": np.int32, "label": np.int32, "top1": np.int32, "probability": np.float32}
        kinds["annotator"] = pd.CategoricalDtype(sorted(name for name, samples in expected.items() if len(samples)))
        tables = [table.astype(kinds) for part in self.ranges if len(table := pd.read_parquet(self._open(part)))]
        if len(at := expected.get(RANDOM_LABELLER, ())):
            drawn = {"annotator": RANDOM_LABELLER, "label": self.draws.random_labels(keys[at], classes), "top1": -1}
            tables.append(pd.DataFrame({"sample": at, **drawn, "probability": 1 / classes}).astype(kinds))
        rows = _joined(tables).sort_values(["sample", "annotator"], ignore_index=True)
        for name, samples in rows.groupby("annotator", observed=False)["sample"]:
            assert np.array_equal(samples, expected[name]), f"{name} has not labelled each of its images once"
        return rows

    def _open(self, part: range) -> pa.BufferReader:
        """Return a reader over the saved labels of `part`."""
        return arrow_reader(self._path(part).read_bytes())

    def _path(self, part: range) -> Location:
        return self.folder / f"{part.start:09d}-{part.stop:09d}.parquet"


def _joined(tables: list[pd.DataFrame]) -> pd.DataFrame:
    """Concatenate `tables`, skipping empty ones, which would change the columns' types."""
    return pd.concat([table for table in tables if len(table)] or tables, ignore_index=True)


class AnnotatorScores(TypedDict):
    """How well one annotator of a relabelling matches the data's original labels."""

    annotator: str  # the model's name, or "random"
    images: int  # how many images it labelled
    agreement: float  # the share of its sampled labels that equal the original label
    top1_accuracy: NotRequired[float]  # the same share for its likeliest classes. Absent for "random"
    parameters: NotRequired[int]  # the model's size. Absent for "random"


def annotator_table(rows: pd.DataFrame, dataset: Dataset, cards: Sequence[CheckedModel]) -> list[AnnotatorScores]:
    """Score each annotator's `rows` against the labels of `dataset`, as in Table 4 of the TRAM paper.

    `cards` give the models' sizes.
    """
    original = dataset.samples("train").annotations
    truth = pd.DataFrame({"sample": original.images, "truth": original.label})
    sizes = {card.source.name: card.parameters for card in cards}
    table = []
    for name, labelled in rows.groupby("annotator", observed=True):
        pairs = labelled.merge(truth, on="sample")
        agreement = float((pairs["label"] == pairs["truth"]).mean())
        scores = AnnotatorScores(annotator=name, images=len(labelled), agreement=agreement)
        if name in sizes:
            scores["top1_accuracy"] = float((pairs["top1"] == pairs["truth"]).mean())
            scores["parameters"] = sizes[name]
        table.append(scores)
    return table
