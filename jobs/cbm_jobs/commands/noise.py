"""The commands that find wrong labels, and act on them."""

from typing import Annotated

import typer
from typer import Argument, Option

import cbm_jobs
from cbm_jobs.commands.common import (
    Annotator,
    Cpus,
    Decimal,
    Encoding,
    Gpus,
    Json,
    OtherData,
    Plugins,
    Run,
    Sheet,
    Workers,
    print_json,
)

app = typer.Typer()

Data = Annotated[str, Argument(metavar="DATA", help="A packed data set.")]
Splits = Annotated[str, Option("--split", metavar="NAME", help="train, val, test or all.")]
Reviewed = Annotated[
    list[str] | None, Option(metavar="FILE", help="A table whose column `reviewed` a person filled in. Repeatable.")
]
Folds = Annotated[int | None, Option(metavar="N", help="Train N networks like the run's, each without one fold.")]
Parallel = Annotated[int | None, Option(metavar="N", help="Folds at a time. By default, as many as fit.")]


@app.command()
def audit(
    run: Run,
    out: Annotated[str, Option(metavar="FILE.csv", help="Gets every label, the most suspect first.")],
    data: OtherData = None,
    split: Splits = "train",
    reviewed: Reviewed = None,
    sheet: Sheet = None,
    encoding: Encoding = None,
    decimal: Decimal = None,
    annotator: Annotator = None,
    folds: Folds = None,
    parallel: Parallel = None,
    workers: Workers = 1,
    cpus_per_worker: Cpus = None,
    gpus_per_worker: Gpus = None,
    as_json: Json = False,
    plugins: Plugins = None,
) -> None:
    """Find the labels and concepts that are probably wrong, and the annotators who are unreliable."""
    from cbm_jobs.output.audit_tables import print_audit

    result = cbm_jobs.audit(
        run,
        out,
        data=data,
        reviewed=reviewed or (),
        sheet=sheet,
        encoding=encoding,
        decimal=decimal,
        split=split,
        annotator=annotator,
        folds=folds,
        parallel=parallel,
        workers=workers,
        cpus_per_worker=cpus_per_worker,
        gpus_per_worker=gpus_per_worker,
    )
    print_json(result) if as_json else print_audit(out, result)


@app.command()
def consensus(
    data: Data,
    out: Annotated[str, Option(metavar="FILE.csv", help="Gets one label for each image, the least sure first.")],
    method: Annotated[str, Option(metavar="NAME", help="dawid-skene or majority.")] = "dawid-skene",
    run: Annotated[str | None, Option("--run", metavar="RUN", help="Add this run's model as one more voice.")] = None,
    split: Splits = "train",
    annotator: Annotator = None,
    folds: Folds = None,
    parallel: Parallel = None,
    workers: Workers = 1,
    cpus_per_worker: Cpus = None,
    gpus_per_worker: Gpus = None,
    as_json: Json = False,
    plugins: Plugins = None,
) -> None:
    """Give each image one label, with its confidence."""
    from cbm_jobs.output.audit_tables import print_consensus

    result = cbm_jobs.consensus(
        data,
        out,
        method=method,
        run=run,
        split=split,
        annotator=annotator,
        folds=folds,
        parallel=parallel,
        workers=workers,
        cpus_per_worker=cpus_per_worker,
        gpus_per_worker=gpus_per_worker,
    )
    print_json(result) if as_json else print_consensus(out, result)


@app.command()
def clean(
    data: Data,
    out: Annotated[str, Option(metavar="DATA2", help="A new folder for the layer.")],
    audit: Annotated[list[str] | None, Option(metavar="FILE", help="An audit's table, to act on. Repeatable.")] = None,
    suspects: Annotated[
        str | None,
        Option(metavar="HOW", help="reweight, drop or relabel. By default, reweight class labels and drop the rest."),
    ] = None,
    threshold: Annotated[
        float | None, Option(metavar="SCORE", help="Drop or relabel above it. By default 0.5.")
    ] = None,
    consensus: Annotated[str | None, Option(metavar="FILE", help="A consensus, whose labels to take.")] = None,
    reviewed: Reviewed = None,
    drop_annotators: Annotated[
        list[str] | None, Option("--drop-annotator", metavar="NAME", help="Drop all their rows. Repeatable.")
    ] = None,
    annotator: Annotator = None,
    split: Annotated[
        list[str] | None, Option(metavar="NAME", help="What may change. By default train. Repeatable.")
    ] = None,
    sheet: Sheet = None,
    encoding: Encoding = None,
    decimal: Decimal = None,
    as_json: Json = False,
) -> None:
    """Drop, reweight or correct labels in a new layer, which copies no image."""
    from cbm_jobs.output.audit_tables import print_cleaning

    result = cbm_jobs.clean(
        data,
        out,
        audit=audit or (),
        suspects=suspects,
        threshold=threshold,
        consensus=consensus,
        reviewed=reviewed or (),
        drop_annotators=drop_annotators or (),
        annotator=annotator,
        split=split or "train",
        sheet=sheet,
        encoding=encoding,
        decimal=decimal,
    )
    print_json(result) if as_json else print_cleaning(out, result)
