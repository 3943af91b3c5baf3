"""Leaves out the rows that a table itself rejecting as rejected or cancelled work."""

import re
from collections.abc import Collection

import pandas as pd

from cbm_core.answers.spellings import parse_yes_or_no, spelling_key
from cbm_core.errors import short_list
from cbm_shards.format.source import ANNOTATOR_COLUMN_NAME
from cbm_shards.problems import Problems
from cbm_shards.tables import cells
from cbm_shards.tables.table_files import TextTable
from cbm_shards.tables.table_headers import snake_case

STATUS_HEADER = re.compile(r"(.*_)?(status|state)|review|approval")
ANNOTATION_WORK = re.compile(r"assignment|submission|annotation|answer|label|task|review|approval")
FLAG_HEADER = re.compile(r"(is_|was_)?(reject|rejected|cancell?ed|tainted)")
REJECTED_STATUSES = frozenset(
    {"rejected", "reject", "cancelled", "canceled", "skipped", "expired", "returned", "timedout"}
)


def without_rejected(table: TextTable, used: Collection[str | None], problems: Problems, label: str = "") -> TextTable:
    """Drop the rows whose status is `rejected`, `skipped` or the like, or that a column such as `Reject` marks.

    A column `status` may also describe the thing in the picture, such as a rejected part. So unless its header mentions
    annotation work, it is trusted only if the table has annotators and no class would be lost.

    Args:
        table: The table.
        used: The headers of columns that are data. These never reject a row.
        problems: Collects the rows whose status is unclear.
        label: The header of the labels, if they are classes.

    Returns:
        The table without those rows, and with a remark that counts them.
    """
    has_annotators = any(ANNOTATOR_COLUMN_NAME.fullmatch(header) for header in table.headers)
    for header in [header for header in dict.fromkeys(table.headers) if header not in used]:
        column = table.column(header)
        name = snake_case(header)
        rejecting = _texts_that_reject(column, name)
        if not rejecting:
            continue
        is_rejected = column.isin(rejecting)
        loses_a_class = (
            label in table.headers and table.column(label)[~is_rejected].nunique() < table.column(label).nunique()
        )
        if not ANNOTATION_WORK.search(name) and (loses_a_class or not has_annotators):
            remedy = (
                f"To leave these rows out, rename the column review_status. To keep them, rename it {name}_of_item."
            )
            if FLAG_HEADER.fullmatch(name):
                remedy = f"Remove these rows. To keep them, rename the column {name}_item."
            cells.report_rows(column, is_rejected, f"{header} may mark rejected annotations", remedy, problems)
        elif is_rejected.all():
            problems.add(f"Every row is rejected work, as {header} says.")
        else:
            remark = (
                f"Rows of rejected work left out: {is_rejected.sum():,}, where {header} is {short_list(rejecting, 3)}."
            )
            table = table.without_rows(is_rejected).with_remarks(remark)
    return table


def _texts_that_reject(column: pd.Series, name: str) -> list[str]:
    """Return the texts in `column` that mark a row as rejected. `name` is its header in snake case."""
    if STATUS_HEADER.fullmatch(name):
        return [text for text in column.unique() if spelling_key(text) in REJECTED_STATUSES]
    if FLAG_HEADER.fullmatch(name):  # such a cell may say true, hold a tick or give the reason
        blanks = cells.MISSING | cells.MAYBE_MISSING
        return [text for text in column.unique() if text.lower() not in blanks and parse_yes_or_no(text) != 0]
    return []
