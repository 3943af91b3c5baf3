"""Assigns each row of a table to a split: the one that the table gives, or one that is drawn."""

import pandas as pd

from cbm_core.errors import UserError
from cbm_shards.format.manifest import SPLITS, UNLABELLED
from cbm_shards.importers.table_columns import TableOptions
from cbm_shards.packing.splits import draw_stable_splits
from cbm_shards.problems import Problems
from cbm_shards.tables import cells

SPLIT_ALIASES = {"training": "train", "valid": "val", "validation": "val", "dev": "val", "testing": "test"}
NO_LABEL = (UNLABELLED, "unlabeled")  # the names of a split or folder of images without a label
DEFAULT_FRACTIONS = {"val": 0.1, "test": 0.2}


def standard_split_name(text: str) -> str:
    """Return train, val or test for any of their spellings, such as `Validation`. Other `text` is only lower-cased."""
    return SPLIT_ALIASES.get(text.lower(), text.lower())


def parse_splits(column: pd.Series, has_label: pd.Series, problems: Problems) -> pd.Series:
    """Parse the column that gives the splits.

    Args:
        column: The text.
        has_label: Marks the rows with a label. The others may leave their split blank, or say `unlabelled`.
        problems: Collects the cells that name no split.

    Returns:
        Each row's split, or NaN.
    """
    splits = cells.rename_values(column, standard_split_name)
    is_unsaid = ~has_label & splits.isin(["", *NO_LABEL])
    fault = f"{column.name} is not train, val or test"
    cells.report_rows(column, ~splits.isin(SPLITS) & ~is_unsaid, fault, "Rename them, or remove these rows.", problems)
    return splits.cat.set_categories(SPLITS)


def check_one_value_per_key(keys: pd.Series, values: pd.Series, fault: str, problems: Problems) -> None:
    """Report each key that occurs with several values, such as an image that is in two splits.

    Args:
        keys: Each row's image or group.
        values: Each row's group or split.
        fault: How the message begins.
        problems: Collects the message.
    """
    pairs = pd.DataFrame({"key": keys, "value": values}).dropna().drop_duplicates()
    divided = pairs[pairs["key"].duplicated(keep=False) & (pairs["key"] != "")]
    cases = [
        f"{key!r} is in " + " and ".join(f"{value} (row {row})" for row, value in found["value"].items())
        for key, found in divided.groupby("key", observed=True)
    ]
    problems.add_cases(fault, cases, remedy="Put each in only one.")


def assign_splits(given: pd.Series | None, groups: pd.Series, labels: pd.Series, options: TableOptions) -> pd.Series:
    """Return each row's split. Rows without a label do not change the split of any other row.

    Args:
        given: The splits that the table gives, if it does. Then a missing val or test split may be drawn from train.
        groups: Each row's group or image. A group is never divided.
        labels: Each row's label, or NaN.
        options: Holds the fractions, the seed and `test_only`.

    Returns:
        train, val or test for a row with a label. A row without one is `unlabelled`, or NaN if it belongs with val or
        test and so must not be trained on.
    """
    if (has_label := labels.notna()).all():
        return _assign_labelled_rows(given, groups, labels, options)
    drawn = _assign_labelled_rows(
        None if given is None else given[has_label], groups[has_label], labels[has_label], options
    )
    splits = drawn.reindex(groups.index).cat.add_categories(UNLABELLED)
    if options.test_only:
        return splits
    is_held_out = groups.isin(groups[has_label][drawn != "train"])
    if given is not None:
        is_held_out |= given.isin(["val", "test"])
    return splits.mask(~has_label & ~is_held_out, UNLABELLED)


def _assign_labelled_rows(
    given: pd.Series | None, groups: pd.Series, labels: pd.Series, options: TableOptions
) -> pd.Series:
    """Return the splits as `assign_splits` does, for rows that all have a label."""
    if options.test_only:
        if given is not None or options.val_fraction or options.test_fraction:
            raise UserError("--test-only puts every row in the test split. Drop --split and the fractions.")
        return pd.Series("test", groups.index, pd.CategoricalDtype(SPLITS))
    asked = {"val": options.val_fraction, "test": options.test_fraction}
    defaults = DEFAULT_FRACTIONS if given is None else dict.fromkeys(asked, 0.0)
    fractions = {name: defaults[name] if fraction is None else fraction for name, fraction in asked.items()}
    if given is None:
        return draw_stable_splits(groups, labels, fractions, options.seed)
    for name, fraction in fractions.items():
        if fraction and (given == name).any():
            raise UserError(f"The table already has a {name} split. Drop --{name}-fraction.")
    is_train = given == "train"
    splits = given.copy()
    if any(fractions.values()) and is_train.any():
        splits[is_train] = draw_stable_splits(groups[is_train], labels[is_train], fractions, options.seed)
    return splits
