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
from cbm_shards.importers.repeated_rows import repeated_rows
from cbm_shards.importers.table_columns import TableOptions, understood_columns
from cbm_shards.importers.table_labels import Labels, read_labels, with_label_kind, with_one_label_column
from cbm_shards.importers.table_roles import found_roles
from cbm_shards.importers.table_splits import check_together, final_splits, given_splits
from cbm_shards.packing.grouping import group_and_split
from cbm_shards.problems import Problems, listing
from cbm_shards.tables import cells
from cbm_shards.tables.file_matching import FileFinder
from cbm_shards.tables.image_paths import image_paths
from cbm_shards.tables.rejected_rows import without_rejected
from cbm_shards.tables.table_files import Reading, TextTable, frame_table, no_header, read_table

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
    if isinstance(given, Path) and _is_header_a_row(table, options, root):
        raise UserError(no_header(given, table.cells.index[0] - 1, options.image))
    table = without_rejected(table, named, problems, "" if options.regression else options.label)
    table, options = with_one_label_column(table, options, problems)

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
    """Make a table's rows ready to pack. `find_images` is called once the columns are known to exist."""
    if not options.label:
        raise UserError("--label names no column.")
    found, remarks = found_roles(table, with_label_kind(options), problems)
    try:
        return _source(table.remarking(*remarks), found, problems, find_images)
    except UserError as error:
        if any(word and word in str(error) for word in ("split", "group", found.split, found.group)):
            error.args = ("\n".join([str(error), *remarks]),)  # a column that the user did not name may be the cause
        raise


def _source(
    table: TextTable, options: TableOptions, problems: Problems, find_images: Callable[[], ImageFiles]
) -> Source:
    of_images = [ImageConcepts(given, options) for given in options.image_concepts]
    of_classes = [] if options.class_concepts is None else [ClassConcepts(options.class_concepts, options)]
    options = with_own_patterns(table, options, [*of_images, *of_classes])
    table, kinds, privileged = understood_columns(table, options, problems)
    images, sizes, read_image, remarks, notes = find_images()
    table, total_bytes = table.remarking(*remarks).warning(*notes), sum(sizes.values())
    names = [name for name in images.unique() if name]
    skipped = faults_of(names, read_image) if options.skip_bad_images else {}
    if skipped:
        table = _without(table, images.isin(list(skipped)), skipped, options)
        images = images[table.cells.index]

    read = read_labels(table, options, problems)
    labels, table = read.values, table.warning(*read.warnings)
    concepts = Concepts(kinds, {name: cells.parse(table.column(name), kind, problems) for name, kind in kinds.items()})
    for own in of_images if not problems else ():
        concepts.fill_in(own.of(images, labels), problems)
    is_blank = labels.isna() & ~concepts.is_known(labels.index)
    _check_unlabelled(table.column(options.label), images, read, is_blank, options, problems)
    for other in of_classes if not problems else ():
        concepts.fill_in(other.of(labels), problems)
    for each in (*of_images, *of_classes):
        table = table.remarking(*each.table.remarks).warning(*each.table.notes)
    columns = {"image": images, "label": labels} | {concept_column(n): own for n, own in concepts.columns.items()}
    for name, kind in privileged.items():
        columns[privileged_column(name)] = cells.parse(table.column(name), kind, problems)

    is_repeat = repeated_rows(table, columns, options, problems)

    units = images
    if options.group:
        units = table.column(options.group)
        is_unknown = units.isin([text for text in units.cat.categories if cells.is_missing(text) and text != "NA"])
        cells.report(units, is_unknown, f"{options.group} is blank", "Every row needs its group.", problems)
        units = cells.with_one_spelling(units, problems)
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

    kept = list(images[~is_blank].unique())
    draw = partial(final_splits, options=options)
    grouping = group_and_split(images, labels, units, given, draw, kept, read_image, options.emit)
    splits = grouping.splits
    table = table.remarking(*grouping.remarks).warning(*grouping.warnings)
    table = table.warning(
        *_left_out(images[is_blank & ~images.isin(kept)], images[splits.isna() & ~is_blank & ~grouping.is_copy])
    )
    if count := is_repeat.sum():
        text = f"Repeated rows left out, so that an annotator has one voice for an image: {count:,}"
        table = table.remarking(f"{text}, such as row {is_repeat.idxmax()}.")
    rows = pd.DataFrame({**columns, "split": splits})[splits.notna() & ~is_blank & ~is_repeat]
    schema = fit_schema(rows, options.label, concepts.kinds, privileged, options.test_only)
    return Source(rows, schema, read_image, total_bytes, table.notes, skipped, table.remarks, groups=grouping.groups)


def _check_unlabelled(
    column: pd.Series,
    images: pd.Series,
    labels: Labels,
    is_blank: pd.Series,
    options: TableOptions,
    problems: Problems,
) -> None:
    """`is_blank` marks the rows with neither a label nor a concept."""
    fault, is_missing = f"{column.name} is missing", labels.is_missing
    if not options.skip_unlabelled:
        is_forgotten = is_missing & is_blank & ~labels.is_missing_on_purpose
        cells.report(column, is_forgotten, fault, "Every row needs a label, or else a concept.", problems)
    is_mixed = is_missing & ~is_blank & images.isin(images[labels.values.notna()])
    cells.report(column, is_mixed, fault, "Other rows of the same image have a label, so these need one too.", problems)
    if is_missing.all() and (labels.is_missing_on_purpose.any() or not is_blank.all()):
        problems.add(f"{fault} in every row.")


def _left_out(blank: pd.Series, held_out: pd.Series) -> Iterator[str]:
    if len(names := blank.unique()):
        yield f"Images left out, since they are in no class and have no concept: {len(names):,}. {some(names, 3)}."
    if len(names := held_out.unique()):
        yield (
            f"Images without a label left out, since they belong with val or test and cannot be scored: "
            f"{len(names):,}. {some(names, 3)}."
        )


def _is_header_a_row(table: TextTable, options: TableOptions, root: Path) -> bool:
    """Whether --image names an image file, and --label one of its own column's labels or a number."""
    if options.image not in table.headers or options.label not in table.headers:
        return False
    is_label = options.label in table.column(options.label).cat.categories or cells.number(options.label) is not None
    return is_label and bool(FileFinder(root).in_place(options.image))


def _without(table: TextTable, is_bad: pd.Series, faults: Mapping[str, str], options: TableOptions) -> TextTable:
    kept = replace(table, cells=table.cells[~is_bad])
    if kept.column(options.label).nunique() < (1 if options.regression or options.test_only else 2):
        raise UserError(listing("Too few images can be read", [f"{name}: {why}" for name, why in faults.items()]))
    for header in filter(None, (None if options.regression else options.label, options.split)):
        if lost := sorted(set(table.column(header)) - set(kept.column(header))):
            kept = kept.warning(f"No image is left for these values of {header}: {some(lost)}.")
    return kept
