"""How likely each answer is to be wrong, and what it should be."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from cbm_core.noise.annotator_model import AnnotatorModel
from cbm_core.noise.answers import LIKELIEST, OTHER, Annotators, Answers, Question, answers_to

NUMBERS_AT_ONCE = 2**22
KEPT = 8


class Verdicts(NamedTuple):
    """Where a row has no answer to a question, the score and confidence are NaN."""

    score: Tensor  # (rows, questions): the probability that the answer is wrong
    suggested: Tensor  # (rows, questions): the likeliest value
    confidence: Tensor  # (rows, questions): its probability
    likeliest: Tensor  # (images, KEPT): values of the first question
    chances: Tensor  # (images, KEPT)


def judge_answers(questions: Sequence[Question], annotators: Annotators) -> Verdicts:
    """Large data are cut into equal blocks of images, which packing drew at random, and each is judged by itself."""
    image, count = annotators.image, len(questions[0].logits)
    widest = max(min(own.logits.shape[1], 2 * LIKELIEST) for own in questions)
    blocks = min(count, math.ceil(len(image) * len(questions) * widest / NUMBERS_AT_ONCE))
    model, verdicts = AnnotatorModel(), []
    for start, stop in pairwise(count * block // blocks for block in range(blocks + 1)):
        rows = slice(*torch.searchsorted(image, torch.tensor([start, stop])).tolist())
        own = [Question(logits[start:stop].float(), given[rows]) for logits, given in questions]
        who = Annotators(image[rows] - start, annotators.name[rows], annotators.circumstances[rows], annotators[3])
        answers = answers_to(own, who)
        posterior = model.posterior(answers) if len(answers.item) else answers.log_p
        verdicts.append(_verdicts(answers, posterior, (len(who.image), len(own)), stop - start))
    return Verdicts(*map(torch.cat, zip(*verdicts, strict=True)))


def _verdicts(answers: Answers, posterior: Tensor, shape: tuple[int, int], images: int) -> Verdicts:
    item, question = answers.item, answers.question[answers.value]
    score, confidence, suggested = torch.full(shape, torch.nan), torch.full(shape, torch.nan), torch.full(shape, -1)
    named = posterior.masked_fill(answers.candidates == OTHER, 0)
    chances, places = F.pad(named, (0, KEPT)).sort(dim=1, descending=True, stable=True)
    likeliest = F.pad(answers.candidates, (0, KEPT)).gather(1, places[:, :KEPT]).clamp(min=0)
    # A sum of the others, since one minus a probability near 1 would round to 0 and spoil the ranking.
    score[answers.row, question] = (posterior[item] * (answers.candidates[item] != answers.value[:, None])).sum(1)
    suggested[answers.row, question] = likeliest[item, 0] - torch.searchsorted(answers.question, question)
    confidence[answers.row, question] = chances[item, 0]
    return Verdicts(score.clamp(max=1), suggested, confidence, likeliest[:images], chances[:images, :KEPT].clone())
