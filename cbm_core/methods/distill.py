"""Distillation from a teacher that has privileged information (Lopez-Paz et al. 2015)."""

from cbm_core.config import RunConfig
from cbm_core.methods._shared.distillation import DistillationConfig, Student, is_taught
from cbm_core.methods._shared.privileged_methods import tower_stage
from cbm_core.models.privileged import TowerConfig


class DistillConfig(DistillationConfig, TowerConfig):
    pass


class Distill(Student):
    Config = DistillConfig
    needs_privileged = True

    @classmethod
    def parents(cls, run: RunConfig) -> dict[str, RunConfig]:
        return {"teacher": tower_stage(run)} if is_taught(run.method) else {}


METHOD = Distill
