"""Tables: for people on standard output, and as Markdown."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from cbm_core.storage.spreadsheets import columns_of

Rows = Sequence[Mapping[str, Any]]
MARKDOWN_ESCAPES = str.maketrans({"|": "\\|", "<": "&lt;", "\n": " "})


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a table with these `headers` and one line for each of the `rows`, on standard output."""
    cells = [[_cell_text(value) for value in row] for row in rows]
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for header in headers:
        table.add_column(header, overflow="fold")
    for row in cells:
        table.add_row(*row)
    console = Console(highlight=False, markup=False, emoji=False)
    if not console.is_terminal:
        console.width = 160
    console.print()
    console.print(table)


def print_rows(rows: Rows) -> None:
    """Print dicts as a table, with a column for each key that occurs. No rows print nothing."""
    if columns := columns_of(rows):
        print_table(columns, [list(map(row.get, columns)) for row in rows])


def print_metrics(heading: str, metrics_by_name: Mapping[str, Mapping[str, float]]) -> None:
    """Print a table with a row for each name in `metrics_by_name`. `heading` is the header of the names' column."""
    print_rows([{heading: name, **metrics} for name, metrics in metrics_by_name.items()])


def as_markdown(rows: Rows) -> str:
    """Return the `rows` as a Markdown table. Markup in the cells is escaped."""
    columns = columns_of(rows)
    lines = [columns, ["---"] * len(columns), *([_cell_text(row.get(column)) for column in columns] for row in rows)]
    return "".join(f"| {' | '.join(cell.translate(MARKDOWN_ESCAPES) for cell in line)} |\n" for line in lines)


def as_text_table(rows: Rows) -> str:
    """Return the `rows` as plain text, with aligned columns."""
    columns = columns_of(rows)
    lines = [columns, *([" ".join(_cell_text(row.get(column)).split()) for column in columns] for row in rows)]
    widths = [max(map(len, cells)) for cells in zip(*lines, strict=True)]
    return "".join("   ".join(map(str.ljust, line, widths)).rstrip() + "\n" for line in lines)


def merge_std_columns(rows: Rows) -> list[dict[str, Any]]:
    """Return the `rows` for display: each column NAME_std is merged into NAME as `mean ± std`.

    Underscores in the columns' names become spaces.
    """

    def cell(row: Mapping[str, Any], column: str) -> Any:
        value, std = row.get(column), row.get(f"{column}_std")
        if not isinstance(value, float):
            return value
        return f"{value:.3f}" if std is None else f"{value:.3f} ± {std:.3f}"

    columns = [column for column in columns_of(rows) if not column.endswith("_std")]
    return [{column.replace("_", " "): cell(row, column) for column in columns} for row in rows]


def _cell_text(value: object) -> str:
    """Return a cell's text: four decimals for a float, yes or no for a bool, and nothing for None."""
    if isinstance(value, float):
        return f"{value:.4f}"
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, int):
        return f"{value:,}"
    return "" if value is None else str(value)
