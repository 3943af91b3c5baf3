"""CSV that people open in a spreadsheet, where no text of theirs may run as a formula."""

import csv
import io
import re
from collections.abc import Mapping, Sequence
from typing import Any

FORMULA = re.compile(r"(?![-+]?[0-9]+(\.[0-9]+)?\Z)[-=+@\t\r]")  # a plain number is none


def columns_of(rows: Sequence[Mapping[str, Any]]) -> list[str]:
    return list(dict.fromkeys(column for row in rows for column in row))


def inert(value: Any) -> Any:
    return f"'{value}" if isinstance(value, str) and FORMULA.match(value) else value


def as_csv(rows: Sequence[Mapping[str, Any]]) -> str:
    text, columns = io.StringIO(), columns_of(rows)
    lines = [columns, *(map(row.get, columns) for row in rows)]
    csv.writer(text, lineterminator="\n").writerows(map(inert, line) for line in lines)
    return text.getvalue()
