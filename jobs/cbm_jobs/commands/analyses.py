"""The commands that examine a finished run."""

from typing import Annotated

import typer
from typer import Option

import cbm_jobs
from cbm_jobs.commands.common import (
    Annotator,
    Cpus,
    Gpus,
    Json,
    OtherData,
    Plugins,
    Run,
    Seed,
    SplitName,
    Workers,
    print_json,
)

app = typer.Typer()


@app.command()
def evaluate(
    run: Run,
    data: OtherData = None,
    split: SplitName = "test",
    per_concept: Annotated[bool, Option("--per-concept", help="Also each concept's own scores.")] = False,
    shared: Annotated[
        bool, Option("--shared", help="Only the classes and concepts that model and data share.")
    ] = False,
    workers: Workers = 1,
    cpus_per_worker: Cpus = None,
    gpus_per_worker: Gpus = None,
    as_json: Json = False,
    plugins: Plugins = None,
) -> None:
    """Score a trained model on a split."""
    from cbm_jobs.output.tables import print_metrics

    metrics = cbm_jobs.evaluate(
        run,
        data,
        split,
        per_concept=per_concept,
        shared=shared,
        workers=workers,
        cpus_per_worker=cpus_per_worker,
        gpus_per_worker=gpus_per_worker,
    )
    if as_json:
        print_json(metrics)
    else:
        print_metrics("concept", metrics.pop("concepts", {}))
        print_metrics("split", {split: metrics})
        if per_concept and "concept_f1" in metrics:
            print("macro_f1 is the mean F1 of a concept's values. f1 is the same, but of a binary concept's yes alone.")


@app.command()
def intervene(
    run: Run,
    policy: Annotated[str, Option(metavar="ORDER", help="random, fixed (best first on val) or uncertain.")] = "random",
    data: OtherData = None,
    split: SplitName = "test",
    invisible: Annotated[
        str, Option(metavar="HOW", help="A concept that is not visible: zero, skip or truth.")
    ] = "zero",
    orders: Annotated[int, Option(metavar="N", help="How many random orders to average.")] = 10,
    seed: Seed = 0,
    workers: Workers = 1,
    cpus_per_worker: Cpus = None,
    gpus_per_worker: Gpus = None,
    as_json: Json = False,
    plugins: Plugins = None,
) -> None:
    """Show how a concept model improves as its concepts are corrected."""
    from cbm_jobs.output.tables import print_rows

    result = cbm_jobs.intervene(
        run,
        policy,
        data=data,
        split=split,
        invisible=invisible,
        orders=orders,
        seed=seed,
        workers=workers,
        cpus_per_worker=cpus_per_worker,
        gpus_per_worker=gpus_per_worker,
    )
    if as_json:
        print_json(result)
    else:
        for point, group in zip(result["curve"][1:], result.get("order", ()), strict=False):
            point["corrected"] = group
        print_rows(result["curve"])


@app.command()
def probe(
    run: Run,
    data: OtherData = None,
    workers: Workers = 1,
    cpus_per_worker: Cpus = None,
    gpus_per_worker: Gpus = None,
    as_json: Json = False,
    plugins: Plugins = None,
) -> None:
    """Show how well the concepts can be read off each layer of a model."""
    from cbm_jobs.analyses.probing import probe_table
    from cbm_jobs.output.tables import print_rows

    result = cbm_jobs.probe(
        run, data=data, workers=workers, cpus_per_worker=cpus_per_worker, gpus_per_worker=gpus_per_worker
    )
    if as_json:
        print_json(result)
    else:
        print_rows(probe_table(result))
        print(
            f"\nScored on {result['split']}."
            + (f" The best layer on val is {result['best']}." if result["best"] else "")
        )


@app.command()
def audit(
    run: Run,
    out: Annotated[str, Option(metavar="FILE.csv", help="Gets every label, the most suspect first.")],
    data: OtherData = None,
    split: SplitName = "train",
    annotator: Annotator = None,
    workers: Workers = 1,
    cpus_per_worker: Cpus = None,
    gpus_per_worker: Gpus = None,
    as_json: Json = False,
    plugins: Plugins = None,
) -> None:
    """Find the labels that are probably wrong, and the annotators who are unreliable."""
    from cbm_jobs.output.tables import print_audit

    result = cbm_jobs.audit(
        run,
        out,
        data=data,
        split=split,
        annotator=annotator,
        workers=workers,
        cpus_per_worker=cpus_per_worker,
        gpus_per_worker=gpus_per_worker,
    )
    print_json(result) if as_json else print_audit(out, result)
