"""Checks what a person asks `cbm revise` to strike out or to balance."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from cbm_core.config import RunConfig
from cbm_core.errors import UserError, suggest
from cbm_core.events import Emit, Notice
from cbm_core.schema import Schema
from cbm_shards.format.dataset import Dataset
from cbm_shards.format.source import metadata_column
from cbm_shards.importers.concept_tables import match_classes

MOST_GROUPS = 100


def struck_cells(requests: Sequence[str], schema: Schema) -> Tensor:
    """Return (outputs, concepts) true for what the `requests` strike out. Each is CONCEPT or CONCEPT@CLASS."""
    classes = schema.label.classes
    names = [concept.name for concept in schema.concepts]
    is_struck = torch.zeros(len(classes) or 1, len(names), dtype=torch.bool)
    for request in requests:
        pattern, of_class = request, None
        if not schema.concepts_matching(request) and "@" in request:  # either name may have an @ itself
            cuts = [(request[:at], request[at + 1 :]) for at, sign in enumerate(request) if sign == "@"]
            pattern, of_class = next((cut for cut in cuts if schema.concepts_matching(cut[0])), cuts[-1])
        if not (matched := schema.concepts_matching(pattern)):
            raise UserError(f"--strike: the model has no concept {pattern!r}. {suggest(pattern, names)}")
        rows: slice | int = slice(None)
        if of_class is not None:
            if not (found := match_classes([of_class], classes)):
                raise UserError(f"--strike: the model has no class {of_class!r}. {suggest(of_class, classes)}")
            rows = classes.index(found[of_class])
        is_struck[rows, [names.index(name) for name in matched]] = True
    return is_struck


def check_strikes(requests: Sequence[str], is_struck: Tensor, varies: Tensor, schema: Schema) -> None:
    """Raise if one of the `requests` changes nothing, or if they leave a class without a rule.

    `is_struck` has all that is struck out, and `varies` marks the concepts of `schema` that the model can read.
    """
    for request in requests:
        if not (struck_cells([request], schema) & varies).any():
            raise UserError(
                f"--strike {request} changes nothing: it never varied in training, so the model ignores it."
            )
    is_empty = (is_struck | ~varies).all(1)
    if is_empty.all():
        raise UserError("That strikes out every concept, so nothing would be left to predict from.")
    if emptied := (is_empty & struck_cells(requests, schema).any(1)).nonzero()[:, 0].tolist():
        raise UserError(f"That leaves no concept in the rule of {schema.label.classes[emptied[0]]}. Strike out fewer.")


def balancing_weights(dataset: Dataset, column: str, config: RunConfig, emit: Emit) -> Tensor:
    """Return a weight for each training row, by which the groups of a `column` count alike inside each class.

    Each class keeps its total weight. The rows are those of the `config`'s subset. `emit` gets a warning if many
    classes lie in one group, since no weights can then tell the class from its group.
    """
    if column not in (known := dataset.metadata_names("train")):
        hint = suggest(column, known) if known else "Pack the data with --metadata, and name it with --data."
        raise UserError(f"--balance: the data has no metadata {column!r}. {hint}")
    samples = dataset.samples("train")
    is_used = np.isin(samples.annotations.images, samples.subset_positions(config.subset, config.seed))
    group = dataset.rows("train", [metadata_column(column)])[0].to_pandas().astype(str)
    label = 0 if dataset.schema.label.is_real else samples.annotations.label
    rows = pd.DataFrame({"group": group, "label": label})[is_used]
    if (count := rows["group"].nunique()) > MOST_GROUPS:
        raise UserError(f"--balance takes a column with at most {MOST_GROUPS} values, and {column} has {count:,}.")
    by_class = rows.groupby("label")["group"]
    is_in_one_group = by_class.nunique() == 1
    if is_in_one_group.all():
        raise UserError(
            f"The training images of each class have only one value of {column}, so there is nothing to balance. Add "
            "images with other values, or click the object's parts, so that the model sees the object alone."
        )
    if is_in_one_group.any():
        text = f"{is_in_one_group.sum():,} of the {len(is_in_one_group):,} classes have only one value of {column}"
        emit(Notice(f"{text} in training, so the model may still know them by it.", warning=True))
    in_cell = rows.groupby(["label", "group"])["group"].transform("size")
    return torch.tensor((by_class.transform("size") / by_class.transform("nunique") / in_cell).to_numpy(np.float32))
