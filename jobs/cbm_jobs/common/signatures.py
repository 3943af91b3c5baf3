"""Reads a function's parameters from its source file, without importing it.

Importing a public function loads PyTorch, which takes seconds. Help and the report of a typo should not wait for that.
"""

import ast
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

import docstring_parser

from cbm_jobs.common import parameter_types
from cbm_jobs.common.parameter_types import Shown


@dataclass(frozen=True)
class Parameter:
    """One parameter of a function, as the command line needs to know it."""

    name: str
    value_type: Any  # bool, int, float, str or a Literal
    shown: Shown
    is_repeatable: bool
    is_required: bool
    default: Any  # None if there is none, or if it is not written out in the signature
    help: str


def read_parameters(module: str, function: str) -> list[Parameter]:
    """Return the parameters of a module's function, each with its entry under `Args:` in the docstring.

    The first member of a union gives the type, and a `Sequence` among the members makes the parameter repeatable.
    A type that `parameter_types` does not know is taken as text.
    """
    spec = find_spec(module)
    assert spec is not None
    tree = ast.parse(Path(str(spec.origin)).read_bytes())
    (definition,) = [node for node in tree.body if isinstance(node, ast.FunctionDef) and node.name == function]
    docstring = docstring_parser.parse(ast.get_docstring(definition) or "", docstring_parser.DocstringStyle.GOOGLE)
    helps = {entry.arg_name: " ".join((entry.description or "").split()) for entry in docstring.params}

    signature = definition.args
    without_default: list[ast.expr | None] = [None] * (len(signature.args) - len(signature.defaults))
    defaults = [*without_default, *signature.defaults, *signature.kw_defaults]
    return [
        _parameter(argument, default, helps.get(argument.arg, ""))
        for argument, default in zip([*signature.args, *signature.kwonlyargs], defaults, strict=True)
    ]


def _parameter(argument: ast.arg, default: ast.expr | None, help_text: str) -> Parameter:
    assert argument.annotation is not None
    members = _union_members(argument.annotation)
    value_type, shown = _evaluate_type(_item_type(members[0]) or members[0])
    return Parameter(
        name=argument.arg,
        value_type=value_type,
        shown=shown,
        is_repeatable=any(map(_item_type, members)),
        is_required=default is None,
        default=default.value if isinstance(default, ast.Constant) else None,
        help=help_text or shown.help or "",
    )


def _union_members(annotation: ast.expr) -> list[ast.expr]:
    if isinstance(annotation, ast.BinOp):
        return [*_union_members(annotation.left), *_union_members(annotation.right)]
    return [annotation]


def _item_type(annotation: ast.expr) -> ast.expr | None:
    """Return X for `Sequence[X]`, and None for any other type."""
    if isinstance(annotation, ast.Subscript) and ast.unparse(annotation.value) == "Sequence":
        return annotation.slice
    return None


def _evaluate_type(annotation: ast.expr) -> tuple[Any, Shown]:
    """Return the type that the command line converts a value to, and how the parameter is shown."""
    try:
        evaluated = eval(ast.unparse(annotation), dict(vars(parameter_types)))
    except NameError:
        return str, Shown()
    value_type, shown = get_args(evaluated) if get_origin(evaluated) is Annotated else (evaluated, Shown())
    is_converted = value_type in (bool, int, float) or get_origin(value_type) is Literal
    return value_type if is_converted else str, shown
