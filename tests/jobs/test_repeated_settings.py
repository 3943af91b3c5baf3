"""No value on a command line is dropped because a later one has the same name."""

import pytest

from cbm_core import UserError
from cbm_jobs.common.command_line import CommandLine
from cbm_jobs.common.commands import all_commands, find_command
from cbm_jobs.common.repeated_options import refuse_repeated_settings


def test_every_command_refuses_two_values_for_an_option():
    checked = 0
    for command_line in map(CommandLine, all_commands().values()):
        command = command_line.parser()
        options = [p for p in command.params if p.param_type_name == "option" and not (p.multiple or p.is_flag)]
        for flag in [option.opts[0] for option in options[-1:]]:
            with pytest.raises(UserError, match=f"{flag} takes one value, and is given '1' and '2'"):
                command_line.parse([flag, "1", f"{flag}=2"])
            checked += 1
    assert checked > 20


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("pack table t.csv --image a --image b --label l --out o", "--image takes one value"),
        ("pack table t.csv --image i --label l --out o --kind a=b=real --kind a=b=binary", "a=b is set twice"),
        ("train joint --data d epochs=1 --out o epochs=2", "epochs is set twice, to '1' and to '2'"),
        ("sweep grid.yaml --data d --out o seeds=1 seeds=2", "seeds is set twice"),
        ("intervene run --cost size=1 --cost size=2", "size is set twice"),
        ("predict run a.png --set red=1 --set red=0", "red is set twice"),
    ],
)
def test_the_command_line_ends_with_a_message(cbm, line, message):
    result = cbm(*line.split())
    assert result.returncode == 2
    assert message in result.stderr


@pytest.mark.parametrize(
    "line",
    [
        "pack table t.csv --out o --out o --concepts a --concepts b --missing -1 --missing -9 --json --json",
        "predict run a.png --set a=b=1 --set a=c=0",
        "submit --address a -- train joint --address b",
        "pack table --no-such-option",
    ],
)
def test_nothing_else_is_refused(line):
    command, rest = find_command(line.split())
    assert refuse_repeated_settings(CommandLine(command).parser(), rest) is None
