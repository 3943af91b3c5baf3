"""Finds a table's split column and its column of patients or subjects, where no argument names them."""

import re
from dataclasses import replace
from typing import NamedTuple

import pandas as pd

from cbm_core.errors import some
from cbm_shards.format.manifest import SPLITS
from cbm_shards.importers.table_columns import TableOptions
from cbm_shards.importers.table_splits import NO_LABEL, split_named
from cbm_shards.problems import Problems
from cbm_shards.tables import cells
from cbm_shards.tables.table_files import TextTable
from cbm_shards.tables.table_headers import snake_case

DECLINED = "none"
SPLIT_NAME = re.compile(r"(.*_)?(split|partition)(_(name|id|[0-9]+))?")
SPLIT_FLAG = re.compile(r"(is_)?(train|training|test|val|validation|holdout)(_(set|image|img))?|is_valid")
_ID = r"(id|uid|no|nr|num|number|code|key|name|idx|index)"
GROUP_NAME = re.compile(
    rf"((anon|anonymous|anonymi[sz]ed|unique)_)?(patient|subject|participant|donor)|mrn|ptid"
    rf"|(.*_)?(patient|pat|subject|subj|participant|donor|person|individual|volunteer)_?{_ID}"
    rf"|(.*_)?(animal|mouse|lesion|case|study|exam|slide|specimen)_?(id|uid)|id_(patient|subject)"
)
FEWEST_GROUPS = 5  # a `subject` with fewer values is as likely to be a topic, and a `patient` to be yes or no
MOST_SPLIT_VALUES = 20


class Roles(NamedTuple):
    options: TableOptions  # whose split and group are headers, or None
    remarks: list[str]  # on each column that was found, and how to decline it


def found_roles(table: TextTable, options: TableOptions, problems: Problems) -> Roles:
    """Fill in the split and group columns that `options` leaves open. Those that are unclear go to `problems`."""
    taken = {options.image, options.label, options.split, options.group, *options.concepts}
    free = [header for header in dict.fromkeys(table.headers) if header and header not in taken]
    split, group = (None if _declines(name, table) else name for name in (options.split, options.group))
    remarks = []
    can_search = not options.test_only and options.image in table.headers
    if can_search and options.split is None and (split := _split_column(table, free, problems)):
        remarks.append(f"The column {split} gives the splits. To draw them instead, add --split {DECLINED}.")
    if can_search and options.group is None and (group := _group_column(table, free, options, problems)):
        remarks.append(f"Rows with the same {group} stay in one split. To ignore that column, add --group {DECLINED}.")
    return Roles(replace(options, split=split, group=group), remarks)


def _declines(name: str | None, table: TextTable) -> bool:
    return name is not None and name.lower() in (DECLINED, "") and not (name and name in table.headers)


def _split_column(table: TextTable, free: list[str], problems: Problems) -> str | None:
    found = [header for header in free if _may_give_splits(table.column(header))]
    if not found:
        return None
    first, *others = (cells.rename_values(table.column(header), split_named).astype(str) for header in found)
    decline = f"To draw the splits instead, add --split {DECLINED}."
    if not all(first.equals(other) for other in others):
        problems.add(f"Any of {some(found)} may give the splits. Choose one with --split. {decline}")
    elif odd := sorted(set(first) - {*SPLITS, *NO_LABEL, ""}):
        problems.add(
            f"{found[0]} seems to give the splits, but it holds {some(map(repr, odd), 4)}. "
            f"Write train, val or test in it. {decline}"
        )
    else:
        return found[0]
    return None


def _may_give_splits(column: pd.Series) -> bool:
    """By its values or by its name. A column that only says `train` holds nothing out."""
    if column.nunique() > MOST_SPLIT_VALUES:
        return False
    values, name = {split_named(text) for text in column.unique() if text}, snake_case(str(column.name))
    if len(values & set(SPLITS)) > 1 or (SPLIT_NAME.fullmatch(name) and values - {"train", *NO_LABEL}):
        return True
    if values & {"val", "test"} and values <= set(SPLITS):
        return True
    return bool(SPLIT_FLAG.fullmatch(name)) and set(map(cells.truth, values)) == {0, 1}


def _group_column(table: TextTable, free: list[str], options: TableOptions, problems: Problems) -> str | None:
    """Of several, such as patient_id and lesion_id, the one whose groups contain all the others'."""
    images = table.column(options.image)
    found = {}
    for header in free:
        if GROUP_NAME.fullmatch(snake_case(header)) and (column := table.column(header))[column != ""].nunique() > 1:
            is_annotator = header in options.privileged and not _determines(images, column)
            if not is_annotator:
                found[header] = column
    if not found:
        return None
    decline = f"For no groups, add --group {DECLINED}."
    widest = [header for header in found if all(_determines(other, found[header]) for other in found.values())]
    if not widest:
        problems.add(f"Any of {some(found)} may name each image's patient or subject. Choose with --group. {decline}")
    elif (count := found[widest[0]].nunique()) < FEWEST_GROUPS:
        problems.add(
            f"{widest[0]} may name each image's patient or subject, but it has only {count} values. To keep each "
            f"value in one split, add --group {widest[0]!r}. {decline}"
        )
    else:
        return widest[0]
    return None


def _determines(keys: pd.Series, values: pd.Series) -> bool:
    """Whether each key that is not blank has one value."""
    pairs = pd.DataFrame({"key": keys, "value": values})[keys != ""].drop_duplicates()
    return not pairs["key"].duplicated().any()
