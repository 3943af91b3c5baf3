"""Finds a method by its name. Each lives in the module named after it, and is imported when it is asked for."""

import importlib
import pkgutil
from pathlib import Path
from typing import Any

from cbm_core.errors import UserError, suggest


def method_names() -> list[str]:
    modules = pkgutil.iter_modules([str(Path(__file__).with_name("methods"))])
    return sorted(module.name.replace("_", "-") for module in modules if not module.name.startswith("_"))


def find_method(name: str) -> Any:
    if name not in method_names():
        raise UserError(f"Unknown method {name!r}. {suggest(name, method_names())}")
    return importlib.import_module(f"cbm_core.methods.{name.replace('-', '_')}").METHOD
