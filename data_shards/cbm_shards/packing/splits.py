"""Seeded, stratified splits that never divide an image's rows or a group."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from cbm_core.errors import UserError
from cbm_shards.format.manifest import SPLITS
from cbm_shards.hashed_rng import uniform

REGRESSION_STRATA = 10


def draw_splits(units: pd.Series, labels: pd.Series, held_out: Mapping[str, float], seed: int) -> pd.Series:
    """A split for each row. Rows of one unit stay together, and the fractions are of rows.

    Units are dealt stratum by stratum, in seeded order, each to the split that is furthest behind its
    share. So the totals are nearly exact, and even classes too small for a share are spread fairly.
    """
    if not (all(part >= 0 for part in held_out.values()) and sum(held_out.values()) < 1):
        stated = " and ".join(f"--{name}-fraction {part}" for name, part in held_out.items())
        raise UserError(f"{stated}: fractions must be at least 0, and add up to less than 1.")
    shares = {"train": 1 - sum(held_out.values()), **{name: part for name, part in held_out.items() if part}}
    unit = pd.factorize(units.astype(str), sort=True)[0]
    sizes = np.bincount(unit)
    strata = _commonest_stratum(unit, labels)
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
            raise UserError(
                f"{len(sizes):,} images or groups in {len(np.unique(strata)):,} classes are too few to draw "
                f"a {name} split. Raise --{name}-fraction, set it to 0, or add data."
            )
    return pd.Series(pd.Categorical.from_codes(dealt[unit], SPLITS), index=units.index)


def _commonest_stratum(unit: np.ndarray, labels: pd.Series) -> np.ndarray:
    if isinstance(labels.dtype, pd.CategoricalDtype):
        stratum = pd.factorize(labels.astype(str), sort=True)[0]
    else:
        bins = min(REGRESSION_STRATA, max(1, (unit.max() + 1) // 10))
        stratum = np.searchsorted(np.quantile(labels, np.arange(1, bins) / bins), labels)
    width = stratum.max() + 1
    pairs, counts = np.unique(unit * width + stratum, return_counts=True)
    ranked = pairs[np.lexsort((-counts, pairs // width))]
    commonest: np.ndarray = ranked[np.unique(ranked // width, return_index=True)[1]] % width
    return commonest


draw_stable_splits = draw_splits
