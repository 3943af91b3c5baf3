"""Imports a table with one row for each annotation. Folders and WebDataset shards are turned into such tables too."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from cbm_core.answers.spellings import parse_number
from cbm_core.errors import UserError, short_list
from cbm_core.schema import Label
from cbm_core.storage.files import Location
from cbm_shards.format.source import (
    NamedVectors,
    Source,
    concept_column,
    finding_column,
    fit_schema,
    metadata_column,
    privileged_column,
)
from cbm_shards.images.image_checks import NO_SUCH_FILE
from cbm_shards.importers.concept_tables import (
    ClassConceptTable,
    ConceptColumns,
    ImageConceptTable,
    without_patterns_of_other_tables,
)
from cbm_shards.importers.label_columns import join_label_columns
from cbm_shards.importers.parts import PartClicks
from cbm_shards.importers.repeated_rows import annotator_columns, mark_repeated_rows
from cbm_shards.importers.table_columns import TableOptions, parse_columns, prepare_columns, select_metadata
from cbm_shards.importers.table_features import feature_headers, read_features
from cbm_shards.importers.table_findings import read_findings, warnings_on_rare_findings
from cbm_shards.importers.table_labels import ParsedLabels, apply_label_kind, read_labels
from cbm_shards.importers.table_roles import find_split_and_group_columns, with_groups_from_paths
from cbm_shards.importers.table_splits import assign_splits, check_one_value_per_key, parse_splits
from cbm_shards.packing.copies import find_copies
from cbm_shards.packing.grouping import group_and_split
from cbm_shards.packing.input_images import ImagesInFolder
from cbm_shards.packing.patients import group_by_patient
from cbm_shards.packing.vector_shards import find_identical_vectors
from cbm_shards.packing.work import find_unusable_images
from cbm_shards.problems import Problems, bullet_list
from cbm_shards.tables import cells
from cbm_shards.tables.file_trees import FileTree, file_tree
from cbm_shards.tables.image_paths import FileFinder, find_image_files
from cbm_shards.tables.rejected_rows import without_rejected
from cbm_shards.tables.table_files import ReadOptions, TextTable, no_header_message, read_table, table_from_frame

QUICKLY_CHECKED_BYTES = 2**28  # up to this size, unreadable images are reported together with the table's mistakes


class ImageFiles(NamedTuple):
    """The images that a table's rows refer to."""

    names: pd.Series  # each row's image
    sizes: Mapping[str, int]  # in bytes, by name
    read: Callable[[str], bytes]  # returns the file with this name
    remarks: Sequence[str] = ()  # how the files were found
    warnings: Sequence[str] = ()  # matches that the user should check
    vectors: NamedVectors | None = None  # the embeddings that stand in for the images


def import_table(given: Location | pd.DataFrame, options: TableOptions) -> Source:
    """Read the `given` table of annotations as `options` say, find its images, and return all of it ready to pack.

    Raises:
        UserError: With all the mistakes that were found, and their row numbers.
    """
    reading = ReadOptions(
        wanted=list(filter(None, [options.image, options.label])),
        sheet=options.sheet,
        encoding=options.encoding,
        label_column=None if options.regression else options.label,
        raw_headers=partial(feature_headers, options),
        takes_lists=options.multi_label,
    )
    if isinstance(given, Location):
        if not given.is_file() and given.is_dir():
            raise UserError(f"{given} is a folder. Pack a folder of classes with `cbm pack folder`.")
        table = read_table(given, reading)
        problems = Problems(str(given), table.notes, verb=options.verb)
        root = options.root or given.parent
    else:
        table = table_from_frame(given, reading)
        problems = Problems("the DataFrame", verb=options.verb)
        root = options.root or Path.cwd()
    named = options.named_columns
    table = table.with_headers_matching(named)
    vectors = None
    if options.has_features:
        table, options, vectors = read_features(table, options, problems)
    tree = file_tree(root)
    if isinstance(given, Location) and not vectors and _header_is_data(table, options, tree):
        raise UserError(no_header_message(given, table.cells.index[0] - 1, options.image))
    table = without_rejected(table, named, problems, "" if options.regression else options.label)
    table, options = join_label_columns(table, options, problems)

    def find_images() -> ImageFiles:
        if vectors:
            return ImageFiles(table.column(options.image), {}, ImagesInFolder(tree), vectors=vectors)
        hint = "--root names another folder, and --skip-bad-images leaves these rows out."
        embedded = table.embedded.get(table.headers.index(options.image), {})
        found = find_image_files(table.column(options.image), tree, problems, hint, options.skip_bad_images, embedded)
        sizes = found.sizes | {name: len(content) for name, content in embedded.items()}
        return ImageFiles(found.names, sizes, ImagesInFolder(tree, embedded), found.remarks, found.warnings)

    return source_from_table(table, options, problems, find_images)


def _check_label_options(options: TableOptions) -> None:
    """Raise a `UserError` if the options contradict each other about the kind of the label or of the input."""
    kinds = {"--regression": options.regression, "--ordinal": options.ordinal, "--multi-label": options.multi_label}
    if len(chosen := [flag for flag, is_set in kinds.items() if is_set]) > 1:
        raise UserError(f"Choose one of {' and '.join(chosen)}.")
    if options.label_columns == "classes" and (options.regression or options.multi_label):
        raise UserError(f"Choose one of --label-columns classes and {chosen[0]}.")
    if options.blank and (options.label_columns or not options.multi_label):
        raise UserError("--blank needs --multi-label, and no --label-columns.")
    if options.multi_label and options.class_concepts is not None:
        raise UserError("--class-concepts needs one class for each image. With findings, use --image-concepts.")
    if options.has_features and (options.parts is not None or options.skip_bad_images):
        raise UserError("--parts and --skip-bad-images need images, and --features packs none.")


def source_from_table(
    table: TextTable, options: TableOptions, problems: Problems, find_images: Callable[[], ImageFiles]
) -> Source:
    """Parse a table's labels, concepts and privileged information, and assign its rows to splits.

    Args:
        table: The annotations, as text.
        options: The roles of its columns, and how to split it.
        problems: Collects the mistakes. They are raised together.
        find_images: Finds the rows' images. It is called once the columns are known to exist.

    Returns:
        The rows and their schema, ready to pack.
    """
    if not options.label:
        raise UserError("--label names no column.")
    _check_label_options(options)
    options, remarks = find_split_and_group_columns(table, apply_label_kind(options), problems)
    table, options, path_remarks = with_groups_from_paths(table, options)
    remarks += path_remarks
    try:
        return _build_source(table.with_remarks(*remarks), options, problems, find_images)
    except UserError as error:
        error.args = ("\n".join([str(error), *remarks]),)  # a column that the user did not name may be the cause
        raise


def _build_source(
    table: TextTable, options: TableOptions, problems: Problems, find_images: Callable[[], ImageFiles]
) -> Source:
    """Find a table's images, parse its labels, concepts and privileged columns, and assign its splits.

    `options` must already name the split and group columns.
    `problems` collects all mistakes, which are raised together.
    """
    image_tables = [ImageConceptTable(given, options) for given in options.image_concepts]
    class_tables = [] if options.class_concepts is None else [ClassConceptTable(options.class_concepts, options)]
    concept_tables = [*image_tables, *class_tables]
    options = without_patterns_of_other_tables(table, options, concept_tables)
    table, concept_kinds, privileged_kinds = prepare_columns(table, options, problems)

    # Find the images.
    files = find_images()
    table = table.with_remarks(*files.remarks).with_warnings(*files.warnings)
    images = files.names
    total_bytes = sum(files.sizes.values())
    image_names = [] if files.vectors else [name for name in images.unique() if name]
    skipped = {}
    if options.skip_bad_images:
        options.work.prepare_for(files.read, len(image_names), total_bytes)
        skipped = find_unusable_images(image_names, files.read, options.work)
    if skipped:
        table = _without_bad_images(table, images.isin(list(skipped)), skipped, options)
        images = images[table.cells.index]

    # Parse the columns. A concept's value in this table wins over an image table's, and that wins over its class's.
    parsed_labels = (read_findings if options.multi_label else read_labels)(table, options, problems)
    labels = parsed_labels.values
    table = table.with_warnings(*parsed_labels.warnings)
    concepts = ConceptColumns(concept_kinds, parse_columns(table, concept_kinds, problems))
    if not problems:
        for image_table in image_tables:
            concepts.fill_in(image_table.concepts_for(images, labels), problems)
    is_blank = labels.isna() & ~concepts.has_any_value(labels.index)
    _check_unlabelled(table.column(options.label), images, parsed_labels, is_blank, options, problems)
    if not problems:
        for class_table in class_tables:
            concepts.fill_in(class_table.concepts_for(labels), problems)
    for concept_table in concept_tables:
        table = table.with_remarks(*concept_table.table.remarks).with_warnings(*concept_table.table.notes)
    findings = {} if parsed_labels.findings is None else dict(parsed_labels.findings.items())
    if twins := [name for name in findings if name in concepts.kinds]:
        problems.add(f"These names are both a finding and a concept: {short_list(twins)}. Rename the concepts.")
    columns = {"image": images, "label": labels} | {finding_column(name): values for name, values in findings.items()}
    for name, values in concepts.columns.items():
        columns[concept_column(name)] = values
    for name, values in parse_columns(table, privileged_kinds, problems).items():
        columns[privileged_column(name)] = values
    is_repeat = mark_repeated_rows(table, columns, options, problems)
    if parsed_labels.has_merged_rows:
        is_repeat = annotator_columns(table, options).assign(image=images).duplicated()
    for name in select_metadata(table, options.metadata, problems):
        columns[metadata_column(name)] = cells.with_one_spelling(table.column(name), problems)
    groups = _parse_groups(table.column(options.group), images, problems) if options.group else images
    given_splits = _parse_given_splits(table, images, groups, labels, options, problems)

    if options.groups_patients and not (problems or files.vectors):
        options.work.prepare_for(files.read, len(image_names), total_bytes)
        fixed_splits = pd.Series("test", images.index) if options.test_only else given_splits
        patients = group_by_patient(images, groups, fixed_splits, files.read, options.work, problems)
        groups = patients.groups
        table = table.with_remarks(*patients.remarks).with_warnings(*patients.warnings)

    # Packing would find unreadable images later. If we must stop anyway, the user can fix everything at once.
    if problems and not options.skip_bad_images and total_bytes <= QUICKLY_CHECKED_BYTES:
        faults = find_unusable_images(image_names, files.read, options.work)
        cases = [f"{name} ({reason})" for name, reason in faults.items() if reason != NO_SUCH_FILE]
        problems.add_cases("Images cannot be read", cases, remedy="Fix or remove them.")
    problems.raise_if_any()

    # Assign the splits.
    kept_images = list(images[~is_blank].unique())
    clicks = None if options.parts is None else PartClicks(options, kept_images)
    draw = partial(assign_splits, options=options)
    options.work.prepare_for(files.read, len(image_names), total_bytes)
    find = partial(find_copies, read=files.read, work=options.work)
    find_sets = partial(find_identical_vectors, files.vectors) if files.vectors else find
    grouping = group_and_split(images, labels, groups, given_splits, draw, kept_images, find_sets)
    table = table.with_remarks(*grouping.remarks).with_warnings(*grouping.warnings)
    blank_images = images[is_blank & ~images.isin(kept_images)]
    unlabelled_held_out = images[grouping.splits.isna() & ~is_blank & ~grouping.is_copy]
    table = table.with_warnings(*_warnings_on_unlabelled(blank_images, unlabelled_held_out))
    if (count := is_repeat.sum()) and not parsed_labels.has_merged_rows:
        text = f"Repeated rows left out, so that an annotator has one vote for an image: {count:,}"
        table = table.with_remarks(f"{text}, such as row {is_repeat.idxmax()}.")

    splits = grouping.splits
    if clicks:
        is_drawn = labels.notna() if given_splits is None else given_splits == "train"
        splits = clicks.with_enough_in_train(splits, images, grouping.groups, is_drawn)
    rows = pd.DataFrame({**columns, "split": splits})[splits.notna() & ~is_blank & ~is_repeat]
    label = None
    if findings:
        label = Label(name=options.label, findings=tuple(findings))
        stored = {name: rows[finding_column(name)] for name in findings}
        table = table.with_warnings(*warnings_on_rare_findings(stored, rows["split"]))
    elif options.ordinal:
        label = Label(name=options.label, classes=tuple(labels.cat.categories), is_ordinal=True)
    schema = fit_schema(rows, options.label, concepts.kinds, privileged_kinds, options.test_only, label)
    source = Source(rows, schema, files.read, total_bytes, table.notes, skipped, table.remarks, groups=grouping.groups)
    if files.vectors:
        schema = schema.model_copy(update={"embedding": files.vectors.embedding})
        return replace(source, schema=schema, vectors=files.vectors)
    return clicks.add_to(source) if clicks else source


def _parse_groups(column: pd.Series, images: pd.Series, problems: Problems) -> pd.Series:
    """Return each row's group. Report the rows without one, and the images that are in two."""
    missing_texts = [text for text in column.cat.categories if cells.is_missing(text) and text != "NA"]
    cells.report_rows(
        column, column.isin(missing_texts), f"{column.name} is blank", "Every row needs its group.", problems
    )
    groups = cells.with_one_spelling(column, problems)
    check_one_value_per_key(images, groups, "An image is in two groups", problems)
    return groups


def _parse_given_splits(
    table: TextTable, images: pd.Series, groups: pd.Series, labels: pd.Series, options: TableOptions, problems: Problems
) -> pd.Series | None:
    """Return each row's split, if the table gives splits. Report the images and groups that are in two."""
    if not options.split:
        return None
    splits = parse_splits(table.column(options.split), labels.notna(), problems)
    check_one_value_per_key(images, splits, "An image is in two splits", problems)
    if options.group:
        check_one_value_per_key(groups, splits, f"A value of {options.group} is in two splits", problems)
    return splits


def _check_unlabelled(
    column: pd.Series,
    images: pd.Series,
    labels: ParsedLabels,
    is_blank: pd.Series,
    options: TableOptions,
    problems: Problems,
) -> None:
    """Report the rows whose label seems forgotten. `is_blank` marks the rows with neither a label nor a concept."""
    fault = f"{column.name} is missing"
    is_missing = labels.is_missing
    if not options.skip_unlabelled:
        is_forgotten = is_missing & is_blank & ~labels.is_missing_on_purpose
        cells.report_rows(column, is_forgotten, fault, "Every row needs a label, or else a concept.", problems)
    is_mixed = is_missing & ~is_blank & images.isin(images[labels.values.notna()])
    cells.report_rows(
        column, is_mixed, fault, "Other rows of the same image have a label, so these need one too.", problems
    )
    if is_missing.all() and (options.skip_unlabelled or labels.is_missing_on_purpose.any() or not is_blank.all()):
        problems.add(f"{fault} in every row.")


def _warnings_on_unlabelled(blank: pd.Series, held_out: pd.Series) -> Iterator[str]:
    """Yield warnings on the unlabelled images that are left out: `blank` ones have no concept either."""
    if len(names := blank.unique()):
        examples = short_list(names, 3)
        yield f"Images left out, since they have no label and no concept: {len(names):,}. {examples}."
    if len(names := held_out.unique()):
        yield (
            f"Images without a label left out, since they belong with val or test and cannot be scored: "
            f"{len(names):,}. {short_list(names, 3)}."
        )


def _header_is_data(table: TextTable, options: TableOptions, tree: FileTree) -> bool:
    """Return True if the "headers" that --image and --label name are really an image file and a label."""
    if options.image not in table.headers or options.label not in table.headers:
        return False
    is_label = options.label in table.column(options.label).cat.categories or parse_number(options.label) is not None
    return is_label and bool(FileFinder(tree).find_in_named_folder(options.image))


def _without_bad_images(
    table: TextTable, is_bad: pd.Series, faults: Mapping[str, str], options: TableOptions
) -> TextTable:
    """Drop the rows that `is_bad` marks. Warn if a class or split disappears, and raise if too few classes remain."""
    kept = replace(table, cells=table.cells[~is_bad])
    if kept.column(options.label).nunique() < (
        1 if options.regression or options.multi_label or options.test_only else 2
    ):
        raise UserError(
            bullet_list("Too few images can be read", [f"{name}: {reason}" for name, reason in faults.items()])
        )
    for header in filter(None, (None if options.regression or options.multi_label else options.label, options.split)):
        if lost := sorted(set(table.column(header)) - set(kept.column(header))):
            kept = kept.with_warnings(f"No image is left for these values of {header}: {short_list(lost)}.")
    return kept
