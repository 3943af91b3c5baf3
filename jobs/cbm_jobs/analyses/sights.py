"""What the workers run to tell seen concepts from recited ones, for `cbm leakage` and `cbm report`."""

from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from cbm_core.batch import Batch
from cbm_core.evaluation.collecting import Columns, collect_rows
from cbm_core.evaluation.recitation import ConceptSight, CoveredParts, judge_concepts, share_lost_when_covered
from cbm_core.models.concepts import ConceptLayout
from cbm_core.models.encoder import to_unit_range
from cbm_core.models.method import EncodedRows
from cbm_core.parts.encoder import PartEncoder
from cbm_core.parts.geometry import patch_centres
from cbm_core.parts.readers import concept_layer
from cbm_core.ranks import Worker
from cbm_core.saved.model import SavedModel
from cbm_core.schema import Schema
from cbm_core.storage.files import Location
from cbm_core.storage.stages import Stage
from cbm_core.storage.tensor_files import tensors_checksum
from cbm_distributed.worker.evaluation import opened_model
from cbm_distributed.worker.sampling import sample_for_concepts
from cbm_distributed.worker.stage_data import encode_with_folds, open_loader
from cbm_distributed.worker.torch_settings import solver_threads
from cbm_jobs.analyses.worker import some_images
from cbm_shards.format.concept_coverage import has_concepts
from cbm_shards.format.dataset import Dataset

VERSION = 1
MOST_ROWS = 2**13  # of each split
IMAGES_TO_COVER = 64
# A cover is a disc. Where no other part is nearer, it reaches twice as far, since a wing is larger than an eye.
COVER_RADIUS = 0.18  # as a share of the object's size


def judge_run_concepts(
    run: Location, data: Location, schema: Schema, store: Location, split: str, worker: Worker
) -> list[ConceptSight]:
    """Return each concept's verdict. Every rank must call this. The verdicts are stored, and then reused.

    Args:
        run: The folder of a run that predicts concepts and classes.
        data: The packed data set, which has a train split.
        schema: The model's coding of the classes and concepts.
        store: The folder of stages.
        split: The split to judge by.
        worker: This rank.

    Returns:
        The verdicts, or none if no image of one of the two splits has concepts.
    """
    dataset = Dataset(data, schema)
    images = {name: sample_for_concepts(dataset.samples(name).annotations, MOST_ROWS) for name in ("train", split)}
    if not all(map(len, images.values())):
        return []
    with opened_model(run, worker) as model:
        predictor = model.predictor
        weights = tensors_checksum(predictor.state_dict())
        inputs = {"version": VERSION, "model": weights, "data": dataset.manifest.fingerprint, "split": split}

        def encoded(name: str) -> EncodedRows:
            samples = some_images(model, dataset, name, images[name], store, worker)
            return encode_with_folds(predictor.encoder, samples, model.config, worker)

        def build() -> dict[str, Any]:
            train, scored = encoded("train"), encoded(split)
            lost = _cover_parts(model, dataset, split, worker)
            if not worker.ranks.is_leader:
                return {}
            concepts = model.schema.concepts
            if not model.config.backbone.parts:
                concepts = tuple(concept.model_copy(update={"part": None}) for concept in concepts)
            with solver_threads(worker, train.features.numel()), torch.no_grad():
                logits = predictor.cpu().from_features(scored.features).concept_logits
                assert logits is not None
                reader = concept_layer(predictor.encoder, model.schema) if _has_untrained_features(model) else None
                return {"concepts": judge_concepts(concepts, logits, reader, train, scored, lost, worker.emit)}

        stage = Stage(store, "verdicts", inputs)
        return cast(
            list[ConceptSight], stage.ensure(build, lambda result: result["concepts"], worker.ranks, worker.emit)
        )


def _has_untrained_features(model: SavedModel) -> bool:
    """Return whether no label can have shaped the features that the model's heads read."""
    config = model.config
    return config.backbone.frozen and not config.backbone.dense and not config.init_from


def _cover_parts(model: SavedModel, dataset: Dataset, split: str, worker: Worker) -> dict[str, float]:
    """Cover each part in the first images of a split, and return the result of `share_lost_when_covered`."""
    encoder, schema = model.predictor.encoder, model.schema
    if not isinstance(encoder, PartEncoder) or not any(concept.part for concept in schema.concepts):
        return {}
    samples = dataset.samples(split).with_one_row_each()
    samples = samples.take(np.flatnonzero(has_concepts(samples.annotations))[:IMAGES_TO_COVER])
    layout = ConceptLayout(schema.concepts).to(worker.ranks.device)
    side = model.config.image_size
    positions = patch_centres(side).view(side, side, 2).to(worker.ranks.device)

    def with_each_part_covered(batch: Batch) -> Columns:
        image = to_unit_range(batch.image)
        position, visible = encoder.spots(encoder.backbone_output(image)).split([2, 1], 2)
        radius = COVER_RADIUS * encoder.look_for_object(encoder.normalised(image)).size[:, :1, None]

        is_visible = visible > 0.5
        distance = (positions - position[:, :, None, None]).norm(dim=4) / radius[..., None]  # (images, parts, y, x)
        nearest = distance.masked_fill(~is_visible[..., None], torch.inf).amin(1, keepdim=True)
        covers = (distance < 1) | ((distance < 2) & (distance <= nearest))

        def covered(cover: Tensor) -> Tensor:
            return layout.probabilities(model.predictor(image.where(~cover, encoder.pixel_mean))[1])

        is_apart = (torch.cdist(position, position) > 1.5 * radius) & is_visible & is_visible.mT
        units = torch.stack(list(map(covered, covers.split(1, 1))), 1)
        return {"units": batch.per_row(units), "is_apart": batch.per_row(is_apart), "concepts": batch.concepts}

    loader = open_loader(samples, model.config.model_copy(update={"batch_size": 8 * worker.ranks.size}), worker)
    rows = collect_rows(with_each_part_covered, loader, worker.ranks, worker.emit, "covering the parts")
    return share_lost_when_covered(layout.cpu(), schema.concepts, schema.parts, CoveredParts(**rows))
