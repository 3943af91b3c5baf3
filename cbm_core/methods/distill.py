"""The method `distill`."""

from cbm_core.config import RunConfig
from cbm_core.methods._shared.distillation import DistillationConfig, Student, needs_teacher
from cbm_core.methods._shared.privileged_methods import tower_stage
from cbm_core.models.privileged import TowerConfig


class DistillConfig(DistillationConfig, TowerConfig):
    """The keys of `distill`: those of distillation, and those of the teacher's tower."""


class Distill(Student):
    """Distils a teacher that reads privileged information into an image-only student (Lopez-Paz et al. 2015).

    The loss is (1 − λ) CE(y, s) + λ CE(softmax(t / τ), s), where s is the student and t is a trained tower.
    """

    Config = DistillConfig
    needs_privileged = True

    @classmethod
    def parents(cls, run: RunConfig) -> dict[str, RunConfig]:
        """Return the stage that trains the teacher, which is a tower."""
        return {"teacher": tower_stage(run)} if needs_teacher(run.method) else {}


METHOD = Distill
