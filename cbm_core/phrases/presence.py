"""Tests whether a phrase is true of some images and not of others, by comparing it with 64 everyday phrases.

A score alone cannot say so: each model has a different scale, and any phrase scores higher on some images than on
others. Nearly all the everyday phrases are false of any one image, so their scores show what "no" looks like. The
limits were chosen on birds with the default model, and checked on scenes from LabelMe.
"""

from typing import NamedTuple

from torch import Tensor

_PHRASES_AS_TEXT = (
    "a dog, a fish, an insect, a horse, a flower, a mushroom, a fruit, a loaf of bread, a cup of coffee, "
    "a chair, a bed, a lamp, a book, a clock, a shoe, a dress, a ring, a toy, a guitar, a ball, a hammer, "
    "a screw, a machine, a circuit board, a telephone, a train, a boat, an aeroplane, a house, a church, "
    "an office, a desert, a lake, a cave, a planet, a fire, a child, a crowd, a hand, a statue, a painting, "
    "a cartoon, a map, a chart, a page of text, a logo, an x-ray, cells under a microscope, a piece of cloth, "
    "a sheet of metal, a bottle, a coin, a box, a door, a rope, a flag, a knife, a pill, a candle, an umbrella, "
    "a snake, a shell, a cake, a mirror"
)
EVERYDAY_PHRASES = _PHRASES_AS_TEXT.split(", ")
TOP_QUANTILE = 0.99  # stands for a phrase's best images
LEAST_PEAK = 4.5
LEAST_SPREAD = 1.5
LEAST_TAIL = 2.5
MAD_TO_STD = 1.4826  # turns a median absolute deviation into the standard deviation of a normal distribution


class Presence(NamedTuple):
    """How each phrase's scores stand out from those of the everyday phrases. Every tensor is (phrases,)."""

    peak: Tensor  # its lead over the everyday phrases on its best images, in their standard deviations
    spread: Tensor  # its standard deviation over the images, as a multiple of the median everyday phrase's
    tail: Tensor  # the lead of its best images over its median image, as such a multiple. A rare concept has a long one

    @property
    def is_absent(self) -> Tensor:
        """True for each phrase that the model sees in almost no image."""
        return self.peak < LEAST_PEAK

    @property
    def is_constant(self) -> Tensor:
        """True for each phrase that fits all images alike, because it is true of all of them or of none."""
        return (self.spread < LEAST_SPREAD) & (self.tail < LEAST_TAIL)


def measure_presence(phrase_scores: Tensor, everyday_scores: Tensor) -> Presence:
    """Measure how far each phrase stands out from the everyday phrases.

    `phrase_scores` (images, phrases) and `everyday_scores` (images, 64) are the model's scores for the same images.
    """
    baseline = everyday_scores.quantile(0.5, dim=1, keepdim=True)  # (images, 1)
    std = (MAD_TO_STD * (everyday_scores - baseline).abs().median()).clamp(min=1e-6)

    def in_standard_deviations(scores: Tensor) -> Presence:
        z_scores = ((scores - baseline) / std).sort(0).values
        peak, median = (z_scores[round(quantile * (len(z_scores) - 1))] for quantile in (TOP_QUANTILE, 0.5))
        return Presence(peak, z_scores.std(0, correction=0), peak - median)

    phrases = in_standard_deviations(phrase_scores)
    everyday = in_standard_deviations(everyday_scores)
    return Presence(
        peak=phrases.peak,
        spread=phrases.spread / everyday.spread.median().clamp(min=1e-6),
        tail=phrases.tail / everyday.tail.median().clamp(min=1e-6),
    )
