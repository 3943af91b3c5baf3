"""Where each concept lies in a bottleneck, and the loss that trains it."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate
from typing import Literal

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from cbm_core.batch import Batch, Rows
from cbm_core.config import MethodConfig
from cbm_core.schema import Concept

Imbalance = Literal["none", "positives", "whole"]
NUMBERS_AT_ONCE = 2**22


class ConceptConfig(MethodConfig):
    """The keys of every method that trains on the concepts' loss."""

    imbalance: Imbalance = Field(
        default="none",
        description="How to weight a rare binary concept, where r = negatives / positives in the train split. "
        "`positives` weights the concept's positive rows by r, and `whole` weights all its rows by r.",
    )


def group_positions(concepts: Sequence[Concept]) -> tuple[list[str], Tensor]:
    """The groups, and each concept's position among them."""
    positions = {group: position for position, group in enumerate(dict.fromkeys(c.group for c in concepts))}
    return list(positions), torch.tensor([positions[concept.group] for concept in concepts])


class _Block(nn.Module):
    """The categorical concepts of one width, which are handled in one call."""

    concepts: Tensor
    units: Tensor  # (concepts, width)

    def __init__(self, concepts: list[int], first_unit: Tensor, width: int) -> None:
        super().__init__()
        self.register_buffer("concepts", torch.tensor(concepts), persistent=False)
        self.register_buffer("units", first_unit[concepts, None] + torch.arange(width), persistent=False)

    def logits(self, logits: Tensor) -> Tensor:
        return torch.unflatten(logits.index_select(1, self.units.flatten()), 1, self.units.shape)


class ConceptLayout(nn.Module):
    """A concept takes one unit, or one per category. Values are coded as in `Batch.concepts`."""

    first_unit: Tensor
    is_binary: Tensor
    is_real: Tensor
    concept_of_unit: Tensor
    category_of_unit: Tensor  # -1 for the other kinds
    place_of_unit: Tensor  # among all units followed by those of the blocks

    def __init__(self, concepts: Sequence[Concept]) -> None:
        super().__init__()
        starts = [0, *accumulate(concept.width for concept in concepts)]
        self.width, first_unit = starts[-1], torch.tensor(starts[:-1])
        self.units = [slice(start, start + concept.width) for start, concept in zip(starts, concepts, strict=False)]
        by_width = defaultdict(list)
        for position, concept in enumerate(concepts):
            if concept.kind == "categorical":
                by_width[concept.width].append(position)
        self._blocks = [_Block(positions, first_unit, width) for width, positions in by_width.items()]
        self.blocks = nn.ModuleList(self._blocks)
        in_blocks = [unit for block in self._blocks for unit in block.units.flatten().tolist()]
        places = {unit: self.width + place for place, unit in enumerate(in_blocks)}
        tables = {
            "first_unit": first_unit,
            "is_binary": torch.tensor([concept.kind == "binary" for concept in concepts]),
            "is_real": torch.tensor([concept.kind == "real" for concept in concepts]),
            "concept_of_unit": torch.repeat_interleave(torch.tensor(starts).diff()),
            "category_of_unit": torch.tensor([n for c in concepts for n in range(len(c.categories)) or [-1]]),
            "place_of_unit": torch.tensor([places.get(unit, unit) for unit in range(self.width)]),
        }
        for name, table in tables.items():
            self.register_buffer(name, table, persistent=False)

    def loss(self, logits: Tensor, target: Tensor) -> Tensor:
        """(R, k) losses. They are finite where the target is missing, since 0 × NaN would still be NaN."""
        target = target.nan_to_num(0.0)
        scalar = logits.index_select(1, self.first_unit)
        binary = F.binary_cross_entropy_with_logits(scalar, target, reduction="none")
        losses = torch.where(self.is_binary, binary, (scalar - target).square())
        for block in self._blocks:
            codes = target.index_select(1, block.concepts).long()
            own = F.cross_entropy(block.logits(logits).flatten(0, 1), codes.flatten(), reduction="none")
            losses = losses.index_copy(1, block.concepts, own.view(codes.shape))
        return losses

    def mean_losses(self, logits: Tensor, target: Tensor) -> Tensor:
        """Each concept's, over the rows where it is known."""
        is_known = ~target.isnan()
        return (self.loss(logits, target) * is_known).sum(0) / is_known.sum(0).clamp(min=1)

    def probabilities(self, logits: Tensor) -> Tensor:
        """Sigmoid of binary concepts and softmax of categorical ones; real ones pass through."""
        result = torch.where(self.is_binary[self.concept_of_unit], logits.sigmoid(), logits)
        chances = [block.logits(logits).softmax(2).flatten(1) for block in self._blocks]
        return torch.cat([result, *chances], 1).index_select(1, self.place_of_unit) if chances else result

    def likeliest(self, logits: Tensor) -> Tensor:
        """(R, k): each concept's likeliest value."""
        scalar = logits.index_select(1, self.first_unit)
        values = torch.where(self.is_binary, (scalar > 0).to(scalar.dtype), scalar)
        for block in self._blocks:
            values[:, block.concepts] = block.logits(logits).argmax(2).to(values.dtype)
        return values

    def as_units(self, values: Tensor) -> Tensor:
        """The probabilities that state these values with certainty. NaN stays NaN."""
        result = values.index_select(1, self.concept_of_unit)
        is_as_given = (self.category_of_unit < 0) | result.isnan()
        return torch.where(is_as_given, result, (result == self.category_of_unit).to(result.dtype))

    def prior_logits(self, values: Tensor) -> Tensor:
        """The units that predict each concept's smoothed frequency among these rows."""
        ones, zeros = torch.ones(2, self.width, dtype=torch.int64, device=values.device)
        for units in map(self.as_units, values.split(max(1, NUMBERS_AT_ONCE // self.width))):
            ones, zeros = ones + (units == 1).sum(0), zeros + (units == 0).sum(0)
        logits: Tensor = (ones / zeros).log() * self.is_binary[self.concept_of_unit]
        for block in self._blocks:
            logits[block.units] = (ones[block.units] / ones[block.units].float().mean(1, keepdim=True)).log()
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
