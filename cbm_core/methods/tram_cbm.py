"""A concept bottleneck whose concepts and label are both learnt through TRAM towers.

With ĉ = tower(φ, a) and ŷ = tower(ĉ, a), the joint model's loss on those shapes φ. The bottleneck that is kept has the
same loss, on stopgrad φ, and reads the image alone.
"""

from pydantic import PositiveFloat
from torch import nn

from cbm_core.batch import Batch
from cbm_core.methods._shared.concept_methods import LabelAndConcepts
from cbm_core.methods.joint import JointConfig
from cbm_core.models.bottleneck import Bottleneck
from cbm_core.models.encoder import Encoder
from cbm_core.models.method import Loss, Prediction
from cbm_core.models.privileged import Tower, TowerConfig
from cbm_core.schema import Schema


class TramCbmConfig(JointConfig, TowerConfig):
    head_weight: PositiveFloat = 1.0


class TramCbm(LabelAndConcepts[TramCbmConfig]):
    Config = TramCbmConfig
    needs_privileged = acts_through_features = True
    takes_auxiliary_tower = False
    predictor: Bottleneck

    def __init__(self, config: TramCbmConfig, schema: Schema, encoder: Encoder) -> None:
        super().__init__(config, schema, encoder)
        self.predictor = Bottleneck(encoder, schema, config.connection, config.hidden)
        units = self.predictor.layout.width
        self.concept_tower = Tower(encoder.width, schema, config, head=lambda width, _: nn.Linear(width, units))
        self.label_tower = Tower(units, schema, config)

    def concept_heads(self) -> list[nn.Linear | None]:
        assert isinstance(self.concept_tower.head, nn.Linear)
        return [self.predictor.concept_head, self.concept_tower.head]

    def forward(self, batch: Batch) -> dict[str, Loss]:
        features = self.predictor.encoder(batch.image)
        concepts = self.concept_tower(features, batch)
        inputs = concepts if self.predictor.reads_logits else self.predictor.layout.probabilities(concepts)
        towers = self.losses(Prediction(self.label_tower.of_rows(inputs, batch), concepts), batch)
        label, logits = self.predictor.from_features(features.detach())
        assert label is not None
        assert logits is not None
        image_only = self.losses(Prediction(batch.per_row(label), batch.per_row(logits)), batch)
        return {
            **{f"tower_{name}": loss for name, loss in towers.items()},
            **{name: Loss(value, weight * self.config.head_weight) for name, (value, weight) in image_only.items()},
        }


METHOD = TramCbm
