"""Refuses a command line that gives one setting two values, since the parser would keep only the last."""

from collections.abc import Sequence
from typing import Any

from cbm_core.errors import UserError


def refuse_repeated_settings(command: Any, words: Sequence[str]) -> None:
    """Raise if an option that takes one value, or the NAME of a NAME=VALUE, is given two different values.

    Any other mistake is left for the parser to report.

    Args:
        command: A Click command. It is changed, so it must not be used again.
        words: The command line after the command's name.
    """
    single = [p for p in command.params if p.param_type_name == "option" and not (p.multiple or p.is_flag)]
    for option in single:
        option.multiple = True  # so that the parser collects every value
    given = command.make_parser(command.context_class(command, resilient_parsing=True)).parse_args(list(words))[0]
    for parameter in command.params:
        values = given.get(parameter.name)
        if parameter in single and len(set(values or ())) > 1:
            advice = f"\n{parameter.opts[0]} {parameter.metavar}: {parameter.help}" if parameter.help else ""
            raise UserError(f"{parameter.opts[0]} takes one value, and is given {_quoted(values)}. Keep one.{advice}")
        if "=" in (parameter.metavar or "") and isinstance(values, list | tuple):
            _refuse_repeated_names(values, is_config=parameter.param_type_name == "argument")


def _refuse_repeated_names(assignments: Sequence[str], is_config: bool) -> None:
    """Raise if NAME=VALUE texts give one name two values.

    A config's value may hold an equals sign, so it is cut at the first. A column's or a concept's name may hold one
    too, so those are cut at the last.
    """
    first: dict[str, str] = {}
    for text in assignments:
        name, equals, value = text.partition("=") if is_config else text.rpartition("=")
        if equals and (earlier := first.setdefault(name.strip(), value.strip())) != value.strip():
            raise UserError(f"{name.strip()} is set twice, to {earlier!r} and to {value.strip()!r}. Keep one.")


def _quoted(values: Sequence[str]) -> str:
    return " and ".join(map(repr, dict.fromkeys(values)))
