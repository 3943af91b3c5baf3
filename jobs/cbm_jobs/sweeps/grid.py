"""Reads a grid, built in or from the user's file, and applies overrides to it."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import BeforeValidator, Field, PositiveInt, TypeAdapter, ValidationError

from cbm_core.config import RunConfig, Seed, flatten
from cbm_core.config_parsing import SECTIONS, parse_yaml
from cbm_core.errors import UserError, suggest
from cbm_core.plugins.registry import plugin_names
from cbm_core.schema import Record
from cbm_core.storage.files import PathLike, local_path
from cbm_jobs.runs.recipe_files import recipe_names

BUILT_IN_GRIDS = Path(__file__).parents[1] / "grids"
MAX_TRIALS = 10_000
T = TypeVar("T")
Settings = dict[str, Any]  # config values by their dotted keys
GridAxes = dict[str, list[Settings]]  # for each axis, the settings that each of its values stands for
GridLike = PathLike | Mapping[str, Any]  # a built-in grid, a YAML file, or such a file's keys


def _list_seeds(seeds: Any) -> Any:
    """Turn a number of seeds into a range, and refuse a list that repeats a seed."""
    if isinstance(seeds, list | tuple | range):
        if len(set(map(str, seeds))) < len(seeds):
            raise ValueError("a seed is given twice")
        return seeds
    if not (str(seeds).isdecimal() and 0 < int(seeds) <= MAX_TRIALS):
        raise ValueError("give their number, such as 3, or a list, such as [0,1,2]")
    return range(int(seeds))


Seeds = Annotated[tuple[Seed, ...], Field(min_length=1), BeforeValidator(_list_seeds)]


class AshaOptions(Record):
    """The options of asynchronous successive halving (Li et al. 2020), which stops poor trials early.

    Trials are judged at fixed epochs, called rungs. A trial goes on only if its best val score is among the best
    1/`reduction` of the trials that reached the rung before it. So the order of the trials affects which ones stop.
    Trials compete only within a recipe, and a stage that trials share is never stopped.
    """

    grace_epochs: PositiveInt | None = None  # the first rung. By default, a tenth of the epochs
    reduction: int = Field(default=3, ge=2)  # also the ratio between the epochs of one rung and the next


class Grid(Record):
    """The checked contents of a grid file."""

    recipe: Annotated[tuple[str, ...], Field(min_length=1)]  # each recipe is trained at every point
    set: Settings = Field(default_factory=dict)  # config keys for all trials
    grid: GridAxes = Field(default_factory=dict)  # every combination of the axes' values is a point
    seeds: Seeds | None = None  # by default, the recipe's seed
    metric: str | None = None  # the val metric that chooses. By default, the one that chooses the kept epoch
    asha: AshaOptions | None = None
    verdict: bool = False  # also choose between the recipes, train a control, and say whether they beat the baseline


def grid_names() -> list[str]:
    """Return the names of the built-in grids."""
    return sorted(path.stem for path in BUILT_IN_GRIDS.glob("*.yaml"))


def load_grid(grid: GridLike, overrides: Mapping[str, Any]) -> Grid:
    """Read a grid, apply the overrides, and check the result.

    Args:
        grid: The name of a built-in grid, a YAML file, or a dict with such a file's keys.
        overrides: `recipe`, `seeds`, `metric`, `verdict` and `asha` replace the file's values. `grid.KEY` adds or
            replaces an axis. Any other key is set for all trials, and no longer varies.

    Raises:
        UserError: If the grid or an override has a mistake.
    """
    source = "The grid" if isinstance(grid, Mapping) else str(grid)  # for messages
    document = dict(grid) if isinstance(grid, Mapping) else _read_grid_file(grid)
    _refuse_unknown_keys(document, source)
    fixed = flatten(_read_section(document, "set"))
    axes = {axis: _parse_axis(axis, values) for axis, values in flatten(_read_section(document, "grid")).items()}
    for key in fixed:
        if axis := _axis_that_sets(key, axes):
            raise UserError(f"{source} has {key} under set:, and varies it under grid: {axis}. Keep one of them.")

    for key, value in flatten(overrides).items():
        _apply_override(key, value, document, fixed, axes)
    _move_seed_to_seeds(document, fixed, axes, flatten(overrides))

    recipes = _read_recipes(document, source)
    if "recipe" not in overrides:
        recipes = [name if name in recipe_names() else _recipe_beside(Path(source), name) for name in recipes]
    if _is_true(document.get("asha")):
        document["asha"] = {}
    elif str(document.get("asha")).lower() == "false":
        document["asha"] = None
    fixed = {key: os.fspath(value) if isinstance(value, os.PathLike) else value for key, value in fixed.items()}
    return _validate(Grid, {**document, "recipe": recipes, "set": fixed, "grid": axes})


def parse_seeds(seeds: Any) -> tuple[int, ...]:
    """Return the seeds that a list or a number stands for: 3 means 0, 1 and 2."""
    return _validate(dict[str, Seeds], {"seeds": seeds})["seeds"]


def grid_document(grid: Grid) -> dict[str, Any]:
    """Return the contents of a grid file that gives the same trials as `grid`, from any working directory."""

    def as_written(axis: str, settings: Settings) -> Any:
        if axis in settings:
            return settings[axis]
        return {key.removeprefix(f"{axis}."): value for key, value in settings.items()}

    axes = {axis: [as_written(axis, settings) for settings in values] for axis, values in grid.grid.items()}
    known_names = (*recipe_names(), *plugin_names("method"))
    recipes = [name if name in known_names else str(local_path(name)) for name in grid.recipe]
    document = grid.model_dump(mode="json", exclude_none=True, exclude=set() if grid.verdict else {"verdict"})
    return {**document, "recipe": recipes, "set": grid.set, "grid": axes}


def drop_repeats(values: Sequence[Settings]) -> list[Settings]:
    """Return an axis's `values` in their order, with each one only once."""
    return [value for position, value in enumerate(values) if value not in values[:position]]


def _validate(expected_type: type[T], document: Mapping[str, Any]) -> T:
    """Convert `document` to `expected_type`, or raise a `UserError` with a line for each problem."""
    try:
        return TypeAdapter(expected_type).validate_python(document)
    except ValidationError as error:
        problems = [f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}." for problem in error.errors()]
        raise UserError("\n".join(problems).replace("Value error, ", "")) from None


def _is_true(value: object) -> bool:
    """Return whether `value` is True, or that word as the command line gives it."""
    return str(value).lower() == "true"


def _read_grid_file(grid: PathLike) -> dict[str, Any]:
    path = BUILT_IN_GRIDS / f"{grid}.yaml" if grid in grid_names() else local_path(grid, follow_links=False)
    if not path.is_file():
        if path.suffix in (".yaml", ".yml"):
            raise UserError(f"There is no grid file {grid}.")
        raise UserError(f"Unknown grid {str(grid)!r}. {suggest(str(grid), grid_names())}")
    document = parse_yaml(path.read_bytes(), str(grid))
    if not isinstance(document, dict):
        raise UserError(f"{grid} must hold a recipe: and a grid: of config keys with their lists of values.")
    return document


def _refuse_unknown_keys(document: Mapping[str, Any], source: str) -> None:
    for key in map(str, document.keys() - Grid.model_fields.keys()):
        is_config_key = key != "seed" and key.partition(".")[0] in RunConfig.model_fields
        hint = "Config keys go under set: or grid:." if is_config_key else suggest(key, Grid.model_fields)
        raise UserError(f"{source} has the unknown key {key!r}. {hint}")


def _read_section(document: Mapping[str, Any], name: str) -> Mapping[str, Any]:
    """Return the config keys under the grid file's `set` or `grid`."""
    section = document.get(name) or {}
    if not isinstance(section, Mapping):
        raise UserError(f"{name}: must hold config keys, one on each indented line, with no dash before them.")
    return section


def _read_recipes(document: Mapping[str, Any], source: str) -> list[str]:
    """Return the grid's one or more recipes as a list."""
    given = document.get("recipe")
    recipes = list(given) if isinstance(given, list | tuple) else [given]
    if any(isinstance(recipe, Mapping) for recipe in recipes):
        raise UserError("A grid's recipe is a name or a file. Config keys go under set:.")
    if not any(recipes):
        raise UserError(f"{source} names no recipe. Add a line such as `recipe: joint`.")
    return [str(recipe) for recipe in recipes if recipe]


def _parse_axis(axis: str, values: Any) -> list[Settings]:
    """Return the settings that each of an axis's values stands for.

    A value that is a mapping sets several keys at once. If the axis is named after a section of the config, such as
    `schedule`, those keys lie in that section.
    """
    if not isinstance(values, list | tuple) or not values:
        raise UserError(f"grid: {axis} needs a list of values, such as [1, 2]. A key with one value goes under set:.")
    are_mappings = [isinstance(value, Mapping) for value in values]
    if any(are_mappings) and not all(are_mappings):
        raise UserError(f"grid: {axis} mixes single values with mappings. Make all of them one or the other.")
    return [flatten(value if all(are_mappings) and axis not in SECTIONS else {axis: value}) for value in values]


def _apply_override(key: str, value: Any, document: dict[str, Any], fixed: Settings, axes: GridAxes) -> None:
    """Apply one override, in place: to the grid file's `document`, to the `fixed` config keys, or to the `axes`."""
    section, _, inner_key = key.partition(".")
    if section == "asha" and (inner_key or _is_true(value)):  # asha=true keeps the options of the file
        options = dict(document["asha"]) if isinstance(document.get("asha"), dict) else {}
        if inner_key:
            options[inner_key] = value
        document["asha"] = options
    elif key in ("seeds", "metric", "recipe", "verdict", "asha"):
        document[key] = value
    elif section == "grid" and inner_key:
        _stop_varying(inner_key, axes)
        fixed.pop(inner_key, None)
        axes[inner_key] = _parse_axis(inner_key, value)
    elif isinstance(value, list) and key in axes and not isinstance(axes[key][0][key], list):
        raise UserError(f"To vary {key} over other values, write grid.{key}=[...]. Without grid., it takes one.")
    else:
        _stop_varying(key, axes)
        fixed[key] = value


def _axis_that_sets(key: str, axes: GridAxes) -> str | None:
    return next((axis for axis, values in axes.items() if any(key in value for value in values)), None)


def _stop_varying(key: str, axes: GridAxes) -> None:
    """Remove `key` from its axis, in place.

    The axis's other keys still vary. The exception is a key such as `schedule.name`: the others are its options, so
    the whole axis goes.
    """
    if (axis := _axis_that_sets(key, axes)) is None:
        return
    remaining = [{other: value for other, value in settings.items() if other != key} for settings in axes[axis]]
    if key == f"{axis}.name" or not any(remaining):
        del axes[axis]
    else:
        axes[axis] = drop_repeats(remaining)


def _move_seed_to_seeds(document: dict[str, Any], fixed: Settings, axes: GridAxes, overrides: Settings) -> None:
    """Move the config key `seed`, whether fixed or an axis, to the document's `seeds`, in place.

    Results are averaged over seeds. As an axis, a seed would be chosen like any other setting.
    """
    seeds = [settings.get("seed") for settings in axes.pop("seed", [])]
    if not seeds and "seed" in fixed:
        seeds = [fixed.pop("seed")]
    if _axis_that_sets("seed", axes):
        raise UserError("seed cannot vary together with other keys. List the seeds under seeds:.")
    if not seeds:
        return
    # An override of either key replaces the other key in the file. Both keys in one place are a mistake.
    overrides_seed = "seed" in overrides or "grid.seed" in overrides
    overrides_seeds = "seeds" in overrides
    if "seeds" in document and overrides_seed == overrides_seeds:
        raise UserError("Both seed and seeds are given. Keep seeds.")
    if not overrides_seeds:
        document["seeds"] = seeds


def _recipe_beside(grid_file: Path, recipe: str) -> str:
    """Return the path of a recipe's file, taken relative to `grid_file`. Any other name is returned as it is."""
    path = grid_file.expanduser().parent / Path(recipe).expanduser()
    return str(path) if path.suffix in (".yaml", ".yml") or path.is_file() else recipe
