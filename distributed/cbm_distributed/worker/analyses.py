"""What every rank runs for `cbm intervene`, `cbm probe` and `cbm audit`."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from cbm_core.batch import Batch
from cbm_core.evaluation.collecting import Columns, collect
from cbm_core.evaluation.interventions import Cases, Interventions, Invisible, Policy, expert_answers
from cbm_core.evaluation.label_audit import Opinions
from cbm_core.evaluation.probes import TRUTH, activations, probe_layer
from cbm_core.events import Progress
from cbm_core.models.bottleneck import Correctable
from cbm_core.ranks import Worker
from cbm_core.saved.model import SavedModel
from cbm_core.schema import Schema
from cbm_core.storage.files import Location
from cbm_distributed.worker.features import FeatureStage
from cbm_distributed.worker.stage_data import open_loader
from cbm_distributed.worker.training import opened_model, torch_threads
from cbm_shards.format.dataset import Dataset


@dataclass(frozen=True)
class InterventionOptions:
    policy: Policy
    split: str
    invisible: Invisible
    orders: int
    seed: int
    val_data: Location | None = None  # where the fixed order is chosen, if not in the data that is scored


def intervene_run(
    run: Location, data: Location, schema: Schema, store: Location, options: InterventionOptions, worker: Worker
) -> dict[str, Any]:
    """The backbone's output is a stored stage, so it is computed once for all points, orders and policies."""
    with opened_model(run, worker) as model:
        places = [(data, options.split), *([(options.val_data or data, "val")] if options.policy == "fixed" else [])]
        cases = [
            _cases(model, Dataset(path, schema), split, store, options.invisible, worker) for path, split in places
        ]
    with torch_threads(worker.threads):  # the rest is the CPU's work, also beside a GPU
        predictor = model.predictor.cpu()
        assert isinstance(predictor, Correctable)
        tested = Interventions(predictor, schema, cases[0])
        if options.policy == "random":
            return {
                "curve": tested.curve(_counted(tested.random_orders(options.orders, options.seed), options, worker))
            }
        if options.policy == "uncertain":
            return {"curve": tested.curve(iter([tested.most_uncertain_first()]))}
        turns = Interventions(predictor, schema, cases[1]).most_helpful_first()
        return {"curve": tested.curve(iter([turns])), "order": [tested.groups[group] for group in turns.argsort()]}


def _cases(
    model: SavedModel, dataset: Dataset, split: str, store: Location, invisible: Invisible, worker: Worker
) -> Cases:
    encoder = model.predictor.encoder
    features = FeatureStage(encoder, model.config, dataset, split, store, worker).features()
    samples = replace(dataset.samples(split), features=features)
    rows = collect(
        lambda batch: {"features": batch.per_row(encoder(batch.image)), "label": batch.label, "truth": batch.concepts},
        open_loader(samples, model.config, worker),
        worker.ranks,
    )
    is_invisible = torch.from_numpy(dataset.is_invisible(split))
    return Cases(rows["features"], rows["label"], expert_answers(rows["truth"], is_invisible, invisible))


def _counted(orders: Iterator[Tensor], options: InterventionOptions, worker: Worker) -> Iterator[Tensor]:
    for done, order in enumerate(orders, start=1):
        yield order
        worker.emit(Progress("random orders", done, options.orders))


def probe_run(run: Location, data: Location, only: str | None, worker: Worker) -> list[dict[str, Any]]:
    dataset = Dataset(data)
    with opened_model(run, worker) as model:
        splits = {
            split: collect(
                partial(activations, model.predictor),
                open_loader(dataset.samples(split), model.config, worker),
                worker.ranks,
                worker.emit,
                f"{split} activations",
            )
            for split in dataset.manifest.splits
        }
    with torch_threads(worker.threads):
        layers = [name for name in splits["train"] if name != TRUTH and only in (None, name)]
        own = layers[worker.ranks.rank :: worker.ranks.size]
        scores = {}
        for done, layer in enumerate(own, start=1):
            scores[layer] = probe_layer(layer, splits, dataset.schema.concepts)
            worker.emit(Progress("fitting probes", done, len(own)))
    scores = {layer: score for share in worker.ranks.gather(scores) for layer, score in share.items()}
    return [{"layer": layer, "width": splits["train"][layer].shape[1], **scores[layer]} for layer in layers]


def audit_run(run: Location, data: Location, schema: Schema, split: str, worker: Worker) -> Opinions:
    """The image-only model's view of each annotation row, in stored order."""
    with opened_model(run, worker) as model:

        def per_row(batch: Batch) -> Columns:
            output = batch.per_row(model.predictor(batch.image).label)
            columns = {"image": batch.per_row(batch.sample), "label": batch.label, "predicted": output}
            if schema.label.is_real:
                return columns
            log_p = output.double().log_softmax(1)
            columns["predicted_log_p"], columns["predicted"] = log_p.max(1)
            return {**columns, "label_log_p": log_p.gather(1, batch.label[:, None])[:, 0]}

        loader = open_loader(Dataset(data, schema).samples(split), model.config, worker)
        rows = collect(per_row, loader, worker.ranks, worker.emit, f"reading {split}")
    return {name: values.numpy() for name, values in rows.items()}
