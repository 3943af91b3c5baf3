"""Checks a `cbm` command that is to run on a cluster, and collects the files that must be sent with it."""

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
from cbm_core.plugins.registry import plugin_names
from cbm_core.saved.run_address import is_mlflow_address
from cbm_core.storage.files import as_name_list, to_location
from cbm_jobs.common.command_line import CommandLine, load_plugins
from cbm_jobs.common.commands import find_command

LOCAL_COMMANDS = ("ui", "serve", "submit", "jobs", "k8s")
# Applied when a config is checked on this machine, which may be unable to read the run that `init_from` names.
WITHOUT_INIT_FROM = {"init_from": None}
SMALLEST_COUNTS = {"workers": 1, "cpus_per_worker": 1, "parallel": 1, "min_workers": 1, "max_restarts": 0}
BUILT_IN_NAMES = {"classes": "imagenet"}  # by parameter, the value that stands for built-in data and is not a path
JOB_ENVIRONMENT = {
    "PYTHONUNBUFFERED": "1",
    "RAY_JOB_STOP_WAIT_TIME_S": "60",  # Ray's own 3 s are too few for a checkpoint
    **BRIEF_SPINNING,  # for the workers, which do not start through `cbm`
}


@dataclass
class RemoteCommand:
    """A `cbm` command that is ready to be sent to a cluster."""

    words: list[str]  # the command line after `cbm`, with the names that its files will have on the cluster
    options: dict[str, Any]  # by the names of the command's parameters, with their defaults
    read: list[str] = field(default_factory=list)  # the paths that it reads, without URLs
    written: list[str] = field(default_factory=list)  # the paths that it writes, without URLs
    files: dict[str, str] = field(default_factory=dict)  # the text of recipes, grids and plug-ins, by file name
    modules: list[str] = field(default_factory=list)  # plug-ins that are named as modules

    @property
    def entrypoint(self) -> str:
        """The shell command that the job runs."""
        return shlex.join(["python", "-m", "cbm_jobs", *self.words])

    @property
    def has_workers(self) -> bool:
        """Whether the command's work goes to workers. That of `predict` does only if it writes a file."""
        return "workers" in self.options and not (self.words[0] == "predict" and self.options["out"] is None)

    def check_counts(self) -> None:
        """Raise UserError if a number of workers, CPUs or restarts is out of range.

        The job would refuse these too, but only after a cluster had started for it.
        """
        found, rest = find_command(self.words)
        options = CommandLine(found).parse(rest)
        for name, least in SMALLEST_COUNTS.items():
            if options.get(name) is not None and options[name] < least:
                raise UserError(f"--{name.replace('_', '-')} must be at least {least}, not {options[name]}.")
        if (options.get("min_workers") or 1) > options.get("workers", 1):
            raise UserError(f"--min-workers is {options['min_workers']}, and there are {options['workers']} workers.")

    def has_flag(self, flag: str) -> bool:
        """Return whether the command line has `flag`, as in `--workers 2` or `--workers=2`."""
        return any(word.partition("=")[0] == flag for word in self.words)


def remote_command(words: Sequence[str], folder: str) -> RemoteCommand:
    """Check a command line, and return it with its paths and with the files to send along.

    Args:
        words: The command line, with or without the first word `cbm`.
        folder: The folder in which the job will find those files.

    Raises:
        UserError: If the command has a mistake, cannot run on a cluster, or holds a password or a relative path.
    """
    words = list(map(str, words))
    words = words[1:] if words[:1] == ["cbm"] else words
    if any(re.search(r"://[^/\s]*@", word) for word in words):
        raise UserError("A URL in the command holds a password, which anyone who lists the jobs could read.")
    if not words or words[0] in LOCAL_COMMANDS:
        raise UserError("After --, give a command of `cbm` that can run on a cluster, such as train or sweep.")
    found, rest = find_command(words)
    command_line = CommandLine(found)
    options = command_line.parse(rest)
    load_plugins(options.get("plugins") or ())
    command = RemoteCommand(words, options)
    for name, parameter in command_line.parameters.items():
        if options[name] in (None, parameter.default, BUILT_IN_NAMES.get(name)):
            continue
        if name == "models":  # timm's names, or runs
            runs = [model for model in options[name] if Path(model).expanduser().is_dir() or model.startswith("/")]
            command.read += _cluster_paths(runs)
        elif parameter.shown.path == "read":
            command.read += _cluster_paths(as_name_list(options[name]))
        elif parameter.shown.path == "written":
            command.written += _cluster_paths(as_name_list(options[name]))
    assignments = [options.get("recipe") or "", *(options.get("overrides") or ())]  # there may be no recipe
    starts = [word.partition("=")[2] for word in assignments if word.startswith("init_from=")]
    command.read += _cluster_paths([start for start in starts if start != "null"])
    _attach_plugins(command, folder)
    if words[0] == "train":
        _attach_recipe(command, folder)
    elif words[0] == "sweep":
        _attach_grid(command, folder)
    return command


def _cluster_paths(locations: Sequence[str]) -> list[str]:
    """Return those `locations` that are paths, and not URLs or MLflow addresses. Raise UserError for a relative one."""
    paths = [path for path in locations if not is_mlflow_address(path) and isinstance(to_location(path), Path)]
    for path in paths:
        if not Path(path).is_absolute():
            raise UserError(
                f"{path} is relative to a folder on this machine, which the cluster cannot see. "
                "Use an s3:// or gs:// URL, or the full path of a folder that all its nodes mount."
            )
    return paths


def _attach_plugins(command: RemoteCommand, folder: str) -> None:
    """Add the command's plug-ins to what is sent, and point `--plugin` at their copies in `folder`."""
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


def _attach_recipe(command: RemoteCommand, folder: str) -> None:
    """Check the config of a `train` command, and send its recipe along unless that is built in."""
    from cbm_core.config_parsing import parse_overrides
    from cbm_jobs.runs.recipe_files import load_config, recipe_and_assignments

    recipe, assignments = recipe_and_assignments(command.options["recipe"], command.options["overrides"] or ())
    settings = {**parse_overrides(assignments), **WITHOUT_INIT_FROM}
    if recipe is None:  # the data decides the method, so its keys cannot be checked here
        load_config("baseline", {key: value for key, value in settings.items() if not key.startswith("method.")})
        return
    load_config(recipe, settings)
    command.words[command.words.index(recipe, 1)] = _attach_recipe_file(command, recipe, folder)


def _attach_grid(command: RemoteCommand, folder: str) -> None:
    """Check the grid of a `sweep` command, and send it along with its recipes unless all are built in.

    The grid is sent with its overrides applied, because those can name recipes too.
    """
    from cbm_core.config_parsing import parse_overrides
    from cbm_jobs.runs.recipe_files import recipe_names
    from cbm_jobs.sweeps.grid import grid_document, grid_names, load_grid
    from cbm_jobs.sweeps.trials import expand_grid

    name = command.options["grid"]
    overrides = command.options["overrides"] or ()
    expand_grid(load_grid(name, {**parse_overrides(overrides), **WITHOUT_INIT_FROM}))
    grid = load_grid(name, parse_overrides(overrides))
    if name in grid_names() and set(grid.recipe) <= {*recipe_names(), *plugin_names("method")}:
        return
    recipes = [_attach_recipe_file(command, recipe, folder=".") for recipe in grid.recipe]
    command.files["grid.yml"] = yaml.safe_dump({**grid_document(grid), "recipe": recipes}, sort_keys=False)
    command.words[command.words.index(name, 1)] = f"{folder}/grid.yml"
    command.words = [word for word in command.words if word not in overrides]


def _attach_recipe_file(command: RemoteCommand, recipe: str, folder: str) -> str:
    """Add `recipe` to the command's files unless it is built in. Return the name by which the job finds it."""
    from cbm_jobs.runs.recipe_files import Recipe

    if (found := Recipe(recipe)).is_built_in:
        return recipe
    name = f"{re.sub(r'[^A-Za-z0-9_.-]', '_', found.name)}.yaml"
    command.files[name] = yaml.safe_dump(found.layers[-1], sort_keys=False)
    return f"{folder}/{name}"
