"""What happens to a prediction as its concepts are corrected, group by group."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from statistics import fmean, stdev
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from cbm_core.answers.answer_model import Answers, View, view_of
from cbm_core.answers.uses import Evidence, Override, Use
from cbm_core.errors import UserError
from cbm_core.evaluation.collecting import Columns
from cbm_core.evaluation.metrics import Metrics, label_metrics, label_scores
from cbm_core.models.bottleneck import Asking, Correctable
from cbm_core.models.method import Predictor
from cbm_core.schema import Schema

Policy = Literal["random", "fixed", "uncertain", "informative", "learnt"]
Invisible = Literal["zero", "skip", "truth"]
Curve = list[dict[str, Any]]
NOTICEABLE = 0.005  # of accuracy, or of the RMSE
NUMBERS_AT_ONCE = 2**21
QUESTIONS_CHOSEN_IN_TURN = 32  # later ones keep the order that they have then, so the cost stays linear in the groups


@dataclass(frozen=True)
class Cases:
    """The annotation rows of a split after the backbone, each with what one person says of it."""

    features: Tensor
    label: Tensor
    answers: Answers


def expert_answers(truth: Tensor, is_invisible: Tensor, invisible: Invisible) -> Tensor:
    return truth if invisible == "truth" else truth.masked_fill(is_invisible, 0 if invisible == "zero" else torch.nan)


class Interventions:
    def __init__(self, predictor: Predictor, schema: Schema, cases: Cases, use: Use | None = None) -> None:
        """By default, the answers override the concepts."""
        if use is None:
            assert isinstance(predictor, Correctable)
            use = Override(predictor, schema)
        self.predictor, self.cases, self.use, self.groups = predictor, cases, use, use.groups
        self.metric = "rmse" if schema.label.is_real else "accuracy"

    @torch.no_grad()
    def _columns(self, turns: Tensor | None, score: Callable[[Tensor, Tensor], Columns] = label_scores) -> Columns:
        """(points, rows): with no answers, and then with each group in its turn added or, without `turns`, alone."""
        points, scores = len(self.groups) + 1, dict[str, Tensor]()
        orders = None if turns is None else turns.expand(len(self.cases.label), -1)
        for rows, view in self._views():
            terms, label = self.use.terms(view, self.cases.answers[rows]), self.cases.label[rows]
            if orders is not None:
                terms = terms[torch.arange(len(label))[:, None], orders[rows].argsort(1)].cumsum(1)
            outputs = self.use.label(self.use.start(view)[:, None] + F.pad(terms, (0, 0, 1, 0)))
            for name, values in score(outputs.flatten(0, 1), label.repeat_interleave(points)).items():
                if name not in scores:  # small pieces kept between the large ones would fragment the heap
                    scores[name] = values.new_empty(points, len(self.cases.label))
                scores[name][:, rows] = values.view(-1, points).T
        return scores

    def _scores(self, turns: Tensor | None) -> list[Metrics]:
        columns = self._columns(turns)
        return [label_metrics({k: own[point] for k, own in columns.items()}) for point in range(len(self.groups) + 1)]

    def _views(self) -> Iterator[tuple[slice, View]]:
        size = max(1, NUMBERS_AT_ONCE // self.use.numbers_per_row)
        for start in range(0, len(self.cases.label), size):
            yield (rows := slice(start, start + size)), view_of(self.predictor, self.cases.features[rows])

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
        assert isinstance(self.predictor, Correctable)
        layout = self.predictor.layout
        if layout.is_real.all():
            raise UserError("Real-valued concepts have no uncertainty to order them by. Use --policy fixed or random.")
        probabilities = layout.probabilities(
            torch.cat([view.state.logits for _, view in self._views() if view.state]).double()
        )
        top = _reduced(probabilities, layout.concept_of_unit, "amax")
        sureness = torch.where(layout.is_binary, torch.maximum(top, 1 - top), top).masked_fill(layout.is_real, 2)
        return _reduced(sureness, self.use.group_of_concept, "amin").argsort(dim=1, stable=True).argsort(1)

    @torch.no_grad()
    def most_informative_first(self) -> Tensor:
        """Each image's own order, in which each question depends on the answers before it."""
        use = self.use
        assert isinstance(use, Evidence)

        def worth(view: View, start: Tensor, terms: Tensor, is_asked: Tensor) -> Tensor:
            return use.worth(view, start + (is_asked.float()[:, None] @ terms)[:, 0], is_asked)

        return self._in_turn(lambda view, answers: partial(worth, view, use.start(view), use.terms(view, answers)))

    @torch.no_grad()
    def as_learnt(self) -> Tensor:
        """The same, by the model's own policy."""
        predictor = self.predictor
        assert isinstance(predictor, Asking)

        def scores(view: View, answers: Answers, is_asked: Tensor) -> Tensor:
            assert view.state is not None
            truth = predictor.layout.as_units(answers.only(is_asked[:, self.use.group_of_concept]).codes)
            return predictor.question_scores(predictor.head_inputs(view.state, truth), is_asked)

        return self._in_turn(lambda view, answers: partial(scores, view, answers))

    def _in_turn(self, chooser: Callable[[View, Answers], Callable[[Tensor], Tensor]]) -> Tensor:
        """A chooser scores the groups, given which have been asked."""
        turns, count = torch.full((len(self.cases.label), len(self.groups)), -1), len(self.groups)
        for rows, view in self._views():
            own, scores_given = turns[rows], chooser(view, self.cases.answers[rows])
            for turn in range(chosen := min(count - 1, QUESTIONS_CHOSEN_IN_TURN)):
                own.scatter_(1, scores_given(own >= 0).argmax(1, keepdim=True), turn)
            rest = scores_given(own >= 0).argsort(dim=1, descending=True, stable=True)[:, : count - chosen]
            own.scatter_(1, rest, torch.arange(chosen, count).expand_as(rest))
        return turns

    def stopping(self, turns: Tensor) -> Metrics:
        """If the asking ends once the likeliest class is as sure as the answer model demands."""
        assert isinstance(self.use, Evidence)
        sure = self.use.model.settings.sure

        def score(output: Tensor, label: Tensor) -> Columns:
            return {"correct": output.argmax(1) == label, "is_sure": output.softmax(1).amax(1) >= sure}

        columns = self._columns(turns, score)
        is_reached = columns["is_sure"].any(0)
        asked = columns["is_sure"].int().argmax(0).where(is_reached, len(self.groups))
        correct = columns["correct"].gather(0, asked[None])[0].double()
        return {
            "sure": sure,
            "questions": asked.double().mean().item(),
            "cost": ((turns < asked[:, None]) * self.use.costs).sum(1).mean().item(),
            "accuracy": correct.mean().item(),
            "share_sure": is_reached.double().mean().item(),
            **({"accuracy_when_sure": correct[is_reached].mean().item()} if is_reached.any() else {}),
        }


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
