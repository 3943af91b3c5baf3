"""Explains a bottleneck's prediction for one image, by trying each value of each concept.

The score of a prediction is the predicted class's logit minus the mean logit of all classes, or the real label. Each
finding has a score of its own, which is its logit.

A concept's contribution is the score, minus the mean of the scores with that concept set to each of its values. A real
concept is set to its training mean. So a concept that is absent can count for a class too. With a linear head, the
contribution is the weight times the input's distance from its midpoint, and the contributions add up to the score minus
the score of neutral concepts. With hidden layers they need not add up. They describe the model, not causes in the
world.

The concept to check next has the largest mutual information with the label, under the model's probabilities. For a real
label, it is the one that gives the label the largest variance. Real concepts have no probabilities, so they come last.
For findings, the information is added up over them.

The report's script does the same sums.
"""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from cbm_core.answers.answer_model import AnswerModel, ConceptAnswers, PriorPrediction
from cbm_core.answers.overrides import HeadUpdates
from cbm_core.models.bottleneck import ConceptState, Correctable
from cbm_core.models.concepts import ConceptLayout
from cbm_core.models.label_kinds import outcome_probabilities
from cbm_core.models.method import Predictor
from cbm_core.schema import Label, Schema

REAL_CONCEPT_ERROR = 0.5  # a real concept is assumed to be wrong by this many standard deviations, in either direction

Contributions = list[
    dict[str, float]
]  # for the one score, or for each finding's: by concept, the largest in size first


class Explanation(NamedTuple):
    """Why a bottleneck gave its prediction for one image."""

    by_score: Contributions
    check_next: str | None  # the concept that is most worth checking, or None if all have been answered

    @property
    def contributions(self) -> dict[str, float]:
        """The contributions to the one score of a class or of a real label."""
        (contributions,) = self.by_score
        return contributions


@torch.no_grad()
def explain(
    predictor: Correctable,
    schema: Schema,
    state: ConceptState,
    corrections: Tensor,
    winner: int | None = None,
    skipped: Tensor | None = None,
) -> Explanation:
    """Return each concept's contribution to one image's score, and the concept that is most worth checking.

    Args:
        predictor: The bottleneck, with its heads on the CPU.
        schema: Its label and concepts.
        state: The predicted concepts of one image.
        corrections: (1, k) codes that override the concepts, with NaN for no override.
        winner: The class to explain. By default, the predicted one.
        skipped: (1, k) true for concepts that must not be asked about again, as after "can't tell".
    """
    layout = predictor.layout
    concept_of_unit = layout.concept_of_unit
    is_real = layout.is_real[concept_of_unit]
    is_binary = layout.is_binary[concept_of_unit]
    head = HeadUpdates(predictor, torch.arange(layout.width))
    inputs = predictor.head_inputs(state, layout.as_units(corrections))
    first_output = head.first_layer(inputs)
    actual = head.label(first_output).double()
    units = predictor.probabilities(state.logits, corrections)
    if winner is None:
        winner = int(actual.argmax())

    def terms_for(targets: Tensor) -> Tensor:
        return head.terms(state, inputs, targets)[0]

    def outputs_with(terms: Tensor) -> Tensor:
        return head.label(first_output + terms).double()

    # Each unit is tried with a no and a yes. A yes for one category is also a no for the other categories.
    no_terms = terms_for((units - REAL_CONCEPT_ERROR).where(is_real, 0))
    yes_terms = terms_for((units + REAL_CONCEPT_ERROR).where(is_real, 1))
    if_no = outputs_with(no_terms)
    if_yes = outputs_with(_sum_by_concept(no_terms, layout)[concept_of_unit] - no_terms + yes_terms)

    scores = partial(_scores, schema.label, winner=winner)
    neutral = scores(if_yes).lerp(scores(if_no), is_binary[:, None].double() / 2)
    if is_real.any():
        neutral = scores(outputs_with(terms_for(torch.zeros_like(units)))).where(is_real[:, None], neutral)
    contributions = scores(actual) - _sum_by_concept(neutral, layout) / concept_of_unit.bincount()[:, None]

    is_open = corrections[0].isnan()
    if skipped is not None:
        is_open = is_open & ~skipped[0]
    if (is_open & ~layout.is_real).any():
        is_open = is_open & ~layout.is_real
    names = [concept.name for concept in schema.concepts]
    check_next = None
    if is_open.any():
        gain = _information_gain(schema.label, layout, units[0].double(), actual, if_no, if_yes)
        check_next = names[int(gain.masked_fill(~is_open, -torch.inf).argmax())]
    return Explanation(
        [_largest_first(dict(zip(names, row, strict=True))) for row in contributions.T.tolist()], check_next
    )


@torch.no_grad()
def evidence_contributions(
    model: AnswerModel, predictor: Predictor, schema: Schema, prior: PriorPrediction, answers: ConceptAnswers
) -> Contributions:
    """Return each concept's contribution to one image's score when answers are evidence, the largest in size first.

    It is the contribution of the concept as the model predicted it, plus what the score would lose without its answer.

    Args:
        model: The answer model.
        predictor: The trained model. If it has no bottleneck, only the answered concepts have contributions.
        schema: Its label and concepts.
        prior: What it predicts from the image alone.
        answers: One row of answers.
    """
    actual = model.posterior_label(predictor, prior, answers).double()
    winner = int(actual.argmax())
    by_score: Contributions = [{}]
    if isinstance(predictor, Correctable) and prior.state:
        predicted = explain(predictor, schema, prior.state, torch.full_like(answers.codes, torch.nan), winner)
        temperature = model.settings.temperature
        by_score = [{name: value / temperature for name, value in row.items()} for row in predicted.by_score]
    for position in (~answers.codes[0].isnan()).nonzero()[:, 0].tolist():
        other_answers = answers.only(torch.arange(len(schema.concepts)) != position)
        without = model.posterior_label(predictor, prior, other_answers).double()
        name = schema.concepts[position].name
        gains = _scores(schema.label, actual, winner) - _scores(schema.label, without, winner)
        for contributions, gain in zip(by_score, gains[0].tolist(), strict=True):
            contributions[name] = contributions.get(name, 0) + gain
    return list(map(_largest_first, by_score))


@torch.no_grad()
def concept_degrees(
    predictor: Correctable, schema: Schema, state: ConceptState, corrections: Tensor | None = None
) -> dict[str, float | dict[str, float]]:
    """Return how the label head reads each binary concept and each category, from 0 for a no to 1 for a yes.

    This is `unit_degrees` by name. Real concepts, and concepts that never varied in training, are left out.

    Args:
        predictor: The bottleneck.
        schema: Its label and concepts.
        state: The predicted concepts of one image.
        corrections: (1, k) codes that override the concepts, with NaN for no override.
    """
    degrees = unit_degrees(predictor, state, corrections)[0].tolist()
    by_name: dict[str, float | dict[str, float]] = {}
    for concept, units, varies in zip(schema.concepts, predictor.layout.units, predictor.varies, strict=True):
        if varies and concept.kind == "binary":
            by_name[concept.name] = degrees[units.start]
        elif varies and concept.kind == "categorical":
            by_name[concept.name] = dict(zip(concept.categories, degrees[units], strict=True))
    return by_name


@torch.no_grad()
def unit_degrees(predictor: Correctable, state: ConceptState, corrections: Tensor | None = None) -> Tensor:
    """Return where each unit's input to the label head lies between that for a no (0) and a yes (1), as (rows, units).

    For a head that reads probabilities this is the probability, and for a real concept the z-score. A head that reads
    logits knows a no and a yes by their typical logits. It can take 38% as nearly a yes, and go below 0 or above 1.

    Args:
        predictor: The bottleneck.
        state: The predicted concepts.
        corrections: (rows, k) codes that override the concepts, with NaN for no override.
    """

    def inputs_by_unit(targets: Tensor | None) -> Tensor:
        inputs: Tensor = predictor.head_inputs(state, targets).double().unflatten(1, (predictor.layout.width, -1))
        return inputs

    actual = inputs_by_unit(None if corrections is None else predictor.layout.as_units(corrections))
    no = inputs_by_unit(torch.zeros_like(state.logits))
    yes = inputs_by_unit(torch.ones_like(state.logits))
    squared_distance = (yes - no).square().sum(2)
    return torch.where(squared_distance > 0, ((actual - no) * (yes - no)).sum(2) / squared_distance, 0)


def _information_gain(
    label: Label, layout: ConceptLayout, units: Tensor, actual: Tensor, if_no: Tensor, if_yes: Tensor
) -> Tensor:
    """Return each concept's mutual information with the class, or the variance that it gives to a real label.

    `units` are the present probabilities. `if_no` and `if_yes` have the head's output after each answer for each unit.
    """
    is_real = layout.is_real[layout.concept_of_unit]
    chance_of_yes = units.where(~is_real, 0.5)
    # A no for a category is not an answer: its probability belongs to the yes of another category.
    chance_of_no = (1 - chance_of_yes) * (is_real | layout.is_binary[layout.concept_of_unit])

    def expected(of_no: Tensor, of_yes: Tensor) -> Tensor:
        return _sum_by_concept(chance_of_no[:, None] * of_no + chance_of_yes[:, None] * of_yes, layout)

    if actual.ndim == 1:
        no = (if_no - actual)[:, None]
        yes = (if_yes - actual)[:, None]
        return (expected(no.square(), yes.square()) - expected(no, yes).square())[:, 0]
    no = outcome_probabilities(label, if_no)
    yes = outcome_probabilities(label, if_yes)
    return (_entropy(expected(no, yes)) - expected(_entropy(no), _entropy(yes)))[:, 0]


def _sum_by_concept(by_unit: Tensor, layout: ConceptLayout) -> Tensor:
    """Add up the rows of `by_unit` that belong to each concept."""
    return by_unit.new_zeros(len(layout.units), *by_unit.shape[1:]).index_add_(0, layout.concept_of_unit, by_unit)


def _scores(label: Label, outputs: Tensor, winner: int) -> Tensor:
    """Return (n, scores): the class `winner`'s logit minus the mean logit, the real label, or each finding's logit."""
    if label.findings:
        return outputs
    return (outputs if label.is_real else outputs[:, winner] - outputs.mean(1))[:, None]


def _entropy(probabilities: Tensor) -> Tensor:
    """Return each row's entropy, as (rows, 1). `torch.special.entr` is slower, since it is not vectorised."""
    return -(probabilities * probabilities.clamp(min=1e-300).log()).sum(1, keepdim=True)


def _largest_first(contributions: dict[str, float]) -> dict[str, float]:
    """Return the contributions sorted by their absolute size."""
    return {name: contributions[name] for name in sorted(contributions, key=lambda name: -abs(contributions[name]))}
