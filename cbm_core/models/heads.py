"""The layers that predict the label, and the label's loss."""

from collections.abc import Callable, Sequence
from itertools import pairwise

from torch import Tensor, nn

from cbm_core.batch import Batch
from cbm_core.models.encoder import Encoder
from cbm_core.models.label_kinds import losses_by_row
from cbm_core.models.method import Prediction, Predictor
from cbm_core.schema import Label


class LabelHead(nn.Module):
    """A linear layer or an MLP that predicts the label.

    Args:
        width: The number of inputs.
        label: The data's label, `schema.label`.
        hidden: The widths of the hidden ReLU layers. With none, the head is one linear layer.

    Attributes:
        layers: The layers in order. The first is always linear.
    """

    def __init__(self, width: int, label: Label, hidden: Sequence[int] = ()) -> None:
        super().__init__()
        self.label = label
        widths = [width, *hidden]
        layers = [layer for sizes in pairwise(widths) for layer in (nn.Linear(*sizes), nn.ReLU())]
        self.layers = nn.Sequential(*layers, nn.Linear(widths[-1], label.width))

    def forward(self, inputs: Tensor) -> Tensor:
        """Predict the label.

        Args:
            inputs: A (B, width) tensor.

        Returns:
            (B, classes) logits, or (B,) real values in the label's own units.
        """
        return self.in_label_units(self.layers(inputs))

    def after_first_layer(self, output: Tensor) -> Tensor:
        """Return what `forward` would, given the `output` of the first linear layer in place of its inputs."""
        for layer in list(self.layers)[1:]:
            output = layer(output)
        return self.in_label_units(output)

    def in_label_units(self, output: Tensor) -> Tensor:
        """Turn the last layer's `output` for a real label from a z-score into the label's units. Logits stay."""
        return output[..., 0] * self.label.std + self.label.mean if self.label.is_real else output


def row_losses(label: Label, output: Tensor, batch: Batch) -> Tensor:
    """Return the label's loss for each annotation row.

    The loss is cross-entropy with the run's label smoothing. For a real label it is the squared error in standard
    deviations, so that the label's units do not matter. Findings have the sum of their binary cross-entropies, and
    grades a further term that grows with the distance from the true grade.

    Args:
        label: The data's label, `schema.label`.
        output: (R, classes) logits, or (R,) real values.
        batch: The batch, whose `label` has the targets.

    Returns:
        An (R,) tensor.
    """
    return losses_by_row(label, output, batch.label, batch.label_smoothing)


def label_loss(label: Label, row_output: Tensor | None, batch: Batch) -> Tensor:
    """Return this worker's share of the label's mean loss.

    It is the mean of `row_losses`, with the run's `class_weights`.

    Args:
        label: The data's label, `schema.label`.
        row_output: (R, classes) logits or (R,) real values, one for each annotation row. `batch.per_row` makes them
            from the images' outputs.
        batch: The batch, whose `label` has the targets.

    Returns:
        A tensor of one number, for a `Loss`.
    """
    assert row_output is not None
    return batch.mean(row_losses(label, row_output, batch))


class DirectPredictor(Predictor):
    """A predictor that maps the features straight to the label, with no concepts.

    Args:
        encoder: The encoder that the method was given.
        label: The data's label, `schema.label`.
        head: Builds the output layer from the number of features and the label. The default is one linear layer.

    Attributes:
        head: The output layer.
    """

    def __init__(self, encoder: Encoder, label: Label, head: Callable[[int, Label], nn.Module] = LabelHead) -> None:
        super().__init__(encoder)
        self.head = head(encoder.width, label)

    def from_features(self, features: Tensor) -> Prediction:
        """Predict the label from (B, encoder.width) `features`."""
        return Prediction(self.head(features))
