"""The layers that methods are built from: labels out, privileged information in."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cbm_core.batch import Batch
from cbm_core.encoder import Encoder
from cbm_core.method import Prediction, Predictor
from cbm_core.schema import Label, Privileged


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


def label_loss(label: Label, row_output: Tensor | None, batch: Batch) -> Tensor:
    """Cross-entropy, or squared error in standard deviations, so that the label's units do not matter."""
    assert row_output is not None
    if label.is_real:
        return batch.mean(((row_output - batch.label) / label.std).square())
    return batch.mean(F.cross_entropy(row_output, batch.label, reduction="none"))


class DirectPredictor(Predictor):
    """Features straight to the label."""

    def __init__(self, encoder: Encoder, label: Label) -> None:
        super().__init__(encoder)
        self.head = LabelHead(encoder.width, label)

    def from_features(self, features: Tensor) -> Prediction:
        return Prediction(self.head(features))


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
