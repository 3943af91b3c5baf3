"""The commands that examine a finished run."""

from typing import Annotated

import typer
from typer import Option

import cbm_jobs
from cbm_core.errors import UserError
from cbm_jobs.commands.common import (
    AnswersFile,
    Cpus,
    Decimal,
    Encoding,
    Gpus,
    Json,
    OtherData,
    Plugins,
    Run,
    Seed,
    Sheet,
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
    per_class: Annotated[
        bool, Option("--per-class", help="Also recall and confusion, for the label and for each concept.")
    ] = False,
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
    from cbm_jobs.output.tables import print_metrics, print_recalls

    metrics = cbm_jobs.evaluate(
        run,
        data,
        split,
        per_concept=per_concept,
        per_class=per_class,
        shared=shared,
        workers=workers,
        cpus_per_worker=cpus_per_worker,
        gpus_per_worker=gpus_per_worker,
    )
    if as_json:
        print_json(metrics)
    else:
        print_recalls(metrics.pop("per_class", {}))
        print_metrics("concept", metrics.pop("concepts", {}))
        print_metrics("split", {split: metrics})
        if per_concept and "concept_f1" in metrics:
            print("macro_f1 is the mean F1 of a concept's values. f1 is the same, but of a binary concept's yes alone.")


@app.command()
def intervene(
    run: Run,
    answers: AnswersFile = None,
    use: Annotated[
        str | None,
        Option(metavar="HOW", help="The main curve: evidence or override. By default evidence with --answers."),
    ] = None,
    policy: Annotated[
        str, Option(metavar="ORDER", help="random, informative, fixed (best first on val), uncertain or learnt.")
    ] = "random",
    costs: Annotated[
        list[str] | None, Option("--cost", metavar="GROUP=N", help="What a question costs, if not 1. Repeatable.")
    ] = None,
    sure: Annotated[
        float | None, Option(metavar="P", help="The probability at which to stop asking. By default 0.95.")
    ] = None,
    data: OtherData = None,
    split: SplitName = "test",
    invisible: Annotated[
        str, Option(metavar="HOW", help="A concept that is not visible: zero, skip or truth.")
    ] = "zero",
    orders: Annotated[int, Option(metavar="N", help="How many random orders to average.")] = 10,
    seed: Seed = 0,
    sheet: Sheet = None,
    encoding: Encoding = None,
    decimal: Decimal = None,
    workers: Workers = 1,
    cpus_per_worker: Cpus = None,
    gpus_per_worker: Gpus = None,
    as_json: Json = False,
    plugins: Plugins = None,
) -> None:
    """Show how a model improves as people answer questions about its concepts."""
    from cbm_core.evaluation.corrections import unique_pairs
    from cbm_jobs.output.intervention_tables import print_interventions

    result = cbm_jobs.intervene(
        run,
        policy,
        answers=answers,
        use=use,
        costs=unique_pairs(map(_cost, costs or ())),
        sure=sure,
        data=data,
        split=split,
        invisible=invisible,
        orders=orders,
        seed=seed,
        sheet=sheet,
        encoding=encoding,
        decimal=decimal,
        workers=workers,
        cpus_per_worker=cpus_per_worker,
        gpus_per_worker=gpus_per_worker,
    )
    print_json(result) if as_json else print_interventions(result)


def _cost(text: str) -> tuple[str, float]:
    group, _, number = text.rpartition("=")
    try:
        return group.strip(), float(number)
    except ValueError:
        raise UserError(f"--cost takes GROUP=N, such as 'has_size=2.5', not {text!r}.") from None


@app.command()
def leakage(
    run: Run,
    data: OtherData = None,
    split: SplitName = "test",
    seed: Seed = 0,
    workers: Workers = 1,
    cpus_per_worker: Cpus = None,
    gpus_per_worker: Gpus = None,
    as_json: Json = False,
    plugins: Plugins = None,
) -> None:
    """Say whether a concept model's prediction really rests on its concepts."""
    from cbm_jobs.analyses.leaking import leakage_table
    from cbm_jobs.output.tables import print_rows

    result = cbm_jobs.leakage(
        run,
        data=data,
        split=split,
        seed=seed,
        workers=workers,
        cpus_per_worker=cpus_per_worker,
        gpus_per_worker=gpus_per_worker,
    )
    if as_json:
        print_json(result)
    else:
        print_rows(leakage_table(result))
        print(f"\n{result['sentence']}")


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
