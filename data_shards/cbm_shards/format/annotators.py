"""Find out from the privileged columns who gave each annotation row, and in what circumstances."""

from itertools import accumulate

import numpy as np
import pandas as pd
import torch

from cbm_core.errors import UserError, short_list, suggest
from cbm_core.label_noise.annotations import Annotators
from cbm_core.schema import Schema
from cbm_shards.format.annotations import Annotations
from cbm_shards.format.dataset import Dataset
from cbm_shards.format.source import ANNOTATOR_COLUMN_NAME, privileged_column
from cbm_shards.hashed_rng import Indices

WIDEST_CIRCUMSTANCE = 32  # a column with more values than this would single out rows, so it is not used


def likely_annotator_columns(schema: Schema) -> list[str]:
    """Return the categorical privileged columns whose names suggest annotators, such as "rater_id"."""
    names = [column.name for column in schema.privileged if column.categories]
    return list(filter(ANNOTATOR_COLUMN_NAME.fullmatch, names))


def annotator_column(schema: Schema, stated: str | None, option: str = "--annotator") -> str | None:
    """Return the name of the privileged column that identifies the annotators, or None if there is none.

    Args:
        schema: The data set's schema.
        stated: The column that the user named. Without it, a column is recognised by its name, such as "rater_id".
        option: The flag or config key that sets `stated`, for messages.

    Raises:
        UserError: `stated` is not a categorical privileged column, or several columns have a likely name.
    """
    names = [column.name for column in schema.privileged if column.categories]
    if stated is not None and stated not in names:
        hint = suggest(stated, names) if names else "It has none: pack it with --privileged."
        raise UserError(f"{option}: the data has no categorical privileged column {stated!r}. {hint}")
    likely = [stated] if stated else likely_annotator_columns(schema)
    if len(likely) > 1:
        raise UserError(f"Any of {short_list(likely)} may be the annotators' column. Name it with {option}.")
    return likely[0] if likely else None


def annotator_names(dataset: Dataset, split: str, column: str | None) -> pd.Series:
    """Return the annotator's name for each row of `split` in `dataset`, as a categorical Series.

    The names come from the privileged `column`. If that is None, all are missing.
    """
    if column is None:
        return pd.Series(pd.Categorical([None] * dataset.split(split).rows, pd.Index([], str)))
    return dataset.rows(split, [privileged_column(column)])[0].to_pandas().astype("category")


def annotator_codes(dataset: Dataset, split: str, column: str | None) -> Indices:
    """Return the names from `annotator_names` as numbers. All rows without a name share the number 0."""
    return np.asarray(annotator_names(dataset, split, column).cat.codes, np.int64) + 1


def annotators_of(rows: Annotations, schema: Schema, stated: str | None, names: Indices | None = None) -> Annotators:
    """Return each row's image, annotator and circumstances, in the form that the models of label noise take.

    The circumstances are the other privileged columns, except those with many values.

    Args:
        rows: The encoded annotations.
        schema: The schema that encoded them.
        stated: The annotators' column, if the user named one.
        names: Each row's annotator as a number, in place of the column's codes. Those codes are unknown for anyone
            who gave no training label.
    """
    name = annotator_column(schema, stated)
    columns = schema.privileged
    codes = torch.from_numpy(rows.privileged.astype(np.int64)) + 1
    naming = [position for position, column in enumerate(columns) if column.name == name]
    others = [
        position
        for position, column in enumerate(columns)
        if column.name != name and column.width <= WIDEST_CIRCUMSTANCE
    ]
    *starts, count = [0, *accumulate(columns[position].width + 1 for position in others)]
    who = codes[:, naming].sum(1) if names is None else torch.from_numpy(names)
    circumstances = codes[:, others] + torch.tensor(starts).long()
    return Annotators(torch.from_numpy(rows.images), who, circumstances, count, are_people=True)


def split_annotators(dataset: Dataset, split: str, column: str | None) -> Annotators:
    """Return `annotators_of` for a whole `split` of `dataset`, with the images' groups. `column` names annotators."""
    samples = dataset.samples(split)
    who = annotators_of(samples.annotations, dataset.schema, column, annotator_codes(dataset, split, column))
    return who if samples.groups is None else who._replace(group=torch.tensor(samples.groups))
