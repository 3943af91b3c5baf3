"""Decides which images belong together, and gives each row its split."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import NamedTuple

import pandas as pd

from cbm_core.errors import UserError
from cbm_shards.packing.duplicates import identical_images, joined_units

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
    sizes: Mapping[str, int],
    read_image: Callable[[str], bytes],
) -> Grouping:
    """Join the groups that share an image, and draw the splits by the joined groups."""
    splits, remarks = draw(given, groups, labels), []
    if identical := identical_images(sizes, read_image):
        with suppress(UserError):
            joined = joined_units(groups, images, identical)
            splits, groups = draw(given, joined, labels), joined
            example = " = ".join(identical[0][:3])
            remarks.append(f"Identical images stay in one split. Sets of them: {len(identical):,}, such as {example}.")
    return Grouping(splits, groups, pd.Series(False, images.index), remarks, [])
