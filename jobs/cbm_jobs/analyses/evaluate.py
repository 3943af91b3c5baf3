"""`cbm evaluate`."""

from functools import partial
from typing import Any, cast

from cbm_core.config import SubsetConfig
from cbm_core.errors import UserError, some
from cbm_core.evaluation.confusion import missed_classes, missed_sentence
from cbm_core.evaluation.metrics import Evaluation
from cbm_core.events import Emit, Notice
from cbm_core.plugins.registry import find
from cbm_core.saved.model import load_model
from cbm_core.saved.run_address import find_run
from cbm_core.schema import Schema, schema_for_scoring
from cbm_core.storage.files import locate
from cbm_distributed.launch.resources import resolve_resources
from cbm_distributed.worker.training import evaluate_run
from cbm_jobs.analyses import confusion_plots
from cbm_jobs.analyses.analysis import (
    Analysis,
    data_to_score,
    launch_for,
    record,
    warn_if_model_labelled,
    warn_if_trained_on,
)
from cbm_jobs.analyses.results import EvaluationResult
from cbm_jobs.common import plots
from cbm_jobs.common.parameter_types import DataPath, RunPath, SplitName
from cbm_jobs.common.terminal import terminal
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
    stored in the run's folder.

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
    dataset, suffix = data_to_score(run, data, split, quiet)
    schema = schema_for_scoring(model.schema, dataset.schema, model.predictor.predicts_concepts, shared)
    resources = resolve_resources(workers, cpus_per_worker, gpus_per_worker)
    with terminal(quiet) as emit:
        warn_if_trained_on(run, model.config, dataset, split, emit)
        if model.predictor.predicts_concepts:
            warn_if_model_labelled(model.schema, dataset.schema, emit)
        if split != "test" and not suffix and model.config.subset != SubsetConfig():
            emit(Notice(f"This scores all of {split}, of which the run used a subset."))
        if shared:
            _say_what_is_left_out(Dataset(dataset.folder, schema), dataset.schema, split, emit)
        if absent := [name for name in model.config.metrics if not find("metric", name)]:
            emit(Notice(f"These metrics are left out, since no --plugin defines them: {some(absent)}.", warning=True))
        if per_concept and not schema.concepts:
            emit(Notice("There are no concepts to score: the model predicts none, or the data has none.", warning=True))
        scores = launch_for(run, dataset, resources)(
            partial(evaluate_run, locate(run), dataset.folder, schema, split, per_class=True), emit
        )
        assert scores.per_class is not None
        if missed := missed_classes(scores.per_class["label"]):
            emit(Notice(missed_sentence(missed, split), warning=True))
        if shared:
            scores = scores._replace(
                per_concept={name: own for name, own in scores.per_concept.items() if own["count"]}
            )
        record(_analysis(f"evaluate-{split}{suffix}", scores), run, emit)
        if per_class and scores.per_class and any(scores.per_class.values()):
            record(_confusion_analysis(f"confusion-{split}{suffix}", scores.per_class, schema), run, emit)
        elif per_class:
            emit(Notice("There are no classes to score: the label and any concepts are real.", warning=True))
    result: dict[str, Any] = {**scores.metrics, **({"concepts": scores.per_concept} if per_concept else {})}
    return cast(EvaluationResult, {**result, "per_class": scores.per_class} if per_class else result)


def _confusion_analysis(name: str, per_class: dict[str, Any], schema: Schema) -> Analysis:
    matrices = [(schema.label.name, per_class["label"])] * bool(per_class["label"]) + [*per_class["concepts"].items()]
    table = [
        {"of": title, "true": true, "predicted": predicted, "count": count, "share": count / own["count"]}
        for title, matrix in matrices
        for true, own in matrix.items()
        for predicted, count in own["predicted"].items()
    ]
    plot = partial(confusion_plots.matrices, matrices, bool(per_class["label"]), name)
    return Analysis(name, per_class, table, [], plot)


def _say_what_is_left_out(scored: Dataset, own: Schema, split: str, emit: Emit) -> None:
    is_known = scored.samples(split).annotations.has_known_labels()
    if not is_known.any():
        raise UserError(f"The model knows the class of no {split} image.")
    if not is_known.all():
        classes = some([name for name in own.label.classes if name not in scored.schema.label.classes], 4)
        emit(
            Notice(
                f"{(~is_known).sum():,} of {len(is_known):,} images are left out, for their classes: {classes}.", True
            )
        )
    ours, theirs = ({concept.name for concept in schema.concepts} for schema in (scored.schema, own))
    if ours and ours != theirs:
        emit(
            Notice(
                f"These concepts are left out, since only one side has them: {some(sorted(ours ^ theirs), 4)}.", True
            )
        )


def _analysis(name: str, scores: Evaluation) -> Analysis:
    table: list[dict[str, Any]] = [{"concept": concept, **own} for concept, own in scores.per_concept.items()]
    if table:
        worst_first = sorted(table, key=lambda row: -row.get("error", row.get("rmse", 0)))
        plot = partial(
            plots.bars, worst_first, "concept", ["error", "macro_f1", "auc", "rmse"], f"{name}: worst concepts first"
        )
    else:
        table = [{"metric": metric, "value": value} for metric, value in scores.metrics.items()]
        plot = partial(plots.bars, table[1:], "metric", ["value"], name)
    return Analysis(name, {**scores.metrics, "concepts": scores.per_concept}, table, [scores.metrics], plot)
