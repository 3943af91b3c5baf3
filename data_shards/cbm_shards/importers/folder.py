"""A folder for each class, with or without folders for the splits."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from cbm_core.errors import UserError, some
from cbm_core.images.folders import files_below, is_hidden, may_be_an_image
from cbm_shards.format.manifest import SPLITS
from cbm_shards.format.source import Source, natural_sorted
from cbm_shards.importers.table import ImageFiles, source_from_table
from cbm_shards.importers.table_columns import TableOptions
from cbm_shards.importers.table_splits import DEFAULT_FRACTIONS, NO_LABEL, split_named
from cbm_shards.problems import Problems
from cbm_shards.tables.cells import as_it_looks
from cbm_shards.tables.table_files import TextTable

LAYOUT = "Put each class's images in a folder of its own, as in cats/1.jpg or train/cats/1.jpg."


class Place(NamedTuple):
    label: str  # blank outside any class's folder
    split: str


def import_folder(top: Path, options: TableOptions) -> Source:
    if not top.is_dir():
        raise UserError(f"{top} is not a folder." + " A table is for `cbm pack table`." * top.is_file())
    is_image = {name: may_be_an_image(top / name) for name in sorted(files_below(top))}
    if not (names := [name for name in is_image if is_image[name]]):
        raise UserError(f"There are no images in {top}.")
    if garbled := [ascii(name) for name in names if name != name.encode(errors="replace").decode()]:
        raise UserError(f"These file names are not UTF-8: {some(garbled, 3)}. Rename them, as with convmv.")
    rows = pd.DataFrame(_places(top, [name.split("/")[:-1] for name in names])).assign(image=names)
    _check_classes(top, rows, options)
    options = _with_splits(top, set(rows["split"][rows["label"] != ""]) - {""}, options)

    table = TextTable(rows.astype("category").set_axis(range(3), axis=1), list(rows.columns))
    table = table.warning(*_empty_classes(top, rows, names))
    fractions = {"val": options.val_fraction, "test": options.test_fraction}
    if options.split and (drawn := [name for name, share in fractions.items() if share]):
        table = table.remarking(f"No folder has {' or '.join(drawn)} images by class, so those are drawn from train.")
    if others := [name for name in is_image if not is_image[name]]:
        table = table.remarking(f"These files are not images: {some(others, 3)}.")
    sizes = {name: (top / name).stat().st_size if (top / name).is_file() else 0 for name in names}
    files = ImageFiles(table.column("image"), sizes, lambda name: (top / name).read_bytes())
    return source_from_table(table, options, Problems(str(top)), lambda: files)


def _split_named(folder: str) -> str:
    name = split_named(folder)
    return name if name in SPLITS else ""


def _places(top: Path, folders: Sequence[list[str]]) -> list[Place]:
    """A folder named train that holds only images is a class."""

    def label(folder: str) -> str:
        return "" if folder.lower() in NO_LABEL else folder

    padded = [(*own, "", "")[:2] for own in folders]
    if any(_split_named(first) and second for first, second in padded):
        if strays := {first for first, _ in padded if label(first) and not _split_named(first)}:
            raise UserError(
                f"{top} has folders for the splits, and beside them images in {some(natural_sorted(strays))}. "
                "Move those into a split's folder, or elsewhere."
            )
        return [Place(label(second) if label(first) else "", _split_named(first)) for first, second in padded]
    if any(_split_named(second) for _, second in padded):  # cats/train/1.jpg
        if strays := {f"{first}/{second}" for first, second in padded if label(first) and not _split_named(second)}:
            raise UserError(
                f"The classes in {top} have folders for the splits, and these images are in none: "
                f"{some(natural_sorted(strays))}. Move them into one, or name the folder that holds the classes."
            )
        return [Place(label(first), _split_named(second)) for first, second in padded]
    return [Place(label(first), "") for first, _ in padded]


def _check_classes(top: Path, rows: pd.DataFrame, options: TableOptions) -> None:
    classes = [name for name in rows["label"].unique() if name]
    if not classes:
        raise UserError(f"No image in {top} is in a class's folder. {LAYOUT} Or list them for `cbm pack table`.")
    if len(classes) == 1 and not options.test_only:
        is_deeper = rows["image"][rows["label"] != ""].str.count("/").min() > 1 and not rows["split"].any()
        remedy = f"Did you mean {top / classes[0]}?" if is_deeper else LAYOUT
        raise UserError(f"{top} has the one class {classes[0]!r}. {remedy}")
    if not rows["split"].any() and len(splits := _splits_in_disguise(rows)) > 1:
        raise UserError(
            f"{some(splits)} look like splits, since they hold the same folders. Rename them train, val and test, with "
            "the classes' folders directly inside. If they are classes, list the images for `cbm pack table`."
        )
    spellings = Counter(map(as_it_looks, classes))
    if alike := sorted(ascii(name) for name in classes if spellings[as_it_looks(name)] > 1):
        raise UserError(f"These folders would be different classes: {some(alike)}. Spell them alike, or plainly not.")


def _splits_in_disguise(rows: pd.DataFrame) -> list[str]:
    """Such as seg_train/seg_train/forest/1.jpg beside seg_test/seg_test/forest/2.jpg."""
    inside: dict[str, set[str]] = {}
    for name, own in rows.groupby("label")["image"]:
        if any(map(_split_named, re.findall("[a-z]+", name.lower()))):
            inside[name] = {image.split("/")[-2] for image in own if image.count("/") > 1}
    return list(inside) if inside and set.intersection(*inside.values()) else []


def _with_splits(top: Path, given: set[str], options: TableOptions) -> TableOptions:
    """A val split is drawn if there is none, and a test split if there is neither."""
    if not given:
        return options
    if options.test_only:
        raise UserError(f"--test-only takes a folder of classes, and {top} has splits. Name its test folder.")
    val, test = options.val_fraction, options.test_fraction
    return replace(
        options,
        split="split",
        val_fraction=DEFAULT_FRACTIONS["val"] if val is None and "val" not in given else val,
        test_fraction=DEFAULT_FRACTIONS["test"] if test is None and given == {"train"} else test,
    )


def _empty_classes(top: Path, rows: pd.DataFrame, names: Sequence[str]) -> Iterator[str]:
    used = {"/".join(name.split("/")[:depth]) for name in names for depth in (1, 2)}
    found = [path.relative_to(top).as_posix() for path in top.glob("*/*/" if rows["split"].any() else "*/")]
    if empty := [name for name in found if name not in used and not any(map(is_hidden, name.split("/")))]:
        yield f"These folders hold no image: {some(natural_sorted(empty))}."
