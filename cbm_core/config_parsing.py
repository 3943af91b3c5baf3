"""Turns YAML and KEY=VALUE text into a checked `RunConfig`, with error messages that name the key."""

import copy
from collections.abc import Iterable, Mapping
from itertools import chain
from typing import Any

import yaml
from pydantic import ValidationError

from cbm_core.augmentations import parse_steps
from cbm_core.config import BUILT_IN_METRICS, RunConfig, flatten
from cbm_core.errors import UserError, suggest
from cbm_core.plugins.registry import find_plugin, method_names, unknown_name_error

SECTIONS = ("method", "backbone", "optimizer", "schedule", "subset", "privileged")
MOST_YAML_VALUES = 100_000  # a few nested aliases can expand to billions of values


class _UniqueKeyLoader(yaml.SafeLoader):
    """A YAML loader that refuses a repeated key. PyYAML would keep the last one, and drop a setting silently."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        """Build the mapping of `node`, after checking that no key occurs twice."""
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value!r} is set twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


def parse_yaml(content: bytes | str, origin: str, loader: Any = _UniqueKeyLoader) -> Any:
    """Parse YAML that a user wrote.

    Args:
        content: The YAML text.
        origin: What error messages call the text, such as its file's name.
        loader: PyYAML's loader class. The default is a safe one that refuses repeated keys.

    Returns:
        The parsed value.

    Raises:
        UserError: The text is not valid YAML, is nested too deeply, or expands to too many values.
    """
    try:
        if _expanded_size(yaml.compose(content, loader), {}) > MOST_YAML_VALUES:
            raise UserError(f"{origin} has over {MOST_YAML_VALUES:,} values, once its aliases are expanded.")
        return yaml.load(content, loader)
    except RecursionError:
        raise UserError(f"{origin} is nested too deeply, or contains itself.") from None
    except (yaml.YAMLError, ValueError) as error:
        raise UserError(f"{origin} is not valid YAML: {error}") from None


def _expanded_size(node: yaml.Node | None, sizes: dict[int, int]) -> int:
    """Count the values under `node` with all aliases expanded. `sizes` caches the counts, by each node's id."""
    if not isinstance(node, yaml.CollectionNode):
        return 1
    if id(node) not in sizes:
        children = chain.from_iterable(node.value) if isinstance(node, yaml.MappingNode) else node.value
        sizes[id(node)] = 1 + sum(_expanded_size(child, sizes) for child in children)
    return sizes[id(node)]


def parse_overrides(assignments: Iterable[str]) -> dict[str, Any]:
    """Turn `assignments` such as `epochs=10` into a dict by dotted key. Raises UserError if one is malformed."""
    overrides = {}
    for assignment in assignments:
        key, equals, value = assignment.partition("=")
        if not (key and equals and value):
            raise UserError(f"Expected KEY=VALUE, such as epochs=10, but got {assignment!r}.")
        # BaseLoader leaves scalars as text, which pydantic converts to the key's type. YAML would read 010 as 8.
        overrides[key] = None if value == "null" else parse_yaml(value, f"The value of {key}", yaml.BaseLoader)
    return overrides


def build_config(*layers: Mapping[str, Any]) -> RunConfig:
    """Merge settings into the config of a new run, and check it.

    Args:
        *layers: Mappings of settings, with nested or dotted keys. A later mapping overrides an earlier one.

    Returns:
        The config, with defaults for the keys that no mapping sets.

    Raises:
        UserError: A key is unknown, a value is invalid, or a method, augmentation or metric does not exist.
    """
    config = build_stored_config(*layers)
    parse_steps(config.augment)
    for name in config.metrics:
        if not find_plugin("metric", name):
            raise unknown_name_error("metric", name, [*BUILT_IN_METRICS, "auto", "last"])
    return config


def build_stored_config(*layers: Mapping[str, Any]) -> RunConfig:
    """Merge and check `layers` as `build_config` does, but do not check that the augmentations and metrics exist.

    This is for a stored run, whose config must be readable without those plug-ins.
    """
    tree: dict[str, Any] = {}
    for layer in layers:
        for key, value in flatten(layer).items():
            _set_dotted_key(tree, key, copy.copy(value))
    if "name" not in tree.get("method", {}):
        raise UserError(f"The config has no method.name. {suggest('', method_names())}")
    try:
        return RunConfig.model_validate(tree)
    except ValidationError as error:
        problems = [
            _describe_problem(problem, tree["method"]["name"])
            for problem in error.errors()
            if problem["type"] != "default_factory_not_called"
        ]
        raise UserError("\n".join(problems)) from None


def _set_dotted_key(tree: dict[str, Any], key: str, value: Any) -> None:
    """Set a dotted `key` such as `optimizer.lr` to `value` in the nested dict `tree`."""
    if key == "subset":
        raise UserError("subset is a section of the config. Set subset.fraction or subset.per_class.")
    if key == "privileged":
        raise UserError("privileged is a section of the config. Set privileged.columns or privileged.control.")
    if key in SECTIONS:
        raise UserError(f"{key} is a section of the config. Did you mean {key}.name={value}?")
    *sections, leaf = key.split(".", 1 if key.startswith("class_weights.") else -1)  # a class's name may hold dots
    if sections == ["class_weights"] and not isinstance(tree.get("class_weights"), dict):
        tree["class_weights"] = {}
    for section in sections:
        tree = tree.setdefault(section, {})
        if not isinstance(tree, dict):
            raise UserError(f"Unknown config key {key!r}: {section} is a single value, not a section.")
    tree[leaf] = value


def _describe_problem(problem: Mapping[str, Any], method: object) -> str:
    """Turn one of pydantic's errors into a sentence for the user. `method` is the value of `method.name`."""
    key = ".".join(str(part) for part in problem["loc"])
    if problem["type"] == "value_error":
        return f"{key}: {problem['ctx']['error']}."
    if problem["type"] != "extra_forbidden":
        reason = "Input should be a list, such as '[50,50]'" if problem["type"] == "tuple_type" else problem["msg"]
        hint = " To unset a key, write null." if str(problem["input"]).lower() == "none" else ""
        return f"{key}={problem['input']}: {reason}.{hint}"
    key = next(iter(flatten({key: problem["input"]})))
    method_name = method if isinstance(method, str) else "baseline"
    known_keys = flatten(RunConfig.model_validate({"method": {"name": method_name}}).model_dump())
    if key.startswith("method."):
        method_keys = [name.removeprefix("method.") for name in known_keys if name.startswith("method.")]
        return f"Unknown config key {key!r} for {method_name}. {suggest(key.removeprefix('method.'), method_keys)}"
    in_a_section = [
        name for name in known_keys if name.endswith(f".{key.replace('.', '_')}") or name.startswith(f"{key}_")
    ]
    return f"Unknown config key {key!r}. {suggest(in_a_section[0] if in_a_section else key, known_keys)}"
