"""Expands a grid into its trials: one for each recipe, point and seed."""

import itertools
import math
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from cbm_core.config import OPERATIONAL_KEYS, RunConfig, flatten
from cbm_core.errors import UserError
from cbm_core.storage.files import json_digest
from cbm_jobs.comparisons.setting_names import format_setting, short_key_names
from cbm_jobs.runs.recipe_files import Recipe
from cbm_jobs.sweeps.grid import MAX_TRIALS, Grid, Settings, drop_repeats

MAX_NAME_LENGTH = 120


@dataclass(frozen=True)
class Trial:
    """One training run of a sweep."""

    recipe: str  # the best point is chosen among the trials of one recipe
    label: str  # names the point, such as "joint lr=0.01". It is the same for all seeds
    point: dict[str, str]  # its value on each axis, as text
    config: RunConfig
    retrained_from: str | None = None  # the label of the point that this trial repeats on train and val

    @property
    def name(self) -> str:
        """The name of the trial's folder and MLflow run. If the label had to be changed, a hash keeps it unique."""
        plain = self.label.replace(" ", ",").replace(self.recipe, self.recipe.replace("/", "-"), 1)
        safe = re.sub(r"[^A-Za-z0-9_.,=+-]|^[.-]", "_", plain)[:MAX_NAME_LENGTH]
        if safe != plain:
            safe += f"-{json_digest(self.label)[:6]}"
        return f"{safe},seed={self.config.seed}"

    @property
    def is_control(self) -> bool:
        """Whether the trial's privileged information is spoilt on purpose, to measure what it is worth."""
        return self.config.privileged.control != "none"

    def as_shuffled_control(self) -> "Trial":
        """Return the same trial with its privileged information shuffled."""
        privileged = self.config.privileged.model_copy(update={"control": "shuffle"})
        config = self.config.model_copy(update={"privileged": privileged})
        return Trial(self.recipe, f"{self.label} shuffled", self.point, config)

    def as_retrained(self) -> "Trial":
        """Return the same trial, to be trained on both train and val."""
        config = self.config.model_copy(update={"retrain": True})
        return Trial(self.recipe, f"{self.label} retrained", self.point, config, retrained_from=self.label)


PointTrials = list[Trial]  # the trials of one point: one for each seed


@dataclass(frozen=True)
class ExpandedGrid:
    """The trials of a grid."""

    trials: list[Trial]
    retrains: frozenset[str]  # the recipes whose best point is trained again, on train and val


def expand_grid(grid: Grid, defaults: Settings | None = None) -> ExpandedGrid:
    """Return the trials of `grid`. `defaults` replace the config's, so that a stored sweep resumes as it began.

    If all points of a recipe ask for `retrain`, they are trained without it, and only the best one is retrained later.

    Raises:
        UserError: If the grid is too large, or a point is repeated or is not a valid config.
    """
    recipes = [Recipe(name, defaults) for name in grid.recipe]
    if len({recipe.name for recipe in recipes}) < len(recipes):
        raise UserError("Two of the recipes have the same name, so their results could not be told apart.")
    if (count := math.prod(map(len, [recipes, grid.seeds or [0], *grid.grid.values()]))) > MAX_TRIALS:
        raise UserError(f"The grid has {count:,} trials, and the limit is {MAX_TRIALS:,}.")
    varied_keys = [key for values in grid.grid.values() for key in _keys_of_axis(values)]
    for key in varied_keys:
        if key in OPERATIONAL_KEYS:
            raise UserError(f"{key} changes no result, so there is nothing to choose. Put it under set:.")
        if varied_keys.count(key) > 1:
            raise UserError(f"Two axes of the grid set {key}.")

    trials: list[Trial] = []
    retrains = set()
    for recipe, skipped_keys in zip(recipes, keys_of_other_methods(recipes, [*grid.set, *varied_keys]), strict=True):
        points = _expand_recipe(recipe, grid, skipped_keys)
        if len(points) > 1 and all(point.config.retrain for point in points):
            retrains.add(recipe.name)
            points = [replace(point, config=point.config.model_copy(update={"retrain": False})) for point in points]
        trials += points
    return ExpandedGrid(repeat_for_seeds(trials, grid.seeds), frozenset(retrains))


def repeat_for_seeds(trials: Sequence[Trial], seeds: Sequence[int] | None) -> list[Trial]:
    """Return a copy of all `trials` for each of the `seeds`, or the trials as they are if there are no seeds.

    All trials of the first seed come first, so that a whole comparison is available early.
    """
    if seeds is None:
        return list(trials)
    return [replace(trial, config=trial.config.model_copy(update={"seed": seed})) for seed in seeds for trial in trials]


def keys_of_other_methods(recipes: Sequence[Recipe], keys: Collection[str]) -> list[set[str]]:
    """Return, for each of the `recipes`, the `method.*` keys among `keys` that only other recipes' methods have.

    A recipe skips those keys. A key that no recipe has is not skipped, so that it is reported as a mistake.
    """
    method_keys = {key for key in keys if key.startswith("method.")}
    if len(recipes) == 1 or "method.name" in method_keys:
        return [set() for _ in recipes]
    keys_by_recipe = [flatten(recipe.config({}).model_dump(include={"method"})).keys() for recipe in recipes]
    known_keys = method_keys.intersection(itertools.chain(*keys_by_recipe))
    return [known_keys - recipe_keys for recipe_keys in keys_by_recipe]


def without_keys(settings: Settings, keys: Collection[str]) -> Settings:
    """Return a copy of `settings` that lacks these `keys`."""
    return {key: value for key, value in settings.items() if key not in keys}


def _expand_recipe(recipe: Recipe, grid: Grid, skipped_keys: set[str]) -> list[Trial]:
    """Return one trial for each point of the grid, with the recipe's seed and without the `skipped_keys`."""
    axes = {}
    for axis, values in grid.grid.items():
        kept = [without_keys(value, skipped_keys) for value in values]
        if any(kept):
            axes[axis] = values if kept == values else drop_repeats(kept)
    short_names = short_key_names(list(grid.grid))
    keys_by_axis = {axis: _keys_of_axis(values) for axis, values in axes.items()}
    trials: dict[str, Trial] = {}  # by label
    for combination in itertools.product(*axes.values()):
        settings = without_keys(grid.set, skipped_keys)
        for axis_value in combination:
            settings |= axis_value
        config = recipe.config(settings)
        point = {axis: _format_axis_value(config.identity(), keys_by_axis[axis]) for axis in axes}
        label = " ".join([recipe.name, *(f"{short_names[axis]}={text}" for axis, text in point.items())])
        if label in trials:
            raise UserError(f"The grid gives {label} twice. Remove the repeated value.")
        trials[label] = Trial(recipe.name, label, point, config)
    return list(trials.values())


def _keys_of_axis(values: Sequence[Settings]) -> list[str]:
    """Return the config keys that any of an axis's values sets."""
    return list(dict.fromkeys(key for value in values for key in value))


def _format_axis_value(settings: Mapping[str, Any], keys: Sequence[str]) -> str:
    """Return the values that `settings` has for an axis's `keys` as one text, such as "step-10"."""
    values = [settings.get(key) for key in keys]
    return "-".join(format_setting(value) for value in values if value not in (None, [])) or format_setting(values[0])
