"""Exact evaluation: every annotation row counts once, on any number of ranks."""

from collections import defaultdict

import torch
import torch.nn.functional as F
from torch import Tensor

from cbm_core.batch import BatchSource
from cbm_core.config import RunConfig
from cbm_core.errors import Diverged, UserError, suggest
from cbm_core.events import Emit, Progress, ignore
from cbm_core.heads import ConceptLayout
from cbm_core.method import Predictor
from cbm_core.ranks import Ranks
from cbm_core.schema import Schema

Metrics = dict[str, float]
HIGHER_IS_BETTER = frozenset({"accuracy"})


@torch.no_grad()
def evaluate(
    predictor: Predictor,
    schema: Schema,
    source: BatchSource,
    ranks: Ranks,
    emit: Emit = ignore,
    task: str = "evaluating",
) -> Metrics:
    predictor.eval()
    scores_concepts = predictor.predicts_concepts and schema.concepts
    layout = ConceptLayout(schema.concepts).to(ranks.device) if scores_concepts else None
    local: dict[str, list[Tensor]] = defaultdict(list)
    for done, on_host in enumerate(source.batches(), start=1):
        batch = on_host.to(ranks.device)
        prediction = predictor(batch.image)
        scores = {"row": batch.row, **_label_scores(batch.per_row(prediction.label), batch.label)}
        if layout is not None:
            scores["concept_gap"] = batch.per_row(layout.values(prediction.concept_logits)) - batch.concepts
        for name, values in scores.items():
            local[name].append(values)
        emit(Progress(task, done, len(source)))

    shares = ranks.gather({name: torch.cat(parts).cpu() for name, parts in local.items()})
    rows = {name: torch.cat([share[name] for share in shares]) for name in local}
    in_order = rows.pop("row").argsort()  # so that even the rounding is the same on any number of ranks
    return _summarise({name: values[in_order].double() for name, values in rows.items()}, schema)


def _label_scores(output: Tensor, label: Tensor) -> dict[str, Tensor]:
    if label.is_floating_point():
        return {"residual": output - label}
    return {"correct": output.argmax(1) == label, "nll": F.cross_entropy(output, label, reduction="none")}


def _summarise(rows: dict[str, Tensor], schema: Schema) -> Metrics:
    if schema.label.is_real:
        residual = rows["residual"]
        values = {"rmse": residual.square().mean().sqrt(), "mae": residual.abs().mean()}
    else:
        values = {"accuracy": rows["correct"].mean(), "nll": rows["nll"].mean()}
    if "concept_gap" in rows:
        values.update(_summarise_concepts(rows["concept_gap"], schema))
    if not all(value.isfinite() for value in values.values()):
        raise Diverged("The model's predictions are not finite. Try a lower optimizer.lr, with a new --out.")
    return {"count": len(next(iter(rows.values()))), **{name: value.item() for name, value in values.items()}}


def _summarise_concepts(gap: Tensor, schema: Schema) -> dict[str, Tensor]:
    """Means of per-concept scores, each over the rows where that concept is known."""
    ever_known = ~gap.isnan().all(0)
    is_real = torch.tensor([concept.kind == "real" for concept in schema.concepts])
    values = {}
    if (discrete := ever_known & ~is_real).any():
        values["concept_error"] = gap[:, discrete].abs().clamp(max=1).nanmean(0).mean()
    if (real := ever_known & is_real).any():
        values["concept_rmse"] = gap[:, real].square().nanmean(0).sqrt().mean()
    return values


def selection_metric(config: RunConfig, schema: Schema, predictor: Predictor) -> str | None:
    """The validation metric that chooses the epoch to keep, or None for the last epoch."""
    offered = ["rmse", "mae"] if schema.label.is_real else ["accuracy", "nll"]
    if predictor.predicts_concepts:
        offered += sorted({"concept_rmse" if c.kind == "real" else "concept_error" for c in schema.concepts})
    if config.select == "last":
        if config.patience:
            raise UserError("patience needs a metric to watch, and select=last has none.")
        return None
    if config.select == "auto":
        return offered[0]
    if config.select not in offered:
        raise UserError(f"select={config.select} is not measured for this method and data. {suggest('', offered)}")
    return config.select
