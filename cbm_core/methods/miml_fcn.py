"""The method `miml-fcn`."""

from pydantic import Field, NonNegativeFloat, PositiveInt

from cbm_core.batch import Batch
from cbm_core.config import MethodConfig
from cbm_core.models.encoder import Encoder
from cbm_core.models.heads import DirectPredictor, row_losses
from cbm_core.models.method import Loss, Method
from cbm_core.models.privileged import PrivilegedVector, side_network
from cbm_core.schema import Schema


class MimlFcnConfig(MethodConfig):
    """The keys of `miml-fcn`."""

    tower_width: PositiveInt = Field(
        default=64, description="The width of the network F, which reads the privileged information a."
    )
    slack_weight: NonNegativeFloat = Field(
        default=0.1,
        description="The weight λ of the squared gap between a row's loss and F(a). The default is untuned.",
    )


class MimlFcn(Method[MimlFcnConfig]):
    """The loss of MIML-FCN+: a second network predicts each row's loss from privileged information (Yang et al. 2017).

    The loss of a row is l + λ (l − F(a))², where l is its label's loss.
    """

    Config = MimlFcnConfig
    needs_privileged = True
    takes_findings = True

    def __init__(self, config: MimlFcnConfig, schema: Schema, encoder: Encoder) -> None:
        super().__init__(config, schema, encoder)
        self.label = schema.label
        self.predictor = DirectPredictor(encoder, schema.label)
        self.vector = PrivilegedVector(schema.privileged)
        self.slack = side_network(self.vector.width, config.tower_width, 1)

    def forward(self, batch: Batch) -> dict[str, Loss]:
        """Return the label's loss l, and the squared gap between l and F(a)."""
        losses = row_losses(self.label, self.row_outputs(batch), batch)
        unexplained = losses - self.vector.apply_layers(self.slack, batch)[:, 0]
        return {
            "label": Loss(batch.mean(losses)),
            "slack": Loss(batch.mean(unexplained.square()), self.config.slack_weight),
        }


METHOD = MimlFcn
