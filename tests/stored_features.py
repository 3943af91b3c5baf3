"""A small pass of a frozen backbone, for the tests of stored features."""

from unittest.mock import patch

import numpy as np
import torch

import toy
from cbm_core.config_parsing import build_config
from cbm_core.models.encoder import Encoder
from cbm_core.storage import feature_writer
from cbm_distributed.worker import features
from cbm_shards.format.dataset import Dataset


def frozen_encoder():
    """Return an encoder, whose weights are the same in every process, and its config."""
    config = build_config({"method.name": "baseline", **toy.FROZEN})
    torch.manual_seed(0)
    return Encoder(config.backbone, config.image_size), config


def store_in_small_blocks(data, store, worker):
    """Store the training features in parts of 32 images. Return them, and how many of them this rank has computed."""
    encoder, config = frozen_encoder()
    with (
        patch.object(features, "BLOCK_SIZE", 32),
        patch.object(feature_writer, "PART_BYTES", 1),
        patch.object(encoder, "backbone_output", wraps=encoder.backbone_output) as backbone,
    ):
        stored = features.FeatureStage(encoder, config, Dataset(data), "train", store, worker).features()
    return np.array(stored), sum(len(call.args[0]) for call in backbone.call_args_list)
