"""Opens the labels that are audited with another model's probabilities: a data set, a table, or an array.

A table is packed into a temporary data set without images. So it is read as `cbm pack table` reads it, and the rest of
the audit is the same as for a run.
"""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from cbm_core.errors import UserError, short_list
from cbm_core.events import Emit, Notice
from cbm_core.images.inputs import is_path
from cbm_core.storage.files import as_name_list, to_location
from cbm_shards.format.dataset import Dataset
from cbm_shards.format.source import ANNOTATOR_COLUMN_NAME
from cbm_shards.importers.table import import_table
from cbm_shards.importers.table_columns import TableOptions
from cbm_shards.importers.table_grades import split_grades
from cbm_shards.packing.pack import pack
from cbm_shards.tables.table_files import TableFile, TextTable
from cbm_shards.tables.table_headers import ROLE_HEADERS, fold_header

PLACE = "place in the array"  # a column that keeps a row without a label from being dropped as empty


class LabelOptions(NamedTuple):
    """How to read a table of labels. `audit` explains the fields."""

    image: str | None = None
    label: str | Sequence[str] = ()
    label_columns: str | None = None
    multi_label: bool = False
    ordinal: bool = False
    grades: str | Sequence[str] = ()
    missing: str | Sequence[str] | None = None
    blank: str | None = None

    def refuse_unless_unset(self) -> None:
        """Raise a `UserError` if any option is set, for labels that are packed already."""
        if given := [f"--{name.replace('_', '-')}" for name, value in self._asdict().items() if value]:
            raise UserError(
                f"These are for a table of labels, and not for a run or a packed data set: {', '.join(given)}."
            )


class OutsideLabels(NamedTuple):
    """The labels to audit."""

    dataset: Dataset
    id_header: str | None = None  # the table's column that names the images
    image_of_row: list[str] | None = None  # for each row of the table. None for a packed data set
    table: TextTable | None = None  # as it was read
    pandas_index: pd.Index | None = None  # of a DataFrame or a Series


@contextmanager
def opened_labels(
    given: Any, options: LabelOptions, annotator: str | None, reading: TableFile, emit: Emit
) -> Iterator[OutsideLabels]:
    """Yield the labels as a data set.

    Args:
        given: A packed data set, a table's file, a DataFrame, or an array or a list of labels.
        options: How to read a table.
        annotator: The table's column of annotators. By default it is found by its name.
        reading: Has the sheet, the encoding and the decimal mark.
        emit: Receives the warnings about the table.
    """
    if is_path(given) and to_location(given).is_dir():
        options.refuse_unless_unset()
        yield OutsideLabels(Dataset(given))
        return
    index = given.index if isinstance(given, pd.DataFrame | pd.Series) else None
    if not (is_path(given) or isinstance(given, pd.DataFrame)):
        given, options = _as_frame(given, options)
    labels = as_name_list(options.label) or ["label"]
    table = replace(reading, source=given).read(list(filter(None, [options.image, labels[0]])))
    if not options.label and options.multi_label and not table.find_headers("label"):
        labels = ["*"]
    image = options.image or id_header_among(table.headers)
    annotators = [annotator] if annotator else list(filter(ANNOTATOR_COLUMN_NAME.fullmatch, table.headers))
    has_rater_columns = options.label_columns == "raters"
    table_options = TableOptions(
        image=image or "",
        label=labels[0],
        more_labels=labels[1:],
        label_columns=options.label_columns,
        multi_label=options.multi_label,
        blank=options.blank,
        verb="read",
        ordinal=options.ordinal or bool(options.grades),
        grades=split_grades(options.grades),
        missing=None if options.missing is None else as_name_list(options.missing),
        privileged=[] if has_rater_columns else annotators,
        kinds={} if has_rater_columns else dict.fromkeys(annotators, "categorical"),
        feature_array=np.zeros((len(table.cells), 1)),
        split="none",
        group="none",
        val_fraction=0,
        test_fraction=0,
        skip_unlabelled=True,
        sheet=reading.sheet,
        encoding=reading.encoding,
    )
    source = import_table(to_location(given) if is_path(given) else given, table_options)
    for note in source.notes:
        emit(Notice(note, warning=True))
    ids = table.with_headers_matching([image]).column(image) if image else table.cells.index.astype(str)
    with tempfile.TemporaryDirectory(prefix="cbm-labels-") as scratch:
        pack(source, Path(scratch) / "labels")
        yield OutsideLabels(Dataset(Path(scratch) / "labels"), image, list(ids), table, index)


def id_header_among(headers: Sequence[str]) -> str | None:
    """Return the one of `headers` that is named like a column of images or of ids, or None if there is none."""
    found = [header for header in headers if ROLE_HEADERS["image"].fullmatch(header) or fold_header(header) == "id"]
    if len(found) > 1 and "image" not in found:
        raise UserError(f"Any of {short_list(found)} may name the images. Choose one with --image.")
    return "image" if "image" in found else next(iter(found), None)


def _as_frame(labels: Any, options: LabelOptions) -> tuple[pd.DataFrame, LabelOptions]:
    """Return an array or a list of `labels` as a table, and `options` that name its columns."""
    labels = labels.numpy(force=True) if hasattr(labels, "permute") else labels
    if isinstance(labels, list) and _is_matrix(labels, options):
        labels = np.array(labels, object)
    places = {PLACE: range(len(labels))}
    if getattr(labels, "ndim", 1) == 1:
        return pd.DataFrame({"label": list(labels), **places}), options._replace(label="label")
    if not (options.multi_label or options.label_columns):
        raise UserError(
            'The labels have several columns. Add multi_label=True, or label_columns="raters" or "classes".'
        )
    frame = pd.DataFrame(labels).rename(columns=str)
    return frame.assign(**places), options._replace(label=list(frame.columns))


def _is_matrix(rows: list[Any], options: LabelOptions) -> bool:
    """Return True if the lists `rows` are a table's rows, and not each image's list of findings."""
    if not all(map(pd.api.types.is_list_like, rows)) or len(set(map(len, rows))) != 1 or len(rows[0]) < 2:
        return False
    return bool(options.label_columns) or all(pd.isna(cell) or cell in (0, 1) for row in rows for cell in row)
