"""Computes a model's metrics exactly: every annotation row counts once, on any number of ranks."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from cbm_core.batch import Batch, BatchSource
from cbm_core.config import REPLACEABLE_METRICS, RunConfig
from cbm_core.errors import LOWER_LR_HINT, Diverged, UserError, suggest
from cbm_core.evaluation.collecting import Columns, collect_rows
from cbm_core.evaluation.concept_metrics import PerConcept, mean_concept_scores, score_concepts
from cbm_core.evaluation.confusion import concept_confusions, confusion_matrix
from cbm_core.evaluation.label_metrics import (
    FindingScores,
    balanced_accuracy,
    class_auc,
    grade_metrics,
    mean_finding_scores,
    score_findings,
)
from cbm_core.evaluation.slices import SliceScore
from cbm_core.events import Emit, ignore_event
from cbm_core.models.label_kinds import as_classes
from cbm_core.models.method import Prediction, Predictor
from cbm_core.plugins.registry import Registration, find_plugin, unknown_name_error
from cbm_core.ranks import Ranks
from cbm_core.schema import Label, Schema

Metrics = dict[str, float]
HIGHER_IS_BETTER = frozenset(
    {"accuracy", "top5_accuracy", "concept_f1", "concept_macro_f1", "concept_auc", *REPLACEABLE_METRICS}
)
TRUE_VALUES = ("label", "findings", "concepts")  # the collected columns that may be NaN
CALIBRATION_BINS = 15
MOST_LOGITS_FOR_AUC = 2**26  # ImageNet's val split fits. Of a larger one, the first rows count, which are random
MOST_LOGITS_FOR_JACKKNIFE = 2**22  # with more, `auc` is not computed again for each block


class Evaluation(NamedTuple):
    """A model's scores on one split."""

    metrics: Metrics  # with the `count` of rows
    per_concept: PerConcept
    per_class: dict[str, Any] | None = None  # the confusion matrices, under `label` and `concepts`
    without_block: dict[str, list[float]] | None = None  # each metric again, with each block of rows left out in turn
    row_errors: Tensor | None = None  # (rows,) 1 for a wrong class, the share of wrong findings, or the squared error
    slices: dict[str, list[SliceScore]] | None = None  # by the column of metadata
    clusters: Sequence[Any] | None = None  # the worst clusters of similar images
    per_finding: dict[str, FindingScores] | None = None


class Truth(NamedTuple):
    """The true values that a plug-in's metric compares a `Prediction` with."""

    label: Tensor  # (rows,) class numbers or real values, or (rows, findings) with NaN where a finding is unknown
    concepts: Tensor  # (rows, concepts) with NaN where a value is unknown


def evaluate_predictor(
    predictor: Predictor,
    schema: Schema,
    source: BatchSource,
    ranks: Ranks,
    emit: Emit = ignore_event,
    task: str = "",
    plugin_metrics: Sequence[str] = (),
    per_class: bool = False,
    blocks: Tensor | None = None,
) -> Evaluation:
    """Score a predictor on all the rows of a split. Every rank must call this.

    Args:
        predictor: The model. It is left in evaluation mode.
        schema: The label and the concepts that the rows have.
        source: This rank's batches.
        ranks: The processes that share the work.
        emit: Receives the progress.
        task: The name of the progress bar.
        plugin_metrics: The names of registered metrics to add. Those that do not apply to the model are left out.
        per_class: Whether to add the confusion matrices.
        blocks: (rows,) The block of each row. This adds `without_block`, from which a jackknife estimates how much the
            scores depend on the choice of images.

    Returns:
        The scores, which are the same on every rank.

    Raises:
        Diverged: If a prediction is not finite.
    """
    plugins = [_find_plugin_metric(name) for name in plugin_metrics if _plugin_metric_applies(name, schema, predictor)]
    has_concepts = bool(predictor.predicts_concepts and schema.concepts)

    label = schema.label
    thresholds = predictor.finding_thresholds(len(label.findings))
    logits_for_auc = _FirstRows(MOST_LOGITS_FOR_AUC // label.width)

    def per_row(batch: Batch) -> Columns:
        output, concept_logits = predictor(batch.image)
        columns = {"concepts": batch.concepts, "label": batch.label, "position": batch.row}
        if output is not None:
            output = batch.per_row(output)
            columns |= label_scores_per_row(output, batch.label)
            if label.classes:
                columns |= {**_confidence_and_top5(output, batch.label), "predicted": output.argmax(1)}
                logits_for_auc.add(batch, output)
            if plugins:
                columns["output"] = output
        if concept_logits is not None:
            columns["concept_logits"] = batch.per_row(concept_logits)
        return columns

    def built_in_scores(rows: Columns, logits: Tensor | None) -> tuple[Metrics, PerConcept]:
        per_concept = score_concepts(rows["concept_logits"], rows["concepts"], schema.concepts) if has_concepts else {}
        of_label = _all_label_metrics(label, rows, logits, thresholds) if predictor.predicts_label else {}
        return of_label | mean_concept_scores(per_concept), per_concept

    predictor.eval()
    rows = collect_rows(per_row, source, ranks, emit, task)
    if not all(values.isfinite().all() for name, values in rows.items() if name not in TRUE_VALUES):
        raise Diverged(f"The model's predictions are not finite. {LOWER_LR_HINT}")
    logits = logits_for_auc.gathered(ranks) if "predicted" in rows else None
    metrics, per_concept = built_in_scores(rows, logits)
    metrics |= {plugin.name: _plugin_value(plugin, rows) for plugin in plugins}
    result = Evaluation({"count": len(rows["concepts"]), **metrics}, per_concept)
    if blocks is not None:
        few_logits = logits if logits is not None and logits.numel() <= MOST_LOGITS_FOR_JACKKNIFE else None
        result = result._replace(
            without_block=_metrics_without_each_block(
                lambda part: built_in_scores(part, few_logits)[0], plugins, rows, blocks
            )
        )
    if per_class:
        result = result._replace(per_class=_confusion_matrices(rows, schema, has_concepts))
    if "findings" in rows:
        scores = score_findings(rows["finding_logits"], rows["findings"], thresholds)
        result = result._replace(per_finding=dict(zip(label.findings, scores, strict=True)))
    return result._replace(row_errors=_row_errors(rows, thresholds)) if predictor.predicts_label else result


class _FirstRows:
    """Keeps the values of the first `count` rows of a split that is read in order."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._parts: list[tuple[Tensor, Tensor]] = []
        self._images = 0  # that all ranks together have seen. Each has at least one row

    def add(self, batch: Batch, values: Tensor) -> None:
        """Keep the `values` of the rows of `batch`, unless the first rows are complete."""
        if self._images < self._count:
            self._parts.append((batch.row, values))
        self._images += batch.global_size

    def gathered(self, ranks: Ranks) -> Tensor:
        """Return the values from all `ranks` in the order of the rows, on the CPU. Every rank must call this."""
        rows, values = (torch.cat(column).cpu() for column in zip(*self._parts, strict=True))
        self._parts.clear()
        rows, values = map(torch.cat, zip(*ranks.gather((rows, values)), strict=True))
        return values[rows.argsort()[: self._count]]


def _all_label_metrics(label: Label, rows: Columns, logits: Tensor | None, thresholds: Sequence[float]) -> Metrics:
    """Return the label's metrics over `rows`. `logits` are those of the split's first rows, if `auc` is wanted."""
    metrics = label_metrics(rows, thresholds)
    if label.classes:
        metrics["balanced_accuracy"] = balanced_accuracy(rows["label"], rows["correct"])
    if logits is not None:
        is_kept = rows["position"] < len(logits)
        is_whole = int(is_kept.sum()) == len(logits)
        auc = class_auc(logits if is_whole else logits[rows["position"][is_kept]], rows["label"][is_kept])
        metrics |= {} if auc is None else {"auc": auc}
    return grade_metrics(rows["label"], rows["predicted"]) | metrics if label.is_ordinal else metrics


def _row_errors(rows: Columns, thresholds: Sequence[float]) -> Tensor:
    """Return the field `row_errors` of an `Evaluation`."""
    if "residual" in rows:
        return rows["residual"].square()
    if "correct" in rows:
        return 1 - rows["correct"].float()
    is_called = rows["finding_logits"].double().sigmoid() >= torch.tensor(thresholds)
    return (is_called.float() - rows["findings"]).abs().nanmean(1).nan_to_num(0)


def _confusion_matrices(rows: Columns, schema: Schema, has_concepts: bool) -> dict[str, Any]:
    """Return the label's matrix under `label`, and those of the concepts under `concepts`. Either can be empty."""
    matrices: dict[str, Any] = {"label": {}, "concepts": {}}
    if "predicted" in rows:
        matrices["label"] = confusion_matrix(rows["label"], rows["predicted"], schema.label.classes)
    if has_concepts:
        matrices["concepts"] = concept_confusions(rows["concept_logits"], rows["concepts"], schema.concepts)
    return matrices


def _metrics_without_each_block(
    built_in_metrics: Callable[[Columns], Metrics], plugins: Sequence[Registration], rows: Columns, blocks: Tensor
) -> dict[str, list[float]]:
    """Compute each metric with one block of rows left out at a time. Omit a metric that is ever undefined."""
    block_numbers = blocks.unique()
    if len(block_numbers) < 2:
        return {}
    values_of: dict[str, list[float]] = defaultdict(list)
    for block in block_numbers:
        rest = {name: column[blocks != block] for name, column in rows.items()}
        for name, value in built_in_metrics(rest).items():
            values_of[name].append(value)
        for plugin in plugins:
            with suppress(Exception):  # a plug-in's code may fail in any way if it loses its only row of a class
                values_of[plugin.name].append(_plugin_value(plugin, rest))
    return {name: values for name, values in values_of.items() if len(values) == len(block_numbers)}


def _plugin_value(plugin: Registration, rows: Columns) -> float:
    """Call a plug-in's metric on `rows`. Raise a `UserError` unless it returns one finite number."""
    prediction = Prediction(rows.get("output"), rows.get("concept_logits"))
    value = plugin.value(prediction, Truth(rows["label"], rows["concepts"]))
    if value is None or torch.as_tensor(value).numel() != 1 or not math.isfinite(value):
        raise UserError(f"The metric {plugin.name} of {plugin.origin} returned {value!s:.60}, not a finite number.")
    return float(value)


def _find_plugin_metric(name: str) -> Registration:
    if plugin := find_plugin("metric", name):
        return plugin
    raise unknown_name_error("metric", name, [])


def _plugin_metric_applies(name: str, schema: Schema, predictor: Predictor) -> bool:
    """Return True if the model predicts what the metric scores: concepts if `name` starts so, or else the label."""
    if name.startswith("concept"):
        return predictor.predicts_concepts and bool(schema.concepts)
    return predictor.predicts_label


def label_scores_per_row(output: Tensor, label: Tensor) -> Columns:
    """Compare `output` with `label` row by row: the `residual` for a real label, or `correct` and `nll` for classes.

    The metrics of findings need all rows at once, so their logits and true values are passed on.
    """
    if label.ndim == 2:
        return {"finding_logits": output, "findings": label}
    if label.is_floating_point():
        return {"residual": output - label}
    return {"correct": output.argmax(1) == label, "nll": F.cross_entropy(output, label, reduction="none")}


def label_metrics(rows: Columns, thresholds: Sequence[float] | None = None) -> Metrics:
    """Reduce the columns `rows`, as `label_scores_per_row` gives them, to the label's metrics.

    Findings get an F1 only if their `thresholds` are given.
    """
    if "findings" in rows:
        means = mean_finding_scores(score_findings(rows["finding_logits"], rows["findings"], thresholds))
        logits, truth = as_classes(rows["finding_logits"].double(), rows["findings"])
        of_values = label_metrics(label_scores_per_row(logits, truth) | _confidence_and_top5(logits, truth))
        del of_values["accuracy"]  # it rewards saying no to every rare finding
        return {name: value for name, value in (means | of_values).items() if thresholds or name != "f1"}
    if "residual" in rows:
        residual = rows["residual"].double()
        return {"rmse": residual.square().mean().sqrt().item(), "mae": residual.abs().mean().item()}
    column_of = {"accuracy": "correct", "top5_accuracy": "in_top5", "nll": "nll"}
    metrics = {name: rows[column].double().mean().item() for name, column in column_of.items() if column in rows}
    if "confidence" in rows:
        metrics["calibration_error"] = calibration_error(rows["confidence"], rows["correct"])
    return metrics


def _confidence_and_top5(logits: Tensor, label: Tensor) -> Columns:
    """Return each row's highest probability and, with over five classes, whether its label is in the top five."""
    columns = {"confidence": logits.softmax(1).amax(1)}
    if logits.shape[1] > 5:
        columns["in_top5"] = (logits.topk(5).indices == label[:, None]).any(1)
    return columns


def calibration_error(confidence: Tensor, correct: Tensor) -> float:
    """Return the expected calibration error, from each row's `confidence` and whether it is `correct`.

    It is the gap between confidence and accuracy in 15 bins of equal width, each weighted by its share of the rows.
    """
    bins = torch.bucketize(confidence.double(), torch.arange(1, CALIBRATION_BINS).double() / CALIBRATION_BINS)
    return bins.bincount(confidence.double() - correct.double()).abs().sum().item() / len(correct)


def is_higher_better(metric: str) -> bool:
    """Return True if a higher value of the built-in or registered `metric` means a better model."""
    plugin = find_plugin("metric", metric)
    return bool(plugin.options["higher_is_better"]) if plugin else metric in HIGHER_IS_BETTER


def metric_as_cost(metric: str, value: float) -> float:
    """Return the `value` of `metric` with the sign that makes lower better."""
    return -value if is_higher_better(metric) else value


def main_metrics(schema: Schema, predictor: Predictor) -> list[str]:
    """Return the names of the main metrics for `predictor` on data with this `schema`, the most important first.

    By default the first one chooses between models, and the others break a sweep's ties.
    """
    names = []
    if predictor.predicts_label:
        names += _main_label_metrics(schema.label)
    if predictor.predicts_concepts:
        names += sorted({"concept_rmse" if concept.kind == "real" else "concept_error" for concept in schema.concepts})
    return names


def _main_label_metrics(label: Label) -> list[str]:
    if label.findings:
        return ["auc", "average_precision", "nll"]
    if label.is_ordinal:
        return ["quadratic_kappa", "mae", "accuracy", "nll"]
    return ["rmse", "mae"] if label.is_real else ["accuracy", "nll"]


def measured_metrics(config: RunConfig, schema: Schema, predictor: Predictor) -> list[str]:
    """Return the names of all the metrics that a run measures, the main ones first. Any of them can choose a model.

    Args:
        config: The run's config, which may name the metrics of plug-ins.
        schema: The data's label and concepts.
        predictor: The model, which decides whether the label and the concepts are scored.
    """
    names = main_metrics(schema, predictor)
    if "accuracy" in names:
        if len(schema.label.classes) > 5:
            names.append("top5_accuracy")
        names += ["calibration_error", "balanced_accuracy", "auc"]
    elif "average_precision" in names:
        names += ["f1", "calibration_error"]
    if "concept_error" in names:
        names += ["concept_f1", "concept_macro_f1", "concept_auc"]
    of_plugins = [name for name in config.metrics if _plugin_metric_applies(name, schema, predictor)]
    return list(dict.fromkeys(names + of_plugins))


def selection_metric(config: RunConfig, schema: Schema, predictor: Predictor) -> str | None:
    """Return the name of the validation metric that chooses the epoch to keep, or None to keep the last epoch.

    Args:
        config: The run's config, whose key `select` decides.
        schema: The data's label and concepts.
        predictor: The model, which decides whether the label and the concepts are scored.

    Raises:
        UserError: If `select` names a metric that is not measured, or `patience` has no metric to watch.
    """
    measured = measured_metrics(config, schema, predictor)
    if config.select == "last":
        if config.patience:
            raise UserError("patience needs a metric to watch, and select=last has none.")
        return None
    if config.select == "auto":
        return measured[0]
    if config.select not in measured:
        raise UserError(f"select={config.select} is not measured for this method and data. {suggest('', measured)}")
    return config.select
