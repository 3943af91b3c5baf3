"""Packed data sets and their loader. Only the names in `__init__.pyi` are public."""

import lazy_loader

# Each name is imported on first use, so that `cbm --help` does not wait for PyTorch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
