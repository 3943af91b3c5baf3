"""Marks the random sample in an audit's tables, and reads a person's verdicts back.

The sample depends only on the data set, so any audit of that data can use the same review. A parameter `rows` is the
table of labels or of concepts in `AuditTables`.
"""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from cbm_core.events import Emit
from cbm_core.label_noise.spot_check import NO_VERDICT, SAMPLE_SIZE, ReviewItems, priority_sampling_keys
from cbm_jobs.label_noise.cleaned_layers import EditedSplit
from cbm_jobs.label_noise.output_files import REVIEWED
from cbm_jobs.label_noise.returned_rows import check_reviews_agree, read_verdicts
from cbm_jobs.label_noise.returned_tables import ReturnedTable
from cbm_shards.format.dataset import Dataset
from cbm_shards.tables.table_files import TableFile


def read_review(file: TableFile, dataset: Dataset, emit: Emit) -> pd.DataFrame:
    """Read a person's verdicts from a table.

    Args:
        file: A table with the columns `image` and `reviewed`.
        dataset: The data set that the table must fit.
        emit: Receives warnings about how the file was read.

    Returns:
        The rows that have a verdict, as `read_verdicts` gives them.
    """
    table = ReturnedTable(file, [REVIEWED], dataset, emit)
    return read_verdicts(table, {name: EditedSplit(dataset, name, None) for name in dataset.manifest.splits})


def with_verdicts(rows: pd.DataFrame | None, reviews: Sequence[pd.DataFrame]) -> pd.DataFrame | None:
    """Add the column `verdict` to `rows`, from the `reviews` that `read_review` gave. It is NaN where there is none."""
    if rows is None or not reviews:
        return rows
    verdicts = pd.concat(reviews, ignore_index=True)
    check_reviews_agree(verdicts)
    keys = item_columns(rows)
    verdicts = verdicts[verdicts["concept"].notna() == ("concept" in rows)].drop_duplicates(keys)
    joined = rows[keys].astype(object).merge(verdicts[[*keys, "verdict"]].astype(object), how="left", on=keys)
    return rows.assign(verdict=joined["verdict"].to_numpy())


def sample_numbers(rows: pd.DataFrame) -> pd.Series:
    """Return the column `spot_check` for `rows`: 1 to 100 in one row of each sampled item, and missing elsewhere."""
    unsettled = rows[~rows["is_settled"]]
    _, first_row, answer_counts = _number_items(unsettled)
    keys = priority_sampling_keys(unsettled["random"].to_numpy()[first_row], answer_counts)
    sample = np.argsort(keys, kind="stable")[:SAMPLE_SIZE]
    return pd.Series(np.arange(1, len(sample) + 1), unsettled.index[first_row[sample]], "Int64").reindex(rows.index)


def reviewed_items(rows: pd.DataFrame, given: str) -> ReviewItems | None:
    """Arrange `rows` by item, in the form from which the number of wrong answers is estimated.

    `given` names the column of the answers. Rows that an earlier cleaning has settled are left out. The result is None
    if no other row has a verdict.
    """
    if "verdict" not in rows:
        return None
    rows = rows[~rows["is_settled"]]
    if rows["verdict"].isna().all():
        return None
    item_of_row, first_row, answer_counts = _number_items(rows)
    # Each value that was given for an item is one outcome. They are numbered from 1.
    outcomes = (
        rows.assign(item=item_of_row, is_confirmed=rows[given].astype(object) == rows["verdict"])
        .groupby(["item", given], observed=True)
        .agg(votes=("score", "size"), score=("score", "first"), is_confirmed=("is_confirmed", "first"))
    )
    item = outcomes.index.get_level_values("item").to_numpy()
    outcome = outcomes.groupby("item").cumcount().to_numpy() + 1
    score = outcomes["score"].to_numpy(np.float64)

    votes = np.zeros((len(answer_counts), outcome.max() + 1), np.int64)
    votes[item, outcome] = outcomes["votes"]
    probabilities = np.zeros(votes.shape)
    probabilities[item, outcome] = 1 - score
    probabilities[:, 0] = np.bincount(item, score) - (np.bincount(item) - 1)  # one minus the sum of the others
    # Outcome 0 is that nobody was right. It covers a verdict that no answer gave, and `drop`.
    verdict = np.where(rows["verdict"].iloc[first_row].isna(), NO_VERDICT, 0)
    is_confirmed = outcomes["is_confirmed"].to_numpy(np.bool_)
    verdict[item[is_confirmed]] = outcome[is_confirmed]
    return ReviewItems(
        probabilities, votes, priority_sampling_keys(rows["random"].to_numpy()[first_row], answer_counts), verdict
    )


def item_columns(rows: pd.DataFrame) -> list[str]:
    """Return the names of the columns of `rows` that together identify an item."""
    return ["image", "concept"] if "concept" in rows else ["image"]


def _number_items(rows: pd.DataFrame) -> tuple[NDArray[np.int64], NDArray[np.int64], NDArray[np.int64]]:
    """Return the number of each row's item, the position of each item's first row, and each item's count of rows."""
    item = rows.groupby(item_columns(rows), observed=True).ngroup().to_numpy()
    _, first_row, counts = np.unique(item, return_index=True, return_counts=True)
    return item, first_row, counts
