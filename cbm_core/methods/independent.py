"""The method `independent`."""

import torch
from torch import Tensor

from cbm_core.batch import Batch, Rows
from cbm_core.methods._shared.concept_methods import TwoStage, TwoStageConfig
from cbm_core.models.bottleneck import ConceptState
from cbm_core.models.encoder import Encoder
from cbm_core.models.heads import label_loss
from cbm_core.models.method import EncodedRows, Loss, Parents
from cbm_core.schema import Schema


class Independent(TwoStage):
    """A concept bottleneck whose label head learns from the true concepts (Koh et al. 2020).

    The concept network is trained separately. At test time the label head reads that network's probabilities.
    """

    connection = "probabilities"
    prior_logits: Tensor

    def __init__(self, config: TwoStageConfig, schema: Schema, encoder: Encoder) -> None:
        super().__init__(config, schema, encoder)
        self.register_buffer("prior_logits", torch.zeros(self.predictor.layout.width))

    def prepare(self, train: Rows, parents: Parents) -> None:
        """Copy the trained concept network, and measure the concepts' frequencies."""
        super().prepare(train, parents)
        values = torch.from_numpy(train.concepts).to(self.prior_logits.device)
        self.prior_logits.copy_(self.predictor.layout.prior_logits(values))

    def training_inputs(self, rows: EncodedRows | Batch) -> Tensor:
        """Return the true concepts of `rows`, as the label head's inputs.

        A missing concept is replaced by its frequency in the train split, so that the head learns nothing from the
        image.
        """
        prior = ConceptState(self.prior_logits.expand(len(rows.label), -1))
        return self.predictor.head_inputs(prior, self.predictor.layout.as_units(rows.concepts))

    def forward(self, batch: Batch) -> dict[str, Loss]:
        """Return the label's loss, given the true concepts."""
        return {"label": Loss(label_loss(self.label, self.predictor.head(self.training_inputs(batch)), batch))}


METHOD = Independent
