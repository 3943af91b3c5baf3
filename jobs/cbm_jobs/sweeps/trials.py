"""The trials of a grid: each point, for each recipe and seed."""

import itertools
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from cbm_core.config import OPERATIONAL_KEYS, RunConfig, flatten
from cbm_core.errors import UserError
from cbm_core.storage.files import digest
from cbm_jobs.comparisons.labels import as_text, short_names
from cbm_jobs.runs.recipe_files import Recipe
from cbm_jobs.sweeps.grid import MOST_TRIALS, Grid, Settings

LONGEST_NAME = 120
RETRAINED = " retrained"


@dataclass(frozen=True)
class Trial:
    recipe: str  # the best is chosen among the trials of one recipe
    label: str  # the same for all seeds
    point: dict[str, str]  # its value on each axis
    config: RunConfig

    @property
    def name(self) -> str:
        """Of its folder and its MLflow run."""
        plain = self.label.replace(" ", ",").replace(self.recipe, self.recipe.replace("/", "-"), 1)
        safe = re.sub(r"[^A-Za-z0-9_.,=+-]|^[.-]", "_", plain)[:LONGEST_NAME]
        return f"{safe}{'' if safe == plain else '-' + digest(self.label)[:6]},seed={self.config.seed}"

    def shuffled(self) -> "Trial":
        privileged = self.config.privileged.model_copy(update={"control": "shuffle"})
        return replace(
            self, label=f"{self.label} shuffled", config=self.config.model_copy(update={"privileged": privileged})
        )

    def retrained(self) -> "Trial":
        config = self.config.model_copy(update={"retrain": True})
        return replace(self, label=self.label + RETRAINED, config=config)


@dataclass(frozen=True)
class Expansion:
    trials: list[Trial]
    retrains: frozenset[str]  # the recipes whose best point is trained again, with val


def expand(grid: Grid, defaults: Settings | None = None) -> Expansion:
    recipes = [Recipe(name, defaults) for name in grid.recipe]
    if len({recipe.name for recipe in recipes}) < len(recipes):
        raise UserError("Two of the recipes have the same name, so their results could not be told apart.")
    if (count := math.prod(map(len, [recipes, grid.seeds or [0], *grid.grid.values()]))) > MOST_TRIALS:
        raise UserError(f"The grid has {count:,} trials, and the limit is {MOST_TRIALS:,}.")
    varied = [key for values in grid.grid.values() for key in _keys(values)]
    for key in varied:
        if key in OPERATIONAL_KEYS:
            raise UserError(f"{key} changes no result, so there is nothing to choose. Put it under set:.")
        if varied.count(key) > 1:
            raise UserError(f"Two axes of the grid set {key}.")

    trials, retrains = [], set()
    for recipe, unused in zip(recipes, unused_keys(recipes, grid.set, varied), strict=True):
        points = _points(recipe, grid, unused)
        if len(points) > 1 and all(point.config.retrain for point in points):
            retrains.add(recipe.name)
            points = [replace(point, config=point.config.model_copy(update={"retrain": False})) for point in points]
        trials += points
    return Expansion(with_seeds(trials, grid.seeds), frozenset(retrains))


def with_seeds(points: Sequence[Trial], seeds: Sequence[int] | None) -> list[Trial]:
    """Seed by seed, so that a whole comparison is there early."""
    if seeds is None:
        return list(points)
    return [replace(point, config=point.config.model_copy(update={"seed": s})) for s in seeds for point in points]


def unused_keys(recipes: Sequence[Recipe], fixed: Settings, varied: Sequence[str] = ()) -> list[set[str]]:
    """A method's own key applies to the recipes that have it. If none has, it stays, to be reported."""
    keys = {key for key in (*fixed, *varied) if key.startswith("method.")}
    if len(recipes) == 1 or "method.name" in keys:
        return [set() for _ in recipes]
    known = [flatten(recipe.config({}).model_dump(include={"method"})).keys() for recipe in recipes]
    return [keys.intersection(itertools.chain(*known)) - own for own in known]


def without(settings: Settings, keys: Iterable[str]) -> Settings:
    return {key: value for key, value in settings.items() if key not in keys}


def _points(recipe: Recipe, grid: Grid, unused: set[str]) -> list[Trial]:
    axes = {}
    for axis, values in grid.grid.items():
        kept = [without(value, unused) for value in values]
        if any(kept):
            axes[axis] = values if kept == values else [v for n, v in enumerate(kept) if v not in kept[:n]]
    names, keys = short_names(list(grid.grid)), {axis: _keys(values) for axis, values in axes.items()}
    points: dict[str, Trial] = {}
    for choice in itertools.product(*axes.values()):
        config = recipe.config({**without(grid.set, unused), **{k: v for value in choice for k, v in value.items()}})
        point = {axis: _value_text(config.identity(), keys[axis]) for axis in axes}
        label = " ".join([recipe.name, *(f"{names[axis]}={text}" for axis, text in point.items())])
        if label in points:
            raise UserError(f"The grid gives {label} twice. Remove the repeated value.")
        points[label] = Trial(recipe.name, label, point, config)
    return list(points.values())


def _keys(values: Sequence[Settings]) -> list[str]:
    return list(dict.fromkeys(key for value in values for key in value))


def _value_text(identity: Mapping[str, Any], keys: Sequence[str]) -> str:
    values = [identity.get(key) for key in keys]
    return "-".join(as_text(value) for value in values if value not in (None, [])) or as_text(values[0])
