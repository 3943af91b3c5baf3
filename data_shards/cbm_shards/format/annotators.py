"""Who gave each row, and in what circumstances, as far as the privileged columns say."""

from itertools import accumulate

import numpy as np
import pandas as pd
import torch

from cbm_core.errors import UserError, some, suggest
from cbm_core.label_noise.annotations import Annotators
from cbm_core.schema import Schema
from cbm_shards.format.annotations import Annotations
from cbm_shards.format.dataset import Dataset
from cbm_shards.format.source import NAMES_AN_ANNOTATOR, privileged_column
from cbm_shards.hashed_rng import Indices

WIDEST_CIRCUMSTANCE = 32  # a column with more values would explain single rows


def annotator_column(schema: Schema, stated: str | None, option: str = "--annotator") -> str | None:
    names = [column.name for column in schema.privileged if column.categories]
    if stated is not None and stated not in names:
        hint = suggest(stated, names) if names else "It has none: pack it with --privileged."
        raise UserError(f"{option}: the data has no categorical privileged column {stated!r}. {hint}")
    likely = [stated] if stated else list(filter(NAMES_AN_ANNOTATOR.fullmatch, names))
    if len(likely) > 1:
        raise UserError(f"Any of {some(likely)} may be the annotators' column. Name it with {option}.")
    return likely[0] if likely else None


def annotator_names(dataset: Dataset, split: str, column: str | None) -> pd.Series:
    """For each row, as stored."""
    if column is None:
        return pd.Series(pd.Categorical([None] * dataset.split(split).rows, pd.Index([], str)))
    return dataset.rows(split, [privileged_column(column)])[0].to_pandas().astype("category")


def annotator_codes(dataset: Dataset, split: str, column: str | None) -> Indices:
    """Rows without a name count as one annotator's."""
    return np.asarray(annotator_names(dataset, split, column).cat.codes, np.int64) + 1


def annotators_of(rows: Annotations, schema: Schema, stated: str | None, names: Indices | None = None) -> Annotators:
    """`names` stands in for the column's codes, which are unknown for anyone who gave no training label."""
    column, columns = annotator_column(schema, stated), schema.privileged
    codes = torch.from_numpy(rows.privileged.astype(np.int64)) + 1
    own = [place for place, each in enumerate(columns) if each.name == column]
    others = [place for place, each in enumerate(columns) if place not in own and each.width <= WIDEST_CIRCUMSTANCE]
    *starts, count = [0, *accumulate(columns[place].width + 1 for place in others)]
    who = codes[:, own].sum(1) if names is None else torch.from_numpy(names)
    circumstances = codes[:, others] + torch.tensor(starts).long()
    return Annotators(torch.from_numpy(rows.images), who, circumstances, count, are_people=True)


def split_annotators(dataset: Dataset, split: str, column: str | None) -> Annotators:
    """Who gave each row of a whole split, and its images' groups."""
    samples = dataset.samples(split)
    who = annotators_of(samples.annotations, dataset.schema, column, annotator_codes(dataset, split, column))
    return who if samples.groups is None else who._replace(group=torch.tensor(samples.groups))
