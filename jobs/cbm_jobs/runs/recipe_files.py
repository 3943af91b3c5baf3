"""Finds a recipe, built in or the user's own, and applies overrides to it."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from cbm_core.config import EMBEDDINGS, FEWEST_VAL_IMAGES, SMALL_CNN, RunConfig, centre_crop_fraction, flatten
from cbm_core.config_parsing import build_config, parse_yaml
from cbm_core.default_rules import GENTLE_FINE_TUNING, LR_OF_SOLVED_HEADS, asks_for_steps, is_true
from cbm_core.errors import UserError
from cbm_core.migrations import CONFIG_VERSION, upgrade_recipe
from cbm_core.plugins.registry import plugin_names, unknown_name_error
from cbm_core.saved.model import read_card
from cbm_core.saved.run_address import find_run
from cbm_core.schema import Schema
from cbm_core.storage.files import PathLike, check_format_version, local_path, to_location

RecipeLike = PathLike | Mapping[str, Any]  # a built-in recipe, a plug-in's method, a YAML file, or such a file's keys
BUILT_IN = Path(__file__).parents[1] / "recipes"


def recipe_names() -> list[str]:
    """Return the names of the built-in recipes, such as `joint` and `cub/joint`."""
    paths = BUILT_IN.rglob("[!_]*.yaml")
    return sorted(path.relative_to(BUILT_IN).with_suffix("").as_posix() for path in paths)


def recipe_name(recipe: RecipeLike) -> str:
    """Return the short name of `recipe`: a built-in one's own, a file's without its ending, or a dict's method."""
    if isinstance(recipe, Mapping):
        return str(flatten(recipe).get("method.name", "recipe"))
    return str(recipe) if recipe in recipe_names() else Path(str(recipe)).stem


def recipe_and_assignments(first: str | None, rest: Sequence[str]) -> tuple[str | None, list[str]]:
    """Divide the `first` and the `rest` of `cbm train`'s arguments into a recipe, or None, and KEY=VALUE words."""
    if first is not None and "=" in first and not Path(first).is_file():
        return None, [first, *rest]
    return first, list(rest)


def load_config(
    recipe: RecipeLike, overrides: Mapping[str, Any] | None = None, defaults: Mapping[str, Any] | None = None
) -> RunConfig:
    """Return the checked config of a recipe.

    Args:
        recipe: The name of a built-in recipe or of a plug-in's method, a YAML file, or a dict of config keys.
        overrides: Config keys that replace the recipe's.
        defaults: Values that replace the config's defaults, so that a stored run resumes as it began.
    """
    return Recipe(recipe, defaults).config(overrides or {})


def defaults_for(schema: Schema) -> dict[str, Any]:
    """Return the config's defaults that data with this `schema` replaces. Embeddings are their own backbone."""
    return {"backbone.name": EMBEDDINGS, "backbone.frozen": True} if schema.embedding else {}


class Recipe:
    """The settings of one recipe, read once, from which configs are made. `load_config` explains the arguments."""

    def __init__(self, recipe: RecipeLike, defaults: Mapping[str, Any] | None = None) -> None:
        self.name = recipe_name(recipe)
        self.is_built_in = recipe in recipe_names()
        self.defaults = defaults or {}
        self.layers = [flatten(layer) for layer in _layers(recipe)]

    def config(self, overrides: Mapping[str, Any]) -> RunConfig:
        """Return the checked config of this recipe with `overrides`, and with the network of any `init_from` run."""
        given = flatten(overrides)
        stated = {key: value for layer in self.layers for key, value in layer.items()}
        if (stated | given).get("revisions"):
            raise UserError(
                "Training does not repeat the key `revisions`, which `cbm revise` writes. Remove it, train, and then "
                "revise the new run."
            )
        is_scaled_down = given.get("backbone.name") == SMALL_CNN or str(given.get("backbone.frozen")).lower() == "true"
        if self.is_built_in and is_scaled_down:
            stated["backbone.train_from"] = None  # it names a layer of the paper's network, and asks for training
        if given.keys() & {"select", "patience"} and stated.get("fewest_val_images") == FEWEST_VAL_IMAGES:
            del stated["fewest_val_images"]  # a run's config.yaml states this default, which would discard them
        has_chosen_head_rate = "method.head_lr" in (
            given if self.is_built_in or "head_fit" in stated else stated | given
        )
        if has_chosen_head_rate or asks_for_steps([key for key, value in given.items() if value is not None]):
            stated["head_fit"] = "steps"  # also where a run's config.yaml states `solved`, which would discard them
        if not (start := {**stated, **given}.get("init_from")):
            return build_config(self.defaults, stated, given)
        start = find_run(start)
        inherited = _inherited_settings(start)
        if {**stated, **given}.get("backbone.train_from"):
            inherited["backbone.frozen"] = False
        if self.is_built_in and "head_fit" not in self.defaults and _has_solved_heads(start, stated["method.name"]):
            stated = _to_continue_solved_heads(inherited | stated, given)
        # The path is made absolute, because workers have another working directory.
        return build_config(self.defaults, inherited, stated, given, {"init_from": str(to_location(start))})


def _has_solved_heads(start: PathLike, method: str) -> bool:
    """Return whether `start` is a run of this `method` whose heads were solved, and perhaps fine-tuned afterwards."""
    config = read_card(start).config if to_location(start).is_dir() else None
    return config is not None and (config.method.name, config.head_fit) == (method, "solved")


def _to_continue_solved_heads(stated: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `stated` keys for a run that starts from solved heads, which the usual learning rates would spoil.

    On a fixed backbone they are solved again, unless the `given` keys ask for steps there.
    """
    keys = {key: value for key, value in stated.items() if key != "method.head_lr"}
    is_frozen = is_true({**stated, **given}["backbone.frozen"])
    if not is_frozen or not asks_for_steps(given.keys() - {"init_from"}):
        keys["head_fit"] = "steps" if any(key.startswith("method.head_") for key in given) else "solved"
    rates = {"optimizer.lr": LR_OF_SOLVED_HEADS, **({} if is_frozen else GENTLE_FINE_TUNING)}
    return keys if given.keys() & {"optimizer.name", "optimizer.lr"} else rates | keys


def _inherited_settings(start: PathLike) -> dict[str, Any]:
    """Return the config keys that a run inherits from the run `start`: its backbone and its view of the images."""
    if to_location(start).is_file():
        return {}
    if not to_location(start).is_dir():
        raise UserError(f"init_from: there is no run or weights file {start}.")
    config = read_card(start).config
    inherited = {"name", "pretrained", "norm", "dense", "frozen", "parts"}
    backbone = config.backbone.model_dump(include=inherited, exclude_none=True)
    view = config.model_dump(include={"image_size", "augment", "crop_fraction"})
    if config.crop_fraction == centre_crop_fraction(config.augment):
        view["crop_fraction"] = "centre"  # so that it changes if `augment` does
    return flatten({"backbone": backbone, **view})


def _layers(recipe: RecipeLike) -> list[Mapping[str, Any]]:
    """Return a recipe's dicts of settings, of which later ones win. A paper's recipe starts with its `_common.yaml`."""
    if isinstance(recipe, Mapping):
        return [upgrade_recipe(recipe)]
    if recipe in recipe_names():
        path = BUILT_IN / f"{recipe}.yaml"
        paths = [*path.parent.glob("_common.yaml"), path]
    elif recipe in plugin_names("method"):
        return [{"method": {"name": recipe}}]
    elif (path := local_path(recipe, follow_links=False)).is_file():
        paths = [path]
    elif path.suffix in (".yaml", ".yml"):
        raise UserError(f"There is no recipe file {recipe}.")
    else:
        raise unknown_name_error("method", str(recipe), recipe_names(), noun="recipe")
    layers = [parse_yaml(path.read_bytes(), str(recipe)) for path in paths]
    if not isinstance(layers[-1], dict):
        raise UserError(f"{recipe} must hold config keys with their values, such as `epochs: 10`.")
    if "format_version" in layers[-1]:
        check_format_version(paths[-1], layers[-1], CONFIG_VERSION)
    return [*layers[:-1], upgrade_recipe(layers[-1])]
