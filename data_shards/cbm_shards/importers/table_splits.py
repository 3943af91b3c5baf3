"""Which split each row of a table goes to: the given one, or one that is drawn."""

import pandas as pd

from cbm_core.errors import UserError
from cbm_shards.format.manifest import SPLITS, UNLABELLED
from cbm_shards.importers.table_columns import TableOptions
from cbm_shards.packing.splits import draw_stable_splits
from cbm_shards.problems import Problems
from cbm_shards.tables import cells

SPLIT_ALIASES = {"training": "train", "valid": "val", "validation": "val", "dev": "val", "testing": "test"}
NO_LABEL = (UNLABELLED, "unlabeled")  # as people name such a split or folder
DEFAULT_FRACTIONS = {"val": 0.1, "test": 0.2}


def split_named(text: str) -> str:
    return SPLIT_ALIASES.get(text.lower(), text.lower())


def given_splits(column: pd.Series, has_label: pd.Series, problems: Problems) -> pd.Series:
    """A row without a label need not say that it is for training."""
    splits = cells.rename_values(column, split_named)
    is_unsaid = ~has_label & splits.isin(["", *NO_LABEL])
    fault = f"{column.name} is not train, val or test"
    cells.report(column, ~splits.isin(SPLITS) & ~is_unsaid, fault, "Rename them, or remove these rows.", problems)
    return splits.cat.set_categories(SPLITS)


def check_together(keys: pd.Series, values: pd.Series, fault: str, problems: Problems) -> None:
    pairs = pd.DataFrame({"key": keys, "value": values}).dropna().drop_duplicates()
    divided = pairs[pairs["key"].duplicated(keep=False) & (pairs["key"] != "")]
    cases = [
        f"{key!r} is in " + " and ".join(f"{value} (row {row})" for row, value in found["value"].items())
        for key, found in divided.groupby("key", observed=True)
    ]
    problems.add_cases(fault, cases, remedy="Put each in one alone.")


def final_splits(given: pd.Series | None, units: pd.Series, labels: pd.Series, options: TableOptions) -> pd.Series:
    """Rows without a label are set apart, and change no other's split. NaN for one that must not be trained on."""
    if (has_label := labels.notna()).all():
        return _of_labelled(given, units, labels, options)
    drawn = _of_labelled(None if given is None else given[has_label], units[has_label], labels[has_label], options)
    splits = drawn.reindex(units.index).cat.add_categories(UNLABELLED)
    is_held_out = units.isin(units[has_label][drawn != "train"]) | (given is not None and given.isin(SPLITS[1:]))
    return splits.mask(~has_label & ~is_held_out & (not options.test_only), UNLABELLED)


def _of_labelled(given: pd.Series | None, units: pd.Series, labels: pd.Series, options: TableOptions) -> pd.Series:
    if options.test_only:
        if given is not None or options.val_fraction or options.test_fraction:
            raise UserError("--test-only puts every row in the test split. Drop --split and the fractions.")
        return pd.Series("test", units.index, pd.CategoricalDtype(SPLITS))
    asked = {"val": options.val_fraction, "test": options.test_fraction}
    defaults = DEFAULT_FRACTIONS if given is None else dict.fromkeys(asked, 0.0)
    fractions = {name: defaults[name] if part is None else part for name, part in asked.items()}
    if given is None:
        return draw_stable_splits(units, labels, fractions, options.seed)
    for name, part in fractions.items():
        if part and (given == name).any():
            raise UserError(f"The table already has a {name} split. Drop --{name}-fraction.")
    is_train, splits = given == "train", given.copy()
    if any(fractions.values()) and is_train.any():
        splits[is_train] = draw_stable_splits(units[is_train], labels[is_train], fractions, options.seed)
    return splits
