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
SUBMITTED_PLUGINS_VARIABLE = (
    "CBM_INSTALLED_PLUGINS"  # `cbm submit` lists in this variable the plug-ins that are installed where it ran
)


@dataclass(frozen=True)
class PluginFile:
    """A plug-in that is a single Python file. Unpickling it runs its source, so workers need no copy of the file."""

    path: str
    source: bytes

    def load(self) -> "PluginFile":
        """Run the source as a new module, so that it registers what it defines. Return this object."""
        stem = re.sub(r"\W", "_", Path(self.path).stem)
        name = f"cbm_plugin_{stem}_{hashlib.sha256(self.source).hexdigest()[:8]}"
        sys.modules[name] = module = ModuleType(name)
        vars(module).update(__file__=self.path, __plugin_file__=self)
        exec(compile(self.source, self.path, "exec", dont_inherit=True), vars(module))
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the path and the source, so that unpickling runs the source."""
        return _load_once, (self.path, self.source)


@cache
def _load_once(path: str, source: bytes) -> PluginFile:
    """Unpickle a PluginFile, and run its source unless this process has already done so."""
    return PluginFile(path, source).load()


def is_file_name(plugin: str) -> bool:
    """Return whether `plugin`, a value of `--plugin`, names a file rather than a module."""
    return plugin.endswith(".py") or os.sep in plugin


def load_plugin(plugin: str | os.PathLike[str]) -> None:
    """Run a plug-in, so that the methods, backbones, augmentations and metrics that it registers can be used.

    This is what `--plugin` does. An installed package with a `cbm_tram.plugins` entry point is loaded without it.

    Args:
        plugin: The path of a Python file, or the name of a module that Python can import. A file cannot import other
            files beside it.

    Raises:
        UserError: The plug-in does not exist, or raised an error while it ran.
    """
    name = os.fspath(plugin)
    path = Path(plugin).expanduser().absolute()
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
        raise UserError(f"Could not load the plug-in {name}: {_describe_error(error)}{hint}") from error


@cache
def installed_plugin_modules() -> list[str]:
    """Return the module names of the installed plug-ins: those with an entry point, and those `cbm submit` sent."""
    named = [entry.module for entry in metadata.entry_points(group=ENTRY_POINTS)]
    return list(dict.fromkeys(filter(None, [*named, *os.environ.get(SUBMITTED_PLUGINS_VARIABLE, "").split(",")])))


_failures: dict[str, str | None] = {}  # for each installed module that was tried: why it failed, or None


def load_installed_plugins() -> list[str]:
    """Import the installed plug-ins, each only once. Return an error message for each one that failed.

    Nothing is raised, because a broken plug-in must not stop the runs that do not use it.
    """
    for module in installed_plugin_modules():
        if module not in _failures:
            _failures[module] = None  # before the import, during which the module may call this function again
            try:
                importlib.import_module(module)
            except Exception as error:
                _failures[module] = f"The installed plug-in {module} could not be loaded: {_describe_error(error)}"
    return [failure for failure in _failures.values() if failure]


def _describe_error(error: Exception) -> str:
    """Return the type and message of `error`, with the file and line of the module-level code that raised it."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.name == "<module>"]
    where = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {error}{where}."
