"""The method `two-step-no-pi`."""

from cbm_core.config import RunConfig
from cbm_core.methods._shared.head_stage import HeadStageConfig
from cbm_core.methods._shared.privileged_methods import TwoStep, baseline_stage


class TwoStepNoPi(TwoStep[HeadStageConfig]):
    """The control for `two-step-tram`: a new linear head on the frozen features of the baseline."""

    Config = HeadStageConfig

    @classmethod
    def parents(cls, run: RunConfig) -> dict[str, RunConfig]:
        """Return the stage that trains the baseline."""
        return {"baseline": baseline_stage(run)}


METHOD = TwoStepNoPi
