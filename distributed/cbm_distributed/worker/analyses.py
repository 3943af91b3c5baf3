"""What every rank runs for `cbm leakage`, `cbm probe` and `cbm audit`."""

from dataclasses import replace
from functools import partial
from typing import Any

from cbm_core.batch import Batch
from cbm_core.evaluation.collecting import Columns, collect
from cbm_core.evaluation.label_audit import Opinions
from cbm_core.evaluation.leakage import measure_leakage
from cbm_core.evaluation.probes import TRUTH, activations, probe_layer
from cbm_core.events import Progress
from cbm_core.models.bottleneck import Correctable
from cbm_core.models.method import Encoded
from cbm_core.models.solving import MOST_ROWS_TO_SOLVE
from cbm_core.ranks import Worker
from cbm_core.saved.model import SavedModel
from cbm_core.schema import Schema
from cbm_core.storage.files import Location
from cbm_distributed.worker.features import FeatureStage
from cbm_distributed.worker.stage_data import encoded, open_loader
from cbm_distributed.worker.training import opened_model, torch_threads
from cbm_shards.format.dataset import Dataset


def encoded_rows(
    model: SavedModel, dataset: Dataset, split: str, store: Location, worker: Worker, most: int | None = None
) -> Encoded:
    """The backbone's output is a stored stage."""
    encoder = model.predictor.encoder
    features = FeatureStage(encoder, model.config, dataset, split, store, worker).features()
    return encoded(encoder, replace(dataset.samples(split), features=features), model.config, worker, most)


def leakage_run(
    run: Location, data: Location, schema: Schema, store: Location, split: str, seed: int, worker: Worker
) -> dict[str, Any]:
    dataset = Dataset(data, schema)
    with opened_model(run, worker) as model:
        train = encoded_rows(model, dataset, "train", store, worker, MOST_ROWS_TO_SOLVE)
        has_val = "val" in dataset.manifest.splits
        val = encoded_rows(model, dataset, "val", store, worker, MOST_ROWS_TO_SOLVE) if has_val else None
        scored = encoded_rows(model, dataset, split, store, worker)
    with torch_threads(worker.threads):
        assert isinstance(model.predictor, Correctable)
        return measure_leakage(model.predictor.cpu(), train, val, scored, seed)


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
