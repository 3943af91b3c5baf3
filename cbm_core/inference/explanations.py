"""Why a bottleneck gave its prediction for one image, found by trying each value of each concept.

A concept's contribution is the prediction's score, less its mean score over that concept's values. For a linear head
this is the weight times the input's distance from its midpoint. The report's script does the same sums.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from cbm_core.answers.answer_model import AnswerModel, Answers, View
from cbm_core.answers.head_updates import HeadUpdates
from cbm_core.models.bottleneck import ConceptState, Correctable
from cbm_core.models.method import Predictor
from cbm_core.schema import Schema

REAL_DOUBT = 0.5  # in standard deviations, either way: a real concept comes with no uncertainty of its own


class Explanation(NamedTuple):
    contributions: dict[str, float]  # the largest in size first
    check_next: str | None


@torch.no_grad()
def explain(
    predictor: Correctable,
    schema: Schema,
    state: ConceptState,
    corrections: Tensor,
    winner: int | None = None,
    skipped: Tensor | None = None,
) -> Explanation:
    """Each concept's contribution to one image's score, and the concept that is most worth checking.

    `state`, `corrections` and `skipped` have one row. `winner` is the class to explain, by default the predicted one.
    `skipped` is true for the concepts that were answered with "can't tell", which are not asked about again.
    """
    head = HeadUpdates(predictor, torch.arange(predictor.layout.width))
    inputs = predictor.head_inputs(state, predictor.layout.as_units(corrections))
    first_output, units_now = head.first(inputs), predictor.probabilities(state.logits, corrections)
    actual, probabilities = head.label(first_output).double(), units_now[0].double()
    layout, winner = predictor.layout, int(actual.argmax()) if winner is None else winner
    owner = layout.concept_of_unit
    is_real, is_binary = layout.is_real[owner], layout.is_binary[owner]

    def by_concept(by_unit: Tensor) -> Tensor:
        return by_unit.new_zeros(len(layout.units), *by_unit.shape[1:]).index_add_(0, owner, by_unit)

    def outputs_with(terms: Tensor) -> Tensor:
        return head.label(first_output + terms).double()

    def terms(truth: Tensor) -> Tensor:
        return head.terms(state, inputs, truth)[0]

    # Each unit has two answers. A category's yes is a no to the others, and its own no is not an answer.
    absent, present = (
        terms((units_now + change).where(is_real, value)) for value, change in ((0, -REAL_DOUBT), (1, REAL_DOUBT))
    )
    no, yes = outputs_with(absent), outputs_with(by_concept(absent)[owner] - absent + present)
    chance_of_yes = probabilities.where(~is_real, 0.5)
    chance_of_no = (1 - chance_of_yes) * (is_real | is_binary)
    neutral = _score(yes, winner).lerp(_score(no, winner), is_binary.double() / 2)
    if is_real.any():
        neutral = _score(outputs_with(terms(torch.zeros_like(units_now))), winner).where(is_real, neutral)
    contributions = _score(actual, winner) - by_concept(neutral) / owner.bincount()

    def expected(of_no: Tensor, of_yes: Tensor) -> Tensor:
        return by_concept(chance_of_no[:, None] * of_no + chance_of_yes[:, None] * of_yes)

    # What the answer is expected to tell of the label: a real label's variance, or their mutual information.
    if actual.ndim == 1:
        no, yes = (no - actual)[:, None], (yes - actual)[:, None]
        worth = (expected(no.square(), yes.square()) - expected(no, yes).square())[:, 0]
    else:
        no, yes = no.softmax(1), yes.softmax(1)
        worth = (_entropy(expected(no, yes)) - expected(_entropy(no), _entropy(yes)))[:, 0]
    is_open, names = corrections[0].isnan(), [concept.name for concept in schema.concepts]
    is_open = is_open if skipped is None else is_open & ~skipped[0]
    is_open = is_open & ~layout.is_real if (is_open & ~layout.is_real).any() else is_open
    check_next = names[int(worth.masked_fill(~is_open, -torch.inf).argmax())] if is_open.any() else None
    return Explanation(_ranked(dict(zip(names, contributions.tolist(), strict=True))), check_next)


@torch.no_grad()
def explain_evidence(
    model: AnswerModel, predictor: Predictor, schema: Schema, view: View, answers: Answers
) -> dict[str, float]:
    """A concept's contribution as the model read it, plus what the score would lose without its answer."""
    actual, count = model.label(predictor, view, answers).double(), len(schema.concepts)
    winner, contributions = int(actual.argmax()), dict[str, float]()
    if isinstance(predictor, Correctable) and view.state:
        as_read = explain(predictor, schema, view.state, torch.full_like(answers.codes, torch.nan), winner)
        contributions = {name: value / model.settings.temperature for name, value in as_read.contributions.items()}
    for position in (~answers.codes[0].isnan()).nonzero()[:, 0].tolist():
        without = model.label(predictor, view, answers.only(torch.arange(count) != position)).double()
        name = schema.concepts[position].name
        contributions[name] = contributions.get(name, 0) + (_score(actual, winner) - _score(without, winner)).item()
    return _ranked(contributions)


@torch.no_grad()
def counts_as(
    predictor: Correctable, schema: Schema, state: ConceptState, corrections: Tensor | None = None
) -> dict[str, float | dict[str, float]]:
    """How the label head reads each binary concept and each category, from 0 for a no to 1 for a yes.

    `state` and `corrections` have one row. Real concepts, and those that never varied in training, are left out.
    """
    degrees = unit_degrees(predictor, state, corrections)[0].tolist()
    return {
        concept.name: dict(zip(concept.categories, degrees[units], strict=True))
        if concept.categories
        else degrees[units.start]
        for concept, units, varies in zip(schema.concepts, predictor.layout.units, predictor.varies, strict=True)
        if varies and concept.kind != "real"
    }


@torch.no_grad()
def unit_degrees(predictor: Correctable, state: ConceptState, corrections: Tensor | None = None) -> Tensor:
    """(rows, units): where each unit's input to the label head lies between that for a no (0) and a yes (1).

    For a head that reads probabilities this is the probability, and for a real concept the z-score. A head that reads
    logits knows a no and a yes by their typical logits. It can take 38% as nearly a yes, and go below 0 or above 1.
    """
    truth = None if corrections is None else predictor.layout.as_units(corrections)
    given, no, yes = (
        predictor.head_inputs(state, values).double().unflatten(1, (predictor.layout.width, -1))
        for values in (truth, torch.zeros_like(state.logits), torch.ones_like(state.logits))
    )
    squared_distance = (yes - no).square().sum(2)
    return torch.where(squared_distance > 0, ((given - no) * (yes - no)).sum(2) / squared_distance, 0)


def _score(outputs: Tensor, winner: int) -> Tensor:
    """The class's logit above the mean of all classes, or the real label."""
    return outputs if outputs.ndim == 1 else outputs[:, winner] - outputs.mean(1)


def _entropy(chances: Tensor) -> Tensor:
    """`torch.special.entr` is not vectorised."""
    return -(chances * chances.clamp(min=1e-300).log()).sum(1, keepdim=True)


def _ranked(contributions: dict[str, float]) -> dict[str, float]:
    return dict(sorted(contributions.items(), key=lambda item: -abs(item[1])))
