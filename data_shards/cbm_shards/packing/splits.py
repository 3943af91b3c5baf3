"""Draws seeded, stratified splits that never divide an image's rows or a group.

A unit is what stays together: an image or a group. A stratum is a class, or a range of real labels.
"""

import zlib
from collections.abc import Iterable, Mapping

import numpy as np
import pandas as pd

from cbm_core.errors import UserError
from cbm_shards.format.manifest import SPLITS
from cbm_shards.hashed_rng import Reals, uniform

REGRESSION_STRATA = 10
# A class's part of a split is exact if it has up to EXACT_UP_TO units. Beyond those, it may be off by the share LEEWAY.
EXACT_UP_TO = 30
LEEWAY = 0.25


class TooFewToSplit(UserError):
    """There are so few images or groups that a split would be empty."""


def draw_stable_splits(units: pd.Series, labels: pd.Series, held_out: Mapping[str, float], seed: int) -> pd.Series:
    """Draw a split for each row, so that few rows move when others are added, removed or relabelled.

    A hash of each unit's name and `seed` puts a class's units in order: test first, then val, then train. With the
    default shares, a class of up to 150 units is cut at its exact shares, so a new unit moves at most one other over
    each border. A larger class is cut nearer to fixed hash values, and from about 1,000 units on usually none moves.
    Every class keeps at least one unit for training.

    Args:
        units: The name of each row's image or group.
        labels: Each row's class or real label.
        held_out: The share of the rows for "val" and for "test".
        seed: The seed of the hash.

    Returns:
        Each row's split.

    Raises:
        TooFewToSplit: If a split with a share above 0 would be empty.
    """
    _check_fractions(held_out)
    shares = {name: held_out[name] for name in ("test", "val") if held_out.get(name)}
    unit, names = pd.factorize(units.astype(str), sort=True)
    sizes = np.bincount(unit)
    strata, stratum_names = _stratum_of_units(unit, labels)
    places = _hash_names("split", seed, names)
    roundings = _hash_names("rounding", seed, stratum_names) - 0.5  # so that small classes do not all round alike
    # A group that would fill a held-out split by itself goes last.
    places += sizes > max(2 * np.median(sizes), max(shares.values(), default=0) * sizes.sum())
    order = np.lexsort((places, strata))
    assigned = np.zeros(len(sizes), np.int8)
    for members in np.split(order, np.flatnonzero(np.diff(strata[order])) + 1):
        # The rows that come before each of this stratum's units, divided by the mean size of a unit.
        before = (np.cumsum(sizes[members]) - sizes[members]) / sizes[members].mean()
        start = 0
        border = surplus = 0.0
        for name, share in shares.items():
            border += share
            exact = border * len(members) + roundings[strata[members[0]]] + surplus
            leeway = LEEWAY * max(0, min(share, 1 - border) * len(members) - EXACT_UP_TO)
            fewest, nearest, most = (np.abs(before - exact - step).argmin() for step in (-leeway, 0, leeway))
            end = max(start, np.clip((places[members] < border).sum(), fewest, most))
            assigned[members[start:end]] = SPLITS.index(name)
            start = end
            surplus = before[end] - before[nearest]  # val keeps its share, however many test took
    for name in shares:
        if not (assigned == SPLITS.index(name)).any():  # every class is too small to have a share
            is_spare = (assigned == 0) & (np.bincount(strata, assigned == 0)[strata] > 1)
            if not is_spare.any():
                is_spare = (assigned > 0) & (np.bincount(assigned)[assigned] > 1)
            if not len(spare := np.flatnonzero(is_spare)):
                raise _too_few_error(strata, name)
            assigned[spare[places[spare].argmin()]] = SPLITS.index(name)
    return pd.Series(pd.Categorical.from_codes(assigned[unit], SPLITS), index=units.index)


def _hash_names(purpose: str, seed: int, names: Iterable[str]) -> Reals:
    """Return a number from 0 to 1 for each name, which depends only on the name, `purpose` and `seed`."""
    return uniform(purpose, seed, [zlib.crc32(name.encode()) for name in names])


def draw_splits(units: pd.Series, labels: pd.Series, held_out: Mapping[str, float], seed: int) -> pd.Series:
    """Draw a split for each row, with nearly exact shares. Use it for published data sets, which never grow.

    The units are taken stratum by stratum, in seeded order. Each goes to the split that is furthest below its share.

    Args:
        units: The name of each row's image or group.
        labels: Each row's class or real label.
        held_out: The share of the rows for "val" and for "test".
        seed: The seed of the order.

    Returns:
        Each row's split.

    Raises:
        TooFewToSplit: If a split with a share above 0 would be empty.
    """
    _check_fractions(held_out)
    shares = {"train": 1 - sum(held_out.values()), **{name: share for name, share in held_out.items() if share}}
    unit = pd.factorize(units.astype(str), sort=True)[0]
    sizes = np.bincount(unit)
    strata, _ = _stratum_of_units(unit, labels)
    order = np.lexsort((uniform("split", seed, np.arange(len(sizes))), strata))

    behind = dict.fromkeys(shares, 0.0)
    assigned = np.empty(len(sizes), np.int8)
    previous = None
    for position, size, stratum in zip(order.tolist(), sizes[order].tolist(), strata[order].tolist(), strict=True):
        for name, share in shares.items():
            behind[name] += share * size
        # A stratum's first unit trains, so that no class is only ever tested.
        chosen = "train" if stratum != previous else max(behind, key=behind.__getitem__)
        behind[chosen] -= size
        assigned[position] = SPLITS.index(chosen)
        previous = stratum

    for name in shares:
        if not (assigned == SPLITS.index(name)).any():
            raise _too_few_error(strata, name)
    return pd.Series(pd.Categorical.from_codes(assigned[unit], SPLITS), index=units.index)


def _check_fractions(held_out: Mapping[str, float]) -> None:
    """Raise unless the shares are at least 0 and leave something for training."""
    if not (all(share >= 0 for share in held_out.values()) and sum(held_out.values()) < 1):
        stated = " and ".join(f"--{name}-fraction {share}" for name, share in held_out.items())
        raise UserError(f"{stated}: fractions must be at least 0, and add up to less than 1.")


def _too_few_error(strata: np.ndarray, split: str) -> TooFewToSplit:
    return TooFewToSplit(
        f"{len(strata):,} images or groups in {len(np.unique(strata)):,} classes are too few to draw "
        f"a {split} split. Raise --{split}-fraction, set it to 0, or add data."
    )


def _stratum_of_units(unit: np.ndarray, labels: pd.Series) -> tuple[np.ndarray, list[str]]:
    """Return the number of the most common stratum among each unit's rows, and the names of the strata."""
    if isinstance(labels.dtype, pd.CategoricalDtype):
        stratum, names = pd.factorize(labels.astype(str), sort=True)
    else:
        bins = min(REGRESSION_STRATA, max(1, (unit.max() + 1) // 10))
        stratum = np.searchsorted(np.quantile(labels, np.arange(1, bins) / bins), labels)
        names = pd.RangeIndex(bins).astype(str)
    width = stratum.max() + 1
    pairs, counts = np.unique(unit * width + stratum, return_counts=True)
    ranked = pairs[np.lexsort((-counts, pairs // width))]
    commonest: np.ndarray = ranked[np.unique(ranked // width, return_index=True)[1]] % width
    return commonest, list(names)
