"""Fits an `AnswerModel` to given answers: counts how people answer, and chooses on val how far to believe them.

The temperature, the route and the weight are chosen on val, with the counts of train. Then the counts are taken again
from train and val together.
"""

import copy
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from cbm_core.answers.answer_model import (
    AnswerLevels,
    AnswerModel,
    AnswerSettings,
    ConceptAnswers,
    PriorPrediction,
    Route,
    predict_prior,
)
from cbm_core.models.concepts import group_positions
from cbm_core.models.label_kinds import as_classes
from cbm_core.models.method import Predictor
from cbm_core.schema import Schema

TEMPERATURES = [2 ** (step / 8) for step in range(-16, 25)]
CLASS_WEIGHTS = [0.0, *(2 ** (step / 2) for step in range(-12, 1))]  # answers are correlated, so at most 1
CONCEPT_WEIGHTS = [0.0, *(3.0**step for step in range(-4, 7))]  # the largest acts like an override
CLASS_PSEUDO_COUNT = 10  # pulls p(answer | class) towards how people answer for that class's recorded concepts
CONFUSION_PSEUDO_COUNT = 4  # pulls one concept's confusion matrix towards the agreement over all concepts
TRUST_PSEUDO_COUNT = 20  # pulls the trust in an annotator or a certainty towards 1
MOST_TRUST = 2
LEAST_SQUARED_ERROR = 1e-4  # of the answers about a real concept
VAL_NUMBERS = 2**21  # limits rows × width. Some thousands of rows are enough to choose a few settings
FEWEST_VAL_ROWS = 300
ROWS_FOR_ANY_WEIGHT = 100  # with fewer answered val rows, a weight above `cautious_weight` could win by luck
INDEPENDENT_ANSWERS = 4  # up to this many concepts, `cautious_weight` is 1


class RecordedRows(NamedTuple):
    """Annotation rows, as the data set has them."""

    label: Tensor  # (rows,)
    concepts: Tensor  # (rows, k)


class PairedAnswers(NamedTuple):
    """Rows of answers, each paired with an annotation row of the same image."""

    rows: Tensor  # for each row of answers, a position in `RecordedRows`
    answers: ConceptAnswers
    is_asked: Tensor | None = None  # (rows, k). None means that everything was asked

    def select(self, rows: Tensor) -> "PairedAnswers":
        """Return the pairs that the mask or the indices `rows` select."""
        is_asked = None if self.is_asked is None else self.is_asked[rows]
        return PairedAnswers(self.rows[rows], self.answers[rows], is_asked)


class FittedAnswerModels(NamedTuple):
    """Two answer models that have the same settings, and differ in the answers that they counted."""

    model: AnswerModel  # has counted train and val
    from_train: AnswerModel  # has counted only train, so it can be scored on val


@torch.no_grad()
def fit_answer_model(
    predictor: Predictor,
    schema: Schema,
    recorded: RecordedRows,
    paired: PairedAnswers,
    val_features: Tensor,
    is_of_people: bool = True,
) -> FittedAnswerModels:
    """Fit an answer model to given answers.

    Args:
        predictor: The trained model, on the CPU.
        schema: Its label and concepts.
        recorded: The annotation rows of train, followed by those of val.
        paired: The answers about those rows.
        val_features: The encoder's output for each val row.
        is_of_people: Whether people gave the answers. Otherwise they are the data's recorded concepts.

    Returns:
        The answer model, and a copy that has not counted the answers about val.
    """
    model = AnswerModel(schema, AnswerSettings(is_of_people=is_of_people))
    first_val = len(recorded.label) - len(val_features)
    limit = val_rows_needed(schema)
    val = RecordedRows(*(column[first_val:][:limit] for column in recorded))
    calibrate(model, predict_prior(predictor, val_features[:limit]), val)

    is_train = paired.rows < first_val
    train = RecordedRows(*(column[:first_val] for column in recorded))
    _count_answers(model, train, paired.select(is_train))

    held_out = (~is_train).nonzero()[:limit, 0]
    rows = paired.rows[held_out]
    prior = predict_prior(predictor, val_features[rows - first_val])
    largest = math.inf if len(rows) >= ROWS_FOR_ANY_WEIGHT or not is_of_people else cautious_weight(schema)
    weights: dict[Route, list[float]] = {
        "concepts": [weight for weight in CONCEPT_WEIGHTS if weight <= largest],
        "classes": [weight for weight in CLASS_WEIGHTS if weight <= largest],
    }
    choose_route(model, predictor, schema, prior, paired.answers[held_out], recorded.label[rows], weights)
    model.update(rows=len(paired.rows))

    from_train = copy.deepcopy(model)
    _count_answers(model, recorded, paired)
    return FittedAnswerModels(model, from_train)


def val_rows_needed(schema: Schema) -> int:
    """Return how many val rows are enough to choose the settings of an answer model for `schema`."""
    units = sum(concept.width for concept in schema.concepts)
    return max(FEWEST_VAL_ROWS, VAL_NUMBERS // max(schema.label.width, units))


def cautious_weight(schema: Schema) -> float:
    """Return the largest weight for answers whose mistakes have not been measured: 2 / √k, and at most 1.

    One person's mistakes about one image go together, so the more concepts `schema` has, the less each answer adds.
    """
    return min(1.0, math.sqrt(INDEPENDENT_ANSWERS / len(schema.concepts)))


def calibrate(model: AnswerModel, prior: PriorPrediction, val: RecordedRows) -> None:
    """Choose the temperatures of the label and of the concepts, and measure the squared errors on real concepts.

    Args:
        model: The answer model to change.
        prior: What the predictor says about the val rows.
        val: The truth about those rows.
    """
    if not val.label.is_floating_point():
        # Without label smoothing, a val split with no mistake would make the model certain.
        smoothing = 1 / (len(val.label) + 2) / prior.output.shape[1]

        def label_loss(temperature: float) -> float:
            return F.cross_entropy(prior.output / temperature, val.label, label_smoothing=smoothing).item()

        model.update(temperature=_best_temperature(label_loss, TEMPERATURES))
    if prior.state is None:
        return
    layout = model.layout
    logits = prior.state.logits
    is_known = ~val.concepts.isnan()
    is_scored = is_known & ~layout.is_real

    def concept_loss(temperature: float) -> float:
        return layout.loss(logits / temperature, val.concepts)[is_scored].sum().item()

    softening = [temperature for temperature in TEMPERATURES[::2] if temperature >= 1]
    model.update(concept_temperature=_best_temperature(concept_loss, softening))
    errors = (layout.loss(logits, val.concepts) * is_known).sum(0)
    model.known.copy_((errors + 1) / (is_known.sum(0) + 1))  # the entries of other kinds of concept are replaced later


def choose_route(
    model: AnswerModel,
    predictor: Predictor,
    schema: Schema,
    prior: PriorPrediction,
    answers: ConceptAnswers,
    label: Tensor,
    candidates: Mapping[Route, Sequence[float]],
) -> None:
    """Set the route and the weight that give the lowest loss, after a quarter of the answers and after all of them.

    Args:
        model: The answer model to change.
        predictor: The trained model.
        schema: Its label and concepts.
        prior: What it predicts for some held-out rows.
        answers: The answers about those rows.
        label: Their true labels.
        candidates: The weights to try on each route.
    """
    groups, group_of_concept = group_positions(schema.concepts)
    turns = torch.rand(len(label), len(groups), generator=torch.Generator().manual_seed(0)).argsort(1)
    subsets = [answers.only(turns[:, group_of_concept] < len(groups) / 4), answers]
    losses: dict[tuple[Route, float], float] = {}
    if prior.state is not None:
        for weight in candidates["concepts"]:
            model.update(route="concepts", weight=weight)
            outputs = (model.posterior_label(predictor, prior, subset) for subset in subsets)
            losses["concepts", weight] = sum(_label_loss(output, label) for output in outputs)
    if schema.label.classes:
        model.update(weight=1.0)
        prior_logits = prior.output / model.settings.temperature
        totals = [_summed_log_likelihood(model, subset) for subset in subsets]
        for weight in candidates["classes"]:
            losses["classes", weight] = sum(_label_loss(prior_logits + weight * total, label) for total in totals)
    route, weight = min(losses, key=losses.__getitem__)
    model.update(route=route, weight=weight)


def values_by_concept(model: AnswerModel, codes: Tensor) -> Tensor:
    """Return `model.value_indices` of the (rows, k) `codes`, transposed to (k, rows) and with -1 for no answer."""
    chunks = codes.split(max(1, VAL_NUMBERS // codes.shape[1]))
    indices = [model.value_indices(chunk).masked_fill(chunk.isnan(), -1).short() for chunk in chunks]
    return torch.cat(indices).T.contiguous()


def value_frequencies(values: Tensor, size: int) -> Tensor:
    """Return the smoothed frequency of each of one concept's `size` values, among `values` that are not -1."""
    return _normalised(_count_values(values, size) + 1)


def frequencies_by_class(values: Tensor, label: Tensor, size: int, class_count: int) -> Tensor:
    """Return the smoothed frequency of each value of one concept within each class, as (size, class_count).

    Args:
        values: Each row's value of the concept, or -1 if it has none.
        label: Each row's class.
        size: How many values the concept has.
        class_count: How many classes there are.
    """
    counts = _contingency_table(values, label, size, class_count)
    return _normalised(counts + value_frequencies(values, size)[:, None])


def _best_temperature(loss: Callable[[float], float], temperatures: Iterable[float]) -> float:
    """Return the temperature with the lowest loss. A tie goes to the one nearest to 1."""
    return min(sorted(temperatures, key=lambda temperature: abs(temperature - 1)), key=loss)


def _label_loss(output: Tensor, label: Tensor) -> float:
    """Return the mean squared error of a real label, or the cross-entropy of a class label or of the findings."""
    output, label = as_classes(output, label)
    loss = F.mse_loss if label.is_floating_point() else F.cross_entropy
    return loss(output, label).item()


def _summed_log_likelihood(model: AnswerModel, answers: ConceptAnswers) -> Tensor:
    """Return the weighted sum of log p(answer | class) over each row's answers, as (rows, classes)."""
    values = model.first_value + model.value_indices(answers.codes)
    return F.embedding_bag(values, model.log_likelihood, mode="sum", per_sample_weights=model.answer_weights(answers))


def _count_answers(model: AnswerModel, recorded: RecordedRows, paired: PairedAnswers) -> None:
    """Fill in the model's tables by counting how often each answer is given, for each recorded value and each class."""
    class_count = model.log_likelihood.shape[1]
    codes = paired.answers.codes
    truth = values_by_concept(model, recorded.concepts)
    answered = values_by_concept(model, codes)
    overall = [value_frequencies(values, size) for values, size in zip(truth, model.sizes, strict=True)]
    kappa, trust = _measure_agreement(truth[:, paired.rows], answered, overall, paired.answers.levels)
    model.update(trust=trust)
    times_asked = len(codes) if paired.is_asked is None else paired.is_asked.sum(0)
    model.answer_rate.copy_(((answered >= 0).sum(1) + 1) / (times_asked + 1))
    for j, (size, span) in enumerate(zip(model.sizes, model.spans, strict=True)):
        guesses = _normalised(_count_values(answered[j], size) + size * overall[j])
        pooled = kappa * torch.eye(size) + (1 - kappa) * guesses
        confusion = _contingency_table(truth[j, paired.rows], answered[j], size, size) + CONFUSION_PSEUDO_COUNT * pooled
        if model.layout.is_real[j]:
            errors = (codes[:, j] - recorded.concepts[paired.rows, j]).square()
            mean_error = (errors.nansum() + 1 - kappa) / ((errors >= 0).sum() + 1)
            model.guess[span] = mean_error.clamp(min=LEAST_SQUARED_ERROR)
        else:  # a wrong answer can only be a guess
            times_wrong = confusion.sum(0) - confusion.diagonal()
            chances_to_be_wrong = confusion.sum() - confusion.sum(1)
            model.guess[span] = times_wrong / chances_to_be_wrong.clamp(min=1)
            model.known[j] = (1 - model.guess[span].sum()).clamp(min=0)
        if class_count:
            by_class = frequencies_by_class(truth[j], recorded.label, size, class_count)
            counts = _contingency_table(answered[j], recorded.label[paired.rows], size, class_count)
            pseudo_counts = CLASS_PSEUDO_COUNT * _normalised(confusion.T) @ by_class
            model.log_likelihood[span] = _normalised(counts + pseudo_counts).log()


def _measure_agreement(
    truth: Tensor, answered: Tensor, frequencies: list[Tensor], levels_by_kind: Mapping[str, AnswerLevels]
) -> tuple[Tensor, dict[str, dict[str, float]]]:
    """Return Cohen's kappa between the (k, rows) answers and truth, and the trust in each annotator and certainty."""
    is_paired = ((truth >= 0) & (answered >= 0)).T
    chance = torch.stack([overall[values.long()] for overall, values in zip(frequencies, answered, strict=True)], 1)
    above_chance = ((answered == truth).T.float() - chance) * is_paired
    most_above_chance = (1 - chance) * is_paired
    kappa: Tensor = ((above_chance.sum() + 0.5) / (most_above_chance.sum() + 1)).clamp(0.01, 1)
    trust = {}
    expected = most_above_chance * kappa
    for kind, levels in levels_by_kind.items():  # each kind explains only what the kinds before it have not
        factors = _trust_factors(levels, above_chance, expected, kappa)
        trust[kind] = dict(zip(levels.names, factors.tolist(), strict=True))
        expected = expected * factors[levels.codes]
    return kappa, trust


def _trust_factors(levels: AnswerLevels, above_chance: Tensor, expected: Tensor, kappa: Tensor) -> Tensor:
    """Return each level's agreement beyond chance, relative to the expected one. With few answers it stays near 1."""

    def sum_by_level(values: Tensor) -> Tensor:
        sums = torch.zeros(len(levels.names)).index_add_(0, levels.codes.flatten(), values.flatten())
        return sums + TRUST_PSEUDO_COUNT * kappa

    return (sum_by_level(above_chance) / sum_by_level(expected)).clamp(0, MOST_TRUST)


def _count_values(values: Tensor, size: int) -> Tensor:
    """Return how often each of 0 to `size` - 1 occurs in `values`."""
    return values[values >= 0].bincount(minlength=size)


def _normalised(counts: Tensor) -> Tensor:
    """Return the counts divided by their sum along the first dimension."""
    return counts / counts.sum(0)


def _contingency_table(first: Tensor, second: Tensor, rows: int, columns: int) -> Tensor:
    """Return the (rows, columns) counts of each pair of a `first` and a `second` value, leaving out pairs with -1."""
    cells = (first.long() * columns + second)[(first >= 0) & (second >= 0)]
    return cells.bincount(minlength=rows * columns).view(rows, columns).float()
