"""The method `tram`."""

from typing import TypeVar

from pydantic import Field, NonNegativeInt, PositiveFloat
from torch import Tensor, nn

from cbm_core.batch import Batch
from cbm_core.models.encoder import Encoder
from cbm_core.models.heads import DirectPredictor, LabelHead, label_loss
from cbm_core.models.method import Loss, Method
from cbm_core.models.privileged import Tower, TowerConfig
from cbm_core.schema import Label, Schema


class TramConfig(TowerConfig):
    """The keys of `tram`."""

    head_weight: PositiveFloat = Field(
        default=1.0, description="The weight of the loss of the head, which predicts from the image alone."
    )
    random_size: NonNegativeInt = Field(
        default=0, description="The length of a fixed random vector for each annotation row, which is appended to a."
    )


TramT = TypeVar("TramT", bound=TramConfig)


class Tram(Method[TramT]):
    """Transfer and marginalise: learns features with privileged information, predicts without (Collier et al. 2022).

    The loss is L(tower(φ, a)) + L(head(stopgrad φ)). So only the tower shapes the features φ, and it can explain a
    wrong label by a. Only the head is saved.
    """

    Config = TramConfig
    needs_privileged = acts_through_features = True
    takes_findings = True
    predictor: DirectPredictor

    def __init__(self, config: TramT, schema: Schema, encoder: Encoder) -> None:
        super().__init__(config, schema, encoder)
        self.label = schema.label
        self.predictor = DirectPredictor(encoder, schema.label, self.create_head)
        self.tower = Tower(encoder.width, schema, config, config.random_size, self.create_head)

    def create_head(self, width: int, label: Label) -> nn.Module:
        """Return the output layer of the tower or of the head, for `width` inputs."""
        return LabelHead(width, label)

    def tower_losses(self, output: Tensor, batch: Batch) -> dict[str, Loss]:
        """Return the losses of the tower's `output`, which has an entry for each row."""
        return {"tower": Loss(label_loss(self.label, output, batch))}

    def forward(self, batch: Batch) -> dict[str, Loss]:
        """Return the losses of the tower and of the head."""
        features = self.predictor.encoder(batch.image)
        image_only = batch.per_row(self.predictor.head(features.detach()))
        return {
            **self.tower_losses(self.tower(features, batch), batch),
            "label": Loss(label_loss(self.label, image_only, batch), self.config.head_weight),
        }


METHOD = Tram
