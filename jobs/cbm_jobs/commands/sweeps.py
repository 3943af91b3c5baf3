"""The commands that train many runs, and that compare them."""

import os
import sys
from collections.abc import Callable, Mapping
from typing import Annotated, Any

import typer
from typer import Argument, Option

import cbm_jobs
from cbm_core.errors import UserError, check_choice
from cbm_jobs.commands.common import Cpus, Json, Plugins, print_json

app = typer.Typer()

Parallel = Annotated[int | None, Option(metavar="N", help="Trials at a time. By default, as many as fit.")]
Workers = Annotated[int, Option(metavar="N", help="Data-parallel workers for each trial.")]
Gpus = Annotated[float | None, Option(metavar="N", help="With 0.25, four trials share a GPU. By default 1, if any.")]
Stages = Annotated[str | None, Option(metavar="DIR", help="Share finished stages with other sweeps and runs.")]
DryRun = Annotated[bool, Option("--dry-run", help="List the trials, the stages that they share, and the resources.")]


@app.command()
def sweep(
    grid: Annotated[
        str, Argument(metavar="GRID", help="did-it-help, cub, oai, concept-weight, distillation or a YAML file.")
    ],
    data: Annotated[str, Option("--data", metavar="DATA", help="A packed data set.")],
    out: Annotated[str, Option(metavar="DIR", help="The sweep's folder.")],
    overrides: Annotated[
        list[str] | None,
        Argument(metavar="[KEY=VALUE]...", help="Such as epochs=10 seeds=3 recipe=cem 'grid.batch_size=[32,64]'."),
    ] = None,
    parallel: Parallel = None,
    workers: Workers = 1,
    cpus_per_worker: Cpus = None,
    gpus_per_worker: Gpus = None,
    asha: Annotated[bool, Option("--asha", help="Stop the trials that fall behind on val.")] = False,
    stages: Stages = None,
    dry_run: DryRun = False,
    as_json: Json = False,
    plugins: Plugins = None,
) -> None:
    """Train a grid of settings side by side, and choose the best on val. The same command again resumes it."""
    from cbm_core.config_parsing import parse_overrides

    settings = {**({"asha": True} if asha else {}), **parse_overrides(overrides or ())}
    _run_and_show(
        lambda: cbm_jobs.sweep(
            grid,
            data,
            out,
            settings,
            parallel=parallel,
            workers=workers,
            cpus_per_worker=cpus_per_worker,
            gpus_per_worker=gpus_per_worker,
            stages=stages,
            dry_run=dry_run,
        ),
        print_json if as_json else _print_plan if dry_run else _print_sweep,
    )
    if not dry_run:
        print(f"\nThe tables and pictures are in {out}/analyses. `cbm ui` shows the sweep in MLflow.", file=sys.stderr)


@app.command()
def compare(
    runs: Annotated[list[str], Argument(metavar="RUN_OR_SWEEP...", help="Folders of finished runs, or of sweeps.")],
    baseline: Annotated[
        str | None, Option(metavar="RECIPE", help="A recipe, or a row's name. By default the baseline method.")
    ] = None,
    split: Annotated[str | None, Option(metavar="NAME", help="val or test. By default test.")] = None,
    best: Annotated[bool, Option("--best", help="Of a sweep, only what it chose on val.")] = False,
    form: Annotated[str, Option("--format", metavar="NAME", help="table, markdown, csv or json.")] = "table",
    out: Annotated[str | None, Option(metavar="DIR", help="Keep the tables and pictures here too.")] = None,
    as_json: Json = False,
) -> None:
    """Average runs over seeds, and show how sure each one's gain over a baseline is."""
    check_choice("--format", form, ("table", "markdown", "csv", "json"))
    from cbm_core.storage.spreadsheets import as_csv
    from cbm_jobs.comparisons.table import flat_rows, markdown

    result = cbm_jobs.compare(runs, baseline, split=split, best=best, out=out)
    if as_json or form == "json":
        print_json(result)
    elif form == "table":
        _print_comparison(result)
    else:
        print(markdown(result) if form == "markdown" else as_csv(flat_rows(result)), end="")


@app.command()
def reproduce(
    experiment: Annotated[str | None, Argument(metavar="[EXPERIMENT]", help="Leave it out for a list.")] = None,
    overrides: Annotated[
        list[str] | None, Argument(metavar="[KEY=VALUE]...", help="Such as epochs=5 seeds=2, to scale it down.")
    ] = None,
    data: Annotated[str | None, Option("--data", metavar="DATA", help="The packed data set, if it takes one.")] = None,
    out: Annotated[str | None, Option(metavar="DIR", help="Where its runs, table and plot go.")] = None,
    parallel: Parallel = None,
    workers: Workers = 1,
    cpus_per_worker: Cpus = None,
    gpus_per_worker: Gpus = None,
    stages: Stages = None,
    dry_run: DryRun = False,
    as_json: Json = False,
    plugins: Plugins = None,
) -> None:
    """Run an experiment of the papers, and show it beside the published figures."""
    from cbm_core.config_parsing import parse_overrides
    from cbm_jobs.output.tables import print_table
    from cbm_jobs.studies.reproduction import experiment_list

    if experiment is None:
        print_json(experiment_list()) if as_json else print_table(["experiment", "what"], experiment_list().items())
        return
    if out is None:
        raise UserError("Name a folder for the results with --out.")
    _run_and_show(
        lambda: cbm_jobs.reproduce(
            experiment,
            out,
            parse_overrides(overrides or ()),
            data=data,
            parallel=parallel,
            workers=workers,
            cpus_per_worker=cpus_per_worker,
            gpus_per_worker=gpus_per_worker,
            stages=stages,
            dry_run=dry_run,
        ),
        print_json if as_json else _print_plan if dry_run else _print_study if data else _print_simulation,
    )


def _run_and_show(job: Callable[[], dict[str, Any]], show: Callable[[Any], None]) -> None:
    """What did finish is shown before the failures are."""
    from cbm_jobs.sweeps.results import TrialsFailed

    try:
        show(job())
    except TrialsFailed as failure:
        show(failure.result)
        sys.stdout.flush()
        raise


def _print_plan(plan: Mapping[str, Any]) -> None:
    from cbm_jobs.sweeps.plan import print_plan

    print_plan(plan)


def _print_comparison(result: Mapping[str, Any]) -> None:
    from cbm_jobs.comparisons.table import readable_rows
    from cbm_jobs.output.tables import print_rows

    print_rows(readable_rows(result))
    print("".join(f"\n{note}" for note in result["notes"]))


def _print_sweep(result: Mapping[str, Any]) -> None:
    """Test scores are shown only for what needs no more choosing, so that nobody is tempted."""
    from cbm_jobs.comparisons.table import readable_rows
    from cbm_jobs.output.tables import print_rows

    if verdict := result.get("verdict"):
        print_rows(readable_rows(result["comparisons"]["val"]))
        shown = result["comparisons"][verdict["split"]]
        _print_comparison({**shown, "rows": [row for row in shown["rows"] if row["name"] in verdict["rows"].values()]})
        print(f"\n{verdict['sentence']}")
        return
    val, test = (result["comparisons"].get(split) for split in ("val", "test"))
    if val and result["selection"]:
        print_rows(readable_rows(val))
    if test:
        final = [row for row in test["rows"] if row["chosen"] or row["recipe"] not in result["selection"]]
        _print_comparison({**test, "rows": final})
    elif val:
        print("".join(f"\n{note}" for note in val["notes"])) if result["selection"] else _print_comparison(val)
    if stopped := sum(trial["status"] == "stopped" for trial in result["trials"]):
        print(f"ASHA stopped {stopped:,} of the {len(result['trials']):,} trials.")
    for recipe, best in result["best"].items():
        metrics, others = " and then ".join(result["selection"][recipe]), len(best["runs"]) - 1
        beside = ", with its other seeds beside it" * (others > 0)
        run = best["runs"][0] if "://" in best["runs"][0] else os.path.relpath(best["runs"][0])
        print(f"The best of {recipe} by val {metrics} is {run}{beside}")


def _print_study(result: Mapping[str, Any]) -> None:
    from cbm_jobs.output.tables import print_rows, with_spreads

    print_rows(with_spreads(result["rows"]))
    print(f"\n{result['summary']}")


def _print_simulation(result: Mapping[str, Any]) -> None:
    from cbm_jobs.output.tables import print_rows

    for table in (entry for entry in result.values() if isinstance(entry, list)):
        print_rows(table)
    print(f"\n{result['summary']}")
