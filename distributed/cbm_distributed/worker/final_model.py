"""What a finished run stores beside its weights: the bit depth that images must have, and an answer model."""

import numpy as np
import torch

from cbm_core.answers.answer_file import save_answer_model, stored_answer_model, takes_evidence
from cbm_core.answers.answer_model import AnswerModel
from cbm_core.answers.assumed_people import assume_answer_model, val_rows_to_simulate
from cbm_core.answers.fitting import RecordedRows
from cbm_core.errors import CbmError
from cbm_core.images.decoding import decode
from cbm_core.models.method import EncodedRows
from cbm_core.saved.model import SavedModel
from cbm_core.storage.files import Location
from cbm_distributed.worker.stage_data import StageData, encode_samples
from cbm_shards.format.samples import Samples

IMAGES_FOR_BIT_DEPTH = 64  # the first ones, which packing drew at random


def required_bit_depth(train: Samples) -> int | None:
    """Return the bit depth, 8 or 16, that new images must have to be on the scale of the images `train`.

    Return None if either depth will do. That is so if the training images mix both depths, or if their 16-bit values
    reach the upper half of the range.
    """
    if train.bit_depth != 16:
        return 8 if train.bit_depth == 8 else None  # None for embeddings
    for sample in range(min(len(train), IMAGES_FOR_BIT_DEPTH)):
        *_, orientation, height_offset = train.index.item(sample)
        pixels = decode(train.content(sample), height_offset, orientation)
        if pixels.dtype == np.uint8 or pixels.max() >= 2**15:
            return None
    return 16


def write_answer_model(model: SavedModel, data: StageData, run: Location) -> None:
    """Store an answer model of assumed, ordinary people, if the model can take answers and has none yet.

    Every rank must call this. It leaves the leader's predictor on the CPU.

    Args:
        model: The trained model.
        data: The data of its last stage.
        run: The run's folder.
    """
    if not takes_evidence(model):
        return
    predictor = model.predictor.eval()
    val = None
    if "val" in data.dataset.manifest.splits and not model.config.retrain:
        samples = data.samples("val", as_features=predictor.encoder.is_frozen)
        val = encode_samples(predictor.encoder, samples, model.config, data.worker, val_rows_to_simulate(model.schema))
    if data.worker.ranks.is_leader and not _has_its_answer_model(model, run):
        save_answer_model(assumed_answer_model_for(model, data.samples("train", as_features=False), val), model, run)


def assumed_answer_model_for(model: SavedModel, train: Samples, val: EncodedRows | None) -> AnswerModel:
    """Return an answer model for assumed, ordinary people. This moves the model's predictor to the CPU.

    Args:
        model: The trained model.
        train: The training samples, whose labels and concepts are used.
        val: The val rows' features, labels and concepts, on which settings are chosen. None if there are none.
    """
    recorded = RecordedRows(torch.from_numpy(train.annotations.label), torch.from_numpy(train.annotations.concepts))
    return assume_answer_model(model.predictor.cpu(), model.schema, recorded, val)


def _has_its_answer_model(model: SavedModel, run: Location) -> bool:
    """Return whether `run` holds a valid answer model for these weights.

    It must then be kept: `cbm intervene` may have fitted it, before the run was written again after damage.
    """
    try:
        return stored_answer_model(model, run) is not None
    except CbmError:  # damaged, or of other weights
        return False
