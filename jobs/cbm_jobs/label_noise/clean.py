"""`cbm clean`."""

from collections.abc import Sequence
from typing import Annotated, Literal, cast

import pandas as pd

from cbm_core.errors import UserError, check_choice, some, suggest
from cbm_core.events import Emit, Notice
from cbm_core.storage.files import PathLike, listed, locate
from cbm_jobs.common.parameter_types import Column, DataPath, InputFile, OutputFolder, Shown
from cbm_jobs.common.terminal import terminal
from cbm_jobs.label_noise.cleaned_layers import CHANGES, EditedSplit, write_cleaned_layer
from cbm_jobs.label_noise.decisions import Decisions
from cbm_jobs.label_noise.judging import splits_named
from cbm_jobs.label_noise.output_files import REVIEWED, write_table
from cbm_jobs.label_noise.results import CleaningResult
from cbm_jobs.label_noise.returned_rows import Splits
from cbm_jobs.label_noise.returned_tables import TableFile
from cbm_shards.format.annotators import annotator_column
from cbm_shards.format.dataset import Dataset
from cbm_shards.format.source import WEIGHT
from cbm_shards.packing.destination import check_destination, claim

ACTIONS = ("reweight", "drop", "relabel")
Files = PathLike | Sequence[PathLike]
SECOND_LABELS = "second-labels.csv"


def clean(
    data: DataPath,
    out: OutputFolder,
    *,
    audit: InputFile | Sequence[InputFile] = (),
    suspects: Literal["reweight", "drop", "relabel"] | None = None,
    threshold: Annotated[float, Shown("SCORE")] | None = None,
    consensus: InputFile | None = None,
    reviewed: InputFile | Sequence[InputFile] = (),
    drop_annotators: Annotated[str, Shown("NAME")] | Sequence[str] = (),
    annotator: Column | None = None,
    split: Annotated[str, Shown("NAME")] | Sequence[str] = "train",
    sheet: Annotated[str, Shown("NAME")] | None = None,
    encoding: Annotated[str, Shown("NAME")] | None = None,
    decimal: Annotated[str, Shown("MARK")] | None = None,
    quiet: bool = False,
) -> CleaningResult:
    """Drop, reweight or correct labels and concept values in a new layer, which copies no image.

    The layer's file changes.csv lists every change.

    Args:
        data: A packed data set, or a layer over one.
        out: A new folder for the layer.
        audit: A table that an audit wrote. Its scores decide which rows are suspect.
        suspects: What to do with the suspect rows of `audit`. By default, class labels are reweighted by one minus
            their score, and suspect real labels and concept values are dropped.
        threshold: Drop or relabel the rows whose score is above this. By default 0.5, or 3 standard deviations for a
            real label.
        consensus: A table that a consensus wrote. Its labels replace those of the data.
        reviewed: A table in which a person has filled in the column "reviewed". These verdicts overrule the other
            options, also in any later cleaning.
        drop_annotators: An annotator whose rows are all dropped.
        annotator: The privileged column that names the annotators. By default, it is found by its name.
        split: A split that may change: train, val, test or all. By default, only train.
        sheet: The sheet to read in a workbook, if several sheets have the needed columns.
        encoding: The encoding of the files, such as cp1250, if the detected one is wrong.
        decimal: The decimal mark of the tables, a point or a comma, if it cannot be detected.
        quiet: Show only warnings.

    Returns:
        The number of changes in each split, and the images for which a second label is worth most.

    Raises:
        UserError: If the options contradict each other, a table does not fit the data, or `out` is in use.
    """
    dataset, folder, audits, people = Dataset(data), locate(out), listed(audit), listed(drop_annotators)
    changeable = {name for own in listed(split) for name in splits_named(dataset, own)}
    if not (audits or consensus or listed(reviewed) or people):
        raise UserError("Say what to change, with --audit, --consensus, --reviewed or --drop-annotator.")
    _check_action(dataset, bool(audits), suspects, threshold)
    if audits and consensus:
        raise UserError("--audit and --consensus would each decide the same labels. Give one of them.")
    check_destination(folder)
    dataset.verify(checksums=False)
    column = annotator_column(dataset.schema, annotator)
    splits = {name: EditedSplit(dataset, name, column) for name in dataset.manifest.splits}

    with terminal(quiet) as emit:
        decisions = Decisions(dataset, splits, changeable, emit)
        for path in listed(reviewed):
            decisions.review(TableFile(path, sheet, encoding, decimal))
        _drop_annotators(decisions, people, column)
        if consensus:
            decisions.take_consensus(TableFile(consensus, sheet, encoding, decimal))
        for path in audits:
            decisions.act_on_audit(TableFile(path, sheet, encoding, decimal), suspects, threshold)
        parts = [change for own in splits.values() for change in own.changes]
        changes = pd.concat(parts, ignore_index=True) if parts else pd.DataFrame(columns=CHANGES)
        worth = _worth_a_second_label(decisions.doubts)
        with claim(folder):
            write_table(folder / "changes.csv", changes.astype("category"))
            if len(worth):
                write_table(folder / SECOND_LABELS, worth.assign(**{REVIEWED: ""}))
            write_cleaned_layer(dataset, folder, splits)
        layer = Dataset(folder)
        _warn_of_losses(dataset, layer, splits, emit)
    return cast(
        CleaningResult,
        {
            "splits": {
                name: {"images": layer.split(name).images, **_counts(changes[changes["split"] == name])}
                for name in splits
            },
            "second_labels": worth[:10].astype(object).to_dict("records"),
        },
    )


def _check_action(dataset: Dataset, has_audit: bool, suspects: str | None, threshold: float | None) -> None:
    is_real = dataset.schema.label.is_real
    if not has_audit and (suspects or threshold is not None):
        raise UserError("--suspects and --threshold need --audit.")
    check_choice("--suspects", suspects or "drop", ACTIONS)
    if threshold is not None and suspects in (None, "reweight"):
        raise UserError("--threshold needs --suspects drop, or --suspects relabel.")
    if threshold is not None and not 0 <= threshold < (float("inf") if is_real else 1):
        raise UserError(f"--threshold must be at least 0{'' if is_real else ' and below 1'}, not {threshold}.")


def _drop_annotators(decisions: Decisions, people: Sequence[str], column: str | None) -> None:
    if people and column is None:
        raise UserError(
            "--drop-annotator needs the annotators' column. Pack it with --privileged, and name it with --annotator."
        )
    splits = [decisions.splits[name] for name in decisions.splits if name in decisions.changeable]
    known = {name for own in splits for name in own.rows["annotator"].dropna().unique()}
    if unknown := [name for name in people if name not in known]:
        where = " or ".join(own.name for own in splits)
        raise UserError(
            f"--drop-annotator: {column} has no {unknown[0]!r} in {where}. {suggest(unknown[0], sorted(known))}"
        )
    for own in splits:
        is_dropped = own.rows["annotator"].isin(people) & ~own.is_reviewed(None)
        own.drop(own.rows.index[is_dropped], "annotator")


def _worth_a_second_label(doubts: Sequence[pd.DataFrame]) -> pd.DataFrame:
    """A right label would mend an image as often as its best guess is wrong."""
    columns = ["image", "suggested", "confidence"]
    rows = pd.concat([own[columns] for own in doubts]) if doubts else pd.DataFrame(columns=columns)
    rows = rows.dropna().drop_duplicates("image").sort_values("confidence", kind="stable")
    return rows.assign(worth=(1 - rows["confidence"]).astype(float).round(4))[["image", "suggested", "worth"]].astype(
        {"image": "category", "suggested": "category"}
    )


def _counts(changes: pd.DataFrame) -> dict[str, int]:
    column, is_dropped = changes["column"], changes["after"].isna()
    kinds = {
        "dropped": (column == "label") & is_dropped,
        "relabelled": (column == "label") & ~is_dropped,
        "reweighted": column == WEIGHT,
        "concept_values": ~column.isin(["label", WEIGHT]),
    }
    return {name: int(own.sum()) for name, own in kinds.items()}


def _warn_of_losses(before: Dataset, after: Dataset, splits: Splits, emit: Emit) -> None:
    if not any(split.is_edited for split in splits.values()):
        emit(Notice("No row has changed.", warning=True))
    for name in ("val", "test"):
        if name in splits and splits[name].changes:
            emit(
                Notice(f"{name.capitalize()} has changed, so scores on it cannot be compared with earlier ones.", True)
            )
    if (classes := before.schema.label.classes) and "train" in splits:
        had, has = (_mass(own) for own in (before, after))
        if lost := [classes[code] for code in had.index[has.reindex(had.index, fill_value=0) < had / 4]]:
            emit(
                Notice(
                    f"{len(lost):,} of the classes lose over three quarters of their share of train: {some(lost, 4)}.",
                    True,
                )
            )


def _mass(dataset: Dataset) -> pd.Series:
    rows = dataset.samples("train").annotations
    return pd.Series(rows.weights / len(rows.label)).groupby(rows.label).sum()
