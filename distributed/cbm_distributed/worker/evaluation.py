"""Opens a finished run on each rank, and scores it on a split."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from cbm_core.evaluation.metrics import (
    Evaluation,
    evaluate_predictor,
)
from cbm_core.plugins.registry import find_plugin
from cbm_core.ranks import Ranks, Worker
from cbm_core.saved.model import SavedModel, load_model, move_to_device, with_inference_precision
from cbm_core.schema import Schema
from cbm_core.storage.files import Location
from cbm_distributed.worker.features import FeatureStage
from cbm_distributed.worker.stage_data import open_loader
from cbm_distributed.worker.torch_settings import torch_settings
from cbm_distributed.worker.weak_spots import scores_by_metadata, worst_clusters
from cbm_shards.format.dataset import Dataset
from cbm_shards.format.source import metadata_column


def evaluate_run(
    run: Location,
    data: Location,
    schema: Schema,
    split: str,
    worker: Worker,
    store: Location | None = None,
    per_class: bool = False,
    with_clusters: bool = False,
) -> Evaluation:
    """Score a finished run on one split. Every rank must call this.

    Args:
        run: The run's folder.
        data: The folder of the packed data.
        schema: The classes and concepts as which the data is read.
        split: The split to score. Images of classes that the model does not know are left out.
        worker: This rank.
        store: If given, the backbone's output is stored in this folder of stages, where other analyses reuse it.
        per_class: Whether to add the scores of each class.
        with_clusters: Whether to add the worst clusters of images, if the data has no metadata. This needs a `store`.

    Returns:
        The metrics and their details.
    """
    with opened_model(run, worker) as model:
        dataset = Dataset(data, schema)
        samples = dataset.samples(split)
        if store:
            stage = FeatureStage(model.predictor.encoder, model.config, dataset, split, store, worker)
            samples = replace(samples, features=stage.features())
        names = dataset.metadata_names(split)
        metadata = dataset.rows(split, list(map(metadata_column, names))).to_pandas().set_axis(names, axis=1)
        if not (is_known := samples.annotations.has_known_labels()).all():  # `cbm evaluate --shared` reports them
            metadata = metadata[is_known[samples.annotations.images]]
            samples = samples.take(np.flatnonzero(is_known))
        loader = open_loader(samples, model.config, worker)
        plugin_metrics = [name for name in model.config.metrics if find_plugin("metric", name)]
        scores = evaluate_predictor(
            model.predictor, schema, loader, worker.ranks, worker.emit, split, plugin_metrics, per_class
        )
    if scores.row_errors is not None and names:
        return scores._replace(slices=scores_by_metadata(scores.row_errors, metadata, samples, schema.label.is_real))
    if scores.row_errors is not None and with_clusters:
        assert samples.features is not None
        samples = replace(samples, features=samples.features[:, : model.predictor.encoder.object_width])
        return scores._replace(clusters=worst_clusters(scores.row_errors, samples, schema.label.is_real))
    return scores


@contextmanager
def opened_model(run: Location, worker: Worker) -> Iterator[SavedModel]:
    """Load the model in the folder `run` onto the worker's device, and yield it under `torch_settings`."""
    model = load_model(run)
    with torch_settings(model.config, worker, trains=False):
        move_to_device(
            model.predictor, with_inference_precision(model.config, worker.ranks), Ranks(device=worker.ranks.device)
        )
        yield model
