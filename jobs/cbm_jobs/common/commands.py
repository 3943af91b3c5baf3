"""Declares the commands of `cbm`, and finds the one that a command line names.

A command takes its options, their defaults and their help from the public function behind it. CONTRIBUTING.md shows
how to add one.
"""

import difflib
import importlib
import inspect
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from cbm_core.errors import UserError, suggest

Options = dict[str, Any]  # keyword arguments for a public function
Handler = Callable[..., int | None]  # may return the exit status
PACKAGE_FOLDER = Path(__file__).parents[1]

# The order of `cbm --help` and of the reference.
COMMANDS_BY_TASK = {
    "First steps": ["demo", "pack folder", "pack table", "train", "report", "predict"],
    "Prepare data": ["inspect", "pack webdataset", "concepts", "label-next", "relabel"],
    "Examine and correct a model": ["evaluate", "leakage", "probe", "intervene", "revise"],
    "Find and fix wrong labels": ["audit", "consensus", "clean"],
    "Tune and compare": ["sweep", "compare", "ui", "deliver"],
    "Deploy a model": ["serve", "export"],
    "Work on a cluster": ["doctor", "submit", "jobs list", "jobs logs", "jobs stop", "k8s render"],
    "Repeat the papers": [
        "reproduce",
        "pack cub",
        "pack oai",
        "pack cifar10h",
        "pack cifar10n",
        "pack imagenet",
        "pack imagenet-pi",
    ],
}


@dataclass(frozen=True)
class Command:
    """A command of `cbm`. The decorator `command` explains the fields."""

    name: str
    handler: Handler
    function: str | None
    example: str
    arguments: Sequence[str]
    flags: Mapping[str, str]
    python_only: Sequence[str]
    takes_plugins: bool
    wraps_a_command: bool

    @property
    def description(self) -> str:
        """The handler's docstring, up to its list of parameters."""
        return (inspect.getdoc(self.handler) or "").partition("\nArgs:")[0].strip()

    @property
    def summary(self) -> str:
        """The first line of the description."""
        return self.description.partition("\n")[0]


_declared: dict[str, Command] = {}


def command(
    name: str,
    *,
    function: str | None,
    example: str,
    arguments: Sequence[str] = (),
    flags: Mapping[str, str] | None = None,
    python_only: Sequence[str] = (),
    takes_plugins: bool = False,
    wraps_a_command: bool = False,
) -> Callable[[Handler], Handler]:
    """Declare the decorated function as the handler of a command.

    The handler's docstring describes the command. Its first parameter gets the values for the public function, as a
    dict. Its other parameters are further options, or replace the function's parameters of the same names.

    Args:
        name: The words after `cbm`.
        function: The name of the function in `cbm_jobs` whose parameters become options, if there is one.
        example: A whole command line, for the help.
        arguments: The parameters that are given by position, in order.
        flags: The flags that are not spelt like their parameters, by parameter.
        python_only: The parameters that get no option. `quiet` never gets one.
        takes_plugins: Whether the command has the option `--plugin`.
        wraps_a_command: Whether its argument is another command line, which follows `--`.

    Returns:
        The decorator.
    """

    def declare(handler: Handler) -> Handler:
        _declared[name] = Command(
            name, handler, function, example, arguments, flags or {}, python_only, takes_plugins, wraps_a_command
        )
        return handler

    return declare


@cache
def all_commands() -> dict[str, Command]:
    """Return every command by its name, in the order of the help."""
    for file in PACKAGE_FOLDER.glob("*/cli.py"):
        importlib.import_module(f"cbm_jobs.{file.parent.name}.cli")
    order = [name for names in COMMANDS_BY_TASK.values() for name in names]
    return {name: _declared[name] for name in sorted(_declared, key=order.index)}


def find_command(words: Sequence[str]) -> tuple[Command, list[str]]:
    """Return the command that a command line starts with, and the words after its name.

    Args:
        words: The command line after `cbm`.

    Raises:
        UserError: If it names no command.
    """
    commands = all_commands()
    for length in (1, 2):
        if found := commands.get(" ".join(words[:length])):
            return found, list(words[length:])
    first, second, *_ = [*words, "", ""]
    if family := [name.split()[1] for name in commands if name.startswith(f"{first} ")]:
        raise UserError(f"`cbm {first}` has no command {second!r}. {suggest(second, family)}")
    nearest = difflib.get_close_matches(first, commands, n=1)
    hint = f"Did you mean {nearest[0]!r}? " if nearest else ""
    raise UserError(f"There is no command {first!r}. {hint}`cbm --help` lists them.")


def print_json(document: object) -> None:
    """Print a command's result for `--json`."""
    print(json.dumps(document, indent=2))
