"""What happens to a prediction as its concepts are corrected, group by group."""

from collections.abc import Iterator
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from cbm_core.errors import UserError
from cbm_core.evaluation.head_updates import HeadUpdates
from cbm_core.evaluation.metrics import Metrics, label_metrics, label_scores
from cbm_core.models.bottleneck import ConceptState, Correctable
from cbm_core.schema import Schema

Policy = Literal["random", "fixed", "uncertain"]
Invisible = Literal["zero", "skip", "truth"]
Curve = list[dict[str, Any]]
NOTICEABLE = 0.005  # of accuracy, or of the RMSE
NUMBERS_AT_ONCE = 2**21


@dataclass(frozen=True)
class Cases:
    """The annotation rows of a split, after the backbone."""

    features: Tensor
    label: Tensor
    answers: Tensor  # what an expert would say of each concept; NaN for no answer


def expert_answers(truth: Tensor, is_invisible: Tensor, invisible: Invisible) -> Tensor:
    return truth if invisible == "truth" else truth.masked_fill(is_invisible, 0 if invisible == "zero" else torch.nan)


class Interventions:
    def __init__(self, predictor: Correctable, schema: Schema, cases: Cases) -> None:
        self.predictor, self.schema, self.cases = predictor, schema, cases
        self.groups = list(dict.fromkeys(concept.group for concept in schema.concepts))
        positions = {group: position for position, group in enumerate(self.groups)}
        self.group_of_concept = torch.tensor([positions[concept.group] for concept in schema.concepts])
        self.head = HeadUpdates(predictor, self.group_of_concept[predictor.layout.concept_of_unit])
        self.metric = "rmse" if schema.label.is_real else "accuracy"

    @torch.no_grad()
    def _scores(self, turns: Tensor | None) -> list[Metrics]:
        """With no corrections, and then with each group in its turn added or, without `turns`, corrected alone."""
        points, scores = len(self.groups) + 1, dict[str, Tensor]()
        orders = None if turns is None else turns.expand(len(self.cases.label), -1)
        for rows, state in self._states():
            inputs, label = self.predictor.head_inputs(state, None), self.cases.label[rows]
            terms = self.head.terms(state, inputs, self.predictor.layout.as_units(self.cases.answers[rows]))
            if orders is not None:
                terms = terms[torch.arange(len(label))[:, None], orders[rows].argsort(1)].cumsum(1)
            outputs = self.head.label(self.head.first(inputs)[:, None] + F.pad(terms, (0, 0, 1, 0)))
            for name, values in label_scores(outputs.flatten(0, 1), label.repeat_interleave(points)).items():
                if name not in scores:  # small pieces kept between the large ones would fragment the heap
                    scores[name] = values.new_empty(points, len(self.cases.label))
                scores[name][:, rows] = values.view(-1, points).T
        return [label_metrics({name: own[point] for name, own in scores.items()}) for point in range(points)]

    def _states(self) -> Iterator[tuple[slice, ConceptState]]:
        widest = max(self.head.first.out_features, len(self.schema.label.classes))
        size = max(1, NUMBERS_AT_ONCE // max((len(self.groups) + 1) * widest, self.head.first.in_features))
        for start in range(0, len(self.cases.label), size):
            yield (rows := slice(start, start + size)), self.predictor.concepts(self.cases.features[rows])

    def curve(self, orders: Iterator[Tensor]) -> Curve:
        """The mean over orders, each correcting nested sets. An order gives each group's turn, from 0."""
        runs = [self._scores(turns) for turns in orders]
        curve: Curve = []
        for count, scores in enumerate(zip(*runs, strict=True)):
            point = {"groups": count, **{name: fmean(score[name] for score in scores) for name in scores[0]}}
            if len(scores) > 1:
                point[f"{self.metric}_std"] = stdev(score[self.metric] for score in scores)
            curve.append(point)
        return curve

    def random_orders(self, count: int, seed: int) -> Iterator[Tensor]:
        generator = torch.Generator().manual_seed(seed)
        for _ in range(count):
            yield torch.rand(len(self.cases.label), len(self.groups), generator=generator).argsort(1)

    def most_helpful_first(self) -> Tensor:
        """One order for all images, by how much each group helps when it alone is corrected."""
        alone = self._scores(None)[1:]
        costs = [(score["rmse"],) if "rmse" in score else (-score["accuracy"], score["nll"]) for score in alone]
        return torch.tensor(sorted(range(len(costs)), key=costs.__getitem__)).argsort()

    @torch.no_grad()
    def most_uncertain_first(self) -> Tensor:
        """Each image's own order, by the least sure concept of each group. Real concepts come last."""
        layout = self.predictor.layout
        if layout.is_real.all():
            raise UserError("Real-valued concepts have no uncertainty to order them by. Use --policy fixed or random.")
        probabilities = layout.probabilities(torch.cat([state.logits for _, state in self._states()]).double())
        top = _reduced(probabilities, layout.concept_of_unit, "amax")
        sureness = torch.where(layout.is_binary, torch.maximum(top, 1 - top), top).masked_fill(layout.is_real, 2)
        return _reduced(sureness, self.group_of_concept, "amin").argsort(dim=1, stable=True).argsort(1)


def _reduced(values: Tensor, owner_of_column: Tensor, how: str) -> Tensor:
    result = values.new_empty(len(values), int(owner_of_column.max()) + 1)
    return result.scatter_reduce_(1, owner_of_column.expand_as(values), values, how, include_self=False)


def harm(curve: Curve, rows: int) -> str | None:
    """A warning, if the curve ends worse than it starts, or dips on the way by more than chance would."""
    metric, sign = ("rmse", 1) if "rmse" in curve[0] else ("accuracy", -1)
    start = curve[0][metric]
    scale, variance = (start, start**2 / 2) if metric == "rmse" else (1, start * (1 - start))
    worst = max(curve, key=lambda point: sign * point[metric])
    ends_worse = sign * (curve[-1][metric] - start) > NOTICEABLE * scale
    if not ends_worse and sign * (worst[metric] - start) <= max(NOTICEABLE * scale, 2 * (variance / rows) ** 0.5):
        return None
    return (
        f"Correcting {'' if ends_worse else 'only some '}concepts makes this model worse: {metric} goes from "
        f"{start:.3f} to {worst[metric]:.3f} with {worst['groups']} of {len(curve) - 1} groups corrected."
    )
