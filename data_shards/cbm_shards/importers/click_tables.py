"""Reads the table of `--parts`: a row for each click, or an export of Label Studio's key points."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import pandas as pd

from cbm_core.errors import UserError
from cbm_core.storage.files import Location
from cbm_core.storage.spreadsheets import unescape_formula
from cbm_shards.importers.table_columns import TableOptions
from cbm_shards.problems import Problems
from cbm_shards.tables import cells
from cbm_shards.tables.decimal_marks import with_decimal_points
from cbm_shards.tables.name_matching import normalise_path
from cbm_shards.tables.table_files import KEY_POINTS, ReadOptions, TextTable, read_table, table_from_frame
from cbm_shards.tables.table_headers import ROLE_HEADERS, fold_header

SIZES = ("width", "height")


class ClickTable(NamedTuple):
    """The clicks of a table, and what is to be said about it."""

    # image, part, x, y, and the width and height in whose units they are, or NaN for the image's pixels.
    # The index is the table's row.
    rows: pd.DataFrame
    problems: Problems
    warnings: tuple[str, ...]


def read_clicks(given: Location | pd.DataFrame, options: TableOptions) -> ClickTable:
    """Read the `given` table. A part whose x and y are blank, or whose `visible` is no, gives no click.

    Raises:
        UserError: With all the mistakes that were found, and their row numbers.
    """
    if isinstance(given, Location):
        table = read_table(given, ReadOptions(["image", "part", "x", "y"], None, options.encoding))
    else:
        table = table_from_frame(given)
    problems = Problems(str(given) if isinstance(given, Location) else "the DataFrame of parts", table.notes, "read")
    table = _with_usual_headers(table, options.image)
    of_label_studio = [position for position, column in table.cells.items() if column.str.contains(KEY_POINTS).any()]
    if of_label_studio:
        table = _as_rows_of_clicks(table, of_label_studio, problems)
    has_sizes = any(name in table.headers for name in SIZES)
    numeric = ["x", "y", *(SIZES if has_sizes else ())]
    table.require(["image", "part", *numeric], problems)
    table = with_decimal_points(table, numeric, None if of_label_studio else options.decimal, problems)
    is_hidden = _is_missing(table.column("x")) & _is_missing(table.column("y"))
    if "visible" in table.headers:
        is_hidden |= (cells.parse_binary(table.column("visible"), "Write 1 or 0.", problems) == 0).fillna(False)
    table = table.without_rows(is_hidden)
    if table.cells.empty:
        raise UserError(f"{problems.origin} has no click.")

    rows = pd.DataFrame({name: cells.parse_numbers(table.column(name), "", problems) for name in numeric})
    for name in ("image", "part", *numeric):
        column = table.column(name)
        is_blank = _is_missing(column) if name in numeric else column == ""
        cells.report_rows(column, is_blank, f"{name} is blank", "", problems)
    for name in SIZES if has_sizes else ():
        cells.report_rows(table.column(name), rows[name] <= 0, f"{name} is not above 0", "", problems)
    names = {name: cells.rename_values(table.column(name), unescape_formula) for name in ("image", "part")}
    rows["image"] = cells.rename_values(names["image"], normalise_path).astype(str)
    rows["part"] = cells.with_one_spelling(names["part"], problems).astype(str)
    problems.raise_if_any()
    return ClickTable(rows.reindex(columns=["image", "part", "x", "y", *SIZES]), problems, table.notes)


def _is_missing(column: pd.Series) -> pd.Series:
    return column.isin(list(filter(cells.is_missing, column.cat.categories)))


def _with_usual_headers(table: TextTable, image_header: str) -> TextTable:
    """Return `table` with its headers in lower case, and with `image` for a header such as `filename`."""
    headers = list(map(fold_header, table.headers))
    for position, header in enumerate(headers):
        names_images = header == fold_header(image_header) or ROLE_HEADERS["image"].fullmatch(header)
        if "image" not in headers and header and names_images:
            headers[position] = "image"
    return replace(table, headers=headers)


def _as_rows_of_clicks(table: TextTable, positions: list[Any], problems: Problems) -> TextTable:
    """Turn Label Studio's rows, whose columns at `positions` hold key points as JSON, into a row for each click."""
    table.require(["image"], problems)
    clicks, row_numbers = [], []
    for position in positions:
        column = table.cells[position]
        for row, text in column[column.str.contains(KEY_POINTS)].items():
            try:
                points = list(_key_points(json.loads(text)))
            except (ValueError, KeyError, TypeError, IndexError, AttributeError):
                problems.add(f"Row {row} has key points that are not as Label Studio writes them.")
                continue
            clicks += [{"image": table.column("image")[row], **point} for point in points]
            row_numbers += [row] * len(points)
    problems.raise_if_any()
    result = table_from_frame(pd.DataFrame(clicks))
    return replace(result, cells=result.cells.set_axis(row_numbers), notes=table.notes)


def _key_points(regions: list[Mapping[str, Any]]) -> Iterator[dict[str, Any]]:
    """Yield the clicks among a cell's `regions`. Their x and y are percentages of the image's width and height."""
    for region in regions:
        if labels := region.get("keypointlabels"):
            yield {"part": labels[0], "x": float(region["x"]), "y": float(region["y"]), "width": 100, "height": 100}
