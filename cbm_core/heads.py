"""The layers that methods are built from: labels and concepts out, privileged information in."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cbm_core.encoder import Encoder
from cbm_core.method import Prediction, Predictor
from cbm_core.schema import Concept, Label, Privileged


class LabelHead(nn.Module):
    """A linear map or an MLP to class logits, or to a real value in the label's own units."""

    def __init__(self, width: int, label: Label, hidden: Sequence[int] = ()) -> None:
        super().__init__()
        self.label = label
        widths = [width, *hidden]
        layers = [layer for sizes in pairwise(widths) for layer in (nn.Linear(*sizes), nn.ReLU())]
        self.layers = nn.Sequential(*layers, nn.Linear(widths[-1], len(label.classes) or 1))

    def forward(self, inputs: Tensor) -> Tensor:
        output: Tensor = self.layers(inputs)
        return output[:, 0] * self.label.std + self.label.mean if self.label.is_real else output

    def loss(self, output: Tensor, target: Tensor) -> Tensor:
        """Per row: cross-entropy, or squared error in standard deviations, so that units do not matter."""
        if self.label.is_real:
            return ((output - target) / self.label.std).square()
        return F.cross_entropy(output, target, reduction="none")


class DirectPredictor(Predictor):
    """Features straight to the label."""

    def __init__(self, encoder: Encoder, label: Label) -> None:
        super().__init__(encoder)
        self.head = LabelHead(encoder.width, label)

    def from_features(self, features: Tensor) -> Prediction:
        return Prediction(self.head(features))


class ConceptLayout(nn.Module):
    """Where each concept lies in the bottleneck: one unit, or one per category."""

    first_unit: Tensor
    is_binary: Tensor
    unit_is_binary: Tensor

    def __init__(self, concepts: Sequence[Concept]) -> None:
        super().__init__()
        starts = [0, *accumulate(concept.width for concept in concepts)]
        self.width = starts[-1]
        self.categorical = {
            position: slice(starts[position], starts[position + 1])
            for position, concept in enumerate(concepts)
            if concept.kind == "categorical"
        }
        is_binary = torch.tensor([concept.kind == "binary" for concept in concepts])
        units = is_binary.repeat_interleave(torch.tensor(starts).diff())
        self.register_buffer("first_unit", torch.tensor(starts[:-1]), persistent=False)
        self.register_buffer("is_binary", is_binary, persistent=False)
        self.register_buffer("unit_is_binary", units, persistent=False)

    def loss(self, logits: Tensor, target: Tensor) -> Tensor:
        """(R, k) losses. They are finite where the target is missing, since 0 × NaN would still be NaN."""
        target = target.nan_to_num(0.0)
        scalar = logits.index_select(1, self.first_unit)
        binary = F.binary_cross_entropy_with_logits(scalar, target, reduction="none")
        losses = torch.where(self.is_binary, binary, (scalar - target).square())
        for position, units in self.categorical.items():
            losses[:, position] = F.cross_entropy(logits[:, units], target[:, position].long(), reduction="none")
        return losses

    def prior_logits(self, target: Tensor) -> Tensor:
        """The units that predict each concept's smoothed frequency among these rows."""
        logits = torch.zeros(self.width)
        positives, negatives = (target == 1).sum(0), (target == 0).sum(0)
        logits[self.first_unit.cpu()] = ((positives + 1) / (negatives + 1)).log() * self.is_binary.cpu()
        for position, units in self.categorical.items():
            counts = (target[:, position, None] == torch.arange(units.stop - units.start)).sum(0) + 1
            logits[units] = (counts / counts.float().mean()).log()
        return logits

    def probabilities(self, logits: Tensor) -> Tensor:
        """Sigmoid of binary concepts and softmax of categorical ones; real ones pass through."""
        result = torch.where(self.unit_is_binary, logits.sigmoid(), logits)
        for units in self.categorical.values():
            result[:, units] = logits[:, units].softmax(1)
        return result

    def values(self, logits: Tensor) -> Tensor:
        """(B, k) predictions, coded like `Batch.concepts`."""
        scalar = logits.index_select(1, self.first_unit)
        values = torch.where(self.is_binary, (scalar > 0).to(scalar.dtype), scalar)
        for position, units in self.categorical.items():
            values[:, position] = logits[:, units].argmax(1)
        return values


class OneHot(nn.Module):
    """The vector `a`: each privileged column one-hot, and all zeros where its value is unknown."""

    starts: Tensor

    def __init__(self, columns: Sequence[Privileged]) -> None:
        super().__init__()
        starts = [0, *accumulate(column.width for column in columns)]
        self.width = starts[-1]
        self.register_buffer("starts", torch.tensor(starts[:-1]), persistent=False)

    def forward(self, codes: Tensor) -> Tensor:
        encoded = torch.zeros(len(codes), self.width, device=codes.device)
        return encoded.scatter_(1, codes.clamp(min=0) + self.starts, (codes >= 0).float())
