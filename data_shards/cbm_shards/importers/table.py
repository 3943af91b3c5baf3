"""A table with one row per annotation, and a column of image paths."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from cbm_core.errors import UserError, some
from cbm_shards.format.source import Source, concept_column, fit_schema, privileged_column
from cbm_shards.images.image_checks import NO_SUCH_FILE, faults_of
from cbm_shards.importers.concept_tables import ClassConcepts, Concepts, ImageConcepts, with_own_patterns
from cbm_shards.importers.table_columns import TableOptions, understood_columns
from cbm_shards.importers.table_splits import check_together, final_splits, given_splits, split_named
from cbm_shards.packing.grouping import group_and_split
from cbm_shards.problems import Problems, listing
from cbm_shards.tables import cells
from cbm_shards.tables.image_paths import image_paths
from cbm_shards.tables.table_files import Reading, TextTable, frame_table, read_table

QUICKLY_CHECKED_BYTES = 2**28


class ImageFiles(NamedTuple):
    names: pd.Series  # each row's
    sizes: Mapping[str, int]
    read: Callable[[str], bytes]
    remarks: Sequence[str] = ()
    notes: Sequence[str] = ()


def import_table(given: Path | pd.DataFrame, options: TableOptions) -> Source:
    if isinstance(given, Path) and given.is_dir():
        raise UserError(f"{given} is a folder. Pack a folder of classes with `cbm pack folder`.")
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
    if not options.label:
        raise UserError("--label names no column.")
    of_images = [ImageConcepts(given, options) for given in options.image_concepts]
    of_classes = [] if options.class_concepts is None else [ClassConcepts(options.class_concepts, options)]
    options = with_own_patterns(table, options, [*of_images, *of_classes])
    table, kinds, privileged = understood_columns(table, options, problems)
    images, sizes, read_image, remarks, notes = find_images()
    table, total_bytes = table.remarking(*remarks).warning(*notes, *_overlooked(table, options)), sum(sizes.values())
    names = [name for name in images.unique() if name]
    skipped = faults_of(names, read_image) if options.skip_bad_images else {}
    if skipped:
        table = _without(table, images.isin(list(skipped)), skipped, options)
        images = images[table.cells.index]

    labels = _labels(table.column(options.label), options.regression, problems)
    concepts = Concepts(kinds, {name: cells.parse(table.column(name), kind, problems) for name, kind in kinds.items()})
    for own in of_images if not problems else ():
        concepts.fill_in(own.of(images, labels), problems)
    is_blank = labels.isna() & ~concepts.is_known(labels.index)
    _check_unlabelled(table.column(options.label), images, labels, is_blank, options, problems)
    for other in of_classes if not problems else ():
        concepts.fill_in(other.of(labels), problems)
    for each in (*of_images, *of_classes):
        table = table.remarking(*each.table.remarks).warning(*each.table.notes)
    columns = {"image": images, "label": labels} | {concept_column(n): own for n, own in concepts.columns.items()}
    for name, kind in privileged.items():
        columns[privileged_column(name)] = cells.parse(table.column(name), kind, problems)

    units = images
    if options.group:
        units = table.column(options.group)
        cells.report(units, units == "", f"{options.group} is blank", "Every row needs its group.", problems)
        cells.check_spellings(units, problems)
        check_together(images, units, "An image is in two groups", problems)
    given = given_splits(table.column(options.split), labels.notna(), problems) if options.split else None
    if given is not None:
        check_together(images, given, "An image is in two splits", problems)
        if options.group:
            check_together(units, given, f"A value of {options.group} is in two splits", problems)
    if problems and not options.skip_bad_images and total_bytes <= QUICKLY_CHECKED_BYTES:  # packing would find the rest
        faults = [f"{name} ({why})" for name, why in faults_of(names, read_image).items() if why != NO_SUCH_FILE]
        problems.add_cases("Images cannot be read", faults, remedy="Mend them, or leave them out.")
    problems.raise_if_any()

    kept = {name: sizes[name] for name in images[~is_blank].unique()}
    grouping = group_and_split(images, labels, units, given, partial(final_splits, options=options), kept, read_image)
    splits = grouping.splits
    table = table.remarking(*grouping.remarks).warning(*grouping.warnings)
    table = table.warning(*_left_out(images[is_blank], images[splits.isna() & ~is_blank & ~grouping.is_copy]))
    rows = pd.DataFrame({**columns, "split": splits})[splits.notna() & ~is_blank]
    schema = fit_schema(rows, options.label, concepts.kinds, privileged, options.test_only)
    return Source(rows, schema, read_image, total_bytes, table.notes, skipped, table.remarks, groups=grouping.groups)


def _check_unlabelled(
    column: pd.Series,
    images: pd.Series,
    labels: pd.Series,
    is_blank: pd.Series,
    options: TableOptions,
    problems: Problems,
) -> None:
    """`is_blank` marks the rows with neither a label nor a concept."""
    fault, is_missing = f"{column.name} is missing", column.isin(_missing_labels(column, options.regression))
    if not options.leaves_out_unlabelled:
        cells.report(column, is_missing & is_blank, fault, "Every row needs a label, or else a concept.", problems)
    is_mixed = is_missing & ~is_blank & images.isin(images[labels.notna()])
    cells.report(column, is_mixed, fault, "Other rows of the same image have a label, so these need one too.", problems)
    if is_missing.all() and not is_blank.all():
        problems.add(f"{fault} in every row.")


def _left_out(blank: pd.Series, held_out: pd.Series) -> Iterator[str]:
    if len(names := blank.unique()):
        yield f"Images left out, since they are in no class and have no concept: {len(names):,}. {some(names, 3)}."
    if len(names := held_out.unique()):
        yield (
            f"Images without a label left out, since they belong with val or test and cannot be scored: "
            f"{len(names):,}. {some(names, 3)}."
        )


def _overlooked(table: TextTable, options: TableOptions) -> Iterator[str]:
    """Columns that no argument names, though they say which rows to use."""
    for header in table.matching_loosely("split") if not (options.split or options.test_only) else ():
        if "train" in map(split_named, table.column(header).cat.categories):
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


def _missing_labels(column: pd.Series, regression: bool) -> list[str]:
    """Among classes only a blank or a failed look-up is missing: `NA` and `None` are names like any other."""
    if regression:
        return [text for text in column.cat.categories if cells.is_missing(text)]
    numbers = _numbers(column)
    spellings = ("", "#n/a", "nan") if len(numbers) > 1 and None not in numbers else ("",)  # among numbers, NaN too
    return [text for text in column.cat.categories if text == "#N/A" or text.lower() in spellings]


def _numbers(column: pd.Series) -> list[float | None]:
    return [cells.number(text.replace(",", ".")) for text in column.unique() if not cells.is_missing(text)]


def _labels(column: pd.Series, regression: bool, problems: Problems) -> pd.Series:
    """With NaN where it is missing."""
    if regression:
        return cells.parse_reals(column, cells.number, "a number", "Drop --regression for classes.", problems)
    labels, numbers = column.cat.remove_categories(_missing_labels(column, regression)), _numbers(column)
    cells.check_spellings(labels, problems)
    if len(numbers) > 20 and None not in numbers and any(value and value % 1 for value in numbers):
        problems.add(f"{column.name} holds {len(numbers):,} different real numbers. Add --regression.")
    return labels
