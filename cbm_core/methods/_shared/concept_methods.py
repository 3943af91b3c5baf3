"""What the methods that learn from concepts share: the joint objective, and training in two stages."""

from typing import ClassVar, Self, TypeVar

import torch
from pydantic import NonNegativeFloat, PositiveInt, model_validator
from torch import Tensor, nn

from cbm_core.batch import Batch, Rows
from cbm_core.config import RunConfig
from cbm_core.methods._shared.head_stage import HeadStageConfig, head_stage
from cbm_core.models.bottleneck import Bottleneck, Connection, Correctable, Hidden
from cbm_core.models.concepts import ConceptConfig, ConceptLoss
from cbm_core.models.encoder import Encoder
from cbm_core.models.heads import label_loss
from cbm_core.models.method import Encoded, Loss, Parents, Prediction, Solved, Supervised
from cbm_core.models.solving import MOST_ROWS_TO_SOLVE, Examples, solve_label_head
from cbm_core.models.sparse_rules import solve_rules
from cbm_core.schema import Schema

PRODUCTS_TO_SOLVE = 2**29  # rows times weights. With more rows, there are steps enough to finish the fit


class WeightedConfig(ConceptConfig):
    concept_weight: NonNegativeFloat = 0.1


WeightedT = TypeVar("WeightedT", bound=WeightedConfig)


class LabelAndConcepts(Supervised[WeightedT]):
    """(L_y + λ Σ_j L_cj) / (1 + λk)"""

    needs_concepts = True

    def __init__(self, config: WeightedT, schema: Schema, encoder: Encoder) -> None:
        super().__init__(config, schema, encoder)
        self.label = schema.label
        self.concept_loss = ConceptLoss(schema.concepts, config.imbalance)
        self.total_weight = config.concept_weight * len(schema.concepts)

    def concept_heads(self) -> list[nn.Linear | None]:
        return []

    def prepare(self, train: Rows, parents: Parents) -> None:
        if self.total_weight:  # with λ = 0 not even the concepts' frequencies may enter
            self.concept_loss.prepare(train, *self.concept_heads())
            if isinstance(self.predictor, Correctable):
                self.predictor.hide_constant_concepts(train)

    def losses(self, rows: Prediction, batch: Batch) -> dict[str, Loss]:
        scale = 1 / (1 + self.total_weight)
        return {
            "label": Loss(label_loss(self.label, rows.label, batch), scale),
            "concept": Loss(self.concept_loss(rows.concept_logits, batch), self.total_weight * scale),
        }


def auxiliary_head(encoder: Encoder, width: int) -> nn.Linear | None:
    return nn.Linear(encoder.auxiliary_width, width) if encoder.auxiliary_width else None


class TwoStageConfig(ConceptConfig, HeadStageConfig):
    reads_head_start = True
    hidden: Hidden = ()
    concepts_per_class: PositiveInt | None = None

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.concepts_per_class and self.hidden:
            raise ValueError("concepts_per_class gives a linear head; leave out method.hidden")
        return self


class TwoStage(Solved[TwoStageConfig]):
    """The run's settings train x→c. This stage freezes that network, and trains the label head."""

    Config = TwoStageConfig
    needs_concepts = True
    takes_auxiliary_tower = freezes_parent = True
    connection: ClassVar[Connection]
    predictor: Bottleneck

    def __init__(self, config: TwoStageConfig, schema: Schema, encoder: Encoder) -> None:
        super().__init__(config, schema, encoder)
        self.label = schema.label
        self.predictor = Bottleneck(encoder, schema, self.connection, config.hidden)
        self.predictor.concept_head.requires_grad_(False)
        self.trains = not config.concepts_per_class

    @classmethod
    def parents(cls, run: RunConfig) -> dict[str, RunConfig]:
        select = run.select if run.select == "last" or run.select.startswith("concept") else "auto"
        method = run.method.as_config(ConceptConfig, "concepts")
        return {"concepts": run.model_copy(update={"method": method, "select": select})}

    @classmethod
    def own_stage(cls, run: RunConfig) -> RunConfig:
        return head_stage(run)

    def prepare(self, train: Rows, parents: Parents) -> None:
        self.predictor.take_from(parents["concepts"].predictor, "encoder", "concept_head")
        self.predictor.hide_constant_concepts(train)

    def rows_to_solve_on(self) -> int:
        if not self.trains:
            return MOST_ROWS_TO_SOLVE
        weights = sum(parameter.numel() for parameter in self.predictor.head.parameters())
        return max(1, min(MOST_ROWS_TO_SOLVE, PRODUCTS_TO_SOLVE // weights))

    def training_inputs(self, rows: Encoded) -> Tensor:
        """Those of the label head."""
        return self._predicted_inputs(rows)

    def _predicted_inputs(self, rows: Encoded) -> Tensor:
        return self.predictor.head_inputs(self.predictor.concepts(rows.features), None)

    def solve(self, train: Encoded, val: Encoded | None) -> str | None:
        with torch.no_grad():
            examples = Examples(self.training_inputs(train), train.label, train.weight)
            held_out = val and Examples(self._predicted_inputs(val), val.label)
        if count := self.config.concepts_per_class:
            return solve_rules(self.predictor.head, self.predictor.layout, examples, held_out, count)
        solve_label_head(self.predictor.head, examples, held_out)
        return None
