"""Keeps a backbone's pretrained weights in the stage store, for workers that cannot reach a model hub."""

import json

from cbm_core.config import RunConfig
from cbm_core.errors import Damaged
from cbm_core.models.backbones import TRANSFORMERS_PREFIX, create_backbone
from cbm_core.models.transformers_backbone import Architecture
from cbm_core.plugins.registry import find_plugin
from cbm_core.storage.files import Location, json_digest
from cbm_core.storage.tensor_files import Tensors, is_intact_tensor_file, load_with_metadata, save_tensors

FORMAT_VERSION = 1
TRANSFORMERS_VERSION = 2  # raise it when `transformers_backbone.download` describes a model in another way


def store_pretrained_weights(config: RunConfig, store: Location) -> None:
    """Download the pretrained backbone of `config` into the stage `store`, unless it is there or is not needed."""
    path = _weights_path(config, store)
    name = config.backbone.name
    needs_download = config.backbone.pretrained and not (config.init_from or find_plugin("backbone", name))
    if needs_download and not is_intact_tensor_file(path):
        backbone = create_backbone(config.backbone, config.image_size)
        metadata = {
            "format_version": str(FORMAT_VERSION),
            "backbone": name,
            "architecture": json.dumps(backbone.architecture),
        }
        save_tensors(path, backbone.network.state_dict(), metadata)


def load_stored_pretrained_weights(config: RunConfig, store: Location) -> tuple[Tensors | None, Architecture | None]:
    """Return the weights and the architecture that `store` holds for the backbone of `config`, or (None, None)."""
    path = _weights_path(config, store)
    if not (config.backbone.pretrained and path.is_file()):
        return None, None
    try:
        weights, metadata = load_with_metadata(path)
    except Damaged:  # the caller then downloads the weights, and `store_pretrained_weights` later replaces the file
        return None, None
    return weights, json.loads(metadata.get("architecture", "null"))


def _weights_path(config: RunConfig, store: Location) -> Location:
    version = TRANSFORMERS_VERSION if config.backbone.name.startswith(TRANSFORMERS_PREFIX) else FORMAT_VERSION
    key = json_digest([version, config.backbone.name, config.image_size, config.backbone.has_auxiliary_head])
    return store / "pretrained" / f"{key}.safetensors"
