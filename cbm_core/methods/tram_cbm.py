"""The method `tram-cbm`."""

from pydantic import Field, PositiveFloat
from torch import nn

from cbm_core.batch import Batch
from cbm_core.methods._shared.concept_methods import JointLossMethod
from cbm_core.methods.joint import JointConfig
from cbm_core.models.bottleneck import Bottleneck
from cbm_core.models.encoder import Encoder
from cbm_core.models.method import Loss, Prediction
from cbm_core.models.privileged import Tower, TowerConfig
from cbm_core.schema import Schema


class TramCbmConfig(JointConfig, TowerConfig):
    """The keys of `tram-cbm`: those of `joint`, and those of the towers."""

    head_weight: PositiveFloat = Field(
        default=1.0, description="The weight of the loss of the saved bottleneck, which predicts from the image alone."
    )


class TramCbm(JointLossMethod[TramCbmConfig]):
    """A concept bottleneck whose features are learnt with privileged information, as in TRAM.

    The joint loss on ĉ = tower(φ, a) and ŷ = tower(ĉ, a) shapes the features φ. The saved bottleneck has the same loss
    on stopgrad φ, and reads the image alone.
    """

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
        """Return the concept heads of the saved bottleneck and of the tower."""
        assert isinstance(self.concept_tower.head, nn.Linear)
        return [self.predictor.concept_head, self.concept_tower.head]

    def forward(self, batch: Batch) -> dict[str, Loss]:
        """Return the joint loss of the towers, and that of the saved bottleneck."""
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
