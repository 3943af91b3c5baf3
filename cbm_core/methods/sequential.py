"""The sequential bottleneck: the label head learns from the frozen concept network's logits."""

from cbm_core.batch import Batch
from cbm_core.methods._shared.concept_methods import TwoStage
from cbm_core.models.heads import label_loss
from cbm_core.models.method import Loss


class Sequential(TwoStage):
    connection = "logits"

    def forward(self, batch: Batch) -> dict[str, Loss]:
        return {"label": Loss(label_loss(self.label, self.row_outputs(batch), batch))}


METHOD = Sequential
