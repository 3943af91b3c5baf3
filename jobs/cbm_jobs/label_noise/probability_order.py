"""Refuses probabilities whose rows or columns are matched by their order, if that order is visibly wrong."""

from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from cbm_core.errors import UserError
from cbm_core.models.label_kinds import label_probabilities
from cbm_jobs.label_noise.outside_labels import OutsideLabels
from cbm_shards.format.dataset import Dataset
from cbm_shards.tables.table_files import TextTable

MOST_ROWS = 10_000
FEWEST_CASES = 10  # of a class or a finding, for its correlations to count
CLEAR_CORRELATION = 0.3
TIMES_BETTER = 3  # a column must fit another class this many times better than its own


def check_same_row_order(labels: OutsideLabels, others: TextTable | None, given: Any) -> None:
    """Raise a `UserError` if the probabilities share an index or a column with the labels, in another order.

    Args:
        labels: The labels.
        others: The columns beside the probabilities, if those are a table.
        given: The probabilities as the user gave them.
    """
    index = labels.pandas_index
    if isinstance(given, pd.DataFrame) and index is not None and _is_reordered(index, given.index):
        raise UserError(
            "The labels and the probabilities have the same index in another order. "
            "Give probabilities.loc[labels.index], or an array if its rows are in the order of the labels."
        )
    if others is None or labels.table is None:
        return
    shared = [header for header in others.headers if header and header in labels.table.headers]
    for header in sorted(shared, key=lambda header: -others.column(header).nunique()):
        if _is_reordered(labels.table.column(header), others.column(header)):
            raise UserError(
                f"The labels and the probabilities have the column {header} in another order. "
                f"If it names the images, add --image {header!r}. Otherwise sort both tables alike."
            )


def _is_reordered(first: pd.Index | pd.Series, second: pd.Index | pd.Series) -> bool:
    """Return True if the two have the same values in different orders."""
    ours, theirs = list(map(str, first)), list(map(str, second))
    return ours != theirs and sorted(ours) == sorted(theirs)


def check_column_order(dataset: Dataset, split: str, logits: Tensor) -> None:
    """Raise a `UserError` if a class is clearly predicted by another's column of `logits`, and not by its own.

    `logits` is (images, classes) for this `split` of `dataset`. The classes may be findings.
    """
    label = dataset.schema.label
    rows = dataset.samples(split).annotations
    step = 1 + len(rows.label) // MOST_ROWS
    given = rows.label[::step]
    is_yes = given == 1 if label.findings else given[:, None] == np.arange(label.width)
    p = label_probabilities(label, logits[np.array(rows.images[::step])]).numpy()
    correlation = _standardised(is_yes.astype(np.float32)).T @ _standardised(p) / len(p)  # (classes, columns)
    in_place, best = correlation.diagonal(), correlation.argmax(1)
    is_misplaced = correlation.max(1) > np.maximum(
        CLEAR_CORRELATION, TIMES_BETTER * np.maximum(in_place, in_place[best])
    )
    if len(misplaced := np.flatnonzero(is_misplaced & (is_yes.sum(0) >= FEWEST_CASES))):
        name, other = label.names[misplaced[0]], label.names[best[misplaced[0]]]
        raise UserError(
            f"The array's columns seem to be in another order: the one that was taken for {other} predicts {name}. "
            f"Give a table whose headers are the {label.kind_in_words}."
        )


def _standardised(columns: np.ndarray) -> np.ndarray:
    return np.asarray((columns - columns.mean(0)) / (columns.std(0) + 1e-12))
