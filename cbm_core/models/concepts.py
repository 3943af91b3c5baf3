"""Which units of a bottleneck belong to which concept, and the loss that trains them."""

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
NUMBERS_AT_ONCE = 2**22  # limits the memory for counting a large split


class ConceptConfig(MethodConfig):
    """The keys of every method that trains on the concepts' loss."""

    imbalance: Imbalance = Field(
        default="none",
        description="How to weight a rare binary concept, where r = negatives / positives in the train split. "
        "`positives` weights the concept's positive rows by r, and `whole` weights all its rows by r.",
    )


def group_positions(concepts: Sequence[Concept]) -> tuple[list[str], Tensor]:
    """Return the names of the groups of `concepts`, and a (k,) tensor of the index of each concept's group."""
    groups = list(dict.fromkeys(concept.group for concept in concepts))
    positions = {group: position for position, group in enumerate(groups)}
    return groups, torch.tensor([positions[concept.group] for concept in concepts])


class _CategoricalBlock(nn.Module):
    """All categorical concepts with the same number of categories, so that one softmax can handle them together."""

    concepts: Tensor  # their positions in the schema
    units: Tensor  # (concepts, width)

    def __init__(self, concepts: list[int], first_unit: Tensor, width: int) -> None:
        super().__init__()
        self.register_buffer("concepts", torch.tensor(concepts), persistent=False)
        self.register_buffer("units", first_unit[concepts, None] + torch.arange(width), persistent=False)

    def logits(self, logits: Tensor) -> Tensor:
        """Select this block's (R, concepts, width) logits from the (R, units) `logits` of all concepts."""
        return torch.unflatten(logits.index_select(1, self.units.flatten()), 1, self.units.shape)


class ConceptLayout(nn.Module):
    """Maps between k concepts and the units of a bottleneck.

    A binary or real concept has one unit, and a categorical concept has one for each category. The methods take logits
    by unit, (R, units), and values by concept, (R, k), which are coded as in `Batch.concepts`.

    Attributes:
        width: The number of units.
        units: For each concept, the slice of its units.
    """

    first_unit: Tensor  # (k,)
    is_binary: Tensor  # (k,)
    is_real: Tensor  # (k,)
    concept_of_unit: Tensor  # (units,)
    category_of_unit: Tensor  # (units,) -1 for a binary or real concept
    place_of_unit: Tensor  # (units,) each unit's column in the tensor that `probabilities` concatenates

    def __init__(self, concepts: Sequence[Concept]) -> None:
        super().__init__()
        starts = [0, *accumulate(concept.width for concept in concepts)]
        first_unit = torch.tensor(starts[:-1])
        self.width = starts[-1]
        self.units = [slice(start, start + concept.width) for start, concept in zip(starts, concepts, strict=False)]
        self._is_all_binary = all(concept.kind == "binary" for concept in concepts)
        by_width = defaultdict(list)
        for position, concept in enumerate(concepts):
            if concept.kind == "categorical":
                by_width[concept.width].append(position)
        self._blocks = [_CategoricalBlock(positions, first_unit, width) for width, positions in by_width.items()]
        self.blocks = nn.ModuleList(self._blocks)  # so that their buffers move to the device with this module
        in_blocks = [unit for block in self._blocks for unit in block.units.flatten().tolist()]
        places = {unit: self.width + place for place, unit in enumerate(in_blocks)}
        category_of_unit: list[int] = []
        for concept in concepts:
            category_of_unit += range(len(concept.categories)) if concept.categories else [-1]
        tables = {
            "first_unit": first_unit,
            "is_binary": torch.tensor([concept.kind == "binary" for concept in concepts]),
            "is_real": torch.tensor([concept.kind == "real" for concept in concepts]),
            "concept_of_unit": torch.repeat_interleave(torch.tensor(starts).diff()),
            "category_of_unit": torch.tensor(category_of_unit),
            "place_of_unit": torch.tensor([places.get(unit, unit) for unit in range(self.width)]),
        }
        for name, table in tables.items():
            self.register_buffer(name, table, persistent=False)

    def loss(self, logits: Tensor, target: Tensor) -> Tensor:
        """Return the (R, k) losses of `logits` against `target`: cross-entropy, or squared error for a real concept.

        Where the target is missing the loss is meaningless, but finite, so that a weight of 0 removes it.
        """
        target = target.nan_to_num(0.0)
        if self._is_all_binary:  # only for speed
            return F.binary_cross_entropy_with_logits(logits, target, reduction="none")
        scalar = logits.index_select(1, self.first_unit)
        binary = F.binary_cross_entropy_with_logits(scalar, target, reduction="none")
        losses = torch.where(self.is_binary, binary, (scalar - target).square())
        for block in self._blocks:
            codes = target.index_select(1, block.concepts).long()
            categorical = F.cross_entropy(block.logits(logits).flatten(0, 1), codes.flatten(), reduction="none")
            losses = losses.index_copy(1, block.concepts, categorical.view(codes.shape))
        return losses

    def mean_losses(self, logits: Tensor, target: Tensor, weight: Tensor | None = None) -> Tensor:
        """Return (k,) each concept's mean loss of `logits` where its `target` is known, with any (R,) `weight`."""
        is_known = ~target.isnan()
        losses = self.loss(logits, target) * is_known
        return (losses if weight is None else losses * weight[:, None]).sum(0) / is_known.sum(0).clamp(min=1)

    def probabilities(self, logits: Tensor) -> Tensor:
        """Return (R, units) probabilities for `logits`: a sigmoid if binary, and a softmax if categorical.

        A real concept's value is returned unchanged.
        """
        result = torch.where(self.is_binary[self.concept_of_unit], logits.sigmoid(), logits)
        softmaxes = [block.logits(logits).softmax(2).flatten(1) for block in self._blocks]
        return torch.cat([result, *softmaxes], 1).index_select(1, self.place_of_unit) if softmaxes else result

    def likeliest(self, logits: Tensor) -> Tensor:
        """Return (R, k) each concept's most likely value under `logits`."""
        scalar = logits.index_select(1, self.first_unit)
        values = torch.where(self.is_binary, (scalar > 0).to(scalar.dtype), scalar)
        for block in self._blocks:
            values[:, block.concepts] = block.logits(logits).argmax(2).to(values.dtype)
        return values

    def as_units(self, values: Tensor) -> Tensor:
        """Turn (R, k) concept `values` into (R, units), with each category one-hot. NaN stays NaN."""
        result = values.index_select(1, self.concept_of_unit)
        is_as_given = (self.category_of_unit < 0) | result.isnan()
        return torch.where(is_as_given, result, (result == self.category_of_unit).to(result.dtype))

    def prior_logits(self, values: Tensor) -> Tensor:
        """Return the (units,) logits that predict each concept's frequency in the (R, k) `values`.

        Each count starts at one, so the logits are finite. A real concept gets 0, which is its mean.
        """
        ones, zeros = torch.ones(2, self.width, dtype=torch.int64, device=values.device)
        for units in map(self.as_units, values.split(max(1, NUMBERS_AT_ONCE // self.width))):
            ones = ones + (units == 1).sum(0)
            zeros = zeros + (units == 0).sum(0)
        logits: Tensor = (ones / zeros).log() * self.is_binary[self.concept_of_unit]
        for block in self._blocks:
            logits[block.units] = (ones[block.units] / ones[block.units].float().mean(1, keepdim=True)).log()
        return logits


class ConceptLoss(nn.Module):
    """A module that gives the mean loss of the concepts, when it is called with `(row_logits, batch)`.

    A concept's loss is cross-entropy, or the squared error of a real concept's z-score. It is averaged over the rows
    where that concept is known, and these means are averaged over the concepts.

    Args:
        concepts: The data's concepts, `schema.concepts`.
        imbalance: How to weight a binary concept with r = negatives / positives in the train split. "none" does not,
            "positives" weights its positive rows by r, and "whole" all its rows. Call `prepare` to measure r, which is
            1 until then.

    Attributes:
        layout: Says which units belong to which concept. `layout.width` is the number of units.
        ratio: (k,) each concept's r.
    """

    ratio: Tensor

    def __init__(self, concepts: Sequence[Concept], imbalance: Imbalance) -> None:
        super().__init__()
        self.layout = ConceptLayout(concepts)
        self.imbalance = imbalance
        self.register_buffer("ratio", torch.ones(len(concepts)))

    def prepare(self, train: Rows, *heads: nn.Linear | None) -> None:
        """Measure each concept's r, and start the heads' biases at the constant that minimises this loss.

        Call it from `Method.prepare`. A bias moves by about the learning rate in each step, so a rare concept's bias
        would otherwise need most of the run to reach its value.

        Args:
            train: The annotation rows of the train split.
            *heads: The linear layers that give the concepts' logits. None entries are skipped.
        """
        values = torch.from_numpy(train.concepts).to(self.ratio.device)
        positives = (values == 1).sum(0)
        negatives = (values == 0).sum(0)
        has_both = self.layout.is_binary & (positives > 0) & (negatives > 0)
        self.ratio.copy_(torch.where(has_both, negatives / positives, 1))
        bias = self.layout.prior_logits(values)
        if self.imbalance == "positives":
            bias[self.layout.first_unit] += self.ratio.log()
        for head in filter(None, heads):
            head.bias.data.copy_(bias)

    def forward(self, row_logits: Tensor, batch: Batch) -> Tensor:
        """Return this worker's share of the concepts' mean loss.

        Args:
            row_logits: (R, units) the logits for each annotation row. `batch.per_row` makes them from the images'
                logits.
            batch: The batch, whose `concepts` are the targets.

        Returns:
            A tensor of one number, for a `Loss`.
        """
        losses = self.layout.loss(row_logits, batch.concepts)
        if self.imbalance == "whole":
            losses = losses * self.ratio
        elif self.imbalance == "positives":
            losses = losses * torch.where(batch.concepts == 1, self.ratio, 1)
        return batch.concept_means(losses).mean()
