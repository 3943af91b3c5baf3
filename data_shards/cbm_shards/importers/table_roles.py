"""Finds a table's split column, and its column of patients or subjects, if the user has not named them."""

import re
from dataclasses import replace

import pandas as pd

from cbm_core.answers.spellings import parse_yes_or_no
from cbm_core.errors import short_list
from cbm_shards.format.manifest import SPLITS
from cbm_shards.importers.folder_groups import NUMBERED_PERSON, find_groups_in_paths
from cbm_shards.importers.table_columns import TableOptions
from cbm_shards.importers.table_splits import NO_LABEL, standard_split_name
from cbm_shards.problems import Problems
from cbm_shards.tables import cells
from cbm_shards.tables.table_files import TextTable
from cbm_shards.tables.table_headers import snake_case

NO_COLUMN = "none"
SPLIT_HEADER = re.compile(r"(.*_)?(split|partition)(_(name|id|[0-9]+))?")
SPLIT_FLAG_HEADER = re.compile(r"(is_)?(train|training|test|val|validation|holdout)(_(set|image|img))?|is_valid")
_ID = r"(id|uid|no|nr|num|number|code|key|name|idx|index)"
GROUP_HEADER = re.compile(
    rf"((anon|anonymous|anonymi[sz]ed|unique)_)?(patient|subject|participant|donor)|mrn|ptid"
    rf"|(.*_)?(patient|pat|subject|subj|participant|donor|person|individual|volunteer)_?{_ID}"
    rf"|(.*_)?(animal|mouse|lesion|case|study|exam|slide|specimen)_?(id|uid)|id_(patient|subject)"
)
FEWEST_GROUPS = 5  # with fewer values, `subject` may well be a topic, and `patient` may be yes or no
MOST_SPLIT_VALUES = 20
PATHS_TO_TRY = 1000


def find_split_and_group_columns(
    table: TextTable, options: TableOptions, problems: Problems
) -> tuple[TableOptions, list[str]]:
    """Look for the split and group columns that the user has not named. With `test_only`, neither is looked for.

    A split column is found by values such as train and test, or by a header such as `split` or `is_test`. A group
    column is found by a header such as `patient`, `subject`, `PatientID`, `lesion_id` or `study_id`.

    Args:
        table: The table.
        options: The user's options, in which `split` and `group` may be headers, "none" or None.
        problems: Collects the cases in which the user must choose.

    Returns:
        Options whose `split` and `group` are headers or None, and a remark on each column that was found.
    """
    taken = {options.image, options.label, options.split, options.group, *options.concepts, *options.findings}
    free = [header for header in dict.fromkeys(table.headers) if header and header not in taken]
    split, group = (None if _means_no_column(name, table) else name for name in (options.split, options.group))
    remarks = []
    can_search = not options.test_only and options.image in table.headers
    if can_search and options.split is None and (split := _find_split_column(table, free, problems)):
        remarks.append(f"The column {split} gives the splits. To draw them instead, add --split {NO_COLUMN}.")
    if can_search and options.group is None and (group := _find_group_column(table, free, options, problems)):
        remarks.append(f"Rows with the same {group} stay in one split. To ignore that column, add --group {NO_COLUMN}.")
    groups_patients = options.groups_patients and not _means_no_column(options.group, table)
    return replace(options, split=split, group=group, groups_patients=groups_patients), remarks


def with_groups_from_paths(table: TextTable, options: TableOptions) -> tuple[TextTable, TableOptions, list[str]]:
    """Add a column of groups if there is none, and the images' paths number patients, as `patient00042/1.jpg` does.

    Returns:
        The table, the `options` that name its new column, and a remark if there is one.
    """
    if options.group or options.test_only or not options.groups_patients or table.header_fault(options.image):
        return table, options, []
    if not any(map(NUMBERED_PERSON.search, table.column(options.image)[:PATHS_TO_TRY])):
        return table, options, []
    paths = table.column(options.image).astype(str)
    has_classes = not (options.regression or options.multi_label or table.header_fault(options.label))
    label = table.column(options.label).astype(str) if has_classes else options.label
    groups, remarks = find_groups_in_paths(pd.DataFrame({"image": paths, "inside": paths, "label": label}), None)
    if groups is None:
        return table, options, []
    header = table.unused_header("the patient in the path")
    return table.with_new_columns({header: groups.astype("category")}), replace(options, group=header), remarks


def _means_no_column(name: str | None, table: TextTable) -> bool:
    """Return True if the user gave "none" or an empty name, and the table has no column with that name."""
    return name is not None and name.lower() in (NO_COLUMN, "") and not (name and name in table.headers)


def _find_split_column(table: TextTable, free: list[str], problems: Problems) -> str | None:
    """Return the one of the `free` headers that gives the splits, or None. Several must agree."""
    found = [header for header in free if _may_give_splits(table.column(header))]
    if not found:
        return None
    first, *others = (cells.rename_values(table.column(header), standard_split_name).astype(str) for header in found)
    alternative = f"To draw the splits instead, add --split {NO_COLUMN}."
    if not all(first.equals(other) for other in others):
        problems.add(f"Any of {short_list(found)} may give the splits. Choose one with --split. {alternative}")
    elif unknown := sorted(set(first) - {*SPLITS, *NO_LABEL, ""}):
        problems.add(
            f"{found[0]} seems to give the splits, but it holds {short_list(map(repr, unknown), 4)}. "
            f"Write train, val or test in it. {alternative}"
        )
    else:
        return found[0]
    return None


def _may_give_splits(column: pd.Series) -> bool:
    """Return True if the column's values or header suggest splits. A column that only says `train` does not count."""
    if column.nunique() > MOST_SPLIT_VALUES:
        return False
    values = {standard_split_name(text) for text in column.unique() if text}
    name = snake_case(str(column.name))
    if len(values & set(SPLITS)) > 1 or (SPLIT_HEADER.fullmatch(name) and values - {"train", *NO_LABEL}):
        return True
    if values & {"val", "test"} and values <= set(SPLITS):
        return True
    return bool(SPLIT_FLAG_HEADER.fullmatch(name)) and set(map(parse_yes_or_no, values)) == {0, 1}


def _find_group_column(table: TextTable, free: list[str], options: TableOptions, problems: Problems) -> str | None:
    """Return the one of the `free` headers that names patients or subjects, or None.

    Of nested groups, such as lesion_id within patient_id, the widest is chosen.
    """
    images = table.column(options.image)
    found = {}
    for header in free:
        if GROUP_HEADER.fullmatch(snake_case(header)) and (column := table.column(header))[column != ""].nunique() > 1:
            is_annotator = header in options.privileged and not _determines(images, column)
            if not is_annotator:
                found[header] = column
    if not found:
        return None
    alternative = f"For no groups, add --group {NO_COLUMN}."
    widest = [header for header in found if all(_determines(other, found[header]) for other in found.values())]
    if not widest:
        problems.add(
            f"Any of {short_list(found)} may name each image's patient or subject. Choose with --group. {alternative}"
        )
    elif (count := found[widest[0]].nunique()) < FEWEST_GROUPS:
        problems.add(
            f"{widest[0]} may name each image's patient or subject, but it has only {count} values. To keep each "
            f"value in one split, add --group {widest[0]!r}. {alternative}"
        )
    else:
        return widest[0]
    return None


def _determines(keys: pd.Series, values: pd.Series) -> bool:
    """Return True if each key that is not blank occurs with only one value."""
    pairs = pd.DataFrame({"key": keys, "value": values})[keys != ""].drop_duplicates()
    return not pairs["key"].duplicated().any()
