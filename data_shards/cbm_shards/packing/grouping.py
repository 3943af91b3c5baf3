"""Decides which images belong together, and gives each row its split."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from cbm_core.errors import UserError, some
from cbm_core.events import Emit, ignore
from cbm_shards.format.manifest import SPLITS
from cbm_shards.hashed_rng import Indices
from cbm_shards.packing.copies import Copies, find_copies, joined
from cbm_shards.packing.splits import TooFewToSplit

EXAMPLES = 3

# From the rows' given splits (if any), groups and labels, to their final splits.
DrawSplits = Callable[[pd.Series | None, pd.Series, pd.Series], pd.Series]


class Grouping(NamedTuple):
    """The series have one value for each row."""

    splits: pd.Series  # NaN for a row that is left out
    groups: pd.Series
    is_copy: pd.Series  # left out, since its image is a copy of one in val or test
    remarks: list[str]
    warnings: list[str]


def group_and_split(
    images: pd.Series,
    labels: pd.Series,
    groups: pd.Series,
    given: pd.Series | None,
    draw: DrawSplits,
    packed: Iterable[str],
    read_image: Callable[[str], bytes],
    emit: Emit = ignore,
) -> Grouping:
    """Join the groups that hold copies of one image, leave out copies of held-out images, and draw the splits.

    `images`, `labels`, `groups` and any `given` splits have a value for each row. Without groups of the user's,
    `groups` is `images`. Only the images that `packed` names are read, with `read_image`.
    """
    splits = draw(given, groups, labels)  # refuses wrong fractions before any image is read
    names = pd.Index(sorted(packed), dtype=object)
    image = names.get_indexer(pd.Index(images.astype(object)))  # each row's, or -1
    is_labelled = (image >= 0) & labels.notna().to_numpy()
    answers = pd.DataFrame({"image": image, "label": labels})[is_labelled].drop_duplicates()
    classes = np.zeros(len(names), np.int64)  # 0 for a real label or none
    if isinstance(labels.dtype, pd.CategoricalDtype):
        first = answers.sort_values("label").drop_duplicates("image")
        classes[first["image"]] = first["label"].cat.codes.astype(np.int64) + 1
    copies = find_copies(names.tolist(), classes, read_image, emit)
    remarks, warnings = list(_of_crowds(names, copies)), list(_of_different_labels(names, copies, answers))
    is_copy = np.zeros(len(images), np.bool_)
    if copies.near.max(initial=-1) + 1 == len(names):
        return Grouping(splits, groups, pd.Series(is_copy, images.index), remarks, warnings)

    if given is not None:
        split = np.full(len(names), -1)
        split[image[is_labelled]] = given.cat.codes[is_labelled]
        is_left_out = _copies_of_held_out(names, copies, split, answers, warnings)
        is_copy = (image >= 0) & is_left_out[image]
        given = given[~is_copy]

    def drawn_by(sets: Indices) -> tuple[pd.Series, pd.Series]:
        together = _joined_groups(groups, np.where(image >= 0, sets[image], len(names) + np.arange(len(image))))
        return draw(given, together[~is_copy], labels[~is_copy]).reindex(images.index), together

    try:
        splits, groups = drawn_by(copies.near)
    except TooFewToSplit:
        try:
            splits, groups = drawn_by(copies.sure)
        except TooFewToSplit as error:
            raise UserError(f"Copies of an image stay in one split. {_counted(names, copies.sure)} {error}") from None
    split = np.full(len(names), -1)
    split[image[is_labelled]] = splits.cat.codes[is_labelled]
    remarks += _of_sets(names, copies.near, split, warnings)
    return Grouping(splits, groups, pd.Series(is_copy, images.index), remarks, warnings)


def _joined_groups(groups: pd.Series, sets: Indices) -> pd.Series:
    """Groups that share a set become one, under the first of their names."""
    group, names = pd.factorize(groups.astype(str), sort=True)
    first = pd.Series(group).groupby(joined(group, sets)).transform("min")
    return pd.Series(names[first], groups.index)


def _copies_of_held_out(
    names: pd.Index, copies: Copies, split: Indices, answers: pd.DataFrame, warnings: list[str]
) -> NDArray[np.bool_]:
    """Marks train images that are also in val or test, and val images that are also in test. Adds to `warnings`.

    Near-copies count only if they share a label, since two photographs may differ in just what decides the label.
    """
    image = answers["image"].to_numpy()
    of_answers = pd.Series(split[image]).groupby([copies.sure[image], answers["label"].to_numpy()])
    latest = pd.Series(split).groupby(copies.identical).transform("max").to_numpy().copy()
    np.maximum.at(latest, image, of_answers.transform("max").to_numpy())
    is_left_out: NDArray[np.bool_] = (split >= 0) & (split < latest)
    for code, name in enumerate(SPLITS):
        if not (count := (is_of_split := is_left_out & (split == code)).sum()):
            continue
        later, examples = " or ".join(SPLITS[code + 1 :]), _examples(names, copies.sure, is_of_split, split)
        if count == (split == code).sum():
            raise UserError(
                f"Every {name} image is a copy of one in {later}: {examples}. Remove the copies from one split."
            )
        warnings.append(f"Images left out of {name}, since they are copies of one in {later}: {count:,}. {examples}.")
    return is_left_out


def _of_sets(names: pd.Index, sets: Indices, split: Indices, warnings: list[str]) -> list[str]:
    """A remark on the sets that lie in one split. Any others are added to `warnings`."""
    of_sets = pd.Series(np.where(split >= 0, split, np.nan)).groupby(sets)
    is_divided = (of_sets.transform("nunique") > 1).to_numpy()
    is_whole = (of_sets.transform("count") > 1).to_numpy() & ~is_divided
    if is_divided.any():
        warnings.append(
            "These images may show the same scene, and lie in different splits. If they do, the scores are too good: "
            f"remove the training ones. {_counted(names, sets, is_divided, split)}"
        )
    return [f"Copies of an image stay in one split. {_counted(names, sets, is_whole)}"] if is_whole.any() else []


def _of_different_labels(names: pd.Index, copies: Copies, answers: pd.DataFrame) -> Iterator[str]:
    """Sets of copies that have no label in common."""
    answers = answers.assign(set=copies.sure[answers["image"]])
    images = answers.groupby("set")["image"].nunique()
    agreeing = answers.groupby(["set", "label"], observed=True).size().groupby("set").max()
    if len(sets := images.index[agreeing < images]):
        shown = (answers[answers["set"] == number][:EXAMPLES] for number in sets[:EXAMPLES])
        cases = [" = ".join(f"{names[row.image]} ({row.label})" for row in rows.itertuples()) for rows in shown]
        yield f"Copies of one image have different labels. Sets of them: {len(sets):,}, such as {'; '.join(cases)}."


def _of_crowds(names: pd.Index, copies: Copies) -> Iterator[str]:
    if len(copies.in_crowds):
        yield (
            f"{len(copies.in_crowds):,} images look like most of their class, so they are not taken for copies: "
            f"{some(names[copies.in_crowds], EXAMPLES)}. If some are frames of one recording, group them with --group."
        )


def _counted(
    names: pd.Index, sets: Indices, chosen: NDArray[np.bool_] | None = None, split: Indices | None = None
) -> str:
    chosen = np.bincount(sets)[sets] > 1 if chosen is None else chosen
    return f"Sets of them: {len(np.unique(sets[chosen])):,}, such as {_examples(names, sets, chosen, split)}."


def _examples(names: pd.Index, sets: Indices, chosen: NDArray[np.bool_], split: Indices | None) -> str:
    """The first few sets of the `chosen` images. With `split`, each is shown by one image from each of its splits."""
    cases = []
    for number in pd.unique(sets[chosen])[:EXAMPLES]:
        images = np.flatnonzero(sets == number)
        if split is None:
            cases.append(" = ".join(names[images[:EXAMPLES]]))
        else:
            firsts = ((name, images[split[images] == code][:1]) for code, name in enumerate(SPLITS))
            cases.append(" = ".join(f"{names[image]} ({name})" for name, first in firsts for image in first))
    return "; ".join(cases)
