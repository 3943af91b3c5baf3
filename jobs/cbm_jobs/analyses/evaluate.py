"""The job behind `cbm evaluate`, which scores a trained model."""

from contextlib import nullcontext
from functools import partial
from typing import Any, cast

from cbm_core.config import SubsetConfig
from cbm_core.errors import UserError, short_list
from cbm_core.evaluation.confusion import describe_missed_classes, missed_classes
from cbm_core.evaluation.metrics import Evaluation
from cbm_core.evaluation.slices import SliceScore
from cbm_core.events import Emit, Notice
from cbm_core.plugins.registry import find_plugin
from cbm_core.saved.model import load_model
from cbm_core.saved.run_address import find_run
from cbm_core.schema import Schema, schema_for_scoring
from cbm_core.storage.files import to_location
from cbm_distributed.launch.resources import resolve_resources
from cbm_distributed.run_folder import RunFolder
from cbm_distributed.worker.evaluation import evaluate_run
from cbm_jobs.analyses.analysis import Analysis, store_analyses
from cbm_jobs.analyses.confusion_plots import draw_confusions
from cbm_jobs.analyses.results import EvaluationResult
from cbm_jobs.analyses.run_data import (
    make_launch,
    open_data_to_score,
    open_feature_store,
    warn_if_model_labelled,
    warn_if_trained_on,
)
from cbm_jobs.common import plots
from cbm_jobs.common.parameter_types import DataPath, RunPath, SplitName
from cbm_jobs.common.terminal import terminal
from cbm_jobs.runs.constant_guess import warn_if_no_better_than_constant
from cbm_shards.format.dataset import Dataset


def evaluate(
    run: RunPath,
    data: DataPath | None = None,
    split: SplitName = "test",
    *,
    per_concept: bool = False,
    per_class: bool = False,
    shared: bool = False,
    workers: int = 1,
    cpus_per_worker: int | None = None,
    gpus_per_worker: float | None = None,
    quiet: bool = False,
) -> EvaluationResult:
    """Score a trained model on one split of a data set.

    Val and test images of other data that the model has trained on are left out. A table and a plot of the scores are
    stored in the run's folder. If the data was packed with `metadata`, the label is also scored by each such column.

    Args:
        run: A finished run's folder, a sweep's folder for its winner, or an MLflow address such as models:/birds/1.
        data: The packed data set to score on. By default, the one that the run was trained on.
        split: The split to score.
        per_concept: Also give the scores of each concept.
        per_class: Also give the recall and the confusion matrix, for the label and for each concept.
        shared: Score only the classes and concepts that both the model and the data have.
        workers: The number of data-parallel workers. More than one runs on Ray Train.
        cpus_per_worker: The CPU cores of each worker. By default, an equal share of the machine's cores.
        gpus_per_worker: The GPUs of each worker. By default 1 if this machine has a GPU, and otherwise 0.
        quiet: Show only warnings.

    Returns:
        Each metric by its name.

    Raises:
        UserError: If the data does not fit the model, or the model has trained on every image of the split.
    """
    run = find_run(run)
    model = load_model(run)
    dataset, suffix = open_data_to_score(run, data, split, quiet)
    schema = schema_for_scoring(model.schema, dataset.schema, model.predictor.predicts_concepts, shared)
    launch = make_launch(run, dataset, resolve_resources(workers, cpus_per_worker, gpus_per_worker))
    with terminal(quiet) as emit:
        warn_if_trained_on(run, model.config, dataset, split, emit)
        if model.predictor.predicts_concepts:
            warn_if_model_labelled(model.schema, dataset.schema, emit)
        if split != "test" and not suffix and model.config.subset != SubsetConfig():
            emit(Notice(f"This scores all of {split}, of which the run used a subset."))
        if shared:
            _warn_of_what_is_not_shared(Dataset(dataset.folder, schema), dataset.schema, split, emit)
        if absent := [name for name in model.config.metrics if not find_plugin("metric", name)]:
            emit(
                Notice(
                    f"These metrics are left out, since no --plugin defines them: {short_list(absent)}.", warning=True
                )
            )
        if per_concept and not schema.concepts:
            emit(Notice("There are no concepts to score: the model predicts none, or the data has none.", warning=True))

        folder = RunFolder(to_location(run))
        with open_feature_store(folder) if model.config.backbone.frozen else nullcontext() as store:
            job = partial(evaluate_run, folder.path, dataset.folder, schema, split, store=store, per_class=True)
            evaluation = launch(job, emit)
        warn_if_no_better_than_constant(dataset, split, evaluation.metrics, emit)
        matrices = evaluation.per_class
        assert matrices is not None
        if missed := missed_classes(matrices["label"]):
            emit(Notice(describe_missed_classes(missed, split), warning=True))
        if unscored := [name for name, scores in (evaluation.per_finding or {}).items() if scores.get("auc") is None]:
            emit(
                Notice(
                    f"The means leave out findings that never vary in {split}: {short_list(unscored)}.", warning=True
                )
            )
        if shared:
            scored_concepts = {name: scores for name, scores in evaluation.per_concept.items() if scores["count"]}
            evaluation = evaluation._replace(per_concept=scored_concepts)
        analyses = [_metrics_analysis(f"evaluate-{split}{suffix}", evaluation)]
        if per_class and any(matrices.values()):
            analyses.append(_confusion_analysis(f"confusion-{split}{suffix}", matrices, schema.label.name))
        elif per_class and not evaluation.per_finding:
            emit(Notice("There are no classes to score: the label and any concepts are real.", warning=True))
        if evaluation.slices:
            analyses.append(_slices_analysis(f"slices-{split}{suffix}", evaluation.slices))
        store_analyses(analyses, run, emit)

    result: dict[str, Any] = dict(evaluation.metrics)
    if evaluation.per_finding:
        result["findings"] = evaluation.per_finding
    if per_concept:
        result["concepts"] = evaluation.per_concept
    if per_class:
        result["per_class"] = matrices
    if evaluation.slices:
        result["by"] = evaluation.slices
    return cast(EvaluationResult, result)


def _warn_of_what_is_not_shared(scored: Dataset, data_schema: Schema, split: str, emit: Emit) -> None:
    """Warn of the images and concepts that `shared` leaves out. Raise a `UserError` if no image is left.

    `scored` is the data as the model's schema codes it, and `data_schema` is the schema that it was packed with.
    """
    is_known = scored.samples(split).annotations.has_known_labels()
    if not is_known.any():
        raise UserError(f"The model knows the class of no {split} image.")
    if not is_known.all():
        classes = short_list([name for name in data_schema.label.classes if name not in scored.schema.label.classes], 4)
        text = f"{(~is_known).sum():,} of {len(is_known):,} images are left out, for their classes: {classes}."
        emit(Notice(text, warning=True))
    of_model = {concept.name for concept in scored.schema.concepts}
    of_data = {concept.name for concept in data_schema.concepts}
    if of_model and of_model != of_data:
        text = (
            f"These concepts are left out, since only one side has them: {short_list(sorted(of_model ^ of_data), 4)}."
        )
        emit(Notice(text, warning=True))


def _metrics_analysis(name: str, evaluation: Evaluation) -> Analysis:
    """Return what the run stores of its scores: a table and a chart of the concepts, or else of the metrics."""
    table: list[dict[str, Any]]
    if evaluation.per_concept:
        table = [{"concept": concept, **scores} for concept, scores in evaluation.per_concept.items()]
        worst_first = sorted(table, key=lambda row: -row.get("error", row.get("rmse", 0)))
        columns = ["error", "macro_f1", "auc", "rmse"]
        plot = partial(plots.bar_chart, worst_first, "concept", columns, f"{name}: worst concepts first")
    else:
        table = [{"metric": metric, "value": value} for metric, value in evaluation.metrics.items()]
        plot = partial(plots.bar_chart, [row for row in table if row["metric"] != "count"], "metric", ["value"], name)
    findings = {"findings": evaluation.per_finding} if evaluation.per_finding else {}
    return Analysis(
        name, {**evaluation.metrics, **findings, "concepts": evaluation.per_concept}, table, [evaluation.metrics], plot
    )


def _slices_analysis(name: str, slices: dict[str, list[SliceScore]]) -> Analysis:
    """Return what the run stores of its scores by metadata. They do not go to MLflow, since a value may be a name."""
    table = [{"column": column, **entry} for column, entries in slices.items() for entry in entries]
    bars = [{"part": f"{row['column']}: {row['value']}", "score": row["score"]} for row in table]
    return Analysis(name, {"by": slices}, table, [], partial(plots.bar_chart, bars, "part", ["score"], name))


def _confusion_analysis(name: str, matrices: dict[str, Any], label_name: str) -> Analysis:
    """Return what the run stores of its confusion `matrices`: a table with a row for each cell, and a figure."""
    table = [
        {"of": title, "true": true, "predicted": predicted, "count": count, "share": count / row["count"]}
        for title, matrix in [(label_name, matrices["label"]), *matrices["concepts"].items()]
        for true, row in matrix.items()
        for predicted, count in row["predicted"].items()
    ]
    plot = partial(draw_confusions, label_name, matrices["label"], matrices["concepts"], name)
    return Analysis(name, matrices, table, [], plot)
