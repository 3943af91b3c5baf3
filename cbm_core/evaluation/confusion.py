"""Confusion matrices for the label and for the concepts, and the classes that a model mostly misses."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from cbm_core.errors import short_list
from cbm_core.models.concepts import ConceptLayout
from cbm_core.schema import Concept

# For each true value: its `count` of rows, its `recall`, and how often each value was `predicted`.
Confusion = dict[str, dict[str, Any]]
MOST_CLASSES_NAMED = 6


def confusion_matrix(truth: Tensor, predicted: Tensor, names: Sequence[str]) -> Confusion:
    """Return a sparse confusion matrix: zeros are left out, and each row's most frequent prediction comes first.

    Args:
        truth: (rows,) The number of each row's true value.
        predicted: (rows,) The number of its predicted value.
        names: The name of each value.
    """
    cells, counts = (truth.long() * len(names) + predicted.long()).unique(return_counts=True)
    order = counts.argsort(descending=True, stable=True)
    predictions: dict[str, dict[str, int]] = {name: {} for name in names}
    for cell, count in zip(cells[order].tolist(), counts[order].tolist(), strict=True):
        true_value, predicted_value = divmod(cell, len(names))
        predictions[names[true_value]][names[predicted_value]] = count
    matrix: Confusion = {}
    for name, row in predictions.items():
        if total := sum(row.values()):
            matrix[name] = {"count": total, "recall": row.get(name, 0) / total, "predicted": row}
    return matrix


def concept_confusions(logits: Tensor, truth: Tensor, concepts: Sequence[Concept]) -> dict[str, Confusion]:
    """Return a confusion matrix, by name, for each binary or categorical concept that has a known value.

    Args:
        logits: (rows, units) The model's output for the concepts.
        truth: (rows, concepts) The true values, or NaN where they are unknown.
        concepts: The concepts, in the order of the columns.
    """
    predicted = ConceptLayout(concepts).likeliest(logits)
    matrices = {}
    for column, concept in enumerate(concepts):
        is_known = ~truth[:, column].isnan()
        if concept.kind != "real" and is_known.any():
            names = concept.categories or ("no", "yes")
            matrices[concept.name] = confusion_matrix(truth[is_known, column], predicted[is_known, column], names)
    return matrices


def missed_classes(matrix: Confusion) -> dict[str, tuple[int, int]]:
    """Return the classes of `matrix` with a recall under one half, the worst first, each with (right rows, rows)."""
    counts = {name: (row["predicted"].get(name, 0), row["count"]) for name, row in matrix.items()}

    def smoothed_recall(name: str) -> float:
        """Laplace's estimate, which ranks 2 of 25 as worse than 0 of 1."""
        right, total = counts[name]
        return float((right + 1) / (total + 2))

    missed = [name for name, (right, total) in counts.items() if 2 * right < total]
    return {name: counts[name] for name in sorted(missed, key=smoothed_recall)}


def describe_missed_classes(missed: Mapping[str, tuple[int, int]], split: str) -> str:
    """Return a sentence that names the classes that are `missed` on `split`, or "" if there are none."""
    if not missed:
        return ""
    entries = (f"{name} ({right:,} of {total:,} right)" for name, (right, total) in missed.items())
    classes = "this class" if len(missed) == 1 else f"these {len(missed):,} classes"
    return f"On {split}, the model misses most images of {classes}: {short_list(entries, MOST_CLASSES_NAMED)}."
