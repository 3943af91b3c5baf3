"""From YAML and KEY=VALUE text to a checked config, with messages that name the key."""

import copy
from collections.abc import Iterable, Mapping
from itertools import chain
from typing import Any

import yaml
from pydantic import ValidationError

from cbm_core.augmentations import parse_steps
from cbm_core.config import BUILT_IN_METRICS, RunConfig, flatten
from cbm_core.errors import UserError, suggest
from cbm_core.plugins.registry import find, method_names, unknown

SECTIONS = ("method", "backbone", "optimizer", "schedule", "subset", "privileged")
MOST_YAML_VALUES = 100_000


class _UniqueKeyLoader(yaml.SafeLoader):
    """PyYAML lets the last of two equal keys win, which would drop a setting silently."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value!r} is set twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


def parse_yaml(content: bytes | str, origin: str, loader: Any = _UniqueKeyLoader) -> Any:
    try:
        if _expanded_size(yaml.compose(content, loader), {}) > MOST_YAML_VALUES:
            raise UserError(f"{origin} has over {MOST_YAML_VALUES:,} values, once its aliases are expanded.")
        return yaml.load(content, loader)
    except RecursionError:
        raise UserError(f"{origin} is nested too deeply, or contains itself.") from None
    except (yaml.YAMLError, ValueError) as error:
        raise UserError(f"{origin} is not valid YAML: {error}") from None


def _expanded_size(node: yaml.Node | None, known: dict[int, int]) -> int:
    if not isinstance(node, yaml.CollectionNode):
        return 1
    if id(node) not in known:
        children = chain.from_iterable(node.value) if isinstance(node, yaml.MappingNode) else node.value
        known[id(node)] = 1 + sum(_expanded_size(child, known) for child in children)
    return known[id(node)]


def parse_overrides(assignments: Iterable[str]) -> dict[str, Any]:
    overrides = {}
    for assignment in assignments:
        key, equals, value = assignment.partition("=")
        if not (key and equals and value):
            raise UserError(f"Expected KEY=VALUE, such as epochs=10, but got {assignment!r}.")
        # Scalars stay text for the key's own type to read: YAML would take 010 for 8.
        overrides[key] = None if value == "null" else parse_yaml(value, f"The value of {key}", yaml.BaseLoader)
    return overrides


def build_config(*layers: Mapping[str, Any]) -> RunConfig:
    """Merge nested or dotted settings, later layers winning, and check them."""
    config = validated(*layers)
    parse_steps(config.augment)
    for name in config.metrics:
        if not find("metric", name):
            raise unknown("metric", name, [*BUILT_IN_METRICS, "auto", "last"])
    return config


def validated(*layers: Mapping[str, Any]) -> RunConfig:
    """The same for a stored run, which can be read without the plug-ins of its augmentations and metrics."""
    tree: dict[str, Any] = {}
    for layer in layers:
        for key, value in flatten(layer).items():
            _assign(tree, key, copy.copy(value))
    if "name" not in tree.get("method", {}):
        raise UserError(f"The config has no method.name. {suggest('', method_names())}")
    try:
        return RunConfig.model_validate(tree)
    except ValidationError as error:
        problems = [
            _describe(problem, tree["method"]["name"])
            for problem in error.errors()
            if problem["type"] != "default_factory_not_called"
        ]
        raise UserError("\n".join(problems)) from None


def _assign(tree: dict[str, Any], key: str, value: Any) -> None:
    if key in ("method", "backbone", "optimizer", "schedule"):
        raise UserError(f"{key} is a section of the config. Did you mean {key}.name={value}?")
    if keys := {"subset": "fraction or subset.per_class", "privileged": "columns or privileged.control"}.get(key):
        raise UserError(f"{key} is a section of the config. Set {key}.{keys}.")
    *sections, leaf = key.split(".", 1 if key.startswith("class_weights.") else -1)  # a class's name may hold dots
    if sections == ["class_weights"] and not isinstance(tree.get("class_weights"), dict):
        tree["class_weights"] = {}
    for section in sections:
        tree = tree.setdefault(section, {})
        if not isinstance(tree, dict):
            raise UserError(f"Unknown config key {key!r}: {section} is a single value, not a section.")
    tree[leaf] = value


def _describe(problem: Mapping[str, Any], method: object) -> str:
    key = ".".join(str(part) for part in problem["loc"])
    if problem["type"] == "value_error":
        return f"{key}: {problem['ctx']['error']}."
    if problem["type"] != "extra_forbidden":
        fault = "Input should be a list, such as '[50,50]'" if problem["type"] == "tuple_type" else problem["msg"]
        hint = " To unset a key, write null." if str(problem["input"]).lower() == "none" else ""
        return f"{key}={problem['input']}: {fault}.{hint}"
    key = next(iter(flatten({key: problem["input"]})))
    named = method if isinstance(method, str) else "baseline"
    known = flatten(RunConfig.model_validate({"method": {"name": named}}).model_dump())
    if key.startswith("method."):
        own = [name.removeprefix("method.") for name in known if name.startswith("method.")]
        return f"Unknown config key {key!r} for {named}. {suggest(key.removeprefix('method.'), own)}"
    in_a_section = [name for name in known if name.endswith(f".{key.replace('.', '_')}") or name.startswith(f"{key}_")]
    return f"Unknown config key {key!r}. {suggest(in_a_section[0] if in_a_section else key, known)}"
