"""The built-in methods. Each module's name is its method's, and is stored in models."""

from typing import Any

from cbm_core.models.method import Method
from cbm_core.plugins.registry import find_method


def method_type(name: str) -> type[Method[Any]]:
    found: type[Method[Any]] = find_method(name)
    return found
