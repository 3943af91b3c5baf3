"""The results of `predict` as Arrow tables, which all have the same columns, and as the lines of a CSV file."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from cbm_core.inference.engine import InferenceEngine, Query
from cbm_core.models.bottleneck import Correctable
from cbm_core.storage.spreadsheets import escape_formula
from cbm_jobs.prediction.display import concept_columns, format_findings, spot_columns

NEEDS_QUOTES = re.compile(r'[",\r\n]')
TEXT, NUMBER, FLAG = pa.string(), pa.float64(), pa.bool_()


def table_columns(
    engine: InferenceEngine, query: Query, *, has_truth: bool, has_answers: bool, has_annotators: bool, has_maps: bool
) -> pa.Schema:
    """Return every column that `spreadsheet_row` can give for these results, in its order.

    A file's header is written before its rows, so it cannot be collected from them.

    Args:
        engine: The engine that predicts.
        query: What is asked about each image.
        has_truth: Whether the images have labels.
        has_answers: Whether there is a table of answers.
        has_annotators: Whether that table says who answered.
        has_maps: Whether pictures of maps are written.
    """
    schema, predictor = engine.schema, engine.predictor
    label_type = NUMBER if schema.label.is_real else TEXT
    has_label = predictor.predicts_label
    has_classes = has_label and bool(schema.label.classes)
    findings = sorted(schema.label.findings) if has_label else []
    explained = [f"contribution to {name}" for name in findings] or ["contribution"]
    asks = engine.evidence is not None
    groups = [
        (True, ["image"], TEXT),
        (has_annotators, ["annotator"], TEXT),
        (has_truth, ["truth"], label_type),
        (has_label, ["label"], label_type),
        (has_truth and has_label, ["loss"], NUMBER),
        (asks and has_classes, ["sure_enough"], FLAG),
        (asks, ["ask_next"], TEXT),
        (has_maps, ["maps"], TEXT),
        (has_classes, ["probability", *(f"class: {name}" for name in sorted(schema.label.classes))], NUMBER),
        (True, [f"finding: {name}" for name in findings], NUMBER),
        (asks or has_answers, ["uncorrected"], label_type),
        (predictor.predicts_concepts, concept_columns(schema.concepts), NUMBER),
        (True, spot_columns(engine.parts), NUMBER),
        (query.explain and isinstance(predictor, Correctable), ["check_next"], TEXT),
        (query.explain, [f"{of}: {concept.name}" for of in explained for concept in schema.concepts], NUMBER),
        (engine.knows_familiarity, ["unfamiliar"], FLAG),
        (engine.knows_familiarity, ["unfamiliarity"], NUMBER),
        (query.promise is not None, ["abstains"], FLAG),
    ]
    return pa.schema([(name, kind) for applies, names, kind in groups if applies for name in names])


def as_table(columns: pa.Schema, rows: Sequence[Mapping[str, Any]], arrays: Mapping[str, NDArray[Any]]) -> pa.Table:
    """Return a table with these `columns`. Those that `arrays` does not have are taken from the `rows`."""

    def column(name: str, kind: pa.DataType) -> pa.Array:
        if name in arrays:
            return pa.array(np.ascontiguousarray(arrays[name]), kind)
        values = [row.get(name) for row in rows]
        return pa.array(list(map(_valid_text, values)) if kind == TEXT else values, kind)

    return pa.table(list(map(column, columns.names, columns.types)), schema=columns)


def _valid_text(value: object) -> str | None:
    """Return `value` as text. A file's name may have bytes that are not UTF-8, which are then spelt out."""
    value = format_findings(value) if isinstance(value, list) else value
    return None if value is None else str(value).encode(errors="backslashreplace").decode()


def in_single_precision(columns: pa.Schema) -> pa.Schema:
    """Return `columns` with float32, in which the model computes, for those of the classes and the concepts."""
    return pa.schema([field.with_type(pa.float32()) if ": " in field.name else field for field in columns])


def csv_header(columns: pa.Schema) -> str:
    """Return the first line of a CSV file with these `columns`."""
    return ",".join(map(_csv_cell, columns.names)) + "\n"


def csv_lines(table: pa.Table) -> str:
    """Return the rows of `table` as the lines of a CSV file. Text that would run as a formula is escaped.

    Arrow formats the numbers, several times faster than Python. Its own writer would put all text in quotes.
    """
    cells = [
        _numbers_as_text(column) if column.type == NUMBER else pa.array(map(_csv_cell, column.to_pylist()), TEXT)
        for column in table.columns
    ]
    lines = pc.binary_join_element_wise(*cells, ",", null_handling="replace")
    return "".join(f"{line}\n" for line in lines.to_pylist())


def _numbers_as_text(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Return a `column` of numbers as text. Whole ones end in ".0", so that no reader takes the column for integers."""
    text = column.cast(TEXT)
    has_whole_numbers = pc.any(pc.equal(column, pc.floor(column))).as_py()
    return pc.replace_substring_regex(text, r"^(-?[0-9]+)$", r"\1.0") if has_whole_numbers else text


def _csv_cell(value: object) -> str:
    text = "" if value is None else escape_formula(str(value))
    return '"' + text.replace('"', '""') + '"' if NEEDS_QUOTES.search(text) else text
