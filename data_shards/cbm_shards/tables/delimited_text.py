"""Reads text whose cells are separated by commas, semicolons, tabs or vertical bars."""

import csv
import io
import re
from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from cbm_core.errors import UserError
from cbm_core.storage.files import Location
from cbm_shards.tables.table_headers import HEADER_WITHIN_ROWS, header_position, header_score

DELIMITERS = ",;\t|"
LONGEST_ROW = 2**24  # bytes

# CelebA's attributes: a line with the number of rows, a header, and rows that are aligned with spaces.
CELEBA_START = re.compile(r"([0-9]+)[ \t]*\r?\n([^,;|\r\n]+)\r?\n\S+\.\w+( +-?[0-9]+)+ *(\r?\n|$)")
CELEBA_IMAGE_HEADER = "image_id"  # as in the CSV copies of that file
MTURK_OPTIONAL_HEADER = re.compile(r"Approve|Reject|Answer\..*|")


class _HeaderRow(NamedTuple):
    """The row that would be the header, if the text had one particular delimiter."""

    names_found: int  # how many of the wanted names it has
    row: int  # its number in a spreadsheet
    start: int  # its position in the text
    cells: list[str]
    delimiter: str


def read_delimited(path: Location, text: str, wanted: Sequence[str]) -> tuple[pa.Table, int, str]:
    """Parse delimited text. The delimiter is the one whose header has the most wanted names, and then the most cells.

    Args:
        path: The file's name, for messages.
        text: The file's content.
        wanted: Column names that help to find the header.

    Returns:
        The table of strings, the number of its first row in a spreadsheet, and the delimiter.

    Raises:
        UserError: If the text is empty, a row has the wrong number of cells, or a quote is not closed.
    """
    text = _convert_celeba_layout(path, text)
    if not text.strip():
        raise UserError(f"{path} is empty.")
    candidates = [_find_header(text, delimiter, wanted) for delimiter in DELIMITERS]
    header = max(candidates, key=lambda candidate: (candidate.names_found, len(candidate.cells)))
    ragged: list[str] = []

    def note_ragged(row: pyarrow.csv.InvalidRow) -> str:
        if row.text.strip(f" {DELIMITERS}"):
            number = row.number + header.row - 1
            ragged.append(f"row {number} has {row.actual_columns} cells, and the header {row.expected_columns}")
        return "skip"

    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader((_pad_mturk_rows(text[header.start :], header) + "\n").encode()),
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
        if "straddl" not in str(error):  # Arrow has no error type for a row that is longer than a block
            raise
        raise UserError(f"{path} has a row of over {LONGEST_ROW // 2**20} MB. Is a quote left open?") from None
    if ragged:
        more = f"; and {len(ragged) - 3:,} more" if len(ragged) > 3 else ""
        raise UserError(
            f"{path} is not a regular table: {'; '.join(ragged[:3])}{more}. Row {header.row} was taken for the header. "
            f"Remove any notes among the rows, and put double quotes around a cell that holds {header.delimiter!r}."
        )
    _refuse_unclosed_quotes(path, table, header.delimiter, header.row + 1)
    return table, header.row + 1, header.delimiter


def _find_header(text: str, delimiter: str, wanted: Sequence[str]) -> _HeaderRow:
    """Return the best header row among the first rows of `text`, when it is split at `delimiter`."""
    top = text[: 2**20]
    blank_lines = top[: len(top) - len(top.lstrip("\r\n"))]
    rows = []
    starts = [len(blank_lines)]
    stream = io.StringIO(top, newline="")
    stream.seek(len(blank_lines))
    try:
        for row in islice(csv.reader(stream, delimiter=delimiter), HEADER_WITHIN_ROWS):
            rows.append(row)
            starts.append(stream.tell())
    except csv.Error:  # a cell too long for this reader, which is only looking for the header
        if not rows:
            rows.append([])
    position = header_position(rows, wanted)
    row_number = len(blank_lines.splitlines()) + position + 1
    names_found, _ = header_score(rows[position], wanted)
    return _HeaderRow(names_found, row_number, starts[position], rows[position], delimiter)


def _refuse_unclosed_quotes(path: Location, table: pa.Table, delimiter: str, first_row: int) -> None:
    """Raise if a cell holds whole rows. A stray quote is valid CSV, and joins all rows up to the next quote."""
    for header, column in zip(table.column_names, table.columns, strict=True):
        has_lines = pc.or_(pc.match_substring(column, "\n"), pc.match_substring(column, "\r"))
        holds_a_row = pc.and_(has_lines, pc.greater_equal(pc.count_substring(column, delimiter), table.num_columns - 1))
        if (row := pc.index(holds_a_row, True).as_py()) >= 0:
            raise UserError(
                f"{path}, row {first_row + row}: a quote in the column {header!r} runs on into the next rows. "
                "Close or remove it. If the cell really has several lines, join them or save the table as Parquet."
            )


def _convert_celeba_layout(path: Location, text: str) -> str:
    """Rewrite CelebA's attribute file with tabs, keeping its row numbers. Return any other text unchanged."""
    if not (start := CELEBA_START.match(text)):
        return text
    header, *rows = (line.split() for line in text.splitlines()[1:])
    if (count := sum(1 for row in rows if row)) != int(start[1]):
        fault = f"{path} says in its first line that it has {int(start[1]):,} rows, and it has {count:,}."
        raise UserError(f"{fault} If you have taken rows out, correct that line.")
    if len(header) == len(rows[0]) - 1:
        header = [CELEBA_IMAGE_HEADER, *header]
    return "".join("\n" + "\t".join(row) for row in (header, *rows))


def _pad_mturk_rows(text: str, header: _HeaderRow) -> str:
    """Add the empty cells that Mechanical Turk leaves off the ends of its rows. Return any other text unchanged.

    Other short rows are not padded, because any of their cells may be the lost one.
    """
    width = required = len(header.cells)
    while required and MTURK_OPTIONAL_HEADER.fullmatch(header.cells[required - 1].strip()):
        required -= 1
    if not {"Approve", "Reject"} & set(header.cells[required:]):
        return text
    rows = csv.reader(io.StringIO(text, newline=""), delimiter=header.delimiter)
    try:
        padded = [row + [""] * (width - len(row)) if len(row) >= required else row for row in rows]
    except csv.Error:  # a cell too long for this reader
        return text
    output = io.StringIO()
    csv.writer(output, delimiter=header.delimiter).writerows(padded)
    return output.getvalue()
