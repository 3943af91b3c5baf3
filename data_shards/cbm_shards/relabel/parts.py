"""A relabelling's work: cut into parts, committed one by one, and put together at the end."""

import json
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from cbm_core.storage.files import Location, atomic
from cbm_shards.format.arrow_buffers import arrow_reader
from cbm_shards.format.dataset import Dataset
from cbm_shards.relabel.annotator_models import ModelCard
from cbm_shards.relabel.draws import RANDOM_LABELLER, Draws, keys_of
from cbm_shards.relabel.labeller import Task

# A part is a shard, or a piece of one where that would be too much to lose in a crash.
IMAGES_PER_PART = {"one annotator": 2048, "all annotators": 256}
BYTES_PER_PARAMETER = 4


def model_groups(cards: Sequence[ModelCard], most_bytes: float) -> list[list[ModelCard]]:
    """Each model joins the first group with room. One that is too large for any is a group by itself."""
    groups: list[list[ModelCard]] = []
    for card in cards:
        room = most_bytes / BYTES_PER_PARAMETER - card.parameters
        if (group := next((g for g in groups if sum(other.parameters for other in g) <= room), None)) is None:
            groups.append(group := [])
        group.append(card)
    return groups


class Parts:
    """Only the driver writes, so a task that is run twice is still stored once."""

    def __init__(self, folder: Location, dataset: Dataset, draws: Draws) -> None:
        self.folder, self.dataset, self.draws = folder, dataset, draws
        most = IMAGES_PER_PART["all annotators" if draws.beta else "one annotator"]
        self.ranges: list[range] = []
        for shard in dataset.split("train").shards:
            start, count = self.ranges[-1].stop if self.ranges else 0, math.ceil(shard.images / most)
            self.ranges += [
                range(start + shard.images * n // count, start + shard.images * (n + 1) // count) for n in range(count)
            ]

    def finished_models(self, part: range) -> list[str]:
        try:
            stored = self._open(part)
        except FileNotFoundError:
            return []
        try:
            table = pq.read_table(stored, page_checksum_verification=True)
            return list(json.loads((table.schema.metadata or {})[b"models"]))
        except (OSError, ValueError, KeyError):  # a damaged part is done again
            return []

    def tasks_left(self, groups: Sequence[Sequence[ModelCard]]) -> Iterator[Task]:
        """Group by group, so that a worker loads each model once."""
        finished = {part: self.finished_models(part) for part in self.ranges}
        for group in groups:
            sources = tuple(card.source for card in group)
            for part in self.ranges:
                if left := tuple(source.name for source in sources if source.name not in finished[part]):
                    yield Task(part, sources, left)

    def commit(self, task: Task, rows: pd.DataFrame) -> None:
        path, earlier = self._path(task.part), self.finished_models(task.part)
        table = pa.Table.from_pandas(
            _joined([pd.read_parquet(self._open(task.part)), rows]) if earlier else rows, preserve_index=False
        )
        with atomic(path) as scratch:
            table = table.replace_schema_metadata({"models": json.dumps([*earlier, *task.models])})
            pq.write_table(table, scratch, write_page_checksum=True)

    def assemble(self, models: Sequence[str]) -> pd.DataFrame:
        """Every label, by image and then by annotator. The random labeller needs no work, and has no top class."""
        keys, classes = keys_of(self.dataset.image_names("train").to_pylist()), len(self.dataset.schema.label.classes)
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
        return arrow_reader(self._path(part).read_bytes())

    def _path(self, part: range) -> Location:
        return self.folder / f"{part.start:09d}-{part.stop:09d}.parquet"


def _joined(tables: list[pd.DataFrame]) -> pd.DataFrame:
    return pd.concat([table for table in tables if len(table)] or tables, ignore_index=True)


def annotator_table(rows: pd.DataFrame, dataset: Dataset, cards: Sequence[ModelCard]) -> list[dict[str, Any]]:
    """As Table 4 of the paper: each annotator's top class, and its sampled label, against the data's own labels."""
    clean = dataset.samples("train").annotations
    truth = pd.DataFrame({"sample": np.repeat(np.arange(len(clean.first_row) - 1), np.diff(clean.first_row))})
    truth["truth"] = clean.label
    sizes = {card.source.name: card.parameters for card in cards}
    table = []
    for name, own in rows.groupby("annotator", observed=True):
        pairs = own.merge(truth, on="sample")
        row = {"annotator": name, "images": len(own), "agreement": float((pairs["label"] == pairs["truth"]).mean())}
        if name in sizes:
            row |= {"top1_accuracy": float((pairs["top1"] == pairs["truth"]).mean()), "parameters": sizes[name]}
        table.append(row)
    return table
