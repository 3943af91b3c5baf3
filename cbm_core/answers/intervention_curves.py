"""Intervention curves: the label's metrics after 0, 1, 2, ... groups of concepts have been answered.

An order of questions is given as `turns`: for each group, the position from 0 at which it is asked. Its shape is
(rows, groups), or (groups,) if all rows have the same order.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from statistics import fmean, stdev
from typing import Any, Literal, NotRequired, TypedDict

import torch
import torch.nn.functional as F
from torch import Tensor

from cbm_core.answers.answer_model import ConceptAnswers, PriorPrediction, predict_prior
from cbm_core.answers.evidence import Evidence
from cbm_core.answers.overrides import AdditiveAnswers, Override
from cbm_core.errors import UserError
from cbm_core.evaluation.collecting import Columns
from cbm_core.evaluation.metrics import Metrics, label_metrics, label_scores_per_row
from cbm_core.models.bottleneck import Correctable, CorrectableWithPolicy
from cbm_core.models.method import Predictor
from cbm_core.schema import Schema

Policy = Literal["random", "fixed", "uncertain", "informative", "learnt"]
Invisible = Literal["zero", "skip", "truth"]
Curve = list[dict[str, Any]]  # each point has "groups", the number of groups answered, and the label's metrics
GroupScorer = Callable[[Tensor], Tensor]  # from a (rows, groups) mask of the groups asked, to a score for each group
NOTICEABLE_CHANGE = 0.005  # the smallest change worth a remark: in accuracy, or as a fraction of the RMSE
NUMBERS_AT_ONCE = 2**21
QUESTIONS_CHOSEN_IN_TURN = 32  # the rest keep the order that they have then, so that the cost is linear in the groups


class Stopping(TypedDict):
    """What happens if asking stops as soon as the likeliest class is sure enough."""

    sure: float  # The probability at which asking stops.
    questions: float  # The mean number of questions for an image.
    cost: float  # The mean cost of those questions.
    accuracy: float  # The accuracy when asking has stopped.
    share_sure: float  # The share of the images that reach that probability.
    accuracy_when_sure: NotRequired[float]  # The accuracy on those images, if there are any.


@dataclass(frozen=True)
class AnsweredRows:
    """Annotation rows of a split, each with its image's features and one person's answers."""

    features: Tensor  # (rows, width) the encoder's output
    label: Tensor  # (rows,)
    answers: ConceptAnswers


def expert_answers(truth: Tensor, is_invisible: Tensor, invisible: Invisible) -> Tensor:
    """Return the (rows, k) answers of an expert who is never wrong about what is visible.

    Args:
        truth: (rows, k) the recorded concepts.
        is_invisible: (rows, k) true where the data marks a concept as not visible.
        invisible: What the expert answers there: 0 ("zero"), nothing ("skip") or the true value ("truth").
    """
    if invisible == "truth":
        return truth
    return truth.masked_fill(is_invisible, 0 if invisible == "zero" else torch.nan)


class Interventions:
    """Orders the questions about some cases, and computes the curve for an order."""

    def __init__(
        self, predictor: Predictor, schema: Schema, cases: AnsweredRows, use: AdditiveAnswers | None = None
    ) -> None:
        """Prepare to score a model.

        Args:
            predictor: The trained model, on the CPU.
            schema: Its label and concepts.
            cases: The rows to score.
            use: How the answers count. By default they override the concepts.
        """
        if use is None:
            assert isinstance(predictor, Correctable)
            use = Override(predictor, schema)
        self.predictor = predictor
        self.cases = cases
        self.use = use
        self.groups = use.groups
        self.metric = schema.label.main_score

    def curve(self, orders: Iterator[Tensor]) -> Curve:
        """Return the mean curve over the `orders` of questions. With several, each point has its standard deviation."""
        metrics_by_order = [self._metrics_by_point(turns) for turns in orders]
        curve: Curve = []
        for count, scores in enumerate(zip(*metrics_by_order, strict=True)):
            point = {"groups": count, **{name: fmean(score[name] for score in scores) for name in scores[0]}}
            if len(scores) > 1:
                point[f"{self.metric}_std"] = stdev(score[self.metric] for score in scores)
            curve.append(point)
        return curve

    def random_orders(self, count: int, seed: int) -> Iterator[Tensor]:
        """Yield `count` orders that are drawn from `seed`. In each, every row has a different random order."""
        generator = torch.Generator().manual_seed(seed)
        for _ in range(count):
            yield torch.rand(len(self.cases.label), len(self.groups), generator=generator).argsort(1)

    def most_helpful_first(self) -> Tensor:
        """Return one order for all rows, by how much each group helps when it alone is answered."""
        alone = self._metrics_by_point(None)[1:]
        costs = [(score["rmse"],) if "rmse" in score else (-score[self.metric], score["nll"]) for score in alone]
        return torch.tensor(sorted(range(len(costs)), key=costs.__getitem__)).argsort()

    @torch.no_grad()
    def most_uncertain_first(self) -> Tensor:
        """Return an order for each row, by the least certain concept of each group. Real concepts come last."""
        assert isinstance(self.predictor, Correctable)
        layout = self.predictor.layout
        if layout.is_real.all():
            raise UserError("Real-valued concepts have no uncertainty to order them by. Use --policy fixed or random.")
        logits = torch.cat([prior.state.logits for _, prior in self._batches() if prior.state])
        top = _reduce_columns(layout.probabilities(logits.double()), layout.concept_of_unit, "amax")
        certainty = torch.where(layout.is_binary, torch.maximum(top, 1 - top), top).masked_fill(layout.is_real, 2)
        return _reduce_columns(certainty, self.use.group_of_concept, "amin").argsort(dim=1, stable=True).argsort(1)

    @torch.no_grad()
    def most_informative_first(self) -> Tensor:
        """Return an order for each row in which each question is the most informative, given the answers before it."""
        use = self.use
        assert isinstance(use, Evidence)

        def scorer(prior: PriorPrediction, answers: ConceptAnswers) -> GroupScorer:
            initial_sum = use.initial_sum(prior)
            terms = use.terms(prior, answers)

            def score_groups(is_asked: Tensor) -> Tensor:
                return use.question_values(prior, initial_sum + (is_asked.float()[:, None] @ terms)[:, 0], is_asked)

            return score_groups

        return self._greedy_order(scorer)

    @torch.no_grad()
    def learnt_order(self) -> Tensor:
        """Return an order for each row in which the model's learnt policy chooses each question."""
        predictor = self.predictor
        assert isinstance(predictor, CorrectableWithPolicy)

        def score_groups(prior: PriorPrediction, answers: ConceptAnswers, is_asked: Tensor) -> Tensor:
            assert prior.state is not None
            answered = predictor.layout.as_units(answers.only(is_asked[:, self.use.group_of_concept]).codes)
            return predictor.question_scores(predictor.head_inputs(prior.state, answered), is_asked)

        return self._greedy_order(lambda prior, answers: partial(score_groups, prior, answers))

    def early_stopping(self, turns: Tensor) -> Stopping:
        """Return the effort and the accuracy if questions follow the order `turns`, and stop once a class is sure."""
        assert isinstance(self.use, Evidence)
        sure = self.use.model.settings.sure

        def score(output: Tensor, label: Tensor) -> Columns:
            return {"correct": output.argmax(1) == label, "is_sure": output.softmax(1).amax(1) >= sure}

        scores = self._row_scores(turns, score)
        gets_sure = scores["is_sure"].any(0)
        questions = scores["is_sure"].int().argmax(0).where(gets_sure, len(self.groups))
        correct = scores["correct"].gather(0, questions[None])[0].double()
        stopping: Stopping = {
            "sure": sure,
            "questions": questions.double().mean().item(),
            "cost": ((turns < questions[:, None]) * self.use.costs).sum(1).mean().item(),
            "accuracy": correct.mean().item(),
            "share_sure": gets_sure.double().mean().item(),
        }
        if gets_sure.any():
            stopping["accuracy_when_sure"] = correct[gets_sure].mean().item()
        return stopping

    @torch.no_grad()
    def _row_scores(
        self, turns: Tensor | None, score: Callable[[Tensor, Tensor], Columns] = label_scores_per_row
    ) -> Columns:
        """Return each of the scores for every row at every point, as (groups + 1, rows).

        Point 0 has no answers. Point n has the first n groups of `turns` answered or, without `turns`, group n alone.
        """
        points = len(self.groups) + 1
        scores: Columns = {}
        orders = None if turns is None else turns.expand(len(self.cases.label), -1)
        for rows, prior in self._batches():
            terms = self.use.terms(prior, self.cases.answers[rows])
            label = self.cases.label[rows]
            if orders is not None:
                terms = terms[torch.arange(len(label))[:, None], orders[rows].argsort(1)].cumsum(1)
            outputs = self.use.label_from_sum(self.use.initial_sum(prior)[:, None] + F.pad(terms, (0, 0, 1, 0)))
            for name, values in score(outputs.flatten(0, 1), label.repeat_interleave(points, 0)).items():
                if name not in scores:  # allocated once: small pieces kept between large ones would fragment the heap
                    scores[name] = values.new_empty(points, len(self.cases.label), *values.shape[1:])
                scores[name][:, rows] = values.unflatten(0, (-1, points)).transpose(0, 1)
        return scores

    def _metrics_by_point(self, turns: Tensor | None) -> list[Metrics]:
        """Return the label's metrics at each point of `_row_scores`."""
        scores = self._row_scores(turns)
        points = range(len(self.groups) + 1)
        return [label_metrics({name: values[point] for name, values in scores.items()}) for point in points]

    def _batches(self) -> Iterator[tuple[slice, PriorPrediction]]:
        """Yield slices of the rows that are small enough for the memory, each with its prediction before any answer."""
        size = max(1, NUMBERS_AT_ONCE // self.use.numbers_per_row)
        for start in range(0, len(self.cases.label), size):
            rows = slice(start, start + size)
            yield rows, predict_prior(self.predictor, self.cases.features[rows])

    def _greedy_order(self, scorer: Callable[[PriorPrediction, ConceptAnswers], GroupScorer]) -> Tensor:
        """Return an order that always asks the group with the highest score. `scorer` gives each batch its scoring."""
        count = len(self.groups)
        chosen_in_turn = min(count - 1, QUESTIONS_CHOSEN_IN_TURN)
        all_turns = torch.full((len(self.cases.label), count), -1)
        for rows, prior in self._batches():
            turns = all_turns[rows]
            score_groups = scorer(prior, self.cases.answers[rows])
            for turn in range(chosen_in_turn):
                turns.scatter_(1, score_groups(turns >= 0).argmax(1, keepdim=True), turn)
            rest = score_groups(turns >= 0).argsort(dim=1, descending=True, stable=True)[:, : count - chosen_in_turn]
            turns.scatter_(1, rest, torch.arange(chosen_in_turn, count).expand_as(rest))
        return all_turns


def _reduce_columns(values: Tensor, set_of_column: Tensor, reduction: str) -> Tensor:
    """Return the "amax" or "amin" of each set of columns of `values`."""
    result = values.new_empty(len(values), int(set_of_column.max()) + 1)
    return result.scatter_reduce_(1, set_of_column.expand_as(values), values, reduction, include_self=False)


def curve_metric(curve: Curve) -> str:
    """Return the name of the metric by which a `curve` is judged."""
    return next(name for name in ("rmse", "accuracy", "auc") if name in curve[0])


def warning_if_answers_harm(curve: Curve, rows: int) -> str | None:
    """Return a warning if answers make the model worse along a `curve` over this many `rows`, and otherwise None.

    Worse means that the curve ends noticeably worse than it starts, or that a point is two standard errors worse.
    """
    metric = curve_metric(curve)
    start = curve[0][metric]
    if metric == "rmse":
        worsening = [point[metric] - start for point in curve]
        noticeable = NOTICEABLE_CHANGE * start
        variance = start**2 / 2
    else:
        worsening = [start - point[metric] for point in curve]
        noticeable = max(NOTICEABLE_CHANGE, 1.5 / rows)  # one row is no sign of anything
        variance = start * (1 - start)
    ends_worse = worsening[-1] > noticeable
    if not ends_worse and max(worsening) <= max(noticeable, 2 * (variance / rows) ** 0.5):
        return None
    worst = curve[worsening.index(max(worsening))]
    return (
        f"Correcting {'' if ends_worse else 'only some '}concepts makes this model worse: {metric} goes from "
        f"{start:.3f} to {worst[metric]:.3f} with {worst['groups']} of {len(curve) - 1} groups corrected."
    )
