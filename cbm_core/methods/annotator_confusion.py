"""A confusion matrix T for each annotator (after Tanno et al. 2019): −log Σ_z p(z | x) T_a(z, y).

T_a = w₀ I + Σ_f w_f M_f + w_g ξ_a mixes knowing, a few matrices M that all annotators share, and guessing by habit ξ.
The weights w and the habit are linear in the privileged information a. Only p is kept.
"""

import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat, PositiveInt
from torch import nn

from cbm_core.batch import Batch
from cbm_core.config import MethodConfig
from cbm_core.models.encoder import Encoder
from cbm_core.models.heads import DirectPredictor
from cbm_core.models.method import Loss, Method
from cbm_core.models.privileged import PrivilegedVector
from cbm_core.schema import Schema

PACE = 10  # an annotator's weights move only at their own rows, so they take longer steps than the network's
KNOWING = 2.0  # the logit of w₀ at the start


class ConfusionConfig(MethodConfig):
    matrices: PositiveInt = 2
    trace_weight: NonNegativeFloat = 0.1


class AnnotatorConfusion(Method[ConfusionConfig]):
    Config = ConfusionConfig
    needs_privileged = needs_classes = True

    def __init__(self, config: ConfusionConfig, schema: Schema, encoder: Encoder) -> None:
        super().__init__(config, schema, encoder)
        self.predictor, classes = DirectPredictor(encoder, schema.label), len(schema.label.classes)
        self.vector, self.widths = PrivilegedVector(schema.privileged), [config.matrices + 2, classes]
        self.annotator = nn.Linear(self.vector.width, sum(self.widths))
        self.matrices = nn.Parameter(0.1 / PACE * torch.randn(config.matrices, classes, classes))
        nn.init.zeros_(self.annotator.weight)
        self.annotator.bias.data.copy_(KNOWING / PACE * (torch.arange(sum(self.widths)) == 0))

    def forward(self, batch: Batch) -> dict[str, Loss]:
        log_p, given = batch.per_row(self.predictor(batch.image).label).log_softmax(1), batch.label[:, None]
        log_w, log_habit = (
            own.log_softmax(1) for own in (PACE * self.vector.through(self.annotator, batch)).split(self.widths, 1)
        )
        log_matrices = (PACE * self.matrices).log_softmax(2)
        confused = (log_p[:, None] + log_matrices.permute(2, 0, 1).index_select(0, batch.label)).logsumexp(2)
        ways = torch.cat([log_p.gather(1, given), confused, log_habit.gather(1, given)], 1)
        losses = torch.lerp(-(log_w + ways).logsumexp(1), -log_p.mean(1), batch.label_smoothing)
        # Of all the T that fit equally well, the true one has the least trace.
        trace = log_w[:, 0].exp() + F.linear(log_w[:, 1:-1].exp(), log_matrices.diagonal(0, 1, 2).exp().mean(1))
        return {"label": Loss(batch.mean(losses)), "trace": Loss(batch.mean(trace), self.config.trace_weight)}


METHOD = AnnotatorConfusion
