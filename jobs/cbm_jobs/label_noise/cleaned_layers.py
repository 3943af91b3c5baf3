"""A cleaned layer: a data set's own annotations with some changed, weighted or left out."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

from cbm_core.errors import UserError
from cbm_core.storage.files import Location
from cbm_shards.format.annotations import is_reviewed, reviewed_column
from cbm_shards.format.annotators import annotator_names
from cbm_shards.format.dataset import Dataset
from cbm_shards.format.source import WEIGHT, concept_column
from cbm_shards.packing.layers import layer_manifest, seen_from
from cbm_shards.packing.shard_writer import write_parquet

CHANGES = ["image", "split", "annotator", "column", "before", "after", "reason"]


class EditedSplit:
    """One split's rows, as text where they are not numbers, with a record of each change."""

    def __init__(self, dataset: Dataset, name: str, annotator: str | None) -> None:
        self.name, self._stored = name, dataset.rows(name)
        self.rows = pd.DataFrame({"image": dataset.row_images(name).to_pandas().astype(object)})
        self.rows["annotator"] = annotator_names(dataset, name, annotator).astype(object)
        self.is_kept = np.ones(len(self.rows), np.bool_)
        self.changes: list[pd.DataFrame] = []
        self._edited: dict[str, pd.Series] = {}
        self._reviewed: dict[str, NDArray[np.bool_]] = {}  # the columns that have new verdicts

    @property
    def is_edited(self) -> bool:
        """A verdict that confirms a label changes nothing, but has to be stored."""
        return bool(self.changes or self._reviewed)

    def is_reviewed(self, concept: str | None) -> NDArray[np.bool_]:
        """For each row, whether a person has settled the concept (None is the label), here or in an earlier layer."""
        name = reviewed_column(concept)
        return self._reviewed[name] if name in self._reviewed else is_reviewed(self._stored, concept)

    def mark_reviewed(self, concept: str | None, rows: pd.Index) -> None:
        marks = self.is_reviewed(concept)
        marks[rows] = True
        self._reviewed[reviewed_column(concept)] = marks

    def original(self, concept: str | None) -> pd.Series:
        """The label, or a concept. Yes and no are the texts 1 and 0."""
        column = self._stored[_column(concept)]
        return (column if pa.types.is_floating(column.type) else column.cast(pa.string())).to_pandas().astype(object)

    def now(self, concept: str | None) -> pd.Series:
        return self._edited[name] if (name := _column(concept)) in self._edited else self.original(concept)

    def set(self, concept: str | None, values: pd.Series, reason: str) -> None:
        """`values` is indexed by row. None makes a concept unknown."""
        own = self.now(concept).copy()
        values = values[self.is_kept[values.index]]
        values = values[(own[values.index] != values) & (own[values.index].notna() | values.notna())]
        if len(values):
            self._note(values.index, _column(concept), own[values.index], values, reason)
            own[values.index] = values
            self._edited[_column(concept)] = own

    def drop(self, rows: pd.Index, reason: str) -> None:
        rows = rows[self.is_kept[rows]]
        self._note(rows, "label", self.original(None)[rows], None, reason)
        self.is_kept[rows] = False

    def weigh(self, weights: pd.Series, reason: str) -> None:
        has_some = WEIGHT in self._stored.column_names
        own = self._edited.get(
            WEIGHT, self._stored[WEIGHT].to_pandas() if has_some else pd.Series(1.0, self.rows.index)
        ).astype(float)
        weights = weights[self.is_kept[weights.index] & (own[weights.index] != weights)]
        if len(weights):
            self._note(weights.index, WEIGHT, own[weights.index], weights, reason)
            own[weights.index] = weights
            self._edited[WEIGHT] = own

    def table(self) -> pa.Table:
        table = self._stored
        for name, values in self._edited.items():
            kind = pa.float32() if name == WEIGHT else table[name].type
            column = pa.array(values, pa.float64() if pa.types.is_floating(kind) else pa.string(), from_pandas=True)
            column = column.dictionary_encode() if pa.types.is_dictionary(kind) else column.cast(kind)
            table = _with_column(table, name, column)
        for name, marks in self._reviewed.items():
            table = _with_column(table, name, pa.array(marks))
        return table.filter(self.is_kept)

    def _note(self, rows: pd.Index, column: str, before: pd.Series, after: Any, reason: str) -> None:
        if len(rows):
            change = self.rows.loc[rows].assign(
                split=self.name, column=column, before=before, after=after, reason=reason
            )
            self.changes.append(change[CHANGES])


def _with_column(table: pa.Table, name: str, column: pa.Array) -> pa.Table:
    if name in table.column_names:
        return table.set_column(table.column_names.index(name), name, column)
    return table.append_column(name, column)


def _column(concept: str | None) -> str:
    return "label" if concept is None else concept_column(concept)


def write_cleaned_layer(base: Dataset, out: Location, edited: Mapping[str, EditedSplit]) -> None:
    """Write the annotations, and last the manifest. A split that was not edited keeps the file that it had."""
    splits = {}
    for name, split in base.manifest.splits.items():
        splits[name] = own = seen_from(out, base, split)
        if edited[name].is_edited:
            rows = edited[name].table()
            if not (images := len(rows["sample"].unique())):
                raise UserError(f"That would leave no image in {name}.")
            counts = {"images": images, "rows": len(rows), "dropped": split.images + split.dropped - images}
            splits[name] = own.model_copy(
                update={**counts, "annotations": write_parquet(out, f"annotations/{name}.parquet", rows)}
            )
    layer_manifest(out, base, splits=splits, cleaned=True).write(out)
