"""The method `tower`."""

from torch import Tensor

from cbm_core.batch import Batch, Rows
from cbm_core.methods._shared.privileged_methods import DEFAULT_DRAWS, AveragedTower
from cbm_core.models.encoder import Encoder
from cbm_core.models.heads import label_loss
from cbm_core.models.method import Loss, Method, Parents
from cbm_core.models.privileged import TowerConfig
from cbm_core.schema import Schema


class TowerAlone(Method[TowerConfig]):
    """Trains only a tower, which predicts the label from the image and its privileged information.

    The loss is L(tower(φ, a)). This is the first stage of imputation, marginalisation and two-step TRAM, and the
    teacher in distillation. Val rows need not have privileged information, so the epoch is chosen with the predictions
    averaged over a.
    """

    Config = TowerConfig
    needs_privileged = True
    takes_findings = True
    predictor: AveragedTower

    def __init__(self, config: TowerConfig, schema: Schema, encoder: Encoder) -> None:
        super().__init__(config, schema, encoder)
        self.predictor = AveragedTower(encoder, schema, config, DEFAULT_DRAWS)

    def prepare(self, train: Rows, parents: Parents) -> None:
        """Draw the vectors a that validation averages over."""
        self.predictor.draw_vectors(train)

    def row_outputs(self, batch: Batch) -> Tensor:
        """Return the tower's output for each row, given that row's privileged information."""
        output: Tensor = self.predictor.tower(self.predictor.encoder(batch.image), batch)
        return output

    def forward(self, batch: Batch) -> dict[str, Loss]:
        """Return the tower's loss."""
        return {"tower": Loss(label_loss(self.predictor.label, self.row_outputs(batch), batch))}


METHOD = TowerAlone
