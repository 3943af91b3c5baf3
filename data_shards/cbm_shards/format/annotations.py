"""A split's annotation rows, encoded for training and gathered into batches."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import torch
from numpy.typing import NDArray

from cbm_core.batch import Batch
from cbm_core.schema import Concept, Privileged, Schema
from cbm_shards.format.source import WEIGHT, concept_column, privileged_column
from cbm_shards.hashed_rng import Indices, Reals

UNKNOWN = -1
ROWS_AT_ONCE = 2**18


def reviewed_column(concept: str | None) -> str:
    """The column of a cleaned layer that is true where a person has settled this concept, or the label for None."""
    return "reviewed" if concept is None else f"reviewed/{concept}"


def is_reviewed(rows: pa.Table, concept: str | None) -> NDArray[np.bool_]:
    """For each stored row, whether a person has settled this concept, or the label for None."""
    if (name := reviewed_column(concept)) not in rows.column_names:
        return np.zeros(len(rows), np.bool_)
    return np.array(rows[name].fill_null(False).to_numpy(), np.bool_)


@dataclass(frozen=True)
class Annotations:
    first_row: Indices  # sample i has the rows first_row[i] to first_row[i + 1]
    label: NDArray[Any]
    concepts: NDArray[np.float32]
    privileged: NDArray[np.signedinteger[Any]]
    weight: NDArray[np.float32] | None = None  # of each row's label, with a mean of 1 over the split

    @classmethod
    def read(cls, stored: pa.BufferReader, schema: Schema, images: int) -> Self:
        """A part at a time, into the smallest types: ImageNet-PI has 20 million rows."""
        file = pq.ParquetFile(stored)
        stored_names = set(file.schema_arrow.names)
        rows, widest = file.metadata.num_rows, max((feature.width for feature in schema.privileged), default=1)
        label = np.empty(rows, np.float32 if schema.label.is_real else np.min_scalar_type(-len(schema.label.classes)))
        concepts = np.empty((rows, len(schema.concepts)), np.float32)
        privileged = np.empty((rows, len(schema.privileged)), np.min_scalar_type(-widest))
        counts, start = np.zeros(images + 1, np.int64), 0
        names = [concept_column(c.name) for c in schema.concepts] + [
            privileged_column(f.name) for f in schema.privileged
        ]
        names = [name for name in names if name in stored_names]  # other data may lack a model's concept
        for part in file.iter_batches(ROWS_AT_ONCE, columns=["sample", "label", *names], use_threads=False):
            own, start = slice(start, start + len(part)), start + len(part)
            np.add.at(counts, part["sample"].to_numpy() + 1, 1)
            label[own] = _reals(part["label"]) if schema.label.is_real else _codes(part["label"], schema.label.classes)
            for position, concept in enumerate(schema.concepts):
                name = concept_column(concept.name)
                concepts[own, position] = _concept_codes(part[name], concept) if name in stored_names else np.nan
            for position, feature in enumerate(schema.privileged):
                privileged[own, position] = _privileged_codes(part[privileged_column(feature.name)], feature)
        weight = _reals(file.read([WEIGHT])[WEIGHT]) if WEIGHT in stored_names else None
        relative = None if weight is None else (weight / weight.mean()).astype(np.float32)
        return cls(np.cumsum(counts), label, concepts, privileged, relative)

    @property
    def images(self) -> Indices:
        """Each row's."""
        return np.repeat(np.arange(len(self.first_row) - 1), np.diff(self.first_row))

    @property
    def weights(self) -> NDArray[np.float32]:
        return np.ones(len(self.label), np.float32) if self.weight is None else self.weight

    def has_known_labels(self) -> NDArray[np.bool_]:
        """For each image, whether the schema has the classes of all its rows."""
        is_known: NDArray[np.bool_] = np.logical_and.reduceat(
            (self.label != UNKNOWN) | (self.label.dtype.kind == "f"), self.first_row[:-1]
        )
        return is_known

    def take(self, samples: Indices) -> "Annotations":
        owner, rows = self._rows_of(samples)
        first_row = np.searchsorted(owner, np.arange(len(samples) + 1))
        weight = None if self.weight is None else self.weight[rows]
        return Annotations(first_row, self.label[rows], self.concepts[rows], self.privileged[rows], weight)

    def followed_by(self, other: "Annotations") -> "Annotations":
        return Annotations(
            np.concatenate([self.first_row, other.first_row[1:] + self.first_row[-1]]),
            np.concatenate([self.label, other.label]),
            np.concatenate([self.concepts, other.concepts]),
            np.concatenate([self.privileged, other.privileged]),
            None if self.weight is None and other.weight is None else np.concatenate([self.weights, other.weights]),
        )

    def with_unlabelled(self, other: "Annotations") -> "Annotations":
        """Those rows get a stand-in for a label, and no weight. The others' weights keep the mean at 1."""
        standing_in = replace(other, label=np.full_like(other.label, self.label[0]), weight=other.weights * 0)
        both = self.followed_by(standing_in)
        return replace(both, weight=both.weights * np.float32(len(both.label) / len(self.label)))

    def batch(self, image: torch.Tensor, samples: Indices, global_batch: Indices) -> Batch:
        """Every rank holds all annotations, so it counts the global batch's without asking the others."""
        owner, rows = self._rows_of(samples)
        global_rows = rows if len(samples) == len(global_batch) else self._rows_of(global_batch)[1]
        known_counts = (~np.isnan(self.concepts[global_rows])).sum(0, dtype=np.float32)
        label, concepts = self.label[rows], self.concepts[rows]
        share = torch.full((len(rows),), 1 / len(global_rows))
        return Batch(
            image=image,
            sample=torch.from_numpy(samples),
            owner=torch.from_numpy(owner),
            row=torch.from_numpy(rows),
            label=torch.from_numpy(label if label.dtype.kind == "f" else label.astype(np.int64)),
            concepts=torch.from_numpy(concepts),
            privileged=torch.from_numpy(self.privileged[rows].astype(np.int64)),
            row_weight=share if self.weight is None else share * torch.from_numpy(self.weight[rows]),
            concept_weight=torch.from_numpy(~np.isnan(concepts) / np.maximum(known_counts, 1)),
            global_size=len(global_batch),
        )

    def _rows_of(self, samples: Indices) -> tuple[Indices, Indices]:
        first = self.first_row[samples]
        counts = self.first_row[samples + 1] - first
        owner = np.repeat(np.arange(len(samples)), counts)
        return owner, np.arange(len(owner)) + (first - (np.cumsum(counts) - counts))[owner]


def _concept_codes(column: pa.Array, concept: Concept) -> NDArray[Any]:
    if concept.kind != "categorical":
        return (_reals(column) - concept.mean) / concept.std
    codes = _codes(column, concept.categories)
    return np.where(codes == UNKNOWN, np.nan, codes)


def _privileged_codes(column: pa.Array, feature: Privileged) -> NDArray[Any]:
    if feature.kind == "categorical":
        return _codes(column, feature.categories)
    reals = _reals(column)
    return np.where(np.isnan(reals), UNKNOWN, np.searchsorted(feature.edges, reals))


def _reals(column: pa.Array) -> Reals:
    values: Reals = column.cast(pa.float64()).to_numpy(zero_copy_only=False)
    return values


def _codes(column: pa.DictionaryArray, names: Sequence[str]) -> NDArray[np.int32]:
    positions = pc.index_in(column.dictionary.cast(pa.string()), pa.array(names, pa.string()))
    codes: NDArray[np.int32] = positions.take(column.indices).fill_null(UNKNOWN).to_numpy()
    return codes
