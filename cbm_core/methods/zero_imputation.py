"""The trained tower, tested with a = 0."""

from cbm_core.methods._shared.privileged_methods import FromTower
from cbm_core.models.privileged import TowerConfig


class ZeroImputation(FromTower[TowerConfig]):
    """The one stored vector is zero from the start."""


METHOD = ZeroImputation
