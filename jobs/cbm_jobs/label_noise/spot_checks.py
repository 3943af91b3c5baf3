"""Marks the random sample in an audit's tables, and reads a person's verdicts back.

The sample depends only on the data set, so any audit of it can use the same review.
"""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from cbm_core.events import Emit
from cbm_core.label_noise.spot_check import NO_VERDICT, SAMPLE_SIZE, Items, draws
from cbm_jobs.label_noise.cleaned_layers import EditedSplit
from cbm_jobs.label_noise.output_files import REVIEWED
from cbm_jobs.label_noise.returned_rows import RowReader, check_reviews_agree
from cbm_jobs.label_noise.returned_tables import ReturnedTable, TableFile
from cbm_shards.format.dataset import Dataset


def read_review(file: TableFile, dataset: Dataset, emit: Emit) -> pd.DataFrame:
    """The rows that have a verdict, as `RowReader.review` gives them."""
    table = ReturnedTable(file, [REVIEWED], dataset, emit)
    splits = {name: EditedSplit(dataset, name, None) for name in dataset.manifest.splits}
    return RowReader(dataset, splits).review(table)


def with_verdicts(rows: pd.DataFrame | None, reviews: Sequence[pd.DataFrame]) -> pd.DataFrame | None:
    """Add the column `verdict` to the labels' or the concepts' table. It is missing where nobody gave one."""
    if rows is None or not reviews:
        return rows
    verdicts = pd.concat(reviews, ignore_index=True)
    check_reviews_agree(verdicts)
    keys = _item_keys(rows)
    verdicts = verdicts[verdicts["concept"].notna() == ("concept" in rows)].drop_duplicates(keys)
    found = rows[keys].astype(object).merge(verdicts[[*keys, "verdict"]].astype(object), how="left", on=keys)
    return rows.assign(verdict=found["verdict"].to_numpy())


def sample_numbers(rows: pd.DataFrame) -> pd.Series:
    """From 1 to 100 in one row of each item of the random sample, and missing elsewhere."""
    unsettled = rows[~rows["is_settled"]]
    _, first_row, answers = _numbered_items(unsettled)
    sample = np.argsort(draws(unsettled["random"].to_numpy()[first_row], answers), kind="stable")[:SAMPLE_SIZE]
    return pd.Series(np.arange(1, len(sample) + 1), unsettled.index[first_row[sample]], "Int64").reindex(rows.index)


def reviewed_items(rows: pd.DataFrame, given: str) -> Items | None:
    """The rows that no earlier cleaning settled, item by item. None if there is no verdict on any of them."""
    if "verdict" not in rows or (rows := rows[~rows["is_settled"]])["verdict"].isna().all():
        return None
    item, first_row, answers = _numbered_items(rows)
    is_confirmed = rows[given].astype(object) == rows["verdict"]
    values = (
        rows.assign(item=item, is_confirmed=is_confirmed)
        .groupby(["item", given], observed=True)
        .agg(votes=("score", "size"), score=("score", "first"), is_confirmed=("is_confirmed", "first"))
    )
    item, outcome = values.index.get_level_values("item").to_numpy(), values.groupby("item").cumcount().to_numpy() + 1
    votes, score = np.zeros((len(answers), outcome.max() + 1), np.int64), values["score"].to_numpy(np.float64)
    votes[item, outcome] = values["votes"]
    chances = np.zeros(votes.shape)
    chances[item, outcome] = 1 - score
    chances[:, 0] = np.bincount(item, score) - (np.bincount(item) - 1)
    # A verdict that no answer gave, or `drop`, is outcome 0.
    verdict = np.where(rows["verdict"].iloc[first_row].isna(), NO_VERDICT, 0)
    confirmed = values["is_confirmed"].to_numpy(np.bool_)
    verdict[item[confirmed]] = outcome[confirmed]
    return Items(chances, votes, draws(rows["random"].to_numpy()[first_row], answers), verdict)


def _item_keys(rows: pd.DataFrame) -> list[str]:
    return ["image", "concept"] if "concept" in rows else ["image"]


def _numbered_items(rows: pd.DataFrame) -> tuple[NDArray[np.int64], NDArray[np.int64], NDArray[np.int64]]:
    """Each row's item, and each item's first row and number of rows."""
    item = rows.groupby(_item_keys(rows), observed=True).ngroup().to_numpy()
    _, first_row, counts = np.unique(item, return_index=True, return_counts=True)
    return item, first_row, counts
