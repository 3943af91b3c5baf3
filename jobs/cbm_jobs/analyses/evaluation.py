"""`cbm evaluate`."""

from functools import partial
from typing import Any

from cbm_core.config import SubsetConfig
from cbm_core.errors import some
from cbm_core.evaluation.metrics import Evaluation
from cbm_core.events import Notice
from cbm_core.plugins.registry import find
from cbm_core.saved.model import load_model
from cbm_core.schema import schema_for_scoring
from cbm_core.storage.files import PathLike, locate
from cbm_distributed.launch.resources import resolve_resources
from cbm_distributed.worker.training import evaluate_run
from cbm_jobs.analyses.analysis import Analysis, data_of, launch_for, record, warn_if_trained_on
from cbm_jobs.output import plots
from cbm_jobs.output.terminal import terminal


def evaluate(
    run: PathLike,
    data: PathLike | None = None,
    split: str = "test",
    *,
    per_concept: bool = False,
    workers: int = 1,
    cpus_per_worker: int | None = None,
    gpus_per_worker: float | None = None,
    quiet: bool = False,
) -> dict[str, Any]:
    """Score a finished run on a split of its own data, or of other data with the same names."""
    model = load_model(run)
    dataset, suffix = data_of(run, data)
    dataset.split(split)
    schema = schema_for_scoring(model.schema, dataset.schema, model.predictor.predicts_concepts)
    resources = resolve_resources(workers, cpus_per_worker, gpus_per_worker)
    with terminal(quiet) as emit:
        warn_if_trained_on(run, model.config, dataset, split, emit)
        if split != "test" and not suffix and model.config.subset != SubsetConfig():
            emit(Notice(f"This scores all of {split}, of which the run used a subset."))
        if absent := [name for name in model.config.metrics if not find("metric", name)]:
            emit(Notice(f"These metrics are left out, since no --plugin defines them: {some(absent)}.", warning=True))
        if per_concept and not schema.concepts:
            emit(Notice("There are no concepts to score: the model predicts none, or the data has none.", warning=True))
        scores = launch_for(run, dataset, resources)(
            partial(evaluate_run, locate(run), dataset.folder, schema, split), emit
        )
        record(_analysis(f"evaluate-{split}{suffix}", scores), run, emit)
    return {**scores.metrics, "concepts": scores.per_concept} if per_concept else dict(scores.metrics)


def _analysis(name: str, scores: Evaluation) -> Analysis:
    table: list[dict[str, Any]] = [{"concept": concept, **own} for concept, own in scores.per_concept.items()]
    if table:
        worst_first = sorted(table, key=lambda row: -row.get("error", row.get("rmse", 0)))
        plot = partial(
            plots.bars, worst_first, "concept", ["error", "f1", "auc", "rmse"], f"{name}: worst concepts first"
        )
    else:
        table = [{"metric": metric, "value": value} for metric, value in scores.metrics.items()]
        plot = partial(plots.bars, table[1:], "metric", ["value"], name)
    return Analysis(name, {**scores.metrics, "concepts": scores.per_concept}, table, [scores.metrics], plot)
