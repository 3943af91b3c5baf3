"""Fits an `AnswerModel` to given answers: counts how people answer, and chooses on val how far to believe them."""

import copy
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from cbm_core.answers.answer_model import AnswerModel, Answers, AnswerSettings, Levels, Route, View, view_of
from cbm_core.models.concepts import group_positions
from cbm_core.models.method import Predictor
from cbm_core.schema import Schema

TEMPERATURES = [2 ** (step / 8) for step in range(-16, 25)]
CLASS_WEIGHTS = [0.0, *(2 ** (step / 2) for step in range(-12, 1))]  # answers are correlated, so at most 1
CONCEPT_WEIGHTS = [0.0, *(3.0**step for step in range(-4, 7))]  # the largest is as good as an override
CLASS_PSEUDO_COUNT = 10  # pulls a class's own answers towards how people answer in general
CONFUSION_PSEUDO_COUNT = 4
TRUST_PSEUDO_COUNT = 20
MOST_TRUST = 2
LEAST_ERROR = 1e-4  # of a real concept, squared
VAL_NUMBERS = 2**21  # a few settings are chosen as well on some thousands of rows as on all
FEWEST_VAL_ROWS = 300
ENOUGH_FOR_ANY_WEIGHT = 100  # answered val rows. Fewer can choose a large weight by luck
INDEPENDENT_ANSWERS = 4  # so many concepts count in full. See `cautious_weight`


class Recorded(NamedTuple):
    """Annotation rows, as the data set has them."""

    label: Tensor
    concepts: Tensor


class Answered(NamedTuple):
    """Answers, each row beside an annotation row of its image."""

    rows: Tensor  # positions in `Recorded`
    answers: Answers
    is_asked: Tensor | None = None  # (rows, k). By default, everything was

    def take(self, rows: Tensor) -> "Answered":
        return Answered(self.rows[rows], self.answers[rows], None if self.is_asked is None else self.is_asked[rows])


class Fitted(NamedTuple):
    model: AnswerModel
    from_train: AnswerModel  # with the counts of train alone, to be scored on val


@torch.no_grad()
def fit_answer_model(
    predictor: Predictor,
    schema: Schema,
    recorded: Recorded,
    answered: Answered,
    val_features: Tensor,
    is_of_people: bool = True,
) -> Fitted:
    """Fit a model of the `answered` rows, which are people's or else the data's own concepts.

    The last rows of `recorded` are those of val, whose features are given. The others are those of train.
    """
    model = AnswerModel(schema, AnswerSettings(is_of_people=is_of_people))
    first_val = len(recorded.label) - len(val_features)
    limit = val_rows_needed(schema)
    val = Recorded(*(column[first_val:][:limit] for column in recorded))
    calibrate(model, view_of(predictor, val_features[:limit]), val)

    is_train = answered.rows < first_val
    held_out = (~is_train).nonzero()[:limit, 0]
    train = Recorded(*(column[:first_val] for column in recorded))
    _count(model, train, answered.take(is_train))
    rows = answered.rows[held_out]
    view = view_of(predictor, val_features[rows - first_val])
    largest = math.inf if len(rows) >= ENOUGH_FOR_ANY_WEIGHT or not is_of_people else cautious_weight(schema)
    weights: dict[Route, list[float]] = {
        "concepts": [weight for weight in CONCEPT_WEIGHTS if weight <= largest],
        "classes": [weight for weight in CLASS_WEIGHTS if weight <= largest],
    }
    choose_route(model, predictor, schema, view, answered.answers[held_out], recorded.label[rows], weights)
    model.update(rows=len(answered.rows))
    from_train = copy.deepcopy(model)
    _count(model, recorded, answered)
    return Fitted(model, from_train)


def val_rows_needed(schema: Schema) -> int:
    """How many val rows are enough to choose an answer model's settings."""
    units = sum(concept.width for concept in schema.concepts)
    return max(FEWEST_VAL_ROWS, VAL_NUMBERS // max(len(schema.label.classes), units))


def cautious_weight(schema: Schema) -> float:
    """The largest weight for answers whose mistakes have not been measured.

    One person's mistakes about one image go together, so the more concepts there are, the less each answer adds.
    """
    return min(1.0, math.sqrt(INDEPENDENT_ANSWERS / len(schema.concepts)))


def _label_loss(output: Tensor, label: Tensor) -> float:
    return (F.mse_loss if label.is_floating_point() else F.cross_entropy)(output, label).item()


def calibrate(model: AnswerModel, view: View, val: Recorded) -> None:
    """Set the temperatures of the label and of the concepts, and the model's errors on real concepts."""

    def best(loss: Callable[[float], float], choices: Iterable[float]) -> float:
        return min(sorted(choices, key=lambda choice: abs(choice - 1)), key=loss)

    if not val.label.is_floating_point():
        smoothing = 1 / (len(val.label) + 2) / view.output.shape[1]  # or a split without a mistake would mean certainty
        loss = partial(F.cross_entropy, target=val.label, label_smoothing=smoothing)
        model.update(temperature=best(lambda own: loss(view.output / own).item(), TEMPERATURES))
    if view.state is None:
        return
    layout, logits, is_known = model.layout, view.state.logits, ~val.concepts.isnan()
    is_scored = is_known & ~layout.is_real
    choices = [choice for choice in TEMPERATURES[::2] if choice >= 1]
    model.update(
        concept_temperature=best(lambda own: layout.loss(logits / own, val.concepts)[is_scored].sum().item(), choices),
    )
    errors = (layout.loss(logits, val.concepts) * is_known).sum(0)
    model.known.copy_((errors + 1) / (is_known.sum(0) + 1))  # `_count` replaces those of the other kinds


def _count(model: AnswerModel, recorded: Recorded, answered: Answered) -> None:
    """How often each value is said: of each recorded value, and of each class."""
    classes, codes = model.log_likelihood.shape[1], answered.answers.codes
    truth, said = value_positions(model, recorded.concepts), value_positions(model, codes)
    overall = [value_shares(values, size) for values, size in zip(truth, model.sizes, strict=True)]
    kappa = _agreement(model, truth[:, answered.rows], said, overall, answered.answers.levels)
    asked = len(codes) if answered.is_asked is None else answered.is_asked.sum(0)
    model.answer_rate.copy_(((said >= 0).sum(1) + 1) / (asked + 1))
    for j, (size, span) in enumerate(zip(model.sizes, model.spans, strict=True)):
        pooled = kappa * torch.eye(size) + (1 - kappa) * _shares(_counts(said[j], size) + size * overall[j])
        confusion = _table(truth[j, answered.rows], said[j], size, size) + CONFUSION_PSEUDO_COUNT * pooled
        if model.layout.is_real[j]:
            errors = (codes[:, j] - recorded.concepts[answered.rows, j]).square()
            model.guess[span] = ((errors.nansum() + 1 - kappa) / ((errors >= 0).sum() + 1)).clamp(min=LEAST_ERROR)
        else:  # a wrong answer can only be a guess
            mistakes, chances = confusion.sum(0) - confusion.diagonal(), confusion.sum() - confusion.sum(1)
            model.guess[span] = mistakes / chances.clamp(min=1)
            model.known[j] = (1 - model.guess[span].sum()).clamp(min=0)
        if classes:
            by_class = shares_by_class(truth[j], recorded.label, size, classes)
            own = _table(said[j], recorded.label[answered.rows], size, classes)
            model.log_likelihood[span] = _shares(own + CLASS_PSEUDO_COUNT * _shares(confusion.T) @ by_class).log()


def _agreement(
    model: AnswerModel, truth: Tensor, said: Tensor, overall: list[Tensor], levels: Mapping[str, Levels]
) -> Tensor:
    """Cohen's kappa between the answers and the record. It also sets the trust in each level."""
    is_paired = ((truth >= 0) & (said >= 0)).T
    chance = torch.stack([shares[own.long()] for shares, own in zip(overall, said, strict=True)], 1)
    gained, room = ((said == truth).T.float() - chance) * is_paired, (1 - chance) * is_paired
    kappa: Tensor = ((gained.sum() + 0.5) / (room.sum() + 1)).clamp(0.01, 1)
    trust, expected = {}, room * kappa
    for kind, own in levels.items():  # each explains what those before it leave
        factors = _trust(own, gained, expected, kappa)
        trust[kind], expected = dict(zip(own.names, factors.tolist(), strict=True)), expected * factors[own.codes]
    model.update(trust=trust)
    return kappa


def _counts(values: Tensor, size: int) -> Tensor:
    return values[values >= 0].bincount(minlength=size)


def value_shares(values: Tensor, size: int) -> Tensor:
    """(size,): how common each of a concept's values is, kept away from 0."""
    return _shares(_counts(values, size) + 1)


def shares_by_class(values: Tensor, label: Tensor, size: int, classes: int) -> Tensor:
    """(size, classes): the same within each class."""
    return _shares(_table(values, label, size, classes) + value_shares(values, size)[:, None])


def value_positions(model: AnswerModel, codes: Tensor) -> Tensor:
    """(k, rows): each code's position among its concept's values, with -1 for no answer."""
    parts = codes.split(max(1, VAL_NUMBERS // codes.shape[1]))
    return torch.cat([model.values(part).masked_fill(part.isnan(), -1).short() for part in parts]).T.contiguous()


def _shares(counts: Tensor) -> Tensor:
    return counts / counts.sum(0)


def _table(first: Tensor, second: Tensor, rows: int, columns: int) -> Tensor:
    cells = (first.long() * columns + second)[(first >= 0) & (second >= 0)]
    return cells.bincount(minlength=rows * columns).view(rows, columns).float()


def _trust(levels: Levels, gained: Tensor, expected: Tensor, kappa: Tensor) -> Tensor:
    """Each level's agreement beyond chance, as a multiple of the usual one. With few answers it stays near 1."""
    codes, prior = levels.codes.flatten(), TRUST_PSEUDO_COUNT * kappa
    sums = [torch.zeros(len(levels.names)).index_add_(0, codes, each.flatten()) + prior for each in (gained, expected)]
    return (sums[0] / sums[1]).clamp(0, MOST_TRUST)


def choose_route(
    model: AnswerModel,
    predictor: Predictor,
    schema: Schema,
    view: View,
    answers: Answers,
    label: Tensor,
    candidates: Mapping[Route, Sequence[float]],
) -> None:
    """Set the route and the weight, among the `candidates`, with the lowest loss after a few answers and after all."""
    groups, group_of_concept = group_positions(schema.concepts)
    turns = torch.rand(len(label), len(groups), generator=torch.Generator().manual_seed(0)).argsort(1)
    subsets = [answers.only(turns[:, group_of_concept] < len(groups) / 4), answers]
    losses: dict[tuple[Route, float], float] = {}
    for weight in candidates["concepts"] if view.state else ():
        model.update(route="concepts", weight=weight)
        losses["concepts", weight] = sum(_label_loss(model.label(predictor, view, own), label) for own in subsets)
    if schema.label.classes:
        model.update(weight=1.0)
        start, sums = view.output / model.settings.temperature, []
        for own in subsets:
            values, weights = model.first_value + model.values(own.codes), model.weights(own)
            sums.append(F.embedding_bag(values, model.log_likelihood, mode="sum", per_sample_weights=weights))
        for weight in candidates["classes"]:
            losses["classes", weight] = sum(_label_loss(start + weight * total, label) for total in sums)
    route, weight = min(losses, key=losses.__getitem__)
    model.update(route=route, weight=weight)
