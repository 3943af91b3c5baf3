"""`cbm concepts` and `cbm label-next`."""

from typing import Annotated

import typer
from typer import Argument, Option

import cbm_jobs
from cbm_jobs.commands.common import (
    AnswersFile,
    Cpus,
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
MOST_ROWS = 40


@app.command()
def concepts(
    data: Annotated[str, Argument(metavar="DATA", help="A packed data set.")],
    phrases: Annotated[str, Option(metavar="FILE", help="A .txt with one on each line, or a table's column `phrase`.")],
    out: Annotated[str, Option(metavar="DATA2", help="A folder for the concepts. It refers to DATA's images.")],
    model: Annotated[
        str | None, Option(metavar="NAME", help="A CLIP or SigLIP of a hub or in a folder. By default, SigLIP 2 base.")
    ] = None,
    answers: AnswersFile = None,
    keep: Annotated[list[str] | None, Option(metavar="GLOB", help="Never drop these phrases. Repeatable.")] = None,
    backbone: Annotated[
        str | None, Option(metavar="NAME", help="The one that must be able to learn them. By default, ResNet-18.")
    ] = None,
    stages: Annotated[str | None, Option(metavar="DIR", help="For the embeddings. By default, DATA/stages.")] = None,
    precision: Annotated[str, Option(metavar="P", help="bf16, fp16, fp32, or the hardware's fastest.")] = "fastest",
    sheet: Sheet = None,
    encoding: Encoding = None,
    workers: Workers = 1,
    cpus_per_worker: Cpus = None,
    gpus_per_worker: Gpus = None,
    as_json: Json = False,
    plugins: Plugins = None,
) -> None:
    """Have a vision-language model label every image with your phrases. The same command again resumes."""
    from cbm_jobs.concepts.labelling import MODEL
    from cbm_jobs.output.tables import print_rows

    result = cbm_jobs.label_concepts(
        data,
        out,
        phrases,
        model=model or MODEL,
        answers=answers,
        keep=keep or (),
        backbone=backbone,
        stages=stages,
        precision=precision,
        sheet=sheet,
        encoding=encoding,
        workers=workers,
        cpus_per_worker=cpus_per_worker,
        gpus_per_worker=gpus_per_worker,
    )
    if as_json:
        print_json(result)
        return
    kept = sorted((row for row in result["phrases"] if not row["dropped"]), key=lambda row: row.get("auc", 1))
    print_rows([{k: v for k, v in row.items() if k not in ("phrase", "dropped", "detail")} for row in kept[:MOST_ROWS]])
    print(f"\n{out} has {result['kept']:,} concepts, model-labelled by {result['model']}.")
    if result["auc"] is None:
        print("Without answers, each share of yes is a guess, and a phrase that nearly fits is taken for true.")
        print("Answer for 30 random images and pass --answers, which checks the phrases and sets the shares.")
    else:
        print(f"Against the answers outside the test split, their mean AUC is {result['auc']:.3f}.")
    print(f"Every phrase is in {out}/phrases/analyses/phrases.csv.")


@app.command()
def label_next(
    run: Run,
    out: Annotated[str, Option(metavar="FILE.csv", help="A table to fill in, for `cbm pack --image-concepts`.")],
    images: Annotated[int, Option(metavar="N", help="How many to list.")] = 50,
    data: OtherData = None,
    workers: Workers = 1,
    cpus_per_worker: Cpus = None,
    gpus_per_worker: Gpus = None,
    as_json: Json = False,
    plugins: Plugins = None,
) -> None:
    """List the images whose concepts are most worth labelling next."""
    from cbm_jobs.output.tables import print_rows

    rows = cbm_jobs.label_next(
        run,
        out,
        images=images,
        data=data,
        workers=workers,
        cpus_per_worker=cpus_per_worker,
        gpus_per_worker=gpus_per_worker,
    )
    if as_json:
        print_json(rows)
    else:
        print_rows(rows[:MOST_ROWS])
        print(f"\n{out} has {len(rows):,} images. Fill it in, and pack again with --image-concepts {out}.")
