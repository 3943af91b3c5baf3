"""A split's annotation rows, encoded for training and gathered into batches."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import torch
from numpy.typing import NDArray

from cbm_core.batch import Batch
from cbm_core.schema import Schema
from cbm_shards.draws import Indices, Reals
from cbm_shards.source import concept_column, privileged_column

UNKNOWN = -1


@dataclass(frozen=True)
class Annotations:
    first_row: Indices  # sample i has the rows first_row[i] to first_row[i + 1]
    label: NDArray[Any]
    concepts: NDArray[np.float32]
    privileged: NDArray[np.signedinteger[Any]]

    @classmethod
    def read(cls, stored: pa.BufferReader, schema: Schema, images: int) -> Self:
        """One column at a time, into the smallest types: ImageNet-PI has 20 million rows."""
        file = pq.ParquetFile(stored)

        def column(name: str) -> pa.ChunkedArray:
            return file.read([name]).column(0)

        rows = file.metadata.num_rows
        first_row = np.searchsorted(column("sample").to_numpy(), np.arange(images + 1, dtype=np.int32))
        if schema.label.is_real:
            label: NDArray[Any] = _reals(column("label")).astype(np.float32)
        else:
            label = _codes(column("label"), schema.label.classes)

        concepts = np.empty((rows, len(schema.concepts)), np.float32)
        for position, concept in enumerate(schema.concepts):
            values = column(concept_column(concept.name))
            if concept.kind == "categorical":
                codes = _codes(values, concept.categories)
                concepts[:, position] = np.where(codes == UNKNOWN, np.nan, codes)
            else:
                concepts[:, position] = (_reals(values) - concept.mean) / concept.std

        widest = max((feature.width for feature in schema.privileged), default=1)
        privileged = np.empty((rows, len(schema.privileged)), np.min_scalar_type(-widest))
        for position, feature in enumerate(schema.privileged):
            values = column(privileged_column(feature.name))
            if feature.kind == "categorical":
                privileged[:, position] = _codes(values, feature.categories)
            else:
                reals = _reals(values)
                privileged[:, position] = np.searchsorted(feature.edges, reals)
                privileged[np.isnan(reals), position] = UNKNOWN
        return cls(first_row, label, concepts, privileged)

    def take(self, samples: Indices) -> "Annotations":
        owner, rows = self._rows_of(samples)
        first_row = np.searchsorted(owner, np.arange(len(samples) + 1))
        return Annotations(first_row, self.label[rows], self.concepts[rows], self.privileged[rows])

    def followed_by(self, other: "Annotations") -> "Annotations":
        return Annotations(
            np.concatenate([self.first_row, other.first_row[1:] + self.first_row[-1]]),
            np.concatenate([self.label, other.label]),
            np.concatenate([self.concepts, other.concepts]),
            np.concatenate([self.privileged, other.privileged]),
        )

    def batch(self, image: torch.Tensor, samples: Indices, global_batch: Indices) -> Batch:
        """Every rank holds all annotations, so it counts the global batch's without asking the others."""
        owner, rows = self._rows_of(samples)
        global_rows = rows if len(samples) == len(global_batch) else self._rows_of(global_batch)[1]
        known_counts = (~np.isnan(self.concepts[global_rows])).sum(0, dtype=np.float32)
        label, concepts = self.label[rows], self.concepts[rows]
        return Batch(
            image=image,
            sample=torch.from_numpy(samples),
            owner=torch.from_numpy(owner),
            row=torch.from_numpy(rows),
            label=torch.from_numpy(label if label.dtype.kind == "f" else label.astype(np.int64)),
            concepts=torch.from_numpy(concepts),
            privileged=torch.from_numpy(self.privileged[rows].astype(np.int64)),
            row_weight=torch.full((len(rows),), 1 / len(global_rows)),
            concept_weight=torch.from_numpy(~np.isnan(concepts) / np.maximum(known_counts, 1)),
            global_size=len(global_batch),
        )

    def _rows_of(self, samples: Indices) -> tuple[Indices, Indices]:
        first = self.first_row[samples]
        counts = self.first_row[samples + 1] - first
        owner = np.repeat(np.arange(len(samples)), counts)
        return owner, np.arange(len(owner)) + (first - (np.cumsum(counts) - counts))[owner]


def _reals(column: pa.ChunkedArray) -> Reals:
    values: Reals = column.cast(pa.float64()).to_numpy()
    return values


def _codes(column: pa.ChunkedArray, names: Sequence[str]) -> NDArray[np.signedinteger[Any]]:
    known = pa.array(names, pa.string())
    parts = [
        pc.index_in(chunk.dictionary.cast(pa.string()), known).take(chunk.indices).fill_null(UNKNOWN).to_numpy()
        for chunk in column.chunks
    ]
    return np.concatenate(parts).astype(np.min_scalar_type(-max(len(names), 1)))
