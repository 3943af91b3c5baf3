"""Scores each answer with the probability that it is wrong, and suggests the true value."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from cbm_core.events import Progress
from cbm_core.label_noise.annotations import (
    JUDGE_CANDIDATES,
    OTHER,
    Annotators,
    Question,
    fit_inverse_temperature,
    gather_answers,
)
from cbm_core.label_noise.annotator_model import AnnotatorMixture
from cbm_core.label_noise.noise_bounds import LeastNoiseModel, confidence_discount, contradiction_rates
from cbm_core.label_noise.votes import voting_rows
from cbm_core.models.row_blocks import LazyRows, RowTable, rows_at_once
from cbm_core.ranks import Ranks
from cbm_core.storage.saved_steps import UNSAVED, SavedSteps
from cbm_core.storage.tensor_files import Tensors

NUMBERS_AT_ONCE = 2**22  # answers times candidates. With many classes, a block has about 130,000 labels
FEWEST_CANDIDATES = 8  # an answer costs at least as much as so many candidates, so a block has at most 524,288 answers
NUMBERS_TO_FIT_ON = 2**20  # if there are several blocks, so many fit the few parameters that all annotators share
TOP_VALUES = 8  # the size of an image's soft target


class AnnotationScores(NamedTuple):
    """What is inferred about each answer. Where a row has no answer to a question, it has NaN, or −1 as a value."""

    score: Tensor  # (rows, questions) the probability that the answer is wrong
    suggested: Tensor  # (rows, questions) the item's likeliest value
    confidence: Tensor  # (rows, questions) the probability of that value, if the annotator model is true
    cautious_confidence: Tensor  # (rows, questions) the same, with the most noise that fits. Users see this one
    least_score: Tensor  # (rows, questions) the score, with the least noise that fits
    contradicted: Tensor  # (rows, questions) the share of independent opinions that differ from the answer
    likeliest: Tensor  # (images, TOP_VALUES) the likeliest values of the first question
    chances: Tensor  # (images, TOP_VALUES) their probabilities


class Survey:
    """Some questions about the same images and annotation rows, which are read a block of images at a time.

    Args:
        read: Takes the positions of some images and of their rows. Returns the questions about only those.
        value_counts: The number of values of each question.
        annotators: Who gave each annotation row.
        images: The ascending positions of the images to score.
    """

    def __init__(
        self,
        read: Callable[[Tensor, Tensor], Sequence[Question]],
        value_counts: Sequence[int],
        annotators: Annotators,
        images: Tensor,
    ) -> None:
        self.read = read
        self.value_counts = value_counts
        self.annotators = annotators
        self.images = images
        self.rows = torch.isin(annotators.image, images).nonzero()[:, 0]
        self._image_of_row = torch.searchsorted(images, annotators.image[self.rows])

    def block(self, start: int, stop: int) -> tuple[Tensor, Sequence[Question], Annotators]:
        """Return the rows, the questions and the annotators of `images[start:stop]`, which are numbered from 0."""
        span = slice(*torch.searchsorted(self._image_of_row, torch.tensor([start, stop])).tolist())
        images, rows, everyone = self.images[start:stop], self.rows[span], self.annotators
        annotators = everyone._replace(
            image=self._image_of_row[span] - start,
            name=everyone.name[rows],
            circumstances=everyone.circumstances[rows],
            group=None if everyone.group is None else everyone.group[images],
        )
        return rows, self.read(images, rows), annotators


def score_annotations(
    questions: Sequence[Question],
    annotators: Annotators,
    ranks: Ranks | None = None,
    steps: SavedSteps = UNSAVED,
    task: str = "scoring",
) -> AnnotationScores:
    """Infer each item's true value from the annotators' answers and the judge's predictions, and score each answer.

    Args:
        questions: The label, or several concepts, all about the same images and annotation rows.
        annotators: Who gave each annotation row.
        ranks: The workers, if they all call this, and are to divide the work.
        steps: Shows the progress, and keeps each block's result.
        task: The name of the progress bar.

    Returns:
        The scores and suggestions, with a column for each question.
    """

    def read(images: Tensor, rows: Tensor) -> list[Question]:
        return [Question(_rows_of(logits, images), given[rows], is_ordinal) for logits, given, is_ordinal in questions]

    value_counts = [question.logits.shape[1] for question in questions]
    survey = Survey(read, value_counts, annotators, torch.arange(len(questions[0].logits)))
    columns = score_in_blocks(survey, lambda *block: block[-1]._asdict(), ranks or Ranks(), steps, task)
    return AnnotationScores(**columns)


def _rows_of(logits: RowTable, images: Tensor) -> RowTable:
    """Return the rows `images` of `logits`, in float32."""
    return LazyRows((len(images), logits.shape[1]), lambda some: logits[images[some]].float()).whole_if_small()


def score_in_blocks(
    survey: Survey,
    keep: Callable[[Tensor, Sequence[Question], Tensor, AnnotationScores], Tensors],
    ranks: Ranks,
    steps: SavedSteps,
    task: str,
) -> Tensors:
    """Score a survey in equal blocks of images, which packing has put in a random order. Every rank must call this.

    Args:
        survey: The questions.
        keep: Takes a block's rows, its questions, each row's image within the block, and its scores. Returns what is
            to be kept of them.
        ranks: The workers, which divide the blocks.
        steps: Shows the progress, and keeps each block's result.
        task: The name of the progress bar.

    Returns:
        The results of `keep`, joined in the order of the blocks.
    """
    image_count = len(survey.images)
    candidates = max(FEWEST_CANDIDATES, min(max(survey.value_counts), 2 * JUDGE_CANDIDATES))
    numbers = len(survey.rows) * len(survey.value_counts) * candidates
    block_count = min(image_count, math.ceil(numbers / NUMBERS_AT_ONCE))
    models = AnnotatorMixture(), LeastNoiseModel()
    if block_count > 1:
        steps.emit(Progress(task, 0, block_count))
        if ranks.is_leader:
            _score_block(*survey.block(0, math.ceil(image_count * NUMBERS_TO_FIT_ON / numbers))[1:], *models)
        models = ranks.from_leader(models)

    def score(start: int, stop: int) -> Tensors:
        rows, questions, annotators = survey.block(start, stop)
        return keep(rows, questions, annotators.image, _score_block(questions, annotators, *models))

    spans = list(pairwise(image_count * block // block_count for block in range(block_count + 1)))
    scored_here = {
        span: steps.result(f"{task.replace(' ', '-')}-{span[0]}-{span[1]}", partial(score, *span))
        for span in steps.with_progress(task, spans[ranks.rank :: ranks.size])
    }
    blocks = {span: kept for of_rank in ranks.gather(scored_here) for span, kept in of_rank.items()}
    return {name: torch.cat([blocks[span][name] for span in spans]) for name in blocks[spans[0]]}


def _score_block(
    questions: Sequence[Question], annotators: Annotators, mixture: AnnotatorMixture, least_noise: LeastNoiseModel
) -> AnnotationScores:
    """Infer the true values of one block from each person's one vote. Then score every answer, also a repeated one."""
    image_count = len(questions[0].logits)
    given = torch.stack([question.given for question in questions], 1)  # (rows, questions)
    row, column = (given >= 0).nonzero().T  # of each answer
    if not len(row):
        return _scores_without_answers(given, image_count)

    # Only the votes are evidence.
    vote_row = _vote_rows(given, annotators)
    voted = given.where(vote_row == torch.arange(len(given))[:, None], -1)
    as_voted = [question._replace(given=voted[:, n]) for n, question in enumerate(questions)]
    if not mixture.is_fitted:
        mixture.inverse_temperature = fit_inverse_temperature(as_voted, annotators.image)
    votes = gather_answers(as_voted, annotators, mixture.inverse_temperature)
    image_of_vote = annotators.image[votes.row]
    group = None
    if annotators.group is not None:
        group = torch.zeros(len(votes.log_p), dtype=torch.int64)
        group[votes.item] = annotators.group[image_of_vote]
    posterior = mixture.posterior(votes)  # (items, candidates)
    least_noise_posterior = least_noise.posterior(votes, group)
    top_values, top_probabilities = _likeliest_values(votes.candidates, posterior)

    # Find each answer's item, and its value in the numbering that all questions share.
    item_table = torch.full((image_count, len(questions)), -1)
    item_table[image_of_vote, votes.question_of_value[votes.value]] = votes.item
    item = item_table[annotators.image[row], column]
    first_value = torch.searchsorted(votes.question_of_value, column.contiguous())
    value = given[row, column] + first_value
    is_other_value = votes.candidates[item] != value[:, None]  # (answers, candidates)

    def probability_wrong(posterior: Tensor) -> Tensor:
        # One minus a probability near 1 would round to 0 and spoil the ranking, so the other values are added up.
        return (posterior[item] * is_other_value).sum(1).clamp(max=1)

    # Compare each answer with the opinions that do not depend on it: the judge's, and the other people's.
    equals_persons_vote = given[vote_row[row, column], column] == given[row, column]
    other_people = votes.item.bincount()[item] - 1
    agreeing_people = (votes.vote_counts()[item] * ~is_other_value).sum(1) - equals_persons_vote.long()
    judge_differs = (votes.judge_prediction()[item] != value).float()
    contradicted = contradiction_rates(judge_differs, 1 - agreeing_people / other_people, column)

    def as_table(per_answer: Tensor, missing: float = torch.nan) -> Tensor:
        return torch.full(given.shape, missing, dtype=per_answer.dtype).index_put((row, column), per_answer)

    score = probability_wrong(posterior)
    confidence = top_probabilities[item, 0]
    has_judge = any(_depends_on_image(question.logits) for question in questions)
    discount = confidence_discount(score, contradicted, other_people > 0, has_judge)
    return AnnotationScores(
        score=as_table(score),
        suggested=as_table(top_values[item, 0] - first_value, -1),
        confidence=as_table(confidence),
        cautious_confidence=as_table(confidence * discount),
        least_score=as_table(probability_wrong(least_noise_posterior)),
        contradicted=as_table(contradicted),
        likeliest=top_values[:image_count].clone(),
        chances=top_probabilities[:image_count].clone(),
    )


def _depends_on_image(logits: RowTable) -> bool:
    """Return whether the rows of `logits` differ. Of a large table, only the first are looked at."""
    first = logits[torch.arange(rows_at_once(*logits.shape))]
    return not torch.equal(first, first[:1].expand_as(first))


def _scores_without_answers(given: Tensor, image_count: int) -> AnnotationScores:
    """Return the result for a block in which no row has an answer."""
    missing = torch.full(given.shape, torch.nan)
    zeros = torch.zeros(image_count, TOP_VALUES)
    return AnnotationScores(
        missing, torch.full_like(given, -1), missing, missing, missing, missing, zeros.long(), zeros
    )


def _vote_rows(given: Tensor, annotators: Annotators) -> Tensor:
    """Return, for each entry of `given` (rows, questions), the row that counts as that person's vote."""
    person = annotators.name if annotators.are_people else torch.zeros_like(annotators.name)
    columns = [voting_rows(annotators.image.numpy(), person.numpy(), values.numpy()) for values in given.T]
    return torch.stack([torch.from_numpy(column) for column in columns], 1)


def _likeliest_values(candidates: Tensor, posterior: Tensor) -> tuple[Tensor, Tensor]:
    """Return each item's likeliest values and their probabilities, both (items, TOP_VALUES) and padded with zeros."""
    of_single_values = posterior.masked_fill(candidates == OTHER, 0)
    probabilities, order = F.pad(of_single_values, (0, TOP_VALUES)).sort(dim=1, descending=True, stable=True)
    values = F.pad(candidates, (0, TOP_VALUES)).gather(1, order[:, :TOP_VALUES]).clamp(min=0)
    return values, probabilities[:, :TOP_VALUES]
