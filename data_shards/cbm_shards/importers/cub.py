"""Imports the CUB-200-2011 birds (Wah et al. 2011), with concepts as in Koh et al. 2020."""

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from cbm_core.errors import UserError, check_choice, short_list
from cbm_shards.format.manifest import SPLITS
from cbm_shards.format.source import Source, concept_column, fit_schema, visibility_column
from cbm_shards.importers import cub_files
from cbm_shards.importers.cub_files import NOT_VISIBLE, UNANSWERED, find_cub_file, read_pairs
from cbm_shards.packing.splits import draw_splits

CONCEPT_CHOICES = ("published", "vote", "answers")
FEWEST_CLASSES = 10  # the paper keeps the attributes that at least this many classes have
TRAVELING_FOLDER = "CUB_fixed/"  # the folder of its images. Their names in a data set start with it
# The attributes that the authors kept, counted from 0. Their split had no seed, so a new vote differs slightly.
PUBLISHED = (
    *(1, 4, 6, 7, 10, 14, 15, 20, 21, 23, 25, 29, 30, 35, 36, 38, 40, 44, 45, 50, 51, 53, 54, 56, 57, 59, 63, 64),
    *(69, 70, 72, 75, 80, 84, 90, 91, 93, 99, 101, 106, 110, 111, 116, 117, 119, 125, 126, 131, 132, 134, 145),
    *(149, 151, 152, 153, 157, 158, 163, 164, 168, 172, 178, 179, 181, 183, 187, 188, 193, 194, 196, 198, 202),
    *(203, 208, 209, 211, 212, 213, 218, 220, 221, 225, 235, 236, 238, 239, 240, 242, 243, 244, 249, 253, 254),
    *(259, 260, 262, 268, 274, 277, 283, 289, 292, 293, 294, 298, 299, 304, 305, 308, 309, 310, 311),
)


@dataclass(frozen=True)
class CubOptions:
    """The options of `pack_cub`, which explains them."""

    concepts: str = "published"
    class_concepts: Path | None = None
    val_ids: Path | None = None
    val_fraction: float | None = None
    allow_missing: bool = False
    seed: int = 0
    traveling_birds: Path | None = None

    def __post_init__(self) -> None:
        check_choice("--concepts", self.concepts, CONCEPT_CHOICES)
        if self.class_concepts and self.concepts != "published":
            raise UserError(f"--class-concepts gives the concepts. Drop --concepts {self.concepts}.")
        if self.val_ids and self.val_fraction is not None:
            raise UserError("--val-ids gives the val split. Drop --val-fraction.")


def majority_vote(present: NDArray[np.int8], certainty: NDArray[np.int8], classes: NDArray[np.int64]) -> pd.DataFrame:
    """Return each class's majority answer for each attribute.

    As in the authors' code, a "no" about a part that was not visible is not counted, and a tie gives 1.

    Args:
        present: The answers, (images, attributes).
        certainty: Their certainties, (images, attributes).
        classes: Each image's class, (images,).

    Returns:
        0 or 1 as (classes, attributes), with NaN where a class has no answers.
    """
    yes, no, answered = (
        pd.DataFrame(flags).groupby(classes).sum()
        for flags in (present == 1, (present == 0) & (certainty != NOT_VISIBLE), present != UNANSWERED)
    )
    return (yes >= no).astype(float).where(answered > 0)


def common_attributes(votes: pd.DataFrame) -> list[int]:
    """Return the attributes that at least 10 classes have, according to the `votes` of `majority_vote`."""
    return list(votes.columns[votes.sum() >= FEWEST_CLASSES])


def import_cub(root: Path, options: CubOptions) -> Source:
    """Import CUB from its unpacked folder `root`, as `options` say. Each attribute's visibility is stored too."""
    images, classes = _read_image_list(root, options)
    attributes = read_pairs(find_cub_file(root, "attributes/attributes.txt", "attributes.txt", "../attributes.txt"))
    answers = find_cub_file(root, "attributes/image_attribute_labels.txt")
    present, certainty = cub_files.read_answers(answers, images.index, attributes.index)
    concepts = _concept_values(images, classes.index, list(attributes), present, certainty, options)

    folder = root / "images"
    if options.traveling_birds:
        folder = _find_fixed_backgrounds(options.traveling_birds)
        subfolder = np.where(images["split"] == "test", "test", "train")
        images["image"] = [
            f"{TRAVELING_FOLDER}{split}/{name}" for split, name in zip(subfolder, images["image"], strict=True)
        ]

    def path_of(name: str) -> Path:
        return folder / name.removeprefix(TRAVELING_FOLDER)

    paths = list(map(path_of, images["image"]))
    sizes = np.array([path.stat().st_size if path.is_file() else -1 for path in paths])
    is_here = sizes >= 0
    warnings = []
    if not is_here.all():
        absent = (
            f"{(~is_here).sum():,} of {len(images):,} images are absent, such as {images['image'][~is_here].iloc[0]}"
        )
        if not (options.allow_missing and is_here.any()):
            raise UserError(f"In {folder}, {absent}. To pack the others, pass --allow-missing.")
        lost = sorted(set(classes) - set(images["label"][is_here]))
        warnings.append(f"{absent}." + (f" {len(lost)} classes have none: {short_list(lost, 3)}." if lost else ""))
    if unanswered := ((present == UNANSWERED).all(1) & is_here).sum():
        warnings.append(f"{unanswered:,} images have no attribute answers, so what is visible in them is unknown.")

    visible = pd.DataFrame(certainty != NOT_VISIBLE, images.index, list(attributes)).where(certainty != UNANSWERED)
    flags = [concepts.rename(columns=concept_column), visible[concepts.columns].rename(columns=visibility_column)]
    text = images[["image", "label", "split"]][is_here].astype(str).astype("category")
    rows = pd.concat([text, *(part[is_here].astype(float).astype("Int8") for part in flags)], axis=1)
    schema = fit_schema(rows, "species", dict.fromkeys(concepts.columns, "binary"), {})
    in_cubs_order = tuple(name for name in classes if name in schema.label.classes)
    schema = schema.model_copy(update={"label": schema.label.model_copy(update={"classes": in_cubs_order})})
    return Source(rows, schema, lambda name: path_of(name).read_bytes(), sizes[is_here].sum(), tuple(warnings))


def _find_fixed_backgrounds(given: Path) -> Path:
    """Return the authors' folder CUB_fixed, which is `given` or lies up to two levels inside it."""
    for folder in (given / TRAVELING_FOLDER, *sorted(given.glob(f"*/{TRAVELING_FOLDER}")), given):
        if (folder / "train").is_dir() and (folder / "test").is_dir():
            return folder
    raise UserError(f"{given} does not hold TravelingBirds' folders CUB_fixed/train and CUB_fixed/test.")


def _read_image_list(root: Path, options: CubOptions) -> tuple[pd.DataFrame, pd.Series]:
    """Return each image's path, class, label and split by image id, and the classes' names by class id.

    Val is drawn from all of CUB's training images, so it does not depend on which files exist.
    """
    classes = read_pairs(find_cub_file(root, "classes.txt")).map(lambda name: re.sub(r"^\d+\.", "", name))
    files = {"image": "images.txt", "class": "image_class_labels.txt", "split": "train_test_split.txt"}
    images = pd.DataFrame({column: read_pairs(find_cub_file(root, name)) for column, name in files.items()})
    images["class"] = pd.to_numeric(images["class"], "coerce")
    images["label"] = images["class"].map(classes).astype("category")
    images["split"] = images["split"].map({"1": "train", "0": "test"}).astype(pd.CategoricalDtype(SPLITS))
    if len(wrong := images.index[images.isna().any(axis=1)]):
        raise UserError(
            f"{', '.join(files.values())} and classes.txt disagree on the ids {short_list(map(str, wrong))}."
        )
    train = images[images["split"] == "train"]
    if options.val_ids:
        images.loc[cub_files.read_val_ids(options.val_ids, train.index), "split"] = "val"
    else:
        share = {"val": 0.2 if options.val_fraction is None else options.val_fraction}
        images.loc[train.index, "split"] = draw_splits(train["image"], train["label"], share, options.seed)
    return images, classes


def _concept_values(
    images: pd.DataFrame,
    class_ids: pd.Index,
    attributes: list[str],
    present: NDArray[np.int8],
    certainty: NDArray[np.int8],
    options: CubOptions,
) -> pd.DataFrame:
    """Return the chosen concepts as (images, concepts), with NaN where unknown. A vote uses only the train split."""
    if options.concepts == "answers":
        return pd.DataFrame(present, images.index, attributes).where(present != UNANSWERED)
    if options.class_concepts:
        by_class = cub_files.read_class_concepts(options.class_concepts, class_ids, attributes)
    else:
        is_train = (images["split"] == "train").to_numpy()
        votes = majority_vote(present[is_train], certainty[is_train], images["class"].to_numpy()[is_train])
        kept = common_attributes(votes) if options.concepts == "vote" else list(PUBLISHED)
        if not kept or kept[-1] >= len(attributes):
            raise UserError(f"Too few classes or attributes for --concepts {options.concepts}. Try --concepts answers.")
        by_class = votes[kept].rename(columns=attributes.__getitem__)
    return by_class.reindex(images["class"]).set_axis(images.index)
