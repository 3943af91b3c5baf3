"""Seeded, stratified splits that never divide an image's rows or a group."""

import zlib
from collections.abc import Iterable, Mapping

import numpy as np
import pandas as pd

from cbm_core.errors import UserError
from cbm_shards.format.manifest import SPLITS
from cbm_shards.hashed_rng import Reals, uniform

REGRESSION_STRATA = 10
# A class's part of a split is exact up to this many units. It may differ by a quarter of the units beyond those.
EXACT_UP_TO, LEEWAY = 30, 0.25


class TooFewToSplit(UserError):
    """A split would be empty."""


def draw_stable_splits(units: pd.Series, labels: pd.Series, held_out: Mapping[str, float], seed: int) -> pd.Series:
    """A split for each row, which seldom changes when other rows are added, removed or relabelled.

    `units` names each row's image or group, and `held_out` gives the shares of the rows for val and test.
    A hash of a unit's name and `seed` gives it a place from 0 to 1: test comes first, then val, then train.
    A small class is cut at its shares, so a new unit moves at most one old one over each border. A large class is
    cut at fixed places, so it moves none. A class's last unit always trains.
    """
    _check_fractions(held_out)
    shares = {name: held_out[name] for name in ("test", "val") if held_out.get(name)}
    unit, names = pd.factorize(units.astype(str), sort=True)
    sizes, (strata, stratum_names) = np.bincount(unit), _commonest_stratum(unit, labels)
    places, roundings = _hashed("split", seed, names), _hashed("rounding", seed, stratum_names) - 0.5
    # A group that would fill a held-out split by itself goes last.
    places += sizes > max(2 * np.median(sizes), max(shares.values(), default=0) * sizes.sum())
    order = np.lexsort((places, strata))
    dealt = np.zeros(len(sizes), np.int8)
    for members in np.split(order, np.flatnonzero(np.diff(strata[order])) + 1):
        before = (np.cumsum(sizes[members]) - sizes[members]) / sizes[members].mean()  # in units of the mean size
        start, border, surplus = 0, 0.0, 0.0
        for name, share in shares.items():
            border += share
            exact = border * len(members) + roundings[strata[members[0]]] + surplus
            leeway = LEEWAY * max(0, min(share, 1 - border) * len(members) - EXACT_UP_TO)
            fewest, nearest, most = (np.abs(before - exact - step).argmin() for step in (-leeway, 0, leeway))
            end = max(start, np.clip((places[members] < border).sum(), fewest, most))
            dealt[members[start:end]] = SPLITS.index(name)
            start, surplus = end, before[end] - before[nearest]  # val keeps its share, however many test took
    for name in shares:
        if not (dealt == SPLITS.index(name)).any():  # every class is too small to have a share
            is_spare = (dealt == 0) & (np.bincount(strata, dealt == 0)[strata] > 1)
            if not is_spare.any():
                is_spare = (dealt > 0) & (np.bincount(dealt)[dealt] > 1)
            if not len(spare := np.flatnonzero(is_spare)):
                raise _too_few(strata, name)
            dealt[spare[places[spare].argmin()]] = SPLITS.index(name)
    return pd.Series(pd.Categorical.from_codes(dealt[unit], SPLITS), index=units.index)


def _hashed(purpose: str, seed: int, names: Iterable[str]) -> Reals:
    return uniform(purpose, seed, [zlib.crc32(name.encode()) for name in names])


def draw_splits(units: pd.Series, labels: pd.Series, held_out: Mapping[str, float], seed: int) -> pd.Series:
    """A split for each row, with nearly exact shares. It is for published data sets, to which no image is added.

    The parameters are those of `draw_stable_splits`. Units are dealt stratum by stratum, in seeded order,
    each to the split that is furthest behind its share.
    """
    _check_fractions(held_out)
    shares = {"train": 1 - sum(held_out.values()), **{name: part for name, part in held_out.items() if part}}
    unit = pd.factorize(units.astype(str), sort=True)[0]
    sizes = np.bincount(unit)
    strata, _ = _commonest_stratum(unit, labels)
    order = np.lexsort((uniform("split", seed, np.arange(len(sizes))), strata))

    behind = dict.fromkeys(shares, 0.0)
    dealt = np.empty(len(sizes), np.int8)
    previous = None
    for position, size, stratum in zip(order.tolist(), sizes[order].tolist(), strata[order].tolist(), strict=True):
        for name, part in shares.items():
            behind[name] += part * size
        # A stratum's first unit trains, so that no class is only ever tested.
        chosen = "train" if stratum != previous else max(behind, key=behind.__getitem__)
        behind[chosen] -= size
        dealt[position], previous = SPLITS.index(chosen), stratum

    for name in shares:
        if not (dealt == SPLITS.index(name)).any():
            raise _too_few(strata, name)
    return pd.Series(pd.Categorical.from_codes(dealt[unit], SPLITS), index=units.index)


def _check_fractions(held_out: Mapping[str, float]) -> None:
    if not (all(part >= 0 for part in held_out.values()) and sum(held_out.values()) < 1):
        stated = " and ".join(f"--{name}-fraction {part}" for name, part in held_out.items())
        raise UserError(f"{stated}: fractions must be at least 0, and add up to less than 1.")


def _too_few(strata: np.ndarray, split: str) -> TooFewToSplit:
    return TooFewToSplit(
        f"{len(strata):,} images or groups in {len(np.unique(strata)):,} classes are too few to draw "
        f"a {split} split. Raise --{split}-fraction, set it to 0, or add data."
    )


def _commonest_stratum(unit: np.ndarray, labels: pd.Series) -> tuple[np.ndarray, list[str]]:
    """Each unit's class or range of labels, as a position in the list of their names."""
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
