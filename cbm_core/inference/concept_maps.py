"""Maps of where in an image each concept is seen: gradient times activation, at the backbone's last spatial layer.

After average pooling this is the class activation map (Zhou et al. 2016). In a transformer that reads a class token,
the layer lies before the last attention, since no later patch reaches the output. Each concept then costs a backward
pass through the last block.

A map is bright where the image speaks for the concept more than on average: for yes, for the likeliest category, or for
a higher value. So an absent concept has a bright place too. A map is as coarse as its layer: 7 × 7 for a ResNet at 224
pixels.

A model with parts needs no gradients: its maps show where it reads each concept.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cbm_core.errors import UserError
from cbm_core.models.concepts import ConceptLayout
from cbm_core.models.method import Predictor
from cbm_core.parts.encoder import PartEncoder
from cbm_core.parts.geometry import patch_centres
from cbm_core.parts.readers import slots_of
from cbm_core.schema import Schema

MOST_EXTRA_TOKENS = 8  # class and register tokens, which come before the patches
SKIPPED_LAYERS = (nn.Identity, nn.Dropout, nn.Softmax)  # these may hold attention weights, whose axes are not positions
IMAGES_AT_ONCE = 4
SIDE_WITH_PARTS = 24
SPOT_RADIUS = 0.05
LayerCall = tuple[nn.Module, int]  # a module and the number of its call, since one pass may call it several times


def concept_maps(predictor: Predictor, schema: Schema, image_size: int) -> Callable[[Tensor], Tensor]:
    """Return a function from a batch of images to their maps. `ConceptMaps` explains the arguments and the maps."""
    if isinstance(predictor.encoder, PartEncoder):
        return partial(_where_concepts_are_read, predictor.encoder, schema)
    return ConceptMaps(predictor, schema, image_size)


@torch.no_grad()
def _where_concepts_are_read(encoder: PartEncoder, schema: Schema, pixels: Tensor) -> Tensor:
    """Return a map for each concept: its part's spot (empty if hidden), or the whole object if it has no part."""
    region = encoder.look_for_object(encoder.normalised(pixels)).region.cpu()
    position, visible = encoder.spots(encoder.backbone_output(pixels)).cpu().split([2, 1], 2)
    distance = (position[:, :, None] - patch_centres(SIDE_WITH_PARTS)).norm(dim=3)
    at_parts = (-0.5 * (distance / SPOT_RADIUS).square()).exp() * (visible > 0.5)
    of_object = F.interpolate(region, SIDE_WITH_PARTS, mode="bilinear")
    maps = torch.cat([of_object, torch.unflatten(at_parts, 2, of_object.shape[2:])], 1)
    return maps[:, slots_of(schema)]


class ConceptMaps:
    """Computes the maps of one model's concepts. Call it with a batch of images."""

    def __init__(self, predictor: Predictor, schema: Schema, image_size: int) -> None:
        """Find the layer to map.

        Args:
            predictor: A model that predicts concepts. Its heads must be on the CPU. Its parameters are frozen.
            schema: Its label and concepts.
            image_size: The side of the images that it takes.

        Raises:
            UserError: If its backbone has no spatial layer.
        """
        self.predictor = predictor.requires_grad_(False)
        self.encoder = predictor.encoder
        self.layout = ConceptLayout(schema.concepts)
        self.layer_call = self._last_spatial_layer(image_size)

    def __call__(self, pixels: Tensor) -> Tensor:
        """Return (images, concepts, side, side) maps from 0 to 1: how far each position is above the average one."""
        maps = torch.cat([self._gradient_times_activation(batch) for batch in pixels.split(IMAGES_AT_ONCE)])
        maps = (maps - maps.mean((2, 3), keepdim=True)).clamp(min=0)
        return maps / maps.amax((2, 3), keepdim=True).clamp(min=1e-12)

    def _last_spatial_layer(self, image_size: int) -> LayerCall:
        """Return the last layer whose positions affect the encoder's output, found with one random image."""
        outputs: dict[LayerCall, Tensor] = {}
        pixels = torch.rand(1, 3, image_size, image_size, generator=torch.Generator().manual_seed(0))
        with torch.enable_grad(), self._hooked(outputs.setdefault):
            norm = self.encoder(pixels.to(self.encoder.pixel_mean.device).requires_grad_()).square().sum()
            gradients = torch.autograd.grad(norm, list(outputs.values()), allow_unused=True) if outputs else ()
        for call, gradient in reversed(list(zip(outputs, gradients, strict=True))):
            if gradient is not None and _as_grid(gradient).any():
                return call
        raise UserError(f"{self.encoder.config.name} has no layer with positions in the image, so it has no maps.")

    @contextmanager
    def _hooked(self, replace_output: Callable[[LayerCall, Tensor], Tensor]) -> Iterator[None]:
        """Within this context, pass each spatial output of the backbone's layers through `replace_output`."""
        calls = Counter[nn.Module]()

        def hook(module: nn.Module, inputs: Any, output: Any) -> Any:
            calls[module] += 1
            return replace_output((module, calls[module]), output) if _is_spatial(output) else output

        modules = [module for module in self.encoder.network.modules() if not isinstance(module, SKIPPED_LAYERS)]
        handles = [module.register_forward_hook(hook) for module in modules]
        try:
            yield
        finally:
            for handle in handles:
                handle.remove()

    @torch.enable_grad()
    def _gradient_times_activation(self, pixels: Tensor) -> Tensor:
        """Return the (images, concepts, side, side) maps before they are scaled."""
        activations = []

        def start_graph(call: LayerCall, output: Tensor) -> Tensor:
            if call != self.layer_call:
                return output
            activations.append(output.detach().requires_grad_())
            return activations[0].clone()  # the next layer may work in place

        with self._hooked(start_graph):
            logits = self.predictor.from_features(self.encoder(pixels).cpu()).concept_logits
        assert logits is not None
        maps = []
        for units in self.layout.units:
            concept_logits = logits[:, units]
            if concept_logits.shape[1] == 1:
                score = concept_logits[:, 0]
            else:  # how far the likeliest category leads
                score = concept_logits.amax(1) - concept_logits.mean(1)
            (gradient,) = torch.autograd.grad(score.sum(), activations, retain_graph=True)
            maps.append(_as_grid(gradient.float() * activations[0].detach().float()).sum(3).cpu())
        return torch.stack(maps, 1)


def _is_spatial(output: object) -> bool:
    """Return whether a layer's output is a square grid of positions, as a feature map or as a row of tokens."""
    if not isinstance(output, Tensor) or output.ndim not in (3, 4):
        return False
    if output.ndim == 3:
        side = math.isqrt(output.shape[1])
        return side > 1 and output.shape[1] - side**2 <= MOST_EXTRA_TOKENS
    return output.shape[2] > 1 and output.shape[2] in (output.shape[1], output.shape[3])


def _as_grid(values: Tensor) -> Tensor:
    """Return a spatial output as (images, side, side, channels). The two axes of equal size are the positions."""
    if values.ndim == 3:
        side = math.isqrt(values.shape[1])
        return torch.unflatten(values[:, -(side**2) :], 1, (side, side))
    return values.permute(0, 2, 3, 1) if values.shape[2] == values.shape[3] else values
