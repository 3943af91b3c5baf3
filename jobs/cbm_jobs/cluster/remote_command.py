"""A `cbm` command that is to run elsewhere: checked here, with the files that must travel along."""

import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib.util import decode_source
from pathlib import Path
from typing import Any

import yaml

from cbm_core.errors import UserError
from cbm_core.machine import BRIEF_SPINNING
from cbm_core.plugins.loading import is_file_name
from cbm_core.plugins.registry import names_of
from cbm_core.saved.run_address import is_mlflow_address
from cbm_core.storage.files import listed, locate
from cbm_jobs.common.command_line import CommandLine, load_plugins
from cbm_jobs.common.commands import find_command

ONLY_HERE = ("ui", "serve", "submit", "jobs", "k8s")
UNREAD = {"init_from": None}  # when a config is checked here, since only the cluster may be able to read that run
JOB_ENVIRONMENT = {
    "PYTHONUNBUFFERED": "1",
    "RAY_JOB_STOP_WAIT_TIME_S": "60",  # Ray's own 3 s are too few for a checkpoint
    **BRIEF_SPINNING,  # for the workers, which do not start through `cbm`
}


@dataclass
class RemoteCommand:
    words: list[str]
    options: dict[str, Any]  # by the names of the command's parameters, with their defaults
    read: list[str] = field(default_factory=list)  # paths, and no URLs
    written: list[str] = field(default_factory=list)
    files: dict[str, str] = field(default_factory=dict)  # recipes, grids and plug-ins, by name
    modules: list[str] = field(default_factory=list)  # plug-ins that are named as modules

    @property
    def entrypoint(self) -> str:
        return shlex.join(["python", "-m", "cbm_jobs", *self.words])

    def check_counts(self) -> None:
        """The job would refuse these too, but only once a cluster had started for it."""
        found, rest = find_command(self.words)
        options = CommandLine(found).parse(rest)
        for name, least in {
            "workers": 1,
            "cpus_per_worker": 1,
            "parallel": 1,
            "min_workers": 1,
            "max_restarts": 0,
        }.items():
            if options.get(name) is not None and options[name] < least:
                raise UserError(f"--{name.replace('_', '-')} must be at least {least}, not {options[name]}.")
        if (options.get("min_workers") or 1) > options.get("workers", 1):
            raise UserError(f"--min-workers is {options['min_workers']}, and there are {options['workers']} workers.")

    def gives(self, flag: str) -> bool:
        return any(word.partition("=")[0] == flag for word in self.words)


def remote_command(words: Sequence[str], folder: str) -> RemoteCommand:
    """`folder` is where the job will find the files."""
    words = list(map(str, words))
    words = words[1:] if words[:1] == ["cbm"] else words
    if any(re.search(r"://[^/\s]*@", word) for word in words):
        raise UserError("A URL in the command holds a password, which anyone who lists the jobs could read.")
    if not words or words[0] in ONLY_HERE:
        raise UserError("After --, give a command of `cbm` that can run on a cluster, such as train or sweep.")
    found, rest = find_command(words)
    command_line = CommandLine(found)
    options = command_line.parse(rest)
    load_plugins(options.get("plugins") or ())
    command = RemoteCommand(words, options)
    for name, parameter in command_line.parameters.items():
        if options[name] in (None, parameter.default):
            continue
        if name == "models":  # timm's names, or runs
            runs = [model for model in options[name] if Path(model).expanduser().is_dir() or model.startswith("/")]
            command.read += _cluster_paths(runs)
        elif parameter.shown.path == "read":
            command.read += _cluster_paths(listed(options[name]))
        elif parameter.shown.path == "written":
            command.written += _cluster_paths(listed(options[name]))
    starts = [word.partition("=")[2] for word in options.get("overrides") or () if word.startswith("init_from=")]
    command.read += _cluster_paths([start for start in starts if start != "null"])
    _take_plugins_along(command, folder)
    if words[0] == "train":
        _take_recipe_along(command, folder)
    elif words[0] == "sweep":
        _take_grid_along(command, folder)
    return command


def _cluster_paths(locations: Sequence[str]) -> list[str]:
    paths = [path for path in locations if not is_mlflow_address(path) and isinstance(locate(path), Path)]
    for path in (path for path in paths if not Path(path).is_absolute()):
        raise UserError(
            f"{path} is relative to a folder on this machine, which the cluster cannot see. "
            "Use an s3:// or gs:// URL, or the full path of a folder that all its nodes mount."
        )
    return paths


def _take_plugins_along(command: RemoteCommand, folder: str) -> None:
    for plugin in dict.fromkeys(command.options.get("plugins") or ()):
        if not is_file_name(plugin):
            command.modules.append(plugin)
            continue
        path = Path(plugin).expanduser()
        if (name := f"{re.sub(r'[^A-Za-z0-9_.-]', '_', path.stem)}.py") in command.files:
            raise UserError(f"Two plug-ins are in files named {name}. Rename one.")
        command.files[name] = decode_source(path.read_bytes())
        spellings = {plugin: f"{folder}/{name}", f"--plugin={plugin}": f"--plugin={folder}/{name}"}
        command.words = [spellings.get(word, word) for word in command.words]


def _take_recipe_along(command: RemoteCommand, folder: str) -> None:
    from cbm_core.config_parsing import parse_overrides
    from cbm_jobs.runs.recipe_files import load_config

    load_config(recipe := command.options["recipe"], {**parse_overrides(command.options["overrides"] or ()), **UNREAD})
    command.words[command.words.index(recipe, 1)] = _packed_recipe(command, recipe, folder)


def _take_grid_along(command: RemoteCommand, folder: str) -> None:
    """It travels with its overrides applied, since those can name recipes too."""
    from cbm_core.config_parsing import parse_overrides
    from cbm_jobs.runs.recipe_files import recipe_names
    from cbm_jobs.sweeps.grid import grid_document, grid_names, load_grid
    from cbm_jobs.sweeps.trials import expand

    name, overrides = command.options["grid"], command.options["overrides"] or ()
    expand(load_grid(name, {**parse_overrides(overrides), **UNREAD}))
    grid = load_grid(name, parse_overrides(overrides))
    if name in grid_names() and set(grid.recipe) <= {*recipe_names(), *names_of("method")}:
        return
    recipes = [_packed_recipe(command, recipe, folder=".") for recipe in grid.recipe]
    command.files["grid.yml"] = yaml.safe_dump({**grid_document(grid), "recipe": recipes}, sort_keys=False)
    command.words[command.words.index(name, 1)] = f"{folder}/grid.yml"
    command.words = [word for word in command.words if word not in overrides]


def _packed_recipe(command: RemoteCommand, recipe: str, folder: str) -> str:
    from cbm_jobs.runs.recipe_files import Recipe

    if (found := Recipe(recipe)).is_built_in:
        return recipe
    name = f"{re.sub(r'[^A-Za-z0-9_.-]', '_', found.name)}.yaml"
    command.files[name] = yaml.safe_dump(found.layers[-1], sort_keys=False)
    return f"{folder}/{name}"
