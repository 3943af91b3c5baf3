"""What every rank runs for `cbm leakage`, `cbm probe` and `cbm audit`."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from cbm_core.errors import UserError
from cbm_core.evaluation.collecting import collect
from cbm_core.evaluation.leakage import measure_leakage
from cbm_core.evaluation.probes import TRUTH, activations, probe_layer
from cbm_core.events import Progress
from cbm_core.models.bottleneck import Correctable
from cbm_core.models.concepts import ConceptLayout
from cbm_core.models.method import Encoded
from cbm_core.models.solving import MOST_ROWS_TO_SOLVE
from cbm_core.ranks import Worker
from cbm_core.saved.model import SavedModel
from cbm_core.schema import Schema
from cbm_core.storage.files import Location
from cbm_distributed.worker.features import FeatureStage
from cbm_distributed.worker.judges import predictions
from cbm_distributed.worker.stage_data import encoded, open_loader
from cbm_distributed.worker.training import opened_model, torch_threads
from cbm_shards.format.concept_coverage import is_mostly_unknown
from cbm_shards.format.dataset import Dataset
from cbm_shards.format.samples import Samples


def encoded_rows(
    model: SavedModel, dataset: Dataset, split: str, store: Location, worker: Worker, most: int | None = None
) -> Encoded:
    samples = _with_features(model, dataset, split, store, worker)
    return encoded(model.predictor.encoder, samples, model.config, worker, most)


def _with_features(model: SavedModel, dataset: Dataset, split: str, store: Location, worker: Worker) -> Samples:
    """The backbone's output is a stored stage."""
    features = FeatureStage(model.predictor.encoder, model.config, dataset, split, store, worker).features()
    return replace(dataset.samples(split), features=features)


def leakage_run(
    run: Location, data: Location, schema: Schema, store: Location, split: str, seed: int, worker: Worker
) -> dict[str, Any]:
    dataset = Dataset(data, schema)
    with opened_model(run, worker) as model:

        def rows_of(name: str, most: int | None) -> Encoded | None:
            if not is_mostly_unknown(dataset, name):
                return encoded_rows(model, dataset, name, store, worker, most)
            rows = encoded_rows(model, dataset, name, store, worker)
            known = (~rows.concepts.isnan().all(1)).nonzero()[:most, 0]
            return Encoded(rows.features[known], rows.label[known], rows.concepts[known]) if len(known) else None

        train, scored = rows_of("train", MOST_ROWS_TO_SOLVE), rows_of(split, None)
        val = rows_of("val", MOST_ROWS_TO_SOLVE) if "val" in dataset.manifest.splits else None
    if not (train and scored):
        raise UserError(f"The controls are fitted on training images with concepts, and {data} has none.")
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


def _concept_logits(model: SavedModel, dataset: Dataset, split: str, store: Location, worker: Worker) -> Tensor:
    """For each image."""
    samples = _with_features(model, dataset, split, store, worker)
    logits = predictions(model.predictor, samples, model.config, worker, f"{split} concepts").concept_logits
    assert logits is not None
    return logits


def extremes_run(
    run: Location, data: Location, split: str, store: Location, count: int, worker: Worker
) -> tuple[list[list[int]], list[list[int]]]:
    """For each unit of the bottleneck, the images that show it most, and least."""
    with opened_model(run, worker) as model:
        logits = _concept_logits(model, Dataset(data), split, store, worker)
    values = ConceptLayout(model.schema.concepts).probabilities(logits.double()).T
    return values.topk(count).indices.tolist(), values.topk(count, largest=False).indices.tolist()


def doubts_run(run: Location, data: Location, schema: Schema, store: Location, worker: Worker) -> Tensor:
    """(training images, concepts): the entropy in bits. For a real concept, its distance from the mean."""
    with opened_model(run, worker) as model:
        logits = _concept_logits(model, Dataset(data, schema), "train", store, worker)
    layout = ConceptLayout(schema.concepts)
    units, owner = layout.probabilities(logits), layout.concept_of_unit
    bits = (torch.special.entr(units) + torch.special.entr(1 - units).where(layout.is_binary[owner], 0)) / math.log(2)
    by_unit: Tensor = bits.where(~layout.is_real[owner], units.abs().tanh())
    return by_unit.new_zeros(len(logits), len(schema.concepts)).index_add_(1, owner, by_unit)
