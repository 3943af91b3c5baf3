"""The trained tower, tested with a = 0."""

from cbm_core.privileged import TowerConfig
from cbm_core.privileged_methods import FromTower


class ZeroImputation(FromTower[TowerConfig]):
    """The one stored vector is zero from the start."""


METHOD = ZeroImputation
