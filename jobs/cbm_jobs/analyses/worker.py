"""What the workers run to examine a finished model. Every rank must call each of these functions."""

import math
from dataclasses import replace
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor

from cbm_core.errors import UserError
from cbm_core.evaluation.collecting import collect_rows
from cbm_core.evaluation.leakage import measure_leakage
from cbm_core.evaluation.probes import TRUE_CONCEPTS, layer_activations, probe_layer
from cbm_core.events import Progress
from cbm_core.models.bottleneck import Correctable
from cbm_core.models.concepts import ConceptLayout
from cbm_core.models.method import EncodedRows
from cbm_core.models.solving import MOST_ROWS_TO_SOLVE
from cbm_core.ranks import Worker
from cbm_core.saved.model import SavedModel
from cbm_core.schema import Schema
from cbm_core.storage.files import Location
from cbm_distributed.worker.evaluation import opened_model
from cbm_distributed.worker.features import FeatureStage
from cbm_distributed.worker.judges import predict_samples
from cbm_distributed.worker.stage_data import encode_samples, open_loader
from cbm_distributed.worker.torch_settings import torch_threads
from cbm_jobs.analyses.results import LayerProbe
from cbm_shards.format.concept_coverage import describe_low_coverage
from cbm_shards.format.dataset import Dataset
from cbm_shards.format.samples import Samples


def encode_split(
    model: SavedModel, dataset: Dataset, split: str, store: Location, worker: Worker, most: int | None = None
) -> EncodedRows:
    """Return the encoder's features, the label and the concepts for each annotation row of a split.

    Args:
        model: The trained model.
        dataset: The data set.
        split: The split's name.
        store: The folder that keeps the backbone's output, so that the images are read only once.
        worker: This rank.
        most: A limit on how much of the split is encoded. By default there is none.
    """
    samples = _samples_with_features(model, dataset, split, store, worker)
    return encode_samples(model.predictor.encoder, samples, model.config, worker, most)


def _samples_with_features(model: SavedModel, dataset: Dataset, split: str, store: Location, worker: Worker) -> Samples:
    """Return a split's samples with the backbone's output, which is computed unless `store` has it already."""
    features = FeatureStage(model.predictor.encoder, model.config, dataset, split, store, worker).features()
    return replace(dataset.samples(split), features=features)


def _concept_logits(model: SavedModel, dataset: Dataset, split: str, store: Location, worker: Worker) -> Tensor:
    """Return the model's concept logits (images, units) for a split."""
    samples = _samples_with_features(model, dataset, split, store, worker)
    logits = predict_samples(model.predictor, samples, model.config, worker, f"{split} concepts").concept_logits
    assert logits is not None
    return logits


def measure_run_leakage(
    run: Location, data: Location, schema: Schema, store: Location, split: str, seed: int, worker: Worker
) -> dict[str, Any]:
    """Encode the data with a run's model, and return the result of `measure_leakage` for it.

    In a split where few images have concepts, only those images are used.

    Args:
        run: The folder of a run with a bottleneck.
        data: The packed data set.
        schema: The model's coding of the classes and concepts.
        store: The folder that keeps the backbone's output.
        split: The split to score.
        seed: The seed for the swap and for the random concepts.
        worker: This rank.
    """
    dataset = Dataset(data, schema)
    with opened_model(run, worker) as model:

        def usable_rows(name: str, most: int | None) -> EncodedRows | None:
            if not describe_low_coverage(dataset, name):
                return encode_split(model, dataset, name, store, worker, most)
            rows = encode_split(model, dataset, name, store, worker)
            known = (~rows.concepts.isnan().all(1)).nonzero()[:most, 0]
            return EncodedRows(rows.features[known], rows.label[known], rows.concepts[known]) if len(known) else None

        train = usable_rows("train", MOST_ROWS_TO_SOLVE)
        scored = usable_rows(split, None)
        val = usable_rows("val", MOST_ROWS_TO_SOLVE) if "val" in dataset.manifest.splits else None
    if not (train and scored):
        raise UserError(f"The controls are fitted on training images with concepts, and {data} has none.")
    with torch_threads(worker.threads):
        assert isinstance(model.predictor, Correctable)
        return measure_leakage(model.predictor.cpu(), train, val, scored, seed)


def fit_layer_probes(run: Location, data: Location, only_layer: str | None, worker: Worker) -> list[LayerProbe]:
    """Fit a linear probe for the concepts to each layer of a run's model. The ranks divide the layers between them.

    Args:
        run: The run's folder.
        data: A packed data set with concepts.
        only_layer: The name of the one layer to probe, or None for all.
        worker: This rank.

    Returns:
        The scores of each layer, from the input to the output.
    """
    dataset = Dataset(data)
    splits = {}
    with opened_model(run, worker) as model:
        for split in dataset.manifest.splits:
            loader = open_loader(dataset.samples(split), model.config, worker)
            per_row = partial(layer_activations, model.predictor)
            splits[split] = collect_rows(per_row, loader, worker.ranks, worker.emit, f"{split} activations")
    layers = [name for name in splits["train"] if name != TRUE_CONCEPTS and only_layer in (None, name)]
    local_layers = layers[worker.ranks.rank :: worker.ranks.size]
    local_scores = {}
    with torch_threads(worker.threads):
        for done, layer in enumerate(local_layers, start=1):
            local_scores[layer] = probe_layer(layer, splits, dataset.schema.concepts)
            worker.emit(Progress("fitting probes", done, len(local_layers)))
    scores = {layer: score for of_rank in worker.ranks.gather(local_scores) for layer, score in of_rank.items()}
    return [
        cast(LayerProbe, {"layer": layer, "width": splits["train"][layer].shape[1], **scores[layer]})
        for layer in layers
    ]


def find_extreme_images(
    run: Location, data: Location, split: str, store: Location, count: int, worker: Worker
) -> tuple[list[list[int]], list[list[int]]]:
    """Find the images on which each unit of a run's bottleneck is highest, and those on which it is lowest.

    Args:
        run: The folder of a run that predicts concepts.
        data: The packed data set.
        split: The split to search.
        store: The folder that keeps the backbone's output.
        count: The number of images to find at each end.
        worker: This rank.

    Returns:
        The numbers of the highest images and those of the lowest, each with a list for each unit.
    """
    with opened_model(run, worker) as model:
        logits = _concept_logits(model, Dataset(data), split, store, worker)
    values = ConceptLayout(model.schema.concepts).probabilities(logits.double()).T
    return values.topk(count).indices.tolist(), values.topk(count, largest=False).indices.tolist()


def measure_concept_uncertainty(
    run: Location, data: Location, schema: Schema, store: Location, worker: Worker
) -> Tensor:
    """Return how uncertain a run's model is about each concept of each training image (images, concepts).

    The measure is the entropy in bits. A real concept has none, so it gets the tanh of its distance from the mean.

    Args:
        run: The folder of a run that predicts concepts.
        data: The packed data set.
        schema: The model's coding of the classes and concepts.
        store: The folder that keeps the backbone's output.
        worker: This rank.
    """
    with opened_model(run, worker) as model:
        logits = _concept_logits(model, Dataset(data, schema), "train", store, worker)
    layout = ConceptLayout(schema.concepts)
    p = layout.probabilities(logits)  # (images, units)
    concept = layout.concept_of_unit
    entropy_of_no = torch.special.entr(1 - p).where(layout.is_binary[concept], 0)  # "no" has no unit
    bits = (torch.special.entr(p) + entropy_of_no) / math.log(2)
    by_unit: Tensor = bits.where(~layout.is_real[concept], p.abs().tanh())
    return by_unit.new_zeros(len(logits), len(schema.concepts)).index_add_(1, concept, by_unit)
