"""The job behind `cbm clean`, which drops, reweights or corrects labels in a new layer."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Literal

import pandas as pd

from cbm_core.errors import UserError, check_choice, short_list
from cbm_core.events import Emit, Notice
from cbm_core.storage.files import as_name_list, to_location
from cbm_jobs.common.parameter_types import (
    Column,
    DataPath,
    DecimalMark,
    InputFile,
    Name,
    OutputFolder,
    Shown,
)
from cbm_jobs.common.terminal import terminal
from cbm_jobs.label_noise.cleaned_layers import CHANGE_COLUMNS, EditedSplit, write_cleaned_layer
from cbm_jobs.label_noise.cleaner import Cleaner
from cbm_jobs.label_noise.judging import resolve_splits
from cbm_jobs.label_noise.output_files import REVIEWED, write_table
from cbm_jobs.label_noise.results import CleaningResult, SplitChanges
from cbm_shards.format.annotators import annotator_column
from cbm_shards.format.dataset import Dataset
from cbm_shards.format.source import WEIGHT, finding_column
from cbm_shards.packing.destination import check_destination, lock_destination
from cbm_shards.tables.table_files import TableFile

ACTIONS = ("reweight", "drop", "relabel")
MOST_SECOND_LABELS = 10  # in the result. The file has them all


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
    sheet: Name | None = None,
    encoding: Name | None = None,
    decimal: DecimalMark | None = None,
    quiet: bool = False,
) -> CleaningResult:
    """Drop, reweight or correct labels and concept values in a new layer, which copies no image.

    The layer's file changes.csv lists every change.

    Args:
        data: A packed data set, or a layer over one.
        out: A new folder for the layer.
        audit: A table that an audit wrote. Its scores decide which rows are suspect.
        suspects: What to do with the suspect rows of `audit`. By default, class labels are reweighted by one minus
            their score, and suspect real labels, findings and concept values are dropped.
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
    dataset = Dataset(data)
    folder = to_location(out)
    audits = [TableFile(file, sheet, encoding, decimal) for file in as_name_list(audit)]
    reviews = [TableFile(file, sheet, encoding, decimal) for file in as_name_list(reviewed)]
    dropped_annotators = as_name_list(drop_annotators)
    changeable = {name for choice in as_name_list(split) for name in resolve_splits(dataset, choice)}
    if not (audits or consensus or reviews or dropped_annotators):
        raise UserError("Say what to change, with --audit, --consensus, --reviewed or --drop-annotator.")
    _check_audit_options(bool(audits), suspects, threshold, dataset.schema.label.is_real)
    if audits and consensus:
        raise UserError("--audit and --consensus would each decide the same labels. Give one of them.")
    check_destination(folder)
    dataset.verify(checksums=False)
    column = annotator_column(dataset.schema, annotator)
    splits = {name: EditedSplit(dataset, name, column) for name in dataset.manifest.splits}

    with terminal(quiet) as emit:
        cleaner = Cleaner(dataset, splits, changeable, emit)
        for file in reviews:  # first, because the later steps leave reviewed rows alone
            cleaner.apply_review(file)
        if dropped_annotators:
            cleaner.drop_annotators(dropped_annotators, column)
        if consensus:
            cleaner.apply_consensus(TableFile(consensus, sheet, encoding, decimal))
        for file in audits:
            cleaner.apply_audit(file, suspects, threshold)

        parts = [change for edited in splits.values() for change in edited.changes]
        changes = pd.concat(parts, ignore_index=True) if parts else pd.DataFrame(columns=CHANGE_COLUMNS)
        second_labels = _rank_for_second_labels(cleaner.suggestions)
        with lock_destination(folder):
            write_table(folder / "changes.csv", changes.astype("category"))
            if len(second_labels):
                write_table(folder / "second-labels.csv", second_labels.assign(**{REVIEWED: ""}))
            write_cleaned_layer(dataset, folder, splits)
        layer = Dataset(folder)
        _warn_of_side_effects(dataset, layer, splits, emit)
    return {
        "splits": {
            name: _count_changes(
                changes[changes["split"] == name], layer.split(name).images, bool(layer.schema.label.findings)
            )
            for name in splits
        },
        "second_labels": second_labels[:MOST_SECOND_LABELS].astype(object).to_dict("records"),
    }


def _check_audit_options(has_audit: bool, suspects: str | None, threshold: float | None, is_label_real: bool) -> None:
    """Raise a `UserError` if `suspects` or `threshold` is invalid, or would have no effect."""
    if not has_audit and (suspects or threshold is not None):
        raise UserError("--suspects and --threshold need --audit.")
    if suspects:
        check_choice("--suspects", suspects, ACTIONS)
    if threshold is None:
        return
    if suspects in (None, "reweight"):
        raise UserError("--threshold needs --suspects drop, or --suspects relabel.")
    if not 0 <= threshold < (float("inf") if is_label_real else 1):
        allowed = "at least 0" if is_label_real else "at least 0 and below 1"
        raise UserError(f"--threshold must be {allowed}, not {threshold}.")


def _rank_for_second_labels(suggestions: Sequence[pd.DataFrame]) -> pd.DataFrame:
    """Rank the images by what a second label is `worth`, which is the probability that the suggested class is wrong."""
    columns = ["image", "suggested", "confidence"]
    rows = pd.concat([table[columns] for table in suggestions]) if suggestions else pd.DataFrame(columns=columns)
    rows = rows.dropna().drop_duplicates("image").sort_values("confidence", kind="stable")
    worth = (1 - rows["confidence"]).astype(float).round(4)
    return rows[["image", "suggested"]].astype("category").assign(worth=worth)


def _count_changes(changes: pd.DataFrame, images_left: int, has_findings: bool) -> SplitChanges:
    """Count one split's rows of changes.csv by their kind."""
    column = changes["column"]
    is_removed = changes["after"].isna()
    is_finding = column.astype(str).str.startswith(finding_column(""))
    counts: SplitChanges = {
        "images": images_left,
        "dropped": int(((column == "label") & is_removed).sum()),
        "relabelled": int(((column == "label") & ~is_removed).sum()),
        "reweighted": int((column == WEIGHT).sum()),
        "concept_values": int((~column.isin(["label", WEIGHT]) & ~is_finding).sum()),
    }
    return {**counts, "finding_values": int(is_finding.sum())} if has_findings else counts


def _warn_of_side_effects(before: Dataset, after: Dataset, splits: Mapping[str, EditedSplit], emit: Emit) -> None:
    """Warn if nothing has changed, if val or test has changed, or if a class has lost most of its weight in train."""
    if not any(split.is_edited for split in splits.values()):
        emit(Notice("No row has changed.", warning=True))
    for name in ("val", "test"):
        if name in splits and splits[name].changes:
            text = f"{name.capitalize()} has changed, so scores on it cannot be compared with earlier ones."
            emit(Notice(text, warning=True))
    classes = before.schema.label.classes
    if not classes or "train" not in splits:
        return
    shares_before = _class_shares(before)
    shares_after = _class_shares(after).reindex(shares_before.index, fill_value=0)
    if shrunk := [classes[code] for code in shares_before.index[shares_after < shares_before / 4]]:
        text = (
            f"{len(shrunk):,} of the classes lose over three quarters of their share of train: {short_list(shrunk, 4)}."
        )
        emit(Notice(text, warning=True))


def _class_shares(dataset: Dataset) -> pd.Series:
    """Return each class's share of the total weight of the training labels, indexed by the class's code."""
    rows = dataset.samples("train").annotations
    return pd.Series(rows.weights / len(rows.label)).groupby(rows.label).sum()
