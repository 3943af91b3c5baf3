"""Methods, the training loop and saved models. Only the names in `__all__` are public."""

from typing import TYPE_CHECKING

from cbm_core.errors import CbmError, Diverged, UserError
from cbm_core.exports import lazy_exports

if TYPE_CHECKING:
    from cbm_core.saved_model import load_model

__all__ = ["CbmError", "Diverged", "UserError", "load_model"]
__getattr__ = lazy_exports(__name__, {"load_model": "saved_model"})
