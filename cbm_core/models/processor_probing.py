"""Finds out what an image processor of `transformers` does to a pixel, by giving it images of one colour."""

from typing import Any, NamedTuple

import torch
from PIL import Image
from torch import Tensor

from cbm_core.errors import UserError

BLACK_AND_PRIMARIES = [(0, 0, 0), (255, 0, 0), (0, 255, 0), (0, 0, 255)]
CHECKS = [(255, 255, 255), (200, 30, 90), (17, 128, 240), (60, 70, 5)]
SIDE = 64
TOLERANCE = 1e-3  # of the range from black to white: a quarter of a grey level


class PixelRule(NamedTuple):
    """A pixel x, with RGB from 0 to 1, becomes ((x - mean) / std)[channels]."""

    mean: list[float]
    std: list[float]
    channels: list[int]

    def apply(self, colours: Tensor) -> Tensor:
        return ((colours - torch.tensor(self.mean)) / torch.tensor(self.std))[:, self.channels]


def stated_rule(processor: Any) -> PixelRule:
    """From the processor's `image_mean` and `image_std` alone."""
    normalises = getattr(processor, "do_normalize", False)
    mean, std = (processor.image_mean, processor.image_std) if normalises else (0, 1)
    mean, std = ([float(each)] * 3 if isinstance(each, int | float) else list(each) for each in (mean, std))
    return PixelRule(mean, std, [0, 1, 2])


def probed_rule(processor: Any, name: str) -> PixelRule:
    """The rule that gives the processor's own output. It is `stated_rule`, to the digit, wherever that one does.

    Raises a UserError that names the model `name` if no such rule does.
    """
    colours = BLACK_AND_PRIMARIES + CHECKS
    inputs = torch.tensor(colours).double() / 255
    outputs = torch.stack([_processed(processor, colour, name) for colour in colours])
    gains = outputs[1:4] - outputs[0]  # (input channel, output channel)
    channels = gains.abs().argmax(0)
    std, mean = torch.ones(3).double(), torch.zeros(3).double()
    std[channels] = 1 / gains[channels, torch.arange(3)]
    mean[channels] = -outputs[0] * std[channels]
    for rule in (stated_rule(processor), PixelRule(mean.float().tolist(), std.float().tolist(), channels.tolist())):
        is_whole = len(rule.mean) == len(rule.std) == 3 and sorted(rule.channels) == [0, 1, 2]
        if is_whole and ((rule.apply(inputs) - outputs).abs() <= TOLERANCE * gains.abs().amax(0)).all():
            return rule
    raise UserError(
        f"The image processor of {name} does more than scale, shift and reorder the three colours, so the model "
        "would not get the input that it was trained on. Choose another backbone, or wrap this one in a plug-in."
    )


def _processed(processor: Any, colour: tuple[int, int, int], name: str) -> Tensor:
    """The central pixel, which no padding reaches. Of an image that is cut into tiles, that of the first."""
    pixels = processor(Image.new("RGB", (SIDE, SIDE), colour), return_tensors="pt").get("pixel_values")
    if not isinstance(pixels, Tensor) or pixels.ndim < 4 or pixels.shape[-3] != 3:
        raise UserError(
            f"The image processor of {name} does not give an image of three colours. Choose another backbone."
        )
    first = pixels.flatten(0, -4)[0]
    return first[:, first.shape[1] // 2, first.shape[2] // 2].double()
