"""What a finished run stores beside its weights: the depth that images must have, and a model of how people answer."""

import numpy as np
import torch

from cbm_core.answers.answer_file import save_answer_model, stored_answer_model, takes_evidence
from cbm_core.answers.answer_model import AnswerModel
from cbm_core.answers.assumed_people import assume_answer_model, val_rows_to_simulate
from cbm_core.answers.fitting import Recorded
from cbm_core.errors import CbmError
from cbm_core.images.decoding import decode
from cbm_core.models.method import Encoded
from cbm_core.saved.model import SavedModel
from cbm_core.storage.files import Location
from cbm_distributed.worker.stage_data import StageData, encoded
from cbm_shards.format.samples import Samples

IMAGES_FOR_BIT_DEPTH = 64  # the first ones, which packing drew at random


def required_bit_depth(train: Samples) -> int | None:
    """The training images' depth, or None if images of either depth would be on their scale.

    That is so if they mix both depths, or if their 16 bits reach into the upper half of the range.
    """
    if train.bit_depth == 8:
        return 8
    for sample in range(min(len(train), IMAGES_FOR_BIT_DEPTH)):
        *_, orientation, height_offset = train.index.item(sample)
        pixels = decode(train.content(sample), height_offset, orientation)
        if pixels.dtype == np.uint8 or pixels.max() >= 2**15:
            return None
    return 16


def write_answer_model(model: SavedModel, data: StageData, run: Location) -> None:
    """Give the run a model of ordinary people, if it can take answers and has none yet.

    Every rank must call this. It leaves the leader's predictor on the CPU.
    """
    if not takes_evidence(model):
        return
    predictor, val = model.predictor.eval(), None
    if "val" in data.dataset.manifest.splits and not model.config.retrain:
        samples = data.samples("val", as_features=predictor.encoder.is_frozen)
        val = encoded(predictor.encoder, samples, model.config, data.worker, val_rows_to_simulate(model.schema))
    if data.worker.ranks.leads and not _has_its_answer_model(model, run):
        save_answer_model(assumed_for(model, data.samples("train", as_features=False), val), model, run)


def assumed_for(model: SavedModel, train: Samples, val: Encoded | None) -> AnswerModel:
    """`assume_answer_model` for a trained model, which this moves to the CPU."""
    recorded = Recorded(torch.from_numpy(train.annotations.label), torch.from_numpy(train.annotations.concepts))
    return assume_answer_model(model.predictor.cpu(), model.schema, recorded, val)


def _has_its_answer_model(model: SavedModel, run: Location) -> bool:
    """A run that is written again after damage keeps what `cbm intervene` has fitted."""
    try:
        return stored_answer_model(model, run) is not None
    except CbmError:  # damaged, or of other weights
        return False
