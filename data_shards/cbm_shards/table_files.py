"""Reads a table as text, so that nothing is reinterpreted before its column's role is known."""

import codecs
import csv
import fnmatch
import io
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from cbm_core.errors import UserError, suggest
from cbm_shards.problems import Problems

DELIMITERS = ",;\t|"


@dataclass(frozen=True)
class TextTable:
    cells: pd.DataFrame  # trimmed text, as categories; the index is the row number that a spreadsheet shows
    headers: list[str]  # by position, as `cells` is: headers may repeat in columns that nobody asks for

    def matching(self, pattern: str) -> list[str]:
        """The header that equals `pattern`, or else all that match it as a glob."""
        if pattern in self.headers:
            return [pattern]
        return [header for header in self.headers if header and fnmatch.fnmatchcase(header, pattern)]

    def fault(self, header: str) -> str | None:
        count = self.headers.count(header)
        if count == 0:
            return f"there is no column {header!r}. {suggest(header, filter(None, self.headers))}"
        return f"{count} columns are named {header!r}. Rename all but one." if count > 1 else None

    def require(self, headers: Iterable[str], problems: Problems) -> None:
        for fault in filter(None, map(self.fault, headers)):
            problems.add(fault)
        problems.raise_if_any()

    def column(self, header: str) -> pd.Series:
        return self.cells[self.headers.index(header)].rename(header)


def read_table(path: Path) -> TextTable:
    if not path.is_file():
        raise UserError(f"{path} is not a file.")
    return parse_table(path.read_bytes(), path)


def parse_table(content: bytes, path: Path) -> TextTable:
    if content.startswith(b"PK\x03\x04"):
        raise UserError(f"{path} is a workbook or an archive. Save the table as CSV or Parquet.")
    try:
        if content.startswith(b"PAR1"):
            table, first_row = pq.read_table(pa.BufferReader(content)), 1
        else:
            table, first_row = _read_delimited(path, content)
    except (pa.ArrowException, csv.Error) as error:
        raise UserError(f"{path} is not a regular table: {error}") from None

    cells = pd.DataFrame({position: _as_text(column) for position, column in enumerate(table.columns)})
    cells.index += first_row
    cells = cells[(cells != "").any(axis=1)]
    if cells.empty:
        raise UserError(f"{path} has no rows below its header.")
    return TextTable(cells, [header.strip() for header in table.column_names])


def decode_text(content: bytes, path: Path) -> str:
    encoding = "utf-16" if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    try:
        return content.decode(encoding)
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path} is not UTF-8 text, at line {line}. Save it as 'CSV UTF-8'.") from None


def _read_delimited(path: Path, content: bytes) -> tuple[pa.Table, int]:
    text = decode_text(content, path)
    body = text.lstrip("\r\n")
    if not body.strip():
        raise UserError(f"{path} is empty.")
    header_row = 1 + len(text[: len(text) - len(body)].splitlines())

    top = body[: 2**20]
    splittings = {mark: next(csv.reader(io.StringIO(top, newline=""), delimiter=mark)) for mark in DELIMITERS}
    delimiter = max(splittings, key=lambda mark: len(splittings[mark]))
    ragged: list[str] = []

    def note_ragged(row: pyarrow.csv.InvalidRow) -> str:
        if row.text.strip(f" {DELIMITERS}"):
            number = row.number + header_row - 1
            ragged.append(f"row {number} has {row.actual_columns} cells, and the header {row.expected_columns}")
        return "skip"

    table = pyarrow.csv.read_csv(
        pa.BufferReader((body + "\n").encode()),
        pyarrow.csv.ReadOptions(use_threads=False, block_size=2**24),  # threads would lose the row numbers
        pyarrow.csv.ParseOptions(
            delimiter=delimiter, newlines_in_values=True, ignore_empty_lines=False, invalid_row_handler=note_ragged
        ),
        pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(splittings[delimiter], pa.string())),
    )
    if ragged:
        raise UserError(
            f"{path} is not a regular table: {'; '.join(ragged[:3])}. The header must be the first row, "
            f"and a cell that holds {delimiter!r} needs double quotes."
        )
    _refuse_swallowed_rows(path, table, delimiter, header_row + 1)
    return table, header_row + 1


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


def _as_text(column: pa.ChunkedArray) -> pd.Series:
    try:
        text = column.cast(pa.string())
    except (pa.ArrowNotImplementedError, pa.ArrowInvalid):  # lists and bytes, which can have no role
        text = pa.chunked_array([pa.nulls(len(column), pa.string())])
    return pc.utf8_trim_whitespace(text.fill_null("")).dictionary_encode().to_pandas()
