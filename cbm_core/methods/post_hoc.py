"""The post-hoc bottleneck (Yuksekgonul et al. 2023): linear probes on fixed features, and a sparse head on those."""

from typing import Self

import torch
from pydantic import PositiveFloat, PositiveInt, model_validator

from cbm_core.batch import Rows
from cbm_core.config import MethodConfig, RunConfig
from cbm_core.models.bottleneck import Bottleneck
from cbm_core.models.encoder import Encoder
from cbm_core.models.method import Encoded, Parents, Solved
from cbm_core.models.solving import Examples, solve_concept_head, solve_sparse_head
from cbm_core.models.sparse_rules import solve_rules
from cbm_core.schema import Schema


class PostHocConfig(MethodConfig):
    l1: PositiveFloat | None = None
    concepts_per_class: PositiveInt | None = None

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.concepts_per_class and self.l1:
            raise ValueError("set only one of method.l1 and method.concepts_per_class")
        return self


class PostHoc(Solved[PostHocConfig]):
    Config = PostHocConfig
    needs_concepts = True
    trains = False
    predictor: Bottleneck

    def __init__(self, config: PostHocConfig, schema: Schema, encoder: Encoder) -> None:
        super().__init__(config, schema, encoder)
        encoder.freeze()
        self.predictor = Bottleneck(encoder, schema, "logits", ())

    @classmethod
    def own_stage(cls, run: RunConfig) -> RunConfig:
        return run.model_copy(update={"augment": "none", "train_sizes": ()})

    def prepare(self, train: Rows, parents: Parents) -> None:
        self.predictor.hide_constant_concepts(train)

    def solve(self, train: Encoded, val: Encoded | None) -> str:
        probes, head = self.predictor.concept_head, self.predictor.head
        known = Examples(val.features, val.concepts) if val and not val.concepts.isnan().all() else None
        solve_concept_head(probes, self.predictor.layout, Examples(train.features, train.concepts), known)
        with torch.no_grad():
            of_label = Examples(self.predictor.masked(probes(train.features)), train.label, train.weight)
            held_out = val and Examples(self.predictor.masked(probes(val.features)), val.label)
        if count := self.config.concepts_per_class:
            return solve_rules(head, self.predictor.layout, of_label, held_out, count)
        solve_sparse_head(head, of_label, held_out, self.config.l1)
        used = (head.get_parameter("layers.0.weight") != 0).sum(1).float().mean()
        return f"The label head reads {used:.1f} of the {probes.out_features:,} concept units for each output."


METHOD = PostHoc
