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
from cbm_core.plugins.loading import PluginFile, installed_plugin_modules, load_installed_plugins

Kind = Literal["method", "backbone", "augmentation", "metric"]


@dataclass(frozen=True)
class Registration:
    """One method, backbone, augmentation or metric of a plug-in.

    Unpickling a Registration registers it in that process too. This is how plug-ins reach workers and decoders.
    """

    file: PluginFile | None  # first, so that it has run before `value` is unpickled
    kind: Kind
    name: str
    value: Any  # the class, function or network
    options: Mapping[str, Any]  # such as a metric's `higher_is_better`
    module: str  # the name of the module that registered it
    fixed_checksum: str | None  # None in a notebook or a script, whose functions can be defined again

    @property
    def origin(self) -> str:
        """The plug-in's file name or module name, as a user gives it to `--plugin`."""
        return Path(self.file.path).name if self.file else self.module

    @property
    def checksum(self) -> str:
        """A checksum of the plug-in's code, which is part of a run's settings and of its stages' keys."""
        return self.fixed_checksum or script_checksum([self.value, self.options], self.module)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the fields with the current checksum, so that unpickling registers them."""
        return _restore, tuple(vars(replace(self, fixed_checksum=self.checksum)).values())


_registered: dict[tuple[Kind, str], Registration] = {}


def _restore(*fields: Any) -> Registration:
    """Unpickle a Registration from its `fields`, and add it to this process's registry."""
    restored = Registration(*fields)
    _registered[restored.kind, restored.name] = restored
    return restored


def register(kind: Kind, name: str, value: Any, module: str, **options: Any) -> None:
    """Add a plug-in's definition to the registry.

    The same plug-in may register a name again, as when a notebook's cell is run twice.

    Args:
        kind: What is registered.
        name: The name that configs use for it.
        value: The class, function or network.
        module: The name of the module that registers it.
        **options: Facts that are kept with it, such as a metric's `higher_is_better`.

    Raises:
        UserError: Another plug-in has registered this name.
    """
    file: PluginFile | None = getattr(sys.modules.get(module), "__plugin_file__", None)
    is_script = module == "__main__" or not getattr(sys.modules.get(module), "__file__", None)
    if file:
        checksum = bytes_checksum(decode_source(file.source).encode())  # decoding makes line endings the same
    elif is_script:
        checksum = None
    else:
        checksum = package_checksum(_top_level_package(module))
    new = Registration(file, kind, name, value, options, module, checksum)
    if (earlier := _registered.get((kind, name))) and earlier.origin != new.origin:
        raise UserError(f"The plug-ins {earlier.origin} and {new.origin} both register the {kind} {name!r}.")
    _registered[kind, name] = new


def find_plugin(kind: Kind, name: str) -> Registration | None:
    """Return what a plug-in has registered as this `kind` and `name`, or None. Built-in names give None too."""
    load_installed_plugins()
    return _registered.get((kind, name))


def plugin_names(kind: Kind) -> list[str]:
    """Return the names that plug-ins have registered for this `kind`."""
    load_installed_plugins()
    return [name for registered_kind, name in _registered if registered_kind == kind]


def plugins_for_workers() -> list[Registration]:
    """Return the registrations that must be pickled and sent to workers, ahead of a job.

    Installed plug-ins are left out, since each worker imports those itself.
    """
    installed = {_top_level_package(module) for module in installed_plugin_modules()}
    return [plugin for plugin in _registered.values() if _top_level_package(plugin.module) not in installed]


def unknown_name_error(kind: Kind, name: str, built_in: list[str], noun: str | None = None) -> UserError:
    """Build the error for a name that is neither built in nor registered.

    Args:
        kind: What was looked for.
        name: The name that the user gave.
        built_in: The built-in names of this kind.
        noun: What the message calls the thing. By default it is `kind`.

    Returns:
        An error to raise. It suggests the nearest name, and lists any installed plug-ins that failed to load.
    """
    hint = suggest(name, [*built_in, *plugin_names(kind)])
    plugin = "If a plug-in defines it, pass --plugin FILE_OR_MODULE."
    return UserError("\n".join([f"Unknown {noun or kind} {name!r}. {hint} {plugin}", *load_installed_plugins()]))


def built_in_methods() -> list[str]:
    """Return the sorted names of the built-in methods, without importing them."""
    modules = pkgutil.iter_modules([str(Path(__file__).parents[1] / "methods")])
    return sorted(module.name.replace("_", "-") for module in modules if not module.name.startswith("_"))


def method_names() -> list[str]:
    """Return the names of all methods: the built-in ones, and then those of plug-ins."""
    return [*built_in_methods(), *plugin_names("method")]


def find_method(name: str) -> Any:
    """Return the class of the method called `name`. Raises UserError if there is none.

    A built-in method is imported now, from the module that is named after it.
    """
    if name in built_in_methods():
        return importlib.import_module(f"cbm_core.methods.{name.replace('-', '_')}").METHOD
    if found := find_plugin("method", name):
        return found.value
    raise unknown_name_error("method", name, built_in_methods())


def _top_level_package(module: str) -> str:
    return module.partition(".")[0]
