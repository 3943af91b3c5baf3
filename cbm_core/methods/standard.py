"""The method `standard`."""

from pydantic import Field

from cbm_core.methods.joint import Joint, JointConfig


class StandardConfig(JointConfig):
    """The keys of `standard`: those of `joint`, with λ fixed at 0."""

    concept_weight: float = Field(
        default=0, ge=0, le=0, description="The weight λ of each concept's loss. In this method it must be 0."
    )


class Standard(Joint):
    """The control for `joint`: the same architecture, trained without the concepts (λ = 0)."""

    Config = StandardConfig


METHOD = Standard
