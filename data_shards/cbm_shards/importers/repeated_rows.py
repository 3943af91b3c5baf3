"""Finds the rows in which an annotator gives the same answer for an image again."""

from collections.abc import Mapping

import pandas as pd

from cbm_core.answers.spellings import spelling_key
from cbm_shards.format.source import ANNOTATOR_COLUMN_NAME
from cbm_shards.importers.table_columns import TableOptions
from cbm_shards.importers.table_labels import MULTI_LABEL_HINT
from cbm_shards.problems import EXAMPLES, Problems
from cbm_shards.tables import cells
from cbm_shards.tables.table_files import TextTable

# If one annotator gives two labels for a larger share of the images, the table is multi-label. A smaller share is
# explained by people who were asked twice and changed their minds.
MOST_CHANGED_MINDS = 0.25


def mark_repeated_rows(
    table: TextTable, stored: Mapping[str, pd.Series], options: TableOptions, problems: Problems
) -> pd.Series:
    """Mark each row that equals an earlier row by the same annotator.

    Args:
        table: The table, in which the annotators' columns are found by their headers.
        stored: The parsed columns that will be packed, including `image` and `label`. A repeat is equal in all of them.
        options: The table's options.
        problems: Collects a message if annotators often give an image several labels.

    Returns:
        A mask of the repeats. A row without an annotator's name may be anyone's, so it is never a repeat.
    """
    people = annotator_columns(table, options)
    if people.columns.empty or not stored["image"].duplicated().any():
        return pd.Series(False, table.cells.index)
    is_named = people.notna().any(axis=1)
    answers = people.assign(image=stored["image"], label=stored["label"])[is_named].dropna(subset="label")
    if not (options.regression or options.ordinal or options.multi_label or options.labels_as_written):
        _report_several_labels(answers.drop_duplicates(), options, problems)
    return pd.concat([people, pd.DataFrame(stored)], axis=1).duplicated() & is_named


def annotator_columns(table: TextTable, options: TableOptions) -> pd.DataFrame:
    """Return the columns of `table` that name annotators, even if `options` do not store them. No name is NaN."""
    columns = {}
    for position, header in enumerate(table.headers):
        if ANNOTATOR_COLUMN_NAME.fullmatch(header) and header not in (options.image, options.label):
            column = cells.rename_values(table.cells[position], spelling_key)
            columns[position] = column.cat.remove_categories(list(filter(cells.is_missing, column.cat.categories)))
    return pd.DataFrame(columns, table.cells.index)


def _report_several_labels(answers: pd.DataFrame, options: TableOptions, problems: Problems) -> None:
    """Report multi-label data: too many pairs of annotator and image with several rows in the distinct `answers`."""
    pair = answers.groupby([name for name in answers if name != "label"], observed=True, dropna=False).ngroup()
    several = pair[pair.duplicated()].unique()
    if len(several) > max(1, MOST_CHANGED_MINDS * pair.nunique()):
        cases = []
        for number in several[:EXAMPLES]:
            rows = answers[pair == number].head(3)
            labels = " and ".join(f"{label} (row {row})" for row, label in rows["label"].items())
            cases.append(f"{rows['image'].iloc[0]} is {labels}")
        remedy = f"{MULTI_LABEL_HINT} If people were asked twice, add --kind '{options.label}=categorical'."
        problems.add_cases("One annotator gives an image several labels", cases, len(several), remedy)
