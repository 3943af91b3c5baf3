"""`cbm pack` for folders, tables and shards, `cbm relabel` and `cbm inspect`."""

import sys
from typing import Annotated

import typer
from typer import Argument, Option

import cbm_jobs
from cbm_core.errors import UserError
from cbm_jobs.commands import data_sets
from cbm_jobs.commands.common import (
    Cpus,
    Decimal,
    Encoding,
    Gpus,
    Json,
    MaxSide,
    Out,
    Plugins,
    Seed,
    Sheet,
    SkipBadImages,
    print_json,
    show_summary,
)

app = typer.Typer()
pack = typer.Typer(no_args_is_help=True, help="Turn images and their annotations into a data set.")
pack.add_typer(data_sets.pack)
app.add_typer(pack, name="pack")

Split = Annotated[
    str | None,
    Option(metavar="COL", help="Holds train, val or test. By default found by its values. `none` draws the splits."),
]
Group = Annotated[
    str | None,
    Option(
        metavar="COL",
        help="Rows of one value stay in one split. By default a column such as patient_id. `none` for no groups.",
    ),
]
Concepts = Annotated[list[str] | None, Option(metavar="GLOB", help="Concept columns. Repeatable.")]
Privileged = Annotated[list[str] | None, Option(metavar="COL", help="Privileged information. Repeatable.")]
Kinds = Annotated[
    list[str] | None,
    Option(
        metavar="COL=KIND",
        help="Overrule a guess: binary, categorical, real (concepts) or numeric (PI). "
        "LABEL=categorical takes the labels as written.",
    ),
]
Missing = Annotated[
    list[str] | None, Option(metavar="TEXT", help="Also means missing. Repeatable. '' keeps NA as a category.")
]
Regression = Annotated[bool, Option("--regression", help="The label is a real value.")]
ValFraction = Annotated[
    float | None, Option(metavar="F", help="Share to draw for val: 0.1, or none if splits are given.")
]
TestFraction = Annotated[
    float | None, Option(metavar="F", help="Share to draw for test: 0.2, or none if splits are given.")
]
TestOnly = Annotated[bool, Option("--test-only", help="All rows are a test set, for `cbm evaluate --data`.")]
ClassConcepts = Annotated[
    str | None, Option(metavar="FILE", help="A table with a row for each class, and a column for each concept.")
]
ImageConcepts = Annotated[
    list[str] | None, Option(metavar="FILE", help="The same with a row for some of the images. Repeatable.")
]


@pack.command("folder")
def pack_folder(
    folder: Annotated[str, Argument(metavar="DIR", help="Holds a folder for each class, or train/, val/ and test/.")],
    out: Out,
    group: Annotated[
        str | None,
        Option(
            metavar="HOW",
            help="Keep groups in one split: `subfolder`, a regular expression for the path inside a class's folder, "
            "or `none`. By default, names such as patient_12.",
        ),
    ] = None,
    exclude: Annotated[
        list[str] | None, Option(metavar="GLOB", help="Files or folders of DIR to leave out. Repeatable.")
    ] = None,
    class_concepts: ClassConcepts = None,
    image_concepts: ImageConcepts = None,
    concepts: Concepts = None,
    kind: Kinds = None,
    missing: Missing = None,
    max_side: MaxSide = None,
    val_fraction: Annotated[
        float | None, Option(metavar="F", help="Share of train to draw for val: 0.1, unless there is a val/.")
    ] = None,
    test_fraction: Annotated[
        float | None, Option(metavar="F", help="The same for test: 0.2, unless there is a val/ or a test/.")
    ] = None,
    test_only: TestOnly = False,
    sheet: Sheet = None,
    encoding: Encoding = None,
    decimal: Decimal = None,
    skip_bad_images: SkipBadImages = False,
    seed: Seed = 0,
    as_json: Json = False,
) -> None:
    """Pack images that lie in a folder for each class, with any concepts of the classes or of some images."""
    summary = cbm_jobs.pack_folder(
        folder,
        out,
        group=group,
        exclude=exclude or (),
        class_concepts=class_concepts,
        image_concepts=image_concepts or (),
        concepts=concepts or (),
        kinds=_kinds(kind),
        missing=missing,
        max_side=max_side,
        val_fraction=val_fraction,
        test_fraction=test_fraction,
        test_only=test_only,
        sheet=sheet,
        encoding=encoding,
        decimal=decimal,
        skip_bad_images=skip_bad_images,
        seed=seed,
    )
    show_summary(out, summary, as_json)


@pack.command("table")
def pack_table(
    file: Annotated[str, Argument(metavar="FILE", help="CSV, TSV, xlsx, Parquet or JSON Lines.")],
    out: Out,
    image: Annotated[str, Option(metavar="COL", help="The column of image paths.")],
    label: Annotated[
        str, Option(metavar="COL", help="The column to predict, or a glob such as '*' for a 0/1 column for each class.")
    ],
    root: Annotated[str | None, Option(metavar="DIR", help="Where image paths start, if not beside FILE.")] = None,
    split: Split = None,
    group: Group = None,
    concepts: Concepts = None,
    class_concepts: ClassConcepts = None,
    image_concepts: ImageConcepts = None,
    privileged: Privileged = None,
    kind: Kinds = None,
    missing: Missing = None,
    regression: Regression = False,
    max_side: MaxSide = None,
    val_fraction: ValFraction = None,
    test_fraction: TestFraction = None,
    test_only: TestOnly = False,
    sheet: Sheet = None,
    encoding: Encoding = None,
    decimal: Decimal = None,
    skip_bad_images: SkipBadImages = False,
    seed: Seed = 0,
    as_json: Json = False,
) -> None:
    """Pack a table whose rows name an image, its label, and any concepts and privileged information."""
    summary = cbm_jobs.pack_table(
        file,
        out,
        image=image,
        label=label,
        root=root,
        split=split,
        group=group,
        concepts=concepts or (),
        class_concepts=class_concepts,
        image_concepts=image_concepts or (),
        privileged=privileged or (),
        kinds=_kinds(kind),
        missing=missing,
        regression=regression,
        max_side=max_side,
        val_fraction=val_fraction,
        test_fraction=test_fraction,
        test_only=test_only,
        sheet=sheet,
        encoding=encoding,
        decimal=decimal,
        skip_bad_images=skip_bad_images,
        seed=seed,
    )
    show_summary(out, summary, as_json)


@pack.command("webdataset")
def pack_webdataset(
    shards: Annotated[list[str], Argument(metavar="SOURCE...", help="Such as 'train-{000..127}.tar', or a folder.")],
    out: Out,
    label: Annotated[str, Option(metavar="KEY", help="The label's key in each .json. A .cls is `label`.")] = "label",
    classes: Annotated[
        str | None, Option(metavar="FILE", help="Names for the class numbers, one to a line; or `imagenet`.")
    ] = None,
    split: Split = None,
    group: Group = None,
    concepts: Concepts = None,
    privileged: Privileged = None,
    kind: Kinds = None,
    missing: Missing = None,
    regression: Regression = False,
    max_side: MaxSide = None,
    val_fraction: ValFraction = None,
    test_fraction: TestFraction = None,
    test_only: TestOnly = False,
    seed: Seed = 0,
    as_json: Json = False,
) -> None:
    """Pack WebDataset shards. Names with train, val or test give the splits, and JSON keys are the columns."""
    summary = cbm_jobs.pack_webdataset(
        shards,
        out,
        label=label,
        classes=classes,
        split=split,
        group=group,
        concepts=concepts or (),
        privileged=privileged or (),
        kinds=_kinds(kind),
        missing=missing,
        regression=regression,
        max_side=max_side,
        val_fraction=val_fraction,
        test_fraction=test_fraction,
        test_only=test_only,
        seed=seed,
    )
    show_summary(out, summary, as_json)


def _kinds(stated: list[str] | None) -> dict[str, str]:
    if malformed := [text for text in stated or () if "=" not in text]:
        raise UserError(f"--kind takes COL=KIND, such as age=real, not {malformed[0]!r}.")
    return dict(text.rsplit("=", 1) for text in stated or ())


@app.command()
def relabel(
    data: Annotated[str, Argument(metavar="DATA", help="A packed data set.")],
    out: Annotated[str, Option(metavar="DATA2", help="A folder for the new labels. It refers to DATA's images.")],
    models: Annotated[
        list[str] | None, Option(metavar="NAME", help="A timm model or a run. Repeatable. By default, the paper's 16.")
    ] = None,
    all_annotators: Annotated[bool, Option("--all-annotators", help="Every model labels every image.")] = False,
    beta: Annotated[float | None, Option(metavar="B", help="With it, 0.5. Lower gives noisier labels.")] = None,
    random_share: Annotated[
        float | None, Option(metavar="F", help="Without it, 0.1: the share of uniformly random labels.")
    ] = None,
    random_weights: Annotated[bool, Option("--random-weights", help="Try the job without downloads.")] = False,
    weights_gb: Annotated[
        float | None, Option(metavar="GB", help="The most weights that a worker holds. By default, half its memory.")
    ] = None,
    seed: Seed = 0,
    precision: Annotated[
        str | None, Option(metavar="P", help="bf16, fp16 or fp32. By default, the hardware's fastest.")
    ] = None,
    workers: Annotated[int, Option(metavar="N", help="More than one runs on Ray.")] = 1,
    cpus_per_worker: Cpus = None,
    gpus_per_worker: Gpus = None,
    as_json: Json = False,
    plugins: Plugins = None,
) -> None:
    """Have models label the training images, with privileged information. The same command again resumes."""
    from cbm_jobs.output.tables import print_rows

    result = cbm_jobs.relabel(
        data,
        out,
        models,
        all_annotators=all_annotators,
        beta=beta,
        random_share=random_share,
        random_weights=random_weights,
        weights_gb=weights_gb,
        precision=precision,
        seed=seed,
        workers=workers,
        cpus_per_worker=cpus_per_worker,
        gpus_per_worker=gpus_per_worker,
    )
    if as_json:
        print_json(result)
    else:
        print_rows(result["annotators"])
        print(f"\n{out} has {result['rows']:,} model labels, of which {result['agreement']:.1%} agree with {data}'s.")


@app.command()
def inspect(
    data: Annotated[str, Argument(metavar="DATA", help="A packed data set.")],
    rows: Annotated[bool, Option("--rows", help="Print the annotations as understood, as CSV.")] = False,
    verify: Annotated[bool, Option("--verify", help="Compare every file with its checksum.")] = False,
    as_json: Json = False,
) -> None:
    """Describe a data set, or check it."""
    from cbm_jobs.data.inspection import write_rows

    if rows and as_json:
        raise UserError("Choose one of --rows and --json.")
    summary = cbm_jobs.inspect(data, verify=verify)
    if rows:
        write_rows(data, sys.stdout)
    else:
        show_summary(data, summary, as_json)
    if verify:
        print("Every file matches its checksum.", file=sys.stderr)
