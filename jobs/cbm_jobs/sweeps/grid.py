"""A grid, built in or the user's own, with the overrides applied to it."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import BeforeValidator, Field, PositiveInt, TypeAdapter, ValidationError

from cbm_core.config import RunConfig, Seed, flatten
from cbm_core.config_parsing import SECTIONS, parse_yaml
from cbm_core.errors import UserError, suggest
from cbm_core.plugins.registry import names_of
from cbm_core.schema import Record
from cbm_core.storage.files import PathLike, local_path
from cbm_jobs.runs.recipe_files import recipe_names

BUILT_IN = Path(__file__).parents[1] / "grids"
T = TypeVar("T")
MOST_TRIALS = 10_000
Settings = dict[str, Any]  # config keys, dotted
GridLike = PathLike | Mapping[str, Any]  # a built-in grid, a YAML file, or such a file's keys


def _counted(seeds: Any) -> Any:
    if isinstance(seeds, list | tuple | range):
        if len(set(map(str, seeds))) < len(seeds):
            raise ValueError("a seed is given twice")
        return seeds
    if not (str(seeds).isdecimal() and 0 < int(seeds) <= MOST_TRIALS):
        raise ValueError("give their number, such as 3, or a list, such as [0,1,2]")
    return range(int(seeds))


Seeds = Annotated[tuple[Seed, ...], Field(min_length=1), BeforeValidator(_counted)]


class Asha(Record):
    grace_epochs: PositiveInt | None = None  # by default, a tenth of the epochs
    reduction: int = Field(default=3, ge=2)


class Grid(Record):
    recipe: Annotated[tuple[str, ...], Field(min_length=1)]
    set: Settings = Field(default_factory=dict)
    grid: dict[str, list[Settings]] = Field(default_factory=dict)  # each axis, with what each of its values sets
    seeds: Seeds | None = None  # by default, the recipe's own
    metric: str | None = None
    asha: Asha | None = None
    verdict: bool = False  # choose between the recipes, add a control, and say whether they helped


def grid_names() -> list[str]:
    return sorted(path.stem for path in BUILT_IN.glob("*.yaml"))


def load_grid(grid: GridLike, overrides: Mapping[str, Any]) -> Grid:
    """An override sets a key of the grid's file, or else a config key for all trials, in place of any axis."""
    document = _read(grid)
    grid = "The grid" if isinstance(grid, Mapping) else grid
    fixed = flatten(_section(document, "set"))
    axes = {axis: _values(axis, values) for axis, values in flatten(_section(document, "grid")).items()}
    for key in fixed:
        if axis := _axis_of(key, axes):
            raise UserError(f"{grid} has {key} under set:, and varies it under grid: {axis}. Keep one of them.")
    asha = document.get("asha")

    for key, value in flatten(overrides).items():
        section, _, inner = key.partition(".")
        if key in ("seeds", "metric", "recipe", "verdict"):
            document[key] = value
        elif section == "asha" and (inner or _is_true(value)):  # asha=true keeps the file's own options
            asha = {**(asha if isinstance(asha, dict) else {}), **({inner: value} if inner else {})}
        elif key == "asha":
            asha = value
        elif section == "grid" and inner:
            _take_out(inner, axes)
            fixed.pop(inner, None)
            axes[inner] = _values(inner, value)
        elif isinstance(value, list) and key in axes and not isinstance(axes[key][0][key], list):
            raise UserError(f"To vary {key} over other values, write grid.{key}=[...]. Without grid., it takes one.")
        else:
            _take_out(key, axes)
            fixed[key] = value

    _move_seeds(document, fixed, axes, flatten(overrides))
    recipes = document.get("recipe")
    if any(isinstance(recipe, Mapping) for recipe in (recipes if isinstance(recipes, list | tuple) else [recipes])):
        raise UserError("A grid's recipe is a name or a file. Config keys go under set:.")
    recipes = [str(recipe) for recipe in (recipes if isinstance(recipes, list | tuple) else [recipes]) if recipe]
    if not recipes:
        raise UserError(f"{grid} names no recipe. Add a line such as `recipe: joint`.")
    if "recipe" not in overrides:
        recipes = [name if name in recipe_names() else _beside(Path(str(grid)), name) for name in recipes]
    asha = {} if _is_true(asha) else None if str(asha).lower() == "false" else asha
    fixed = {key: os.fspath(value) if isinstance(value, os.PathLike) else value for key, value in fixed.items()}
    return _checked(Grid, {**document, "recipe": recipes, "set": fixed, "grid": axes, "asha": asha})


def parse_seeds(seeds: Any) -> tuple[int, ...]:
    return _checked(dict[str, Seeds], {"seeds": seeds})["seeds"]


def grid_document(grid: Grid) -> dict[str, Any]:
    """A grid file that gives the same trials, from any folder."""
    axes = {
        axis: [
            value[axis] if axis in value else {key.removeprefix(f"{axis}."): each for key, each in value.items()}
            for value in values
        ]
        for axis, values in grid.grid.items()
    }
    recipes = [
        name if name in (*recipe_names(), *names_of("method")) else str(local_path(name)) for name in grid.recipe
    ]
    keys = grid.model_dump(mode="json", exclude_none=True, exclude=set() if grid.verdict else {"verdict"})
    return {**keys, "recipe": recipes, "set": grid.set, "grid": axes}


def _checked(kind: type[T], document: Mapping[str, Any]) -> T:
    try:
        return TypeAdapter(kind).validate_python(document)
    except ValidationError as error:
        problems = [f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}." for problem in error.errors()]
        raise UserError("\n".join(problems).replace("Value error, ", "")) from None


def _is_true(value: object) -> bool:
    return str(value).lower() == "true"


def _read(grid: GridLike) -> dict[str, Any]:
    document, name = (dict(grid), "The grid") if isinstance(grid, Mapping) else (_read_file(grid), grid)
    for key in map(str, document.keys() - Grid.model_fields.keys()):
        is_config = key != "seed" and key.partition(".")[0] in RunConfig.model_fields
        hint = "Config keys go under set: or grid:." if is_config else suggest(key, Grid.model_fields)
        raise UserError(f"{name} has the unknown key {key!r}. {hint}")
    return document


def _read_file(grid: PathLike) -> dict[str, Any]:
    path = BUILT_IN / f"{grid}.yaml" if grid in grid_names() else local_path(grid, follow_links=False)
    if not path.is_file():
        if path.suffix in (".yaml", ".yml"):
            raise UserError(f"There is no grid file {grid}.")
        raise UserError(f"Unknown grid {str(grid)!r}. {suggest(str(grid), grid_names())}")
    document = parse_yaml(path.read_bytes(), str(grid))
    if not isinstance(document, dict):
        raise UserError(f"{grid} must hold a recipe: and a grid: of config keys with their lists of values.")
    return document


def _section(document: Mapping[str, Any], name: str) -> Mapping[str, Any]:
    section = document.get(name) or {}
    if not isinstance(section, Mapping):
        raise UserError(f"{name}: must hold config keys, one on each indented line, with no dash before them.")
    return section


def _values(axis: str, values: Any) -> list[Settings]:
    """A mapping sets several keys at once. Those of an axis that is named after a section lie in that section."""
    if not isinstance(values, list | tuple) or not values:
        raise UserError(f"grid: {axis} needs a list of values, such as [1, 2]. A key with one value goes under set:.")
    are_mappings = [isinstance(value, Mapping) for value in values]
    if any(are_mappings) and not all(are_mappings):
        raise UserError(f"grid: {axis} mixes single values with mappings. Make all of them one or the other.")
    return [flatten(value if all(are_mappings) and axis not in SECTIONS else {axis: value}) for value in values]


def _axis_of(key: str, axes: Mapping[str, list[Settings]]) -> str | None:
    return next((axis for axis, values in axes.items() if any(key in value for value in values)), None)


def _take_out(key: str, axes: dict[str, list[Settings]]) -> None:
    """Keys that varied together with it go on varying, unless it names the kind of thing that they are options of."""
    if (axis := _axis_of(key, axes)) is None:
        return
    rest = [{other: each for other, each in value.items() if other != key} for value in axes[axis]]
    if key == f"{axis}.name" or not any(rest):
        del axes[axis]
    else:
        axes[axis] = [value for number, value in enumerate(rest) if value not in rest[:number]]


def _move_seeds(
    document: dict[str, Any], fixed: Settings, axes: dict[str, list[Settings]], overrides: Mapping[str, Any]
) -> None:
    """Seeds are averaged over and never chosen between, however they are written."""
    seeds = [value.get("seed") for value in axes.pop("seed", [])] or ([fixed.pop("seed")] if "seed" in fixed else [])
    if _axis_of("seed", axes):
        raise UserError("seed cannot vary together with other keys. List the seeds under seeds:.")
    is_overridden = {"seed", "grid.seed"} & overrides.keys()
    if seeds and (("seeds" in overrides) if is_overridden else ("seeds" in document and "seeds" not in overrides)):
        raise UserError("Both seed and seeds are given. Keep seeds.")
    if seeds and "seeds" not in overrides:
        document["seeds"] = seeds


def _beside(grid: Path, recipe: str) -> str:
    path = grid.expanduser().parent / Path(recipe).expanduser()
    return str(path) if path.suffix in (".yaml", ".yml") or path.is_file() else recipe
