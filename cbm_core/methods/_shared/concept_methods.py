"""Base classes of the concept methods: those with one joint loss, and those that train in two stages."""

from typing import ClassVar, Self, TypeVar

import torch
from pydantic import Field, NonNegativeFloat, PositiveInt, model_validator
from torch import Tensor, nn

from cbm_core.batch import Batch, Rows
from cbm_core.config import RunConfig
from cbm_core.methods._shared.head_stage import HeadStageConfig, head_stage
from cbm_core.models.bottleneck import Bottleneck, Connection, Correctable, Hidden
from cbm_core.models.concepts import ConceptConfig, ConceptLoss
from cbm_core.models.encoder import Encoder
from cbm_core.models.heads import label_loss
from cbm_core.models.linear_heads import fit_label_head
from cbm_core.models.method import (
    EncodedRows,
    HeadFitting,
    LinearHeadsMethod,
    Loss,
    Parents,
    Prediction,
    SolvedMethod,
    SupervisedMethod,
)
from cbm_core.models.solving import MOST_ROWS_TO_SOLVE, Examples, solve_label_head
from cbm_core.models.sparse_rules import solve_rules
from cbm_core.parts.readers import concept_layer
from cbm_core.schema import Schema
from cbm_core.storage.saved_steps import SavedSteps

# Limits rows × weights in the label head's first fit. A split with more rows has enough steps to finish the fit.
MOST_PRODUCTS_TO_SOLVE = 2**29


class JointLossConfig(ConceptConfig):
    """The keys of the methods that train the label and the concepts with one joint loss."""

    concept_weight: NonNegativeFloat = Field(
        default=0.1, description="The weight λ of each concept's loss, relative to the label's loss."
    )


WeightedT = TypeVar("WeightedT", bound=JointLossConfig)


class JointLossMethod(SupervisedMethod[WeightedT]):
    """Base class of the methods that minimise the joint loss (L + λ Σ_j L_j) / (1 + λk)."""

    needs_concepts = True
    takes_findings = True

    def __init__(self, config: WeightedT, schema: Schema, encoder: Encoder) -> None:
        super().__init__(config, schema, encoder)
        self.label = schema.label
        self.concept_loss = ConceptLoss(schema.concepts, config.imbalance)
        self.total_weight = config.concept_weight * len(schema.concepts)  # λk

    def concept_heads(self) -> list[nn.Linear | None]:
        """Return the layers whose biases should start at the concepts' frequencies. None entries are skipped."""
        return []

    def prepare(self, train: Rows, parents: Parents) -> None:
        """Start the concept heads at the concepts' frequencies, and hide constant concepts from the label head."""
        if self.total_weight:  # with λ = 0 the model must learn nothing from the concepts, not even their frequencies
            self.concept_loss.prepare(train, *self.concept_heads())
            if isinstance(self.predictor, Correctable):
                self.predictor.hide_constant_concepts(train)

    def losses(self, rows: Prediction, batch: Batch) -> dict[str, Loss]:
        """Return the two terms of the joint loss."""
        scale = 1 / (1 + self.total_weight)
        return {
            "label": Loss(label_loss(self.label, rows.label, batch), scale),
            "concept": Loss(self.concept_loss(rows.concept_logits, batch), self.total_weight * scale),
        }


def auxiliary_head(encoder: Encoder, width: int) -> nn.Linear | None:
    """Return a linear layer from the auxiliary tower of `encoder` to `width` units, or None if it has no tower."""
    return nn.Linear(encoder.auxiliary_width, width) if encoder.auxiliary_width else None


class TwoStageConfig(ConceptConfig, HeadStageConfig):
    """The keys of `sequential` and `independent`."""

    reads_head_start = True
    hidden: Hidden = Field(
        default=(), description="The widths of the label head's hidden layers. With none, the head is linear."
    )
    concepts_per_class: PositiveInt | None = Field(
        default=None,
        description="Let each class read only this many concepts, so that a person can read its rule. A categorical "
        "concept counts once. The head is then fitted without training steps, so `method.head_*`, `label_smoothing` "
        "and `class_weights` do not apply.",
    )

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if self.concepts_per_class and self.hidden:
            raise ValueError("concepts_per_class gives a linear head; leave out method.hidden")
        return self


class TwoStage(SolvedMethod[TwoStageConfig], LinearHeadsMethod):
    """Base class of the bottlenecks that train in two stages: first image → concepts, then concepts → label.

    The first stage is the method `concepts`, with the run's settings. Runs with the same settings and the same
    `--stages` folder share it. This class is the second stage. It freezes the concept network, and trains the label
    head without augmentation.

    With `head_fit=solved`, a linear head is only solved. Otherwise, with `head_start=fitted`, the head first gets a
    converged fit on at most 32,768 rows (see `solve_label_head`), and then `head_epochs` of training on all rows. With
    `init_from`, it starts from that run's head instead.
    """

    Config = TwoStageConfig
    needs_concepts = True
    takes_auxiliary_tower = freezes_parent = reads_parts = True
    takes_findings = True
    connection: ClassVar[Connection]
    predictor: Bottleneck

    def __init__(self, config: TwoStageConfig, schema: Schema, encoder: Encoder) -> None:
        super().__init__(config, schema, encoder)
        if config.concepts_per_class and schema.label.findings:
            schema.label.require_classes("method.concepts_per_class")
        self.label = schema.label
        self.predictor = Bottleneck(encoder, schema, self.connection, config.hidden, concept_layer(encoder, schema))
        self.predictor.concept_head.requires_grad_(False)
        self.trains = not config.concepts_per_class

    @classmethod
    def parents(cls, run: RunConfig) -> dict[str, RunConfig]:
        """Return the first stage, which chooses its epoch by a concept metric."""
        select = run.select if run.select == "last" or run.select.startswith("concept") else "auto"
        method = run.method.as_config(ConceptConfig, "concepts")
        return {"concepts": run.model_copy(update={"method": method, "select": select, "wrong_labels": "trust"})}

    @classmethod
    def stage_config(cls, run: RunConfig) -> RunConfig:
        """Return the run's config with the head's learning rate, schedule and epochs."""
        return head_stage(run)

    def prepare(self, train: Rows, parents: Parents) -> None:
        """Copy the trained concept network, and hide constant concepts from the label head."""
        self.predictor.copy_parts_from(parents["concepts"].predictor, "encoder", "concept_head")
        self.predictor.hide_constant_concepts(train)

    def rows_to_solve_on(self) -> int:
        """Return the most rows to fit the label head on. A larger head gets fewer."""
        if not self.trains:
            return MOST_ROWS_TO_SOLVE
        weights = sum(parameter.numel() for parameter in self.predictor.head.parameters())
        return max(1, min(MOST_ROWS_TO_SOLVE, MOST_PRODUCTS_TO_SOLVE // weights))

    def training_inputs(self, rows: EncodedRows) -> Tensor:
        """Return the inputs that the label head is trained on, for each of `rows`."""
        return self._predicted_inputs(rows)

    def _predicted_inputs(self, rows: EncodedRows) -> Tensor:
        """Return the label head's inputs from the predicted concepts of `rows`, as at test time."""
        return self.predictor.head_inputs(self.predictor.concepts(rows.features), None)

    def has_linear_heads(self) -> bool:
        """Return whether the label head has no hidden layers."""
        return not self.config.hidden

    def solve_heads(self, train: EncodedRows, fitting: HeadFitting) -> None:
        """Fit the label head on `training_inputs`."""
        fit_label_head(self.predictor.head, train._replace(features=self.training_inputs(train)), fitting)

    def solve(self, train: EncodedRows, val: EncodedRows | None, steps: SavedSteps) -> str | None:
        """Fit the label head to convergence: as short rules with `concepts_per_class`, and otherwise densely."""
        with torch.no_grad():
            examples = Examples(self.training_inputs(train), train.label, train.weight)
            held_out = val and Examples(self._predicted_inputs(val), val.label)
        if count := self.config.concepts_per_class:
            return solve_rules(self.predictor.head, self.predictor.layout, examples, held_out, count, steps)
        solve_label_head(self.predictor.head, examples, held_out, steps)
        return None
