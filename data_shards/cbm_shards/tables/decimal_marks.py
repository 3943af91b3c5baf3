"""Decides whether a table's numbers have decimal commas, and rewrites them with decimal points."""

import re
from collections.abc import Collection, Sequence

from cbm_core.answers.spellings import parse_number
from cbm_core.errors import check_choice, short_list
from cbm_shards.problems import Problems
from cbm_shards.tables import cells
from cbm_shards.tables.table_files import TextTable

WITH_DECIMAL_COMMA = re.compile(r"[+-]?[0-9]*,[0-9]+([eE][+-]?[0-9]+)?")
WITH_THOUSANDS = {  # for each decimal mark, a number with thousands separators
    ".": re.compile(r"[+-]?[1-9][0-9]{0,2}([,'’\s][0-9]{3})+(\.[0-9]+)?"),
    ",": re.compile(r"[+-]?[1-9][0-9]{0,2}([.'’\s][0-9]{3})+(,[0-9]+)?"),
}
ADVICE = "State the decimal mark with --decimal , or --decimal . or, if these are not numbers, use --kind."


def with_decimal_points(table: TextTable, numeric: Sequence[str], stated: str | None, problems: Problems) -> TextTable:
    """Rewrite a table's numbers with decimal points and without thousands separators.

    All numeric columns share one decimal mark. Decimal commas are accepted without `stated` if all numbers use them
    and commas do not separate the cells. Thousands separators are accepted if some number has both marks.

    Args:
        table: The table.
        numeric: The headers of the columns that hold numbers.
        stated: The decimal mark that the user gave, "." or ",".
        problems: Collects the numbers that could be read in two ways, such as 1,234.

    Returns:
        A new table with a warning that names the mark, or `table` itself if nothing changed.
    """
    if stated is not None:
        check_choice("--decimal", stated, (".", ","))
    columns = {name: table.column(name) for name in numeric}
    texts = {text for column in columns.values() for text in column.cat.categories}
    with_comma = set(filter(WITH_DECIMAL_COMMA.fullmatch, texts))
    with_point = {text for text in texts if "." in text and parse_number(text) is not None}
    known_mark = stated or _mark_shown_by_thousands(texts)

    def report_ambiguous(ambiguous: Collection[str]) -> None:
        for name, column in columns.items():
            cells.report_rows(column, column.isin(ambiguous), f"{name} has numbers with two readings", ADVICE, problems)

    if not (known_mark or with_comma):
        # Semicolons between the cells suggest decimal commas, so 1.250 may mean 1250.
        if table.delimiter == ";" and with_point and all(map(WITH_THOUSANDS[","].fullmatch, with_point)):
            report_ambiguous(with_point)
        return table

    mark = known_mark or ","
    has_typed_numbers = table.delimiter is None  # xlsx, Parquet and JSON numbers always arrive with a point
    may_be_lists = table.delimiter == "," or has_typed_numbers  # there, 1,2 is as likely to be a list
    if not known_mark and (may_be_lists or all(map(WITH_THOUSANDS["."].fullmatch, with_comma))):
        report_ambiguous(with_comma)
    elif mark == "," and not has_typed_numbers:
        wrong = {text for text in with_point if not (known_mark and WITH_THOUSANDS[","].fullmatch(text))}
        remedy = "Write them alike." if known_mark else f"Write them alike. {ADVICE}"
        for name, column in columns.items():
            fault = f"{name} has decimal points, in a table with decimal commas"
            cells.report_rows(column, column.isin(wrong), fault, remedy, problems)

    def rewrite(text: str) -> str:
        return text if has_typed_numbers and text in with_point else _to_plain_number(text, mark)

    changed = {}
    for name, column in columns.items():
        rewritten = cells.rename_values(column, rewrite)
        if not rewritten.cat.categories.equals(column.cat.categories):
            changed[name] = rewritten
    if not changed:
        return table
    return table.with_columns(changed).with_warnings(
        f"The decimal mark in {short_list(changed, 3)} is read as {mark!r}."
    )


def _mark_shown_by_thousands(texts: Collection[str]) -> str | None:
    """Return the decimal mark of numbers such as 1,300.25, which have both marks, if there are some and they agree."""
    with_both = [text for text in texts if "," in text and "." in text]
    marks = [mark for mark, pattern in WITH_THOUSANDS.items() if any(map(pattern.fullmatch, with_both))]
    return marks[0] if len(marks) == 1 else None


def _to_plain_number(text: str, mark: str) -> str:
    """Return `text` with a decimal point and no thousands separators, if it is a number with the decimal `mark`."""
    if WITH_THOUSANDS[mark].fullmatch(text):
        text = re.sub(rf"[^-+0-9{mark}]", "", text)
    return text.replace(",", ".") if mark == "," and WITH_DECIMAL_COMMA.fullmatch(text) else text
