"""The method `sequential`."""

from cbm_core.batch import Batch
from cbm_core.methods._shared.concept_methods import TwoStage
from cbm_core.models.heads import label_loss
from cbm_core.models.method import Loss


class Sequential(TwoStage):
    """A concept bottleneck trained in turn: the concepts, then the label from their predictions (Koh et al. 2020).

    The label head reads the logits of the frozen concept network.
    """

    connection = "logits"

    def forward(self, batch: Batch) -> dict[str, Loss]:
        """Return the label's loss, given the predicted concepts."""
        return {"label": Loss(label_loss(self.label, self.row_outputs(batch), batch))}


METHOD = Sequential
