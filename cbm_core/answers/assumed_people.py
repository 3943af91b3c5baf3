"""The answer model that a run has before anyone has answered. It assumes ordinary people, who are often wrong.

Such a person knows a concept with the chance `RELIABILITY`, and otherwise says a value as often as it occurs in the
data. An answer about a real concept has normal noise, and `RELIABILITY` is the share of its variance that is signal.
"""

import math

import torch
from torch import Tensor

from cbm_core.answers.answer_model import BIN_EDGES, AnswerModel, Answers, AnswerSettings, Route, view_of
from cbm_core.answers.fitting import (
    Recorded,
    calibrate,
    cautious_weight,
    choose_route,
    shares_by_class,
    val_rows_needed,
    value_positions,
    value_shares,
)
from cbm_core.models.method import Encoded, Predictor
from cbm_core.schema import Concept, Schema

RELIABILITY = 0.6  # Cohen's kappa between a person's answers and the recorded concepts
MODEL_LABELLED_RELIABILITY = 0.3  # a model's yes is less often a person's
REAL_ERROR = 0.25  # the model's squared error on a real concept's z-score, where no val split measures it
FEWEST_VAL_ROWS = 20
SIMULATED_ROWS = 1000  # a smaller val split is answered by several simulated people
SHARES_OF_WEIGHT: dict[Route, tuple[float, ...]] = {
    "classes": (1, 0.7, 0.5, 0.35, 0.25),
    "concepts": (1, 0.3, 0.1, 0.03),
}
SHARE_WITHOUT_VAL = 0.5  # of the cautious weight, through the classes
SHARE_WITHOUT_DATA = 0.3  # the same through the concepts
BIN_MIDDLES = (-1.53, -0.89, -0.49, -0.16, 0.16, 0.49, 0.89, 1.53)  # the medians of the bins of a z-score


@torch.no_grad()
def assume_answer_model(predictor: Predictor, schema: Schema, train: Recorded, val: Encoded | None) -> AnswerModel:
    """Build a model of ordinary people from the recorded concepts alone.

    `train` gives each class's concepts. `val` has images that the predictor was not trained on: simulated people
    answer them, to choose the route and the weight. The result leaves a prediction without answers as it is.
    """
    model, classes = AnswerModel(schema, AnswerSettings(rows=len(train.label))), len(schema.label.classes)
    recorded = value_positions(model, train.concepts)
    shares = [value_shares(values, size) for values, size in zip(recorded, model.sizes, strict=True)]
    if classes:
        for concept, values, overall, span in zip(schema.concepts, recorded, shares, model.spans, strict=True):
            by_class = shares_by_class(values, train.label, len(overall), classes)
            model.log_likelihood[span] = (_confusion(concept, overall) @ by_class).log()
    model.known.fill_(REAL_ERROR)
    if val is None or len(val.label) < FEWEST_VAL_ROWS:
        _set_reliability(model, schema, shares)
        route, share = ("classes", SHARE_WITHOUT_VAL) if classes else ("concepts", SHARE_WITHOUT_DATA)
        model.update(route=route, weight=share * cautious_weight(schema))
        return model

    calibrate(model, view_of(predictor, val.features), Recorded(val.label, val.concepts))
    _set_reliability(model, schema, shares)
    rows = torch.arange(val_rows_to_simulate(schema)) % len(val.label)
    answers = _simulate(schema, val.concepts[rows], shares)
    weights = {route: [share * cautious_weight(schema) for share in each] for route, each in SHARES_OF_WEIGHT.items()}
    choose_route(model, predictor, schema, view_of(predictor, val.features[rows]), answers, val.label[rows], weights)
    if model.settings.route == "classes":  # an underconfident model must not be outvoted once its temperature is gone
        model.update(weight=model.settings.weight * min(model.settings.temperature, 1))
    model.update(temperature=1.0)
    return model


def val_rows_to_simulate(schema: Schema) -> int:
    """The most rows of val that `assume_answer_model` needs."""
    return min(SIMULATED_ROWS, val_rows_needed(schema))


def answer_model_without_data(schema: Schema) -> AnswerModel:
    """A model of ordinary people for a bottleneck whose data is not at hand. Answers move its concepts a little."""
    model = AnswerModel(schema, AnswerSettings(route="concepts", weight=SHARE_WITHOUT_DATA * cautious_weight(schema)))
    model.known.fill_(REAL_ERROR)
    _set_reliability(model, schema, [torch.full((size,), 1 / size) for size in model.sizes])
    return model


def _reliability(concept: Concept) -> float:
    return MODEL_LABELLED_RELIABILITY if concept.labelled_by else RELIABILITY


def _noise_variance(concept: Concept) -> float:
    """Of the answers about a real concept, whose own variance is 1."""
    return 1 / _reliability(concept) - 1


def _set_reliability(model: AnswerModel, schema: Schema, shares: list[Tensor]) -> None:
    """Fill in what the route of the concepts reads."""
    for position, (concept, span) in enumerate(zip(schema.concepts, model.spans, strict=True)):
        if concept.kind == "real":
            model.guess[span] = _noise_variance(concept)
        else:
            model.known[position] = _reliability(concept)
            model.guess[span] = (1 - _reliability(concept)) * shares[position]


def _confusion(concept: Concept, shares: Tensor) -> Tensor:
    """(said, recorded): the chance that a person says each value, given the recorded one."""
    reliability = _reliability(concept)
    if concept.kind != "real":
        return reliability * torch.eye(len(shares)) + (1 - reliability) * shares[:, None]
    edges = torch.tensor([-math.inf, *BIN_EDGES, math.inf])
    below: Tensor = torch.special.ndtr(
        (edges[:, None] - torch.tensor(BIN_MIDDLES)) / math.sqrt(_noise_variance(concept))
    )
    return below.diff(dim=0)


def _simulate(schema: Schema, recorded: Tensor, shares: list[Tensor]) -> Answers:
    """A simulated person's answers for each row, where its concept is recorded."""
    generator, rows, columns = torch.Generator().manual_seed(0), len(recorded), []
    for concept, truth, overall in zip(schema.concepts, recorded.T, shares, strict=True):
        if concept.kind == "real":
            columns.append(truth + math.sqrt(_noise_variance(concept)) * torch.randn(rows, generator=generator))
        else:
            guesses = torch.multinomial(overall, rows, replacement=True, generator=generator)
            columns.append(truth.where(torch.rand(rows, generator=generator) < _reliability(concept), guesses))
    return Answers(torch.stack(columns, 1)).only(~recorded.isnan())
