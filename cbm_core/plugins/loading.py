"""Imports plug-ins: those that the user names, and those that are installed. A stored file never causes an import."""

import hashlib
import importlib
import os
import re
import sys
import traceback
from dataclasses import dataclass
from functools import cache
from importlib import metadata
from pathlib import Path
from types import ModuleType
from typing import Any

from cbm_core.errors import CbmError, UserError

ENTRY_POINTS = "cbm_tram.plugins"
SUBMITTED = "CBM_INSTALLED_PLUGINS"  # the modules of those that are installed where `cbm submit` ran


@dataclass(frozen=True)
class PluginFile:
    """A plug-in in one loose file. Unpickling it runs it, so workers need no copy of the file."""

    path: str
    source: bytes

    def load(self) -> "PluginFile":
        stem = re.sub(r"\W", "_", Path(self.path).stem)
        name = f"cbm_plugin_{stem}_{hashlib.sha256(self.source).hexdigest()[:8]}"
        sys.modules[name] = module = ModuleType(name)
        vars(module).update(__file__=self.path, __plugin_file__=self)
        exec(compile(self.source, self.path, "exec", dont_inherit=True), vars(module))
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return _loaded_once, (self.path, self.source)


@cache
def _loaded_once(path: str, source: bytes) -> PluginFile:
    return PluginFile(path, source).load()


def is_file_name(plugin: str) -> bool:
    return plugin.endswith(".py") or os.sep in plugin


def load_plugin(plugin: str | os.PathLike[str]) -> None:
    """Run a Python file, or import a module by its name, so that what it registers can be used."""
    name, path = os.fspath(plugin), Path(plugin).expanduser().absolute()
    if is_file_name(name) and not path.is_file():
        raise UserError(f"There is no plug-in file {name}. For a package, give the name that imports it.")
    try:
        if is_file_name(name):
            PluginFile(str(path), path.read_bytes()).load()
        else:
            importlib.import_module(name)
    except CbmError:
        raise
    except Exception as error:
        hint = f" Did you mean the file {name}.py?" if Path(f"{name}.py").is_file() else ""
        if getattr(error, "name", None) == (package := name.partition(".")[0]) and Path(package).is_dir():
            hint += " Install the package, or set PYTHONPATH=. to import it from this folder."
        raise UserError(f"Could not load the plug-in {name}: {_described(error)}{hint}") from error


@cache
def installed_modules() -> list[str]:
    named = [entry.module for entry in metadata.entry_points(group=ENTRY_POINTS)]
    return list(dict.fromkeys(filter(None, [*named, *os.environ.get(SUBMITTED, "").split(",")])))


_failures: dict[str, str | None] = {}


def load_installed() -> list[str]:
    """Return a sentence for each that fails. A broken one must not stop the runs that do not use it."""
    for module in installed_modules():
        if module not in _failures:
            _failures[module] = None  # first, since the module may look something up while it is imported
            try:
                importlib.import_module(module)
            except Exception as error:
                _failures[module] = f"The installed plug-in {module} could not be loaded: {_described(error)}"
    return [failure for failure in _failures.values() if failure]


def _described(error: Exception) -> str:
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.name == "<module>"]
    where = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {error}{where}."
