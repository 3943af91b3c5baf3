"""A sheet of an xlsx workbook, as a table of the text that its cells stand for."""

import datetime
import io
import re
import warnings
import zipfile
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa

from cbm_core.errors import UserError, some, suggest
from cbm_shards.tables.table_headers import HEADER_WITHIN_ROWS, header_position, header_score

MOST_UNPACKED_BYTES = 2**29
MOST_CELLS = 50_000_000
Rows = list[list[str]]


def read_workbook(path: Path, content: bytes, wanted: Sequence[str], sheet: str | None) -> tuple[pa.Table, int]:
    """The table, and the number of its first row."""
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            if "xl/workbook.xml" not in archive.namelist():
                raise UserError(f"{path} is an archive, and no xlsx workbook. Unpack it, or save it as xlsx or CSV.")
            if sum(member.file_size for member in archive.infolist()) > MOST_UNPACKED_BYTES:
                raise UserError(f"{path} unpacks to over {MOST_UNPACKED_BYTES // 2**20} MB. Save it as CSV or Parquet.")
        with warnings.catch_warnings(action="ignore"):  # of styles and extensions that we do not read
            return _read(path, content, wanted, sheet)
    except (zipfile.BadZipFile, KeyError, ValueError, SyntaxError) as error:
        raise UserError(f"{path} is a damaged workbook: {error}") from None


def _read(path: Path, content: bytes, wanted: Sequence[str], stated: str | None) -> tuple[pa.Table, int]:
    sheets = _sheets(content, values=True)
    tops = {
        name: [list(map(_text, row)) for row in islice(_rows(sheet), HEADER_WITHIN_ROWS)] or [[]]
        for name, sheet in sheets.items()
    }
    name = _choose(path, tops, wanted, stated)
    position = header_position(tops[name], wanted)
    headers = tops[name][position]
    while headers and not headers[-1]:
        headers.pop()
    columns: Rows = [[] for _ in headers]
    valueless, empty_rows = set(), 0
    for number, row in enumerate(islice(_rows(sheets[name], len(headers)), position + 1, None), start=position + 2):
        valueless |= {cell.coordinate for cell in row if _may_be_a_formula(cell)}
        texts = list(map(_text, row))
        if not any(texts):  # formatting often reaches to the sheet's last row
            empty_rows += 1
            continue
        if number * len(headers) > MOST_CELLS:
            raise UserError(f"{path} has over {MOST_CELLS:,} cells. Save it as CSV or Parquet.")
        for column, text in zip(columns, texts, strict=False):
            column += [""] * empty_rows + [text]
        empty_rows = 0
    _fill_merged(sheets[name], columns, position + 2)
    if valueless:
        _refuse_uncalculated(path, _sheets(content, values=False)[name], valueless)
    return pa.table([pa.array(column, pa.string()) for column in columns], headers), position + 2


def _sheets(content: bytes, values: bool) -> dict[str, Any]:
    import openpyxl  # slow to import

    book = openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=values)
    return {sheet.title: sheet for sheet in book.worksheets}


def _rows(sheet: Any, width: int | None = None) -> Iterator[Any]:
    sheet.reset_dimensions()  # some programs state them wrongly, and rows would be lost
    yield from sheet.iter_rows(max_col=width)


def _choose(path: Path, tops: dict[str, Rows], wanted: Sequence[str], stated: str | None) -> str:
    if stated is not None:
        if stated not in tops:
            raise UserError(f"{path} has no sheet {stated!r}. {suggest(stated, tops)}")
        return stated
    scores = {name: max(header_score(row, wanted) for row in top) for name, top in tops.items()}
    fitting = [name for name, (named, _) in scores.items() if wanted and named == len(wanted)]
    if len(fitting) > 1:
        raise UserError(f"The sheets {some(fitting)} of {path} all have these columns. Choose one with --sheet.")
    return max(scores, key=scores.__getitem__)


def _text(cell: Any) -> str:
    value = cell.value
    if value is None:
        return ""
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float) and abs(value) < 1e16 and value == int(value):
        digits = len(cell.number_format) if re.fullmatch("0+", cell.number_format or "") else 0
        return str(int(value)).zfill(digits)  # 7 in the format 000 is shown as 007
    if isinstance(value, datetime.datetime):
        return str(value).removesuffix(" 00:00:00")
    return str(value)


def _fill_merged(sheet: Any, columns: Rows, first_row: int) -> None:
    """Only its corner holds a merged cell's value, and openpyxl's streaming reader does not list such cells."""
    from openpyxl.utils import range_boundaries

    with sheet._get_source() as source:
        ranges = re.findall(rb'mergeCell ref="([A-Z]+[0-9]+:[A-Z]+[0-9]+)"', source.read())
    for left, top, right, bottom in (range_boundaries(cells.decode()) for cells in ranges):
        if left <= len(columns) and 0 <= top - first_row < len(columns[0]):
            value, rows = columns[left - 1][top - first_row], slice(top - first_row, bottom - first_row + 1)
            for column in columns[left - 1 : right]:
                column[rows] = [value] * len(column[rows])


def _may_be_a_formula(cell: Any) -> bool:
    return cell.value is None and cell.data_type == "n" and hasattr(cell, "coordinate")


def _refuse_uncalculated(path: Path, formulas: Any, valueless: set[str]) -> None:
    cells = (cell.coordinate for row in _rows(formulas) for cell in row if cell.data_type == "f")
    if found := [coordinate for coordinate in cells if coordinate in valueless]:
        raise UserError(
            f"{path} has formulas with no stored result, in {some(found, 3)}. Open it in a spreadsheet and save it."
        )
