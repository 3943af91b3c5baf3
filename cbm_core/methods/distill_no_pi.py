"""Distillation from the baseline: the control that shows what distilling alone buys."""

from cbm_core.config import RunConfig
from cbm_core.methods._shared.distillation import DistillationConfig, Student, is_taught
from cbm_core.methods._shared.privileged_methods import baseline_stage


class DistillNoPi(Student):
    Config = DistillationConfig

    @classmethod
    def parents(cls, run: RunConfig) -> dict[str, RunConfig]:
        return {"teacher": baseline_stage(run)} if is_taught(run.method) else {}


METHOD = DistillNoPi
