"""The method `post-hoc`."""

from typing import Self

import torch
from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from cbm_core.batch import Rows
from cbm_core.config import MethodConfig, RunConfig
from cbm_core.models.bottleneck import Bottleneck
from cbm_core.models.encoder import Encoder
from cbm_core.models.method import EncodedRows, Parents, SolvedMethod
from cbm_core.models.solving import MOST_ROWS_TO_FIT, Examples, solve_concept_head, solve_sparse_head
from cbm_core.models.sparse_rules import solve_rules
from cbm_core.schema import Schema
from cbm_core.storage.saved_steps import SavedSteps


class PostHocConfig(MethodConfig):
    """The keys of `post-hoc`."""

    l1: PositiveFloat | None = Field(
        default=None,
        description="The L1 penalty of the label head. A larger one leaves fewer concepts for each class. By default "
        "it is the largest whose val loss is within 5% of the best.",
    )
    concepts_per_class: PositiveInt | None = Field(
        default=None,
        description="Let each class read only this many concepts, in place of an L1 penalty. A categorical concept "
        "counts once.",
    )

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if self.concepts_per_class and self.l1:
            raise ValueError("set only one of method.l1 and method.concepts_per_class")
        return self


class PostHoc(SolvedMethod[PostHocConfig]):
    """A concept bottleneck fitted on the fixed features of a trained backbone (Yuksekgonul et al. 2023).

    A linear probe predicts each concept, and a sparse linear head predicts the label from the probes' logits. Both are
    fitted to convergence, with no training steps, so `label_smoothing` and `class_weights` do not apply. Each probe's
    L2 penalty is chosen on val. Of a train split with over 131,072 rows, a stratified sample of that size is used.
    Give `init_from` to use the backbone of a finished run.
    """

    Config = PostHocConfig
    version = 2
    needs_concepts = True
    trains = False
    takes_findings = True
    predictor: Bottleneck

    def __init__(self, config: PostHocConfig, schema: Schema, encoder: Encoder) -> None:
        super().__init__(config, schema, encoder)
        if config.concepts_per_class and schema.label.findings:
            schema.label.require_classes("method.concepts_per_class")
        encoder.freeze()
        self.predictor = Bottleneck(encoder, schema, "logits", ())

    @classmethod
    def stage_config(cls, run: RunConfig) -> RunConfig:
        """Return the run's config without augmentation, so that each image passes through the backbone once."""
        return run.model_copy(update={"augment": "none", "train_sizes": ()})

    def prepare(self, train: Rows, parents: Parents) -> None:
        """Hide constant concepts from the label head."""
        self.predictor.hide_constant_concepts(train)

    def rows_to_solve_on(self) -> int:
        """Return the size of the sample of a large train split."""
        return MOST_ROWS_TO_FIT

    def solve(self, train: EncodedRows, val: EncodedRows | None, steps: SavedSteps) -> str:
        """Fit the probes, and then the label head. Return a sentence that says how many concepts the head reads."""
        probes = self.predictor.concept_head
        head = self.predictor.head
        concept_val = Examples(val.features, val.concepts) if val and not val.concepts.isnan().all() else None
        solve_concept_head(probes, self.predictor.layout, Examples(train.features, train.concepts), concept_val, steps)
        with torch.no_grad():
            label_train = Examples(self.predictor.masked(probes(train.features)), train.label, train.weight)
            label_val = val and Examples(self.predictor.masked(probes(val.features)), val.label)
        if count := self.config.concepts_per_class:
            return solve_rules(head, self.predictor.layout, label_train, label_val, count, steps)
        solve_sparse_head(head, label_train, label_val, self.config.l1, steps)
        used = (head.get_parameter("layers.0.weight") != 0).sum(1).float().mean()
        return f"The label head reads {used:.1f} of the {probes.out_features:,} concept units for each output."


METHOD = PostHoc
