"""Scores each answer with the probability that it is wrong, and suggests the true value."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from cbm_core.label_noise.annotations import JUDGE_CANDIDATES, OTHER, Annotators, Question, gather_answers
from cbm_core.label_noise.annotator_model import AnnotatorMixture
from cbm_core.label_noise.noise_bounds import LeastNoiseModel, confidence_discount, contradiction_rates
from cbm_core.label_noise.votes import voting_rows

NUMBERS_AT_ONCE = 2**22  # answers times candidates. With many classes, a block has about 130,000 labels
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


def score_annotations(questions: Sequence[Question], annotators: Annotators) -> AnnotationScores:
    """Infer each item's true value from the annotators' answers and the judge's predictions, and score each answer.

    Large data are cut into equal blocks of images, which packing has put in a random order. The first block fits the
    parameters that all annotators share.

    Args:
        questions: The label, or several concepts, all about the same images and annotation rows.
        annotators: Who gave each annotation row.

    Returns:
        The scores and suggestions, with a column for each question.
    """
    image = annotators.image
    image_count = len(questions[0].logits)
    most_candidates = max(min(question.logits.shape[1], 2 * JUDGE_CANDIDATES) for question in questions)
    block_count = min(image_count, math.ceil(len(image) * len(questions) * most_candidates / NUMBERS_AT_ONCE))
    mixture = AnnotatorMixture()
    least_noise = LeastNoiseModel()
    blocks = []
    for start, stop in pairwise(image_count * block // block_count for block in range(block_count + 1)):
        rows = slice(*torch.searchsorted(image, torch.tensor([start, stop])).tolist())
        block_questions = [Question(logits[start:stop].float(), given[rows]) for logits, given in questions]
        block_annotators = annotators._replace(
            image=image[rows] - start,
            name=annotators.name[rows],
            circumstances=annotators.circumstances[rows],
            group=None if annotators.group is None else annotators.group[start:stop],
        )
        blocks.append(_score_block(block_questions, block_annotators, mixture, least_noise))
    return AnnotationScores(*map(torch.cat, zip(*blocks, strict=True)))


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
    votes = gather_answers([Question(logits, voted[:, n]) for n, (logits, _) in enumerate(questions)], annotators)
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
    has_judge = any(not torch.equal(logits, logits[:1].expand_as(logits)) for logits, _ in questions)
    discount = confidence_discount(score, contradicted, other_people > 0, has_judge)
    return AnnotationScores(
        score=as_table(score),
        suggested=as_table(top_values[item, 0] - first_value, -1),
        confidence=as_table(confidence),
        cautious_confidence=as_table(confidence * discount),
        least_score=as_table(probability_wrong(least_noise_posterior)),
        contradicted=as_table(contradicted),
        likeliest=top_values[:image_count],
        chances=top_probabilities[:image_count].clone(),
    )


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
