"""The commands that train, check a set-up, and open MLflow."""

import sys
from typing import Annotated

import typer
from typer import Argument, Option

import cbm_jobs
from cbm_jobs.commands.common import Cpus, Gpus, Json, Plugins, Workers, print_json

app = typer.Typer()


@app.command()
def demo(
    out: Annotated[str, Option(metavar="DIR", help="Where its data, runs and mlflow.db go.")] = "cbm-demo",
    as_json: Json = False,
) -> None:
    """Train three methods on synthetic images and compare them. Needs no download."""
    from cbm_jobs.demo import print_comparison

    results = cbm_jobs.run_demo(out)
    print_json(results) if as_json else print_comparison(out, results)


@app.command()
def train(
    recipe: Annotated[
        str, Argument(metavar="RECIPE", help="Such as baseline, joint, sequential, tram or cub/joint; or a YAML file.")
    ],
    data: Annotated[str, Option("--data", metavar="DATA", help="A packed data set.")],
    out: Annotated[str, Option(metavar="RUN", help="The run's folder.")],
    overrides: Annotated[
        list[str] | None, Argument(metavar="[KEY=VALUE]...", help="Such as epochs=10 backbone.frozen=true.")
    ] = None,
    workers: Workers = 1,
    cpus_per_worker: Cpus = None,
    gpus_per_worker: Gpus = None,
    min_workers: Annotated[
        int | None, Option(metavar="N", help="On a cluster, go on with as few as this if it has no room for all.")
    ] = None,
    max_restarts: Annotated[int, Option(metavar="N", help="After a worker or its node fails.")] = 3,
    stages: Annotated[
        str | None, Option(metavar="DIR", help="Share finished stages, such as frozen features, between runs.")
    ] = None,
    as_json: Json = False,
    plugins: Plugins = None,
) -> None:
    """Train a model. The same command again resumes it."""
    from cbm_core.config_parsing import parse_overrides
    from cbm_jobs.output.tables import print_metrics
    from cbm_jobs.runs.recipe_files import load_config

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
        min_workers=min_workers,
        max_restarts=max_restarts,
        stages=stages,
    )
    print_json(metrics) if as_json else print_metrics("split", metrics)
    print(f"\nThe model is in {out}. `cbm ui` shows the run in MLflow.", file=sys.stderr)


@app.command()
def doctor(
    address: Annotated[
        str | None, Option(metavar="URL", help="Of Ray's dashboard, to check every node of that cluster.")
    ] = None,
    data: Annotated[str | None, Option("--data", metavar="DATA", help="A packed data set to read.")] = None,
    out: Annotated[str | None, Option(metavar="RUN", help="Where a run is to go. Nothing is left there.")] = None,
    as_json: Json = False,
) -> None:
    """Find what would stop or slow a run: in the GPUs, the network, the stores, MLflow and the versions."""
    from cbm_jobs.output.tables import print_findings

    result = cbm_jobs.doctor(address, data=data, out=out)
    print_json(result) if as_json else print_findings(result["findings"])
    raise typer.Exit(0 if result["passed"] else 1)


@app.command()
def deliver(runs: Annotated[list[str], Argument(metavar="RUN_OR_SWEEP...", help="Their folders.")]) -> None:
    """Take runs to MLflow that it missed, or to another MLflow."""
    cbm_jobs.deliver(runs)


@app.command()
def ui(
    folder: Annotated[str | None, Argument(metavar="[DIR]", help="The folder of mlflow.db, if not this one.")] = None,
    port: Annotated[int, Option(metavar="N", min=1, max=65535, help="On 127.0.0.1.")] = 5000,
    browser: Annotated[bool, Option(help="Open it in a browser.")] = True,
) -> None:
    """Open the tracked runs in MLflow."""
    cbm_jobs.serve_ui(folder, port=port, browser=browser)
