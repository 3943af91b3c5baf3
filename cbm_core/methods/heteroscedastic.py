"""The method `heteroscedastic`."""

from functools import partial

from cbm_core.batch import Batch
from cbm_core.models.encoder import Encoder
from cbm_core.models.heads import DirectPredictor, label_loss
from cbm_core.models.heteroscedastic import HeteroscedasticHead, NoiseConfig
from cbm_core.models.method import Loss, Method
from cbm_core.schema import Schema


class Heteroscedastic(Method[NoiseConfig]):
    """The baseline with an output layer that models label noise from the image alone (Collier et al. 2021).

    The loss is −log p(y), where p = mean_s softmax((μ(φ) + V(φ) e_s + d(φ) ⊙ z_s) / τ) over Gaussian samples e and z.
    """

    Config = NoiseConfig
    needs_classes = True

    def __init__(self, config: NoiseConfig, schema: Schema, encoder: Encoder) -> None:
        super().__init__(config, schema, encoder)
        self.label = schema.label
        self.predictor = DirectPredictor(encoder, schema.label, partial(HeteroscedasticHead, config=config))

    def forward(self, batch: Batch) -> dict[str, Loss]:
        """Return the label's loss."""
        return {"label": Loss(label_loss(self.label, self.row_outputs(batch), batch))}


METHOD = Heteroscedastic
