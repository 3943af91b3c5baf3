"""`cbm pack` for the papers' data sets."""

from typing import Annotated

import typer
from typer import Argument, Option

import cbm_jobs
from cbm_jobs.commands.common import Json, MaxSide, Out, Seed, show_summary

pack = typer.Typer()

AllowMissing = Annotated[bool, Option("--allow-missing", help="Pack the images that are there, and name the rest.")]
Cifar = Annotated[str | None, Option(metavar="DIR", help="Where cifar-10-batches-py is, if not beside SOURCE.")]
NoVal = Annotated[float, Option(metavar="F", help="Share of the training images to draw for val.")]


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
    show_summary(out, summary, as_json)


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
    show_summary(out, summary, as_json)


@pack.command("cifar10h")
def pack_cifar10h(
    source: Annotated[str, Argument(metavar="SOURCE", help="cifar10h-raw.csv, its zip, or their folder.")],
    out: Out,
    cifar: Cifar = None,
    annotators: Annotated[str, Option(metavar="WHICH", help="paper (41 poor ones and 41 others) or all.")] = "paper",
    val_fraction: NoVal = 0.0,
    seed: Seed = 0,
    as_json: Json = False,
) -> None:
    """Pack CIFAR-10H, with each label's annotator, experience and reaction time."""
    summary = cbm_jobs.pack_cifar10h(
        source, out, cifar=cifar, annotators=annotators, val_fraction=val_fraction, seed=seed
    )
    show_summary(out, summary, as_json)


@pack.command("cifar10n")
def pack_cifar10n(
    source: Annotated[str, Argument(metavar="SOURCE", help="CIFAR-10_human.pt, or its folder.")],
    out: Out,
    cifar: Cifar = None,
    labels: Annotated[
        str, Option(metavar="WHICH", help="all (three per image), random1 to random3, worst or aggregate.")
    ] = "all",
    val_fraction: NoVal = 0.0,
    seed: Seed = 0,
    as_json: Json = False,
) -> None:
    """Pack CIFAR-10N, with each label's worker and work time."""
    summary = cbm_jobs.pack_cifar10n(source, out, cifar=cifar, labels=labels, val_fraction=val_fraction, seed=seed)
    show_summary(out, summary, as_json)


@pack.command("imagenet")
def pack_imagenet(
    source: Annotated[str, Argument(metavar="SOURCE", help="The folder of train/ and val/, or of the tar files.")],
    out: Out,
    val_labels: Annotated[
        str | None, Option(metavar="FILE", help="The devkit, LOC_val_solution.csv or a synset per line, if elsewhere.")
    ] = None,
    val_fraction: NoVal = 0.0,
    max_side: MaxSide = None,
    seed: Seed = 0,
    as_json: Json = False,
) -> None:
    """Pack ImageNet, with its 1,000 classes in the standard order."""
    summary = cbm_jobs.pack_imagenet(
        source, out, val_labels=val_labels, val_fraction=val_fraction, max_side=max_side, seed=seed
    )
    show_summary(out, summary, as_json)


@pack.command("imagenet-pi")
def pack_imagenet_pi(
    source: Annotated[str, Argument(metavar="SOURCE", help="The release's low_noise or high_noise folder.")],
    data: Annotated[str, Option("--data", metavar="DATA", help="What `cbm pack imagenet` made.")],
    out: Out,
    as_json: Json = False,
) -> None:
    """Join ImageNet-PI's published labels to a packed ImageNet, copying no image."""
    show_summary(out, cbm_jobs.pack_imagenet_pi(source, out, data=data), as_json)
