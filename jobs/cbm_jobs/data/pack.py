"""`cbm pack folder`, `cbm pack table` and `cbm pack webdataset`: turn the user's own images into a data set."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import fields, replace
from pathlib import Path
from typing import Annotated, Any, Literal

import pandas as pd

from cbm_core.errors import UserError, check_choice
from cbm_core.images.inputs import is_path
from cbm_core.storage.files import Location, PathLike, as_name_list, input_location, local_path, to_location
from cbm_jobs.common.parameter_types import (
    Column,
    DecimalMark,
    Glob,
    Grades,
    InputFile,
    InputFolder,
    InputPath,
    Name,
    OutputFolder,
    Seed,
    Shown,
)
from cbm_jobs.data.inspect import DatasetSummary, inspect
from cbm_jobs.data.pack_workers import PackingJob
from cbm_shards.format.source import Source
from cbm_shards.images.image_checks import BadImages
from cbm_shards.importers.folder import import_folder
from cbm_shards.importers.table import import_table
from cbm_shards.importers.table_columns import TableOptions
from cbm_shards.importers.table_grades import split_grades
from cbm_shards.importers.webdataset import import_webdataset
from cbm_shards.packing.destination import check_destination
from cbm_shards.packing.work import PackingWork


def pack_folder(
    folder: InputFolder,
    out: OutputFolder,
    *,
    group: Annotated[str, Shown("HOW")] | None = None,
    exclude: Glob | Sequence[Glob] = (),
    class_concepts: InputFile | pd.DataFrame | None = None,
    image_concepts: InputFile | pd.DataFrame | Sequence[InputFile | pd.DataFrame] = (),
    parts: InputFile | pd.DataFrame | None = None,
    concept_parts: Mapping[str, str] | None = None,
    concepts: Glob | Sequence[Glob] = (),
    kinds: Mapping[str, str] | None = None,
    missing: str | Sequence[str] | None = None,
    ordinal: bool = False,
    grades: Grades | Sequence[str] = (),
    max_side: int | None = None,
    val_fraction: float | None = None,
    test_fraction: float | None = None,
    test_only: bool = False,
    sheet: Name | None = None,
    encoding: Name | None = None,
    decimal: DecimalMark | None = None,
    skip_bad_images: bool = False,
    seed: Seed = 0,
    workers: int = 1,
    cpus_per_worker: int | None = None,
    quiet: bool = False,
) -> DatasetSummary:
    """Pack images that lie in one folder for each class, with any tables of concepts.

    Args:
        folder: A folder that holds one folder for each class, or the folders train, val and test that do. It
            may be in a bucket.
        out: A new folder for the data set. If packing it was interrupted, the same command resumes.
        group: How to find the images that must stay in one split: "subfolder", "none", or a regular expression that
            finds the group in the path inside a class's folder. By default, names such as patient_12 make groups, and
            so do the patients of DICOM files.
        exclude: A glob for files or folders to leave out. Its path starts inside `folder`.
        class_concepts: A table with a row for each class and a column for each concept.
        image_concepts: A table with a row for some or all of the images, and a column for each concept.
        parts: A table of clicks on the object's parts, in three or more images: the columns image, part, x and y, or
            Label Studio's key points. The model then looks only at the object, and reads each concept at its part.
        concept_parts: The part of a concept, a group or a glob, if it is not the one in its name. With "none", it is
            read from the whole object.
        concepts: A name or glob of the columns to use from those tables. By default, all columns except ids, names and
            notes.
        kinds: The kind of a column, if the guess is wrong: binary, categorical or real. With label=categorical,
            every folder is a class, even one that is named like "unlabelled".
        missing: Another text that means a missing value, such as -1. An empty text keeps NA as a category.
        ordinal: The classes are ordered grades. Numbers are put in order, and words need `grades`.
        grades: The grades from the lowest to the highest, such as none,mild,severe. It implies `ordinal`.
        max_side: Shrink larger images until their longer side has this many pixels.
        val_fraction: The share of the training images to draw for val. By default 0.1, unless there is a val folder.
        test_fraction: The share to draw for test. By default 0.2, unless there is a val or a test folder.
        test_only: Put all images in the test split, to evaluate a trained model on them.
        sheet: The sheet to read from a workbook of concepts, if several have the columns.
        encoding: The encoding of the tables, such as cp1250, if the detected one is wrong.
        decimal: The decimal mark in the tables, "." or ",", if a number could be read in two ways.
        skip_bad_images: List and leave out the images that cannot be read, instead of stopping.
        seed: The seed for drawing the splits and for shuffling the stored images.
        workers: The number of workers. More than one runs on Ray. The data set is the same for any number.
        cpus_per_worker: The cores of each worker. By default, an equal share of this machine's, or 1 on a cluster.
        quiet: Print only warnings.

    Returns:
        A description of the new data set, as from `inspect`.

    Raises:
        UserError: If `out` is not empty, or the input has mistakes or could be read in two ways.
    """
    check_destination(to_location(out))
    options = _table_options(locals(), image="image", label="label", sheet_of_concepts=sheet, skip_unlabelled=True)
    if options.concepts and not options.has_concept_tables:
        raise UserError("--concepts chooses columns of a table. Name it with --class-concepts or --image-concepts.")
    top = input_location(folder)
    patterns = as_name_list(exclude)

    def read_source(work: PackingWork) -> Source:
        return import_folder(top, replace(options, work=work), patterns)

    inputs = [top, options.class_concepts, *options.image_concepts, options.parts]
    with _suggest_skipping_bad_images():
        PackingJob(read_source, to_location(out), max_side, seed, inputs).run(quiet, workers, cpus_per_worker)
    return inspect(out)


def pack_table(
    table: InputFile | pd.DataFrame,
    out: OutputFolder,
    *,
    image: Column | None = None,
    label: Column | Sequence[Column],
    label_columns: Literal["raters", "classes"] | None = None,
    multi_label: bool = False,
    blank: Literal["unknown", "no"] | None = None,
    features: Glob | Sequence[Glob] | Any = (),
    root: InputFolder | None = None,
    split: Column | None = None,
    group: Column | None = None,
    concepts: Glob | Sequence[Glob] = (),
    class_concepts: InputFile | pd.DataFrame | None = None,
    image_concepts: InputFile | pd.DataFrame | Sequence[InputFile | pd.DataFrame] = (),
    parts: InputFile | pd.DataFrame | None = None,
    concept_parts: Mapping[str, str] | None = None,
    privileged: Column | Sequence[Column] = (),
    metadata: Column | Sequence[Column] = (),
    kinds: Mapping[str, str] | None = None,
    missing: str | Sequence[str] | None = None,
    regression: bool = False,
    ordinal: bool = False,
    grades: Grades | Sequence[str] = (),
    max_side: int | None = None,
    val_fraction: float | None = None,
    test_fraction: float | None = None,
    test_only: bool = False,
    sheet: Name | None = None,
    encoding: Name | None = None,
    decimal: DecimalMark | None = None,
    skip_bad_images: bool = False,
    seed: Seed = 0,
    workers: int = 1,
    cpus_per_worker: int | None = None,
    quiet: bool = False,
) -> DatasetSummary:
    """Pack a table whose rows each give an image, its label, and any concepts and privileged information.

    Args:
        table: A CSV, TSV, xlsx, Parquet or JSON Lines file. An image may have several rows, one for each annotator.
            It may be in a bucket. In Python, also a DataFrame.
        out: A new folder for the data set. If packing it was interrupted, the same command resumes.
        image: The column of the images' paths. With `features`, the column of ids, and by default the row's number.
        label: The column to predict. For several columns, repeat it or give a glob, such as 'rater_*'.
        label_columns: What several columns of `label` are: each rater's answers, or a 0/1 column for each class.
        multi_label: An image has any number of findings: a 0/1 column for each, or a list in a cell, such as a|b or
            none.
        blank: What an empty cell of findings means. By default unknown, unless a finding has more blanks than zeros,
            in which case you must say.
        features: Embeddings to pack in place of images: a name or glob of columns of numbers, one column of vectors,
            or a .npy file with a row for each row of the table. In Python, also an array.
        root: The folder where the images' paths start, which may be in a bucket. By default the table's folder. In
            Python, a DataFrame's paths start in the working directory.
        split: The column that says train, val or test. By default it is found by its values. With "none", the splits
            are drawn.
        group: The column whose rows must stay in one split if they have the same value. By default a column such as
            patient_id, or a name such as patient12 in the paths. The patients of DICOM files are groups too. With
            "none", there are no groups.
        concepts: A name or glob of the columns of concepts.
        class_concepts: Another table, with a row for each class and a column for each concept.
        image_concepts: Another table, with a row for some or all of the images, and a column for each concept.
        parts: A table of clicks on the object's parts, in three or more images: the columns image, part, x and y, or
            Label Studio's key points. The model then looks only at the object, and reads each concept at its part.
        concept_parts: The part of a concept, a group or a glob, if it is not the one in its name. With "none", it is
            read from the whole object.
        privileged: A name or glob of the columns of privileged information, such as the annotator.
        metadata: A name or glob of columns to score a model by, such as the site or the camera. No model sees them.
        kinds: The kind of a column, if the guess is wrong: binary, categorical or real for a concept, and categorical
            or numeric for privileged information. If the label's column is categorical, labels are taken as written.
        missing: Another text that means a missing value, such as -1. An empty text keeps NA as a category.
        regression: The label is a real number, not a class.
        ordinal: The classes are ordered grades. Numbers are put in order, and words need `grades`.
        grades: The grades from the lowest to the highest, such as none,mild,severe. It implies `ordinal`.
        max_side: Shrink larger images until their longer side has this many pixels.
        val_fraction: The share to draw for val. By default 0.1, or 0 if the table gives the splits.
        test_fraction: The share to draw for test. By default 0.2, or 0 if the table gives the splits.
        test_only: Put all rows in the test split, to evaluate a trained model on them.
        sheet: The sheet to read from a workbook, if several have the columns.
        encoding: The table's encoding, such as cp1250, if the detected one is wrong.
        decimal: The decimal mark, "." or ",", if a number could be read in two ways.
        skip_bad_images: List and leave out the images that cannot be read, instead of stopping.
        seed: The seed for drawing the splits and for shuffling the stored images.
        workers: The number of workers. More than one runs on Ray. The data set is the same for any number.
        cpus_per_worker: The cores of each worker. By default, an equal share of this machine's, or 1 on a cluster.
        quiet: Print only warnings.

    Returns:
        A description of the new data set, as from `inspect`.

    Raises:
        UserError: If `out` is not empty, or the input has mistakes or could be read in two ways.
    """
    for parameter, column in {"image": image, "label": label, "split": split, "group": group}.items():
        if isinstance(column, pd.Series):
            raise UserError(f"{parameter} takes a column's name, such as {parameter}={column.name!r}.")
    check_destination(to_location(out))
    array = _feature_array(features)
    features = () if array is not None else features
    if not (image or array is not None or features):
        raise UserError("Name the column of the images' paths with --image, or give embeddings with --features.")
    if max_side is not None and (array is not None or features):
        raise UserError("--max-side needs images, and --features packs none.")
    check_choice("--label-columns", label_columns or "raters", ("raters", "classes"))
    check_choice("--blank", blank or "no", ("unknown", "no"))
    first, *more = as_name_list(label) or [""]
    options = _table_options(locals(), image=image or "", label=first, more_labels=more, feature_array=array)
    given = _input_table(table)
    if options.root is None:  # a worker may have another working directory
        options = replace(options, root=Path.cwd() if isinstance(given, pd.DataFrame) else given.parent)

    def read_source(work: PackingWork) -> Source:
        return import_table(given, replace(options, work=work))

    inputs = [given, array, options.root, options.class_concepts, *options.image_concepts, options.parts]
    with _suggest_skipping_bad_images():
        PackingJob(read_source, to_location(out), max_side, seed, inputs).run(quiet, workers, cpus_per_worker)
    return inspect(out)


def pack_webdataset(
    shards: InputPath | Sequence[InputPath],
    out: OutputFolder,
    *,
    label: Column = "label",
    classes: InputFile | None = None,
    split: Column | None = None,
    group: Column | None = None,
    concepts: Glob | Sequence[Glob] = (),
    privileged: Column | Sequence[Column] = (),
    metadata: Column | Sequence[Column] = (),
    kinds: Mapping[str, str] | None = None,
    missing: str | Sequence[str] | None = None,
    regression: bool = False,
    ordinal: bool = False,
    grades: Grades | Sequence[str] = (),
    max_side: int | None = None,
    val_fraction: float | None = None,
    test_fraction: float | None = None,
    test_only: bool = False,
    seed: Seed = 0,
    quiet: bool = False,
) -> DatasetSummary:
    """Pack WebDataset shards. The keys of each sample's JSON file are read as the columns of a table.

    Args:
        shards: Tar files, as a brace pattern such as 'train-{000..127}.tar', a glob or a folder. The words train, val
            and test in their names give the splits.
        out: A new folder for the data set.
        label: The label's key in each .json file. A .cls file has the key "label".
        classes: A file with the names for the class numbers, one on each line, or the word "imagenet".
        split: The key that says train, val or test. By default the shards' names give the splits, or else a key with
            those values. With "none", the splits are drawn.
        group: The key whose samples must stay in one split if they have the same value. By default a key such as
            patient_id. With "none", there are no groups.
        concepts: A name or glob of the keys of concepts.
        privileged: A name or glob of the keys of privileged information, such as the annotator.
        metadata: A name or glob of keys to score a model by, such as the site or the camera. No model sees them.
        kinds: The kind of a key, if the guess is wrong: binary, categorical or real for a concept, and categorical or
            numeric for privileged information. If the label's key is categorical, labels are taken as written.
        missing: Another text that means a missing value, such as -1. An empty text keeps NA as a category.
        regression: The label is a real number, not a class.
        ordinal: The classes are ordered grades. Numbers are put in order, and words need `grades`.
        grades: The grades from the lowest to the highest, such as none,mild,severe. It implies `ordinal`.
        max_side: Shrink larger images until their longer side has this many pixels.
        val_fraction: The share to draw for val. By default 0.1, or 0 if the splits are given.
        test_fraction: The share to draw for test. By default 0.2, or 0 if the splits are given.
        test_only: Put all samples in the test split, to evaluate a trained model on them.
        seed: The seed for drawing the splits and for shuffling the stored images.
        quiet: Print only warnings.

    Returns:
        A description of the new data set, as from `inspect`.

    Raises:
        UserError: If `out` is not empty, a shard is damaged, or a sample has no label or not exactly one image.
    """
    check_destination(to_location(out))
    options = _table_options(locals(), image="")
    if classes is not None and regression:
        raise UserError("Choose one of --classes and --regression.")
    class_names = None if classes is None else str(classes)
    with ExitStack() as stack:  # keeps the unpacked shards until packing ends

        def read_source(work: PackingWork) -> Source:
            return stack.enter_context(
                import_webdataset(as_name_list(shards), class_names, replace(options, work=work))
            )

        PackingJob(read_source, to_location(out), max_side, seed).run(quiet)
    return inspect(out)


def pack_source(
    source: Source, out: PathLike, *, max_side: int | None = None, seed: int, quiet: bool
) -> DatasetSummary:
    """Show an importer's remarks and warnings, and write its images and annotations as a data set.

    Args:
        source: What an importer has read.
        out: A new folder for the data set.
        max_side: The longest side that a stored image may have, in pixels.
        seed: The seed for shuffling the stored images.
        quiet: Print only warnings.

    Returns:
        A description of the new data set.
    """
    PackingJob(lambda _: source, to_location(out), max_side, seed).run(quiet)
    return inspect(out)


def optional_path(path: PathLike | None) -> Path | None:
    """Return `path` as a local path, or None if no path is given."""
    return None if path is None else local_path(path, follow_links=False)


def _table_options(arguments: Mapping[str, Any], **extra: Any) -> TableOptions:
    """Return the `TableOptions` that a `pack_*` function was called with.

    Args:
        arguments: The function's `locals()`. Each argument fills the field of the same name, if there is one.
        **extra: Values for fields that are not parameters of the function.
    """
    converters: dict[str, Any] = {
        "root": input_location,
        "concepts": as_name_list,
        "privileged": as_name_list,
        "metadata": as_name_list,
        "missing": as_name_list,
        "features": as_name_list,
        "grades": split_grades,
        "class_concepts": _input_table,
        "image_concepts": _input_tables,
        "parts": _input_table,
    }
    if arguments.get("concept_parts") and arguments.get("parts") is None:
        raise UserError("--concept-part needs the table of --parts.")
    options = {}
    for field in fields(TableOptions):
        if (value := arguments.get(field.name)) is not None:
            options[field.name] = converters[field.name](value) if field.name in converters else value
    options["ordinal"] = options.get("ordinal") or bool(options.get("grades"))
    return TableOptions(**options | extra)


def _feature_array(features: Any) -> Any:
    """Return the array or the .npy file that `features` gives, or None if it names columns."""
    given = features if isinstance(features, list | tuple) else [features]
    if len(given) == 1 and is_path(given[0]) and str(given[0]).lower().endswith(".npy"):
        return input_location(given[0])
    return None if all(isinstance(name, str) for name in given) else features


def _input_table(table: PathLike | pd.DataFrame) -> Location | pd.DataFrame:
    return table if isinstance(table, pd.DataFrame) else input_location(table)


def _input_tables(tables: Any) -> list[Location | pd.DataFrame]:
    """Return one table, or a list or tuple of them, as a list of locations and DataFrames."""
    return [_input_table(table) for table in (tables if isinstance(tables, list | tuple) else [tables])]


@contextmanager
def _suggest_skipping_bad_images() -> Iterator[None]:
    """Add a mention of --skip-bad-images to an error about unreadable images."""
    try:
        yield
    except BadImages as error:
        raise UserError(f"{error}\nFix them, or leave them out with --skip-bad-images.") from None
