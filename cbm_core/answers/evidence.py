"""Answers as evidence: each answer is weighed against the image. This module also chooses the next question.

`AnswerModel` has the formulas. Here they are written as one term for each group, as in `overrides.py`.

The next question is the group whose answers have the largest mutual information with the label, times how often the
question gets an answer, divided by its cost.
"""

import math
from functools import cached_property, reduce
from itertools import groupby
from typing import Literal, NamedTuple, get_args

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.special import entr

from cbm_core.answers.answer_model import AnswerModel, ConceptAnswers, PriorPrediction
from cbm_core.answers.overrides import AdditiveAnswers, HeadUpdates, Override
from cbm_core.models.bottleneck import Correctable
from cbm_core.models.label_kinds import outcome_probabilities
from cbm_core.models.method import Predictor
from cbm_core.schema import Schema

UseName = Literal["override", "evidence"]
USES = get_args(UseName)
MOST_OUTCOMES = 64  # a group with more combinations of answers is split into parts


class Evidence(AdditiveAnswers):
    """Answers are weighed against the image. There is a subclass for each route of the answer model."""

    model: AnswerModel

    def information_gain(self, prior: PriorPrediction, total: Tensor) -> Tensor:
        """Return how much each group's answers should tell about the label, as (rows, groups).

        `total` is the sum after the answers so far.
        """
        raise NotImplementedError

    @cached_property
    def costs(self) -> Tensor:
        """The cost of asking about each group."""
        return torch.tensor([self.model.settings.costs.get(group, 1.0) for group in self.groups])

    def question_values(self, prior: PriorPrediction, total: Tensor, is_asked: Tensor) -> Tensor:
        """Return each group's information gain divided by its cost, as (rows, groups).

        Args:
            prior: The prediction from the images alone.
            total: (rows, width) the sum after the answers so far.
            is_asked: (rows, groups) true for the groups that were asked about. Their value is minus infinity.
        """
        return (self.information_gain(prior, total) / self.costs).masked_fill(is_asked, -torch.inf)

    def next_question(self, prior: PriorPrediction, answers: ConceptAnswers, is_asked: Tensor) -> str | None:
        """Return the group to ask about next for one image, or None if all were asked about.

        Args:
            prior: The prediction from the image alone.
            answers: One row with the answers so far.
            is_asked: (1, k) true for the concepts that were asked about. One of them makes its group count as asked.
        """
        is_group_asked = self._sum_by_group(is_asked.float(), self.group_of_concept) > 0
        if is_group_asked.all():
            return None
        total = self.initial_sum(prior) + self.terms(prior, answers).sum(1)
        return self.groups[int(self.question_values(prior, total, is_group_asked).argmax())]

    def _sum_by_group(self, values: Tensor, group_of_column: Tensor) -> Tensor:
        """Add up the columns of `values` that belong to each group."""
        return values.new_zeros(len(values), len(self.groups)).index_add_(1, group_of_column, values)


class _Outcomes(NamedTuple):
    """Every combination of answers that a part of a group can get."""

    likelihood: Tensor  # (classes, outcomes) p(outcome | class)
    group: Tensor  # (outcomes,) the group that each belongs to
    answer_rate: Tensor  # (outcomes,) how often its question gets an answer
    entropy_given_class: Tensor  # (classes, groups) weighted by the answer rate


class ThroughClasses(Evidence):
    """Evidence that is added straight to the class logits. So the running sum holds the class logits themselves."""

    def __init__(self, model: AnswerModel, schema: Schema) -> None:
        super().__init__(schema)
        self.model = model
        self.width = len(schema.label.classes)
        self.numbers_per_row = (len(self.groups) + 1) * self.width
        sizes = self.group_of_concept.bincount()
        self._concepts_by_group = self.group_of_concept.argsort(stable=True)
        self._group_starts = sizes.cumsum(0) - sizes

    def initial_sum(self, prior: PriorPrediction) -> Tensor:
        """Return the calibrated class logits of `prior`."""
        return prior.output / self.model.settings.temperature

    def terms(self, prior: PriorPrediction, answers: ConceptAnswers) -> Tensor:
        """Return the weighted log-likelihood of each group's `answers`, as (rows, groups, classes)."""
        model = self.model
        rows, concept_count = answers.codes.shape
        values = (model.first_value + model.value_indices(answers.codes))[:, self._concepts_by_group].flatten()
        weights = model.answer_weights(answers)[:, self._concepts_by_group].flatten()
        offsets = (torch.arange(rows)[:, None] * concept_count + self._group_starts).flatten()
        sums = F.embedding_bag(values, model.log_likelihood, offsets, mode="sum", per_sample_weights=weights)
        return sums.view(rows, len(self.groups), self.width)

    def label_from_sum(self, total: Tensor) -> Tensor:
        """Return `total`, which already holds the class logits."""
        return total

    def information_gain(self, prior: PriorPrediction, total: Tensor) -> Tensor:
        """Return the mutual information of each group's answers and the class, times the answer rate."""
        outcomes = self._outcomes
        belief = total.double().softmax(1)
        entropy = self._sum_by_group(entr(belief @ outcomes.likelihood) * outcomes.answer_rate, outcomes.group)
        return entropy - belief @ outcomes.entropy_given_class

    @cached_property
    def parts(self) -> list[list[int]]:
        """The concepts of each group, split into parts that have at most `MOST_OUTCOMES` combinations of answers."""
        parts: list[list[int]] = []
        for _, concepts in groupby(self._concepts_by_group.tolist(), self.group_of_concept.tolist().__getitem__):
            outcomes = MOST_OUTCOMES  # so that each group starts a new part
            for concept in concepts:
                outcomes *= self.model.sizes[concept]
                if outcomes > MOST_OUTCOMES or not parts:
                    parts.append([])
                    outcomes = self.model.sizes[concept]
                parts[-1].append(concept)
        return parts

    @cached_property
    def _outcomes(self) -> _Outcomes:
        """The combinations of answers of all parts. Within a class, answers are taken to be independent."""
        model = self.model
        tables = []
        for part in self.parts:
            likelihoods = (model.log_likelihood[model.spans[concept]].double().exp() for concept in part)
            tables.append(reduce(lambda joint, single: (joint[:, None] * single).flatten(0, 1), likelihoods))
        sizes = torch.tensor([len(table) for table in tables])
        groups = self.group_of_concept[[part[0] for part in self.parts]].repeat_interleave(sizes)
        rates = torch.stack([model.answer_rate[part].double().mean() for part in self.parts]).repeat_interleave(sizes)
        likelihood = torch.cat(tables).T
        return _Outcomes(likelihood, groups, rates, self._sum_by_group(entr(likelihood) * rates, groups))


class ThroughConcepts(Override, Evidence):
    """Evidence that moves each concept a part of the way to its answer. The sum is the same as for an override."""

    def __init__(self, model: AnswerModel, predictor: Correctable, schema: Schema) -> None:
        super().__init__(predictor, schema)
        self.model = model
        self._head_by_concept = HeadUpdates(predictor, predictor.layout.concept_of_unit)
        self._answers_to_try = torch.where(model.layout.is_real, 2, torch.tensor(model.sizes))
        self.numbers_per_row *= math.ceil(len(model.sizes) / len(self.groups))

    def terms(self, prior: PriorPrediction, answers: ConceptAnswers) -> Tensor:
        """Return how moving each group towards its `answers` changes the sum, as (rows, groups, width)."""
        assert prior.state is not None
        return self._head_terms(self.head, prior, answers, self.model.shifts(prior.state.logits, answers))

    def label_from_sum(self, total: Tensor) -> Tensor:
        """Run the rest of the label head on the sums in `total`, and apply the temperature."""
        return self.head.label(total) / self.model.settings.temperature

    def information_gain(self, prior: PriorPrediction, total: Tensor) -> Tensor:
        """Return the mutual information of each answer and the label, times its answer rate, summed over each group.

        For a real label, the variance that the answer gives to the label takes the place of the information. A real
        concept is tried with two answers: one standard deviation below its prediction, and one above.
        """
        assert prior.state is not None
        model = self.model
        layout = model.layout
        logits = prior.state.logits
        is_real_label = self.predictor.head.label.is_real
        deviation = (model.known + model.guess[model.first_value]).sqrt()

        def uncertainty(outcome: Tensor) -> Tensor:
            """Return the terms of an entropy. For a real label, the difference of two of these is a variance."""
            return -outcome.square() if is_real_label else entr(outcome)

        outcome_sum, uncertainty_sum, chance_sum = torch.zeros(3, 1, 1, 1, dtype=torch.float64)
        for value in range(int(self._answers_to_try.max())):
            is_tried = value < self._answers_to_try
            codes = torch.where(layout.is_real, logits[:, layout.first_unit] + (2 * value - 1) * deviation, value)
            answers = ConceptAnswers(codes).only(is_tried)
            values = model.value_indices(answers.codes)
            chances = model.known * model.probability_of(logits, values) + model.guess[model.first_value + values]
            chances = (chances.where(~layout.is_real, 1) * is_tried).double()[..., None]
            terms = self._head_terms(self._head_by_concept, prior, answers, model.shifts(logits, answers))
            outputs = self.label_from_sum(total[:, None] + terms).double()
            outcome = outputs[..., None] if is_real_label else outcome_probabilities(self.predictor.head.label, outputs)
            outcome_sum = outcome_sum + chances * outcome
            uncertainty_sum = uncertainty_sum + chances * uncertainty(outcome)
            chance_sum = chance_sum + chances
        gain = uncertainty(outcome_sum / chance_sum) - uncertainty_sum / chance_sum
        return self._sum_by_group(gain.sum(2) * model.answer_rate, self.group_of_concept)


def create_evidence(model: AnswerModel, predictor: Predictor, schema: Schema) -> Evidence:
    """Return the `Evidence` for an answer model's route.

    Args:
        model: The answer model.
        predictor: The trained model, with its heads on the CPU.
        schema: Its label and concepts.
    """
    if model.settings.route == "classes":
        return ThroughClasses(model, schema)
    assert isinstance(predictor, Correctable)
    return ThroughConcepts(model, predictor, schema)
