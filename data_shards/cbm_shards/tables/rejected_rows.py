"""Leaves out the rows that a table itself marks as rejected or cancelled work."""

import re
from collections.abc import Collection

import pandas as pd

from cbm_core.errors import some
from cbm_shards.format.source import NAMES_AN_ANNOTATOR
from cbm_shards.problems import Problems
from cbm_shards.tables import cells
from cbm_shards.tables.table_files import TextTable
from cbm_shards.tables.table_headers import snake_case

STATUS = re.compile(r"(.*_)?(status|state)|review|approval")
NAMES_WORK = re.compile(r"assignment|submission|annotation|answer|label|task|review|approval")
FLAG = re.compile(r"(is_|was_)?(reject|rejected|cancell?ed|tainted)")
NOT_ACCEPTED = frozenset({"rejected", "reject", "cancelled", "canceled", "skipped", "expired", "returned", "timedout"})


def without_rejected(table: TextTable, used: Collection[str | None], problems: Problems, label: str = "") -> TextTable:
    """The table without its rejected rows, and with a remark that counts them.

    The columns in `used` are data, such as a label `status`, and reject nothing. `label` names the labels' column.
    """
    has_annotators = any(NAMES_AN_ANNOTATOR.fullmatch(header) for header in table.headers)
    for header in [header for header in dict.fromkeys(table.headers) if header not in used]:
        column, name = table.column(header), snake_case(header)
        marks = _marks_of_rejection(column, name)
        if not marks:
            continue
        is_rejected = column.isin(marks)
        loses_a_class = (
            label in table.headers and table.column(label)[~is_rejected].nunique() < table.column(label).nunique()
        )
        if not NAMES_WORK.search(name) and (loses_a_class or not has_annotators):  # the pictured part may be rejected
            remedy = (
                f"To leave these rows out, rename the column review_status. To keep them, rename it {name}_of_item."
            )
            if FLAG.fullmatch(name):
                remedy = f"Remove these rows. To keep them, rename the column {name}_item."
            cells.report(column, is_rejected, f"{header} may mark rejected annotations", remedy, problems)
        elif is_rejected.all():
            problems.add(f"Every row is rejected work, as {header} says.")
        else:
            remark = f"Rows of rejected work left out: {is_rejected.sum():,}, where {header} is {some(marks, 3)}."
            table = table.without_rows(is_rejected).remarking(remark)
    return table


def _marks_of_rejection(column: pd.Series, name: str) -> list[str]:
    if STATUS.fullmatch(name):
        return [text for text in column.unique() if cells.spelling_key(text) in NOT_ACCEPTED]
    if FLAG.fullmatch(name):  # true, a tick or the reason
        is_no = (cells.MISSING | cells.FILLERS).__contains__
        return [text for text in column.unique() if not is_no(text.lower()) and cells.truth(text) != 0]
    return []
