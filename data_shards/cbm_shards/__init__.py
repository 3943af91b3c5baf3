"""Packed data sets and their loader. Only the names in `__all__` are public."""

from typing import TYPE_CHECKING

from cbm_core.exports import lazy_exports

if TYPE_CHECKING:
    from cbm_shards.loader import Loader

__all__ = ["Loader"]
__getattr__ = lazy_exports(__name__, {"Loader": "loader"})
