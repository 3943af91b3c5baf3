"""Builds a command's parser from its functions' signatures, and runs the command."""

import inspect
import re
import shutil
import textwrap
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any, get_args

import typer

from cbm_core.errors import UserError, check_choice
from cbm_jobs.common.commands import PACKAGE_FOLDER, Command
from cbm_jobs.common.parameter_types import ASSIGNMENT, Shown
from cbm_jobs.common.repeated_options import refuse_repeated_settings
from cbm_jobs.common.signatures import Parameter, read_parameters

PLUGINS = Parameter(
    name="plugins",
    value_type=str,
    shown=Shown("FILE_OR_MODULE", flag="--plugin"),
    is_repeatable=True,
    is_required=False,
    default=None,
    help="Load your own method, backbone, augmentation or metric.",
)
HELP_COLUMN = 28
METAVARS = {int: "N", float: "NUMBER", str: "TEXT"}


class CommandLine:
    """The options and arguments of one command, and its parser."""

    def __init__(self, command: Command) -> None:
        self.command = command
        self._handler_parameters = read_parameters(command.handler.__module__, command.handler.__name__)[1:]
        by_name = {parameter.name: parameter for parameter in _function_parameters(command)}
        for parameter in self._handler_parameters:
            replaced = by_name.get(parameter.name, parameter)
            by_name[parameter.name] = replace(parameter, help=parameter.help or replaced.help)
        if command.takes_plugins:
            by_name[PLUGINS.name] = PLUGINS
        self.parameters = {**{name: by_name[name] for name in command.arguments}, **by_name}

    def flag(self, name: str) -> str | None:
        """Return the flag of the parameter `name`, or None if it is given by position."""
        if name in self.command.arguments:
            return None
        return self.command.flags.get(name) or self.parameters[name].shown.flag or f"--{name.replace('_', '-')}"

    def metavar(self, name: str) -> str | None:
        """Return what stands for the value of the parameter `name` in the help. A switch or a choice has none."""
        parameter = self.parameters[name]
        if self.flag(name):
            return parameter.shown.metavar or METAVARS.get(parameter.value_type)
        word = parameter.shown.metavar if parameter.shown == ASSIGNMENT else name.upper()
        return f"{word}..." if parameter.is_repeatable else word

    def help(self, name: str) -> str:
        """Return the help of the parameter `name`, in which other parameters are called by their flags.

        Anything from the words "In Python," onwards is left out.
        """

        def as_typed(mention: re.Match[str]) -> str:
            if mention[1] not in self.parameters:
                return mention[0]
            return self.flag(mention[1]) or mention[1].upper()

        parameter = self.parameters[name]
        text = re.sub(r"`(\w+)`", as_typed, parameter.help.partition(" In Python,")[0])
        if parameter.default is not None and parameter.value_type is not bool and "By default" not in text:
            text += f" By default {parameter.default}."
        return f"{text} Repeatable." if parameter.is_repeatable and self.flag(name) else text

    def usage(self) -> str:
        """Return the shortest form of the command: its arguments and its required options."""
        words = [f"cbm {self.command.name}"]
        for name, parameter in self.parameters.items():
            if parameter.is_required:
                words.append(self.spelling(name))
            elif self.flag(name) is None:
                words.append(f"[{self.spelling(name)}]")
        if self.command.wraps_a_command:
            return " ".join([words[0], *words[2:], "[OPTIONS] --", words[1]])
        return " ".join([*words, "[OPTIONS]"])

    def spelling(self, name: str) -> str:
        """Return how the parameter `name` is typed, such as `--out DIR` or `--use evidence|override`."""
        parameter = self.parameters[name]
        flag = self.flag(name)
        if flag and parameter.default is True:
            return f"{flag}, --no-{flag.removeprefix('--')}"
        value = "|".join(get_args(parameter.value_type)) or self.metavar(name)
        return " ".join(filter(None, [flag and ", ".join(flag.split()), value]))

    def help_page(self) -> str:
        """Return the text of `cbm COMMAND --help`."""
        width = min(max(shutil.get_terminal_size().columns, 60), 110)
        indent = " " * HELP_COLUMN
        lines = [
            f"Usage: {self.usage()}",
            "",
            self.command.description,
            "",
            "Example:",
            f"  {self.command.example}",
            "",
        ]
        for name in self.parameters:
            text = self.help(name)
            start = f"  {self.spelling(name)}  ".ljust(HELP_COLUMN)
            if len(start) > HELP_COLUMN:
                lines.append(start.rstrip())
                start = indent
            lines += textwrap.wrap(text, width, initial_indent=start, subsequent_indent=indent, break_on_hyphens=False)
        return "\n".join(lines)

    def parse(self, words: Sequence[str]) -> dict[str, Any]:
        """Return the value of every parameter, by its name. One that is not given has its default, or None.

        Args:
            words: The command line after the command's name.

        Raises:
            UserError: If the command line has a mistake.
            typer.Exit: After printing the help, if the command line asks for it.
        """
        refuse_repeated_settings(self.parser(), words)
        try:
            values = self.parser().make_context(f"cbm {self.command.name}", list(words)).params
        except Exception as error:  # Typer keeps the types of its errors private
            if not hasattr(error, "format_message"):
                raise
            advice = f"`cbm {self.command.name} --help` lists the options."
            if hasattr(error, "possibilities") and "overrides" in self.parameters:  # an unknown option
                advice += " A config key is written without dashes, as in epochs=3."
            raise UserError(f"{error.format_message()}\n{advice}") from None
        for name, parameter in self.parameters.items():
            if (choices := get_args(parameter.value_type)) and values[name] is not None:
                for value in values[name] if parameter.is_repeatable else [values[name]]:
                    check_choice(self.flag(name) or name, value, choices)
        return {name: (list(value) or None) if isinstance(value, tuple) else value for name, value in values.items()}

    def run(self, words: Sequence[str]) -> int:
        """Run the command with the words that follow its name, and return its exit status."""
        try:
            values = self.parse(words)
        except typer.Exit as end:
            return end.exit_code
        load_plugins(values.pop(PLUGINS.name, None) or ())
        given = {name: value for name, value in values.items() if value is not None}
        for_handler = {each.name: given.pop(each.name) for each in self._handler_parameters if each.name in given}
        return self.command.handler(given, **for_handler) or 0

    def parser(self) -> Any:
        """Return a new Click command that has these parameters."""

        def placeholder() -> None:
            """Typer reads the parameters from a function, so this one gets their signature."""

        declared = [self._declaration(parameter) for parameter in self.parameters.values()]
        vars(placeholder)["__signature__"] = inspect.Signature(declared)
        placeholder.__annotations__ = {parameter.name: parameter.annotation for parameter in declared}
        app = typer.Typer(add_completion=False, rich_markup_mode=None)
        app.command(context_settings={"help_option_names": ["--help", "-h"]})(placeholder)
        parser = typer.main.get_command(app)
        vars(parser)["get_help"] = lambda _: self.help_page()
        return parser

    def _declaration(self, parameter: Parameter) -> inspect.Parameter:
        """Declare one parameter in the form that Typer reads."""
        name, shown = parameter.name, parameter.shown
        settings: dict[str, Any] = {"metavar": self.metavar(name), "help": self.help(name)}
        if (flag := self.flag(name)) is None:
            about = typer.Argument(**settings)
        else:
            if parameter.default is True:
                flag = f"{flag}/--no-{flag.removeprefix('--')}"
            settings |= {"min": shown.least, "max": shown.most, "envvar": shown.environment_variable}
            about = typer.Option(*flag.split(), **settings)
        value_type: Any = str if get_args(parameter.value_type) else parameter.value_type  # `parse` checks choices
        default = parameter.default
        if parameter.is_repeatable:
            value_type, default = list[str], None
        return inspect.Parameter(
            name,
            inspect.Parameter.KEYWORD_ONLY,
            default=inspect.Parameter.empty if parameter.is_required else default,
            annotation=Annotated[value_type, about],
        )


def load_plugins(plugins: Sequence[str]) -> None:
    """Import the files and modules that `--plugin` names."""
    for plugin in plugins:
        from cbm_core.plugins.loading import load_plugin

        load_plugin(plugin)


def _function_parameters(command: Command) -> list[Parameter]:
    """Return the parameters of a command's public function that become options."""
    if command.function is None:
        return []
    exports = (PACKAGE_FOLDER / "__init__.pyi").read_text()
    export = re.search(rf"^from \.(\S+) import {command.function} as", exports, re.MULTILINE)
    if export is None:
        raise LookupError(f"cbm_jobs/__init__.pyi must export {command.function}, for `cbm {command.name}`.")
    parameters = read_parameters(f"cbm_jobs.{export[1]}", command.function)
    return [parameter for parameter in parameters if parameter.name not in ("quiet", *command.python_only)]
