"""Writes CSV for spreadsheets, escaping any text that would run as a formula."""

import csv
import io
import re
from collections.abc import Mapping, Sequence
from typing import Any, TextIO

FORMULA = re.compile(r"(?![-+]?[0-9]+(\.[0-9]+)?\Z)[-=+@\t\r]")  # a plain number is none


class RowsEndingInLineFeeds(io.TextIOBase):
    """For a CSV writer that ends rows in CRLF. Told to use LF, it may leave a cell's CR unquoted, splitting the row."""

    def __init__(self, out: TextIO) -> None:
        self._out = out

    def write(self, row: str) -> int:
        return self._out.write(row.removesuffix("\r\n") + "\n")


def columns_of(rows: Sequence[Mapping[str, Any]]) -> list[str]:
    return list(dict.fromkeys(column for row in rows for column in row))


def inert(value: Any) -> Any:
    return f"'{value}" if isinstance(value, str) and FORMULA.match(value) else value


def revived(text: str) -> str:
    """Undoes `inert`."""
    return text[1:] if text.startswith("'") and FORMULA.match(text[1:]) else text


def as_csv(rows: Sequence[Mapping[str, Any]]) -> str:
    text, columns = io.StringIO(), columns_of(rows)
    lines = [columns, *(map(row.get, columns) for row in rows)]
    csv.writer(RowsEndingInLineFeeds(text)).writerows(map(inert, line) for line in lines)
    return text.getvalue()
