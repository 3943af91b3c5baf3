"""The joint model's architecture with λ = 0: nothing ties its bottleneck to the concepts."""

from pydantic import Field

from cbm_core.methods.joint import Joint, JointConfig


class StandardConfig(JointConfig):
    concept_weight: float = Field(default=0, ge=0, le=0)


class Standard(Joint):
    Config = StandardConfig


METHOD = Standard
