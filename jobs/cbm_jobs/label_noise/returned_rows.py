"""Matches the rows of a returned table with a data set's rows, and reads a person's verdicts from them."""

from collections.abc import Mapping

import pandas as pd

from cbm_core.errors import UserError, short_list
from cbm_jobs.label_noise.cleaned_layers import EditedSplit
from cbm_jobs.label_noise.output_files import REVIEWED
from cbm_jobs.label_noise.returned_tables import ReturnedTable

# What a person can type in the column `reviewed`, instead of the right value.
KEEP = "keep"  # the given value is right
ACCEPT = "accept"  # the suggested value is right
DROP = "drop"  # leave the image out, or make the concept unknown
KEYWORDS = (KEEP, ACCEPT, DROP)
DROP_VERDICT = "\0"  # stands for `drop` among the verdicts, because a class can be named "drop"


def identify_rows(table: ReturnedTable, needs_values: bool = True) -> pd.DataFrame:
    """Return each row's `image`, its `concept` (None for the label), and its `given` value if `table` has that column.

    Raises:
        UserError: If an image or a concept is unknown, or if `needs_values` is true and there are no given values.
    """
    rows = pd.DataFrame({"image": table.images()})
    rows["concept"] = table.concepts() if table.has("concept") else None
    has_values = table.has(table.given_column)
    if needs_values and not has_values:
        table.problems.add(f"There is no column {table.given_column!r}.")
    table.check()
    return rows.assign(given=table.values(table.given_column, rows["concept"])) if has_values else rows


def check_given_values(table: ReturnedTable, rows: pd.DataFrame, splits: Mapping[str, EditedSplit]) -> None:
    """Report each given value that the data does not have for that image.

    Such a value is probably a correction that a person typed in the wrong column, and that would otherwise be lost.

    Args:
        table: The table, which collects the problems.
        rows: The result of `identify_rows` for it.
        splits: All splits of the data set.
    """
    if "given" not in rows or table.problems:
        return
    is_in_data = pd.Series(False, rows.index)
    for concept, part in rows.groupby("concept", dropna=False):
        in_data: set[tuple[str, object]] = set()
        for split in splits.values():
            images = split.rows_about(part["image"])
            stored_values = rounded_for_matching(split.original_values(concept_or_none(concept), images.index))
            in_data.update(zip(images.tolist(), stored_values.tolist(), strict=True))
        in_table = zip(part["image"].tolist(), rounded_for_matching(part["given"]).tolist(), strict=True)
        is_in_data[part.index] = [pair in in_data for pair in in_table]
    remedy = f"A correction goes in the column {REVIEWED}. {table.other_data_hint}"
    if table.has_real_labels:
        remedy += " Or has a spreadsheet rounded it?"
    column = table.text(table.given_column)
    table.report(column, ~is_in_data, f"{column.name} is not what the data has for that image", remedy)


def read_verdicts(table: ReturnedTable, splits: Mapping[str, EditedSplit]) -> pd.DataFrame:
    """Return the rows of `table` in which a person has filled in `reviewed`, and remove the others from `table`.

    The result has the columns of `identify_rows`, and `verdict`, which is the right value or `DROP_VERDICT`.

    Raises:
        UserError: If a row does not fit the data's `splits`, or if an item has different verdicts.
    """
    rows = identify_rows(table, needs_values=False)
    check_given_values(table, rows, splits)
    is_filled = table.text(REVIEWED) != ""
    table.keep_rows(is_filled)
    table.check()
    rows = rows[is_filled]
    if rows.empty:
        return rows.assign(verdict=None)
    rows = rows.assign(verdict=_parse_verdicts(table, rows))
    has_conflict = _has_conflict(rows)
    remedy = f"Keep only one for {short_list(rows['image'][has_conflict].unique(), 3)}."
    table.report(table.text(REVIEWED), has_conflict, "One image has different verdicts", remedy)
    table.check()
    return rows


def _parse_verdicts(table: ReturnedTable, rows: pd.DataFrame) -> pd.Series:
    """Turn what a person typed in `reviewed` into the right values, by looking up what `keep` and `accept` mean."""
    typed = table.text(REVIEWED)
    if table.has_real_labels:
        lower_case = typed.astype(object).str.casefold()
        verdicts = table.numbers(REVIEWED, skip=lower_case.isin(KEYWORDS)).astype(object).fillna(lower_case)
        is_keyword = verdicts.isin(KEYWORDS)
    else:
        verdicts = table.categories(REVIEWED, rows["concept"], KEYWORDS)
        is_keyword = verdicts.isin(KEYWORDS) & ~table.is_category(verdicts, rows["concept"])
    for keyword in KEYWORDS:
        has_keyword = is_keyword & (verdicts == keyword)
        if not has_keyword.any():
            continue
        if keyword == DROP:
            verdicts[has_keyword] = DROP_VERDICT
        elif keyword == KEEP and "given" in rows:
            verdicts[has_keyword] = rows["given"][has_keyword]
        elif keyword == ACCEPT and table.has("suggested"):
            verdicts[has_keyword] = table.values("suggested", rows["concept"])[has_keyword]
        else:
            table.report(typed, has_keyword, f"The column that {keyword} refers to is gone", "Type the value.")
    return verdicts


def check_reviews_agree(verdicts: pd.DataFrame) -> None:
    """Raise a `UserError` if the `verdicts`, which are joined from several tables, differ about one item."""
    if images := list(verdicts["image"][_has_conflict(verdicts)].unique()):
        raise UserError(f"The reviews give different verdicts for {short_list(images)}. Keep only one for each image.")


def _has_conflict(verdicts: pd.DataFrame) -> pd.Series:
    """Return True for each row whose item has another verdict in another row."""
    return verdicts.groupby(["image", "concept"], dropna=False)["verdict"].transform("nunique") > 1


def concept_or_none(key: object) -> str | None:
    """Return the concept's name from a `key` of `groupby("concept")`, which turns the label's None into NaN."""
    return key if isinstance(key, str) else None


def rounded_for_matching(values: pd.Series) -> pd.Series:
    """Turn the real numbers among `values` into text with six digits, so that a spreadsheet's rounding is ignored."""
    return values.map(lambda value: f"{value:.6g}" if isinstance(value, float) else value)
