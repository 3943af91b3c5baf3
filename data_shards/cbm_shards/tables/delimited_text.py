"""CSV and its relatives, as a table of text."""

import csv
import io
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from cbm_core.errors import UserError
from cbm_shards.tables.layouts import with_last_cells
from cbm_shards.tables.table_headers import HEADER_WITHIN_ROWS, header_position, header_score

DELIMITERS = ",;\t|"
LONGEST_ROW = 2**24


class _Header(NamedTuple):
    named: int
    row: int  # as a spreadsheet numbers it
    start: int  # in the text
    cells: list[str]
    delimiter: str


def read_delimited(path: Path, text: str, wanted: Sequence[str]) -> tuple[pa.Table, int, str]:
    """The table, the number of its first row, and its delimiter."""
    if not text.strip():
        raise UserError(f"{path} is empty.")
    header = max((_header(text, mark, wanted) for mark in DELIMITERS), key=lambda h: (h.named, len(h.cells)))
    ragged: list[str] = []

    def note_ragged(row: pyarrow.csv.InvalidRow) -> str:
        if row.text.strip(f" {DELIMITERS}"):
            number = row.number + header.row - 1
            ragged.append(f"row {number} has {row.actual_columns} cells, and the header {row.expected_columns}")
        return "skip"

    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader((with_last_cells(text[header.start :], header.cells, header.delimiter) + "\n").encode()),
            pyarrow.csv.ReadOptions(use_threads=False, block_size=LONGEST_ROW),  # threads would lose the row numbers
            pyarrow.csv.ParseOptions(
                delimiter=header.delimiter,
                newlines_in_values=True,
                ignore_empty_lines=False,
                invalid_row_handler=note_ragged,
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(header.cells, pa.string())),
        )
    except pa.ArrowInvalid as error:
        if "straddl" not in str(error):
            raise
        raise UserError(f"{path} has a row of over {LONGEST_ROW // 2**20} MB. Is a quote left open?") from None
    if ragged:
        more = f"; and {len(ragged) - 3:,} more" if len(ragged) > 3 else ""
        raise UserError(
            f"{path} is not a regular table: {'; '.join(ragged[:3])}{more}. Row {header.row} was taken for the header. "
            f"Remove any notes among the rows, and put double quotes around a cell that holds {header.delimiter!r}."
        )
    _refuse_swallowed_rows(path, table, header.delimiter, header.row + 1)
    return table, header.row + 1, header.delimiter


def _header(text: str, delimiter: str, wanted: Sequence[str]) -> _Header:
    top = text[: 2**20]
    blank = top[: len(top) - len(top.lstrip("\r\n"))]
    stream, rows, starts = io.StringIO(top, newline=""), [], [len(blank)]
    stream.seek(len(blank))
    try:
        for row in islice(csv.reader(stream, delimiter=delimiter), HEADER_WITHIN_ROWS):
            rows.append(row)
            starts.append(stream.tell())
    except csv.Error:  # a cell too long for this reader, which is only looking for the header
        if not rows:
            rows.append([])
    position = header_position(rows, wanted)
    row_number = len(blank.splitlines()) + position + 1
    return _Header(header_score(rows[position], wanted)[0], row_number, starts[position], rows[position], delimiter)


def _refuse_swallowed_rows(path: Path, table: pa.Table, delimiter: str, first_row: int) -> None:
    """A stray opening quote is valid CSV: it makes one cell of all the rows up to the next quote."""
    for header, column in zip(table.column_names, table.columns, strict=True):
        has_lines = pc.or_(pc.match_substring(column, "\n"), pc.match_substring(column, "\r"))
        holds_a_row = pc.and_(has_lines, pc.greater_equal(pc.count_substring(column, delimiter), table.num_columns - 1))
        if (row := pc.index(holds_a_row, True).as_py()) >= 0:
            raise UserError(
                f"{path}, row {first_row + row}: a quote in the column {header!r} runs on into the next rows. "
                "Close or remove it. If the cell really has several lines, join them or save the table as Parquet."
            )
