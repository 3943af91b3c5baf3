"""What the training rows say of each privileged column: does it track disagreement, or give the label away?"""

import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cbm_core.schema import Privileged, Schema
from cbm_shards.format.annotations import Annotations
from cbm_shards.hashed_rng import Indices, Reals

MOST_ROWS = 50_000  # of the first images, which packing drew at random
PERMUTATIONS = 199
SIGNIFICANT = 0.01
TELLING = 0.3  # of the way from a class's base rate to certainty
MOST_VALUES = 0.9  # even where most annotators are careless, the rest point to no class
MOST_VARIANCE = 0.8
MOST_DISAGREEMENT = 0.4
SAYS_IF_RIGHT = re.compile(r"(label_?)?(is|was)?_?((in)?correct|wrong|mislabell?ed)_?(guess|label)?", re.IGNORECASE)


def check_privileged(train: Annotations, schema: Schema) -> list[dict[str, Any]]:
    """`disagreement` is None where no image has several annotations, and `warning` where there is no cause."""
    rows = train.take(np.arange(np.searchsorted(train.first_row[:-1], MOST_ROWS)))
    sizes = np.diff(rows.first_row)
    owner = np.repeat(np.arange(len(sizes)), sizes)
    values = rows.privileged.T.astype(np.int64) + 1  # unknown is a value like any other
    relations = _relations(values, _dissent(rows.label, owner, sizes), sizes[owner])
    return [
        {
            "column": column.name,
            "disagreement": relation,
            "warning": _leak(column, own, rows.label, owner % 2 == 0, relation),
        }
        for column, own, relation in zip(schema.privileged, values, relations, strict=True)
    ]


def _dissent(label: NDArray[Any], owner: Indices, sizes: Indices) -> Reals:
    """For each row, the share of its image's other labels that differ, or its distance from their mean."""
    others = np.maximum(sizes[owner] - 1, 1)
    if label.dtype.kind == "f":
        return np.asarray(np.abs(label - (np.bincount(owner, label)[owner] - label) / others))
    _, pair, alike = np.unique(owner * (int(label.max()) + 1) + label, return_inverse=True, return_counts=True)
    return np.asarray(1 - (alike[pair] - 1) / others)


def _relations(columns: Indices, dissent: Reals, size: Indices) -> list[dict[str, Any] | None]:
    """A permutation test. An image's rows move together, since they agree or disagree together."""
    if not len(sizes := np.unique(size[size > 1])):
        return [None] * len(columns)
    blocks = [dissent[size == count].reshape(-1, count) for count in sizes]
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
        float(1 + (chance >= own - 1e-12).sum()) / (1 + PERMUTATIONS)
        for own, chance in zip(seen, by_chance, strict=True)
    ]
    return [
        {"explained": max(0.0, float(own - chance.mean())), "p_value": p, "related": p <= SIGNIFICANT}
        for own, chance, p in zip(seen, by_chance, p_values, strict=True)
    ]


def _leak(
    column: Privileged,
    values: Indices,
    label: NDArray[Any],
    is_first_half: NDArray[np.bool_],
    relation: dict[str, Any] | None,
) -> str | None:
    halves = [(is_first_half, ~is_first_half), (~is_first_half, is_first_half)] if not is_first_half.all() else []
    if halves and label.dtype.kind == "f":
        share = np.mean([_variance_told(values, label, *half) for half in halves])
        how = f"it alone explains {share:.0%} of the label's variance" if share >= MOST_VARIANCE else None
    elif halves:
        share = np.mean([_share_telling(values, label.astype(np.int64), *half) for half in halves])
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


def _share_telling(values: Indices, label: Indices, fitted: NDArray[np.bool_], scored: NDArray[np.bool_]) -> float:
    """The share of held-out rows whose value makes one class much likelier.

    Accuracy would not do. Annotators with favourite classes predict the label well too, but the others do not.
    """
    classes, width = int(label.max()) + 1, int(values.max()) + 1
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
    rows[0] *= is_telling[0]  # unknown values do not make up for known ones that tell
    return float(rows[is_telling].sum() / max(rows.sum(), scored.sum() / 2))


def _variance_told(values: Indices, label: Reals, fitted: NDArray[np.bool_], scored: NDArray[np.bool_]) -> float:
    centred, width = label - label.mean(), int(values.max()) + 1
    means = np.bincount(values[fitted], centred[fitted], width) / np.maximum(
        np.bincount(values[fitted], None, width), 1
    )
    total = np.square(centred[scored]).sum()
    return float(1 - np.square(centred[scored] - means[values[scored]]).sum() / total) if total else 0.0
