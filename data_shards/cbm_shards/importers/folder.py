"""Imports images that lie in one folder for each class, with or without folders for the splits."""

import posixpath
from collections.abc import Iterator, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase

import pandas as pd

from cbm_core.errors import UserError, short_list
from cbm_core.images.folders import is_hidden
from cbm_core.storage.files import Location
from cbm_shards.format.source import Source, natural_sorted
from cbm_shards.importers.folder_groups import NO_GROUPS, find_groups_in_paths
from cbm_shards.importers.folder_layout import check_classes, locate_images, mark_masks
from cbm_shards.importers.table import ImageFiles, source_from_table
from cbm_shards.importers.table_columns import TableOptions
from cbm_shards.importers.table_splits import DEFAULT_FRACTIONS
from cbm_shards.packing.input_images import ImagesInFolder
from cbm_shards.problems import Problems
from cbm_shards.tables.file_trees import FileTree, file_tree, images_and_other_files
from cbm_shards.tables.table_files import TextTable


def import_folder(top: Location, options: TableOptions, exclude: Sequence[str] = ()) -> Source:
    """List the images in a folder as a table of image, label and split, and import that table.

    Args:
        top: The folder that holds the classes' folders, or the splits' folders.
        options: The table's options. Here `group` is not a header, but what `find_groups_in_paths` takes.
        exclude: Globs for the files and folders to leave out, with paths that start inside `top`.

    Returns:
        The images and their annotations, ready to pack.

    Raises:
        UserError: If there are no images, or the layout could mean something else.
    """
    if not top.is_dir():
        hint = " A table is for `cbm pack table`." if top.is_file() else ""
        raise UserError(f"{top} is not a folder.{hint}")
    tree = file_tree(top)
    files = sorted(tree.files())
    excluded = _excluded_files(top, files, exclude)
    names, other_files = images_and_other_files(tree, [name for name in files if name not in excluded])
    if not names:
        raise UserError(f"There are no images in {top}.")
    if garbled := [ascii(name) for name in names if name != name.encode(errors="replace").decode()]:
        raise UserError(f"These file names are not UTF-8: {short_list(garbled, 3)}. Rename them, as with convmv.")
    as_written = "label" in options.kinds
    places, warnings = locate_images(top, names, as_written)
    if (masks := mark_masks(places)).any():
        text = f"Images left out, since they are named as the masks of others: {masks.sum():,}"
        warnings.append(f"{text}. {short_list(places['image'][masks], 3)}.")
        places = places[~masks]
    check_classes(tree, places, other_files, options.test_only, as_written)
    warnings += _warnings_on_empty_folders(tree, places, [*names, *excluded])

    groups, group_remarks = find_groups_in_paths(places, options.group)
    rows = places[["label", "split", "image"]]
    if groups is not None:
        rows = rows.assign(group=groups)
    options = replace(options, group=None if groups is None else "group", groups_patients=options.group != NO_GROUPS)
    options = _with_split_options(top, set(rows["split"][rows["label"] != ""]) - {""}, options)
    table = TextTable(rows.astype("category").set_axis(range(rows.shape[1]), axis=1), list(rows.columns))
    table = table.with_warnings(*warnings).with_remarks(*group_remarks)
    fractions = {"val": options.val_fraction, "test": options.test_fraction}
    if options.split and (drawn := [name for name, share in fractions.items() if share]):
        table = table.with_remarks(
            f"No folder has {' or '.join(drawn)} images by class, so those are drawn from train."
        )
    if excluded:
        table = table.with_remarks(f"Files left out by --exclude: {len(excluded):,}.")
    if other_files:
        table = table.with_remarks(f"These files are not images: {short_list(other_files, 3)}.")
    sizes = {name: status.size for name in rows["image"] if (status := tree.status(name))}
    images = ImageFiles(table.column("image"), sizes, ImagesInFolder(tree))
    del files, names, places, rows  # they are large, and packing is still to come
    try:
        return source_from_table(table, options, Problems(str(top)), lambda: images)
    except UserError as error:
        error.args = ("\n".join([str(error), *group_remarks]),)  # groups that the user did not ask for may be the cause
        raise


def _excluded_files(top: Location, files: Sequence[str], patterns: Sequence[str]) -> set[str]:
    """Return the `files` whose path, or one of whose folders, matches a pattern. Raise if a pattern matches none."""
    excluded = set()
    for pattern in patterns:
        globs = (pattern, f"{pattern.rstrip('/')}/*")
        if not (found := {name for name in files if any(fnmatchcase(name, glob) for glob in globs)}):
            raise UserError(f"--exclude {pattern!r} fits no file in {top}. Give a path like 'old' or '*_thumb.*'.")
        excluded |= found
    return excluded


def _with_split_options(top: Location, given: set[str], options: TableOptions) -> TableOptions:
    """Return the options for a folder with the `given` splits.

    By default a val split is drawn if there is no val folder, and a test split if there is only a train folder.
    """
    if not given:
        return options
    if options.test_only:
        raise UserError(f"--test-only takes a folder of classes, and {top} has splits. Name its test folder.")
    val = options.val_fraction
    test = options.test_fraction
    return replace(
        options,
        split="split",
        val_fraction=DEFAULT_FRACTIONS["val"] if val is None and "val" not in given else val,
        test_fraction=DEFAULT_FRACTIONS["test"] if test is None and given == {"train"} else test,
    )


def _warnings_on_empty_folders(tree: FileTree, places: pd.DataFrame, names: Sequence[str]) -> Iterator[str]:
    """Yield a warning if a folder in the position of a class holds none of the images in `names`."""
    used = {"/".join(name.split("/")[:depth]) for name in names for depth in (1, 2)}
    found = [""]
    for _ in range(2 if places["split"].any() else 1):
        entries = [posixpath.join(folder, name) for folder in found for name in tree.entries(folder)]
        found = [name for name in entries if not is_hidden(name) and tree.is_folder(name)]
    if empty := [name for name in found if name not in used]:
        yield f"These folders hold no image: {short_list(natural_sorted(empty))}."
