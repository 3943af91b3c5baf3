"""A backbone's pretrained weights in the stage store, for workers that have no route to a model hub."""

from cbm_core.config import RunConfig
from cbm_core.models.backbones import create_backbone
from cbm_core.storage.files import Location, digest
from cbm_core.storage.tensor_files import Tensors, load_tensors, save_tensors

FORMAT_VERSION = 1


def stage_weights(config: RunConfig, store: Location) -> None:
    path, backbone = _path(config, store), config.backbone
    if backbone.pretrained and not path.is_file():
        network = create_backbone(backbone.name, True, config.image_size, backbone.has_tower).network
        save_tensors(path, network.state_dict(), {"format_version": str(FORMAT_VERSION), "backbone": backbone.name})


def staged_weights(config: RunConfig, store: Location) -> Tensors | None:
    path = _path(config, store)
    return load_tensors(path) if config.backbone.pretrained and path.is_file() else None


def _path(config: RunConfig, store: Location) -> Location:
    key = digest([FORMAT_VERSION, config.backbone.name, config.image_size, config.backbone.has_tower])
    return store / "pretrained" / f"{key}.safetensors"
