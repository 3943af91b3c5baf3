"""Scores a split's concept values block by block, and keeps those that the audit needs.

Of up to 500,000 values, it keeps all. Of more, it keeps a random sample of that size, from which the audit's figures
are estimated, and the most suspect ones, which its table lists.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from cbm_core.label_noise.annotations import MOST_LOGITS_TO_CALIBRATE, Annotators, Question, fit_label_shift
from cbm_core.label_noise.scoring import AnnotationScores, Survey, score_in_blocks
from cbm_core.models.concepts import ConceptLayout
from cbm_core.models.row_blocks import RowTable, likeliest
from cbm_core.ranks import Ranks
from cbm_core.storage.saved_steps import SavedSteps
from cbm_core.storage.tensor_files import Tensors
from cbm_shards.format.concept_coverage import has_concepts
from cbm_shards.format.dataset import Dataset
from cbm_shards.format.source import value_column
from cbm_shards.hashed_rng import Indices, Reals, uniform

MOST_VALUES_WHOLE = 500_000
# A table that is not whole lists the values with a score above LISTED_SCORE, but at least and at most so many.
LISTED_SCORE = 0.5
FEWEST_LISTED = 10_000
MOST_LISTED = 1_000_000  # which a spreadsheet still opens
SPARE = 2  # a block keeps this many times its share of the list. The blocks are random, so that is enough


class ScoredValues(NamedTuple):
    """Some answers of one split with their scores, in no order. Each field is (answers,)."""

    row: Tensor  # the annotation row
    question: Tensor  # the position among the audited concepts, or 0 for the label
    agrees: Tensor  # whether the judge alone would give this answer
    is_sampled: Tensor  # whether it is in the random sample
    # These are as in `AnnotationScores`.
    score: Tensor
    suggested: Tensor
    cautious_confidence: Tensor
    least_score: Tensor
    contradicted: Tensor

    @classmethod
    def of(cls, scores: AnnotationScores, is_kept: Tensor, agrees: Tensor, is_sampled: Tensor) -> "ScoredValues":
        """Return the entries of `scores` that `is_kept` marks. The three masks are (rows, questions)."""
        row, question = is_kept.nonzero().T
        tables = [agrees, is_sampled, *(getattr(scores, name) for name in cls._fields[4:])]
        return cls(row, question, *(table[row, question] for table in tables))


def with_findings_as_concepts(dataset: Dataset) -> Dataset:
    """Return `dataset` opened with a binary concept for each finding, in place of its concepts."""
    return Dataset(dataset.folder, dataset.schema.with_findings_as_concepts())


def count_concept_values(dataset: Dataset, splits: Sequence[str]) -> int:
    """Return the number of known binary and categorical concept values in the `splits` of `dataset`."""
    schema = dataset.schema
    columns = [value_column(schema.label, concept.name) for concept in schema.concepts if concept.kind != "real"]
    parts = (part for split in splits for part in dataset.row_batches(split, columns))
    return sum(len(column) - column.null_count for part in parts for column in part.columns)


def item_draws(dataset: Dataset, split: str) -> Callable[[str | None, Indices], Reals]:
    """Return a function that gives a uniform number for each item, from its concept (None for the label) and image.

    The items with the lowest numbers are the random samples. With the fingerprint in their purpose, labels that were
    corrected after a review get a new sample.
    """
    purpose = f"spot check {dataset.manifest.part_of or dataset.manifest.fingerprint} {split}"
    kept = dataset.kept(split)
    return lambda concept, images: uniform(f"{purpose} {concept or ''}", images if kept is None else kept[images])


def score_concept_values(
    dataset: Dataset,
    split: str,
    logits: RowTable,
    annotators: Annotators,
    value_count: int,
    ranks: Ranks,
    steps: SavedSteps,
) -> ScoredValues | None:
    """Score the values of the binary and categorical concepts, if there are any. Every rank must call this.

    Args:
        dataset: The data, with its concepts coded as in `logits`.
        split: The split to score.
        logits: (images, units) from the judge.
        annotators: Who gave each annotation row.
        value_count: The number of values in all the splits that are audited.
        ranks: The workers, which divide the blocks.
        steps: Shows the progress, and keeps each block's result.
    """
    concepts = dataset.schema.concepts
    audited = [position for position, concept in enumerate(concepts) if concept.kind != "real"]
    annotations = dataset.samples(split).annotations
    images = torch.from_numpy(np.flatnonzero(has_concepts(annotations))) if audited else torch.empty(0)
    if not len(images):
        return None
    if len(annotations.label) * len(audited) <= MOST_VALUES_WHOLE:
        images = torch.arange(len(logits))
    units = ConceptLayout(concepts).units
    value_counts = [max(2, concepts[position].width) for position in audited]
    draws = item_draws(dataset, split)

    def as_judged(images: Tensor, rows: Tensor) -> list[Question]:
        of_images = logits[images]
        given = torch.from_numpy(annotations.concepts)[rows].nan_to_num(-1).T.contiguous().long()
        padding = {"binary": 1, "categorical": 0}  # "no" gets a logit of 0
        return [Question(F.pad(of_images[:, units[j]], (padding[concepts[j].kind], 0)), given[j]) for j in audited]

    survey = Survey(as_judged, value_counts, annotators, images)
    if split != "train":
        survey = _corrected_for_label_shift(survey)

    def keep(rows: Tensor, questions: Sequence[Question], image_of_row: Tensor, scores: AnnotationScores) -> Tensors:
        is_known = ~scores.score.isnan()
        agrees = torch.stack([likeliest(asked.logits)[image_of_row] == asked.given for asked in questions], 1)
        is_kept = is_sampled = is_known
        if value_count > MOST_VALUES_WHOLE:
            image = annotators.image[rows].numpy()
            random = torch.from_numpy(np.stack([draws(concepts[position].name, image) for position in audited], 1))
            is_sampled = is_known & (random < MOST_VALUES_WHOLE / value_count)
            is_kept = is_sampled | _may_be_listed(scores.score, int(is_known.sum()) / value_count)
        values = ScoredValues.of(scores, is_kept, agrees, is_sampled)
        return values._replace(row=rows[values.row])._asdict()

    noun = "findings" if concepts[0].name in dataset.schema.label.findings else "concepts"
    return ScoredValues(**score_in_blocks(survey, keep, ranks, steps, f"scoring {split} {noun}"))


def _corrected_for_label_shift(survey: Survey) -> Survey:
    """Return `survey` with each question's logits adjusted by `fit_label_shift`, fitted on its first images."""
    count = max(1, MOST_LOGITS_TO_CALIBRATE // sum(survey.value_counts))
    _, questions, annotators = survey.block(0, count)
    adjustments = [fit_label_shift(question, annotators.image) for question in questions]

    def read(images: Tensor, rows: Tensor) -> list[Question]:
        return [adjust(question) for adjust, question in zip(adjustments, survey.read(images, rows), strict=True)]

    return Survey(read, survey.value_counts, survey.annotators, survey.images)


def _may_be_listed(score: Tensor, share: float) -> Tensor:
    """Mark the highest of a block's `score`s, which may be NaN. The block has this `share` of all values."""
    score = score.nan_to_num(-1)
    fewest, most = (math.ceil(SPARE * share * count) for count in (FEWEST_LISTED, MOST_LISTED))
    count = min(max(fewest, int((score > LISTED_SCORE).sum())), most, int((score >= 0).sum()))
    highest = score.flatten().topk(count).indices
    return torch.zeros(score.numel(), dtype=torch.bool).index_fill_(0, highest, True).view(score.shape)
