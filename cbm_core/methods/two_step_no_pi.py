"""The control for two-step TRAM: a new linear head on the baseline's frozen features."""

from cbm_core.config import RunConfig
from cbm_core.methods._shared.head_stage import HeadStageConfig
from cbm_core.methods._shared.privileged_methods import TwoStep, baseline_stage


class TwoStepNoPi(TwoStep[HeadStageConfig]):
    Config = HeadStageConfig

    @classmethod
    def parents(cls, run: RunConfig) -> dict[str, RunConfig]:
        return {"baseline": baseline_stage(run)}


METHOD = TwoStepNoPi
