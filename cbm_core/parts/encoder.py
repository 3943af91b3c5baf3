"""The encoder of `backbone.parts=true`, which looks twice: for the object, and then at the object alone."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from cbm_core.config import BackboneConfig
from cbm_core.errors import UserError
from cbm_core.models.encoder import Encoder
from cbm_core.models.transformers_backbone import Architecture
from cbm_core.parts.finder import PartFinder
from cbm_core.parts.geometry import cut_out, square_around
from cbm_core.parts.tokens import has_patch_tokens, run_transformer, shrinking_matrix
from cbm_core.storage.files import json_digest
from cbm_core.storage.tensor_files import Tensors, tensors_checksum

FIRST_LOOK = 0.75  # its side, as a share of the image's. It then costs under half as much as the second look
SPOT_WIDTH = 3  # x, y, and the probability of being visible


class ObjectView(NamedTuple):
    """The result of the first look."""

    pixels: Tensor  # (images, 3, size, size) the object, enlarged, on a plain ground
    centre: Tensor  # (images, 2) of the square that was enlarged
    size: Tensor  # (images, 2) of that square
    region: Tensor  # (images, 1, side, side) 1 for the object's patches in the whole image


class PartEncoder(Encoder):
    """An encoder whose backbone sees only the object, and which also gives a vector and a spot for each part.

    A first, smaller pass finds the object. Everything else is painted over, and the object is enlarged for a second
    pass. It would not do to pool the object's tokens of one pass, since attention mixes the background into them.

    `backbone_output` has the object's features, then each part's, and then each part's spot.

    Args:
        config: As for `Encoder`, as are `image_size`, `fetch_weights`, `weights` and `architecture`.
        parts: The number of parts.
        gives_parts: Whether φ has the parts' features after the object's, for `PartReaders`.
    """

    shrink_pixels: Tensor
    shrink_grid: Tensor

    def __init__(
        self,
        config: BackboneConfig,
        image_size: int,
        fetch_weights: bool,
        weights: Tensors | None,
        architecture: Architecture | None,
        *,
        parts: int,
        gives_parts: bool,
    ) -> None:
        super().__init__(config, image_size, fetch_weights, weights, architecture)
        if not has_patch_tokens(self.network):
            raise UserError(
                f"backbone.parts needs one of timm's plain vision transformers, and {config.name} is not one. "
                "Use the default backbone, or set backbone.parts=false."
            )
        if gives_parts and config.dense:
            raise UserError("backbone.dense would mix the parts together. Leave it out, or set backbone.parts=false.")
        self.parts = parts
        self.gives_parts = gives_parts
        self.backbone_width = (1 + parts) * self.object_width + SPOT_WIDTH * parts
        if gives_parts:
            self.width = (1 + parts) * self.object_width
        self.feature_mean = torch.zeros(self.backbone_width)
        self.feature_std = torch.ones(self.backbone_width)
        side, patch = (getattr(self.network.patch_embed, name)[0] for name in ("grid_size", "patch_size"))
        smaller = max(1, round(FIRST_LOOK * side))
        self.finder = PartFinder(parts, self.object_width, side)
        self.register_buffer("shrink_pixels", shrinking_matrix(image_size, smaller * patch), persistent=False)
        self.register_buffer("shrink_grid", shrinking_matrix(side, smaller), persistent=False)

    def checksum(self, with_weights: bool = True) -> str | None:
        """Return the checksum of `Encoder`. With the weights, it also covers the finder."""
        checksum = super().checksum(with_weights)
        return json_digest([checksum, tensors_checksum(self.finder.state_dict())]) if with_weights else checksum

    def forward(self, image: Tensor) -> Tensor:
        """Return φ. A hidden part's features fade to their mean, so that its concepts are not read elsewhere."""
        output = image if image.ndim == 2 else self.backbone_output(image)
        features = (output - self.feature_mean) / self.feature_std
        of_object = features[:, : self.object_width]
        if not self.gives_parts:
            return of_object if self.dense is None else self.dense(of_object).relu()
        of_parts = torch.unflatten(features[:, self.object_width : self.width], 1, (self.parts, self.object_width))
        return torch.cat([of_object, (of_parts * self.spots(output)[:, :, 2:]).flatten(1)], 1)

    def spots(self, output: Tensor) -> Tensor:
        """Return (images, parts, 3) from a `backbone_output`: x and y from 0 to 1, and the chance of being visible."""
        return torch.unflatten(output[:, -SPOT_WIDTH * self.parts :], 1, (self.parts, SPOT_WIDTH))

    def backbone_output(self, image: Tensor) -> Tensor:
        """Return the (B, backbone_width) output for (B, 3, H, W) pixels."""
        if not image.shape[0]:
            return self.feature_mean.new_zeros(0, self.backbone_width)
        view = self.look_for_object(self.normalised(image))
        tokens, of_object = run_transformer(self.network, view.pixels, self.precision)
        assert of_object is not None
        found = self.finder.find_parts(tokens)
        position = view.centre[:, None] + (found.position - 0.5) * view.size[:, None]
        spots = torch.cat([position, found.visible[:, :, None]], 2)
        of_parts = found.attention @ tokens * self.object_width**0.5  # about as large as the object's features
        return torch.cat([of_object, of_parts.flatten(1), spots.flatten(1)], 1)

    def coarse_tokens(self, pixels: Tensor) -> Tensor:
        """Return the patch tokens of the first look at normalised `pixels`."""
        smaller = self.shrink_pixels @ pixels.contiguous() @ self.shrink_pixels.T
        return run_transformer(self.network, smaller, self.precision, self.shrink_grid)[0]

    def look_for_object(self, pixels: Tensor) -> ObjectView:
        """Find the object in normalised `pixels`, and return it enlarged and without its surroundings."""
        region = self.finder.find_object(self.coarse_tokens(pixels))
        centre, size = square_around(region)
        opacity = (2 * F.interpolate(region, pixels.shape[2:], mode="bilinear")).clamp(max=1)  # fades outside it
        return ObjectView(cut_out(pixels * opacity, centre, size), centre, size, region)
