"""A split's annotation rows: encoded as numbers for training, and gathered into batches.

An image has one row for each time that it was annotated, so there can be more rows than images.
"""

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
from cbm_shards.format.source import WEIGHT, finding_column, privileged_column, value_column
from cbm_shards.hashed_rng import Indices, Reals

UNKNOWN = -1  # the code of a missing value, or of a category that the schema does not have
ROWS_AT_ONCE = 2**18


def reviewed_column(concept: str | None) -> str:
    """Return the name of the column that marks where a person has reviewed `concept`, or the label if that is None.

    Only layers from `cbm clean` have such columns.
    """
    return "reviewed" if concept is None else f"reviewed/{concept}"


def is_reviewed(rows: pa.Table, concept: str | None) -> NDArray[np.bool_]:
    """Return for each of the stored `rows` whether a person has reviewed `concept`, or the label if that is None."""
    if (name := reviewed_column(concept)) not in rows.column_names:
        return np.zeros(len(rows), np.bool_)
    return np.array(rows[name].fill_null(False).to_numpy(), np.bool_)


@dataclass(frozen=True)
class Annotations:
    """The encoded annotation rows of some images, grouped by image."""

    first_row: Indices  # (images + 1,) image i has the rows from first_row[i] up to first_row[i + 1]
    label: NDArray[Any]  # (rows,) a class index or a real value, or (rows, findings) with 0, 1 and NaN
    concepts: NDArray[np.float32]  # (rows, concepts) 0 or 1, a category's index or a z-score; NaN where missing
    privileged: NDArray[np.signedinteger[Any]]  # (rows, privileged columns) a category's or a bin's index, or UNKNOWN
    weight: NDArray[np.float32] | None = None  # (rows,) the weight of each label, with a mean of 1 over the split

    @classmethod
    def read(cls, stored: pa.BufferReader, schema: Schema, images: int) -> Self:
        """Read the Parquet file `stored` of a split with `images` images, and encode its rows by `schema`.

        It reads in parts and into the smallest types, because ImageNet-PI has 20 million rows.
        """
        file = pq.ParquetFile(stored)
        stored_names = set(file.schema_arrow.names)
        rows = file.metadata.num_rows
        widest = max((feature.width for feature in schema.privileged), default=1)
        findings = list(map(finding_column, schema.label.findings))
        label_type = np.min_scalar_type(-len(schema.label.classes)) if schema.label.classes else np.float32
        label = np.empty((rows, len(findings)) if findings else rows, label_type)
        concepts = np.empty((rows, len(schema.concepts)), np.float32)
        privileged = np.empty((rows, len(schema.privileged)), np.min_scalar_type(-widest))
        counts = np.zeros(images + 1, np.int64)
        start = 0
        names = [value_column(schema.label, concept.name) for concept in schema.concepts]
        names += findings or ["label"]
        names += [privileged_column(feature.name) for feature in schema.privileged]
        names = [name for name in dict.fromkeys(names) if name in stored_names]  # other data may lack some
        for part in file.iter_batches(ROWS_AT_ONCE, columns=["sample", *names], use_threads=False):
            span = slice(start, start + len(part))
            start = span.stop
            np.add.at(counts, part["sample"].to_numpy() + 1, 1)
            for position, name in enumerate(findings):
                label[span, position] = _reals(part[name]) if name in stored_names else np.nan
            if not findings:
                classes = schema.label.classes
                label[span] = _codes(part["label"], classes) if classes else _reals(part["label"])
            for position, concept in enumerate(schema.concepts):
                name = value_column(schema.label, concept.name)
                concepts[span, position] = _concept_codes(part[name], concept) if name in stored_names else np.nan
            for position, feature in enumerate(schema.privileged):
                privileged[span, position] = _privileged_codes(part[privileged_column(feature.name)], feature)
        weight = _reals(file.read([WEIGHT])[WEIGHT]) if WEIGHT in stored_names else None
        relative = None if weight is None else (weight / weight.mean()).astype(np.float32)
        return cls(np.cumsum(counts), label, concepts, privileged, relative)

    @property
    def images(self) -> Indices:
        """The position of each row's image, of shape (rows,)."""
        return np.repeat(np.arange(len(self.first_row) - 1), np.diff(self.first_row))

    @property
    def weights(self) -> NDArray[np.float32]:
        """The weight of each row's label, of shape (rows,). All are 1 if the data stores no weights."""
        return np.ones(len(self.label), np.float32) if self.weight is None else self.weight

    @property
    def strata(self) -> NDArray[Any]:
        """The (rows,) values to stratify by: the label, or a row's rarest finding, counted from 1, and 0 for none."""
        if self.label.ndim == 1:
            return self.label
        is_present = self.label == 1
        rarest_first = is_present.sum(0).argsort(kind="stable")
        return np.where(is_present.any(1), rarest_first[is_present[:, rarest_first].argmax(1)] + 1, 0)

    def has_known_labels(self) -> NDArray[np.bool_]:
        """Return for each image whether the schema has the classes of all its rows, or any of their findings."""
        if self.label.ndim == 2:
            return np.logical_or.reduceat(~np.isnan(self.label).all(1), self.first_row[:-1])
        is_known: NDArray[np.bool_] = np.logical_and.reduceat(
            (self.label != UNKNOWN) | (self.label.dtype.kind == "f"), self.first_row[:-1]
        )
        return is_known

    def take(self, samples: Indices) -> "Annotations":
        """Return the annotations of the images at the positions `samples`, in that order."""
        owner, rows = self._rows_of(samples)
        first_row = np.searchsorted(owner, np.arange(len(samples) + 1))
        weight = None if self.weight is None else self.weight[rows]
        return Annotations(first_row, self.label[rows], self.concepts[rows], self.privileged[rows], weight)

    def followed_by(self, other: "Annotations") -> "Annotations":
        """Return these annotations with those of `other` appended."""
        return Annotations(
            np.concatenate([self.first_row, other.first_row[1:] + self.first_row[-1]]),
            np.concatenate([self.label, other.label]),
            np.concatenate([self.concepts, other.concepts]),
            np.concatenate([self.privileged, other.privileged]),
            None if self.weight is None and other.weight is None else np.concatenate([self.weights, other.weights]),
        )

    def with_unlabelled(self, other: "Annotations") -> "Annotations":
        """Return these annotations with the unlabelled rows of `other` appended.

        The new rows get a placeholder label and a weight of 0. The other weights are scaled so that the mean stays 1.
        """
        placeholder = np.nan if self.label.ndim == 2 else self.label[0]
        unlabelled = replace(other, label=np.full_like(other.label, placeholder), weight=other.weights * 0)
        both = self.followed_by(unlabelled)
        return replace(both, weight=both.weights * np.float32(len(both.label) / len(self.label)))

    def batch(self, image: torch.Tensor, samples: Indices, global_batch: Indices) -> Batch:
        """Build a `Batch` from some images and their annotation rows.

        Every rank holds all annotations, so it can compute the global batch's loss weights without communication.

        Args:
            image: The pixels, (B, 3, H, W), or the stored features, (B, D).
            samples: The positions of those B images in the split.
            global_batch: The positions of the images that all ranks together load in this step.
        """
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
        """For all rows of the images `samples`, return each row's position in `samples`, and its row number."""
        first = self.first_row[samples]
        counts = self.first_row[samples + 1] - first
        owner = np.repeat(np.arange(len(samples)), counts)
        return owner, np.arange(len(owner)) + (first - (np.cumsum(counts) - counts))[owner]


def _concept_codes(column: pa.Array, concept: Concept) -> NDArray[Any]:
    """Encode a concept's column: a category becomes its index, a number is standardised, and a gap is NaN."""
    if concept.kind != "categorical":
        return (_reals(column) - concept.mean) / concept.std
    codes = _codes(column, concept.categories)
    return np.where(codes == UNKNOWN, np.nan, codes)


def _privileged_codes(column: pa.Array, feature: Privileged) -> NDArray[Any]:
    """Encode a privileged column: a category becomes its index, a number its bin, and a gap is UNKNOWN."""
    if feature.kind == "categorical":
        return _codes(column, feature.categories)
    reals = _reals(column)
    return np.where(np.isnan(reals), UNKNOWN, np.searchsorted(feature.edges, reals))


def _reals(column: pa.Array) -> Reals:
    """Return `column` as float64, with NaN for missing values."""
    values: Reals = column.cast(pa.float64()).to_numpy(zero_copy_only=False)
    return values


def _codes(column: pa.DictionaryArray, names: Sequence[str]) -> NDArray[np.int32]:
    """Return the index in `names` of each value of `column`, or UNKNOWN."""
    positions = pc.index_in(column.dictionary.cast(pa.string()), pa.array(names, pa.string()))
    codes: NDArray[np.int32] = positions.take(column.indices).fill_null(UNKNOWN).to_numpy()
    return codes
