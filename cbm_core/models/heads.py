"""The layers that give the label, and its loss."""

from collections.abc import Callable, Sequence
from itertools import pairwise

import torch.nn.functional as F
from torch import Tensor, nn

from cbm_core.batch import Batch
from cbm_core.models.encoder import Encoder
from cbm_core.models.method import Prediction, Predictor
from cbm_core.schema import Label


class LabelHead(nn.Module):
    """A linear map or an MLP to class logits, or to a real value in the label's own units."""

    def __init__(self, width: int, label: Label, hidden: Sequence[int] = ()) -> None:
        super().__init__()
        self.label = label
        widths = [width, *hidden]
        layers = [layer for sizes in pairwise(widths) for layer in (nn.Linear(*sizes), nn.ReLU())]
        self.layers = nn.Sequential(*layers, nn.Linear(widths[-1], len(label.classes) or 1))

    def forward(self, inputs: Tensor) -> Tensor:
        return self.in_label_units(self.layers(inputs))

    def after_first_layer(self, output: Tensor) -> Tensor:
        for layer in list(self.layers)[1:]:
            output = layer(output)
        return self.in_label_units(output)

    def in_label_units(self, output: Tensor) -> Tensor:
        return output[..., 0] * self.label.std + self.label.mean if self.label.is_real else output


def row_losses(label: Label, output: Tensor, batch: Batch) -> Tensor:
    """Cross-entropy, or squared error in standard deviations, so that the label's units do not matter."""
    if label.is_real:
        return ((output - batch.label) / label.std).square()
    return F.cross_entropy(output, batch.label, reduction="none", label_smoothing=batch.label_smoothing)


def label_loss(label: Label, row_output: Tensor | None, batch: Batch) -> Tensor:
    """This batch's share of the mean loss, with the run's label smoothing and class weights."""
    assert row_output is not None
    return batch.mean(row_losses(label, row_output, batch))


class DirectPredictor(Predictor):
    """Features straight to the label."""

    def __init__(self, encoder: Encoder, label: Label, head: Callable[[int, Label], nn.Module] = LabelHead) -> None:
        super().__init__(encoder)
        self.head = head(encoder.width, label)

    def from_features(self, features: Tensor) -> Prediction:
        return Prediction(self.head(features))
