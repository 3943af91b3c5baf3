"""The commands that put a trained model to use."""

import sys
from typing import Annotated

import typer
from typer import Argument, Option

import cbm_jobs
from cbm_core.errors import UserError
from cbm_jobs.commands.common import (
    Annotator,
    AnswersFile,
    Cpus,
    Decimal,
    Encoding,
    Gpus,
    Json,
    OtherData,
    Plugins,
    Run,
    Sheet,
    SkipBadImages,
    SplitName,
    Workers,
    print_json,
)

app = typer.Typer()


@app.command()
def predict(
    run: Run,
    images: Annotated[
        list[str] | None, Argument(metavar="IMAGE_OR_FOLDER...", help="Folders are searched to any depth.")
    ] = None,
    split: Annotated[
        str | None, Option(metavar="NAME", help="In place of images, a split of a packed data set.")
    ] = None,
    data: OtherData = None,
    assignments: Annotated[
        list[str] | None,
        Option("--set", metavar="CONCEPT=VALUE", help="What if a concept or a group had this value? Repeatable."),
    ] = None,
    answers: AnswersFile = None,
    use: Annotated[
        str | None,
        Option(metavar="HOW", help="evidence or override. By default --answers are evidence, and --set overrides."),
    ] = None,
    explain: Annotated[bool, Option("--explain", help="Each concept's contribution, and which to check next.")] = False,
    maps: Annotated[str | None, Option(metavar="DIR", help="Gets a picture of where each concept is seen.")] = None,
    sheet: Sheet = None,
    encoding: Encoding = None,
    decimal: Decimal = None,
    skip_bad_images: SkipBadImages = False,
    as_csv: Annotated[bool, Option("--csv", help="Print a row for each image, for a spreadsheet.")] = False,
    as_json: Json = False,
    plugins: Plugins = None,
) -> None:
    """Give the label, its probabilities and the concepts of new images."""
    from cbm_core.evaluation.corrections import as_given, encode_corrections, parse_assignments
    from cbm_core.saved.model import read_card
    from cbm_core.storage import spreadsheets
    from cbm_jobs.output.prediction_tables import print_predictions, spreadsheet_row

    if as_csv and as_json:
        raise UserError("Choose one of --csv and --json.")
    concepts = read_card(run).schema.concepts
    corrections = parse_assignments(assignments or [], concepts)
    results = cbm_jobs.predict(
        run,
        images or None,
        corrections,
        answers=answers,
        use=use,
        split=split,
        data=data,
        explain=explain,
        maps=maps or False,
        sheet=sheet,
        encoding=encoding,
        decimal=decimal,
        skip_bad_images=skip_bad_images,
    )
    if as_json:
        print_json(results)
    elif as_csv:
        sys.stdout.write(spreadsheets.as_csv([spreadsheet_row(result, concepts) for result in results]))
    else:
        corrected = as_given(encode_corrections(corrections, concepts).codes[0].tolist(), concepts)
        print_predictions(results, corrected, {concept.name for concept in concepts if concept.kind == "binary"})
        if maps:
            print(f"\nThe maps are in {maps}.")


@app.command()
def report(
    run: Run,
    out: Annotated[str, Option(metavar="FILE.html", help="One page, which holds its images and needs no server.")],
    files: Annotated[
        list[str] | None, Argument(metavar="IMAGE_OR_FOLDER...", help="New images, in place of a split's.")
    ] = None,
    use: Annotated[
        str | None, Option(metavar="HOW", help="How answers count at first: evidence (the default) or override.")
    ] = None,
    data: OtherData = None,
    split: SplitName = "test",
    images: Annotated[
        int | None, Option(metavar="N", help="How many to show. By default 48 of a split, or all new images.")
    ] = None,
    skip_bad_images: SkipBadImages = False,
    annotator: Annotator = None,
    workers: Workers = 1,
    cpus_per_worker: Cpus = None,
    gpus_per_worker: Gpus = None,
    plugins: Plugins = None,
) -> None:
    """Write a page in which to explore a model: correct its concepts, or see the labels that it doubts."""
    cbm_jobs.report(
        run,
        out,
        files or None,
        use=use,
        skip_bad_images=skip_bad_images,
        data=data,
        split=split,
        images=images,
        annotator=annotator,
        workers=workers,
        cpus_per_worker=cpus_per_worker,
        gpus_per_worker=gpus_per_worker,
    )
    print(f"Open {out} in a browser.")


@app.command()
def export(
    run: Run,
    out: Annotated[str, Option(metavar="FILE", help="Such as model.onnx. Its description goes in FILE.json.")],
    kind: Annotated[
        str | None, Option("--format", metavar="FORMAT", help="onnx or pt2. By default, FILE's ending.")
    ] = None,
    use: Annotated[
        str | None,
        Option(metavar="HOW", help="How its input `corrections` counts: evidence (the default) or override."),
    ] = None,
    plugins: Plugins = None,
) -> None:
    """Write a model that runs without cbm-tram, at any batch size."""
    description = cbm_jobs.export(run, out, kind, use=use)
    for side in ("inputs", "outputs"):
        for name, meaning in description[side].items():
            print(f"{side[:-1]} {name}: {meaning}")
    print(f"\nThe model is {out}. {out}.json has the names and the resizing rule.")


@app.command()
def serve(
    run: Run,
    port: Annotated[int, Option(metavar="N", help="0 takes a free one.")] = 8000,
    host: Annotated[
        str, Option(metavar="ADDRESS", help="0.0.0.0 lets in other machines. There is no login.")
    ] = "127.0.0.1",
    use: Annotated[
        str | None,
        Option(metavar="HOW", help="How corrections count, unless a request says: evidence (the default) or override."),
    ] = None,
    batch_size: Annotated[int | None, Option(metavar="N", help="At most. By default 4, or on a GPU 64.")] = None,
    max_mb: Annotated[float, Option(metavar="MB", help="The largest request.")] = 32,
    plugins: Plugins = None,
) -> None:
    """Answer HTTP requests: images and people's answers in; labels, concepts and explanations out."""
    cbm_jobs.serve(run, host=host, port=port, use=use, batch_size=batch_size, max_mb=max_mb)
