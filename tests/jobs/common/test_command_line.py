"""The commands take their options from the public functions, which are read without being imported."""

import inspect
import shlex
import subprocess
import sys
from typing import Literal, get_args, get_origin

import docstring_parser
import pytest

import cbm_core
import cbm_jobs
import cbm_shards
from cbm_jobs.common.command_line import CommandLine
from cbm_jobs.common.commands import COMMANDS_BY_TASK, all_commands, find_command

NAMES_OR_PATHS = ("recipe", "grid", "model", "models", "classes")
COMMANDS = all_commands()
PUBLIC_FUNCTIONS = {
    name: getattr(package, name)
    for package in (cbm_core, cbm_shards, cbm_jobs)
    for name in package.__all__
    if inspect.isfunction(getattr(package, name))
}


def parsed(line):
    command, rest = find_command(shlex.split(line))
    return CommandLine(command).parse(rest)


def test_the_overview_lists_every_command_with_an_example_and_the_first_steps_first(cbm):
    done = cbm("--help")
    assert done.returncode == 0
    assert [name for names in COMMANDS_BY_TASK.values() for name in names] == list(COMMANDS)
    assert all(command.example in done.stdout for command in COMMANDS.values())
    assert done.stdout.index("cbm pack folder") < done.stdout.index("cbm train") < done.stdout.index("cbm predict")
    assert cbm("help", "train").stdout == cbm("--help", "train").stdout == cbm("train", "-h").stdout
    assert "cbm train" not in cbm("pack").stdout
    assert "cbm pack cub" in cbm("pack", "--help").stdout


def test_every_public_function_has_a_command():
    assert {command.function for command in COMMANDS.values()} - {None} == set(cbm_jobs.__all__)


@pytest.mark.parametrize("name", COMMANDS)
def test_a_commands_example_parses_and_its_help_explains_every_option(cbm, name):
    assert COMMANDS[name].example.startswith(f"cbm {name}")
    assert parsed(COMMANDS[name].example.removeprefix("cbm "))
    command_line = CommandLine(COMMANDS[name])
    done = cbm(*name.split(), "--help")
    assert done.returncode == 0
    for parameter in command_line.parameters.values():
        assert parameter.help, parameter.name
        assert command_line.spelling(parameter.name) in done.stdout


@pytest.mark.parametrize("name", [name for name, command in COMMANDS.items() if command.function])
def test_what_is_read_from_the_source_agrees_with_the_imported_function(name):
    command = COMMANDS[name]
    replaced = inspect.signature(command.handler).parameters
    real = inspect.signature(getattr(cbm_jobs, command.function)).parameters
    for parameter in CommandLine(command).parameters.values():
        if parameter.name not in real or parameter.name in replaced:
            continue
        default, annotation = real[parameter.name].default, real[parameter.name].annotation
        assert parameter.is_required == (default is inspect.Parameter.empty)
        assert parameter.default in (None, default)
        if "PathLike" in str(annotation) and parameter.name not in NAMES_OR_PATHS:
            assert parameter.shown.path, f"`cbm submit` cannot tell that {parameter.name} is a path"
        if parameter.default is None and type(default) in (int, float):  # a named constant, which the help must state
            assert f"{default:g}" in parameter.help
        for member in (annotation, *get_args(annotation)[:1]):
            if member in (bool, int, float) or get_origin(member) is Literal:
                assert parameter.value_type == member, parameter.name


@pytest.mark.parametrize("name", PUBLIC_FUNCTIONS)
def test_a_public_function_explains_every_parameter_and_its_result(name):
    signature = inspect.signature(PUBLIC_FUNCTIONS[name])
    docstring = docstring_parser.parse(inspect.getdoc(PUBLIC_FUNCTIONS[name]), docstring_parser.DocstringStyle.GOOGLE)
    assert [entry.arg_name.lstrip("*") for entry in docstring.params] == list(signature.parameters)
    assert signature.return_annotation is None or docstring.returns


def test_values_get_their_functions_types_and_defaults():
    values = parsed("clean packed --out o --audit a.csv --audit b.csv --threshold 0.7 --drop-annotator 007")
    assert values["audit"] == ["a.csv", "b.csv"]
    assert values["threshold"] == 0.7
    assert values["drop_annotators"] == ["007"]
    assert values["reviewed"] is None
    assert parsed("ui --no-browser") == {"folder": None, "port": 5000, "browser": False}
    assert parsed("train tram epochs=1 --data d --out o seed=2")["overrides"] == ["epochs=1", "seed=2"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("trian", "Did you mean 'train'?"),
        ("pack tabel", "Did you mean 'table'?"),
        ("train tram --out o", "--data"),
        ("train tram --data d --out o --workers two", "--workers"),
        ("train tram --data d --out o --worker 2", "--workers"),
        ("train tram --data d --out o --epochs 3", "as in epochs=3"),
        ("pack-folder", "Did you mean 'pack folder'?"),
        ("predict run a.png --use evidnce", "Did you mean 'evidence'?"),
        ("leakage run --seed -1", "--seed"),
    ],
)
def test_a_mistake_exits_2_and_names_the_remedy(cbm, line, message):
    done = cbm(*line.split())
    assert done.returncode == 2
    assert message in done.stderr


def test_help_imports_nothing_heavy():
    program = """
import sys, cbm_shards, cbm_jobs.cli
from cbm_jobs.common.command_line import CommandLine
for command in cbm_jobs.cli.all_commands().values():
    CommandLine(command).help_page()
print({"torch", "ray", "mlflow", "pandas", "numpy"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "set()"
