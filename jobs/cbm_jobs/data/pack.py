"""`cbm pack` for folders, tables and shards."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias

import pandas as pd

from cbm_core.errors import UserError, some
from cbm_core.events import Notice
from cbm_core.storage.files import PathLike, listed, local_path, locate
from cbm_jobs.common.parameter_types import Column, Glob, InputFile, InputFolder, InputPath, OutputFolder, Seed
from cbm_jobs.common.terminal import terminal
from cbm_jobs.data.inspect import inspect
from cbm_shards.format.manifest import UNLABELLED
from cbm_shards.format.source import Source, concept_column
from cbm_shards.images.image_checks import BadImages
from cbm_shards.importers.folder import import_folder
from cbm_shards.importers.table import import_table
from cbm_shards.importers.table_columns import TableOptions
from cbm_shards.importers.webdataset import import_webdataset
from cbm_shards.packing.destination import SKIPPED, check_destination
from cbm_shards.packing.pack import pack
from cbm_shards.problems import listing

Table: TypeAlias = PathLike | pd.DataFrame


def pack_folder(
    folder: InputFolder,
    out: OutputFolder,
    *,
    group: str | None = None,
    exclude: Glob | Sequence[Glob] = (),
    class_concepts: InputFile | pd.DataFrame | None = None,
    image_concepts: InputFile | pd.DataFrame | Sequence[InputFile | pd.DataFrame] = (),
    concepts: Glob | Sequence[Glob] = (),
    kinds: Mapping[str, str] | None = None,
    missing: str | Sequence[str] | None = None,
    max_side: int | None = None,
    val_fraction: float | None = None,
    test_fraction: float | None = None,
    test_only: bool = False,
    sheet: str | None = None,
    encoding: str | None = None,
    decimal: str | None = None,
    skip_bad_images: bool = False,
    seed: Seed = 0,
    quiet: bool = False,
) -> dict[str, Any]:
    """Pack a folder for each class into `out`, with any tables of concepts, and return what `inspect` says of it.

    `group` keeps images in one split: "subfolder", "none", or a regular expression that finds the group in the path
    inside a class's folder. `exclude` has globs for the files or folders to leave out, from `folder` on.
    The other parameters are those of `pack_table`.
    """
    check_destination(locate(out))
    options = TableOptions(
        "image",
        "label",
        group=group,
        concepts=listed(concepts),
        kinds=kinds or {},
        missing=None if missing is None else listed(missing),
        val_fraction=val_fraction,
        test_fraction=test_fraction,
        seed=seed,
        test_only=test_only,
        sheet_of_concepts=sheet,
        encoding=encoding,
        decimal=decimal,
        skip_bad_images=skip_bad_images,
        leaves_out_unlabelled=True,
        **_concept_tables(class_concepts, image_concepts),
    )
    if options.concepts and options.class_concepts is None and not options.image_concepts:
        raise UserError("--concepts chooses columns of a table. Name it with --class-concepts or --image-concepts.")
    with terminal(quiet) as emit:
        source = import_folder(local_path(folder, follow_links=False), replace(options, emit=emit), listed(exclude))
    with _offering_to_skip():
        return pack_source(source, out, max_side, seed, quiet)


def pack_table(
    table: InputFile | pd.DataFrame,
    out: OutputFolder,
    *,
    image: Column,
    label: Column,
    root: InputFolder | None = None,
    split: Column | None = None,
    group: Column | None = None,
    concepts: Glob | Sequence[Glob] = (),
    class_concepts: InputFile | pd.DataFrame | None = None,
    image_concepts: InputFile | pd.DataFrame | Sequence[InputFile | pd.DataFrame] = (),
    privileged: Column | Sequence[Column] = (),
    kinds: Mapping[str, str] | None = None,
    missing: str | Sequence[str] | None = None,
    regression: bool = False,
    max_side: int | None = None,
    val_fraction: float | None = None,
    test_fraction: float | None = None,
    test_only: bool = False,
    sheet: str | None = None,
    encoding: str | None = None,
    decimal: str | None = None,
    skip_bad_images: bool = False,
    seed: Seed = 0,
    quiet: bool = False,
) -> dict[str, Any]:
    """Pack a file or a DataFrame of annotations and its images into `out`, and return what `inspect` says of it.

    Args:
        image, label: The columns of the images' paths and of what to predict.
        root: Where those paths start, if not beside the table.
        split: The column that says train, val or test. By default it is found; with "none" the splits are drawn.
        group: The column, such as a patient's id, whose rows stay in one split. By default it is found, or "none".
        concepts, privileged: Names or globs of the columns of concepts and of privileged information.
        class_concepts, image_concepts: Other tables of concepts, with a row for each class or for some images.
        kinds: Overrules how columns are read, as in {"grade": "categorical"}.
        missing: Further texts that mean a missing value.
        regression: The label is a real number.
        max_side: Larger images are shrunk to this many pixels.
        val_fraction, test_fraction: The shares to draw: 0.1 and 0.2, or none where splits are given.
        test_only: Every row is for testing.
        sheet, encoding, decimal: A workbook's sheet, and a text file's encoding and decimal mark, if not as guessed.
        skip_bad_images: Leave out images that cannot be read, instead of refusing them.
        seed: Decides the drawn splits and the stored order.
        quiet: Print only warnings.
    """
    for argument, column in {"image": image, "label": label, "split": split, "group": group}.items():
        if isinstance(column, pd.Series):
            raise UserError(f"{argument} takes a column's name, such as {argument}={column.name!r}.")
    check_destination(locate(out))
    options = TableOptions(
        image=image,
        label=label,
        root=optional_path(root),
        split=split,
        group=group,
        concepts=listed(concepts),
        privileged=listed(privileged),
        kinds=kinds or {},
        missing=None if missing is None else listed(missing),
        regression=regression,
        val_fraction=val_fraction,
        test_fraction=test_fraction,
        seed=seed,
        test_only=test_only,
        sheet=sheet,
        encoding=encoding,
        decimal=decimal,
        skip_bad_images=skip_bad_images,
        **_concept_tables(class_concepts, image_concepts),
    )
    with terminal(quiet) as emit:
        source = import_table(_table(table), replace(options, emit=emit))
    with _offering_to_skip():
        return pack_source(source, out, max_side, seed, quiet)


def _table(table: Table) -> Path | pd.DataFrame:
    return table if isinstance(table, pd.DataFrame) else local_path(table, follow_links=False)


def _concept_tables(of_classes: Table | None, of_images: Table | Sequence[Table]) -> dict[str, Any]:
    each = list(of_images) if isinstance(of_images, list | tuple) else [of_images]
    return {
        "class_concepts": None if of_classes is None else _table(of_classes),
        "image_concepts": [*map(_table, each)],
    }


@contextmanager
def _offering_to_skip() -> Iterator[None]:
    try:
        yield
    except BadImages as error:
        raise UserError(f"{error}\nFix them, or leave them out with --skip-bad-images.") from None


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
    kinds: Mapping[str, str] | None = None,
    missing: str | Sequence[str] | None = None,
    regression: bool = False,
    max_side: int | None = None,
    val_fraction: float | None = None,
    test_fraction: float | None = None,
    test_only: bool = False,
    seed: Seed = 0,
    quiet: bool = False,
) -> dict[str, Any]:
    """Pack WebDataset shards, given as brace patterns, globs or folders. The keys of their JSON are the columns."""
    check_destination(locate(out))
    if classes is not None and regression:
        raise UserError("Choose one of --classes and --regression.")
    options = TableOptions(
        "",
        label,
        split=split,
        group=group,
        concepts=listed(concepts),
        privileged=listed(privileged),
        kinds=kinds or {},
        missing=None if missing is None else listed(missing),
        regression=regression,
        val_fraction=val_fraction,
        test_fraction=test_fraction,
        seed=seed,
        test_only=test_only,
    )
    with ExitStack() as stack:
        with terminal(quiet) as emit:
            class_names = None if classes is None else str(classes)
            source = stack.enter_context(import_webdataset(listed(shards), class_names, replace(options, emit=emit)))
        return pack_source(source, out, max_side, seed, quiet)


def optional_path(path: PathLike | None) -> Path | None:
    return None if path is None else local_path(path, follow_links=False)


def pack_source(source: Source, out: PathLike, max_side: int | None, seed: int, quiet: bool) -> dict[str, Any]:
    with terminal(quiet) as emit:
        for text in source.remarks:
            emit(Notice(text))
        for text in (*source.notes, *_gaps(source)):
            emit(Notice(text, warning=True))
        pack(source, locate(out), max_side, seed, emit)
        if source.skipped:
            heading = (
                f"{len(source.skipped):,} images are left out, with their rows. {locate(out) / SKIPPED} lists them"
            )
            emit(Notice(listing(heading, [f"{name}: {why}" for name, why in source.skipped.items()]), warning=True))
    return inspect(out)


def _gaps(source: Source) -> Iterator[str]:
    schema, is_train = source.schema, source.rows["split"] == "train"
    if not is_train.any():
        return
    if not (source.rows["split"] == "val").any():
        yield "There is no val split, so training will keep its last epoch. --val-fraction 0.1 draws one."
    trained = set(source.rows["label"][is_train].unique()) if schema.label.classes else set()
    if untrained := [name for name in schema.label.classes if name not in trained]:
        yield f"These classes have no training rows: {some(untrained)}."
    teaches = is_train | (source.rows["split"] == UNLABELLED)
    if blank := [c.name for c in schema.concepts if source.rows[concept_column(c.name)][teaches].isna().all()]:
        yield f"These concepts have no value in any training row, so they cannot be learnt: {some(blank)}."
