"""Pi-DUAL (2023): one loss on (1 − g(a)) f(x) + g(a) n(a). The gate g hands suspect labels to n, and f is kept."""

import torch
from pydantic import NonNegativeInt, PositiveInt
from torch import nn

from cbm_core.batch import Batch
from cbm_core.config import MethodConfig
from cbm_core.models.encoder import Encoder
from cbm_core.models.heads import DirectPredictor, LabelHead, label_loss
from cbm_core.models.method import Loss, Method
from cbm_core.models.privileged import PrivilegedVector, side_network
from cbm_core.schema import Schema


class PiDualConfig(MethodConfig):
    tower_width: PositiveInt = 64
    random_size: NonNegativeInt = 0


class PiDual(Method[PiDualConfig]):
    Config = PiDualConfig
    needs_privileged = True

    def __init__(self, config: PiDualConfig, schema: Schema, encoder: Encoder) -> None:
        super().__init__(config, schema, encoder)
        self.label, width = schema.label, config.tower_width
        self.predictor = DirectPredictor(encoder, schema.label)
        self.vector = PrivilegedVector(schema.privileged, config.random_size)
        self.first = nn.Linear(self.vector.width, width)
        self.noise = LabelHead(width, schema.label, [width])
        self.gate = side_network(width, width, 1)

    def forward(self, batch: Batch) -> dict[str, Loss]:
        hidden = self.vector.through(self.first, batch).relu()
        gate = self.gate(hidden).sigmoid()
        output = torch.lerp(self.row_outputs(batch), self.noise(hidden), gate[:, 0] if self.label.is_real else gate)
        return {"label": Loss(label_loss(self.label, output, batch))}


METHOD = PiDual
