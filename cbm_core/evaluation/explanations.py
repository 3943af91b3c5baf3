"""Why a bottleneck gave its prediction for one image, found by trying each value of each concept.

A concept's contribution is the prediction's score, less its mean score over that concept's values. For a linear head
this is the weight times the input's distance from its midpoint. The report's script does the same sums.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from cbm_core.evaluation.head_updates import HeadUpdates
from cbm_core.models.answers import AnswerModel, Answers, View
from cbm_core.models.bottleneck import ConceptState, Correctable
from cbm_core.models.method import Predictor
from cbm_core.schema import Schema

REAL_DOUBT = 0.5  # in standard deviations, either way: a real concept comes with no uncertainty of its own


class Explanation(NamedTuple):
    contributions: dict[str, float]  # the largest in size first
    check_next: str | None


@torch.no_grad()
def explain(
    predictor: Correctable, schema: Schema, state: ConceptState, corrections: Tensor, winner: int | None = None
) -> Explanation:
    """`state` and `corrections` have one row. By default, the class to explain is the predicted one."""
    head = HeadUpdates(predictor, torch.arange(predictor.layout.width))
    inputs = predictor.head_inputs(state, predictor.layout.as_units(corrections))
    first_output, units_now = head.first(inputs), predictor.probabilities(state.logits, corrections)
    actual, probabilities = head.label(first_output).double(), units_now[0].double()
    tried = (torch.zeros_like(units_now), torch.ones_like(units_now), units_now - REAL_DOUBT, units_now + REAL_DOUBT)
    absent, present, lower, higher = (head.terms(state, inputs, truth)[0] for truth in tried)

    def score(outputs: Tensor) -> Tensor:
        return _score(outputs, int(actual.argmax()) if winner is None else winner)

    def outputs_with(*terms: Tensor) -> Tensor:
        return head.label(first_output + torch.cat(terms)).double()

    contributions, worth, actual_score = {}, {}, score(actual)
    for position, (concept, units) in enumerate(zip(schema.concepts, predictor.layout.units, strict=True)):
        own = probabilities[units]
        if concept.kind == "real":
            neutral, chances = outputs_with(absent[units]), own.new_tensor([0.5, 0.5])
            answers = outputs_with(lower[units], higher[units])
        elif concept.kind == "binary":
            neutral = answers = outputs_with(absent[units], present[units])
            chances = torch.cat([1 - own, own])
        else:
            neutral = answers = outputs_with(absent[units].sum(0) - absent[units] + present[units])
            chances = own
        contributions[concept.name] = (actual_score - score(neutral).mean()).item()
        if corrections[0, position].isnan():
            worth[concept.name] = concept.kind != "real", _information(answers, chances)
    return Explanation(_ranked(contributions), max(worth, key=worth.__getitem__, default=None))


@torch.no_grad()
def explain_evidence(
    model: AnswerModel, predictor: Predictor, schema: Schema, view: View, answers: Answers
) -> dict[str, float]:
    """A concept's contribution as the model read it, plus what the score would lose without its answer."""
    actual, count = model.label(predictor, view, answers).double(), len(schema.concepts)
    winner, contributions = int(actual.argmax()), dict[str, float]()
    if isinstance(predictor, Correctable) and view.state:
        as_read = explain(predictor, schema, view.state, torch.full_like(answers.codes, torch.nan), winner)
        contributions = {name: own / model.settings.temperature for name, own in as_read.contributions.items()}
    for position in (~answers.codes[0].isnan()).nonzero()[:, 0].tolist():
        without = model.label(predictor, view, answers.only(torch.arange(count) != position)).double()
        name = schema.concepts[position].name
        contributions[name] = contributions.get(name, 0) + (_score(actual, winner) - _score(without, winner)).item()
    return _ranked(contributions)


def _score(outputs: Tensor, winner: int) -> Tensor:
    """The class's logit above the mean of all classes, or the real label."""
    return outputs if outputs.ndim == 1 else outputs[:, winner] - outputs.mean(1)


def _ranked(contributions: dict[str, float]) -> dict[str, float]:
    return dict(sorted(contributions.items(), key=lambda item: -abs(item[1])))


def _information(outputs: Tensor, chances: Tensor) -> float:
    """What the answer is expected to tell of the label: their mutual information, or a real label's variance."""
    if outputs.ndim == 1:
        return (chances @ (outputs - chances @ outputs).square()).item()
    given = outputs.softmax(1)
    return float(torch.special.entr(chances @ given).sum() - chances @ torch.special.entr(given).sum(1))
