"""The post-hoc bottleneck (Yuksekgonul et al. 2023): linear probes on fixed features, and a sparse head on those."""

import torch
from pydantic import PositiveFloat

from cbm_core.config import MethodConfig, RunConfig
from cbm_core.models.bottleneck import Bottleneck
from cbm_core.models.encoder import Encoder
from cbm_core.models.method import Encoded, Solved
from cbm_core.models.solving import Examples, solve_concept_head, solve_sparse_head
from cbm_core.schema import Schema


class PostHocConfig(MethodConfig):
    l1: PositiveFloat | None = None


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

    def solve(self, train: Encoded, val: Encoded | None) -> str:
        probes, head = self.predictor.concept_head, self.predictor.head
        of_concepts = Examples(train.features, train.concepts), val and Examples(val.features, val.concepts)
        solve_concept_head(probes, self.predictor.layout, *of_concepts)
        with torch.no_grad():
            of_label = Examples(probes(train.features), train.label, train.weight)
            held_out = val and Examples(probes(val.features), val.label)
        solve_sparse_head(head, of_label, held_out, self.config.l1)
        used = (head.get_parameter("layers.0.weight") != 0).sum(1).float().mean()
        return f"The label head reads {used:.1f} of the {probes.out_features:,} concept units for each output."


METHOD = PostHoc
