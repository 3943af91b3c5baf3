"""Distillation from a teacher that has privileged information (Lopez-Paz et al. 2015)."""

from cbm_core.config import RunConfig
from cbm_core.distillation import DistillationConfig, Student, is_taught
from cbm_core.privileged import TowerConfig
from cbm_core.privileged_methods import tower_stage


class DistillConfig(DistillationConfig, TowerConfig):
    pass


class Distill(Student):
    Config = DistillConfig
    needs_privileged = True

    @classmethod
    def parents(cls, run: RunConfig) -> dict[str, RunConfig]:
        return {"teacher": tower_stage(run)} if is_taught(run.method) else {}


METHOD = Distill
