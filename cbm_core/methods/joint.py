"""The joint concept bottleneck model (Koh et al. 2020): (L_y + λ Σ_j L_cj) / (1 + λk)."""

from typing import Literal

import torch
from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor, nn

from cbm_core.batch import Batch, Rows
from cbm_core.encoder import Encoder
from cbm_core.heads import ConceptLayout, LabelHead
from cbm_core.method import Loss, Method, Prediction, Predictor
from cbm_core.methods import MethodConfig
from cbm_core.schema import Schema


class JointConfig(MethodConfig):
    concept_weight: NonNegativeFloat = 0.1
    connection: Literal["logits", "probabilities"] = "logits"
    hidden: tuple[PositiveInt, ...] = ()


class Bottleneck(Predictor):
    """Features to concepts, and the concepts alone to the label."""

    predicts_concepts = True

    def __init__(self, encoder: Encoder, schema: Schema, config: JointConfig) -> None:
        super().__init__(encoder)
        self.connection = config.connection
        self.layout = ConceptLayout(schema.concepts)
        self.concept_head = nn.Linear(encoder.width, self.layout.width)
        self.head = LabelHead(self.layout.width, schema.label, config.hidden)

    def from_features(self, features: Tensor) -> Prediction:
        logits = self.concept_head(features)
        concepts = logits if self.connection == "logits" else self.layout.probabilities(logits)
        return Prediction(self.head(concepts), logits)


class Joint(Method[JointConfig]):
    Config = JointConfig
    needs_concepts = True
    predictor: Bottleneck

    def __init__(self, config: JointConfig, schema: Schema, encoder: Encoder) -> None:
        super().__init__(config, schema, encoder)
        self.predictor = Bottleneck(encoder, schema, config)

    def prepare(self, train: Rows) -> None:
        # A bias moves by about the learning rate per step, so a rare concept's would take most of a run to arrive.
        self.predictor.concept_head.bias.data.copy_(
            self.predictor.layout.prior_logits(torch.from_numpy(train.concepts))
        )

    def forward(self, batch: Batch) -> dict[str, Loss]:
        output, concept_logits = map(batch.per_row, self.predictor(batch.image))
        label_loss = batch.mean(self.predictor.head.loss(output, batch.label))
        concept_losses = batch.concept_means(self.predictor.layout.loss(concept_logits, batch.concepts))
        total_weight = self.config.concept_weight * len(concept_losses)  # λk
        return {
            "label": Loss(label_loss, 1 / (1 + total_weight)),
            "concept": Loss(concept_losses.mean(), total_weight / (1 + total_weight)),
        }


METHOD = Joint
