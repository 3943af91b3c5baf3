"""Writes the manual's references for commands, config keys and Python from the code. `make docs` runs it.

The pages are committed, so that they can be read without building the site. A test fails when they are out of date.
"""

import ast
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import docstring_parser
import yaml
from pydantic import BaseModel
from pydantic.fields import FieldInfo

from cbm_core.config import RunConfig
from cbm_core.methods import method_type
from cbm_core.plugins.registry import built_in_methods
from cbm_jobs.common.command_line import CommandLine
from cbm_jobs.common.commands import COMMANDS_BY_TASK, Command, all_commands

FOLDER = Path(__file__).parents[1] / "docs/reference"
NOTICE = "<!-- Written by scripts/generate_reference.py. Change the code, and run `make docs`. -->"
PUBLIC_PACKAGES = ("cbm_jobs", "cbm_core", "cbm_shards")
LINE_LENGTH = 100  # a longer signature gets a line for each parameter
# These classes also have members for internal use. The manual is a promise, so it shows only the members named here.
PUBLIC_MEMBERS = {
    "Batch": ["image", "owner", "label", "concepts", "privileged", "label_smoothing", "per_row", "mean"],
    "ConceptLoss": ["prepare", "forward"],
    "Correctable": ["head", "layout", "concepts", "head_inputs"],
    "DirectPredictor": [],
    "LabelHead": ["forward"],
    "Loader": ["batches"],
    "Method": [
        *["Config", "version", "needs_classes", "takes_findings", "needs_concepts", "needs_privileged", "can_compile"],
        *["predictor", "config", "schema", "forward"],
    ],
    "MethodConfig": ["name"],
    "Predictor": ["encoder", "predicts_concepts", "from_features"],
    "PrivilegedVector": ["width", "forward"],
    "SavedModel": ["predictor", "schema", "config", "__call__"],
}

COMMANDS_INTRODUCTION = """\
`cbm COMMAND --help` prints the same text. Results go to standard output, and progress and warnings to standard error.
The exit status is 2 for a mistake in the input, and 1 for any other failure.
`KEY=VALUE` sets a [config key](config.md). Two different values for one key or flag are an error."""

CONFIG_INTRODUCTION = """\
Give a key as `KEY=VALUE` on the command line, or in a YAML recipe. Values are YAML, so a list is `'[30,60]'`, and
`null` unsets a key. A recipe's values replace the defaults below.

```yaml
method: {name: joint, concept_weight: 0.1}
backbone: {name: resnet50.a1_in1k, train_from: layer3}
epochs: 40
```

A run's `config.yaml` is also a recipe. It states every key, so it gives the same settings in every later release.
If you change `optimizer.name` in it, also check `optimizer.weight_decay`."""

PYTHON_INTRODUCTION = """\
These are all the public names. `cbm_jobs` has a function for each command, `cbm_core` loads models and defines
plug-ins, and `cbm_shards` has the data loader. [The guide](../guides/python.md) has examples."""


def pages() -> dict[Path, str]:
    """Return the text of each generated page, by its path."""
    blocks = {"commands.md": commands_page(), "config.md": config_page(), "python.md": python_page()}
    return {FOLDER / name: "\n\n".join([NOTICE, *filter(None, page)]) + "\n" for name, page in blocks.items()}


def commands_page() -> Iterator[str]:
    """Yield the blocks of the page of commands, grouped as in `cbm --help`."""
    commands = all_commands()
    yield "# Commands"
    yield COMMANDS_INTRODUCTION
    for task, names in COMMANDS_BY_TASK.items():
        yield f"## {task}"
        for name in names:
            yield from _command_section(commands[name])


def _command_section(command: Command) -> Iterator[str]:
    command_line = CommandLine(command)
    rows = []
    for name in command_line.parameters:
        spelling = " or ".join(f"`{part}`" for part in command_line.spelling(name).split("|"))
        rows.append([spelling, command_line.help(name)])
    yield f"### cbm {command.name}"
    yield f"```text\n{command_line.usage()}\n```"
    yield _prose(command.description)
    yield f"```sh\n{command.example}\n```"
    yield _table(["Option", "Meaning"], rows)
    if command.function:
        yield f"In Python: [`cbm_jobs.{command.function}`](python.md#{command.function})."


def config_page() -> Iterator[str]:
    """Yield the blocks of the page of config keys."""
    sections: dict[str, list[list[str]]] = {"General keys": []}
    for name, field in sorted(RunConfig.model_fields.items()):
        if name == "method":
            continue
        if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel):
            nested = field.annotation.model_fields
            sections[name.capitalize()] = [_key_row(f"{name}.{key}", nested[key]) for key in nested]
        else:
            sections["General keys"].append(_key_row(name, field))
    yield "# Config keys"
    yield CONFIG_INTRODUCTION
    for title, rows in sections.items():
        yield f"## {title}"
        yield _table(["Key", "Default", "Meaning"], rows)
    yield "## Keys of the methods"
    yield "`method.name` names one of the [methods](methods.md). Each other key exists only for the methods in its row."
    yield _table(["Key", "Default", "Meaning", "Methods"], _method_key_rows())


def _method_key_rows() -> list[list[str]]:
    """Return a row for each `method.*` key. Methods share a row if the key has the same default and meaning."""
    methods_by_row = defaultdict(list)
    for method in built_in_methods():
        for key, field in method_type(method).Config.model_fields.items():
            if key != "name":
                methods_by_row[tuple(_key_row(f"method.{key}", field))].append(f"`{method}`")
    return [[*row, ", ".join(methods)] for row, methods in sorted(methods_by_row.items())]


def _key_row(key: str, field: FieldInfo) -> list[str]:
    """Return a config key's name, default and meaning. The meaning states any default that is computed."""
    meaning = field.description or ""
    choices = [f"`{choice}`" for choice in get_args(field.annotation) if get_origin(field.annotation) is Literal]
    if not all(choice in meaning for choice in choices):
        meaning += f" Choices: {', '.join(choices)}."
    default = "computed" if field.default_factory or field.json_schema_extra else _as_yaml(field.default)
    return [f"`{key}`", default, meaning]


def _as_yaml(value: Any) -> str:
    if value is None:
        return "unset"
    text = yaml.safe_dump(list(value) if isinstance(value, tuple) else value, default_flow_style=True)
    return f"`{text.splitlines()[0]}`"


@dataclass(frozen=True)
class Definition:
    """A function or class in the source, which is read and not imported."""

    module: str
    node: ast.FunctionDef | ast.ClassDef


def python_page() -> Iterator[str]:
    """Yield the blocks of the page of public names, and then of the classes that they return."""
    yield "# Python"
    yield PYTHON_INTRODUCTION
    exported = {package: _exports(package) for package in PUBLIC_PACKAGES}
    for package, definitions in exported.items():
        yield f"## {package}"
        for definition in definitions:
            yield from _definition_section(definition)

    yield "## Results"
    yield "The functions above return these. A `TypedDict` is an ordinary dict, and `--json` prints the same keys."
    public = [definition for definitions in exported.values() for definition in definitions]
    pending = [definition for definition in public if isinstance(definition.node, ast.FunctionDef)]
    results: list[Definition] = []
    while pending:
        for result in _result_classes(pending.pop()):
            if result not in public and result not in results:
                results.append(result)
                pending.append(result)
    for result in sorted(results, key=lambda definition: definition.node.name):
        yield from _definition_section(result)


def _exports(package: str) -> list[Definition]:
    """Return what a package's `__init__.pyi` exports, in alphabetical order."""
    stub = ast.parse(_source_file(package).with_suffix(".pyi").read_bytes())
    imports = [node for node in stub.body if isinstance(node, ast.ImportFrom)]
    found = [_find(f"{package}.{node.module}", alias.name) for node in imports for alias in node.names]
    return sorted(filter(None, found), key=lambda definition: definition.node.name.lower())


def _source_file(module: str) -> Path:
    package, *parts = module.split(".")
    spec = find_spec(package)
    assert spec is not None
    path = Path(str(spec.origin)).parent.joinpath(*parts)
    return path / "__init__.py" if path.is_dir() else path.with_suffix(".py")


@cache
def _source(module: str) -> tuple[ast.Module, list[str]]:
    """Return a module's syntax tree and its lines."""
    text = _source_file(module).read_text(encoding="utf-8")
    return ast.parse(text), text.splitlines()


def _find(module: str, name: str) -> Definition | None:
    """Return the project's function or class that `name` means in `module`, if there is one."""
    tree, _ = _source(module)
    for node in tree.body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef) and node.name == name and not _is_overload(node):
            return Definition(module, node)
    for imported in ast.walk(tree):
        if isinstance(imported, ast.ImportFrom) and name in (alias.name for alias in imported.names):
            source = imported.module or ""
            return _find(source, name) if source.startswith("cbm_") else None
    return None


def _is_overload(node: ast.FunctionDef | ast.ClassDef) -> bool:
    return "overload" in map(ast.unparse, node.decorator_list)


def _result_classes(definition: Definition) -> list[Definition]:
    """Return the project's classes that a function returns, or that are parts of a class that is a result."""
    node = definition.node
    if isinstance(node, ast.FunctionDef):
        annotations = [node.returns]
    elif _is_typed_dict(definition):
        annotations = [*node.bases, *(member.annotation for member in node.body if isinstance(member, ast.AnnAssign))]
    else:
        methods = [member for member in node.body if isinstance(member, ast.FunctionDef)]
        annotations = [method.returns for method in methods if method.name == "__call__"]
    names = [name for part in annotations if part for name in re.findall(r"\w+", ast.unparse(part))]
    found = [_find(definition.module, name) for name in names]
    return [result for result in found if result and isinstance(result.node, ast.ClassDef)]


def _is_typed_dict(definition: Definition) -> bool:
    return "TypedDict" in _base_names(definition) or any(map(_is_typed_dict, _parents(definition)))


def _base_names(definition: Definition) -> list[str]:
    return [ast.unparse(base) for base in getattr(definition.node, "bases", [])]


def _parents(definition: Definition) -> list[Definition]:
    """Return those of a class's base classes that the project defines."""
    return list(filter(None, [_find(definition.module, name) for name in _base_names(definition)]))


def _definition_section(definition: Definition) -> Iterator[str]:
    node = definition.node
    yield f"### {node.name}"
    if isinstance(node, ast.FunctionDef):
        yield _code(_signature(node.name, node))
        yield from _docstring_blocks(node)
        return

    methods = {member.name: member for member in node.body if isinstance(member, ast.FunctionDef)}
    declaration = f"class {node.name}({', '.join(map(ast.unparse, node.bases))})".removesuffix("()")
    constructor = methods.get("__init__")
    yield _code(f"{declaration}\n{_signature(node.name, constructor)}" if constructor else declaration)
    yield from _docstring_blocks(node)
    if constructor:
        yield from _docstring_blocks(constructor)
    yield _table(["Key" if _is_typed_dict(definition) else "Attribute", "Type", "Meaning"], _field_rows(definition))
    for name, method in methods.items():
        if _is_public(node.name, name) and ast.get_docstring(method):
            is_property = any("property" in ast.unparse(decorator) for decorator in method.decorator_list)
            parameters = "" if is_property else f"({', '.join(_parameters(method))})"
            yield f"**`{node.name}.{name}{parameters}`**"
            yield from _docstring_blocks(method)


def _is_public(class_name: str, member: str) -> bool:
    if class_name in PUBLIC_MEMBERS:
        return member in PUBLIC_MEMBERS[class_name]
    return not member.startswith("_")


def _field_rows(definition: Definition) -> list[list[str]]:
    """Return a class's fields. Each is explained under `Attributes:`, or by a comment above it or on its line."""
    _, lines = _source(definition.module)
    entries = _parsed_docstring(definition.node).params
    meanings = {entry.arg_name: entry.description or "" for entry in entries if entry.args[0] == "attribute"}
    types = {}
    for field in definition.node.body:
        if not isinstance(field, ast.AnnAssign):
            continue
        first = field.lineno - 1
        while lines[first - 1].lstrip().startswith("#"):
            first -= 1
        comments = [line.partition("# ")[2] for line in lines[first : field.end_lineno]]
        name = ast.unparse(field.target)
        meanings.setdefault(name, " ".join(comments))
        annotation = re.sub(r"^ClassVar\[(.*)\]$", r"\1", ast.unparse(field.annotation))
        types[name] = f"`{annotation.replace(' | ', ' or ')}`"
    public = [name for name in meanings if _is_public(definition.node.name, name)]
    parents = _parents(definition) if _is_typed_dict(definition) else []
    inherited = [row for parent in parents for row in _field_rows(parent)]
    return [*inherited, *([f"`{name}`", types.get(name, ""), meanings[name]] for name in public)]


def _parameters(function: ast.FunctionDef) -> list[str]:
    """Return a function's parameters with their defaults, and without their types and `self`."""
    signature = function.args
    defaults = [None] * (len(signature.args) - len(signature.defaults)) + [*signature.defaults]

    def spelled(arguments: Sequence[ast.arg], values: Sequence[ast.expr | None]) -> list[str]:
        pairs = zip(arguments, values, strict=True)
        return [f"{argument.arg}={ast.unparse(value)}" if value else argument.arg for argument, value in pairs]

    parameters = [name for name in spelled(signature.args, defaults) if name not in ("self", "cls")]
    if signature.vararg or signature.kwonlyargs:
        parameters.append(f"*{signature.vararg.arg if signature.vararg else ''}")
    parameters += spelled(signature.kwonlyargs, signature.kw_defaults)
    if signature.kwarg:
        parameters.append(f"**{signature.kwarg.arg}")
    return parameters


def _signature(name: str, function: ast.FunctionDef) -> str:
    parameters = _parameters(function)
    result = "" if function.name == "__init__" or not function.returns else f" -> {ast.unparse(function.returns)}"
    one_line = f"{name}({', '.join(parameters)}){result}"
    if len(one_line) <= LINE_LENGTH:
        return one_line
    return "\n".join([f"{name}(", *(f"    {parameter}," for parameter in parameters), f"){result}"])


def _docstring_blocks(node: ast.FunctionDef | ast.ClassDef) -> Iterator[str]:
    """Yield a Google-style docstring as Markdown."""
    text = ast.get_docstring(node) or ""
    yield _prose(re.split(r"^(?:Args|Attributes|Returns|Yields|Raises):$", text, flags=re.MULTILINE)[0].strip())
    docstring = _parsed_docstring(node)
    entries = [entry for entry in docstring.params if entry.args[0] == "param"]
    yield _table(["Parameter", "Meaning"], [[f"`{entry.arg_name}`", entry.description or ""] for entry in entries])
    # Not from the parser, which takes the words before a colon for a type.
    for title, description in re.findall(r"^(Returns|Yields):\n((?:(?: .*)?\n?)+)", text, flags=re.MULTILINE):
        yield f"**{title}:** {' '.join(description.split())}"
    for error in docstring.raises:
        yield f"**Raises `{error.type_name}`:** {' '.join((error.description or '').split())}"


def _parsed_docstring(node: ast.FunctionDef | ast.ClassDef) -> docstring_parser.Docstring:
    return docstring_parser.parse(ast.get_docstring(node) or "", docstring_parser.DocstringStyle.GOOGLE)


def _prose(text: str) -> str:
    """Escape what Markdown would take for HTML or for emphasis. Code and *emphasised words* stay as they are."""
    parts = re.split(r"(`[^`]*`|^    .*$|\*\w[\w ]*\*)", text, flags=re.MULTILINE)
    parts[::2] = [part.replace("<", "&lt;").replace("*", r"\*") for part in parts[::2]]
    return "".join(parts)


def _code(text: str) -> str:
    return f"```python\n{text}\n```"


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Return a Markdown table, or nothing if there are no rows."""
    lines = [header, ["---"] * len(header), *rows] if rows else []
    cells = [[_prose(" ".join(cell.split())).replace("|", r"\|") for cell in line] for line in lines]
    return "\n".join(f"| {' | '.join(line)} |" for line in cells)


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
