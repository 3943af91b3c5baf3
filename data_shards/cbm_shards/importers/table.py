"""A table with one row per annotation, and a column of image paths."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from cbm_core.errors import UserError, some
from cbm_shards.format.manifest import SPLITS
from cbm_shards.format.source import Source, concept_column, fit_schema, privileged_column
from cbm_shards.images.image_checks import NO_SUCH_FILE, faults_of
from cbm_shards.importers.table_columns import TableOptions, understood_columns
from cbm_shards.packing.duplicates import identical_images, joined_units
from cbm_shards.packing.splits import draw_splits
from cbm_shards.problems import Problems, listing
from cbm_shards.tables import cells
from cbm_shards.tables.image_paths import image_paths
from cbm_shards.tables.table_files import Reading, TextTable, frame_table, read_table

SPLIT_ALIASES = {"training": "train", "valid": "val", "validation": "val", "dev": "val", "testing": "test"}
QUICKLY_CHECKED_BYTES = 2**28
DEFAULT_FRACTIONS = {"val": 0.1, "test": 0.2}


class ImageFiles(NamedTuple):
    names: pd.Series  # each row's
    sizes: Mapping[str, int]
    read: Callable[[str], bytes]
    remarks: Sequence[str] = ()
    notes: Sequence[str] = ()


def import_table(given: Path | pd.DataFrame, options: TableOptions) -> Source:
    if isinstance(given, Path):
        table = read_table(
            given,
            Reading(
                (options.image, options.label),
                options.sheet,
                options.encoding,
                None if options.regression else options.label,
            ),
        )
        problems, root = Problems(str(given), table.notes), options.root or given.parent
    else:
        table, problems, root = frame_table(given), Problems("The DataFrame"), options.root or Path.cwd()
    named = [options.image, options.label, options.split, options.group, *options.privileged, *options.concepts]
    table = table.spelt_as(list(filter(None, named)))

    def find_images() -> ImageFiles:
        hint = "--root names another folder, and --skip-bad-images leaves these rows out."
        embedded = table.embedded.get(table.headers.index(options.image), {})
        found = image_paths(table.column(options.image), root, problems, hint, options.skip_bad_images, embedded)

        def read(name: str) -> bytes:
            return bytes(embedded[name]) if name in embedded else (root / name).read_bytes()

        return ImageFiles(
            found.names,
            found.sizes | {name: len(own) for name, own in embedded.items()},
            read,
            found.remarks,
            found.notes,
        )

    return source_from_table(table, options, problems, find_images)


def source_from_table(
    table: TextTable, options: TableOptions, problems: Problems, find_images: Callable[[], ImageFiles]
) -> Source:
    table, concepts, privileged = understood_columns(table, options, problems)
    images, sizes, read_image, remarks, notes = find_images()
    table, total_bytes = table.remarking(*remarks).warning(*notes, *_overlooked(table, options)), sum(sizes.values())
    names = [name for name in images.unique() if name]
    skipped = faults_of(names, read_image) if options.skip_bad_images else {}
    if skipped:
        table = _without(table, images.isin(list(skipped)), skipped, options)
        images = images[table.cells.index]
    columns = {"image": images, "label": _labels(table.column(options.label), options.regression, problems)}
    for kinds, stored_name in ((concepts, concept_column), (privileged, privileged_column)):
        for name, kind in kinds.items():
            columns[stored_name(name)] = cells.parse(table.column(name), kind, problems)

    units = images
    if options.group:
        units = table.column(options.group)
        cells.report(units, units == "", f"{options.group} is blank", "Every row needs its group.", problems)
        cells.check_spellings(units, problems)
        _check_together(images, units, "An image is in two groups", problems)
    given = _given_splits(table.column(options.split), problems) if options.split else None
    if given is not None:
        _check_together(images, given, "An image is in two splits", problems)
        if options.group:
            _check_together(units, given, f"A value of {options.group} is in two splits", problems)
    if problems and not options.skip_bad_images and total_bytes <= QUICKLY_CHECKED_BYTES:  # packing would find the rest
        faults = [f"{name} ({why})" for name, why in faults_of(names, read_image).items() if why != NO_SUCH_FILE]
        problems.add_cases("Images cannot be read", faults, remedy="Mend them, or leave them out.")
    problems.raise_if_any()

    splits = _final_splits(given, units, columns["label"], options)
    is_drawn = not options.test_only and (given is None or options.val_fraction or options.test_fraction)
    kept = {name: sizes[name] for name in names if name not in skipped}
    if is_drawn and (identical := identical_images(kept, read_image)):
        with suppress(UserError):  # too few images differ. Those in two splits are then warned of
            splits = _final_splits(given, joined_units(units, images, identical), columns["label"], options)
            example = " = ".join(identical[0][:3])
            table = table.remarking(
                f"Identical images stay in one split. Sets of them: {len(identical):,}, such as {example}."
            )
    rows = pd.DataFrame({**columns, "split": splits})
    schema = fit_schema(rows, options.label, concepts, privileged, options.test_only)
    return Source(rows, schema, read_image, total_bytes, table.notes, skipped, table.remarks)


def _overlooked(table: TextTable, options: TableOptions) -> Iterator[str]:
    """Columns that no argument names, though they say which rows to use."""
    for header in table.matching_loosely("split") if not (options.split or options.test_only) else ():
        if "train" in {SPLIT_ALIASES.get(text.lower(), text.lower()) for text in table.column(header).cat.categories}:
            yield f"The splits are drawn at random. To use the table's own, add --split {header}."
    if "AssignmentStatus" in table.headers and (count := (table.column("AssignmentStatus") == "Rejected").sum()):
        yield f"Rejected assignments are packed like the other rows. There are {count:,}."


def _without(table: TextTable, is_bad: pd.Series, faults: Mapping[str, str], options: TableOptions) -> TextTable:
    kept = replace(table, cells=table.cells[~is_bad])
    if kept.column(options.label).nunique() < (1 if options.regression or options.test_only else 2):
        raise UserError(listing("Too few images can be read", [f"{name}: {why}" for name, why in faults.items()]))
    for header in filter(None, (None if options.regression else options.label, options.split)):
        if lost := sorted(set(table.column(header)) - set(kept.column(header))):
            kept = kept.warning(f"No image is left for these values of {header}: {some(lost)}.")
    return kept


def _labels(column: pd.Series, regression: bool, problems: Problems) -> pd.Series:
    # Among classes only a blank or a failed look-up is missing: `NA` and `None` are names like any other.
    missing = [
        text for text in column.cat.categories if (cells.is_missing(text) if regression else text in ("", "#N/A"))
    ]
    cells.report(column, column.isin(missing), f"{column.name} is missing", "Every row needs a label.", problems)
    if regression:
        return cells.parse_reals(column, cells.number, "a number", "Drop --regression for classes.", problems)
    cells.check_spellings(column, problems)
    numbers = [cells.number(text.replace(",", ".")) for text in column.unique() if not cells.is_missing(text)]
    if len(numbers) > 1 and None not in numbers:  # among numbers, NaN is no class
        gaps = [text for text in column.cat.categories if text.lower() in ("nan", "#n/a")]
        cells.report(column, column.isin(gaps), f"{column.name} is missing", "Every row needs a label.", problems)
    if len(numbers) > 20 and None not in numbers and any(value and value % 1 for value in numbers):
        problems.add(f"{column.name} holds {len(numbers):,} different real numbers. Add --regression.")
    return column


def _given_splits(column: pd.Series, problems: Problems) -> pd.Series:
    splits = cells.rename_values(column, lambda text: SPLIT_ALIASES.get(text.lower(), text.lower()))
    cells.report(
        column,
        ~splits.isin(SPLITS),
        f"{column.name} is not train, val or test",
        "Rename them, or remove these rows.",
        problems,
    )
    return splits.cat.set_categories(SPLITS)


def _check_together(keys: pd.Series, values: pd.Series, fault: str, problems: Problems) -> None:
    pairs = pd.DataFrame({"key": keys, "value": values}).dropna().drop_duplicates()
    divided = pairs[pairs["key"].duplicated(keep=False) & (pairs["key"] != "")]
    cases = [
        f"{key!r} is in " + " and ".join(f"{value} (row {row})" for row, value in found["value"].items())
        for key, found in divided.groupby("key", observed=True)
    ]
    problems.add_cases(fault, cases, remedy="Put each in one alone.")


def _final_splits(given: pd.Series | None, units: pd.Series, labels: pd.Series, options: TableOptions) -> pd.Series:
    if options.test_only:
        if given is not None or options.val_fraction or options.test_fraction:
            raise UserError("--test-only puts every row in the test split. Drop --split and the fractions.")
        return pd.Series("test", units.index, pd.CategoricalDtype(SPLITS))
    asked = {"val": options.val_fraction, "test": options.test_fraction}
    defaults = DEFAULT_FRACTIONS if given is None else dict.fromkeys(asked, 0.0)
    fractions = {name: defaults[name] if part is None else part for name, part in asked.items()}
    if given is None:
        return draw_splits(units, labels, fractions, options.seed)
    for name, part in fractions.items():
        if part and (given == name).any():
            raise UserError(f"The table already has a {name} split. Drop --{name}-fraction.")
    is_train, splits = given == "train", given.copy()
    if any(fractions.values()) and is_train.any():
        splits[is_train] = draw_splits(units[is_train], labels[is_train], fractions, options.seed)
    return splits
