"""What the workers run to examine a finished model. Every rank must call each of these functions."""

import math
from dataclasses import replace
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor

from cbm_core.batch import Batch
from cbm_core.errors import UserError
from cbm_core.evaluation.collecting import Columns, collect_rows
from cbm_core.evaluation.leakage import measure_leakage
from cbm_core.evaluation.probes import TRUE_CONCEPTS, layer_activations, probe_layer
from cbm_core.events import Notice, Progress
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
from cbm_distributed.worker.sampling import sample_for_concepts, sample_for_label, take_sample
from cbm_distributed.worker.stage_data import encode_samples, open_loader
from cbm_distributed.worker.torch_settings import torch_threads
from cbm_jobs.analyses.results import LayerProbe
from cbm_shards.format.concept_coverage import describe_low_coverage
from cbm_shards.format.dataset import Dataset
from cbm_shards.format.samples import Samples
from cbm_shards.hashed_rng import Indices

# A probe holds the outputs of all layers, which are some 70 kB for each row with a ResNet-50.
MOST_ROWS_TO_PROBE = 2**14
MOST_ROWS_TO_SCORE_PROBES = 2**13
MOST_IMAGES_FOR_EXTREMES = 2**15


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


def some_images(
    model: SavedModel, dataset: Dataset, split: str, images: Indices, store: Location, worker: Worker
) -> Samples:
    """Return these `images` of a split. Under half of a split is not worth computing the features of all for."""
    samples = dataset.samples(split)
    stage = FeatureStage(model.predictor.encoder, model.config, dataset, split, store, worker).stage
    if 2 * len(images) > len(samples) or worker.ranks.from_leader(stage.is_finished):
        samples = _samples_with_features(model, dataset, split, store, worker)
    return take_sample(samples, images)


def _concept_logits(model: SavedModel, samples: Samples, split: str, worker: Worker) -> Tensor:
    """Return the model's concept logits (images, units) for the `samples` of a split."""

    def per_row(batch: Batch) -> Columns:
        return {"logits": batch.per_row(model.predictor(batch.image).concept_logits)}

    model.predictor.eval()
    loader = open_loader(samples.with_one_row_each(), model.config, worker)
    return collect_rows(per_row, loader, worker.ranks, worker.emit, f"{split} concepts")["logits"]


def _announce_sample(worker: Worker, subject: str, split: str, used: int, total: int) -> None:
    """Say that `subject` uses only `used` of the `total` rows of a `split`, if that is so."""
    if used < total:
        worker.emit(Notice(f"{subject} uses a stratified sample of {used:,} of the {total:,} {split} rows."))


def measure_run_leakage(
    run: Location, data: Location, schema: Schema, store: Location, split: str, seed: int, worker: Worker
) -> dict[str, Any]:
    """Encode the data with a run's model, and return the result of `measure_leakage` for it.

    In a split where few images have concepts, only those images are used. Above 32,768 rows, a stratified
    sample of that size is used. The result also has the number of scored rows, as `count`.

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

        def usable_rows(name: str) -> EncodedRows | None:
            annotations = dataset.samples(name).annotations
            has_few = describe_low_coverage(dataset, name) is not None
            images = (sample_for_concepts if has_few else sample_for_label)(annotations, MOST_ROWS_TO_SOLVE)
            if not len(images):
                return None
            samples = some_images(model, dataset, name, images, store, worker)
            rows = encode_samples(model.predictor.encoder, samples, model.config, worker, None)
            if not has_few:
                _announce_sample(worker, "The test", name, len(rows.label), len(annotations.label))
                return rows
            known = (~rows.concepts.isnan().all(1)).nonzero()[:, 0]
            return EncodedRows(rows.features[known], rows.label[known], rows.concepts[known]) if len(known) else None

        names = [name for name in dataset.manifest.splits if name in ("train", "val", split)]
        rows = {name: usable_rows(name) for name in names}
    train, scored = rows["train"], rows[split]
    if not (train and scored):
        raise UserError(f"The controls are fitted on training images with concepts, and {data} has none.")
    with torch_threads(worker.threads):
        assert isinstance(model.predictor, Correctable)
        measured = measure_leakage(model.predictor.cpu(), train, rows.get("val"), scored, seed, worker.emit)
    return {**measured, "count": len(scored.label)}


def fit_layer_probes(
    run: Location, data: Location, only_layer: str | None, worker: Worker
) -> tuple[list[LayerProbe], dict[str, int]]:
    """Fit a linear probe for the concepts to each layer of a run's model. The ranks divide the layers between them.

    Args:
        run: The run's folder.
        data: A packed data set with concepts.
        only_layer: The name of the one layer to probe, or None for all.
        worker: This rank.

    Returns:
        The scores of each layer, from the input to the output. And the number of rows of each split that were used,
        which are a stratified sample of a large split.
    """
    dataset = Dataset(data)
    splits, counts = {}, {}
    with opened_model(run, worker) as model:
        for split in dataset.manifest.splits:
            samples = dataset.samples(split)
            most = MOST_ROWS_TO_PROBE if split == "train" else MOST_ROWS_TO_SCORE_PROBES
            images = sample_for_concepts(samples.annotations, most)
            if not len(images):  # no image has concepts, so any will do
                images = sample_for_label(samples.annotations, most)
            sample = take_sample(samples, images)
            counts[split] = len(sample.annotations.label)
            _announce_sample(worker, "Each probe", split, counts[split], len(samples.annotations.label))
            loader = open_loader(sample, model.config, worker)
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
    ], counts


def find_extreme_images(
    run: Location, data: Location, split: str, store: Location, count: int, worker: Worker
) -> tuple[list[list[int]], list[list[int]]]:
    """Find the images on which each unit of a run's bottleneck is highest, and those on which it is lowest.

    If there are over 32,768 images, a stratified sample of that size is searched.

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
    dataset = Dataset(data)
    images = sample_for_label(dataset.samples(split).with_one_row_each().annotations, MOST_IMAGES_FOR_EXTREMES)
    with opened_model(run, worker) as model:
        logits = _concept_logits(model, some_images(model, dataset, split, images, store, worker), split, worker)
    values = ConceptLayout(model.schema.concepts).probabilities(logits.double()).T
    highest, lowest = (values.topk(count, largest=largest).indices.numpy() for largest in (True, False))
    return images[highest].tolist(), images[lowest].tolist()


def measure_concept_uncertainty(
    run: Location, data: Location, schema: Schema, store: Location, worker: Worker
) -> tuple[Tensor, Tensor]:
    """Return how uncertain a run's model is about each concept of each training image, and its likeliest value.

    Both are (images, concepts). The measure is the entropy in bits. A real concept has none, so it gets the tanh of its
    distance from the mean.

    Args:
        run: The folder of a run that predicts concepts.
        data: The packed data set.
        schema: The model's coding of the classes and concepts.
        store: The folder that keeps the backbone's output.
        worker: This rank.
    """
    with opened_model(run, worker) as model:
        samples = _samples_with_features(model, Dataset(data, schema), "train", store, worker)
        logits = _concept_logits(model, samples, "train", worker)
    layout = ConceptLayout(schema.concepts)
    p = layout.probabilities(logits)  # (images, units)
    concept = layout.concept_of_unit
    entropy_of_no = torch.special.entr(1 - p).where(layout.is_binary[concept], 0)  # "no" has no unit
    bits = (torch.special.entr(p) + entropy_of_no) / math.log(2)
    by_unit: Tensor = bits.where(~layout.is_real[concept], p.abs().tanh())
    return by_unit.new_zeros(len(logits), len(schema.concepts)).index_add_(1, concept, by_unit), layout.likeliest(
        logits
    )
