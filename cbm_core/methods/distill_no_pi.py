"""The method `distill-no-pi`."""

from cbm_core.config import RunConfig
from cbm_core.methods._shared.distillation import DistillationConfig, Student, needs_teacher
from cbm_core.methods._shared.privileged_methods import baseline_stage


class DistillNoPi(Student):
    """The control for `distill`: its teacher is the baseline, which has no privileged information.

    It shows how much distillation gains by itself.
    """

    Config = DistillationConfig

    @classmethod
    def parents(cls, run: RunConfig) -> dict[str, RunConfig]:
        """Return the stage that trains the teacher, which is the baseline."""
        return {"teacher": baseline_stage(run)} if needs_teacher(run.method) else {}


METHOD = DistillNoPi
