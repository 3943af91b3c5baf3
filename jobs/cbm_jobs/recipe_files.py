"""Finds a recipe, built in or the user's own, and applies overrides to it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from cbm_core.config import RunConfig
from cbm_core.config_parsing import build_config, parse_yaml
from cbm_core.errors import UserError, suggest
from cbm_core.files import PathLike

BUILT_IN = Path(__file__).parent / "recipes"


def recipe_names() -> list[str]:
    paths = BUILT_IN.rglob("[!_]*.yaml")
    return sorted(path.relative_to(BUILT_IN).with_suffix("").as_posix() for path in paths)


def load_config(recipe: PathLike, overrides: Mapping[str, Any] | None = None) -> RunConfig:
    """A paper's built-in recipes add to the `_common.yaml` beside them."""
    if recipe in recipe_names():
        path = BUILT_IN / f"{recipe}.yaml"
        paths = [*path.parent.glob("_common.yaml"), path]
    elif (path := Path(recipe).expanduser()).is_file():
        paths = [path]
    elif path.suffix in (".yaml", ".yml"):
        raise UserError(f"There is no recipe file {recipe}.")
    else:
        raise UserError(f"Unknown recipe {str(recipe)!r}. {suggest(str(recipe), recipe_names())}")
    layers = [parse_yaml(path.read_bytes(), str(recipe)) for path in paths]
    if not isinstance(layers[-1], dict):
        raise UserError(f"{recipe} must hold config keys with their values, such as `epochs: 10`.")
    return build_config(*layers, overrides or {})
