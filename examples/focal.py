"""Focal loss (Lin et al. 2017) as a plug-in: −(1 − p)^γ log p, where p is the true class's probability.

cbm train focal --plugin examples/focal.py --data data --out runs/focal method.gamma=2
"""

import torch.nn.functional as F
from pydantic import NonNegativeFloat

from cbm_core import DirectPredictor, Loss, Method, MethodConfig, register_method


class FocalConfig(MethodConfig):
    gamma: NonNegativeFloat = 2.0  # the config key method.gamma


@register_method("focal")
class Focal(Method):
    Config = FocalConfig
    needs_classes = True

    def __init__(self, config, schema, encoder):
        super().__init__(config, schema, encoder)
        self.predictor = DirectPredictor(encoder, schema.label)  # this part is saved, and used to predict

    def forward(self, batch):
        logits = batch.per_row(self.predictor(batch.image).label)
        cross_entropy = F.cross_entropy(logits, batch.label, reduction="none", label_smoothing=batch.label_smoothing)
        p = logits.softmax(1).gather(1, batch.label[:, None])[:, 0]
        miss = (1 - p).clamp(min=1e-12)  # at 0, a power below 1 has no gradient
        return {"label": Loss(batch.mean(miss**self.config.gamma * cross_entropy))}
