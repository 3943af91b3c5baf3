"""The method `distilled-tram`."""

from torch import Tensor

from cbm_core.batch import Batch, Rows
from cbm_core.config import RunConfig
from cbm_core.methods._shared.distillation import DistillationConfig, Teacher, needs_teacher
from cbm_core.methods._shared.privileged_methods import tower_stage
from cbm_core.methods.tram import Tram, TramConfig
from cbm_core.models.method import Loss, Parents


class DistilledTramConfig(TramConfig, DistillationConfig):
    """The keys of `distilled-tram`: those of `tram`, and those of distillation."""


class DistilledTram(Tram[DistilledTramConfig]):
    """TRAM whose tower is distilled from an already trained tower. Its head still learns from the labels."""

    Config = DistilledTramConfig
    needs_classes = True

    @classmethod
    def parents(cls, run: RunConfig) -> dict[str, RunConfig]:
        """Return the stage that trains the teacher, which is a tower."""
        return {"teacher": tower_stage(run)} if needs_teacher(run.method) else {}

    @classmethod
    def stage_config(cls, run: RunConfig) -> RunConfig:
        """Return the run's config, or that of `tram` if there is no teacher."""
        undistilled = run.method.as_config(TramConfig, "tram")
        return run if needs_teacher(run.method) else run.model_copy(update={"method": undistilled})

    def prepare(self, train: Rows, parents: Parents) -> None:
        """Keep the trained teacher."""
        self.teacher = Teacher(self.config, parents)

    def tower_losses(self, output: Tensor, batch: Batch) -> dict[str, Loss]:
        """Return the tower's losses on the label and on the teacher's prediction."""
        return self.teacher.losses(output, batch)


METHOD = DistilledTram
