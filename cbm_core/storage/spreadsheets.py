"""Write CSV files that are safe to open in a spreadsheet: text that would run as a formula is escaped."""

import csv
import io
import re
from collections.abc import Mapping, Sequence
from typing import Any, TextIO

FORMULA = re.compile(r"(?![-+]?[0-9]+(\.[0-9]+)?\Z)[-=+@\t\r]")  # a plain signed number is not a formula


class LineFeedWriter(io.TextIOBase):
    """Wraps a text file for a CSV writer, and changes the CRLF at the end of each row to LF.

    A writer that is told to use LF may leave a CR inside a cell unquoted, which would split the row.
    """

    def __init__(self, out: TextIO) -> None:
        self._out = out

    def write(self, row: str) -> int:
        """Write one `row` with LF as its ending, and return the number of characters written."""
        return self._out.write(row.removesuffix("\r\n") + "\n")


def columns_of(rows: Sequence[Mapping[str, Any]]) -> list[str]:
    """Return every key that occurs in `rows`, in the order of first appearance."""
    return list(dict.fromkeys(column for row in rows for column in row))


def escape_formula(value: Any) -> Any:
    """Put an apostrophe before `value` if a spreadsheet would run it as a formula. Return other values unchanged."""
    return f"'{value}" if isinstance(value, str) and FORMULA.match(value) else value


def unescape_formula(text: str) -> str:
    """Remove the apostrophe that `escape_formula` put before `text`, if there is one."""
    return text[1:] if text.startswith("'") and FORMULA.match(text[1:]) else text


def as_csv(rows: Sequence[Mapping[str, Any]]) -> str:
    """Return `rows` as CSV text with a header. Formulas are escaped, and a missing key gives an empty cell."""
    text = io.StringIO()
    columns = columns_of(rows)
    lines = [columns, *(map(row.get, columns) for row in rows)]
    csv.writer(LineFeedWriter(text)).writerows(map(escape_formula, line) for line in lines)
    return text.getvalue()
