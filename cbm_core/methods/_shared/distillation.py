"""The loss and the base class of the methods that distil a trained teacher into a student."""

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
    """The keys of every method that distils."""

    temperature: PositiveFloat = Field(
        default=3.0, description="The temperature τ that softens the teacher's prediction."
    )
    distill_weight: float = Field(
        default=0.5,
        ge=0,
        le=1,
        description="The weight λ of the loss on the teacher's prediction. The loss on the label gets 1 − λ. With 0, "
        "no teacher is trained.",
    )


class Teacher:
    """The trained parent stage `teacher`, and the loss with which a student learns from it.

    This is not an `nn.Module`, so that the teacher's weights stay out of the student's checkpoints.
    """

    def __init__(self, config: DistillationConfig, parents: Parents) -> None:
        self.config = config
        self._trained = parents["teacher"].eval()

    def losses(self, student: Tensor, batch: Batch) -> dict[str, Loss]:
        """Return the terms of (1 − λ) CE(y, s) + λ CE(softmax(t / τ), s), where s is `student`, (R, classes) logits.

        The teacher t sees the same view of the image as the student, and each row's privileged information. Only the
        teacher's logits are divided by τ, and there is no factor τ².
        """
        with torch.no_grad():
            soft_labels = (self._trained.row_outputs(batch) / self.config.temperature).softmax(1)
        hard = batch.mean(
            F.cross_entropy(student, batch.label, reduction="none", label_smoothing=batch.label_smoothing)
        )
        soft = batch.mean(F.cross_entropy(student, soft_labels, reduction="none"))
        weight = self.config.distill_weight
        return {"hard": Loss(hard, 1 - weight), "soft": Loss(soft, weight)}


def needs_teacher(config: MethodConfig) -> bool:
    """Return whether the distillation `config` needs a teacher.

    With λ = 0 it does not, and the run shares its stage with the same method without distillation.
    """
    assert isinstance(config, DistillationConfig)
    return config.distill_weight > 0


class Student(Method[DistillationConfig]):
    """Base class of the methods that train the baseline's network from a teacher."""

    needs_classes = True

    def __init__(self, config: DistillationConfig, schema: Schema, encoder: Encoder) -> None:
        super().__init__(config, schema, encoder)
        self.predictor = DirectPredictor(encoder, schema.label)

    @classmethod
    def stage_config(cls, run: RunConfig) -> RunConfig:
        """Return the run's config, or the baseline's if there is no teacher."""
        return run if needs_teacher(run.method) else baseline_stage(run)

    def prepare(self, train: Rows, parents: Parents) -> None:
        """Keep the trained teacher."""
        self.teacher = Teacher(self.config, parents)

    def forward(self, batch: Batch) -> dict[str, Loss]:
        """Return the losses on the label and on the teacher's prediction."""
        return self.teacher.losses(self.row_outputs(batch), batch)
