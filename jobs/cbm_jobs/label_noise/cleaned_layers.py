"""Edits a data set's annotations, and writes the result as a cleaned layer.

Throughout, a parameter `concept` names a concept or a finding, or is None for the label.
"""

from collections.abc import Mapping

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

from cbm_core.errors import UserError
from cbm_core.storage.files import Location
from cbm_shards.format.annotations import is_reviewed, reviewed_column
from cbm_shards.format.annotators import annotator_names
from cbm_shards.format.dataset import Dataset
from cbm_shards.format.source import WEIGHT, value_column
from cbm_shards.packing.layers import layer_manifest, split_for_layer
from cbm_shards.packing.shard_writer import write_parquet

CHANGE_COLUMNS = ["image", "split", "annotator", "column", "before", "after", "reason"]


class EditedSplit:
    """The annotation rows of one split, with the edits that have been made to them so far.

    Rows are identified by their position in the stored table. Values are text, except for real numbers. Each method
    that edits takes a `reason`, which is shown in changes.csv, and ignores rows that have been dropped.

    Args:
        dataset: The data set to edit.
        name: The split's name.
        annotator: The privileged column that names the annotators, if there is one.
    """

    def __init__(self, dataset: Dataset, name: str, annotator: str | None) -> None:
        self.name = name
        self.rows = pd.DataFrame({"image": dataset.row_images(name).to_pandas().astype(object)})
        self.rows["annotator"] = annotator_names(dataset, name, annotator).astype(object)
        self.changes: list[pd.DataFrame] = []  # each has CHANGE_COLUMNS
        self._stored = dataset.rows(name)
        self._label = dataset.schema.label
        self._is_kept = np.ones(len(self.rows), np.bool_)
        self._image_of_row, self._images = pd.factorize(self.rows["image"])
        self._new_values: dict[str, pd.Series] = {}  # of only the changed rows, by the columns' stored names
        self._new_review_marks: dict[str, NDArray[np.bool_]] = {}  # whole columns, by their stored names

    @property
    def is_edited(self) -> bool:
        """True if the split has to be written again, which a verdict that only confirms a label also needs."""
        return bool(self.changes or self._new_review_marks)

    def rows_about(self, images: pd.Series) -> pd.Series:
        """Return the image's name for each row that is about one of the `images`, indexed by that row."""
        return self.rows["image"][np.isin(self._image_of_row, self._images.get_indexer(images))]

    def is_reviewed(self, concept: str | None) -> NDArray[np.bool_]:
        """Return True for each row whose `concept` has a person's verdict, from this cleaning or an earlier one."""
        marks = self._new_review_marks.get(reviewed_column(concept))
        return is_reviewed(self._stored, concept) if marks is None else marks

    def mark_reviewed(self, concept: str | None, rows: pd.Index) -> None:
        """Record that `concept` has a person's verdict in `rows`."""
        marks = self.is_reviewed(concept)
        marks[rows] = True
        self._new_review_marks[reviewed_column(concept)] = marks

    def original_values(self, concept: str | None, rows: pd.Index) -> pd.Series:
        """Return the value of `concept` in these `rows` before any edit. Yes and no are the texts 1 and 0."""
        return self._stored_values(self._stored_column(concept), rows)

    def set_values(self, concept: str | None, values: pd.Series, reason: str) -> None:
        """Give `concept` new `values`, which are indexed by row. A value of None makes a concept unknown."""
        self._replace(self._stored_column(concept), values, reason)

    def set_weights(self, weights: pd.Series, reason: str) -> None:
        """Give labels new `weights` in the loss. The weights are indexed by row."""
        self._replace(WEIGHT, weights, reason)

    def drop(self, concept: str | None, rows: pd.Index, reason: str) -> None:
        """Make `concept` unknown in `rows`. For the label, leave the rows out altogether."""
        if concept is not None:
            self.set_values(concept, pd.Series([None] * len(rows), rows, object), reason)
            return
        rows = rows[self._is_kept[rows]]
        before = pd.Series("findings", rows, object) if self._label.findings else self.original_values(None, rows)
        self._record_change("label", before, None, reason)
        self._is_kept[rows] = False

    def edited_table(self) -> pa.Table:
        """Return the stored table with all edits applied."""
        table = self._stored
        for name in self._new_values:
            values = self._current_values(name, self.rows.index)
            kind = pa.float32() if name == WEIGHT else table[name].type
            column = pa.array(values, pa.float64() if pa.types.is_floating(kind) else pa.string(), from_pandas=True)
            column = column.dictionary_encode() if pa.types.is_dictionary(kind) else column.cast(kind)
            table = _with_column(table, name, column)
        for name, marks in self._new_review_marks.items():
            table = _with_column(table, name, pa.array(marks))
        return table.filter(self._is_kept)

    def _stored_column(self, concept: str | None) -> str:
        """Return the name of the stored column that holds `concept`, or the label."""
        return "label" if concept is None else value_column(self._label, concept)

    def _stored_values(self, column: str, rows: pd.Index) -> pd.Series:
        """Return the `rows` of a stored `column`, as numbers or text. Without stored weights, each is 1."""
        if column == WEIGHT and column not in self._stored.column_names:
            return pd.Series(1.0, rows, object)
        values = self._stored[column].take(rows.to_numpy(np.int64))
        values = values if pa.types.is_floating(values.type) else values.cast(pa.string())
        return values.to_pandas().astype(object).set_axis(rows)

    def _current_values(self, column: str, rows: pd.Index) -> pd.Series:
        """Return the `rows` of a stored `column`, with the edits so far."""
        values = self._stored_values(column, rows)
        if (edits := self._new_values.get(column)) is not None:
            edited = rows.intersection(edits.index)
            values.loc[edited] = edits.loc[edited]
        return values

    def _replace(self, column: str, values: pd.Series, reason: str) -> None:
        """Give a stored `column` those `values` that differ from its current ones, and record the change."""
        values = values[self._is_kept[values.index]]
        before = self._current_values(column, values.index)
        is_changed = (before != values) & (before.notna() | values.notna())
        if is_changed.any():
            self._record_change(column, before[is_changed], values[is_changed], reason)
            edits = pd.concat([self._new_values.get(column), values[is_changed].astype(object)])
            self._new_values[column] = edits[~edits.index.duplicated(keep="last")]

    def _record_change(self, column: str, before: pd.Series, after: pd.Series | None, reason: str) -> None:
        if len(before):
            rows = self.rows.loc[before.index]
            change = rows.assign(split=self.name, column=column, before=before, after=after, reason=reason)
            self.changes.append(change[CHANGE_COLUMNS])


def _with_column(table: pa.Table, name: str, column: pa.Array) -> pa.Table:
    """Return `table` with the column `name` replaced, or added."""
    if name in table.column_names:
        return table.set_column(table.column_names.index(name), name, column)
    return table.append_column(name, column)


def write_cleaned_layer(base: Dataset, out: Location, edited: Mapping[str, EditedSplit]) -> None:
    """Write a layer with the edited annotations. A split without edits keeps referring to the file that it had.

    Args:
        base: The data set that was edited.
        out: The layer's folder. Its manifest is written last, so an interrupted layer cannot be opened.
        edited: Every split of `base`, by its name.

    Raises:
        UserError: If a split has no image left.
    """
    splits = {}
    for name, split in base.manifest.splits.items():
        splits[name] = split_for_layer(out, base, split)
        if not edited[name].is_edited:
            continue
        rows = edited[name].edited_table()
        images = len(rows["sample"].unique())
        if not images:
            raise UserError(f"That would leave no image in {name}.")
        update = {
            "images": images,
            "rows": len(rows),
            "dropped": split.images + split.dropped - images,
            "annotations": write_parquet(out, f"annotations/{name}.parquet", rows),
        }
        splits[name] = splits[name].model_copy(update=update)
    layer_manifest(out, base, splits=splits, cleaned=True).write(out)
