"""Transfer and marginalise (Collier et al. 2022): CE(y, tower(φ, a)) + CE(y, head(stopgrad φ))."""

from typing import TypeVar

from pydantic import NonNegativeInt, PositiveFloat
from torch import Tensor, nn

from cbm_core.batch import Batch
from cbm_core.models.encoder import Encoder
from cbm_core.models.heads import DirectPredictor, LabelHead, label_loss
from cbm_core.models.method import Loss, Method
from cbm_core.models.privileged import Tower, TowerConfig
from cbm_core.schema import Label, Schema


class TramConfig(TowerConfig):
    head_weight: PositiveFloat = 1.0
    random_size: NonNegativeInt = 0


TramT = TypeVar("TramT", bound=TramConfig)


class Tram(Method[TramT]):
    Config = TramConfig
    needs_privileged = acts_through_features = True
    predictor: DirectPredictor

    def __init__(self, config: TramT, schema: Schema, encoder: Encoder) -> None:
        super().__init__(config, schema, encoder)
        self.label = schema.label
        self.predictor = DirectPredictor(encoder, schema.label, self.create_head)
        self.tower = Tower(encoder.width, schema, config, config.random_size, self.create_head)

    def create_head(self, width: int, label: Label) -> nn.Module:
        return LabelHead(width, label)

    def tower_losses(self, output: Tensor, batch: Batch) -> dict[str, Loss]:
        return {"tower": Loss(label_loss(self.label, output, batch))}

    def forward(self, batch: Batch) -> dict[str, Loss]:
        features = self.predictor.encoder(batch.image)
        image_only = batch.per_row(self.predictor.head(features.detach()))
        return {
            **self.tower_losses(self.tower(features, batch), batch),
            "label": Loss(label_loss(self.label, image_only, batch), self.config.head_weight),
        }


METHOD = Tram
