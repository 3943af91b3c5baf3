"""Where each concept lies in a bottleneck, and the loss that trains it."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cbm_core.batch import Batch, Rows
from cbm_core.config import MethodConfig
from cbm_core.schema import Concept

Imbalance = Literal["none", "positives", "whole"]


class ConceptConfig(MethodConfig):
    imbalance: Imbalance = "none"


class ConceptLayout(nn.Module):
    """A concept takes one unit, or one per category. Values are coded as in `Batch.concepts`."""

    first_unit: Tensor
    is_binary: Tensor
    is_real: Tensor
    concept_of_unit: Tensor

    def __init__(self, concepts: Sequence[Concept]) -> None:
        super().__init__()
        starts = [0, *accumulate(concept.width for concept in concepts)]
        self.width = starts[-1]
        self.units = [slice(start, start + concept.width) for start, concept in zip(starts, concepts, strict=False)]
        self.categorical = {j: self.units[j] for j, concept in enumerate(concepts) if concept.kind == "categorical"}
        tables = {
            "first_unit": torch.tensor(starts[:-1]),
            "is_binary": torch.tensor([concept.kind == "binary" for concept in concepts]),
            "is_real": torch.tensor([concept.kind == "real" for concept in concepts]),
            "concept_of_unit": torch.repeat_interleave(torch.tensor(starts).diff()),
        }
        for name, table in tables.items():
            self.register_buffer(name, table, persistent=False)

    def loss(self, logits: Tensor, target: Tensor) -> Tensor:
        """(R, k) losses. They are finite where the target is missing, since 0 × NaN would still be NaN."""
        target = target.nan_to_num(0.0)
        scalar = logits.index_select(1, self.first_unit)
        binary = F.binary_cross_entropy_with_logits(scalar, target, reduction="none")
        losses = torch.where(self.is_binary, binary, (scalar - target).square())
        for j, units in self.categorical.items():
            losses[:, j] = F.cross_entropy(logits[:, units], target[:, j].long(), reduction="none")
        return losses

    def probabilities(self, logits: Tensor) -> Tensor:
        """Sigmoid of binary concepts and softmax of categorical ones; real ones pass through."""
        result = torch.where(self.is_binary[self.concept_of_unit], logits.sigmoid(), logits)
        for units in self.categorical.values():
            result[:, units] = logits[:, units].softmax(1)
        return result

    def as_units(self, values: Tensor) -> Tensor:
        """The probabilities that state these values with certainty. NaN stays NaN."""
        result = values.index_select(1, self.concept_of_unit)
        for j, units in self.categorical.items():
            one_hot = values[:, j, None] == torch.arange(units.stop - units.start, device=values.device)
            result[:, units] = torch.where(values[:, j, None].isnan(), torch.nan, one_hot.float())
        return result

    def prior_logits(self, values: Tensor) -> Tensor:
        """The units that predict each concept's smoothed frequency among these rows."""
        units = self.as_units(values)
        ones, zeros = (units == 1).sum(0) + 1, (units == 0).sum(0) + 1
        logits = (ones / zeros).log() * self.is_binary[self.concept_of_unit]
        for part in self.categorical.values():
            logits[part] = (ones[part] / ones[part].float().mean()).log()
        return logits


class ConceptLoss(nn.Module):
    """The mean over concepts of each one's mean loss, with binary ones weighted by r = negatives / positives."""

    ratio: Tensor

    def __init__(self, concepts: Sequence[Concept], imbalance: Imbalance) -> None:
        super().__init__()
        self.layout, self.imbalance = ConceptLayout(concepts), imbalance
        self.register_buffer("ratio", torch.ones(len(concepts)))

    def prepare(self, train: Rows, *heads: nn.Linear | None) -> None:
        """Count the training rows, and start each head at the constant prediction that minimises this loss.

        A bias moves by about the learning rate per step, so a rare concept's would take most of a run to arrive.
        """
        values = torch.from_numpy(train.concepts).to(self.ratio.device)
        positives, negatives = (values == 1).sum(0), (values == 0).sum(0)
        has_both = self.layout.is_binary & (positives > 0) & (negatives > 0)
        self.ratio.copy_(torch.where(has_both, negatives / positives, 1))
        bias = self.layout.prior_logits(values)
        if self.imbalance == "positives":
            bias[self.layout.first_unit] += self.ratio.log()
        for head in filter(None, heads):
            head.bias.data.copy_(bias)

    def forward(self, row_logits: Tensor, batch: Batch) -> Tensor:
        losses = self.layout.loss(row_logits, batch.concepts)
        if self.imbalance == "whole":
            losses = losses * self.ratio
        elif self.imbalance == "positives":
            losses = losses * torch.where(batch.concepts == 1, self.ratio, 1)
        return batch.concept_means(losses).mean()
