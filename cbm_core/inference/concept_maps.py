"""Where in an image a concept is read: gradient times activation, at the backbone's last layer that has positions.

After average pooling this is the class activation map (Zhou et al. 2016). In a transformer that reads a class token,
the layer lies before the last attention, since no later patch reaches the output.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from cbm_core.errors import UserError
from cbm_core.models.concepts import ConceptLayout
from cbm_core.models.method import Predictor
from cbm_core.schema import Schema

MOST_EXTRA_TOKENS = 8  # class and register tokens, which come before the patches
PASSED_OVER = (nn.Identity, nn.Dropout, nn.Softmax)  # these may hold attention weights, whose axes are no positions
IMAGES_AT_ONCE = 4
Call = tuple[nn.Module, int]  # a module may be called several times


class ConceptMaps:
    def __init__(self, predictor: Predictor, schema: Schema, image_size: int) -> None:
        """The predictor's heads must be on the CPU."""
        self.predictor, self.layout = predictor.requires_grad_(False), ConceptLayout(schema.concepts)
        self.encoder, outputs = predictor.encoder, dict[Call, Tensor]()
        pixels = torch.rand(1, 3, image_size, image_size, generator=torch.Generator().manual_seed(0))
        with torch.enable_grad(), self._watching(outputs.setdefault):
            size = self.encoder(pixels.to(self.encoder.pixel_mean.device).requires_grad_()).square().sum()
            gradients = torch.autograd.grad(size, list(outputs.values()), allow_unused=True) if outputs else ()
        reaching = [call for call, own in zip(outputs, gradients, strict=True) if own is not None and _grid(own).any()]
        if not reaching:
            raise UserError(f"{self.encoder.config.name} has no layer with positions in the image, so it has no maps.")
        self.call = reaching[-1]

    @contextmanager
    def _watching(self, watch: Callable[[Call, Tensor], Tensor]) -> Iterator[None]:
        calls = Counter[nn.Module]()

        def hook(module: nn.Module, inputs: Any, output: Any) -> Any:
            calls[module] += 1
            return watch((module, calls[module]), output) if _has_positions(output) else output

        modules = [module for module in self.encoder.network.modules() if not isinstance(module, PASSED_OVER)]
        handles = [module.register_forward_hook(hook) for module in modules]
        try:
            yield
        finally:
            for handle in handles:
                handle.remove()

    def __call__(self, pixels: Tensor) -> Tensor:
        """(images, concepts, side, side), from 0 to 1: how far each position is above the average one."""
        maps = torch.cat([self._raw(part) for part in pixels.split(IMAGES_AT_ONCE)])
        maps = (maps - maps.mean((2, 3), keepdim=True)).clamp(min=0)
        return maps / maps.amax((2, 3), keepdim=True).clamp(min=1e-12)

    @torch.enable_grad()
    def _raw(self, pixels: Tensor) -> Tensor:
        kept = []

        def cut(call: Call, output: Tensor) -> Tensor:
            if call != self.call:
                return output
            kept.append(output.detach().requires_grad_())
            return kept[0].clone()  # the next layer may work in place

        with self._watching(cut):
            logits = self.predictor.from_features(self.encoder(pixels).cpu()).concept_logits
        assert logits is not None
        maps = []
        for units in self.layout.units:
            own = logits[:, units]
            score = own[:, 0] if own.shape[1] == 1 else own.amax(1) - own.mean(1)  # of the likeliest category
            (gradient,) = torch.autograd.grad(score.sum(), kept, retain_graph=True)
            maps.append(_grid(gradient.float() * kept[0].detach().float()).sum(3).cpu())
        return torch.stack(maps, 1)


def _has_positions(output: object) -> bool:
    if not isinstance(output, Tensor) or output.ndim not in (3, 4):
        return False
    if output.ndim == 3:
        side = math.isqrt(output.shape[1])
        return side > 1 and output.shape[1] - side**2 <= MOST_EXTRA_TOKENS
    return output.shape[2] > 1 and output.shape[2] in (output.shape[1], output.shape[3])


def _grid(values: Tensor) -> Tensor:
    """(images, side, side, channels). Images are square, which tells the channels from the positions."""
    if values.ndim == 3:
        side = math.isqrt(values.shape[1])
        return torch.unflatten(values[:, -(side**2) :], 1, (side, side))
    return values.permute(0, 2, 3, 1) if values.shape[2] == values.shape[3] else values
