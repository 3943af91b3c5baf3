"""Decides whether a table's numbers have decimal commas, and rewrites them with points."""

import re
from collections.abc import Sequence

from cbm_core.errors import check_choice, some
from cbm_shards.problems import Problems
from cbm_shards.tables import cells
from cbm_shards.tables.table_files import TextTable

WITH_COMMA = re.compile(r"[+-]?[0-9]*,[0-9]+([eE][+-]?[0-9]+)?")
GROUPED = {  # by the decimal mark
    ".": re.compile(r"[+-]?[1-9][0-9]{0,2}([,'’\s][0-9]{3})+(\.[0-9]+)?"),
    ",": re.compile(r"[+-]?[1-9][0-9]{0,2}([.'’\s][0-9]{3})+(,[0-9]+)?"),
}
STATE_IT = "State the decimal mark with --decimal , or --decimal . or, if these are no numbers, use --kind."


def with_points(table: TextTable, numeric: Sequence[str], stated: str | None, problems: Problems) -> TextTable:
    """One mark holds for all the `numeric` columns, and a number that could be read two ways is reported."""
    if stated is not None:
        check_choice("--decimal", stated, (".", ","))
    columns = {name: table.column(name) for name in numeric}
    texts = {text for column in columns.values() for text in column.cat.categories}
    commas = set(filter(WITH_COMMA.fullmatch, texts))
    points = {text for text in texts if "." in text and cells.number(text) is not None}
    # A number with both marks, such as 1,300.25, can be read in only one way.
    shown = {
        mark for mark in GROUPED for text in texts if "," in text and "." in text and GROUPED[mark].fullmatch(text)
    }
    stated = stated or (shown.pop() if len(shown) == 1 else None)
    if not (stated or commas):
        if table.delimiter == ";" and points and all(map(GROUPED[","].fullmatch, points)):
            for name, column in columns.items():  # such as 1.250, where semicolons suggest decimal commas
                cells.report(column, column.isin(points), f"{name} has numbers with two readings", STATE_IT, problems)
        return table

    mark, has_own_numbers = stated or ",", table.delimiter is None
    # Where commas separate the cells, or numbers have a type, 1,2 is as likely to be a list.
    is_certain = stated or (table.delimiter not in (",", None) and not all(map(GROUPED["."].fullmatch, commas)))
    odd = (
        set() if mark == "." or has_own_numbers else {t for t in points if not (stated and GROUPED[mark].fullmatch(t))}
    )
    changed = {}
    for name, column in columns.items():
        if not is_certain:
            cells.report(column, column.isin(commas), f"{name} has numbers with two readings", STATE_IT, problems)
        else:
            fault = f"{name} has decimal points, in a table with decimal commas"
            cells.report(column, column.isin(odd), fault, f"Write them alike. {'' if stated else STATE_IT}", problems)
        rewritten = cells.rename_values(
            column, lambda t: t if has_own_numbers and t in points else _with_point(t, mark)
        )
        if not rewritten.cat.categories.equals(column.cat.categories):
            changed[name] = rewritten
    return (
        table.with_columns(changed, f"The decimal mark in {some(changed, 3)} is read as {mark!r}.")
        if changed
        else table
    )


def _with_point(text: str, mark: str) -> str:
    if GROUPED[mark].fullmatch(text):
        text = re.sub(rf"[^-+0-9{mark}]", "", text)
    return text.replace(",", ".") if mark == "," and WITH_COMMA.fullmatch(text) else text
