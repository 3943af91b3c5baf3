"""Finds a recipe, built in or the user's own, and applies overrides to it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from cbm_core.config import SMALL_CNN, RunConfig, flatten
from cbm_core.config_parsing import build_config, parse_yaml
from cbm_core.errors import UserError, suggest
from cbm_core.storage.files import PathLike, local_path
from cbm_jobs.runs.defaults import IMPROVED_DEFAULTS

BUILT_IN = Path(__file__).parents[1] / "recipes"


def recipe_names() -> list[str]:
    paths = BUILT_IN.rglob("[!_]*.yaml")
    return sorted(path.relative_to(BUILT_IN).with_suffix("").as_posix() for path in paths)


def recipe_name(recipe: PathLike) -> str:
    return str(recipe) if recipe in recipe_names() else Path(str(recipe)).stem


def load_config(
    recipe: PathLike, overrides: Mapping[str, Any] | None = None, defaults: Mapping[str, Any] = IMPROVED_DEFAULTS
) -> RunConfig:
    return Recipe(recipe, defaults).config(overrides or {})


class Recipe:
    """A paper's built-in recipes add to the `_common.yaml` beside them."""

    def __init__(self, recipe: PathLike, defaults: Mapping[str, Any] = IMPROVED_DEFAULTS) -> None:
        self.name, self.is_built_in = recipe_name(recipe), recipe in recipe_names()
        if self.is_built_in:
            path = BUILT_IN / f"{recipe}.yaml"
            paths = [*path.parent.glob("_common.yaml"), path]
        elif (path := local_path(recipe, follow_links=False)).is_file():
            paths = [path]
        elif path.suffix in (".yaml", ".yml"):
            raise UserError(f"There is no recipe file {recipe}.")
        else:
            raise UserError(f"Unknown recipe {str(recipe)!r}. {suggest(str(recipe), recipe_names())}")
        self.layers = [defaults, *(parse_yaml(path.read_bytes(), str(recipe)) for path in paths)]
        if not isinstance(self.layers[-1], dict):
            raise UserError(f"{recipe} must hold config keys with their values, such as `epochs: 10`.")

    def config(self, overrides: Mapping[str, Any]) -> RunConfig:
        given = flatten(overrides)
        is_scaled_down = given.get("backbone.name") == SMALL_CNN or str(given.get("backbone.frozen")).lower() == "true"
        # Where a paper starts training its own network means nothing for these.
        fitting = {"backbone.train_from": None} if self.is_built_in and is_scaled_down else {}
        return build_config(*self.layers, fitting, overrides)
