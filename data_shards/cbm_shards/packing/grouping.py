"""Keeps copies of an image in one split, by merging their groups before the splits are drawn."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from cbm_core.errors import UserError, short_list
from cbm_shards.format.manifest import SPLITS
from cbm_shards.hashed_rng import Indices
from cbm_shards.packing.copies import Copies, merge_sets
from cbm_shards.packing.splits import TooFewToSplit

EXAMPLES = 3

# Takes the rows' given splits (if any), their groups and their labels, and returns their final splits.
DrawSplits = Callable[[pd.Series | None, pd.Series, pd.Series], pd.Series]


class Grouping(NamedTuple):
    """The result of `group_and_split`. Each Series has one value for each row."""

    splits: pd.Series  # NaN for a row that is left out
    groups: pd.Series  # after merging the groups that share copies
    is_copy: pd.Series  # true if the row is left out, since its image is a copy of one in val or test
    remarks: list[str]
    warnings: list[str]


def group_and_split(
    images: pd.Series,
    labels: pd.Series,
    groups: pd.Series,
    given: pd.Series | None,
    draw: DrawSplits,
    packed: Iterable[str],
    find_copies: Callable[[list[str], Indices], Copies],
) -> Grouping:
    """Merge the groups that hold copies of one image, and draw the splits.

    Where given splits divide a set of sure copies, those in train are left out, and so are val copies of a test image.

    Args:
        images: Each row's image.
        labels: Each row's label, or NaN.
        groups: Each row's group. If the user has no groups, this is `images`.
        given: Each row's split, if the input gives splits.
        draw: Draws the splits.
        packed: The names of the images to compare.
        find_copies: Takes the images' names and class numbers, and returns their sets of copies.

    Returns:
        The rows' splits and groups, with messages on the copies.

    Raises:
        UserError: If too few different images remain to fill the splits.
    """
    splits = draw(given, groups, labels)  # refuses wrong fractions before any image is read
    names = pd.Index(sorted(packed), dtype=object)
    image = names.get_indexer(pd.Index(images.astype(object)))  # each row's position in names, or -1
    is_labelled = (image >= 0) & labels.notna().to_numpy()
    answers = pd.DataFrame({"image": image, "label": labels})[is_labelled].drop_duplicates()
    classes = np.zeros(len(names), np.int64)  # 0 for a real label or none
    if isinstance(labels.dtype, pd.CategoricalDtype):
        first = answers.sort_values("label").drop_duplicates("image")
        classes[first["image"]] = first["label"].cat.codes.astype(np.int64) + 1
    copies = find_copies(names.tolist(), classes)
    remarks = list(_remarks_on_crowds(names, copies))
    warnings = list(_warnings_on_conflicting_labels(names, copies, answers))
    is_copy = np.zeros(len(images), np.bool_)
    if copies.near.max(initial=-1) + 1 == len(names):  # there are no copies
        return Grouping(splits, groups, pd.Series(is_copy, images.index), remarks, warnings)

    if given is not None:
        split = np.full(len(names), -1)
        split[image[is_labelled]] = given.cat.codes[is_labelled]
        is_left_out = _mark_copies_of_held_out(names, copies, split, answers, warnings)
        is_copy = (image >= 0) & is_left_out[image]
        given = given[~is_copy]

    def draw_with_merged(sets: Indices) -> tuple[pd.Series, pd.Series]:
        together = _merge_groups(groups, np.where(image >= 0, sets[image], len(names) + np.arange(len(image))))
        return draw(given, together[~is_copy], labels[~is_copy]).reindex(images.index), together

    try:
        splits, groups = draw_with_merged(copies.near)
    except TooFewToSplit:  # keep only the sure copies together
        try:
            splits, groups = draw_with_merged(copies.sure)
        except TooFewToSplit as error:
            sets_found = _count_sets_phrase(names, copies.sure)
            raise UserError(f"Copies of an image stay in one split. {sets_found} {error}") from None
    split = np.full(len(names), -1)
    split[image[is_labelled]] = splits.cat.codes[is_labelled]
    remarks += _describe_sets(names, copies.near, split, warnings)
    return Grouping(splits, groups, pd.Series(is_copy, images.index), remarks, warnings)


def _merge_groups(groups: pd.Series, sets: Indices) -> pd.Series:
    """Return each row's group, after merging those that share one of the `sets`. The first of their names is kept."""
    group, names = pd.factorize(groups.astype(str), sort=True)
    first = pd.Series(group).groupby(merge_sets(group, sets)).transform("min")
    return pd.Series(names[first], groups.index)


def _mark_copies_of_held_out(
    names: pd.Index, copies: Copies, split: Indices, answers: pd.DataFrame, warnings: list[str]
) -> NDArray[np.bool_]:
    """Mark train images that are also in val or test, and val images that are also in test. Add to `warnings`.

    Near-copies count only if they share a label, since two photographs may differ in just what decides the label.
    """
    image = answers["image"].to_numpy()
    of_answers = pd.Series(split[image]).groupby([copies.sure[image], answers["label"].to_numpy()])
    latest = pd.Series(split).groupby(copies.identical).transform("max").to_numpy().copy()
    np.maximum.at(latest, image, of_answers.transform("max").to_numpy())
    is_left_out: NDArray[np.bool_] = (split >= 0) & (split < latest)
    for code, name in enumerate(SPLITS):
        is_of_split = is_left_out & (split == code)
        if not (count := is_of_split.sum()):
            continue
        later = " or ".join(SPLITS[code + 1 :])
        examples = _examples_phrase(names, copies.sure, is_of_split, split)
        if count == (split == code).sum():
            raise UserError(
                f"Every {name} image is a copy of one in {later}: {examples}. Remove the copies from one split."
            )
        warnings.append(f"Images left out of {name}, since they are copies of one in {later}: {count:,}. {examples}.")
    return is_left_out


def _describe_sets(names: pd.Index, sets: Indices, split: Indices, warnings: list[str]) -> list[str]:
    """Return a remark on the sets of copies that lie in one split. Add those that are divided to `warnings`."""
    of_sets = pd.Series(np.where(split >= 0, split, np.nan)).groupby(sets)
    is_divided = (of_sets.transform("nunique") > 1).to_numpy()
    is_whole = (of_sets.transform("count") > 1).to_numpy() & ~is_divided
    if is_divided.any():
        warnings.append(
            "These images may show the same scene, and lie in different splits. If they do, the scores are too good: "
            f"remove the training ones. {_count_sets_phrase(names, sets, is_divided, split)}"
        )
    if not is_whole.any():
        return []
    return [f"Copies of an image stay in one split. {_count_sets_phrase(names, sets, is_whole)}"]


def _warnings_on_conflicting_labels(names: pd.Index, copies: Copies, answers: pd.DataFrame) -> Iterator[str]:
    """Yield a warning if the copies in some set have no label in common."""
    answers = answers.assign(set=copies.sure[answers["image"]])
    images = answers.groupby("set")["image"].nunique()
    agreeing = answers.groupby(["set", "label"], observed=True).size().groupby("set").max()
    if len(sets := images.index[agreeing < images]):
        shown = (answers[answers["set"] == number][:EXAMPLES] for number in sets[:EXAMPLES])
        cases = [" = ".join(f"{names[row.image]} ({row.label})" for row in rows.itertuples()) for rows in shown]
        yield f"Copies of one image have different labels. Sets of them: {len(sets):,}, such as {'; '.join(cases)}."


def _remarks_on_crowds(names: pd.Index, copies: Copies) -> Iterator[str]:
    """Yield a remark if some images resemble too many others to be taken for copies."""
    if len(copies.in_crowds):
        yield (
            f"{len(copies.in_crowds):,} images look like most of their class, so they are not taken for copies: "
            f"{short_list(names[copies.in_crowds], EXAMPLES)}. "
            "If some are frames of one recording, group them with --group."
        )


def _count_sets_phrase(
    names: pd.Index, sets: Indices, chosen: NDArray[np.bool_] | None = None, split: Indices | None = None
) -> str:
    """Return a sentence that counts the sets of the `chosen` images, by default all with copies, with examples."""
    chosen = np.bincount(sets)[sets] > 1 if chosen is None else chosen
    return f"Sets of them: {len(np.unique(sets[chosen])):,}, such as {_examples_phrase(names, sets, chosen, split)}."


def _examples_phrase(names: pd.Index, sets: Indices, chosen: NDArray[np.bool_], split: Indices | None) -> str:
    """Quote the first few sets of the `chosen` images. With `split`, show one image from each split of a set."""
    cases = []
    for number in pd.unique(sets[chosen])[:EXAMPLES]:
        images = np.flatnonzero(sets == number)
        if split is None:
            cases.append(" = ".join(names[images[:EXAMPLES]]))
        else:
            firsts = ((name, images[split[images] == code][:1]) for code, name in enumerate(SPLITS))
            cases.append(" = ".join(f"{names[image]} ({name})" for name, first in firsts for image in first))
    return "; ".join(cases)
