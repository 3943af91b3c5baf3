"""The concept embedding model (Espinosa Zarlenga et al. 2022): the label head reads p·c⁺ + (1 − p)·c⁻."""

import torch
import torch.nn.functional as F
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from cbm_core.batch import Batch
from cbm_core.methods._shared.concept_methods import LabelAndConcepts, WeightedConfig
from cbm_core.models.bottleneck import ConceptState, Correctable, Hidden, where_known
from cbm_core.models.encoder import Encoder
from cbm_core.models.heads import LabelHead
from cbm_core.models.method import Loss, Prediction
from cbm_core.schema import Schema


class CemConfig(WeightedConfig):
    embedding_size: PositiveInt = 16
    intervention_rate: float = Field(default=0.25, ge=0, le=1)
    hidden: Hidden = ()


class Embeddings(Correctable):
    """Each unit of the bottleneck has a pair of embeddings, and one scorer serves them all."""

    def __init__(self, encoder: Encoder, schema: Schema, config: CemConfig) -> None:
        super().__init__(encoder, schema)
        self.embed = nn.Linear(encoder.width, self.layout.width * 2 * config.embedding_size)
        self.score = nn.Linear(2 * config.embedding_size, 1)
        self.head = LabelHead(self.layout.width * config.embedding_size, schema.label, config.hidden)

    def concepts(self, features: Tensor) -> ConceptState:
        pairs = F.leaky_relu(self.embed(features)).unflatten(1, (self.layout.width, self.score.in_features))
        return ConceptState(self.score(pairs)[..., 0], pairs)

    def head_inputs(self, state: ConceptState, truth: Tensor | None) -> Tensor:
        assert state.embeddings is not None
        present, absent = state.embeddings.chunk(2, dim=2)
        chances = where_known(truth, self.layout.probabilities(state.logits))
        return self.masked(torch.lerp(absent, present, chances[..., None]).flatten(1))


class Cem(LabelAndConcepts[CemConfig]):
    Config = CemConfig
    takes_auxiliary_tower = False
    predictor: Embeddings

    def __init__(self, config: CemConfig, schema: Schema, encoder: Encoder) -> None:
        super().__init__(config, schema, encoder)
        self.predictor = Embeddings(encoder, schema, config)

    def forward(self, batch: Batch) -> dict[str, Loss]:
        state = self.predictor.concepts(batch.per_row(self.predictor.encoder(batch.image)))
        # Random corrections in training teach the label head to heed them.
        is_told = torch.rand_like(batch.concepts) < self.config.intervention_rate
        output = self.predictor.label(state, batch.concepts.where(is_told, torch.nan))
        return self.losses(Prediction(output, state.logits), batch)


METHOD = Cem
