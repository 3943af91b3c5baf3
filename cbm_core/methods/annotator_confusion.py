"""The method `annotator-confusion`."""

import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeFloat, PositiveInt
from torch import nn

from cbm_core.batch import Batch
from cbm_core.config import MethodConfig
from cbm_core.models.encoder import Encoder
from cbm_core.models.heads import DirectPredictor
from cbm_core.models.method import Loss, Method
from cbm_core.models.privileged import PrivilegedVector
from cbm_core.schema import Schema

# Multiplies the annotators' parameters, which makes their steps this much longer than the network's.
# They need that, because an annotator's parameters get a gradient only from that annotator's rows.
STEP_SCALE = 10
INITIAL_IDENTITY_LOGIT = 2.0  # of w₀, so that each annotator starts as mostly right


class ConfusionConfig(MethodConfig):
    """The keys of `annotator-confusion`."""

    matrices: PositiveInt = Field(default=2, description="The number of confusion matrices that all annotators share.")
    trace_weight: NonNegativeFloat = Field(
        default=0.1, description="The weight of the penalty on the trace of an annotator's confusion matrix."
    )


class AnnotatorConfusion(Method[ConfusionConfig]):
    """Learns a confusion matrix for each annotator together with the classifier (after Tanno et al. 2019).

    The loss is −log Σ_z p(z | x) T_a(z, y), plus a penalty on the trace of T_a. Only the classifier p is saved.

    T_a = w₀ I + Σ_f w_f M_f + w_g ξ_a mixes three ways to answer: knowing the class, confusing it by one of a few
    shared matrices M, and guessing by the annotator's habit ξ. The logits of w and ξ are linear in a.
    """

    Config = ConfusionConfig
    needs_privileged = needs_classes = True

    def __init__(self, config: ConfusionConfig, schema: Schema, encoder: Encoder) -> None:
        super().__init__(config, schema, encoder)
        classes = len(schema.label.classes)
        self.predictor = DirectPredictor(encoder, schema.label)
        self.vector = PrivilegedVector(schema.privileged)
        self.widths = [config.matrices + 2, classes]  # of w and of ξ
        self.annotator = nn.Linear(self.vector.width, sum(self.widths))
        self.matrices = nn.Parameter(0.1 / STEP_SCALE * torch.randn(config.matrices, classes, classes))
        nn.init.zeros_(self.annotator.weight)
        nn.init.zeros_(self.annotator.bias)
        self.annotator.bias.data[0] = INITIAL_IDENTITY_LOGIT / STEP_SCALE

    def forward(self, batch: Batch) -> dict[str, Loss]:
        """Return the negative log-likelihood of the given labels, and the penalty on the trace."""
        log_p = batch.per_row(self.predictor(batch.image).label).log_softmax(1)
        w_logits, habit_logits = (STEP_SCALE * self.vector.apply_layers(self.annotator, batch)).split(self.widths, 1)
        log_w = w_logits.log_softmax(1)
        log_habit = habit_logits.log_softmax(1)
        log_matrices = (STEP_SCALE * self.matrices).log_softmax(2)

        # The log-probability of the given label under each way to answer.
        given = batch.label[:, None]
        confused = (log_p[:, None] + log_matrices.permute(2, 0, 1).index_select(0, batch.label)).logsumexp(2)
        ways = torch.cat([log_p.gather(1, given), confused, log_habit.gather(1, given)], 1)
        losses = torch.lerp(-(log_w + ways).logsumexp(1), -log_p.mean(1), batch.label_smoothing)

        # Of all the T that fit equally well, the true one has the smallest trace.
        trace = log_w[:, 0].exp() + F.linear(log_w[:, 1:-1].exp(), log_matrices.diagonal(0, 1, 2).exp().mean(1))
        return {"label": Loss(batch.mean(losses)), "trace": Loss(batch.mean(trace), self.config.trace_weight)}


METHOD = AnnotatorConfusion
