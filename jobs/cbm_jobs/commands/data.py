"""`cbm pack` and `cbm inspect`."""

import sys
from typing import Annotated, Any

import typer
from typer import Argument, Option

import cbm_jobs
from cbm_core.errors import UserError
from cbm_jobs.commands.common import Json, Seed, print_json

app = typer.Typer()
pack = typer.Typer(no_args_is_help=True, help="Turn images and their annotations into a data set.")
app.add_typer(pack, name="pack")

Out = Annotated[str, Option(metavar="DATA", help="A new folder for the data set.")]
MaxSide = Annotated[int | None, Option(metavar="N", help="Shrink larger images to this longest side.")]
AllowMissing = Annotated[bool, Option("--allow-missing", help="Pack the images that are there, and name the rest.")]
Cifar = Annotated[str | None, Option(metavar="DIR", help="Where cifar-10-batches-py is, if not beside SOURCE.")]
CifarVal = Annotated[float, Option(metavar="F", help="Share of the annotated images to draw for val.")]


@pack.command("table")
def pack_table(
    file: Annotated[str, Argument(metavar="FILE", help="CSV, TSV or Parquet, with one row per annotation.")],
    out: Out,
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
    max_side: MaxSide = None,
    val_fraction: Annotated[
        float | None, Option(metavar="F", help="Share to draw for validation: 0.1, or with --split none.")
    ] = None,
    test_fraction: Annotated[
        float | None, Option(metavar="F", help="Share to draw for testing: 0.2, or with --split none.")
    ] = None,
    test_only: Annotated[
        bool, Option("--test-only", help="All rows are a test set, for `cbm evaluate --data`.")
    ] = False,
    seed: Seed = 0,
    as_json: Json = False,
) -> None:
    """Pack a table whose rows name an image, its label, and any concepts and privileged information."""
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
        test_only=test_only,
        seed=seed,
    )
    _show(out, summary, as_json)


@pack.command("cub")
def pack_cub(
    source: Annotated[str, Argument(metavar="SOURCE", help="The CUB_200_2011 folder, or its .tgz.")],
    out: Out,
    concepts: Annotated[
        str,
        Option(
            metavar="WHICH", help="published (the paper's 112), vote (common in 10 classes) or answers (per image)."
        ),
    ] = "published",
    class_concepts: Annotated[
        str | None,
        Option(metavar="FILE", help="Each class's concepts, in place of a vote: class_id, then 0/1 columns."),
    ] = None,
    val_ids: Annotated[str | None, Option(metavar="FILE", help="The image ids of the val split.")] = None,
    val_fraction: Annotated[float | None, Option(metavar="F", help="Share of train to draw for val: 0.2.")] = None,
    allow_missing: AllowMissing = False,
    max_side: MaxSide = None,
    seed: Seed = 0,
    as_json: Json = False,
) -> None:
    """Pack the CUB-200-2011 birds, with concepts as in the concept bottleneck paper."""
    summary = cbm_jobs.pack_cub(
        source,
        out,
        concepts=concepts,
        class_concepts=class_concepts,
        val_ids=val_ids,
        val_fraction=val_fraction,
        allow_missing=allow_missing,
        max_side=max_side,
        seed=seed,
    )
    _show(out, summary, as_json)


@pack.command("oai")
def pack_oai(
    source: Annotated[str, Argument(metavar="SOURCE", help="The release's folder, or a table of cropped knees.")],
    out: Out,
    exclude: Annotated[str | None, Option(metavar="FILE", help="Patients, barcodes or images, one per line.")] = None,
    val_fraction: Annotated[float, Option(metavar="F", help="Drawn by patient.")] = 0.1,
    test_fraction: Annotated[float, Option(metavar="F", help="Drawn by patient.")] = 0.31,
    allow_missing: AllowMissing = False,
    seed: Seed = 0,
    as_json: Json = False,
) -> None:
    """Pack knee X-rays of the Osteoarthritis Initiative."""
    summary = cbm_jobs.pack_oai(
        source,
        out,
        exclude=exclude,
        val_fraction=val_fraction,
        test_fraction=test_fraction,
        allow_missing=allow_missing,
        seed=seed,
    )
    _show(out, summary, as_json)


@pack.command("cifar10h")
def pack_cifar10h(
    source: Annotated[str, Argument(metavar="SOURCE", help="cifar10h-raw.csv, its zip, or their folder.")],
    out: Out,
    cifar: Cifar = None,
    annotators: Annotated[str, Option(metavar="WHICH", help="paper (41 poor ones and 41 others) or all.")] = "paper",
    val_fraction: CifarVal = 0.0,
    seed: Seed = 0,
    as_json: Json = False,
) -> None:
    """Pack CIFAR-10H, with each label's annotator, experience and reaction time."""
    summary = cbm_jobs.pack_cifar10h(
        source, out, cifar=cifar, annotators=annotators, val_fraction=val_fraction, seed=seed
    )
    _show(out, summary, as_json)


@pack.command("cifar10n")
def pack_cifar10n(
    source: Annotated[str, Argument(metavar="SOURCE", help="CIFAR-10_human.pt, or its folder.")],
    out: Out,
    cifar: Cifar = None,
    labels: Annotated[
        str, Option(metavar="WHICH", help="all (three per image), random1 to random3, worst or aggregate.")
    ] = "all",
    val_fraction: CifarVal = 0.0,
    seed: Seed = 0,
    as_json: Json = False,
) -> None:
    """Pack CIFAR-10N, with each label's worker and work time."""
    summary = cbm_jobs.pack_cifar10n(source, out, cifar=cifar, labels=labels, val_fraction=val_fraction, seed=seed)
    _show(out, summary, as_json)


@app.command()
def inspect(
    data: Annotated[str, Argument(metavar="DATA", help="A packed data set.")],
    rows: Annotated[bool, Option("--rows", help="Print the annotations as understood, as CSV.")] = False,
    verify: Annotated[bool, Option("--verify", help="Compare every file with its checksum.")] = False,
    as_json: Json = False,
) -> None:
    """Describe a data set, or check it."""
    from cbm_jobs.inspection import write_rows

    if rows and as_json:
        raise UserError("Choose one of --rows and --json.")
    summary = cbm_jobs.inspect(data, verify=verify)
    if rows:
        write_rows(data, sys.stdout)
    else:
        _show(data, summary, as_json)
    if verify:
        print("Every file matches its checksum.", file=sys.stderr)


def _show(data: str, summary: dict[str, Any], as_json: bool) -> None:
    from cbm_jobs.inspection import print_summary

    print_json(summary) if as_json else print_summary(data, summary)
