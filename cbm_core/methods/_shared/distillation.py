"""(1 − λ) CE(y, s) + λ CE(softmax(t / τ), s). Only the teacher is tempered, and there is no factor τ²."""

import torch
import torch.nn.functional as F
from pydantic import Field, PositiveFloat
from torch import Tensor

from cbm_core.batch import Batch, Rows
from cbm_core.config import MethodConfig, RunConfig
from cbm_core.methods._shared.privileged_methods import baseline_stage
from cbm_core.models.encoder import Encoder
from cbm_core.models.heads import DirectPredictor
from cbm_core.models.method import Loss, Method, Parents
from cbm_core.schema import Schema


class DistillationConfig(MethodConfig):
    temperature: PositiveFloat = 3.0
    distill_weight: float = Field(default=0.5, ge=0, le=1)


class Teacher:
    """Not a module, so that its weights stay out of the student's checkpoints."""

    def __init__(self, config: DistillationConfig, parents: Parents) -> None:
        self.config, self._trained = config, parents["teacher"].eval()

    def losses(self, student: Tensor, batch: Batch) -> dict[str, Loss]:
        """The teacher sees the same view of the image as the student, and each row's own privileged information."""
        with torch.no_grad():
            soft_labels = (self._trained.row_outputs(batch) / self.config.temperature).softmax(1)
        hard = batch.mean(
            F.cross_entropy(student, batch.label, reduction="none", label_smoothing=batch.label_smoothing)
        )
        soft = batch.mean(F.cross_entropy(student, soft_labels, reduction="none"))
        weight = self.config.distill_weight
        return {"hard": Loss(hard, 1 - weight), "soft": Loss(soft, weight)}


def is_taught(config: MethodConfig) -> bool:
    """With λ = 0 there is no teacher to train, and the run is the undistilled method's very stage."""
    assert isinstance(config, DistillationConfig)
    return config.distill_weight > 0


class Student(Method[DistillationConfig]):
    """The baseline's network, with a teacher."""

    needs_classes = True

    def __init__(self, config: DistillationConfig, schema: Schema, encoder: Encoder) -> None:
        super().__init__(config, schema, encoder)
        self.predictor = DirectPredictor(encoder, schema.label)

    @classmethod
    def own_stage(cls, run: RunConfig) -> RunConfig:
        return run if is_taught(run.method) else baseline_stage(run)

    def prepare(self, train: Rows, parents: Parents) -> None:
        self.teacher = Teacher(self.config, parents)

    def forward(self, batch: Batch) -> dict[str, Loss]:
        return self.teacher.losses(self.row_outputs(batch), batch)
