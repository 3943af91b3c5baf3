"""Which classes, and which values of a concept, are taken for which."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cbm_core.models.concepts import ConceptLayout
from cbm_core.schema import Concept

Confusion = dict[str, dict[str, Any]]


def confusion(truth: Tensor, predicted: Tensor, names: Sequence[str]) -> Confusion:
    """For each true value its rows, its recall and what it was taken for. Zeros are left out, to save room."""
    cells, counts = (truth.long() * len(names) + predicted.long()).unique(return_counts=True)
    order, taken_for = (
        counts.argsort(descending=True, stable=True),
        dict[str, dict[str, int]]({name: {} for name in names}),
    )
    for cell, count in zip(cells[order].tolist(), counts[order].tolist(), strict=True):
        taken_for[names[cell // len(names)]][names[cell % len(names)]] = count
    return {
        name: {"count": (count := sum(own.values())), "recall": own.get(name, 0) / count, "predicted": own}
        for name, own in taken_for.items()
        if own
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
