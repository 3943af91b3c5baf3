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
    return sorted(path.relative_to(BUILT_IN).with_suffix("").as_posix() for path in BUILT_IN.rglob("*.yaml"))


def load_config(recipe: PathLike, overrides: Mapping[str, Any] | None = None) -> RunConfig:
    path = BUILT_IN / f"{recipe}.yaml" if recipe in recipe_names() else Path(recipe).expanduser()
    if not path.is_file():
        if path.suffix in (".yaml", ".yml"):
            raise UserError(f"There is no recipe file {recipe}.")
        raise UserError(f"Unknown recipe {str(recipe)!r}. {suggest(str(recipe), recipe_names())}")
    settings = parse_yaml(path.read_bytes(), str(recipe))
    if not isinstance(settings, dict):
        raise UserError(f"{recipe} must hold config keys with their values, such as `epochs: 10`.")
    return build_config(settings, overrides or {})
