"""Transfer and marginalise (Collier et al. 2022): CE(y, tower(φ, a)) + CE(y, head(stopgrad φ))."""

import torch
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor, nn

from cbm_core.batch import Batch
from cbm_core.encoder import Encoder
from cbm_core.heads import DirectPredictor, LabelHead, OneHot, label_loss
from cbm_core.method import Loss, Method
from cbm_core.methods import MethodConfig
from cbm_core.schema import Schema


class TramConfig(MethodConfig):
    tower_width: PositiveInt = 64
    tower_skip: bool = True
    head_weight: PositiveFloat = 1.0


class Tower(nn.Module):
    """h1 = ReLU(W1 a), h2 = ReLU(W2 [φ, h1]), output = W3 [φ, h2], or W3 h2 without the skip."""

    def __init__(self, feature_width: int, schema: Schema, config: TramConfig) -> None:
        super().__init__()
        self.skip = config.tower_skip
        self.one_hot = OneHot(schema.privileged)
        self.first = nn.Linear(self.one_hot.width, config.tower_width)
        self.second = nn.Linear(feature_width + config.tower_width, config.tower_width)
        self.head = LabelHead(config.tower_width + (feature_width if self.skip else 0), schema.label)

    def forward(self, features: Tensor, privileged: Tensor) -> Tensor:
        hidden = self.first(self.one_hot(privileged)).relu()
        hidden = self.second(torch.cat([features, hidden], 1)).relu()
        output: Tensor = self.head(torch.cat([features, hidden], 1) if self.skip else hidden)
        return output


class Tram(Method[TramConfig]):
    Config = TramConfig
    needs_privileged = True
    predictor: DirectPredictor

    def __init__(self, config: TramConfig, schema: Schema, encoder: Encoder) -> None:
        super().__init__(config, schema, encoder)
        self.predictor = DirectPredictor(encoder, schema.label)
        self.tower = Tower(encoder.width, schema, config)

    def forward(self, batch: Batch) -> dict[str, Loss]:
        head = self.predictor.head
        features = self.predictor.encoder(batch.image)
        with_privileged = self.tower(batch.per_row(features), batch.privileged)
        image_only = batch.per_row(head(features.detach()))
        return {
            "tower": Loss(label_loss(head.label, with_privileged, batch)),
            "label": Loss(label_loss(head.label, image_only, batch), self.config.head_weight),
        }


METHOD = Tram
