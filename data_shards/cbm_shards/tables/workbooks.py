"""Reads one sheet of an xlsx workbook as text.

This uses openpyxl and not the faster python-calamine, which returns an empty cell for a formula without a stored
result, and cannot show that a cell's 7 is displayed as 007.
"""

import datetime
import io
import re
import warnings
import zipfile
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

import pyarrow as pa

from cbm_core.errors import UserError, short_list, suggest
from cbm_core.storage.files import Location
from cbm_shards.tables.table_headers import HEADER_WITHIN_ROWS, header_position, header_score

MOST_UNPACKED_BYTES = 2**29
MOST_CELLS = 50_000_000
Rows = list[list[str]]


def read_workbook(path: Location, content: bytes, wanted: Sequence[str], sheet: str | None) -> tuple[pa.Table, int]:
    """Parse a workbook. A merged cell's value is repeated in all its rows and columns.

    Args:
        path: The file's name, for messages.
        content: The file's bytes.
        wanted: Column names that help to find the sheet and its header.
        sheet: The name of the sheet to read. By default the one that has the wanted columns.

    Returns:
        The table of strings, and the number of its first row in the sheet.

    Raises:
        UserError: If the workbook is damaged or too large, the sheet is unclear, or a formula has no stored result.
    """
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            if "xl/workbook.xml" not in archive.namelist():
                raise UserError(f"{path} is an archive, not an xlsx workbook. Unpack it, or save it as xlsx or CSV.")
            if sum(member.file_size for member in archive.infolist()) > MOST_UNPACKED_BYTES:
                raise UserError(f"{path} unpacks to over {MOST_UNPACKED_BYTES // 2**20} MB. Save it as CSV or Parquet.")
        with warnings.catch_warnings(action="ignore"):  # openpyxl warns of styles and extensions that we do not read
            return _read_sheet(path, content, wanted, sheet)
    except (zipfile.BadZipFile, KeyError, ValueError, SyntaxError) as error:
        raise UserError(f"{path} is a damaged workbook: {error}") from None


def _read_sheet(path: Location, content: bytes, wanted: Sequence[str], stated: str | None) -> tuple[pa.Table, int]:
    """Choose the sheet, and return the table below its header and the number of its first row."""
    sheets = _open_sheets(content, values=True)
    top_rows = {
        name: [list(map(_cell_text, row)) for row in islice(_iter_rows(sheet), HEADER_WITHIN_ROWS)] or [[]]
        for name, sheet in sheets.items()
    }
    name = _choose_sheet(path, top_rows, wanted, stated)
    position = header_position(top_rows[name], wanted)
    headers = top_rows[name][position]
    while headers and not headers[-1]:
        headers.pop()
    columns: Rows = [[] for _ in headers]
    cells_without_value = set()
    empty_rows = 0
    for number, row in enumerate(
        islice(_iter_rows(sheets[name], len(headers)), position + 1, None), start=position + 2
    ):
        cells_without_value |= {cell.coordinate for cell in row if _may_be_a_formula(cell)}
        texts = list(map(_cell_text, row))
        if not any(texts):  # formatting often reaches to the sheet's last row
            empty_rows += 1
            continue
        if number * len(headers) > MOST_CELLS:
            raise UserError(f"{path} has over {MOST_CELLS:,} cells. Save it as CSV or Parquet.")
        for column, text in zip(columns, texts, strict=False):
            column += [""] * empty_rows + [text]
        empty_rows = 0
    _fill_merged_cells(sheets[name], columns, position + 2)
    if cells_without_value:
        _refuse_uncalculated_formulas(path, _open_sheets(content, values=False)[name], cells_without_value)
    return pa.table([pa.array(column, pa.string()) for column in columns], headers), position + 2


def _open_sheets(content: bytes, values: bool) -> dict[str, Any]:
    """Return the sheets by name. With `values`, cells hold the formulas' stored results, and otherwise the formulas."""
    import openpyxl  # slow to import

    book = openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=values)
    return {sheet.title: sheet for sheet in book.worksheets}


def _iter_rows(sheet: Any, width: int | None = None) -> Iterator[Any]:
    """Yield the sheet's rows of cells, each with `width` cells if that is given."""
    sheet.reset_dimensions()  # some programs store the wrong size, and rows would be lost
    yield from sheet.iter_rows(max_col=width)


def _choose_sheet(path: Location, top_rows: dict[str, Rows], wanted: Sequence[str], stated: str | None) -> str:
    """Return the `stated` sheet, or else the one whose top rows have the best header."""
    if stated is not None:
        if stated not in top_rows:
            raise UserError(f"{path} has no sheet {stated!r}. {suggest(stated, top_rows)}")
        return stated
    scores = {name: max(header_score(row, wanted) for row in top) for name, top in top_rows.items()}
    fitting = [name for name, (named, _) in scores.items() if wanted and named == len(wanted)]
    if len(fitting) > 1:
        raise UserError(f"The sheets {short_list(fitting)} of {path} all have these columns. Choose one with --sheet.")
    return max(scores, key=scores.__getitem__)


def _cell_text(cell: Any) -> str:
    """Return a cell's value as text, close to how a spreadsheet shows it."""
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


def _fill_merged_cells(sheet: Any, columns: Rows, first_row: int) -> None:
    """Copy each merged cell's value from its top left corner to its other places in `columns`.

    openpyxl's streaming reader does not list merged cells, so they are read from the sheet's XML.
    """
    from openpyxl.utils import range_boundaries

    with sheet._get_source() as source:
        ranges = re.findall(rb'mergeCell ref="([A-Z]+[0-9]+:[A-Z]+[0-9]+)"', source.read())
    for left, top, right, bottom in (range_boundaries(cells.decode()) for cells in ranges):
        if left <= len(columns) and 0 <= top - first_row < len(columns[0]):
            value = columns[left - 1][top - first_row]
            rows = slice(top - first_row, bottom - first_row + 1)
            for column in columns[left - 1 : right]:
                column[rows] = [value] * len(column[rows])


def _may_be_a_formula(cell: Any) -> bool:
    """Return True for a cell that is stored in the file without a value, as a formula without a result is."""
    return cell.value is None and cell.data_type == "n" and hasattr(cell, "coordinate")


def _refuse_uncalculated_formulas(path: Location, formulas: Any, cells_without_value: set[str]) -> None:
    """Raise if any of the cells without a value holds a formula in the sheet `formulas`."""
    cells = (cell.coordinate for row in _iter_rows(formulas) for cell in row if cell.data_type == "f")
    if found := [coordinate for coordinate in cells if coordinate in cells_without_value]:
        raise UserError(
            f"{path} has formulas with no stored result, in {short_list(found, 3)}. "
            "Open it in a spreadsheet and save it."
        )
