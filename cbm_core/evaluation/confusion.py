"""Which classes, and which values of a concept, are taken for which."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from cbm_core.errors import some
from cbm_core.models.concepts import ConceptLayout
from cbm_core.schema import Concept

Confusion = dict[str, dict[str, Any]]
MOST_CLASSES_NAMED = 6


def confusion(truth: Tensor, predicted: Tensor, names: Sequence[str]) -> Confusion:
    """For each true value its rows, its recall and what it was taken for. Zeros are left out, to save room."""
    cells, counts = (truth.long() * len(names) + predicted.long()).unique(return_counts=True)
    order = counts.argsort(descending=True, stable=True)
    taken_for: dict[str, dict[str, int]] = {name: {} for name in names}
    for cell, count in zip(cells[order].tolist(), counts[order].tolist(), strict=True):
        taken_for[names[cell // len(names)]][names[cell % len(names)]] = count
    return {
        name: {"count": (count := sum(row.values())), "recall": row.get(name, 0) / count, "predicted": row}
        for name, row in taken_for.items()
        if row
    }


def concept_confusions(logits: Tensor, truth: Tensor, concepts: Sequence[Concept]) -> dict[str, Confusion]:
    predicted, is_known = ConceptLayout(concepts).likeliest(logits), ~torch.isnan(truth)
    return {
        concept.name: confusion(
            truth[is_known[:, j], j], predicted[is_known[:, j], j], concept.categories or ("no", "yes")
        )
        for j, concept in enumerate(concepts)
        if concept.kind != "real" and is_known[:, j].any()
    }


def missed_classes(matrix: Confusion) -> dict[str, tuple[int, int]]:
    """The classes whose recall is under one half, each with its right rows and all its rows. The worst come first."""
    counts = {name: (row["predicted"].get(name, 0), row["count"]) for name, row in matrix.items()}
    missed = [(name, (right, count)) for name, (right, count) in counts.items() if 2 * right < count]
    # Laplace's estimate of the recall puts 2 of 25 before 0 of 1.
    return dict(sorted(missed, key=lambda item: (item[1][0] + 1) / (item[1][1] + 2)))


def missed_sentence(missed: Mapping[str, tuple[int, int]], split: str) -> str:
    """Names the result of `missed_classes` on a split. Empty if there are none."""
    if not missed:
        return ""
    names = some(
        (f"{name} ({right:,} of {count:,} right)" for name, (right, count) in missed.items()), MOST_CLASSES_NAMED
    )
    classes = "this class" if len(missed) == 1 else f"these {len(missed):,} classes"
    return f"On {split}, the model misses most images of {classes}: {names}."
