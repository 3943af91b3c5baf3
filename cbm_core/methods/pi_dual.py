"""The method `pi-dual`."""

import torch
from pydantic import Field, NonNegativeInt, PositiveInt
from torch import nn

from cbm_core.batch import Batch
from cbm_core.config import MethodConfig
from cbm_core.models.encoder import Encoder
from cbm_core.models.heads import DirectPredictor, LabelHead, label_loss
from cbm_core.models.method import Loss, Method
from cbm_core.models.privileged import PrivilegedVector, side_network
from cbm_core.schema import Schema


class PiDualConfig(MethodConfig):
    """The keys of `pi-dual`."""

    tower_width: PositiveInt = Field(
        default=64,
        description="The width of the noise network and of the gate, which read the privileged information a.",
    )
    random_size: NonNegativeInt = Field(
        default=0, description="The length of a fixed random vector for each annotation row, which is appended to a."
    )


class PiDual(Method[PiDualConfig]):
    """Pi-DUAL: a gate passes suspect labels to a noise network that reads only privileged information.

    The loss is L((1 − g(a)) f(x) + g(a) n(a)). The gate g and the noise network n share their first layer. Only the
    image network f is saved.
    """

    Config = PiDualConfig
    needs_privileged = True
    takes_findings = True

    def __init__(self, config: PiDualConfig, schema: Schema, encoder: Encoder) -> None:
        super().__init__(config, schema, encoder)
        width = config.tower_width
        self.label = schema.label
        self.predictor = DirectPredictor(encoder, schema.label)
        self.vector = PrivilegedVector(schema.privileged, config.random_size)
        self.first = nn.Linear(self.vector.width, width)
        self.noise = LabelHead(width, schema.label, [width])
        self.gate = side_network(width, width, 1)

    def forward(self, batch: Batch) -> dict[str, Loss]:
        """Return the label's loss on the gated mix of f(x) and n(a)."""
        hidden = self.vector.apply_layers(self.first, batch).relu()
        gate = self.gate(hidden).sigmoid()
        output = torch.lerp(self.row_outputs(batch), self.noise(hidden), gate[:, 0] if self.label.is_real else gate)
        return {"label": Loss(label_loss(self.label, output, batch))}


METHOD = PiDual
