"""Reads a table's labels, and tells real classes from lists and from codes that mean "no label".

A row clearly has no label if its cell says `unlabelled` or a code of --missing, or if all labels of its val or test
split are blank or are one placeholder, such as -1, that no training row has. Doubtful cases are refused.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import pandas as pd

from cbm_core.answers.spellings import normalise_text, parse_number
from cbm_core.errors import UserError, short_list
from cbm_shards.importers.table_columns import TableOptions
from cbm_shards.importers.table_grades import parse_grades, warnings_on_gaps
from cbm_shards.importers.table_splits import NO_LABEL, standard_split_name
from cbm_shards.problems import Problems
from cbm_shards.tables import cells, listed_cells
from cbm_shards.tables.table_files import TextTable
from cbm_shards.tables.table_headers import fold_header

MULTI_LABEL_HINT = "For several findings for an image, add --multi-label."
PLACEHOLDERS = cells.MISSING | cells.MAYBE_MISSING | {"test", "hidden", "tbd"}
# A split whose images all have one label is refused if it has this many, and if that is this unlikely by chance.
FEWEST_TO_DOUBT = 10
TOO_UNLIKELY = 1e-6


class ParsedLabels(NamedTuple):
    """The labels of a table. Each Series has one value for each row."""

    values: pd.Series  # classes or numbers, with NaN for a missing or unreadable label
    is_missing: pd.Series  # true if the row has no label; false if it has one that cannot be read
    is_missing_on_purpose: pd.Series  # true if the label was not just forgotten, so the row may be left out
    warnings: list[str]  # on the rows that have no label on purpose
    findings: pd.DataFrame | None = None  # with --multi-label: a column of 0, 1 and NaN for each finding
    has_merged_rows: bool = False  # whether the rows of one image and annotator now say the same, and count once


def apply_label_kind(options: TableOptions) -> TableOptions:
    """Return `options` with `--kind LABEL=categorical` or `LABEL=real` turned into `labels_as_written`."""
    kinds = {name: kind for name, kind in options.kinds.items() if fold_header(name) != fold_header(options.label)}
    for name in options.kinds.keys() - kinds.keys():
        if options.kinds[name] != (kind := _label_kind(options)):
            raise UserError(f"--kind: this label can only be {kind}. --regression makes a label real.")
        options = replace(options, kinds=kinds, labels_as_written=True)
    return options


def read_labels(table: TextTable, options: TableOptions, problems: Problems) -> ParsedLabels:
    """Parse the column of labels.

    Args:
        table: The table.
        options: Names the column, and says whether it holds classes or numbers.
        problems: Collects the cells that may or may not be labels.

    Returns:
        The labels, and which rows have none.
    """
    column = table.column(options.label)
    is_on_purpose = pd.Series(False, column.index)
    warnings = []
    for is_without, warning in _rows_without_label(table, options, problems):
        if (is_without & ~is_on_purpose).any():
            is_on_purpose |= is_without
            warnings.append(warning)
    is_missing = is_on_purpose | column.isin(_missing_texts(column, options))
    known = column[~is_missing].cat.remove_unused_categories()
    if not options.labels_as_written:
        _report_possible_codes(known, options, problems)
        _report_constant_splits(known, table, options, problems)
    if options.regression:
        values = cells.parse_numbers(known, "Drop --regression for classes.", problems, expected="a number")
    elif options.ordinal:
        values = parse_grades(known, options, problems)
        warnings += [] if options.grades else warnings_on_gaps(values)
    else:
        values = _parse_classes(known, options, problems)
    return ParsedLabels(values.reindex(column.index), is_missing, is_on_purpose, warnings)


def _label_kind(options: TableOptions) -> str:
    return "real" if options.regression else "categorical"


def _as_written_advice(options: TableOptions) -> str:
    """Return the sentence that tells the user how to have the labels taken as written."""
    advice = f"To take the labels as written, add --kind '{options.label}={_label_kind(options)}'."
    return advice if options.verb == "pack" else ""  # only `cbm pack` has that flag


def is_placeholder(text: str) -> bool:
    """Return True if `text` is often written where a label is not known, such as `?`, `hidden` or -1."""
    return text.lower() in PLACEHOLDERS or cells.is_usual_missing_code(parse_number(text))


def _missing_texts(column: pd.Series, options: TableOptions) -> list[str]:
    """Return the texts that always mean a missing label.

    For classes these are only an empty cell and a spreadsheet's #N/A, since `None` and `NA` may be names of classes.
    """
    if options.regression:
        return [text for text in column.cat.categories if cells.is_missing(text)]
    numbers = _numeric_values(column)
    classes_are_numbers = len(numbers) > 1 and None not in numbers
    spellings = ("", "#n/a", "nan") if classes_are_numbers else ("",)
    return [text for text in column.cat.categories if text == "#N/A" or text.lower() in spellings]


def _numeric_values(column: pd.Series) -> list[float | None]:
    """Return the number for each distinct text that is not missing, and None for a text that is not a number."""
    return [parse_number(text.replace(",", ".")) for text in column.unique() if not cells.is_missing(text)]


def _held_out_splits(table: TextTable, options: TableOptions) -> Iterator[tuple[str, pd.Series, pd.Series]]:
    """Yield the name of each given val or test split, a mask of its rows, and a mask of the training rows."""
    if options.split:
        splits = cells.rename_values(table.column(options.split), standard_split_name)
        for name in ("val", "test"):
            if (splits == name).any():
                yield name, splits == name, splits == "train"


def _rows_without_label(table: TextTable, options: TableOptions, problems: Problems) -> Iterator[tuple[pd.Series, str]]:
    """Yield masks of rows that clearly have no label, each with a warning that gives the reason."""
    column = table.column(options.label)
    for name, is_held_out, is_train in _held_out_splits(table, options):
        text, *others = column[is_held_out].unique()
        is_code = is_placeholder(text) and not options.labels_as_written and not (column[is_train] == text).any()
        if not others and (is_code or not text):
            reason = f"{column.name} is {text or 'blank'} in all {is_held_out.sum():,} of them"
            yield is_held_out, f"The {name} rows have no label, since {reason}. --{name}-fraction draws a {name} split."
    if options.labels_as_written:
        return
    is_stated = cells.missing_code_matcher(options.missing or ())
    stated = [text for text in column.unique() if text and is_stated(text)]
    if options.concepts or options.privileged or options.has_concept_tables:
        unclear = [text for text in stated if not is_placeholder(text) or text.lower() == "none"]
        remedy = f"If these rows have no label, write {NO_LABEL[0]} in them. {_as_written_advice(options)}"
        fault = f"{column.name} has a code of --missing, which may be meant only for the concepts"
        cells.report_rows(column, column.isin(unclear), fault, remedy, problems)
    if texts := [*stated, *(text for text in column.unique() if text.lower() in NO_LABEL)]:
        is_without = column.isin(texts)
        yield is_without, f"Rows without a label, since {column.name} is {short_list(texts, 3)}: {is_without.sum():,}."


def _report_possible_codes(known: pd.Series, options: TableOptions, problems: Problems) -> None:
    """Report labels that may mean "no label", such as -1 beside the classes 0, 1 and 2, or NA beside cat and dog."""
    texts = list(known.cat.categories)
    codes = cells.possible_missing_codes(known)
    if "" not in (options.missing or ()):
        codes += [text for text in texts if text.lower() in cells.MISSING]  # only possibly: NA may be North America
    if codes := [code for code in codes if code not in options.grades]:
        remedy = f"If so, add --missing {codes[0]!r}. {_as_written_advice(options)}"
        cells.report_rows(known, known.isin(codes), f"{known.name} may be a code for 'no label'", remedy, problems)


def _report_constant_splits(known: pd.Series, table: TextTable, options: TableOptions, problems: Problems) -> None:
    """Report a val or test split whose images all have one label. A competition's test rows often all say 0."""
    for name, is_held_out, is_train in _held_out_splits(table, options):
        held_out = known[is_held_out[known.index]]
        train = known[is_train[known.index]]
        images = table.column(options.image)[held_out.index].nunique()
        is_constant = images >= FEWEST_TO_DOUBT and held_out.nunique() == 1
        if is_constant and len(train) and (train == held_out.iloc[0]).mean() ** images < TOO_UNLIKELY:
            problems.add(
                f"{known.name} is {held_out.iloc[0]!r} for all {images:,} {name} images. If that stands in for labels "
                f"that you do not have, leave those cells blank. {_as_written_advice(options)}"
            )


def _parse_classes(known: pd.Series, options: TableOptions, problems: Problems) -> pd.Series:
    """Return the class of each row in `known`. Report lists, similar spellings, and real numbers."""
    if options.labels_as_written:
        return cells.with_one_spelling(known, problems, normalise_text)
    if several := listed_cells.cells_with_several_names(known):
        remedy = f"{MULTI_LABEL_HINT} Otherwise keep one in each row. {_as_written_advice(options)}"
        cells.report_rows(known, known.isin(several), f"{known.name} holds several labels", remedy, problems)
        return known
    if items := listed_cells.parse_lists(known):  # lists of one label, such as ['rust']
        is_empty = known.isin([text for text, names in items.items() if not names])
        cells.report_rows(known, is_empty, f"{known.name} is an empty list", "Give these rows a class.", problems)
        known = cells.rename_values(known, lambda text: next(iter(items[text]), text))
    known = cells.with_one_spelling(known, problems)
    listed_cells.check_word_order(known, problems)
    numbers = _numeric_values(known)
    if len(numbers) > 20 and None not in numbers and any(value and value % 1 for value in numbers):
        problems.add(f"{known.name} holds {len(numbers):,} different real numbers. Add --regression.")
    return known
