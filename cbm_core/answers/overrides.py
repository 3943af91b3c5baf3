"""Answers as overrides: each answer replaces the concept that the model predicted.

Each unit of the bottleneck has separate inputs to the label head, whose first layer is linear. So the answers about a
group add one term to that layer's output, whatever else has been answered. Answering groups one by one therefore costs
no more than answering them all. The report's script does the same sums.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cbm_core.answers.answer_model import ConceptAnswers, PriorPrediction
from cbm_core.models.bottleneck import ConceptState, Correctable
from cbm_core.models.concepts import group_positions
from cbm_core.schema import Schema


class AdditiveAnswers:
    """A way to use answers in which each group of concepts adds one term to a sum, and the sum gives the label."""

    width: int  # the size of the sum
    numbers_per_row: int  # the most numbers that are held for one row, from which callers choose a batch size

    def __init__(self, schema: Schema) -> None:
        self.groups, self.group_of_concept = group_positions(schema.concepts)

    def initial_sum(self, prior: PriorPrediction) -> Tensor:
        """Return the (rows, width) sum before any answer."""
        raise NotImplementedError

    def terms(self, prior: PriorPrediction, answers: ConceptAnswers) -> Tensor:
        """Return what each group's `answers` add to the sum, as (rows, groups, width)."""
        raise NotImplementedError

    def label_from_sum(self, total: Tensor) -> Tensor:
        """Return the class logits or the real label for each sum in the (..., width) `total`."""
        raise NotImplementedError


class HeadUpdates:
    """Computes how replacing a group of units changes the output of the label head's first layer."""

    def __init__(self, predictor: Correctable, group_of_unit: Tensor) -> None:
        """`group_of_unit` numbers the sets of units that are replaced together."""
        first_layer = predictor.head.layers[0]
        assert isinstance(first_layer, nn.Linear)
        self.predictor = predictor
        self.first_layer = first_layer
        self._weights = first_layer.weight.detach().T.contiguous()
        group_of_input = group_of_unit.repeat_interleave(first_layer.in_features // len(group_of_unit))
        sizes = group_of_input.bincount()
        self._inputs_by_group = group_of_input.argsort(stable=True)
        self._group_starts = sizes.cumsum(0) - sizes

    def terms(self, state: ConceptState, inputs: Tensor, targets: Tensor, shifts: Tensor | None = None) -> Tensor:
        """Return what the first layer's output gains when each group alone is replaced, as (rows, groups, width).

        Args:
            state: The predicted concepts.
            inputs: The label head's present inputs.
            targets: (rows, units) the new values, with NaN for a unit that keeps its predicted value.
            shifts: (rows, units) what part of the way each unit moves to its target. By default, all the way.
        """
        changes = self.predictor.head_inputs(state, targets) - inputs
        if shifts is not None:
            changes = (changes.unflatten(1, (shifts.shape[1], -1)) * shifts[..., None]).flatten(1)
        changes = changes[:, self._inputs_by_group]
        offsets = (torch.arange(len(inputs))[:, None] * inputs.shape[1] + self._group_starts).flatten()
        positions = self._inputs_by_group.repeat(len(inputs))
        sums = F.embedding_bag(positions, self._weights, offsets, mode="sum", per_sample_weights=changes.flatten())
        return sums.view(len(inputs), len(self._group_starts), -1)

    def label(self, first_output: Tensor) -> Tensor:
        """Run the rest of the label head on the output of its first layer."""
        return self.predictor.head.after_first_layer(first_output)


class Override(AdditiveAnswers):
    """Answers replace the predicted concepts. The sum is the output of the label head's first layer."""

    def __init__(self, predictor: Correctable, schema: Schema) -> None:
        AdditiveAnswers.__init__(self, schema)
        self.predictor = predictor
        self.head = HeadUpdates(predictor, self.group_of_concept[predictor.layout.concept_of_unit])
        self.width = self.head.first_layer.out_features
        widest = max(self.width, schema.label.width)
        self.numbers_per_row = max((len(self.groups) + 1) * widest, self.head.first_layer.in_features)

    def initial_sum(self, prior: PriorPrediction) -> Tensor:
        """Return the first layer's output for the predicted concepts, as (rows, width)."""
        assert prior.state is not None
        total: Tensor = self.head.first_layer(self.predictor.head_inputs(prior.state, None))
        return total

    def terms(self, prior: PriorPrediction, answers: ConceptAnswers) -> Tensor:
        """Return how replacing each group by its `answers` changes the sum, as (rows, groups, width)."""
        return self._head_terms(self.head, prior, answers)

    def label_from_sum(self, total: Tensor) -> Tensor:
        """Run the rest of the label head on the sums in `total`."""
        return self.head.label(total)

    def _head_terms(
        self, head: HeadUpdates, prior: PriorPrediction, answers: ConceptAnswers, shifts: Tensor | None = None
    ) -> Tensor:
        """Return `head.terms` for a move from the predicted concepts to the answers."""
        assert prior.state is not None
        inputs = self.predictor.head_inputs(prior.state, None)
        return head.terms(prior.state, inputs, self.predictor.layout.as_units(answers.codes), shifts)
