"""Decides which folders are classes and which are splits, and refuses a layout that could mean something else."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from cbm_core.answers.spellings import spelling_key
from cbm_core.errors import UserError, short_list
from cbm_core.storage.files import Location
from cbm_shards.format.manifest import SPLITS
from cbm_shards.format.source import natural_sorted
from cbm_shards.importers.table_splits import NO_LABEL, standard_split_name
from cbm_shards.tables.file_trees import FileTree

LAYOUT_ADVICE = "Put each class's images in a folder of its own, as in cats/1.jpg or train/cats/1.jpg."
CLASS_ADVICE = "If it is a class, add --kind label=categorical."
UNLABELLED_FOLDERS = {*NO_LABEL, "unknown", "unsorted", "unclassified", "uncategorised", "uncategorized", "unannotated"}
UNLABELLED_FOLDERS |= {"nolabel", "nolabels", "notlabelled", "notlabeled", "tolabel"}
IMAGE_WORDS = {"image", "images", "img", "imgs", "jpegimages"}
FILLER_WORDS = {*IMAGE_WORDS, "set", "data"}  # as in test_images
MASK_WORDS = {"mask", "masks", "seg", "segmentation", "segmentations", "gt", "groundtruth", "superpixels"}
TABLE_ENDINGS = (".csv", ".tsv", ".txt", ".xlsx", ".parquet", ".jsonl")
WORD = re.compile(r"[^\W\d_]+|\d+")


class ImagePlace(NamedTuple):
    """What an image's path says about it."""

    image: str  # the path from the top folder
    label: str  # blank outside any class's folder
    split: str  # train, val or test, or blank if no folder gives it
    inside: str  # the path below the folders of its class and split


def locate_images(top: Location, names: Sequence[str], as_written: bool) -> tuple[pd.DataFrame, list[str]]:
    """Read each image's class and split from its path, which is CLASS/..., SPLIT/CLASS/... or CLASS/SPLIT/...

    Args:
        top: The top folder, for messages.
        names: The images' paths from `top`.
        as_written: Take a folder such as `unknown` for a class, and not for images without a label.

    Returns:
        A DataFrame with an `ImagePlace` in each row, and warnings.
    """
    places = pd.DataFrame(_parse_paths(top, names))
    unnamed = [name for name in places["label"].unique() if _means_no_label(name) and not as_written]
    places["label"] = places["label"].mask(places["label"].isin(unnamed), "")
    doubtful = [name for name in unnamed if name.lower() not in NO_LABEL]
    return places, [f"The images in the folder {name} are taken to have no label. {CLASS_ADVICE}" for name in doubtful]


def _means_no_label(folder: str) -> bool:
    words = WORD.findall(folder.lower())
    return "".join(word for word in words if word not in FILLER_WORDS) in UNLABELLED_FOLDERS


def _split_of_folder(folder: str) -> str:
    """Return train, val or test if `folder` is named like one, and otherwise an empty text."""
    name = standard_split_name(folder)
    return name if name in SPLITS else ""


def _parse_paths(top: Location, names: Sequence[str]) -> list[ImagePlace]:
    """Return the place of each image. Raise if only some images are in folders for the splits."""
    # Each image's first two folders, with "" where it has fewer.
    folders = [(*name.split("/")[:-1], "", "")[:2] for name in names]
    labelled = {(first, second) for first, second in set(folders) if first and not _means_no_label(first)}

    def place(name: str, label: str, split: str, depth: int) -> ImagePlace:
        return ImagePlace(name, label, _split_of_folder(split), name.split("/", depth)[-1])

    is_split_first = any(_split_of_folder(first) and second for first, second in labelled)
    if is_split_first and (strays := {first for first, _ in labelled if not _split_of_folder(first)}):
        raise UserError(
            f"{top} has folders for the splits, and beside them images in {short_list(natural_sorted(strays))}. "
            "Move those into a split's folder, or leave them out with --exclude."
        )
    if is_split_first:
        return [
            place(name, second if _split_of_folder(first) else first, first, 2)
            for name, (first, second) in zip(names, folders, strict=True)
        ]
    if any(_split_of_folder(second) for _, second in labelled):  # cats/train/1.jpg
        if strays := {f"{first}/{second}" for first, second in labelled if not _split_of_folder(second)}:
            raise UserError(
                f"The classes in {top} have folders for the splits, and these images are in none: "
                f"{short_list(natural_sorted(strays))}. Move them into one, or name the folder that holds the classes."
            )
        return [place(name, first, second, 2) for name, (first, second) in zip(names, folders, strict=True)]
    return [place(name, first, "", 1) for name, (first, _) in zip(names, folders, strict=True)]


def mark_masks(places: pd.DataFrame) -> pd.Series:
    """Mark the images in `places` whose path equals that of another in their class, except for a word such as `mask`.

    So 1_mask.png, 1_mask_2.png and masks/1.png are masks of 1.jpg or images/1.jpg.
    """
    paths = [
        (label, split, *(word for word in WORD.findall(_without_ending(inside).lower()) if word not in IMAGE_WORDS))
        for label, split, inside in zip(places["label"], places["split"], places["inside"], strict=True)
    ]
    plain = {path for path in paths if MASK_WORDS.isdisjoint(path[2:])}

    def has_image(path: tuple[str, ...]) -> bool:
        without = (*path[:2], *(word for word in path[2:] if word not in MASK_WORDS))
        is_numbered = len(path) > 3 and path[-2] in MASK_WORDS and path[-1].isdigit()
        return without in plain or (is_numbered and without[:-1] in plain)

    return pd.Series([path not in plain and has_image(path) for path in paths], places.index, bool)


def _without_ending(path: str) -> str:
    return re.sub(r"\.[^./]*$", "", path)


def check_classes(
    tree: FileTree, places: pd.DataFrame, other_files: Sequence[str], test_only: bool, as_written: bool
) -> None:
    """Raise a UserError if some of the folders that would become classes are probably something else.

    Args:
        tree: The files below the top folder.
        places: An `ImagePlace` for each image.
        other_files: The files that are not images. If one is a table, the message suggests `cbm pack table`.
        test_only: All images are for testing, so one class is enough.
        as_written: The user has said that every folder is a class, whatever its name.
    """
    top = tree.top
    tables = [name for name in other_files if name.lower().endswith(TABLE_ENDINGS)]
    table_advice = f" If the labels are in {short_list(tables, 2)}, use `cbm pack table`." if tables else ""
    places = places[places["label"] != ""]
    classes = list(places["label"].unique())
    if not classes:
        remedy = table_advice or " Or list them for `cbm pack table`."
        raise UserError(f"No image in {top} is in a class's folder. {LAYOUT_ADVICE}{remedy}")
    if not as_written and all(map(_split_of_folder, classes)) and not (test_only and classes == ["train"]):
        remedy = table_advice or " Or list them for `cbm pack table`."
        raise UserError(
            f"Every class in {top} would be named like a split: {short_list(classes)}. {LAYOUT_ADVICE}{remedy}"
        )
    if len(classes) == 1 and not test_only:
        is_deeper = places["image"].str.count("/").min() > 1 and not places["split"].any()
        remedy = f"Did you mean {top / classes[0]}?" if is_deeper else LAYOUT_ADVICE
        raise UserError(f"{top} has the one class {classes[0]!r}. {remedy}{table_advice}")
    if not places["split"].any() and len(splits := _classes_that_look_like_splits(places)) > 1:
        raise UserError(
            f"{short_list(splits)} look like splits, since they hold the same folders. Rename them train, val and "
            "test, with the classes' folders directly inside. If they are classes, "
            "list the images for `cbm pack table`."
        )
    spellings = Counter(map(spelling_key, classes))
    if alike := sorted(ascii(name) for name in classes if spellings[spelling_key(name)] > 1):
        remedy = "Spell them alike, or make them clearly different."
        raise UserError(f"These folders would be different classes: {short_list(alike)}. {remedy}")
    trained = set(places["label"][places["split"] == "train"])
    for split in ("val", "test"):
        of_split = places[places["split"] == split]
        if trained and len(of_split) and trained.isdisjoint(of_split["label"]):
            flags = _exclude_flags(of_split)
            raise UserError(
                f"No class of {split} is in train, since its folders are {short_list(of_split['label'].unique(), 3)}. "
                f"Sort its images into the classes' folders, or leave them out with {flags}.{table_advice}"
            )
    if not as_written and (reasons := _folders_that_are_not_classes(tree, places)):
        name, reason = next(iter(reasons.items()))
        raise UserError(
            f"The folder {name} seems to be no class, since {reason}. Leave it out with "
            f"{_exclude_flags(places[places['label'] == name])}. {CLASS_ADVICE}{table_advice}"
        )


def _exclude_flags(places: pd.DataFrame) -> str:
    """Return the --exclude flags that leave out the folders of these images."""
    folders = {row.image.removesuffix(f"/{row.inside}") for row in places.itertuples()}
    return " ".join(f"--exclude {folder!r}" for folder in natural_sorted(folders)[:3])


def _classes_that_look_like_splits(places: pd.DataFrame) -> list[str]:
    """Return folders such as seg_train and seg_test, which mention a split and hold the same subfolders."""
    inside: dict[str, set[str]] = {}
    for name, images in places.groupby("label")["image"]:
        if any(map(_split_of_folder, re.findall("[a-z]+", name.lower()))):
            inside[name] = {image.split("/")[-2] for image in images if image.count("/") > 1}
    return list(inside) if inside and set.intersection(*inside.values()) else []


def _folders_that_are_not_classes(tree: FileTree, places: pd.DataFrame) -> dict[str, str]:
    """Return the folders that are probably something other than a class, each with the reason."""
    paths = places.groupby("label")["inside"]
    classes = set(places["label"])
    subfolders = {name: {folder for path in inside for folder in path.split("/")[:-1]} for name, inside in paths}
    nested = {name: folders & (classes - {name}) for name, folders in subfolders.items()}
    reasons = {}
    for name in natural_sorted(classes):
        words = [word for word in WORD.findall(name.lower()) if word not in FILLER_WORDS]
        is_vehicle = words == ["train"] and places["split"].any()  # as in val/train/1.jpg
        if len(words) == 1 and _split_of_folder(words[0]) and not is_vehicle:
            reasons[name] = "it is named like a split"
        elif spelling_key(name) in IMAGE_WORDS:
            reasons[name] = "any folder of images may have that name"
        elif len(nested[name]) > 1 and not any(nested[other] for other in nested[name]):
            reasons[name] = f"it holds folders named like the classes {short_list(natural_sorted(nested[name]), 3)}"
    largest = places["label"].value_counts().index[0]
    if not reasons and len(copied := _classes_copied_into(largest, tree, places)) > 1:
        reasons[largest] = f"it holds copies of the classes {short_list(copied, 3)}"
    return reasons


def _classes_copied_into(name: str, tree: FileTree, places: pd.DataFrame) -> list[str]:
    """Return the other classes whose first few files also lie in the class `name`, with the same names and bytes."""
    is_inside = places["label"] == name
    by_file_name = {Path(image).name: image for image in places["image"][is_inside]}

    def is_copied(image: str) -> bool:
        copy = by_file_name.get(Path(image).name)
        if not (copy and (original := tree.status(image)) and (other := tree.status(copy))):
            return False
        return original.size == other.size and (tree.top / copy).read_bytes() == (tree.top / image).read_bytes()

    others = places[~is_inside].groupby("label")["image"]
    return [other for other, images in others if len(images) < is_inside.sum() and all(map(is_copied, images[:5]))]
