"""After the last stage: calibrates the model, learns which images are familiar, and keeps its record on val."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from cbm_core.batch import Batch
from cbm_core.confidence.familiarity import Familiarity, fit_familiarity
from cbm_core.confidence.promise import TrackRecord, record_of
from cbm_core.confidence.thresholds import choose_thresholds
from cbm_core.config import FEWEST_VAL_IMAGES
from cbm_core.evaluation.collecting import Columns, collect_rows
from cbm_core.inference.forward import features_and_prediction
from cbm_core.models.label_kinds import as_classes
from cbm_core.models.method import Predictor
from cbm_core.models.solving import MOST_ROWS_TO_SOLVE
from cbm_core.models.temperature import calibrating_factor
from cbm_distributed.worker.split_scores import sampling_units
from cbm_distributed.worker.stage_data import StageData, open_loader
from cbm_distributed.worker.stage_runner import TrainedStage
from cbm_distributed.worker.torch_settings import solver_threads
from cbm_shards.format.folds import folds_if_possible
from cbm_shards.format.samples import Samples


class Confidence(NamedTuple):
    """What `measure_confidence` has found. Only the leader has the last two."""

    has_changed: bool  # whether the predictor's logits or thresholds have changed
    familiarity: Familiarity | None = None
    track_record: TrackRecord | None = None


def measure_confidence(trained: TrainedStage, calibrate: bool) -> Confidence:
    """Calibrate a stage's predictor in place, and return what it needs to know when it does not know.

    Every rank must call this.

    Args:
        trained: The run's last stage.
        calibrate: The config key `calibrate`.
    """
    predictor, data = trained.method.predictor, trained.stage_data
    ranks = data.worker.ranks
    is_frozen = predictor.eval().encoder.is_frozen
    label = data.dataset.schema.label
    has_logits = predictor.predicts_label and not label.is_real
    train = _first_images(data.training_samples(is_frozen)).with_one_row_each()
    train_rows = _encode(predictor, train, data, "familiar images")
    val = _first_images(data.samples("val", is_frozen)) if data.validation_loader() else None
    val_rows = val and _encode(predictor, val, data, "calibrating")

    factor = 1.0
    if calibrate and has_logits and val and val_rows and len(val) >= FEWEST_VAL_IMAGES:
        logits, truth = as_classes(val_rows["output"], val_rows["label"])
        factor = ranks.from_leader(calibrating_factor(logits, truth, has_wrong_labels=trained.has_wrong_labels))
        predictor.scale_logits(factor)
    if has_logits and label.findings and val_rows:
        thresholds = ranks.from_leader(choose_thresholds(factor * val_rows["output"], val_rows["label"]))
        predictor.thresholds = thresholds.to(ranks.device)
    has_changed = factor != 1 or predictor.thresholds is not None
    if not ranks.is_leader:
        return Confidence(has_changed)

    features = train_rows["features"]
    classes = train_rows["label"].long() if label.classes else torch.zeros(len(features), dtype=torch.int64)
    folds = folds_if_possible(train, data.config.seed)
    val_features = val_rows["features"][val.annotations.first_row[:-1]] if val and val_rows else features[:0]
    with solver_threads(data.worker, features.numel()):
        # The columns of a table have units of their own, so embeddings are compared in standard deviations.
        unit = predictor.encoder.feature_std.cpu() if data.dataset.schema.embedding else None
        fold = None if folds is None else torch.tensor(folds)
        familiarity = fit_familiarity(features, classes, fold, val_features, unit)
    record = None
    if has_logits and label.classes and val and val_rows:
        rows = independent_rows(val)
        record = record_of(factor * val_rows["output"][rows, None], val_rows["label"][rows])
        if familiarity:
            record.probability[familiarity(val_rows["features"][rows]) > 0] = 0
    return Confidence(has_changed, familiarity, record)


def independent_rows(samples: Samples) -> NDArray[np.int64]:
    """Return the position of one annotation row for each patient or other group of `samples`, or for each image."""
    first_images = np.sort(np.unique(sampling_units(samples), return_index=True)[1])
    return samples.annotations.first_row[first_images]


def _first_images(samples: Samples) -> Samples:
    """Return as many of the first `samples` as are enough. Packing has put them in a random order."""
    return samples if len(samples) <= MOST_ROWS_TO_SOLVE else samples.take(np.arange(MOST_ROWS_TO_SOLVE))


def _encode(predictor: Predictor, samples: Samples, data: StageData, task: str) -> Columns:
    """Return each annotation row's `label`, its image's backbone `features`, and any `output` for the label."""

    def per_row(batch: Batch) -> Columns:
        features, prediction = features_and_prediction(predictor, batch.image)
        columns = {"features": batch.per_row(features[:, : predictor.encoder.object_width]), "label": batch.label}
        return columns if prediction.label is None else columns | {"output": batch.per_row(prediction.label)}

    worker = data.worker
    return collect_rows(per_row, open_loader(samples, data.config, worker), worker.ranks, worker.emit, task)
