"""The `cbm` program: its overview of the commands, and how failures become exit statuses."""

import io
import logging
import os
import signal
import sys
import warnings
from collections.abc import Sequence

from cbm_core.allocator import keep_freed_memory
from cbm_core.errors import CbmError, UserError
from cbm_core.machine import configure_openmp
from cbm_jobs.common.commands import COMMANDS_BY_TASK, all_commands, find_command

HELP_FLAGS = ("--help", "-h")
INTRODUCTION = """\
Usage: cbm COMMAND [OPTIONS]

Train image models with concepts or privileged information. Start with `cbm demo`.
`cbm COMMAND --help` explains a command's options, and `cbm --version` prints the version."""


def main() -> None:
    """Run the command line, and exit: 0 for success, 2 for a user's mistake, 130 if interrupted, and 1 otherwise."""
    if sys.platform == "win32":
        sys.exit("Error: cbm-tram runs on Linux. On Windows, install it inside WSL 2.")
    _configure_process()
    try:
        status = _run(sys.argv[1:])
        sys.stdout.flush()
    except KeyboardInterrupt:
        status = 130
    except BrokenPipeError:  # the reader has all it wants, as in `cbm predict ... | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = 1
    except (CbmError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        is_mistake = isinstance(error, UserError | PermissionError | NotADirectoryError | FileExistsError)
        status = 2 if is_mistake else 1
    sys.exit(status)


def _run(words: Sequence[str]) -> int:
    if list(words) == ["--version"]:
        from importlib import metadata

        print(metadata.version("cbm-tram"))
        return 0
    if words and words[0] in ("help", *HELP_FLAGS):
        words = [*words[1:], "--help"]
    prefix = "".join(f"{word} " for word in words if word not in HELP_FLAGS)
    if overview := _overview(prefix):
        print(f"{INTRODUCTION}\n\n{overview}")
        return 0
    command, rest = find_command(words)
    from cbm_jobs.common.command_line import CommandLine  # the overview needs no parser

    return CommandLine(command).run(rest)


def _overview(prefix: str) -> str:
    """List the commands whose names start with `prefix`, grouped by task, each with an example."""
    commands = all_commands()
    width = max(map(len, commands))
    sections = []
    for task, names in COMMANDS_BY_TASK.items():
        entries = [
            f"  {name:{width}}  {commands[name].summary}\n    $ {commands[name].example}"
            for name in names
            if name.startswith(prefix)
        ]
        if entries:
            sections.append("\n".join([f"{task}:", *entries]))
    return "\n\n".join(sections)


def _configure_process() -> None:
    """Set up signals, libraries' logging, the output's encoding, threads and memory."""
    for ending in (signal.SIGTERM, signal.SIGHUP):  # end as for Ctrl-C, which also ends child processes
        if signal.getsignal(ending) == signal.SIG_DFL:
            signal.signal(ending, signal.default_int_handler)
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    logging.getLogger("timm").setLevel(logging.ERROR)
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    warnings.formatwarning = lambda message, *_, **__: f"Warning: {message}\n"
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.encoding == "ascii":  # as with LC_ALL=C
        sys.stdout.reconfigure(encoding="utf-8")
    configure_openmp(os.environ)
    keep_freed_memory()
