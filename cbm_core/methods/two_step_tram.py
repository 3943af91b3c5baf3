"""The method `two-step-tram`."""

from cbm_core.config import RunConfig
from cbm_core.methods._shared.head_stage import HeadStageConfig
from cbm_core.methods._shared.privileged_methods import TwoStep, tower_stage
from cbm_core.models.privileged import TowerConfig


class TwoStepTramConfig(HeadStageConfig, TowerConfig):
    """The keys of `two-step-tram`: those of the tower, and those of the second step."""


class TwoStepTram(TwoStep[TwoStepTramConfig]):
    """TRAM in two steps: trains the features with a tower, then freezes them and trains a new linear head."""

    Config = TwoStepTramConfig
    needs_privileged = acts_through_features = True

    @classmethod
    def parents(cls, run: RunConfig) -> dict[str, RunConfig]:
        """Return the stage that trains the tower."""
        return {"tower": tower_stage(run)}


METHOD = TwoStepTram
