"""Decides whether a table's numbers have decimal commas, and rewrites them with points."""

import re
from collections.abc import Mapping

import pandas as pd

from cbm_shards import cells
from cbm_shards.problems import Problems

WITH_COMMA = re.compile(r"[+-]?[0-9]*,[0-9]+([eE][+-]?[0-9]+)?")
GROUPED = {  # by the decimal mark
    ".": re.compile(r"[+-]?[1-9][0-9]{0,2}([,'’\s][0-9]{3})+(\.[0-9]+)?"),
    ",": re.compile(r"[+-]?[1-9][0-9]{0,2}([.'’\s][0-9]{3})+(,[0-9]+)?"),
}
STATE_IT = (
    "State the decimal mark, with --decimal , or --decimal . (or --kind COL=categorical if these are no numbers)."
)


def with_points(columns: Mapping[str, pd.Series], stated: str | None, problems: Problems) -> dict[str, pd.Series]:
    """The columns that change. One mark holds for the table, and a number that could be read two ways is reported."""
    with_commas = {text for column in columns.values() for text in column.cat.categories if WITH_COMMA.fullmatch(text)}
    if not (stated or with_commas):
        return {}
    mark = stated or ","
    is_certain = not all(map(GROUPED["."].fullmatch, with_commas))
    changed = {}
    for name, column in columns.items():
        dotted = [text for text in column.cat.categories if "." in text and cells.number(text) is not None]
        if not stated and not is_certain:
            cells.report(column, column.isin(with_commas), f"{name} has numbers with two readings", STATE_IT, problems)
        elif mark == ",":
            odd = [text for text in dotted if not (stated and GROUPED[mark].fullmatch(text))]
            fault = f"{name} has decimal points, in a table with decimal commas"
            cells.report(column, column.isin(odd), fault, f"Write them alike. {'' if stated else STATE_IT}", problems)
        rewritten = cells.rename_values(column, lambda text: _with_point(text, mark))
        if not rewritten.cat.categories.equals(column.cat.categories):
            changed[name] = rewritten
    return changed


def _with_point(text: str, mark: str) -> str:
    if GROUPED[mark].fullmatch(text):
        text = re.sub(rf"[^-+0-9{mark}]", "", text)
    return text.replace(",", ".") if mark == "," and WITH_COMMA.fullmatch(text) else text
