"""The linear layers that find an object and its parts among a transformer's patch tokens."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cbm_core.parts.geometry import patch_centres, strongest_region

SURROUNDINGS = 5  # a patch is judged together with the mean of so many × so many patches around it


class FoundParts(NamedTuple):
    """Where the parts are in some images."""

    attention: Tensor  # (images, parts, patches) weights that add up to 1, over the best patch and its neighbours
    position: Tensor  # (images, parts, 2)
    visible: Tensor  # (images, parts) the probability that the part can be seen


def with_surroundings(tokens: Tensor) -> Tensor:
    """Return each of the (images, patches, width) `tokens`, followed by the mean of those around it."""
    return torch.cat([tokens, _mean_of_surroundings(tokens)], 2)


def _mean_of_surroundings(values: Tensor) -> Tensor:
    side = math.isqrt(values.shape[1])
    grid = torch.unflatten(values.mT, 2, (side, side))
    return F.avg_pool2d(grid, SURROUNDINGS, 1, SURROUNDINGS // 2).flatten(2).mT


class PartFinder(nn.Module):
    """Finds the object and each part. `fit_finder` sets its buffers. Until then, the object is the whole image.

    Args:
        parts: The number of parts.
        width: The length of a token.
        side: The number of patches along an image's side, when the parts are located.
    """

    object_weight: Tensor  # (width,)
    object_bias: Tensor
    part_weight: Tensor  # (parts, 2 × width) for `with_surroundings`
    visible_slope: Tensor  # with `visible_bias`, turns the logsumexp of a part's map into the logit of being visible
    visible_bias: Tensor  # (parts,)
    centres: Tensor  # (patches, 2)
    is_neighbour: Tensor  # (patches, patches)

    def __init__(self, parts: int, width: int, side: int) -> None:
        super().__init__()
        self.register_buffer("object_weight", torch.zeros(width))
        self.register_buffer("object_bias", torch.tensor(1.0))
        self.register_buffer("part_weight", torch.zeros(parts, 2 * width))
        self.register_buffer("visible_slope", torch.tensor(1.0))
        self.register_buffer("visible_bias", torch.zeros(parts))
        centres = patch_centres(side)
        self.register_buffer("centres", centres, persistent=False)
        self.register_buffer("is_neighbour", (centres[:, None] - centres).abs().amax(2) < 1.5 / side, persistent=False)

    def find_object(self, tokens: Tensor) -> Tensor:
        """Return (images, 1, side, side): 1 for the object's patches among the `tokens`, and 0 for the others."""
        side = math.isqrt(tokens.shape[1])
        logits = (tokens * self.object_weight).sum(2) + self.object_bias
        return strongest_region(logits.reshape(-1, 1, side, side))

    def part_maps(self, tokens: Tensor) -> Tensor:
        """Return (images, parts, patches) logits: `with_surroundings(tokens)` times the weights, but faster."""
        here, around = self.part_weight.chunk(2, 1)
        return (tokens @ here.T + _mean_of_surroundings(tokens @ around.T)).mT

    def find_parts(self, tokens: Tensor) -> FoundParts:
        """Locate each part among the (images, patches, width) `tokens`. Of a pair, such as the legs, it finds one."""
        maps = self.part_maps(tokens)
        attention = maps.masked_fill(~self.is_neighbour[maps.argmax(2)], -torch.inf).softmax(2)
        visible = (self.visible_slope * maps.logsumexp(2) + self.visible_bias).sigmoid()
        return FoundParts(attention, attention @ self.centres, visible)
