"""Corrects concepts one by one at a cost that does not depend on how many others there are.

Each unit has its own inputs to the label head, whose first layer is linear. So a correction adds one term to that
layer's output, whatever else has been corrected.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cbm_core.models.bottleneck import ConceptState, Correctable


class HeadUpdates:
    def __init__(self, predictor: Correctable, group_of_unit: Tensor) -> None:
        self.predictor, first = predictor, predictor.head.layers[0]
        assert isinstance(first, nn.Linear)
        self.first, self._weights = first, first.weight.detach().T.contiguous()
        group_of_input = group_of_unit.repeat_interleave(first.in_features // len(group_of_unit))
        self._inputs_by_group, sizes = group_of_input.argsort(stable=True), group_of_input.bincount()
        self._starts = sizes.cumsum(0) - sizes

    def terms(self, state: ConceptState, inputs: Tensor, truth: Tensor, shares: Tensor | None = None) -> Tensor:
        """(rows, groups, width): what the first layer's output gains when a group's units are set to `truth`.

        With `shares`, each unit goes only that part of the way.
        """
        changes = self.predictor.head_inputs(state, truth) - inputs
        if shares is not None:
            changes = (changes.unflatten(1, (shares.shape[1], -1)) * shares[..., None]).flatten(1)
        changes = changes[:, self._inputs_by_group]
        offsets = (torch.arange(len(inputs))[:, None] * inputs.shape[1] + self._starts).flatten()
        positions = self._inputs_by_group.repeat(len(inputs))
        sums = F.embedding_bag(positions, self._weights, offsets, mode="sum", per_sample_weights=changes.flatten())
        return sums.view(len(inputs), len(self._starts), -1)

    def label(self, first_output: Tensor) -> Tensor:
        return self.predictor.head.after_first_layer(first_output)
