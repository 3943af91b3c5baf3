"""The `cbm` command. Each job is imported when it is called, so that help and mistakes come at once."""

import json
import logging
import os
import signal
import sys
from importlib import metadata
from typing import Annotated

import typer
from typer import Argument, Option

import cbm_jobs
from cbm_core.errors import CbmError, UserError
from cbm_distributed.allocator import keep_freed_memory

app = typer.Typer(
    no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode="markdown"
)
pack = typer.Typer(no_args_is_help=True, help="Turn images and their annotations into a data set.")
app.add_typer(pack, name="pack")

Json = Annotated[bool, Option("--json", help="Print one JSON document on standard output.")]
Workers = Annotated[int, Option(metavar="N", help="Data-parallel workers. More than one runs on Ray Train.")]
Cpus = Annotated[int | None, Option(metavar="N", help="By default, an equal share of this machine's cores.")]
Gpus = Annotated[float | None, Option(metavar="N", help="By default 1 if this machine has a GPU, else 0.")]
Run = Annotated[str, Argument(metavar="RUN", help="A finished run's folder.")]


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(metadata.version("cbm-tram"))
        raise typer.Exit


@app.callback()
def options(
    version: Annotated[bool, Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Train image models with concepts or privileged information. Start with `cbm demo`."""


@app.command()
def demo(
    out: Annotated[str, Option(metavar="DIR", help="Where its data, runs and mlflow.db go.")] = "cbm-demo",
    as_json: Json = False,
) -> None:
    """Train three methods on synthetic images and compare them. Needs no download."""
    from cbm_jobs.demo import print_comparison

    results = cbm_jobs.run_demo(out)
    _print_json(results) if as_json else print_comparison(out, results)


@pack.command("table")
def pack_table(
    file: Annotated[str, Argument(metavar="FILE", help="CSV, TSV or Parquet, with one row per annotation.")],
    out: Annotated[str, Option(metavar="DATA", help="A new folder for the data set.")],
    image: Annotated[str, Option(metavar="COL", help="The column of image paths.")],
    label: Annotated[str, Option(metavar="COL", help="The column to predict.")],
    root: Annotated[str | None, Option(metavar="DIR", help="Where image paths start, if not beside FILE.")] = None,
    split: Annotated[str | None, Option(metavar="COL", help="Holds train, val or test. Else a split is drawn.")] = None,
    group: Annotated[
        str | None, Option(metavar="COL", help="Rows of one value, such as a patient, stay in one split.")
    ] = None,
    concepts: Annotated[list[str] | None, Option(metavar="GLOB", help="Concept columns. Repeatable.")] = None,
    privileged: Annotated[list[str] | None, Option(metavar="COL", help="Privileged information. Repeatable.")] = None,
    kind: Annotated[
        list[str] | None,
        Option(metavar="COL=KIND", help="Overrule a guess: binary, categorical, real (concepts) or numeric (PI)."),
    ] = None,
    regression: Annotated[bool, Option("--regression", help="The label is a real value.")] = False,
    max_side: Annotated[int | None, Option(metavar="N", help="Shrink larger images to this longest side.")] = None,
    val_fraction: Annotated[
        float | None, Option(metavar="F", help="Share to draw for validation: 0.1, or with --split none.")
    ] = None,
    test_fraction: Annotated[
        float | None, Option(metavar="F", help="Share to draw for testing: 0.2, or with --split none.")
    ] = None,
    seed: Annotated[int, Option(metavar="N", min=0, max=2**32 - 1, help="For the split and the shuffle.")] = 0,
    as_json: Json = False,
) -> None:
    """Pack a table whose rows name an image, its label, and any concepts and privileged information."""
    from cbm_jobs.inspection import print_summary

    if malformed := [text for text in kind or () if "=" not in text]:
        raise UserError(f"--kind takes COL=KIND, such as age=real, not {malformed[0]!r}.")
    summary = cbm_jobs.pack_table(
        file,
        out,
        image=image,
        label=label,
        root=root,
        split=split,
        group=group,
        concepts=concepts or (),
        privileged=privileged or (),
        kinds=dict(text.rsplit("=", 1) for text in kind or ()),
        regression=regression,
        max_side=max_side,
        val_fraction=val_fraction,
        test_fraction=test_fraction,
        seed=seed,
    )
    _print_json(summary) if as_json else print_summary(out, summary)


@app.command()
def inspect(
    data: Annotated[str, Argument(metavar="DATA", help="A packed data set.")],
    rows: Annotated[bool, Option("--rows", help="Print the annotations as understood, as CSV.")] = False,
    verify: Annotated[bool, Option("--verify", help="Compare every file with its checksum.")] = False,
    as_json: Json = False,
) -> None:
    """Describe a data set, or check it."""
    from cbm_jobs.inspection import print_summary, write_rows

    if rows and as_json:
        raise UserError("Choose one of --rows and --json.")
    summary = cbm_jobs.inspect(data, verify=verify)
    if rows:
        write_rows(data, sys.stdout)
    else:
        _print_json(summary) if as_json else print_summary(data, summary)
    if verify:
        print("Every file matches its checksum.", file=sys.stderr)


@app.command()
def train(
    recipe: Annotated[str, Argument(metavar="RECIPE", help="baseline, joint, tram, or a YAML file.")],
    data: Annotated[str, Option("--data", metavar="DATA", help="A packed data set.")],
    out: Annotated[str, Option(metavar="RUN", help="The run's folder.")],
    overrides: Annotated[
        list[str] | None, Argument(metavar="[KEY=VALUE]...", help="Such as epochs=10 backbone.frozen=true.")
    ] = None,
    workers: Workers = 1,
    cpus_per_worker: Cpus = None,
    gpus_per_worker: Gpus = None,
    stages: Annotated[
        str | None, Option(metavar="DIR", help="Share finished stages, such as frozen features, between runs.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Train a model. The same command again resumes it."""
    from cbm_core.config_parsing import parse_overrides
    from cbm_jobs.recipe_files import load_config
    from cbm_jobs.tables import print_metrics

    settings = parse_overrides(overrides or ())
    load_config(recipe, settings)  # a typo is reported before the slow imports
    metrics = cbm_jobs.train(
        recipe,
        data,
        out,
        settings,
        workers=workers,
        cpus_per_worker=cpus_per_worker,
        gpus_per_worker=gpus_per_worker,
        stages=stages,
    )
    _print_json(metrics) if as_json else print_metrics("split", metrics)
    print(f"\nThe model is in {out}. `cbm ui` shows the run in MLflow.", file=sys.stderr)


@app.command()
def evaluate(
    run: Run,
    data: Annotated[str | None, Option("--data", metavar="DATA", help="By default, the run's own data.")] = None,
    split: Annotated[str, Option(metavar="NAME", help="train, val or test.")] = "test",
    workers: Workers = 1,
    cpus_per_worker: Cpus = None,
    gpus_per_worker: Gpus = None,
    as_json: Json = False,
) -> None:
    """Score a trained model on a split."""
    from cbm_jobs.tables import print_metrics

    metrics = cbm_jobs.evaluate(
        run, data, split, workers=workers, cpus_per_worker=cpus_per_worker, gpus_per_worker=gpus_per_worker
    )
    _print_json(metrics) if as_json else print_metrics("split", {split: metrics})


@app.command()
def ui(
    folder: Annotated[str | None, Argument(metavar="[DIR]", help="The folder of mlflow.db, if not this one.")] = None,
    port: Annotated[int, Option(metavar="N", min=1, max=65535, help="On 127.0.0.1.")] = 5000,
    browser: Annotated[bool, Option(help="Open it in a browser.")] = True,
) -> None:
    """Open the tracked runs in MLflow."""
    cbm_jobs.serve_ui(folder, port=port, browser=browser)


def _print_json(document: object) -> None:
    print(json.dumps(document, indent=2))


def main() -> None:
    for ending in (signal.SIGTERM, signal.SIGHUP):  # end as for Ctrl-C, taking child processes along
        if signal.getsignal(ending) == signal.SIG_DFL:
            signal.signal(ending, signal.default_int_handler)
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    logging.getLogger("timm").setLevel(logging.ERROR)
    keep_freed_memory()
    try:
        app(prog_name="cbm")
    except (CbmError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        is_mistake = isinstance(error, UserError | PermissionError | NotADirectoryError | FileExistsError)
        sys.exit(2 if is_mistake else 1)
