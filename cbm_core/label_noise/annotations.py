"""Puts the annotators' answers and the judge's predictions into one form, for labels and concepts alike.

In the shapes, R is the number of answers, N the number of items, and k the number of candidates for an item's value.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from cbm_core.label_noise.narrow_tables import log_softmax, softmax
from cbm_core.models.row_blocks import LazyRows, RowTable, rows_at_once
from cbm_core.models.solving import minimise

JUDGE_CANDIDATES = 16  # the judge's likeliest values that an item keeps, beside those that annotators gave
FLATNESS = 0.8  # an unsure annotator draws from the judge's distribution to this power. Chosen on CIFAR-100N
MOST_LOGITS_TO_CALIBRATE = 2**21
OTHER = -1  # the candidate that stands for all the values that were not kept
LOG_ZERO = -1e4  # finite, so that gradients stay finite


class Question(NamedTuple):
    """The judge's predictions and the annotators' answers for the label, or for one concept."""

    logits: RowTable  # (images, values) from a judge that did not train on these answers
    given: Tensor  # (rows,) the value that each annotation row gives, or −1 where it has no answer
    is_ordinal: bool = False  # whether the values are grades in order, so that neighbours are confused most


class Annotators(NamedTuple):
    """Who gave each annotation row, about which image, and in what circumstances."""

    image: Tensor  # (rows,) in ascending order
    name: Tensor  # (rows,) the annotator, numbered from 0
    circumstances: Tensor  # (rows, p) such as the bin of the time taken. The p columns share one numbering, from 0
    circumstance_count: int  # the size of that numbering
    are_people: bool = False  # if true, each name except 0 is one person, who has one vote for an image
    group: Tensor | None = None  # (images,) each image's patient, or other group


@dataclass(frozen=True)
class CrowdAnswers:
    """R answers about N items, and the judge's prior over k candidate values for each item.

    The values of all questions share one numbering, so that the questions can be fitted together.
    """

    item: Tensor  # (R,) the item that the answer is about
    row: Tensor  # (R,) its annotation row
    value: Tensor  # (R,) the value that it gives
    plausibility: Tensor  # (R,) the probability that an unsure annotator gives that value
    annotator: Tensor  # (R,)
    circumstances: Tensor  # (R, p)
    circumstance_count: int
    candidates: Tensor  # (N, k) values, or OTHER
    log_p: Tensor  # (N, k) the judge's log-probability of each single value that the candidate stands for
    log_count: Tensor  # (N, k) the logarithm of the number of those values: 0 except for OTHER
    question_of_value: Tensor  # (values,)
    are_grades: bool = False  # if so, there is one question, and its values are in order

    def log_prior(self, log_sharpness: Tensor) -> Tensor:
        """Return the log prior (N, k): the judge's distribution at the inverse temperature exp(`log_sharpness`)."""
        return log_softmax(self.log_p * log_sharpness.clamp(-2, 2).exp() + self.log_count)

    def judge_prediction(self) -> Tensor:
        """Return the value (N,) that the judge finds likeliest for each item."""
        log_p = self.log_p.masked_fill(self.candidates == OTHER, -torch.inf)
        return self.candidates.gather(1, log_p.argmax(1, keepdim=True))[:, 0]

    def vote_counts(self) -> Tensor:
        """Return the number of answers (N, k) that gave each candidate."""
        is_given = self.candidates[self.item] == self.value[:, None]
        return torch.zeros_like(self.candidates).index_add_(0, self.item, is_given.long())


def gather_answers(questions: Sequence[Question], annotators: Annotators, inverse_temperature: Tensor) -> CrowdAnswers:
    """Join the answers of `annotators` to all `questions`, with the judge's prior at this `inverse_temperature`."""
    per_answer, per_item = [], []
    first_item = first_value = 0
    for logits, given, _ in questions:
        row = (given >= 0).nonzero()[:, 0]
        value = given[row]
        images, item = annotators.image[row].unique(return_inverse=True)
        size = rows_at_once(len(images), logits.shape[1])
        for start in range(0, max(1, len(images)), size):
            part = slice(*torch.searchsorted(item, torch.tensor([start, start + size])).tolist())
            log_p = log_softmax(logits[images[start : start + size]] * inverse_temperature)
            plausibility = softmax(log_p * FLATNESS)[item[part] - start, value[part]]
            per_answer.append((item[part] + first_item, row[part], value[part] + first_value, plausibility))
            candidates, log_p, log_count = _choose_candidates(log_p, item[part] - start, value[part])
            per_item.append((candidates.where(candidates == OTHER, candidates + first_value), log_p, log_count))
        first_item += len(images)
        first_value += logits.shape[1]
    item, row, value, plausibility = map(torch.cat, zip(*per_answer, strict=True))
    all_candidates, all_log_p, all_log_counts = zip(*per_item, strict=True)
    value_counts = torch.tensor([question.logits.shape[1] for question in questions])
    return CrowdAnswers(
        item=item,
        row=row,
        value=value,
        plausibility=plausibility,
        annotator=annotators.name[row],
        circumstances=annotators.circumstances[row],
        circumstance_count=annotators.circumstance_count,
        candidates=_pad_and_join(all_candidates, OTHER),
        log_p=_pad_and_join(all_log_p, 0),
        log_count=_pad_and_join(all_log_counts, LOG_ZERO),
        question_of_value=torch.repeat_interleave(value_counts),
        are_grades=len(questions) == 1 and questions[0].is_ordinal,
    )


def _pad_and_join(tables: Sequence[Tensor], padding: float) -> Tensor:
    """Pad the tables on the right to the same width, and put them below each other."""
    width = max(table.shape[1] for table in tables)
    return torch.cat([F.pad(table, (0, width - table.shape[1]), value=padding) for table in tables])


def _choose_candidates(log_p: Tensor, item: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Keep each item's given values and its 16 likeliest, and merge the rest into the candidate OTHER.

    OTHER stands for a number of equally likely values that have the mass and the entropy of those that it replaces.
    So it responds to a temperature much as they would.

    Args:
        log_p: (items, values) The judge's log-probabilities for one question.
        item: (answers,) The item of each answer.
        value: (answers,) The value of each answer.

    Returns:
        The fields `candidates`, `log_p` and `log_count` of `CrowdAnswers`, each (items, k).
    """
    priority = log_p.index_put((item, value), torch.tensor(1.0))  # above any log-probability
    width = JUDGE_CANDIDATES + int((priority > 0).sum(1).max()) if len(item) else 0
    if log_p.shape[1] <= width or not len(item):
        return torch.arange(log_p.shape[1]).expand_as(log_p), log_p, torch.zeros_like(log_p)
    candidates = priority.topk(width).indices
    merged = log_p.scatter(1, candidates, LOG_ZERO)
    mean_log_p = (merged.softmax(1) * merged).sum(1, keepdim=True)
    return (
        F.pad(candidates, (0, 1), value=OTHER),
        torch.cat([log_p.gather(1, candidates), mean_log_p], 1),
        F.pad(merged.logsumexp(1, keepdim=True) - mean_log_p, (width, 0)),
    )


def fit_label_shift(question: Question, image: Tensor) -> Callable[[Question], Question]:
    """Learn how to adjust the judge's logits to how frequent each value is among these answers.

    This is bias-corrected temperature scaling, for a judge that trained on another split. Without it, a value that is
    more frequent here than there would look like a guess.

    Args:
        question: The logits and the answers.
        image: (rows,) The image of each annotation row.

    Returns:
        A function that adjusts the logits of this question, about these or any other images.
    """
    most_rows = max(1, MOST_LOGITS_TO_CALIBRATE // question.logits.shape[1])
    logits = question.logits[image[:most_rows]]
    given = question.given[:most_rows]
    scale = torch.ones((), requires_grad=True)
    bias = torch.zeros(logits.shape[1], requires_grad=True)

    def objective() -> Tensor:
        loss = F.nll_loss(log_softmax(logits * scale + bias), given, ignore_index=-1, reduction="sum")
        return loss + (scale - 1).square() + bias.square().sum() / 8

    minimise(objective, [scale, bias], 30)
    factor, offset = scale.detach().clamp(min=0), bias.detach()

    def adjust(asked: Question) -> Question:
        adjusted = LazyRows(asked.logits.shape, lambda images: asked.logits[images] * factor + offset)
        return asked._replace(logits=adjusted.whole_if_small())

    return adjust


def fit_inverse_temperature(questions: Sequence[Question], image: Tensor) -> Tensor:
    """Return the factor on the logits with which they best predict the given answers (temperature scaling)."""
    most_rows = max(1, MOST_LOGITS_TO_CALIBRATE // sum(question.logits.shape[1] for question in questions))
    samples = []  # questions with the same number of values are joined, which is faster
    for width in sorted({question.logits.shape[1] for question in questions}):
        group = [question for question in questions if question.logits.shape[1] == width]
        logits = torch.cat([question.logits[image[:most_rows]] for question in group])
        samples.append((logits, torch.cat([question.given[:most_rows] for question in group])))
    log_scale = torch.zeros((), requires_grad=True)

    def objective() -> Tensor:
        scale = log_scale.clamp(-5, 3).exp()
        losses = [
            F.nll_loss(log_softmax(logits * scale), given, ignore_index=-1, reduction="sum")
            for logits, given in samples
        ]
        return torch.stack(losses).sum() + log_scale.square()

    minimise(objective, [log_scale], 10)
    return log_scale.detach().clamp(-5, 3).exp()
