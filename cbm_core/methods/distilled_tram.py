"""Distilled-TRAM: the tower learns from a teacher with privileged information, and the head from the labels."""

from torch import Tensor

from cbm_core.batch import Batch, Rows
from cbm_core.config import RunConfig
from cbm_core.methods._shared.distillation import DistillationConfig, Teacher, is_taught
from cbm_core.methods._shared.privileged_methods import tower_stage
from cbm_core.methods.tram import Tram, TramConfig
from cbm_core.models.method import Loss, Parents


class DistilledTramConfig(TramConfig, DistillationConfig):
    pass


class DistilledTram(Tram[DistilledTramConfig]):
    Config = DistilledTramConfig
    needs_classes = True

    @classmethod
    def parents(cls, run: RunConfig) -> dict[str, RunConfig]:
        return {"teacher": tower_stage(run)} if is_taught(run.method) else {}

    @classmethod
    def own_stage(cls, run: RunConfig) -> RunConfig:
        undistilled = run.method.as_config(TramConfig, "tram")
        return run if is_taught(run.method) else run.model_copy(update={"method": undistilled})

    def prepare(self, train: Rows, parents: Parents) -> None:
        self.teacher = Teacher(self.config, parents)

    def tower_losses(self, output: Tensor, batch: Batch) -> dict[str, Loss]:
        return self.teacher.losses(output, batch)


METHOD = DistilledTram
