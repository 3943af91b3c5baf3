"""Well-known text files that are not quite tables, rewritten as regular ones with the same row numbers."""

import csv
import io
import re
from collections.abc import Sequence
from pathlib import Path

from cbm_core.errors import UserError

CELEBA_START = re.compile(r"([0-9]+)[ \t]*\r?\n([^,;|\r\n]+)\r?\n\S+\.\w+( +-?[0-9]+)+ *(\r?\n|$)")
CELEBA_IMAGE = "image_id"  # as its CSV copies name the column
LEFT_OFF = re.compile(r"Approve|Reject|Answer\..*|")


def from_celeba(path: Path, text: str) -> str:
    """A count, a header that may lack the images' column, and rows aligned with spaces. Other text stays as it is."""
    if not (start := CELEBA_START.match(text)):
        return text
    header, *rows = (line.split() for line in text.splitlines()[1:])
    if (count := sum(map(bool, rows))) != int(start[1]):
        fault = f"{path} says in its first line that it has {int(start[1]):,} rows, and it has {count:,}."
        raise UserError(f"{fault} If you have taken rows out, correct that line.")
    header = [CELEBA_IMAGE, *header] if len(header) == len(rows[0]) - 1 else header
    return "".join(f"\n{chr(9).join(row)}" for row in (header, *rows))


def with_last_cells(text: str, header: Sequence[str], delimiter: str) -> str:
    """Mechanical Turk leaves the empty cells at the end off its rows. Other short rows may have lost any cell."""
    needed = len(header)
    while needed and LEFT_OFF.fullmatch(header[needed - 1].strip()):
        needed -= 1
    if not {"Approve", "Reject"} & set(header[needed:]):
        return text
    rows = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter)
    try:
        padded = [[*row, *[""] * (len(header) - len(row))] if len(row) >= needed else row for row in rows]
    except csv.Error:  # a cell too long for this reader
        return text
    csv.writer(regular := io.StringIO(), delimiter=delimiter).writerows(padded)
    return regular.getvalue()
