"""Builds the answer model that a run has before anyone has answered. It assumes ordinary people, who are often wrong.

Such a person knows a concept with the probability `RELIABILITY`, and otherwise says a value as often as it occurs in
the data. An answer about a real concept has normal noise, and `RELIABILITY` is the share of its variance that is
signal. One person's mistakes about an image go together, so the weight of an answer is at most `cautious_weight`.

`RELIABILITY` and that limit were checked on the val images of the birds and of the blood cells.
`MODEL_LABELLED_RELIABILITY` has not been checked on real answers.
"""

import math

import torch
from torch import Tensor

from cbm_core.answers.answer_model import BIN_EDGES, AnswerModel, AnswerSettings, ConceptAnswers, Route, predict_prior
from cbm_core.answers.fitting import (
    RecordedRows,
    calibrate,
    cautious_weight,
    choose_route,
    frequencies_by_class,
    val_rows_needed,
    value_frequencies,
    values_by_concept,
)
from cbm_core.models.method import EncodedRows, Predictor
from cbm_core.schema import Concept, Schema

RELIABILITY = 0.6  # Cohen's kappa between a person's answers and the recorded concepts
MODEL_LABELLED_RELIABILITY = 0.3  # people agree less with concepts that a model labelled
REAL_ERROR = 0.25  # the model's squared error on a real concept's z-score, where no val split measures it
FEWEST_VAL_ROWS = 20
SIMULATED_ROWS = 1000  # a smaller val split is answered by several simulated people
BIN_MEDIANS = (-1.53, -0.89, -0.49, -0.16, 0.16, 0.49, 0.89, 1.53)  # of the bins that `BIN_EDGES` cut

# The weights of an answer, as fractions of `cautious_weight`.
FRACTIONS_TO_TRY: dict[Route, tuple[float, ...]] = {
    "classes": (1, 0.7, 0.5, 0.35, 0.25),
    "concepts": (1, 0.3, 0.1, 0.03),
}
FRACTION_WITHOUT_VAL: dict[Route, float] = {"classes": 0.5, "concepts": 0.3}


@torch.no_grad()
def assume_answer_model(
    predictor: Predictor, schema: Schema, train: RecordedRows, val: EncodedRows | None
) -> AnswerModel:
    """Build an answer model of ordinary people from the recorded concepts alone.

    Args:
        predictor: The trained model, on the CPU.
        schema: Its label and concepts.
        train: The training rows, which show the concepts of each class.
        val: Images that the predictor was not trained on, if there are any. Simulated people answer about them, to
            choose the route and the weight.

    Returns:
        An answer model with a temperature of 1, so that a prediction without answers does not change.
    """
    model = AnswerModel(schema, AnswerSettings(rows=len(train.label)))
    class_count = len(schema.label.classes)
    recorded = values_by_concept(model, train.concepts)
    frequencies = [value_frequencies(values, size) for values, size in zip(recorded, model.sizes, strict=True)]
    if class_count:
        for concept, values, overall, span in zip(schema.concepts, recorded, frequencies, model.spans, strict=True):
            by_class = frequencies_by_class(values, train.label, len(overall), class_count)
            model.log_likelihood[span] = (_confusion_matrix(concept, overall) @ by_class).log()
    model.known.fill_(REAL_ERROR)
    if val is None or len(val.label) < FEWEST_VAL_ROWS:
        _set_reliability(model, schema, frequencies)
        route: Route = "classes" if class_count else "concepts"
        model.update(route=route, weight=FRACTION_WITHOUT_VAL[route] * cautious_weight(schema))
        return model

    calibrate(model, predict_prior(predictor, val.features), RecordedRows(val.label, val.concepts))
    _set_reliability(model, schema, frequencies)
    rows = torch.arange(val_rows_to_simulate(schema)) % len(val.label)
    answers = _simulate_answers(schema, val.concepts[rows], frequencies)
    weights = {
        route: [fraction * cautious_weight(schema) for fraction in fractions]
        for route, fractions in FRACTIONS_TO_TRY.items()
    }
    prior = predict_prior(predictor, val.features[rows])
    choose_route(model, predictor, schema, prior, answers, val.label[rows], weights)
    if model.settings.route == "classes":
        # The temperature is about to be reset. Answers must not then outvote an underconfident model.
        model.update(weight=model.settings.weight * min(model.settings.temperature, 1))
    model.update(temperature=1.0)
    return model


def val_rows_to_simulate(schema: Schema) -> int:
    """Return the most val rows that `assume_answer_model` uses for a model with this `schema`."""
    return min(SIMULATED_ROWS, val_rows_needed(schema))


def answer_model_without_data(schema: Schema) -> AnswerModel:
    """Build an answer model for a bottleneck from its `schema` alone. Answers then move its concepts only a little."""
    weight = FRACTION_WITHOUT_VAL["concepts"] * cautious_weight(schema)
    model = AnswerModel(schema, AnswerSettings(route="concepts", weight=weight))
    model.known.fill_(REAL_ERROR)
    _set_reliability(model, schema, [torch.full((size,), 1 / size) for size in model.sizes])
    return model


def _reliability(concept: Concept) -> float:
    """Return the assumed probability that a person knows the concept."""
    return MODEL_LABELLED_RELIABILITY if concept.labelled_by else RELIABILITY


def _noise_variance(concept: Concept) -> float:
    """Return the variance of the noise in answers about a real concept, whose true values have a variance of 1."""
    return 1 / _reliability(concept) - 1


def _set_reliability(model: AnswerModel, schema: Schema, frequencies: list[Tensor]) -> None:
    """Fill in `model.known` and `model.guess`, which the route through the concepts reads."""
    for position, (concept, span) in enumerate(zip(schema.concepts, model.spans, strict=True)):
        if concept.kind == "real":
            model.guess[span] = _noise_variance(concept)
        else:
            model.known[position] = _reliability(concept)
            model.guess[span] = (1 - _reliability(concept)) * frequencies[position]


def _confusion_matrix(concept: Concept, frequencies: Tensor) -> Tensor:
    """Return p(answered value | recorded value) for an ordinary person, as (answered, recorded)."""
    reliability = _reliability(concept)
    if concept.kind != "real":
        return reliability * torch.eye(len(frequencies)) + (1 - reliability) * frequencies[:, None]
    edges = torch.tensor([-math.inf, *BIN_EDGES, math.inf])
    below_edge: Tensor = torch.special.ndtr(
        (edges[:, None] - torch.tensor(BIN_MEDIANS)) / math.sqrt(_noise_variance(concept))
    )
    return below_edge.diff(dim=0)


def _simulate_answers(schema: Schema, recorded: Tensor, frequencies: list[Tensor]) -> ConceptAnswers:
    """Draw an ordinary person's answer for each known value in the (rows, k) `recorded` concepts."""
    generator = torch.Generator().manual_seed(0)
    rows = len(recorded)
    columns = []
    for concept, truth, overall in zip(schema.concepts, recorded.T, frequencies, strict=True):
        if concept.kind == "real":
            columns.append(truth + math.sqrt(_noise_variance(concept)) * torch.randn(rows, generator=generator))
        else:
            guesses = torch.multinomial(overall, rows, replacement=True, generator=generator)
            columns.append(truth.where(torch.rand(rows, generator=generator) < _reliability(concept), guesses))
    return ConceptAnswers(torch.stack(columns, 1)).only(~recorded.isnan())
