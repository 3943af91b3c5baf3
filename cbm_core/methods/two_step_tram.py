"""Two-step TRAM: φ is trained with the tower and frozen, and then gets a new linear head."""

from cbm_core.config import RunConfig
from cbm_core.methods._shared.head_stage import HeadStageConfig
from cbm_core.methods._shared.privileged_methods import TwoStep, tower_stage
from cbm_core.models.privileged import TowerConfig


class TwoStepTramConfig(HeadStageConfig, TowerConfig):
    pass


class TwoStepTram(TwoStep[TwoStepTramConfig]):
    Config = TwoStepTramConfig
    needs_privileged = acts_through_features = True

    @classmethod
    def parents(cls, run: RunConfig) -> dict[str, RunConfig]:
        return {"tower": tower_stage(run)}


METHOD = TwoStepTram
