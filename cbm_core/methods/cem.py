"""The method `cem`."""

import torch
import torch.nn.functional as F
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from cbm_core.batch import Batch
from cbm_core.methods._shared.concept_methods import JointLossConfig, JointLossMethod
from cbm_core.models.bottleneck import ConceptState, Correctable, Hidden, where_known
from cbm_core.models.encoder import Encoder
from cbm_core.models.heads import LabelHead
from cbm_core.models.method import Loss, Prediction
from cbm_core.schema import Schema


class CemConfig(JointLossConfig):
    """The keys of `cem`."""

    embedding_size: PositiveInt = Field(default=16, description="The length of each of a concept's two embeddings.")
    intervention_rate: float = Field(
        default=0.25,
        ge=0,
        le=1,
        description="How often a concept's true value replaces its predicted probability in training.",
    )
    hidden: Hidden = Field(
        default=(), description="The widths of the label head's hidden layers. With none, the head is linear."
    )


class EmbeddingBottleneck(Correctable):
    """A bottleneck in which each unit has two embeddings: c⁺ for present, and c⁻ for absent.

    One linear layer, which all units share, computes a unit's logit from its two embeddings.
    """

    def __init__(self, encoder: Encoder, schema: Schema, config: CemConfig) -> None:
        super().__init__(encoder, schema)
        self.embed = nn.Linear(encoder.width, self.layout.width * 2 * config.embedding_size)
        self.score = nn.Linear(2 * config.embedding_size, 1)
        self.head = LabelHead(self.layout.width * config.embedding_size, schema.label, config.hidden)

    def concepts(self, features: Tensor) -> ConceptState:
        """Return the (B, units) logits, and the (B, units, 2 × embedding size) pairs of embeddings."""
        pairs = F.leaky_relu(self.embed(features)).unflatten(1, (self.layout.width, self.score.in_features))
        return ConceptState(self.score(pairs)[..., 0], pairs)

    def head_inputs(self, state: ConceptState, truth: Tensor | None) -> Tensor:
        """Return p·c⁺ + (1 − p)·c⁻ for each unit, where p is the true value if given, and otherwise the prediction."""
        assert state.embeddings is not None
        present, absent = state.embeddings.chunk(2, dim=2)
        p = where_known(truth, self.layout.probabilities(state.logits))
        return self.masked(torch.lerp(absent, present, p[..., None]).flatten(1))


class Cem(JointLossMethod[CemConfig]):
    """The concept embedding model: each concept is a learnt vector, not one number (Espinosa Zarlenga et al. 2022).

    The label head reads p·c⁺ + (1 − p)·c⁻, where p is a concept's probability and c⁺ and c⁻ are its two embeddings. The
    loss is that of `joint`.
    """

    Config = CemConfig
    takes_auxiliary_tower = False
    predictor: EmbeddingBottleneck

    def __init__(self, config: CemConfig, schema: Schema, encoder: Encoder) -> None:
        super().__init__(config, schema, encoder)
        self.predictor = EmbeddingBottleneck(encoder, schema, config)

    def forward(self, batch: Batch) -> dict[str, Loss]:
        """Return the joint loss, after correcting a random share of the concepts."""
        state = self.predictor.concepts(batch.per_row(self.predictor.encoder(batch.image)))
        # Random corrections in training teach the label head to follow corrections.
        is_corrected = torch.rand_like(batch.concepts) < self.config.intervention_rate
        output = self.predictor.label(state, batch.concepts.where(is_corrected, torch.nan))
        return self.losses(Prediction(output, state.logits), batch)


METHOD = Cem
