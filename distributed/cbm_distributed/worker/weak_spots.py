"""Finds where on a split a model fails: by the data's columns of metadata, or else by clusters of similar images."""

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor

from cbm_core.evaluation.slices import SliceScore, cluster_images, score_slices
from cbm_distributed.worker.split_scores import sampling_units
from cbm_shards.format.samples import Samples

BLANK = "(blank)"
MOST_NUMBERS_AS_NAMES = 12  # a column with more different numbers, such as an age, is cut into quartiles
CLUSTERS_SHOWN = 3
EXAMPLES = 8


class ClusterScore(SliceScore):
    """A model's score on one cluster of similar images."""

    wrong: list[int]  # the positions of some of its worst images in the split
    right: list[int]  # and of some of its best


def scores_by_metadata(
    errors: Tensor, metadata: pd.DataFrame, samples: Samples, is_real: bool
) -> dict[str, list[SliceScore]]:
    """Score the values of each column of metadata.

    Args:
        errors: (rows,) as `score_slices` takes them.
        metadata: The text of each row in each column.
        samples: The images that the rows belong to.
        is_real: Whether the label is real.
    """
    scores = {}
    for name, column in metadata.items():
        codes, names = _parts_of(column.astype(str))
        scores[str(name)] = score_slices(errors, torch.from_numpy(codes), names, _units_of_rows(samples), is_real)
    return scores


def worst_clusters(errors: Tensor, samples: Samples, is_real: bool) -> list[ClusterScore]:
    """Return the few clusters of `samples`, which must have features, whose `errors` are clearly above the average."""
    assert samples.features is not None
    image = torch.from_numpy(samples.annotations.images)
    cluster = cluster_images(torch.tensor(samples.features))
    names = [str(number) for number in range(int(cluster.max()) + 1)]
    by_image = image.bincount(errors.double()) / image.bincount()
    found: list[ClusterScore] = []
    for entry in score_slices(errors, cluster[image], names, _units_of_rows(samples), is_real)[:CLUSTERS_SHOWN]:
        members = (cluster == int(entry["value"])).nonzero()[:, 0]
        if _is_clearly_worse(entry, errors, is_real):
            worst_first = members[by_image[members].argsort(descending=True, stable=True)]
            is_bad = by_image[worst_first] > by_image.mean()
            wrong, right = worst_first[is_bad], worst_first[~is_bad].flip(0)
            found.append({**entry, "wrong": wrong[:EXAMPLES].tolist(), "right": right[:EXAMPLES].tolist()})
    return found


def _is_clearly_worse(entry: SliceScore, errors: Tensor, is_real: bool) -> bool:
    """Return whether the whole interval of `entry` is worse than the score of all `errors`."""
    if entry["low"] is None or entry["high"] is None:
        return False
    return entry["low"] ** 2 > errors.mean().item() if is_real else entry["high"] < 1 - errors.mean().item()


def _units_of_rows(samples: Samples) -> Tensor:
    return torch.from_numpy(sampling_units(samples)[samples.annotations.images])


def _parts_of(column: pd.Series) -> tuple[NDArray[np.int64], list[str]]:
    """Return each row's part as a number, and the parts' names."""
    numbers = pd.to_numeric(column, errors="coerce")
    if numbers.nunique() > MOST_NUMBERS_AS_NAMES and (np.isfinite(numbers) | (column == "")).all():
        edges = np.unique(np.nanquantile(numbers, [0.25, 0.5, 0.75]))
        by_quartile = numbers.groupby(np.searchsorted(edges, numbers))
        ends = [by_quartile.transform(end).map("{:g}".format) for end in ("min", "max")]
        column = (ends[0] + " to " + ends[1]).where(numbers.notna(), "")
    codes, names = pd.factorize(column)
    return codes.astype(np.int64), [name or BLANK for name in names]
