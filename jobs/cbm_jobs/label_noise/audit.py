"""The job behind `cbm audit`, which finds wrong labels and unreliable annotators."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any, Literal, cast

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from cbm_core.errors import UserError, check_choice
from cbm_core.events import Emit, Notice, ignore_event
from cbm_core.storage.files import Location, as_name_list, to_location
from cbm_jobs.analyses.analysis import Analysis, store_analyses
from cbm_jobs.common import plots
from cbm_jobs.common.label_studio import check_project_folder
from cbm_jobs.common.parameter_types import (
    Column,
    DataPath,
    DecimalMark,
    Grades,
    InputFile,
    Name,
    OutputFile,
    OutputFolder,
    RunPath,
)
from cbm_jobs.common.terminal import terminal
from cbm_jobs.label_noise import summaries
from cbm_jobs.label_noise.concept_scores import FEWEST_LISTED, LISTED_SCORE, MOST_LISTED
from cbm_jobs.label_noise.display import confusions_text
from cbm_jobs.label_noise.judging import AuditTables, Hardware
from cbm_jobs.label_noise.output_files import (
    REVIEWED,
    SPOT_CHECK,
    check_table_replaceable,
    is_table_replaceable,
    replace_table,
)
from cbm_jobs.label_noise.outside_labels import LabelOptions, opened_labels
from cbm_jobs.label_noise.results import AuditResult, Suspect
from cbm_jobs.label_noise.review_tasks import write_review_tasks
from cbm_jobs.label_noise.spot_checks import item_columns, read_review, sample_numbers, with_verdicts
from cbm_jobs.label_noise.subjects import WHOLE_TABLE, AuditSubject, subject_of_probabilities, subject_of_run
from cbm_shards.format.dataset import Dataset
from cbm_shards.tables.table_files import TableFile

LABEL_COLUMNS = ["image", "label", "suggested", "score"]
CONCEPT_COLUMNS = ["image", "concept", "value", "suggested", "score"]
MOST_SUSPECTS = 10


def audit(
    run: RunPath | Any,
    out: OutputFile | None = None,
    *,
    data: DataPath | None = None,
    label_studio: OutputFolder | None = None,
    probabilities: InputFile | Any = None,
    image: Column | None = None,
    label: Column | Sequence[Column] = (),
    label_columns: Literal["raters", "classes"] | None = None,
    multi_label: bool = False,
    blank: Literal["unknown", "no"] | None = None,
    ordinal: bool = False,
    grades: Grades | Sequence[str] = (),
    missing: str | Sequence[str] | None = None,
    split: Literal["train", "val", "test", "all"] = "train",
    reviewed: InputFile | Sequence[InputFile] = (),
    sheet: Name | None = None,
    encoding: Name | None = None,
    decimal: DecimalMark | None = None,
    annotator: Column | None = None,
    folds: int | None = None,
    parallel: int | None = None,
    workers: int = 1,
    cpus_per_worker: int | None = None,
    gpus_per_worker: float | None = None,
    quiet: bool = False,
) -> AuditResult:
    """Find the labels and concept values that are probably wrong, and rank the annotators.

    Each value is compared with the other annotators' answers and with a judge, which is a model that did not train on
    that image. With `probabilities`, your own model is the judge, and nothing is trained. If the run predicts concepts,
    their table is written beside `out`, with `-concepts` in its name. A table of over 500,000 values of concepts or
    findings lists only the suspects. The same call resumes an audit.

    Args:
        run: A finished run's folder, a sweep's folder for its winner, or an MLflow address such as models:/birds/1.
            With `probabilities`, the labels: a table or a packed data set. In Python, also a DataFrame or an array.
        out: The CSV file that gets every label, the most suspect first. If it already holds a person's review, it is
            read and left as it is. In Python, without it the table is returned under `rows`.
        data: The packed data set to audit. By default, the one that the run was trained on.
        label_studio: A folder that gets the spot check and up to 300 suspects as tasks for Label Studio, with the
            suggestion filled in, and their labelling config. Give its JSON export as `reviewed`.
        probabilities: Another model's probabilities, from folds that did not train on the image. A table with a column
            for each class, such as cat or p_cat, or a .npy file. Rows match by a column of images, or else in order.
            In Python, also a DataFrame, or an array as from scikit-learn's `cross_val_predict`.
        image: In a table of labels, the column that names the images. By default `image` or `id`, or the row's number.
        label: In a table of labels, the column of the labels, by default `label`. Repeat it or give a glob for several.
        label_columns: What several columns of `label` are: each rater's answers, or a 0/1 column for each class.
        multi_label: The table has findings: a 0/1 column for each, or a list in a cell, such as a|b or none.
        blank: What an empty cell of findings means, by default unknown.
        ordinal: The table's classes are ordered grades. Numbers are put in order, and words need `grades`.
        grades: The grades from the lowest to the highest, such as none,mild,severe. It implies `ordinal`.
        missing: Another text that means no label in that table, such as -1.
        split: The split to audit. A table of labels is audited whole.
        reviewed: A table in which a person has filled in the column "reviewed". Verdicts on the random sample narrow
            the range for the number of wrong labels.
        sheet: The sheet to read in a workbook, if several sheets have the needed columns.
        encoding: The encoding of the files, such as cp1250, if the detected one is wrong.
        decimal: The decimal mark of the tables, a point or a comma, if it cannot be detected.
        annotator: The privileged column that names the annotators. By default, it is found by its name.
        folds: Judge the train split with this many networks like the run's, each trained without one fold. By
            default, linear heads on a frozen or pretrained backbone judge it, and otherwise 3 networks.
        parallel: The number of folds to train at a time. By default, as many as fit.
        workers: The number of data-parallel workers, for each fold and for reading the images. More than one runs on
            Ray Train.
        cpus_per_worker: The CPU cores of each worker. By default, an equal share of the machine's cores.
        gpus_per_worker: The GPUs of each worker. By default 1 if this machine has a GPU, and otherwise 0.
        quiet: Show only warnings.

    Returns:
        The range for the number of wrong labels, the most suspect labels, the annotators with the most reliable
        first, and the same figures for the concepts.

    Raises:
        UserError: If the data does not fit the model, a review cannot be read, or `out` holds some other file.
    """
    reading = TableFile("", sheet, encoding, decimal)
    label_options = LabelOptions(image, label, label_columns, multi_label, ordinal, grades, missing, blank)
    check_choice("--blank", blank or "no", ("unknown", "no"))
    path = None if out is None else to_location(out)
    if label_studio is not None:
        check_project_folder(to_location(label_studio))

    with terminal(quiet) as emit, ExitStack() as stack:
        if probabilities is None:
            label_options.refuse_unless_unset()
            hardware = Hardware(parallel, workers, cpus_per_worker, gpus_per_worker)
            subject = subject_of_run(run, data, split, annotator, folds, hardware, quiet, emit)
        elif data is not None or folds is not None:
            raise UserError("--data and --folds are for a run. With --probabilities, name the labels in its place.")
        else:
            labels = stack.enter_context(opened_labels(run, label_options, annotator, reading, emit))
            subject = subject_of_probabilities(labels, probabilities, split, annotator, reading, emit)
        whole = subject.whole_dataset
        paths = _output_paths(path, subject)
        reviews = [read_review(replace(reading, source=file), whole, emit) for file in as_name_list(reviewed)]
        for output in paths.values():  # before the slow part, so that a typing mistake is refused at once
            _read_review_in_output(output, whole, ignore_event)
        tables = subject.compute_tables()
        listed = _rows_to_list(tables, emit)
        reviews += _write_tables(paths, listed, subject, emit)
        if label_studio is not None:
            for noun, rows in listed.items():
                emit(Notice(write_review_tasks(to_location(label_studio), noun, rows, subject.dataset)))
        tables = _with_verdicts(tables, reviews)

        result = _summarise(tables, listed, subject, paths)
        _warn_of_incomplete_reviews(tables, result, emit)
        if subject.run is not None:
            store_analyses(_analysis(f"audit-{split}{subject.suffix}", tables, result), subject.run, emit)
        _suggest_further_audits(subject, annotator, emit)
        summaries.warn_of_weak_judge(tables, emit)
    if out is None:
        noun, rows = next(iter(listed.items()))
        in_order = rows.sort_values(["source_row", *(["concept"] if "concept" in rows else [])])
        return {**result, "rows": _table_to_review(in_order, noun, subject).reset_index(drop=True)}
    return result


def _output_paths(out: Location | None, subject: AuditSubject) -> dict[str, Location]:
    """Return the file for each table that the audit writes, by its noun: "label", "finding" or "concept"."""
    if out is None:
        return {}
    paths = {}
    if subject.judges_label:
        paths["finding" if subject.dataset.schema.label.findings else "label"] = out
    if subject.judges_concepts:
        paths["concept"] = out.parent / f"{out.name.removesuffix('.csv')}-concepts.csv" if paths else out
    return paths


def _rows_to_list(tables: AuditTables, emit: Emit) -> dict[str, pd.DataFrame]:
    """Return the rows of each table that is not empty, by its noun."""
    listed = {
        "label": tables.labels,
        "finding": tables.findings and _values_to_list(tables.findings, "findings", emit),
        "concept": _values_to_list(tables, "concepts", emit),
    }
    if all(rows is None for rows in listed.values()):
        raise UserError("The model predicts no label, and only real concepts, which are not audited.")
    return {noun: rows for noun, rows in listed.items() if rows is not None}


def _write_tables(
    paths: Mapping[str, Location], listed: Mapping[str, pd.DataFrame], subject: AuditSubject, emit: Emit
) -> list[pd.DataFrame]:
    """Write the `listed` rows to their `paths`, except over a person's review. Return the verdicts of those reviews."""
    reviews = []
    for noun, path in paths.items():  # a person may have saved a review in the meantime, so it is read again
        if (review := _read_review_in_output(path, subject.whole_dataset, emit)) is not None:
            text = f"{path} holds a review, so it is read and left as it is, with its earlier scores."
            emit(Notice(f"{text} For a new table, choose another --out, and pass this one as --reviewed."))
            reviews.append(review)
        elif noun in listed:
            replace_table(path, _table_to_review(listed[noun], noun, subject), "an audit")
    return reviews


def _with_verdicts(tables: AuditTables, reviews: Sequence[pd.DataFrame]) -> AuditTables:
    """Return `tables` with a person's verdicts from the `reviews`."""
    return tables._replace(
        labels=with_verdicts(tables.labels, reviews),
        concepts=with_verdicts(tables.concepts, reviews),
        findings=tables.findings and _with_verdicts(tables.findings, reviews),
    )


def _suggest_further_audits(subject: AuditSubject, stated_annotator: str | None, emit: Emit) -> None:
    """Say where the annotators were found, and how to audit what has been left out."""
    schema = subject.dataset.schema
    if subject.annotator and not stated_annotator:
        emit(Notice(f"The annotators are taken from the column {subject.annotator}. --annotator names another."))
    if not subject.annotator and any(feature.categories for feature in schema.privileged):
        emit(Notice("To rank the annotators too, name their column with --annotator."))
    if schema.concepts and not subject.judges_concepts:
        emit(Notice("To audit the concepts too, use a run that predicts them, such as one of `sequential`."))


def _read_review_in_output(path: Location, dataset: Dataset, emit: Emit) -> pd.DataFrame | None:
    """Return the verdicts that a person has put in the output file `path`, or None if the file may be replaced.

    Raises:
        UserError: If the file is neither an unchanged audit nor a review.
    """
    if is_table_replaceable(path):
        return None
    try:
        review = read_review(TableFile(path), dataset, emit)
    except UserError as error:
        raise UserError(
            f"{path} exists, and is not an audit as it was written. Choose another --out, or fix the file so that it "
            f"can be read as a review.\n{error}"
        ) from None
    if review.empty:
        check_table_replaceable(path, "an audit")
    return review


def _shown_columns(rows: pd.DataFrame, noun: str, subject: AuditSubject) -> pd.DataFrame:
    """Return the columns that users see of a table of labels, findings or concepts, as `noun` says."""
    first = LABEL_COLUMNS if noun == "label" else CONCEPT_COLUMNS
    last = ["annotator", "confidence", "split"] if subject.annotator else ["confidence", "split"]
    shown = rows[first + last].rename(columns={"concept": noun})
    return shown.assign(split=WHOLE_TABLE) if subject.is_table else shown


def _values_to_list(tables: AuditTables, plural: str, emit: Emit) -> pd.DataFrame | None:
    """Return the rows for a table of concepts or findings: all, or of very many those that a person can act on."""
    rows, sample = tables.scored_concepts, tables.concepts
    if rows is None or sample is None or len(sample) == sum(tables.concept_counts.values()):
        return rows
    suspects = int((rows["score"] > LISTED_SCORE).sum())
    if suspects > MOST_LISTED:
        text = f"The table of {plural} lists only the {MOST_LISTED:,} most suspect values, and there are more."
        emit(Notice(f"{text} To find the next ones, clean these, and audit the cleaned layer.", warning=True))
    items = [sample[key] for key in item_columns(sample)]
    is_in_spot_check = sample_numbers(sample).notna().groupby(items, observed=True).transform("any")
    is_suspect = np.arange(len(rows)) < min(max(suspects, FEWEST_LISTED), MOST_LISTED)
    return rows[is_suspect | is_in_spot_check.reindex(rows.index, fill_value=False)]


def _table_to_review(rows: pd.DataFrame, noun: str, subject: AuditSubject) -> pd.DataFrame:
    """Return the table to write, with the random sample numbered and an empty column for a person's verdicts."""
    table = _shown_columns(rows, noun, subject)
    if "random" in rows:  # a real label is never simply right or wrong, so it has no random sample
        table = table.assign(**{SPOT_CHECK: sample_numbers(rows)})
    return table.assign(**{REVIEWED: ""})


def _top_suspects(rows: pd.DataFrame, noun: str, subject: AuditSubject) -> list[Suspect]:
    top = _shown_columns(rows[:MOST_SUSPECTS], noun, subject)
    suspects: list[Suspect] = top.astype(object).replace({np.nan: None}).to_dict("records")
    return suspects


def _summarise(
    tables: AuditTables, listed: Mapping[str, pd.DataFrame], subject: AuditSubject, paths: Mapping[str, Location]
) -> AuditResult:
    """Build the audit's result from its `tables`, and from the rows that are `listed` in the files `paths`."""
    labels = tables.labels
    result: dict[str, Any] = {"count": 0, "wrong": None, "disputed": None, "suspects": [], "concepts": None}
    if labels is not None:
        result["count"] = len(labels)
        result["suspects"] = _top_suspects(labels, "label", subject)
        if summaries.has_classes(labels):
            result.update(summaries.summarise_noise(labels, "label"))
            result["splits"] = {
                WHOLE_TABLE if subject.is_table else split: summaries.summarise_noise(rows, "label")
                for split, rows in labels.groupby("split", observed=True)
            }
            result["doubted_classes"] = summaries.doubted_classes(labels)
    for noun, part in (("finding", tables.findings), ("concept", tables)):
        if part and part.concepts is not None:
            result[f"{noun}s"] = {
                **summaries.summarise_concept_sample(part.concepts, sum(part.concept_counts.values())),
                "file": str(paths.get(noun, "")),
                "listed": len(listed[noun]),
                "suspects": _top_suspects(listed[noun], noun, subject),
                "by_concept": summaries.noise_by_concept(part.concepts, part.concept_counts),
            }
    result["judge"] = tables.judge
    result["folds"] = tables.folds
    result["annotator_column"] = subject.annotator
    result["annotators"] = summaries.ranked_annotators(tables)
    return cast(AuditResult, result)


def _warn_of_incomplete_reviews(tables: AuditTables, result: AuditResult, emit: Emit) -> None:
    """Warn if a person has given verdicts, but too few of them on the random sample to narrow the range."""
    for rows, summary, noun in (
        (tables.labels, result, "labels"),
        (tables.findings and tables.findings.concepts, result.get("findings"), "findings"),
        (tables.concepts, result["concepts"], "concepts"),
    ):
        has_verdicts = rows is not None and "verdict" in rows and rows["verdict"].notna().any()
        if rows is None or summary is None or not has_verdicts or summary.get("reviewed") != 0:
            continue
        sample = sample_numbers(rows).dropna()
        done = rows["verdict"][sample.index].notna().sum()
        text = (
            f"The review of the {noun} does not give their total yet: it has {done} of the {len(sample)} random rows "
            f"of this data and split. Fill in the rows that have a number in the column {SPOT_CHECK}, from 1 upwards."
        )
        emit(Notice(text, warning=True))


def _analysis(name: str, tables: AuditTables, result: AuditResult) -> Analysis:
    """Return what the run stores of the audit: a table of the annotators or suspects, and a histogram of the scores."""
    rows = (tables.findings or tables).concepts if tables.labels is None else tables.labels
    assert rows is not None
    metrics = {"mean_score": float(rows["score"].mean())}
    for prefix, summary in (("wrong", result.get("findings", result)), ("wrong_concepts", result["concepts"])):
        if summary is not None and "low" in summary:
            metrics[f"{prefix}_low"] = summary["low"] / summary["count"]
            metrics[f"{prefix}_high"] = summary["high"] / summary["count"]
    annotators = [
        {**annotator, "confusions": confusions_text(annotator["confusions"])}
        if "confusions" in annotator
        else annotator
        for annotator in result["annotators"]
    ]
    of_values = result.get("findings") or result["concepts"]
    concept_suspects = of_values["suspects"] if of_values else []
    plot = partial(_score_histogram, rows["score"], f"{name}: how suspect the labels are")
    return Analysis(name, result, annotators or result["suspects"] or concept_suspects, [metrics], plot)


def _score_histogram(scores: pd.Series, title: str) -> Figure:
    figure, (axes,) = plots.new_figure(1, 6.5, 4, title)
    axes.hist(scores.to_numpy(), bins=40)
    axes.set(xlabel="score", ylabel="annotations")
    return figure
