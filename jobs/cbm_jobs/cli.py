"""The `cbm` command: its entry point, and how failures become exit statuses."""

import io
import logging
import os
import signal
import sys
import warnings
from importlib import metadata
from typing import Annotated

import typer
from typer import Option

from cbm_core.allocator import keep_freed_memory
from cbm_core.errors import CbmError, UserError
from cbm_core.machine import configure_openmp
from cbm_jobs.commands.app import app as local_commands
from cbm_jobs.commands.repeats import refuse_repeated_settings
from cbm_jobs.remote.cli import app as cluster_commands

app = typer.Typer(
    no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode="markdown"
)
app.add_typer(local_commands)
app.add_typer(cluster_commands)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(metadata.version("cbm-tram"))
        raise typer.Exit


@app.callback()
def options(
    version: Annotated[bool, Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Train image models with concepts or privileged information. Start with `cbm demo`."""


def main() -> None:
    if sys.platform == "win32":
        sys.exit("Error: cbm-tram runs on Linux. On Windows, install it inside WSL 2.")
    for ending in (signal.SIGTERM, signal.SIGHUP):  # end as for Ctrl-C, taking child processes along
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
    try:
        refuse_repeated_settings(app, sys.argv[1:])
        app(prog_name="cbm")
    except (CbmError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        is_mistake = isinstance(error, UserError | PermissionError | NotADirectoryError | FileExistsError)
        sys.exit(2 if is_mistake else 1)
