"""Early-learning regularisation (Liu et al. 2020): CE(y, p) + λ log(1 − ⟨p, t⟩).

Each image's t is a moving average of its own earlier predictions, which were made before its label was memorised.
"""

import math

import torch
from pydantic import Field, NonNegativeFloat
from torch import Tensor

from cbm_core.batch import Batch, Rows
from cbm_core.config import MethodConfig
from cbm_core.models.encoder import Encoder
from cbm_core.models.heads import DirectPredictor, label_loss
from cbm_core.models.image_targets import ImageTargets
from cbm_core.models.method import Loss, Method, Parents
from cbm_core.ranks import Ranks
from cbm_core.schema import Schema

KEPT = 16
LEAST_DOUBT = 1e-4


class ElrConfig(MethodConfig):
    elr_weight: NonNegativeFloat = 3.0
    momentum: float = Field(default=0.7, ge=0, lt=1)


class Elr(Method[ElrConfig]):
    Config = ElrConfig
    needs_classes = True
    can_compile = False  # it remembers each step's targets

    def __init__(self, config: ElrConfig, schema: Schema, encoder: Encoder) -> None:
        super().__init__(config, schema, encoder)
        self.predictor = DirectPredictor(encoder, schema.label)
        self.targets, self.kept = ImageTargets(len(schema.label.classes)), min(KEPT, len(schema.label.classes))
        self._updates: list[Tensor] = []
        self._global_size = 0

    def prepare(self, train: Rows, parents: Parents) -> None:
        self.targets.set_extra_state(torch.zeros(len(train.first_row), 2, self.kept))  # with a spare last row

    def forward(self, batch: Batch) -> dict[str, Loss]:
        logits = self.predictor(batch.image).label
        p = logits.softmax(1)
        t = torch.lerp(p.detach(), self.targets(batch.sample), self.config.momentum)
        shares, classes = t.topk(self.kept)
        self._updates.append(torch.cat([batch.sample[:, None].double() + 1, classes, shares], 1))
        self._global_size = batch.global_size
        agreement = (1 - (p * t).sum(1)).clamp(min=LEAST_DOUBT).log()
        return {
            "label": Loss(label_loss(self.schema.label, batch.per_row(logits), batch)),
            "early_learning": Loss(batch.mean(batch.per_row(agreement)), self.config.elr_weight),
        }

    def after_step(self, ranks: Ranks) -> None:
        """Each rank fills its own part of one tensor. The places left empty are written to the spare row."""
        own, self._updates = torch.cat(self._updates), []
        everyone = own.new_zeros(ranks.size, math.ceil(self._global_size / ranks.size), own.shape[1])
        everyone[ranks.rank, : len(own)] = own
        updates = ranks.sum(everyone).flatten(0, 1)
        self.targets.table[updates[:, 0].long() - 1] = updates[:, 1:].float().unflatten(1, (2, self.kept))


METHOD = Elr
