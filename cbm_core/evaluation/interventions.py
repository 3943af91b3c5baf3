"""What happens to a prediction as its concepts are corrected, group by group."""

from collections.abc import Iterator
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import Any, Literal

import torch
from torch import Tensor

from cbm_core.errors import UserError
from cbm_core.evaluation.metrics import Metrics, label_metrics, label_scores
from cbm_core.models.bottleneck import Correctable
from cbm_core.schema import Schema

Policy = Literal["random", "fixed", "uncertain"]
Invisible = Literal["zero", "skip", "truth"]
Curve = list[dict[str, Any]]
NOTICEABLE = 0.005  # of accuracy, or of the RMSE


@dataclass(frozen=True)
class Cases:
    """The annotation rows of a split, after the backbone."""

    features: Tensor
    label: Tensor
    answers: Tensor  # what an expert would say of each concept; NaN for no answer


def expert_answers(truth: Tensor, is_invisible: Tensor, invisible: Invisible) -> Tensor:
    return truth if invisible == "truth" else truth.masked_fill(is_invisible, 0 if invisible == "zero" else torch.nan)


class Interventions:
    @torch.no_grad()
    def __init__(self, predictor: Correctable, schema: Schema, cases: Cases) -> None:
        self.predictor, self.schema, self.cases = predictor, schema, cases
        self.groups = list(dict.fromkeys(concept.group for concept in schema.concepts))
        self.group_of_concept = torch.tensor([self.groups.index(concept.group) for concept in schema.concepts])
        self.state = predictor.concepts(cases.features)
        self.metric = "rmse" if schema.label.is_real else "accuracy"

    @torch.no_grad()
    def score(self, is_corrected: Tensor) -> Metrics:
        """`is_corrected` flags groups: (G,) for all rows alike, or (R, G)."""
        corrections = self.cases.answers.where(is_corrected[..., self.group_of_concept], torch.nan)
        return label_metrics(label_scores(self.predictor.label(self.state, corrections), self.cases.label))

    def curve(self, orders: Iterator[Tensor]) -> Curve:
        """The mean over orders, each correcting nested sets. An order gives each group's turn, from 0."""
        runs = [[self.score(turns < count) for count in range(len(self.groups) + 1)] for turns in orders]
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
        alone = [self.score(only) for only in torch.eye(len(self.groups), dtype=torch.bool)]
        costs = [(score["rmse"],) if "rmse" in score else (-score["accuracy"], score["nll"]) for score in alone]
        return torch.tensor(sorted(range(len(costs)), key=costs.__getitem__)).argsort()

    def most_uncertain_first(self) -> Tensor:
        """Each image's own order, by the least sure concept of each group. Real concepts come last."""
        layout = self.predictor.layout
        if layout.is_real.all():
            raise UserError("Real-valued concepts have no uncertainty to order them by. Use --policy fixed or random.")
        probabilities = layout.probabilities(self.state.logits.double())
        top = torch.stack([probabilities[:, units].amax(1) for units in layout.units], dim=1)
        sureness = torch.where(layout.is_binary, torch.maximum(top, 1 - top), top).masked_fill(layout.is_real, 2)
        by_group = [sureness[:, self.group_of_concept == group].amin(1) for group in range(len(self.groups))]
        return torch.stack(by_group, dim=1).argsort(dim=1, stable=True).argsort(1)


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
