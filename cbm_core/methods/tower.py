"""p(y | x, a) alone: the stage behind imputation, marginalisation, two-step TRAM and the teachers."""

from torch import Tensor

from cbm_core.batch import Batch, Rows
from cbm_core.methods._shared.privileged_methods import DRAWS, AveragedTower
from cbm_core.models.encoder import Encoder
from cbm_core.models.heads import label_loss
from cbm_core.models.method import Loss, Method, Parents
from cbm_core.models.privileged import TowerConfig
from cbm_core.schema import Schema


class TowerAlone(Method[TowerConfig]):
    """Its epoch is chosen with a marginalised out, since val rows need not have privileged information."""

    Config = TowerConfig
    needs_privileged = True
    predictor: AveragedTower

    def __init__(self, config: TowerConfig, schema: Schema, encoder: Encoder) -> None:
        super().__init__(config, schema, encoder)
        self.predictor = AveragedTower(encoder, schema, config, DRAWS)

    def prepare(self, train: Rows, parents: Parents) -> None:
        self.predictor.draw_vectors(train)

    def row_outputs(self, batch: Batch) -> Tensor:
        output: Tensor = self.predictor.tower(self.predictor.encoder(batch.image), batch)
        return output

    def forward(self, batch: Batch) -> dict[str, Loss]:
        return {"tower": Loss(label_loss(self.predictor.label, self.row_outputs(batch), batch))}


METHOD = TowerAlone
