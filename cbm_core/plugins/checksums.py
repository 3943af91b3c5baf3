"""Checksums of a plug-in's code, so that a stage is not reused after the code that trained it has changed.

A checksum covers a plug-in's one file, or every Python file of its package. In a notebook or a script, it covers the
functions, classes and constants that the registered code uses. It never covers other libraries.
"""

import dis
import hashlib
import inspect
import sys
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any


def bytes_checksum(*parts: bytes) -> str:
    """Return 16 hexadecimal digits of the SHA-256 hash of `parts`."""
    return hashlib.sha256(b"\0".join(parts)).hexdigest()[:16]


@cache
def package_checksum(package: str) -> str:
    """Return a checksum of all Python files of the imported `package`, or of its one file if it is a lone module.

    The result is cached, so it describes the files as they were when the plug-in was imported.
    """
    module = sys.modules[package]
    files = [file for folder in getattr(module, "__path__", ()) for file in sorted(Path(folder).rglob("*.py"))]
    return bytes_checksum(*(file.read_bytes() for file in files or [Path(module.__file__ or "")]))


def script_checksum(value: object, module: str) -> str:
    """Return a checksum of `value`, and of the functions, classes and constants of `module` that it uses.

    This is for a notebook or a script, whose code has no file or shares its file with unrelated code.
    """
    return bytes_checksum(*(part.encode() for part in _leaf_reprs(value, module, {})))


def _leaf_reprs(value: object, module: str, seen: dict[int, object]) -> Iterator[str]:
    """Yield the repr of every string and number that `value` is made of. `seen` holds the objects already visited."""
    if isinstance(value, str | bytes | int | float | None):
        yield repr(value)
        return
    if id(value) in seen:
        return
    seen[id(value)] = value  # kept alive, so that its id is not used again
    for part in _components(value, module):
        yield from _leaf_reprs(part, module, seen)


def _components(value: Any, module: str) -> list[object]:
    """Return the objects that define `value`. A function or class from outside `module` is known only by its name."""
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, set | frozenset):
        return sorted(value, key=repr)
    if isinstance(value, dict):
        return [part for item in value.items() for part in item]
    if isinstance(value, CodeType):
        return [value.co_code, value.co_names, value.co_consts]
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, property | classmethod | staticmethod):
        return [value.fget if isinstance(value, property) else value.__func__]
    if hasattr(type(value), "tolist"):  # an array or a tensor
        return [repr(value.tolist())]
    if not isinstance(value, FunctionType | type):  # a network is described by its layers and their classes
        layers = list(value.modules()) if hasattr(type(value), "named_modules") else []
        return [type(value), *(part for layer in layers for part in (type(layer), layer.extra_repr()))]
    if value.__module__ != module:
        return [value.__qualname__, getattr(value, "__wrapped__", None)]
    if isinstance(value, type):
        members = {name: part for name, part in vars(value).items() if inspect.isfunction(part) or name[0] != "_"}
        defaults = {name: field.default for name, field in getattr(value, "__pydantic_fields__", {}).items()}
        return [value.__bases__, members, defaults]
    used = {name: value.__globals__[name] for name in _global_names_used(value.__code__) if name in value.__globals__}
    cells = [cell.cell_contents for cell in value.__closure__ or ()]
    return [value.__code__, value.__defaults__, value.__kwdefaults__, used, cells]


def _global_names_used(code: CodeType) -> list[str]:
    """Return the global names that `code` reads, including those in its nested functions."""
    names = [step.argval for step in dis.get_instructions(code) if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")]
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            names += _global_names_used(constant)
    return names
