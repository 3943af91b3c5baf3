"""The methods, backbones, augmentations and metrics that plug-ins have registered, by name."""

import importlib
import pkgutil
import sys
from collections.abc import Mapping
from dataclasses import dataclass, replace
from importlib.util import decode_source
from pathlib import Path
from typing import Any, Literal

from cbm_core.errors import UserError, suggest
from cbm_core.plugins.checksums import bytes_checksum, package_checksum, script_checksum
from cbm_core.plugins.loading import PluginFile, installed_modules, load_installed

Kind = Literal["method", "backbone", "augmentation", "metric"]


@dataclass(frozen=True)
class Registration:
    """Unpickling one registers it in that process too. This is how plug-ins reach workers and decoders."""

    file: PluginFile | None  # first, so that it has run before `value` is unpickled
    kind: Kind
    name: str
    value: Any
    options: Mapping[str, Any]
    module: str  # the one that registered it
    fixed_checksum: str | None  # None in a notebook or a script, whose functions can be defined again

    @property
    def origin(self) -> str:
        """What a user gives to `--plugin`."""
        return Path(self.file.path).name if self.file else self.module

    @property
    def checksum(self) -> str:
        return self.fixed_checksum or script_checksum([self.value, self.options], self.module)

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, tuple(vars(replace(self, fixed_checksum=self.checksum)).values())


_registered: dict[tuple[Kind, str], Registration] = {}


def _restore(*fields: Any) -> Registration:
    restored = Registration(*fields)
    _registered[restored.kind, restored.name] = restored
    return restored


def register(kind: Kind, name: str, value: Any, module: str, **options: Any) -> None:
    """The same plug-in may register a name again, as when a notebook's cell is run twice."""
    file: PluginFile | None = getattr(sys.modules.get(module), "__plugin_file__", None)
    is_script = module == "__main__" or not getattr(sys.modules.get(module), "__file__", None)
    checksum = (
        bytes_checksum(decode_source(file.source).encode())
        if file
        else None
        if is_script
        else package_checksum(_package(module))
    )
    new = Registration(file, kind, name, value, options, module, checksum)
    if (earlier := _registered.get((kind, name))) and earlier.origin != new.origin:
        raise UserError(f"The plug-ins {earlier.origin} and {new.origin} both register the {kind} {name!r}.")
    _registered[kind, name] = new


def find(kind: Kind, name: str) -> Registration | None:
    load_installed()
    return _registered.get((kind, name))


def names_of(kind: Kind) -> list[str]:
    load_installed()
    return [name for own, name in _registered if own == kind]


def for_workers() -> list[Registration]:
    """To be pickled ahead of a job. Installed plug-ins are left out, since each worker loads its own."""
    installed = {_package(module) for module in installed_modules()}
    return [each for each in _registered.values() if _package(each.module) not in installed]


def unknown(kind: Kind, name: str, built_in: list[str], noun: str | None = None) -> UserError:
    hint = suggest(name, [*built_in, *names_of(kind)])
    plugin = "If a plug-in defines it, pass --plugin FILE_OR_MODULE."
    return UserError("\n".join([f"Unknown {noun or kind} {name!r}. {hint} {plugin}", *load_installed()]))


def built_in_methods() -> list[str]:
    modules = pkgutil.iter_modules([str(Path(__file__).parents[1] / "methods")])
    return sorted(module.name.replace("_", "-") for module in modules if not module.name.startswith("_"))


def method_names() -> list[str]:
    return [*built_in_methods(), *names_of("method")]


def find_method(name: str) -> Any:
    """A built-in method lives in the module named after it, and is imported when it is asked for."""
    if name in built_in_methods():
        return importlib.import_module(f"cbm_core.methods.{name.replace('-', '_')}").METHOD
    if found := find("method", name):
        return found.value
    raise unknown("method", name, built_in_methods())


def _package(module: str) -> str:
    return module.partition(".")[0]
