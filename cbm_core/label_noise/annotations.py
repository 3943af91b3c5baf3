"""People's answers and a judge's opinions, laid out alike for labels and for concepts."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from cbm_core.models.solving import minimise

LIKELIEST = 16  # the judge's candidates for an item, beside those that people gave
FLATNESS = 0.8  # an unsure person's choice is the judge's distribution to this power
NUMBERS_TO_CALIBRATE = 2**21
OTHER, NEVER = -1, -1e4


class Question(NamedTuple):
    """The label, or one concept."""

    logits: Tensor  # (images, values), from a judge that never saw these answers
    given: Tensor  # (rows,) −1 where there is no answer


class Annotators(NamedTuple):
    """For each row."""

    image: Tensor  # ascending
    name: Tensor  # from 0
    circumstances: Tensor  # (rows, p) such as the bin of the time taken. All columns are numbered together, from 0
    circumstance_count: int
    are_people: bool = False  # if so, each name but 0 is one person, who has one voice for an image
    group: Tensor | None = None  # (images,) each image's patient, or other group


@dataclass(frozen=True)
class Answers:
    """R answers about N items, each with k candidate values. An item is one question about one image."""

    item: Tensor  # (R,)
    row: Tensor  # (R,)
    value: Tensor  # (R,) the values of all questions are numbered together
    plausibility: Tensor  # (R,) the chance that an unsure person gives it
    annotator: Tensor  # (R,)
    circumstances: Tensor  # (R, p)
    circumstance_count: int
    candidates: Tensor  # (N, k) values, or OTHER
    log_p: Tensor  # (N, k) of each value that the candidate stands for
    log_count: Tensor  # (N, k) of those values
    question: Tensor  # of each value

    def log_prior(self, log_sharpness: Tensor) -> Tensor:
        return (self.log_p * log_sharpness.clamp(-2, 2).exp() + self.log_count).log_softmax(1)

    def judges_choice(self) -> Tensor:
        """(N,): the value that the judge alone would give."""
        named = self.log_p.masked_fill(self.candidates == OTHER, -torch.inf)
        return self.candidates.gather(1, named.argmax(1, keepdim=True))[:, 0]

    def votes(self) -> Tensor:
        """(N, k): how many answers gave each candidate."""
        is_given = self.candidates[self.item] == self.value[:, None]
        return torch.zeros_like(self.candidates).index_add_(0, self.item, is_given.long())


def answers_to(questions: Sequence[Question], annotators: Annotators) -> Answers:
    scale, items, values = _calibration(questions, annotators.image), 0, 0
    per_answer, per_item = [], []
    for logits, given in questions:
        row = (given >= 0).nonzero()[:, 0]
        (images, item), value = annotators.image[row].unique(return_inverse=True), given[row]
        log_p = (logits[images] * scale).log_softmax(1)
        candidates, *chances = _candidates(log_p, item, value)
        per_answer.append((item + items, row, value + values, (log_p * FLATNESS).softmax(1)[item, value]))
        per_item.append((candidates.where(candidates == OTHER, candidates + values), *chances))
        items, values = items + len(images), values + logits.shape[1]
    item, row, value, plausibility = map(torch.cat, zip(*per_answer, strict=True))
    width = max(own[0].shape[1] for own in per_item)
    candidates, log_p, log_count = (
        torch.cat([F.pad(own, (0, width - own.shape[1]), value=padding) for own in column])
        for column, padding in zip(zip(*per_item, strict=True), (OTHER, 0, NEVER), strict=True)
    )
    question = torch.repeat_interleave(torch.tensor([own.logits.shape[1] for own in questions]))
    who = annotators.name[row], annotators.circumstances[row], annotators.circumstance_count
    return Answers(item, row, value, plausibility, *who, candidates, log_p, log_count, question)


def _candidates(log_p: Tensor, item: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The given values and the likeliest. The others become one, of equal parts with their mass and entropy."""
    ranks = log_p.index_put((item, value), torch.tensor(1.0))
    width = LIKELIEST + int((ranks > 0).sum(1).max()) if len(item) else 0
    if log_p.shape[1] <= width or not len(item):
        return torch.arange(log_p.shape[1]).expand_as(log_p), log_p, torch.zeros_like(log_p)
    candidates = ranks.topk(width).indices
    others = log_p.scatter(1, candidates, NEVER)
    each = (others.softmax(1) * others).sum(1, keepdim=True)
    return (
        F.pad(candidates, (0, 1), value=OTHER),
        torch.cat([log_p.gather(1, candidates), each], 1),
        F.pad(others.logsumexp(1, keepdim=True) - each, (width, 0)),
    )


def at_own_frequencies(question: Question, image: Tensor) -> Question:
    """For a judge that learnt on other data. Values that are commoner here would look like guesses."""
    most = max(1, NUMBERS_TO_CALIBRATE // question.logits.shape[1])
    logits, given = question.logits[image[:most]], question.given[:most]
    scale, shift = torch.ones((), requires_grad=True), torch.zeros(logits.shape[1], requires_grad=True)

    def objective() -> Tensor:
        loss = F.cross_entropy(logits * scale + shift, given, ignore_index=-1, reduction="sum")
        return loss + (scale - 1).square() + shift.square().sum() / 8

    minimise(objective, [scale, shift], 30)
    return Question(question.logits * scale.detach().clamp(min=0) + shift.detach(), question.given)


def _calibration(questions: Sequence[Question], image: Tensor) -> Tensor:
    """The factor on the logits with which they best predict the answers as given."""
    most = max(1, NUMBERS_TO_CALIBRATE // sum(own.logits.shape[1] for own in questions))
    widths = {own.logits.shape[1] for own in questions}
    alike = [[own for own in questions if own.logits.shape[1] == width] for width in sorted(widths)]
    samples = [
        (torch.cat([own.logits[image[:most]] for own in group]), torch.cat([own.given[:most] for own in group]))
        for group in alike
    ]
    log_scale = torch.zeros((), requires_grad=True)

    def objective() -> Tensor:
        scale = log_scale.clamp(-5, 3).exp()
        losses = [F.cross_entropy(logits * scale, given, ignore_index=-1, reduction="sum") for logits, given in samples]
        return torch.stack(losses).sum() + log_scale.square()

    minimise(objective, [log_scale], 10)
    return log_scale.detach().clamp(-5, 3).exp()
