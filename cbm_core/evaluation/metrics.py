"""Exact evaluation: every annotation row counts once, on any number of ranks."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from cbm_core.batch import Batch, BatchSource
from cbm_core.config import BUILT_IN_METRICS, RunConfig
from cbm_core.errors import LOWER_RATE, Diverged, UserError, suggest
from cbm_core.evaluation.collecting import Columns, collect
from cbm_core.evaluation.concept_metrics import PerConcept, mean_scores, score_concepts
from cbm_core.evaluation.confusion import concept_confusions, confusion
from cbm_core.events import Emit, ignore
from cbm_core.models.method import Prediction, Predictor
from cbm_core.plugins.registry import Registration, find, unknown
from cbm_core.ranks import Ranks
from cbm_core.schema import Schema

Metrics = dict[str, float]
HIGHER_IS_BETTER = frozenset({"accuracy", "top5_accuracy", "concept_f1", "concept_macro_f1", "concept_auc"})
CALIBRATION_BINS = 15


class Evaluation(NamedTuple):
    metrics: Metrics
    per_concept: PerConcept
    per_class: dict[str, Any] | None = None
    without_block: dict[str, list[float]] | None = None  # each metric again, with each block of rows left out in turn


class Truth(NamedTuple):
    """What a plug-in's metric compares a `Prediction` with. Both have an entry for each annotation row of the split."""

    label: Tensor
    concepts: Tensor


def evaluate(
    predictor: Predictor,
    schema: Schema,
    source: BatchSource,
    ranks: Ranks,
    emit: Emit = ignore,
    task: str = "",
    plugin_metrics: Sequence[str] = (),
    per_class: bool = False,
    blocks: Tensor | None = None,
) -> Evaluation:
    """Score a predictor on all the rows of `source`. Every rank must call this.

    `task` names the progress bar. `per_class` adds the confusion matrices. `blocks` gives each row the number of a
    block, and adds `without_block`, from which a jackknife estimates how much the scores depend on the images drawn.
    """
    plugins = [_plugin_metric(name) for name in plugin_metrics if _applies(name, schema, predictor)]

    def per_row(batch: Batch) -> Columns:
        label, concept_logits = predictor(batch.image)
        columns = {} if label is None else label_scores(batch.per_row(label), batch.label)
        if label is not None and not schema.label.is_real:
            columns |= _ranking_scores(batch.per_row(label), batch.label)
        if per_class and label is not None and not schema.label.is_real:
            columns |= {"label": batch.label, "predicted": batch.per_row(label.argmax(1))}
        if plugins:
            columns |= {"label": batch.label, **({} if label is None else {"output": batch.per_row(label)})}
        if concept_logits is not None:
            columns["concept_logits"] = batch.per_row(concept_logits)
        return {**columns, "concepts": batch.concepts}

    predictor.eval()
    rows = collect(per_row, source, ranks, emit, task)
    truth = rows["concepts"]
    if not all(values.isfinite().all() for name, values in rows.items() if name != "concepts"):
        raise Diverged(f"The model's predictions are not finite. {LOWER_RATE}")
    has_concepts = bool(predictor.predicts_concepts and schema.concepts)

    def score(rows: Columns) -> tuple[Metrics, PerConcept]:
        per_concept = score_concepts(rows["concept_logits"], rows["concepts"], schema.concepts) if has_concepts else {}
        of_label = label_metrics(rows) if predictor.predicts_label else {}
        return of_label | mean_scores(per_concept), per_concept

    metrics, per_concept = score(rows)
    metrics |= {plugin.name: _plugin_value(plugin, rows) for plugin in plugins}
    without_block = None
    if blocks is not None:
        without_block = _without_each_block(lambda part: score(part)[0], plugins, rows, blocks)
    confusions: dict[str, Any] = {}
    if per_class:
        confusions["label"] = (
            confusion(rows["label"], rows["predicted"], schema.label.classes) if "predicted" in rows else {}
        )
        confusions["concepts"] = (
            concept_confusions(rows["concept_logits"], truth, schema.concepts) if has_concepts else {}
        )
    return Evaluation({"count": len(truth), **metrics}, per_concept, confusions or None, without_block)


def _without_each_block(
    score: Callable[[Columns], Metrics], plugins: Sequence[Registration], rows: Columns, blocks: Tensor
) -> dict[str, list[float]]:
    """A metric that is undefined without one of the blocks is left out."""
    values: dict[str, list[float]] = defaultdict(list)
    numbers = blocks.unique()
    for number in numbers if len(numbers) > 1 else ():
        rest = {name: column[blocks != number] for name, column in rows.items()}
        for name, value in score(rest).items():
            values[name].append(value)
        for plugin in plugins:
            with suppress(Exception):  # a plug-in's code may fail in any way if it loses its only row of a class
                values[plugin.name].append(_plugin_value(plugin, rest))
    return {name: found for name, found in values.items() if len(found) == len(numbers)}


def _plugin_value(plugin: Registration, rows: Columns) -> float:
    prediction = Prediction(rows.get("output"), rows.get("concept_logits"))
    value = plugin.value(prediction, Truth(rows["label"], rows["concepts"]))
    if value is None or torch.as_tensor(value).numel() != 1 or not math.isfinite(value):
        raise UserError(f"The metric {plugin.name} of {plugin.origin} returned {value!s:.60}, not a finite number.")
    return float(value)


def _plugin_metric(name: str) -> Registration:
    if found := find("metric", name):
        return found
    raise unknown("metric", name, [])


def _applies(plugin_metric: str, schema: Schema, predictor: Predictor) -> bool:
    """As with the built-in metrics, the name says whether it scores concepts or the label."""
    if plugin_metric.startswith("concept"):
        return predictor.predicts_concepts and bool(schema.concepts)
    return predictor.predicts_label


def label_scores(output: Tensor, label: Tensor) -> Columns:
    if label.is_floating_point():
        return {"residual": output - label}
    return {"correct": output.argmax(1) == label, "nll": F.cross_entropy(output, label, reduction="none")}


def label_metrics(rows: Columns) -> Metrics:
    if "residual" in rows:
        residual = rows["residual"].double()
        return {"rmse": residual.square().mean().sqrt().item(), "mae": residual.abs().mean().item()}
    names = {"accuracy": "correct", "top5_accuracy": "in_top5", "nll": "nll"}
    metrics = {name: rows[column].double().mean().item() for name, column in names.items() if column in rows}
    if "confidence" in rows:
        metrics["calibration_error"] = calibration_error(rows["confidence"], rows["correct"])
    return metrics


def _ranking_scores(logits: Tensor, label: Tensor) -> Columns:
    columns = {"confidence": logits.softmax(1).amax(1)}
    if logits.shape[1] > 5:
        columns["in_top5"] = (logits.topk(5).indices == label[:, None]).any(1)
    return columns


def calibration_error(confidence: Tensor, correct: Tensor) -> float:
    """The gap between confidence and accuracy within equal bins of confidence, weighted by their rows."""
    bins = torch.bucketize(confidence.double(), torch.arange(1, CALIBRATION_BINS).double() / CALIBRATION_BINS)
    return bins.bincount(confidence.double() - correct.double()).abs().sum().item() / len(correct)


def is_higher_better(metric: str) -> bool:
    plugin = None if metric in BUILT_IN_METRICS else find("metric", metric)
    return bool(plugin.options["higher_is_better"]) if plugin else metric in HIGHER_IS_BETTER


def cost(metric: str, value: float) -> float:
    """Lower is better."""
    return -value if is_higher_better(metric) else value


def main_metrics(schema: Schema, predictor: Predictor) -> list[str]:
    """The first chooses between models by default, and the others break a sweep's ties."""
    offered = []
    if predictor.predicts_label:
        offered += ["rmse", "mae"] if schema.label.is_real else ["accuracy", "nll"]
    if predictor.predicts_concepts:
        offered += sorted({"concept_rmse" if c.kind == "real" else "concept_error" for c in schema.concepts})
    return offered


def measured_metrics(config: RunConfig, schema: Schema, predictor: Predictor) -> list[str]:
    """Any of these can choose between models."""
    names = main_metrics(schema, predictor)
    if "accuracy" in names:
        names += ["top5_accuracy"] * (len(schema.label.classes) > 5) + ["calibration_error"]
    if "concept_error" in names:
        names += ["concept_f1", "concept_macro_f1", "concept_auc"]
    return names + [name for name in config.metrics if _applies(name, schema, predictor)]


def selection_metric(config: RunConfig, schema: Schema, predictor: Predictor) -> str | None:
    """The validation metric that chooses the epoch to keep, or None for the last epoch."""
    offered = measured_metrics(config, schema, predictor)
    if config.select == "last":
        if config.patience:
            raise UserError("patience needs a metric to watch, and select=last has none.")
        return None
    if config.select == "auto":
        return offered[0]
    if config.select not in offered:
        raise UserError(f"select={config.select} is not measured for this method and data. {suggest('', offered)}")
    return config.select
