"""Finds out what an image processor of `transformers` does to a pixel, by giving it images of one colour."""

from typing import Any, NamedTuple

import torch
from PIL import Image
from torch import Tensor

from cbm_core.errors import UserError

BLACK_AND_PRIMARIES = [(0, 0, 0), (255, 0, 0), (0, 255, 0), (0, 0, 255)]
CHECK_COLOURS = [(255, 255, 255), (200, 30, 90), (17, 128, 240), (60, 70, 5)]
SIDE = 64
TOLERANCE = 1e-3  # of the range from black to white: a quarter of a grey level


class PixelRule(NamedTuple):
    """How to preprocess a pixel x, whose RGB values are from 0 to 1: it becomes ((x - mean) / std)[channels]."""

    mean: list[float]
    std: list[float]
    channels: list[int]

    def apply(self, colours: Tensor) -> Tensor:
        """Return the preprocessed form of (N, 3) `colours`."""
        return ((colours - torch.tensor(self.mean)) / torch.tensor(self.std))[:, self.channels]


def stated_rule(processor: Any) -> PixelRule:
    """Return the rule that the `image_mean` and `image_std` of `processor` describe, without testing it."""
    normalises = getattr(processor, "do_normalize", False)
    mean, std = (processor.image_mean, processor.image_std) if normalises else (0, 1)
    mean, std = ([float(value)] * 3 if isinstance(value, int | float) else list(value) for value in (mean, std))
    return PixelRule(mean, std, [0, 1, 2])


def probed_rule(processor: Any, name: str) -> PixelRule:
    """Return the rule that reproduces the output of the image `processor`, by testing it on a few colours.

    If `stated_rule` reproduces it, exactly that rule is returned. If no rule does, a UserError names the model `name`.
    """
    colours = BLACK_AND_PRIMARIES + CHECK_COLOURS
    inputs = torch.tensor(colours).double() / 255
    outputs = torch.stack([_process_colour(processor, colour, name) for colour in colours])
    gains = outputs[1:4] - outputs[0]  # (input channel, output channel)
    channels = gains.abs().argmax(0)
    std = torch.ones(3).double()
    mean = torch.zeros(3).double()
    std[channels] = 1 / gains[channels, torch.arange(3)]
    mean[channels] = -outputs[0] * std[channels]
    for rule in (stated_rule(processor), PixelRule(mean.float().tolist(), std.float().tolist(), channels.tolist())):
        has_three_channels = len(rule.mean) == len(rule.std) == 3 and sorted(rule.channels) == [0, 1, 2]
        if has_three_channels and ((rule.apply(inputs) - outputs).abs() <= TOLERANCE * gains.abs().amax(0)).all():
            return rule
    raise UserError(
        f"The image processor of {name} does more than scale, shift and reorder the three colours, so the model "
        "would not get the input that it was trained on. Choose another backbone, or wrap this one in a plug-in."
    )


def _process_colour(processor: Any, colour: tuple[int, int, int], name: str) -> Tensor:
    """Run `processor` on an image of one `colour`, and return the (3,) central pixel, which padding does not reach.

    If the processor cuts the image into tiles, the first tile is used.
    """
    pixels = processor(Image.new("RGB", (SIDE, SIDE), colour), return_tensors="pt").get("pixel_values")
    if not isinstance(pixels, Tensor) or pixels.ndim < 4 or pixels.shape[-3] != 3:
        raise UserError(
            f"The image processor of {name} does not give an image of three colours. Choose another backbone."
        )
    first = pixels.flatten(0, -4)[0]
    return first[:, first.shape[1] // 2, first.shape[2] // 2].double()
