"""Warns if a model is no better than giving the same answer for every image."""

from collections.abc import Mapping

import numpy as np

from cbm_core.events import Emit, Notice
from cbm_shards.format.dataset import Dataset


def warn_if_no_better_than_constant(dataset: Dataset, split: str, metrics: Mapping[str, float], emit: Emit) -> None:
    """Compare a model's `metrics` on a `split` of `dataset` with that split's commonest class, or its mean label."""
    labels = dataset.samples(split).annotations.label
    if labels.ndim == 2:
        if metrics.get("auc", 1) <= 0.5:
            emit(
                Notice(
                    f"The model is no better than chance. On {split}, its AUC is {metrics['auc']:.3f}.", warning=True
                )
            )
        return
    if len(labels) != metrics.get("count") or labels.min() == labels.max():  # some rows were left out, or all are alike
        return
    start = f"The model is no better than a constant. On {split},"
    advice = "Check the labels, or add images."
    if metrics.get("rmse", 0) >= (spread := labels.std(dtype=np.float64)) and "rmse" in metrics:
        emit(
            Notice(f"{start} its RMSE is {metrics['rmse']:.3g}, and the mean's is {spread:.3g}. {advice}", warning=True)
        )
    elif "accuracy" in metrics:
        counts = np.bincount(labels)
        if round(metrics["accuracy"] * len(labels)) <= counts.max():
            commonest = dataset.schema.label.classes[counts.argmax()]
            figures = f"{metrics['accuracy']:.1%}, and always saying {commonest} gives {counts.max() / len(labels):.1%}"
            emit(Notice(f"{start} its accuracy is {figures}. {advice}", warning=True))
