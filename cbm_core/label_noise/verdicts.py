"""How likely each answer is to be wrong, and what it should be."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from cbm_core.label_noise.annotations import LIKELIEST, OTHER, Annotators, Answers, Question, answers_to
from cbm_core.label_noise.annotator_model import AnnotatorModel
from cbm_core.label_noise.limits import LeastNoise, caution, contradictions
from cbm_core.label_noise.voices import voice_rows

NUMBERS_AT_ONCE = 2**22
KEPT = 8


class Verdicts(NamedTuple):
    """Where a row has no answer to a question, its figures are NaN."""

    score: Tensor  # (rows, questions): the probability that the answer is wrong
    suggested: Tensor  # (rows, questions): the likeliest value
    confidence: Tensor  # (rows, questions): its probability, if the annotator model is true
    cautious_confidence: Tensor  # (rows, questions): the same, with the most noise that fits. Users see this one
    least_score: Tensor  # (rows, questions): the score, with the least noise that fits the answers
    contradicted: Tensor  # (rows, questions): the share of independent opinions that differ from the answer
    likeliest: Tensor  # (images, KEPT): values of the first question
    chances: Tensor  # (images, KEPT)


def judge_answers(questions: Sequence[Question], annotators: Annotators) -> Verdicts:
    """Weigh people's answers to each question against each other and against a judge.

    Large data are cut into equal blocks of images, which packing drew at random, and each is judged by itself.
    """
    image, count = annotators.image, len(questions[0].logits)
    widest = max(min(question.logits.shape[1], 2 * LIKELIEST) for question in questions)
    blocks = min(count, math.ceil(len(image) * len(questions) * widest / NUMBERS_AT_ONCE))
    model, least_noise, verdicts = AnnotatorModel(), LeastNoise(), []
    for start, stop in pairwise(count * block // blocks for block in range(blocks + 1)):
        rows = slice(*torch.searchsorted(image, torch.tensor([start, stop])).tolist())
        part = [Question(logits[start:stop].float(), given[rows]) for logits, given in questions]
        who = annotators._replace(
            image=image[rows] - start,
            name=annotators.name[rows],
            circumstances=annotators.circumstances[rows],
            group=None if annotators.group is None else annotators.group[start:stop],
        )
        verdicts.append(_judge_block(part, who, model, least_noise))
    return Verdicts(*map(torch.cat, zip(*verdicts, strict=True)))


def _judge_block(
    questions: Sequence[Question], who: Annotators, model: AnnotatorModel, least_noise: LeastNoise
) -> Verdicts:
    """Only each person's voice is weighed. Then every row, also a repeated one, is held against the result."""
    images, given = len(questions[0].logits), torch.stack([question.given for question in questions], 1)
    row, question = (given >= 0).nonzero().T

    def spread(values: Tensor, missing: float = torch.nan) -> Tensor:
        return torch.full(given.shape, missing, dtype=values.dtype).index_put((row, question), values)

    if not len(row):
        figures, nowhere = spread(torch.empty(0)), torch.zeros(images, KEPT)
        return Verdicts(
            figures, torch.full_like(given, -1), figures, figures, figures, figures, nowhere.long(), nowhere
        )

    voice = _voices(given, who)
    voiced = given.where(voice == torch.arange(len(given))[:, None], -1)
    answers = answers_to([Question(asked.logits, voiced[:, n]) for n, asked in enumerate(questions)], who)
    place = who.image[answers.row], answers.question[answers.value]
    item = torch.full((images, len(questions)), -1).index_put(place, answers.item)[who.image[row], question]
    first_value = torch.searchsorted(answers.question, question.contiguous())
    value = given[row, question] + first_value
    is_other = answers.candidates[item] != value[:, None]

    posterior = model.posterior(answers)
    least = least_noise.posterior(answers, None if who.group is None else _of_items(answers, who.group[place[0]]))
    named = posterior.masked_fill(answers.candidates == OTHER, 0)
    chances, places = F.pad(named, (0, KEPT)).sort(dim=1, descending=True, stable=True)
    likeliest = F.pad(answers.candidates, (0, KEPT)).gather(1, places[:, :KEPT]).clamp(min=0)
    has_judge = any(not torch.equal(logits, logits[:1].expand_as(logits)) for logits, _ in questions)

    # A sum of the others, since one minus a probability near 1 would round to 0 and spoil the ranking.
    score = (posterior[item] * is_other).sum(1).clamp(max=1)
    is_as_voiced = given[voice[row, question], question] == given[row, question]
    others, agreeing = (
        answers.item.bincount()[item] - 1,
        (answers.votes()[item] * ~is_other).sum(1) - is_as_voiced.long(),
    )
    contradicted = contradictions((answers.judges_choice()[item] != value).float(), 1 - agreeing / others, question)
    return Verdicts(
        score=spread(score),
        suggested=spread(likeliest[item, 0] - first_value, -1),
        confidence=spread(chances[item, 0]),
        cautious_confidence=spread(chances[item, 0] * caution(score, contradicted, others > 0, has_judge)),
        least_score=spread((least[item] * is_other).sum(1).clamp(max=1)),
        contradicted=spread(contradicted),
        likeliest=likeliest[:images],
        chances=chances[:images, :KEPT].clone(),
    )


def _voices(given: Tensor, who: Annotators) -> Tensor:
    """(rows, questions): the row that speaks for each."""
    person = (who.name if who.are_people else torch.zeros_like(who.name)).numpy()
    return torch.stack(
        [torch.from_numpy(voice_rows(who.image.numpy(), person, column.numpy())) for column in given.T], 1
    )


def _of_items(answers: Answers, of_answers: Tensor) -> Tensor:
    return torch.zeros(len(answers.log_p), dtype=torch.int64).index_put((answers.item,), of_answers)
