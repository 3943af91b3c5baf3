"""Reads a table's labels, and tells classes from lists and from codes for "no label"."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import pandas as pd

from cbm_core.errors import UserError, some
from cbm_shards.importers.table_columns import TableOptions
from cbm_shards.importers.table_splits import NO_LABEL, split_named
from cbm_shards.problems import Problems
from cbm_shards.tables import cells, listed_cells
from cbm_shards.tables.table_files import TextTable
from cbm_shards.tables.table_headers import folded

ONE_LABEL_ONLY = "An image has one label, and multi-label data is not supported."
PLACEHOLDERS = cells.MISSING | cells.FILLERS | {"test", "hidden", "tbd"}
FEWEST_TO_DOUBT, TOO_UNLIKELY = 10, 1e-6  # for a split whose images all have one label


class Labels(NamedTuple):
    """The series have one value for each row."""

    values: pd.Series  # NaN where there is none
    is_missing: pd.Series  # and not just unreadable
    is_missing_on_purpose: pd.Series  # so the row may be left out
    warnings: list[str]


def with_label_kind(options: TableOptions) -> TableOptions:
    """Take `--kind LABEL=categorical` or `=real` out of the kinds. It says that each label means what it reads."""
    kinds = {name: kind for name, kind in options.kinds.items() if folded(name) != folded(options.label)}
    for name in options.kinds.keys() - kinds.keys():
        if options.kinds[name] != (kind := _kind(options)):
            raise UserError(f"--kind: this label can only be {kind}. --regression makes a label real.")
        options = replace(options, kinds=kinds, labels_as_written=True)
    return options


def with_one_label_column(
    table: TextTable, options: TableOptions, problems: Problems
) -> tuple[TextTable, TableOptions]:
    """Where --label is a glob of 0/1 columns, one for each class, replace them with a column of their names."""
    if options.label in table.headers or options.regression:
        return table, options
    taken = {options.image, options.split, options.group, *options.concepts, *options.privileged}
    flags = [h for h in table.headers if h and h not in taken and cells.concept_kind(table.column(h)) == "binary"]
    headers = [header for header in table.matching_loosely(options.label) if header in flags]
    if len(headers) < 2:
        if len(flags) > 1 and (_ticks(table, flags, Problems("")).sum(axis=1) == 1).all():
            problems.add(f"Its classes seem to have a column each: {some(flags, 4)}. Name them all with --label '*'.")
        return table, options
    table.require(headers, problems)
    ticks = _ticks(table, headers, problems)
    several = ticks[ticks.sum(axis=1) > 1]
    cases = [f"row {row} ({some(ticks.columns[each], 4)})" for row, each in several.head().iterrows()]
    remedy = f"{ONE_LABEL_ONLY} Name one column with --label, and the others with --concepts."
    problems.add_cases("Several classes are marked", cases, len(several), remedy)
    problems.raise_if_any()
    name = "label"
    while name in table.headers:
        name += "_"
    labels = ticks.idxmax(axis=1).where(ticks.any(axis=1), "").astype("category")
    table = table.without_columns(headers).with_new_columns({name: labels})
    return table.remarking(f"Each of these columns is a class: {some(headers)}."), replace(
        options, label=name, labels_as_written=True
    )


def read_labels(table: TextTable, options: TableOptions, problems: Problems) -> Labels:
    """Parse the label's column. Whatever may or may not be a label goes to `problems`."""
    column = table.column(options.label)
    is_on_purpose = pd.Series(False, column.index)
    warnings = []
    for is_without, warning in _rows_without_label(table, options, problems):
        if (is_without & ~is_on_purpose).any():
            is_on_purpose |= is_without
            warnings.append(warning)
    is_missing = is_on_purpose | column.isin(_blanks(column, options))
    known = column[~is_missing].cat.remove_unused_categories()
    if not options.labels_as_written:
        _refuse_possible_codes(known, options, problems)
        _refuse_constant_splits(known, table, options, problems)
    if options.regression:
        values = cells.parse_reals(known, cells.number, "a number", "Drop --regression for classes.", problems)
    else:
        values = _classes(known, options, problems)
    return Labels(values.reindex(column.index), is_missing, is_on_purpose, warnings)


def _ticks(table: TextTable, headers: list[str], problems: Problems) -> pd.DataFrame:
    return pd.DataFrame({header: cells.parse_truths(table.column(header), "", problems) == 1 for header in headers})


def _kind(options: TableOptions) -> str:
    return "real" if options.regression else "categorical"


def _if_meant(options: TableOptions) -> str:
    return f"To take the labels as written, add --kind '{options.label}={_kind(options)}'."


def _is_placeholder(text: str) -> bool:
    return text.lower() in PLACEHOLDERS or cells.is_usual_code(cells.number(text))


def _blanks(column: pd.Series, options: TableOptions) -> list[str]:
    """Among classes only a blank or a failed look-up is missing. `None` is a name, and `NA` may be one."""
    if options.regression:
        return [text for text in column.cat.categories if cells.is_missing(text)]
    numbers = _numbers(column)
    spellings = ("", "#n/a", "nan") if len(numbers) > 1 and None not in numbers else ("",)  # among numbers, NaN too
    return [text for text in column.cat.categories if text == "#N/A" or text.lower() in spellings]


def _numbers(column: pd.Series) -> list[float | None]:
    return [cells.number(text.replace(",", ".")) for text in column.unique() if not cells.is_missing(text)]


def _held_out(table: TextTable, options: TableOptions) -> Iterator[tuple[str, pd.Series, pd.Series]]:
    """For a given val and test split: its name, which rows are its own, and which are for training."""
    if options.split:
        splits = cells.rename_values(table.column(options.split), split_named)
        for name in ("val", "test"):
            if (splits == name).any():
                yield name, splits == name, splits == "train"


def _rows_without_label(table: TextTable, options: TableOptions, problems: Problems) -> Iterator[tuple[pd.Series, str]]:
    """Sets of rows that plainly have no label, each with a sentence that says so."""
    column = table.column(options.label)
    for name, is_held_out, is_train in _held_out(table, options):
        text, *others = column[is_held_out].unique()
        is_code = _is_placeholder(text) and not options.labels_as_written and not (column[is_train] == text).any()
        if not others and (is_code or not text):
            reason = f"{column.name} is {text or 'blank'} in all {is_held_out.sum():,} of them"
            yield is_held_out, f"The {name} rows have no label, since {reason}. --{name}-fraction draws a {name} split."
    if options.labels_as_written:
        return
    is_stated = cells.code_matcher(options.missing or ())
    stated = [text for text in column.unique() if text and is_stated(text)]
    if options.concepts or options.privileged or options.image_concepts or options.class_concepts is not None:
        unclear = [text for text in stated if not _is_placeholder(text) or text.lower() == "none"]
        remedy = f"If these rows have no label, write {NO_LABEL[0]} in them. {_if_meant(options)}"
        fault = f"{column.name} has a code of --missing, which may be meant only for the concepts"
        cells.report(column, column.isin(unclear), fault, remedy, problems)
    if texts := [*stated, *(text for text in column.unique() if text.lower() in NO_LABEL)]:
        is_without = column.isin(texts)
        yield is_without, f"Rows without a label, since {column.name} is {some(texts, 3)}: {is_without.sum():,}."


def _refuse_possible_codes(known: pd.Series, options: TableOptions, problems: Problems) -> None:
    """Such as -1 beside the classes 0, 1 and 2, or NA beside cat and dog."""
    texts = list(known.cat.categories)
    codes = cells.possible_codes(known)
    if "" not in (options.missing or ()):
        codes += [text for text in texts if text.lower() in cells.MISSING]  # though NA may be North America
    if codes:
        remedy = f"If so, add --missing {codes[0]!r}. {_if_meant(options)}"
        cells.report(known, known.isin(codes), f"{known.name} may be a code for 'no label'", remedy, problems)


def _refuse_constant_splits(known: pd.Series, table: TextTable, options: TableOptions, problems: Problems) -> None:
    """A competition's test rows often all carry the label 0."""
    for name, is_held_out, is_train in _held_out(table, options):
        held_out, train = known[is_held_out[known.index]], known[is_train[known.index]]
        images = table.column(options.image)[held_out.index].nunique()
        is_constant = images >= FEWEST_TO_DOUBT and held_out.nunique() == 1
        if is_constant and len(train) and (train == held_out.iloc[0]).mean() ** images < TOO_UNLIKELY:
            problems.add(
                f"{known.name} is {held_out.iloc[0]!r} for all {images:,} {name} images. If that stands in for labels "
                f"that you do not have, leave those cells blank. {_if_meant(options)}"
            )


def _classes(known: pd.Series, options: TableOptions, problems: Problems) -> pd.Series:
    if options.labels_as_written:
        return cells.with_one_spelling(known, problems, cells.as_it_looks)
    if several := listed_cells.cells_with_several_names(known):
        remedy = f"{ONE_LABEL_ONLY} Keep one in each row, or name the column with --concepts. {_if_meant(options)}"
        cells.report(known, known.isin(several), f"{known.name} holds several labels", remedy, problems)
        return known
    if items := listed_cells.listed_items(known):  # of one label each, as in ['rust']
        is_empty = known.isin([text for text, each in items.items() if not each])
        cells.report(known, is_empty, f"{known.name} is an empty list", "Give these rows a class.", problems)
        known = cells.rename_values(known, lambda text: next(iter(items[text]), text))
    known = cells.with_one_spelling(known, problems)
    listed_cells.check_word_order(known, problems)
    numbers = _numbers(known)
    if len(numbers) > 20 and None not in numbers and any(value and value % 1 for value in numbers):
        problems.add(f"{known.name} holds {len(numbers):,} different real numbers. Add --regression.")
    return known
