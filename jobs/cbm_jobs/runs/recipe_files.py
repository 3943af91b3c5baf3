"""Finds a recipe, built in or the user's own, and applies overrides to it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from cbm_core.config import SMALL_CNN, RunConfig, default_crop_fraction, flatten
from cbm_core.config_parsing import build_config, parse_yaml
from cbm_core.errors import UserError
from cbm_core.plugins.registry import names_of, unknown
from cbm_core.saved.model import read_card
from cbm_core.storage.files import PathLike, local_path, locate
from cbm_jobs.runs.defaults import IMPROVED_DEFAULTS

RecipeLike = PathLike | Mapping[str, Any]  # a built-in recipe, a plug-in's method, a YAML file, or such a file's keys
BUILT_IN = Path(__file__).parents[1] / "recipes"


def recipe_names() -> list[str]:
    paths = BUILT_IN.rglob("[!_]*.yaml")
    return sorted(path.relative_to(BUILT_IN).with_suffix("").as_posix() for path in paths)


def recipe_name(recipe: RecipeLike) -> str:
    if isinstance(recipe, Mapping):
        return str(flatten(recipe).get("method.name", "recipe"))
    return str(recipe) if recipe in recipe_names() else Path(str(recipe)).stem


def load_config(
    recipe: RecipeLike, overrides: Mapping[str, Any] | None = None, defaults: Mapping[str, Any] = IMPROVED_DEFAULTS
) -> RunConfig:
    return Recipe(recipe, defaults).config(overrides or {})


class Recipe:
    def __init__(self, recipe: RecipeLike, defaults: Mapping[str, Any] = IMPROVED_DEFAULTS) -> None:
        self.name, self.is_built_in = recipe_name(recipe), recipe in recipe_names()
        self.layers = [defaults, *_layers(recipe)]

    def config(self, overrides: Mapping[str, Any]) -> RunConfig:
        given = flatten(overrides)
        is_scaled_down = given.get("backbone.name") == SMALL_CNN or str(given.get("backbone.frozen")).lower() == "true"
        # Where a paper starts training its own network means nothing for these.
        fitting = {"backbone.train_from": None} if self.is_built_in and is_scaled_down else {}
        defaults, layers = self.layers[0], [*self.layers[1:], fitting, overrides]
        stated = {key: value for layer in layers for key, value in flatten(layer).items()}
        if start := stated.get("init_from"):
            inherited = {
                **_network_of(start),
                **({"backbone.frozen": False} if stated.get("backbone.train_from") else {}),
            }
            # In full, since workers have another working directory.
            return build_config(defaults, inherited, *layers, {"init_from": str(locate(start))})
        return build_config(defaults, *layers)


def _network_of(start: PathLike) -> dict[str, Any]:
    """A run that starts from another has that one's backbone and view of the images, unless it says otherwise."""
    if locate(start).is_file():
        return {}
    if not locate(start).is_dir():
        raise UserError(f"init_from: there is no run or weights file {start}.")
    config = read_card(start).config
    backbone = config.backbone.model_dump(include={"name", "pretrained", "norm", "dense", "frozen"})
    view: dict[str, Any] = {"image_size": config.image_size, "augment": config.augment}
    if config.crop_fraction != default_crop_fraction(config.augment):
        view["crop_fraction"] = config.crop_fraction
    return {"backbone": backbone, **view}


def _layers(recipe: RecipeLike) -> list[Mapping[str, Any]]:
    """A paper's built-in recipes add to the `_common.yaml` beside them."""
    if isinstance(recipe, Mapping):
        return [recipe]
    if recipe in recipe_names():
        path = BUILT_IN / f"{recipe}.yaml"
        paths = [*path.parent.glob("_common.yaml"), path]
    elif recipe in names_of("method"):
        return [{"method": {"name": recipe}}]
    elif (path := local_path(recipe, follow_links=False)).is_file():
        paths = [path]
    elif path.suffix in (".yaml", ".yml"):
        raise UserError(f"There is no recipe file {recipe}.")
    else:
        raise unknown("method", str(recipe), recipe_names(), noun="recipe")
    layers = [parse_yaml(path.read_bytes(), str(recipe)) for path in paths]
    if not isinstance(layers[-1], dict):
        raise UserError(f"{recipe} must hold config keys with their values, such as `epochs: 10`.")
    return layers
