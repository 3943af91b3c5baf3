"""The encoder of data that has vectors in place of images. It is a frozen backbone whose output is given."""

from torch import Tensor

from cbm_core.config import EMBEDDINGS, BackboneConfig, RunConfig
from cbm_core.errors import UserError
from cbm_core.models.encoder import Encoder
from cbm_core.schema import Schema


class EmbeddingEncoder(Encoder):
    """Standardises vectors of `width` numbers, and applies any dense layer of `config`."""

    def __init__(self, config: BackboneConfig, width: int) -> None:
        self._given_width = width
        super().__init__(config, image_size=0)

    def output_width_at(self, image_size: int, key: str = "image_size") -> int:
        """Return the length of a vector, whatever the `image_size` and its `key` are."""
        return self._given_width

    def backbone_output(self, image: Tensor) -> Tensor:
        """Return the (B, width) vectors, which stand where other encoders take an `image`."""
        return image


def check_input_settings(config: RunConfig, schema: Schema) -> None:
    """Raise a `UserError` if `config` is for images and `schema` has embeddings, or the other way round."""
    backbone = config.backbone
    if not schema.embedding:
        if backbone.name == EMBEDDINGS:
            raise UserError(f"backbone.name={EMBEDDINGS} needs data that is packed with --features.")
        return
    needs_images = {
        f"backbone.name={backbone.name}": backbone.name != EMBEDDINGS,
        "backbone.frozen=false": not backbone.frozen and backbone.name == EMBEDDINGS,
        "backbone.pixel_statistics=data": backbone.pixel_statistics == "data",
        f"augment={config.augment}": config.augment != "none",
        "train_sizes": bool(config.train_sizes),
        "loader=ffcv": config.loader == "ffcv",
    }
    if keys := [key for key, is_set in needs_images.items() if is_set]:
        raise UserError(f"The data has embeddings and no images, so these settings cannot be used: {', '.join(keys)}.")
