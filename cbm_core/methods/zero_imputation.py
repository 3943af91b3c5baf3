"""The method `zero-imputation`."""

from cbm_core.methods._shared.privileged_methods import FromTower
from cbm_core.models.privileged import TowerConfig


class ZeroImputation(FromTower[TowerConfig]):
    """Trains a tower, and at test time replaces the privileged information with zeros.

    The one stored vector a starts at zero, so this class has nothing to add.
    """


METHOD = ZeroImputation
