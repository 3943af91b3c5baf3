"""The method `het-dropout`."""

import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeFloat, PositiveInt

from cbm_core.batch import Batch
from cbm_core.config import MethodConfig
from cbm_core.models.encoder import Encoder
from cbm_core.models.heads import DirectPredictor, label_loss
from cbm_core.models.method import Loss, Method
from cbm_core.models.privileged import PrivilegedVector, side_network
from cbm_core.schema import Schema


class HetDropoutConfig(MethodConfig):
    """The keys of `het-dropout`."""

    tower_width: PositiveInt = Field(
        default=64, description="The width of the network σ, which reads the privileged information a."
    )
    noise_penalty: NonNegativeFloat = Field(
        default=0.1, description="The weight of the penalty on the mean of σ². The default is untuned."
    )


class HetDropout(Method[HetDropoutConfig]):
    """Heteroscedastic dropout: privileged information sets the noise on the features (Lambert et al. 2018).

    In training, φ is multiplied by noise from N(1, σ(a)²), and the mean of σ² is penalised. There is no noise at test
    time.
    """

    Config = HetDropoutConfig
    needs_privileged = True
    takes_findings = True
    predictor: DirectPredictor

    def __init__(self, config: HetDropoutConfig, schema: Schema, encoder: Encoder) -> None:
        super().__init__(config, schema, encoder)
        self.label = schema.label
        self.predictor = DirectPredictor(encoder, schema.label)
        self.vector = PrivilegedVector(schema.privileged)
        self.noise_scale = side_network(self.vector.width, config.tower_width, encoder.width)

    def forward(self, batch: Batch) -> dict[str, Loss]:
        """Return the label's loss on the noisy features, and the penalty on the noise."""
        features = batch.per_row(self.predictor.encoder(batch.image))
        sigma = F.softplus(self.vector.apply_layers(self.noise_scale, batch))
        output = self.predictor.head(features * (1 + sigma * torch.randn_like(sigma)))
        return {
            "label": Loss(label_loss(self.label, output, batch)),
            "noise": Loss(batch.mean(sigma.square().mean(1)), self.config.noise_penalty),
        }


METHOD = HetDropout
