"""The method `elr`."""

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

MOST_KEPT_CLASSES = 16  # of each image's t, only the likeliest classes are stored
MIN_DISAGREEMENT = 1e-4  # keeps log(1 − ⟨p, t⟩) finite


class ElrConfig(MethodConfig):
    """The keys of `elr`."""

    elr_weight: NonNegativeFloat = Field(default=3.0, description="The weight λ of the early-learning term.")
    momentum: float = Field(
        default=0.7, ge=0, lt=1, description="The share of an image's moving average t that each epoch keeps."
    )


class Elr(Method[ElrConfig]):
    """Early-learning regularisation: resists wrong labels by staying near its earlier predictions (Liu et al. 2020).

    The loss is CE(y, p) + λ log(1 − ⟨p, t⟩). An image's t is a moving average of its earlier predictions p, which were
    made before the network had memorised its label. Checkpoints keep the 16 likeliest classes of each t.
    """

    Config = ElrConfig
    needs_classes = True
    can_compile = False  # `forward` stores the new targets for `after_step`

    def __init__(self, config: ElrConfig, schema: Schema, encoder: Encoder) -> None:
        super().__init__(config, schema, encoder)
        self.predictor = DirectPredictor(encoder, schema.label)
        self.targets = ImageTargets(len(schema.label.classes))
        self.kept = min(MOST_KEPT_CLASSES, len(schema.label.classes))
        self._updates: list[Tensor] = []  # for each image of this step: its position + 1, its classes, their shares
        self._global_size = 0

    def prepare(self, train: Rows, parents: Parents) -> None:
        """Start each image's t at zero. The table has one spare row at its end, for `after_step`."""
        self.targets.set_extra_state(torch.zeros(len(train.first_row), 2, self.kept))

    def forward(self, batch: Batch) -> dict[str, Loss]:
        """Return the label's loss and the early-learning term, and note each image's new t."""
        logits = self.predictor(batch.image).label
        p = logits.softmax(1)
        t = torch.lerp(p.detach(), self.targets(batch.sample), self.config.momentum)
        shares, classes = t.topk(self.kept)
        self._updates.append(torch.cat([batch.sample[:, None].double() + 1, classes, shares], 1))
        self._global_size = batch.global_size
        log_disagreement = (1 - (p * t).sum(1)).clamp(min=MIN_DISAGREEMENT).log()
        return {
            "label": Loss(label_loss(self.schema.label, batch.per_row(logits), batch)),
            "early_learning": Loss(batch.mean(batch.per_row(log_disagreement)), self.config.elr_weight),
        }

    def after_step(self, ranks: Ranks) -> None:
        """Store the new targets of all ranks' images, on every rank.

        Each rank fills its part of one tensor of zeros, and the tensors are summed. A place that stays empty has
        position −1, so it is written to the spare row.
        """
        local = torch.cat(self._updates)
        self._updates = []
        by_rank = local.new_zeros(ranks.size, math.ceil(self._global_size / ranks.size), local.shape[1])
        by_rank[ranks.rank, : len(local)] = local
        updates = ranks.sum(by_rank).flatten(0, 1)
        self.targets.table[updates[:, 0].long() - 1] = updates[:, 1:].float().unflatten(1, (2, self.kept))


METHOD = Elr
