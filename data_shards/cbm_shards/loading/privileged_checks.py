"""Check each privileged column: is it related to annotators' disagreement, and does it give the label away?"""

import re
from typing import Any, TypedDict

import numpy as np
from numpy.typing import NDArray

from cbm_core.schema import Privileged, Schema
from cbm_shards.format.annotations import Annotations
from cbm_shards.hashed_rng import Indices, Reals

MOST_ROWS = 50_000  # only the first rows are checked. Packing has shuffled the images
PERMUTATIONS = 199
SIGNIFICANT = 0.01
TELLING = 0.3  # a value points to a class if it raises the class's rate this much of the way to certainty
# A column seems to give the label away if it reaches one of these shares.
MOST_VALUES = 0.9  # of rows whose value points to a class. Careless annotators alone do not reach it
MOST_VARIANCE = 0.8  # of a real label's variance that it explains
MOST_DISAGREEMENT = 0.4  # of the variance in disagreement that a two-valued column explains
SAYS_IF_RIGHT = re.compile(r"(label_?)?(is|was)?_?((in)?correct|wrong|mislabell?ed)_?(guess|label)?", re.IGNORECASE)


class DisagreementTest(TypedDict):
    """How a privileged column is related to the disagreement between an image's labels."""

    explained: float  # the share of the variance in disagreement that the column explains, beyond chance
    p_value: float  # from a permutation test
    related: bool  # whether the p-value is at most 0.01


class PrivilegedCheck(TypedDict):
    """What was found about one privileged column."""

    column: str  # its name
    disagreement: DisagreementTest | None  # None if no image has several annotations
    warning: str | None  # a message if the column seems to give the label away


def check_privileged(train: Annotations, schema: Schema) -> list[PrivilegedCheck]:
    """Return the findings for each privileged column of `schema`, from the `train` split's annotations."""
    rows = train.take(np.arange(np.searchsorted(train.first_row[:-1], MOST_ROWS)))
    sizes = np.diff(rows.first_row)
    owner = np.repeat(np.arange(len(sizes)), sizes)
    values = rows.privileged.T.astype(np.int64) + 1  # unknown is a value like any other
    relations = _test_disagreement(values, _row_disagreement(rows.label, owner, sizes), sizes[owner])
    return [
        {
            "column": column.name,
            "disagreement": relation,
            "warning": _leak_warning(column, codes, rows.strata, owner % 2 == 0, relation),
        }
        for column, codes, relation in zip(schema.privileged, values, relations, strict=True)
    ]


def _row_disagreement(label: NDArray[Any], owner: Indices, sizes: Indices) -> Reals:
    """Return for each row the share of its image's other labels that differ, or its distance from their mean."""
    if label.ndim == 2:  # the mean over the findings, in which unknown is a value like any other
        values = np.nan_to_num(label.T, nan=2).astype(np.int64)
        return np.asarray(np.mean([_row_disagreement(finding, owner, sizes) for finding in values], axis=0))
    others = np.maximum(sizes[owner] - 1, 1)
    if label.dtype.kind == "f":
        return np.asarray(np.abs(label - (np.bincount(owner, label)[owner] - label) / others))
    _, pair, alike = np.unique(owner * (int(label.max()) + 1) + label, return_inverse=True, return_counts=True)
    return np.asarray(1 - (alike[pair] - 1) / others)


def _test_disagreement(columns: Indices, disagreement: Reals, size: Indices) -> list[DisagreementTest | None]:
    """Test by permutation whether each of `columns`, (columns, rows), explains the rows' `disagreement`.

    `size` is the number of rows of each row's image. An image's rows are permuted as a block, since they agree or
    disagree together.
    """
    if not len(sizes := np.unique(size[size > 1])):
        return [None] * len(columns)
    blocks = [disagreement[size == count].reshape(-1, count) for count in sizes]
    columns = np.hstack([columns[:, size == count] for count in sizes])
    random = np.random.default_rng(0)

    def explained(parts: list[Reals]) -> list[float]:
        outcome = np.concatenate([part.ravel() for part in parts])
        outcome = outcome - outcome.mean()
        between = [(np.bincount(c, outcome) ** 2 / np.maximum(np.bincount(c), 1)).sum() for c in columns]
        return [part / max((outcome**2).sum(), 1e-12) for part in between]

    seen = explained(blocks)
    shuffles = ([random.permuted(random.permutation(b), axis=1) for b in blocks] for _ in range(PERMUTATIONS))
    by_chance = np.array([explained(shuffled) for shuffled in shuffles]).T
    p_values = [
        float(1 + (chance >= observed - 1e-12).sum()) / (1 + PERMUTATIONS)
        for observed, chance in zip(seen, by_chance, strict=True)
    ]
    return [
        {"explained": max(0.0, float(observed - chance.mean())), "p_value": p, "related": p <= SIGNIFICANT}
        for observed, chance, p in zip(seen, by_chance, p_values, strict=True)
    ]


def _leak_warning(
    column: Privileged,
    values: Indices,
    label: NDArray[Any],
    is_first_half: NDArray[np.bool_],
    relation: DisagreementTest | None,
) -> str | None:
    """Return a warning if a column's `values` seem to give the `label` away, or else None.

    Each half of the images is predicted from the other half.
    """
    halves = [(is_first_half, ~is_first_half), (~is_first_half, is_first_half)] if not is_first_half.all() else []
    if halves and label.dtype.kind == "f":
        share = np.mean([_explained_variance(values, label, *half) for half in halves])
        how = f"it alone explains {share:.0%} of the label's variance" if share >= MOST_VARIANCE else None
    elif halves:
        share = np.mean([_share_pointing_to_a_class(values, label.astype(np.int64), *half) for half in halves])
        how = "nearly every one of its values points to a class" if share >= MOST_VALUES else None
    else:
        how = None
    if how is None and column.width == 2:
        if relation and relation["related"] and relation["explained"] >= MOST_DISAGREEMENT:
            how = "its two values all but say whether a label is right"
        elif SAYS_IF_RIGHT.fullmatch(column.name):
            how = "by its name, it says whether the label is right"
    return how and (
        f"The privileged column {column.name} seems to give the label away: {how}. A tower would learn from it and "
        "not from the image. Leave it out when packing, or with privileged.columns."
    )


def _share_pointing_to_a_class(
    values: Indices, label: Indices, fitted: NDArray[np.bool_], scored: NDArray[np.bool_]
) -> float:
    """Return the share of the `scored` rows whose value makes one class much likelier, as the `fitted` rows show.

    Accuracy is not used, because the ids of a few annotators with favourite classes would already give a high one.
    """
    classes = int(label.max()) + 1
    width = int(values.max()) + 1
    base_rate = np.minimum(np.bincount(label) / len(label), 1 - 1e-9)
    pairs, counts = np.unique(values[fitted] * classes + label[fitted], return_counts=True)
    value, given = np.divmod(pairs, classes)
    lift = (counts / np.bincount(values[fitted])[value] - base_rate[given]) / (1 - base_rate[given])
    ranked = np.lexsort((-lift, value))
    best = ranked[np.unique(value[ranked], return_index=True)[1]]
    guess = np.full(width, -1)
    guess[value[best]] = given[best]

    rows = np.bincount(values[scored], minlength=width)
    right = np.bincount(values[scored], guess[values[scored]] == label[scored], width) / np.maximum(rows, 1)
    is_telling = (guess >= 0) & (right - base_rate[guess] >= TELLING * (1 - base_rate[guess]))
    if not is_telling[0]:
        rows[0] = 0  # rows with an unknown value count only if that value points to a class
    return float(rows[is_telling].sum() / max(rows.sum(), scored.sum() / 2))


def _explained_variance(values: Indices, label: Reals, fitted: NDArray[np.bool_], scored: NDArray[np.bool_]) -> float:
    """Return the R² on the `scored` rows of predicting `label` by each value's mean in the `fitted` rows."""
    centred = label - label.mean()
    width = int(values.max()) + 1
    counts = np.bincount(values[fitted], minlength=width)
    means = np.bincount(values[fitted], centred[fitted], width) / np.maximum(counts, 1)
    total = np.square(centred[scored]).sum()
    return float(1 - np.square(centred[scored] - means[values[scored]]).sum() / total) if total else 0.0
