"""The loss of MIML-FCN+ (Yang et al. 2017): l + λ (l − F(a))², where F models each annotation's loss l."""

from pydantic import NonNegativeFloat, PositiveInt

from cbm_core.batch import Batch
from cbm_core.config import MethodConfig
from cbm_core.models.encoder import Encoder
from cbm_core.models.heads import DirectPredictor, row_losses
from cbm_core.models.method import Loss, Method
from cbm_core.models.privileged import PrivilegedVector, side_network
from cbm_core.schema import Schema


class MimlFcnConfig(MethodConfig):
    tower_width: PositiveInt = 64
    slack_weight: NonNegativeFloat = 0.1


class MimlFcn(Method[MimlFcnConfig]):
    Config = MimlFcnConfig
    needs_privileged = True

    def __init__(self, config: MimlFcnConfig, schema: Schema, encoder: Encoder) -> None:
        super().__init__(config, schema, encoder)
        self.label = schema.label
        self.predictor = DirectPredictor(encoder, schema.label)
        self.vector = PrivilegedVector(schema.privileged)
        self.slack = side_network(self.vector.width, config.tower_width, 1)

    def forward(self, batch: Batch) -> dict[str, Loss]:
        losses = row_losses(self.label, self.row_outputs(batch), batch)
        unexplained = losses - self.vector.through(self.slack, batch)[:, 0]
        return {
            "label": Loss(batch.mean(losses)),
            "slack": Loss(batch.mean(unexplained.square()), self.config.slack_weight),
        }


METHOD = MimlFcn
