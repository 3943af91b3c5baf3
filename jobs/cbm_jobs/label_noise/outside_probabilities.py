"""Reads another model's out-of-sample probabilities, and matches them with the classes and images of the labels."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import torch
from torch import Tensor

from cbm_core.answers.spellings import parse_number, spelling_key
from cbm_core.errors import UserError, short_list
from cbm_core.events import Emit, Notice
from cbm_core.images.inputs import is_path
from cbm_core.schema import Label
from cbm_core.storage.files import to_location
from cbm_core.storage.spreadsheets import unescape_formula
from cbm_jobs.label_noise.outside_labels import OutsideLabels, id_header_among
from cbm_jobs.label_noise.probability_order import check_column_order, check_same_row_order
from cbm_shards.format.dataset import Dataset
from cbm_shards.format.source import ANNOTATOR_COLUMN_NAME
from cbm_shards.problems import EXAMPLES, Problems
from cbm_shards.tables.name_matching import match_image_names
from cbm_shards.tables.table_files import TableFile, TextTable, to_text_column
from cbm_shards.tables.table_headers import fold_header
from cbm_shards.tables.vector_columns import Vectors, as_vectors, check_finite, read_vectors

# A header that has a class's name after a prefix, as in p_cat. `cbm predict` writes the first two prefixes.
WITH_PREFIX = re.compile(
    r"(class: |finding: |(?:pred_probs?|prob(?:a|s|ability)?|pred|score|p)(?:[_ :.-]+|(?=\d)))(.+)", re.I
)
OTHER_COLUMNS = re.compile(r"|unnamed.*|labels?|truth|target|prediction|split|fold|index")
# A row may miss a sum of 1 by this much for each class, as rounding to three decimals would, and by this much more.
ROUNDING_PER_CLASS = 0.0005
ROUNDING = 0.02
LEAST_PROBABILITY = 1e-12


class _Probabilities(NamedTuple):
    """A table of probabilities, as it was given."""

    values: Vectors  # (rows, names)
    names: Sequence[str]  # each column's class or finding
    rows: Sequence[Any]  # each row's number, for messages
    images: Sequence[str] | None = None
    others: TextTable | None = None  # a table's other columns


def read_probabilities(
    given: Any, labels: OutsideLabels, splits: Sequence[str], reading: TableFile, emit: Emit
) -> tuple[Dataset, dict[str, Tensor]]:
    """Read the probabilities, and turn them into logits.

    Args:
        given: A table or a DataFrame with a column for each class, a .npy file, or an array.
        labels: The labels that they are about.
        splits: The splits whose images need probabilities.
        reading: Has the sheet, the encoding and the decimal mark.
        emit: Is told what is assumed about the order of the rows and the columns.

    Returns:
        The labels' data set, which now also has the classes that only the probabilities have. Then for each split the
        (images, classes) logits.

    Raises:
        UserError: If the probabilities are not numbers from 0 to 1, do not add up, or do not match the labels.
    """
    dataset = labels.dataset
    label = dataset.schema.label
    if label.is_real:
        raise UserError(f"--probabilities needs classes, grades or findings, and {label.name} is real.")
    problems = Problems(str(given) if is_path(given) else "the probabilities", verb="use")
    if isinstance(given, pd.DataFrame) or (is_path(given) and not str(given).lower().endswith(".npy")):
        table = _from_table(replace(reading, source=given), labels, problems)
    else:
        table = _from_array(given, label, problems)
    _check_values(table, label, problems)
    if extra := [name for name in table.names if name not in label.names]:
        if label.is_ordinal:
            raise UserError(f"The probabilities have other grades too: {short_list(extra)}. Name all with --grades.")
        if label.classes:
            label = label.model_copy(update={"classes": (*label.classes, *extra)})
            dataset = Dataset(dataset.folder, dataset.schema.model_copy(update={"label": label}))

    values = torch.from_numpy(table.values[:, pd.Index(table.names).get_indexer(label.names)]).double()
    least = max(LEAST_PROBABILITY, values[values > 0].min().item() / 2) if values.any() else 0.5  # stands in for a 0
    logits = (values.logit(min(least, 0.25)) if label.findings else values.clamp(min=least).log()).float()
    if is_matched_in_order := table.images is None or (labels.table is not None and labels.id_header is None):
        check_same_row_order(labels, table.others, given)
    row_of_image = _rows_by_image(table, labels, is_matched_in_order, problems)
    by_split = {}
    for split in splits:
        names = dataset.image_names(split).to_pylist()
        rows = row_of_image.reindex(names)
        problems.add_cases(f"These {split} images have no probabilities", list(rows.index[rows.isna()]))
        problems.raise_if_any()
        by_split[split] = logits[rows.to_numpy(np.int64, copy=True)]
    if is_matched_in_order:
        emit(Notice("The rows of the probabilities are taken to be in the order of the labels."))
    if table.others is None:
        emit(Notice(f"Their columns are taken to be {short_list(table.names, 8)}."))
        check_column_order(dataset, splits[0], by_split[splits[0]])
    return dataset, by_split


def _from_array(given: Any, label: Label, problems: Problems) -> _Probabilities:
    """Read an array, whose columns are the class numbers from 0, or else the classes in scikit-learn's order."""
    if not is_path(given) and len(label.classes) == 2 and np.ndim(given) == 1:  # that of the second class
        given = np.stack([1 - np.asarray(given), given], 1)
    values = as_vectors(to_location(given) if is_path(given) else given, "The array of probabilities")
    check_finite(values, range(len(values)), (), problems)
    width = values.shape[1]
    numbers = [parse_number(name) for name in label.names]
    by_number = {
        int(n): name for n, name in zip(numbers, label.names, strict=True) if n is not None and n in range(width)
    }
    if len(by_number) == label.width:
        names = [by_number.get(number, str(number)) for number in range(width)]
    elif width != label.width:
        kind = label.kind_in_words
        raise UserError(
            f"The probabilities have {width:,} columns, and the labels {label.width:,} {kind}: "
            f"{short_list(label.names, 5)}. Give them as a table whose headers are the {kind}."
        )
    elif label.is_ordinal and None in numbers:
        raise UserError("With grades in words, an array's order is unclear. Give a table whose headers are the grades.")
    else:
        names = list(label.names) if label.findings else sorted(label.names, key=None if None in numbers else float)
    return _Probabilities(values, names, range(len(values)))


def _from_table(file: TableFile, labels: OutsideLabels, problems: Problems) -> _Probabilities:
    """Read a table whose headers are the classes, perhaps after a prefix such as `p_`, and may name the images."""
    label = labels.dataset.schema.label
    wanted = list(filter(None, [labels.id_header]))
    by_header: dict[str, str] = {}

    def choose_columns(headers: Sequence[str]) -> list[str]:
        by_header.update(_classes_by_header(headers, labels))
        return list(by_header)

    table = file.read(wanted, raw_headers=choose_columns).with_headers_matching(wanted)
    if len(set(by_header.values())) < table.raw.columns.num_columns:
        raise UserError(f"{file.name} has two columns for one class. Keep one.")
    for header, name in list(by_header.items()):
        if name not in label.names and not _may_be_probabilities(column := table.raw.columns[header]):
            del by_header[header]  # it holds ids or remarks
            text = to_text_column(column).iloc[table.cells.index - table.raw.first_row]
            table = table.with_new_columns({header: text.set_axis(table.cells.index)})
    values = read_vectors(table, list(by_header), file.decimal, problems, "Give a probability from 0 to 1.")
    key = labels.id_header if labels.id_header in table.headers else id_header_among(table.headers)
    images = None if key is None else list(map(unescape_formula, table.column(key)))
    return _Probabilities(values, list(by_header.values()), table.cells.index, images, table)


def _may_be_probabilities(column: pa.ChunkedArray) -> bool:
    """Return True if the first cells of `column` have numbers, with either decimal mark, and none is above 1."""
    numbers = (parse_number(str(cell).replace(",", ".")) for cell in column[:EXAMPLES].to_pylist())
    return max((number for number in numbers if number is not None), default=np.inf) <= 1


def _classes_by_header(headers: Sequence[str], labels: OutsideLabels) -> dict[str, str]:
    """Return the class or finding of each column of probabilities. It may be one that no label has."""
    label = labels.dataset.schema.label
    known = {spelling_key(name): name for name in label.names}
    ids = {labels.id_header, id_header_among(headers)}
    by_prefix: dict[str, dict[str, str]] = {"": {}}
    for header in headers:
        if parts := WITH_PREFIX.fullmatch(header):
            by_prefix.setdefault(parts[1], {})[header] = known.get(spelling_key(parts[2]), parts[2])
        is_other = (
            header in ids or OTHER_COLUMNS.fullmatch(fold_header(header)) or ANNOTATOR_COLUMN_NAME.fullmatch(header)
        )
        if spelling_key(header) in known or not (is_other or header == label.name):
            by_prefix[""][header] = known.get(spelling_key(header), header)
    # A prefix wins a tie, since a table of findings has their labels under the plain names.
    columns = max(reversed(by_prefix.values()), key=lambda found: len({*found.values()} & {*label.names}))
    if lacking := [name for name in label.names if name not in columns.values()]:
        place = _first_row_with(lacking[0], labels)
        raise UserError(
            f"The probabilities have no column for {short_list(lacking, 5)}{place}. Their headers are "
            f"{short_list(filter(None, headers), 8)}. Name each after its class, as in {lacking[0]} or p_{lacking[0]}."
        )
    return {header: name for header, name in columns.items() if label.classes or name in label.findings}


def _first_row_with(name: str, labels: OutsideLabels) -> str:
    """Return words that say where the class `name` first occurs in the table of `labels`, or none if it is no cell."""
    rows = [] if labels.table is None else labels.table.cells.index[(labels.table.cells == name).any(axis=1)]
    return f" (first in row {rows[0]} of the labels)" if len(rows) else ""


def _check_values(table: _Probabilities, label: Label, problems: Problems) -> None:
    """Raise unless the probabilities are from 0 to 1, and those of classes add up to 1."""
    problems.raise_if_any()
    values = table.values
    outside = np.flatnonzero((values.min(1) < 0) | (values.max(1) > 1 + 1e-6))
    cases = [f"row {table.rows[n]} ({max(values[n], key=lambda p: abs(p - 0.5)):g})" for n in outside[:EXAMPLES]]
    problems.add_cases(
        "A number is not from 0 to 1", cases, len(outside), "Give probabilities, not logits or per cent."
    )
    problems.raise_if_any()
    if np.isin(values, (0, 1)).all():
        problems.add("Every number is 0 or 1, so these are labels or decisions. Give the model's probabilities.")
    elif label.classes:
        sums = values.sum(1)
        wrong = np.flatnonzero(np.abs(sums - 1) > ROUNDING + ROUNDING_PER_CLASS * min(values.shape[1], 100))
        cases = [f"row {table.rows[n]} ({sums[n]:.3g})" for n in wrong[:EXAMPLES]]
        remedy = f"The columns are {short_list(table.names, 6)}. For findings, add --multi-label."
        problems.add_cases("The probabilities do not add up to 1", cases, len(wrong), remedy)
    problems.raise_if_any()


def _rows_by_image(table: _Probabilities, labels: OutsideLabels, in_order: bool, problems: Problems) -> pd.Series:
    """Return the position of each image's probabilities, by its name. With `in_order`, the rows match so."""
    images = table.images
    if in_order or images is None:
        if labels.image_of_row is None or labels.table is None:
            raise UserError("For a packed data set, the probabilities must be a table with a column `image`.")
        images = labels.image_of_row
        if (positions := labels.table.positions_among(len(table.values))) is None:
            images = list(dict.fromkeys(images))
            positions = np.arange(len(images))
        if len(table.values) not in (len(images), len(labels.table.raw.columns)):
            raise UserError(
                f"There are {len(table.values):,} rows of probabilities, and labels for {len(images):,} images. "
                "Give a row for each in the same order, or give both tables a column `image`."
            )
    else:
        positions = np.arange(len(images))
        if not set(images) >= set(known := labels.dataset.all_image_names()):
            matches = match_image_names(filter(None, dict.fromkeys(images)), known, problems, are_files=False)
            images = [matches.get(name, name) for name in images]
    rows = pd.Series(positions, images)
    first = rows[~rows.index.duplicated()]
    repeats = rows[rows.index.duplicated()]
    is_different = (np.abs(table.values[repeats] - table.values[first[repeats.index]]) > ROUNDING).any(1)
    cases = [
        f"{name!r} in rows {table.rows[first[name]]} and {table.rows[n]}"
        for name, n in repeats[is_different][:EXAMPLES].items()
    ]
    problems.add_cases("One image has different probabilities", cases, int(is_different.sum()), "Give it one row.")
    problems.raise_if_any()
    return first
