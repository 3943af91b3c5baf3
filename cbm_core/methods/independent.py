"""The independent bottleneck: the label head learns from the true concepts, and is tested on probabilities."""

import torch
from torch import Tensor

from cbm_core.batch import Batch, Rows
from cbm_core.methods._shared.concept_methods import TwoStage, TwoStageConfig
from cbm_core.models.bottleneck import ConceptState
from cbm_core.models.encoder import Encoder
from cbm_core.models.heads import label_loss
from cbm_core.models.method import Encoded, Loss, Parents
from cbm_core.schema import Schema


class Independent(TwoStage):
    connection = "probabilities"
    prior_logits: Tensor

    def __init__(self, config: TwoStageConfig, schema: Schema, encoder: Encoder) -> None:
        super().__init__(config, schema, encoder)
        self.register_buffer("prior_logits", torch.zeros(self.predictor.layout.width))

    def prepare(self, train: Rows, parents: Parents) -> None:
        super().prepare(train, parents)
        values = torch.from_numpy(train.concepts).to(self.prior_logits.device)
        self.prior_logits.copy_(self.predictor.layout.prior_logits(values))

    def training_inputs(self, rows: Encoded | Batch) -> Tensor:
        """A missing concept stands at its training frequency, so that nothing of the image enters."""
        unseen = ConceptState(self.prior_logits.expand(len(rows.label), -1))
        return self.predictor.head_inputs(unseen, self.predictor.layout.as_units(rows.concepts))

    def forward(self, batch: Batch) -> dict[str, Loss]:
        return {"label": Loss(label_loss(self.label, self.predictor.head(self.training_inputs(batch)), batch))}


METHOD = Independent
