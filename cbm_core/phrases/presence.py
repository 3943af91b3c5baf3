"""Whether a phrase is true of some images and not of others, judged against a fixed list of everyday phrases.

A score alone does not say so: each model has its own scale, and any phrase scores higher on some images than on others.
Nearly all the everyday phrases are false of any one image, so their scores show what "no" looks like.
"""

from typing import NamedTuple

from torch import Tensor

_EVERYDAY = (
    "a dog, a fish, an insect, a horse, a flower, a mushroom, a fruit, a loaf of bread, a cup of coffee, "
    "a chair, a bed, a lamp, a book, a clock, a shoe, a dress, a ring, a toy, a guitar, a ball, a hammer, "
    "a screw, a machine, a circuit board, a telephone, a train, a boat, an aeroplane, a house, a church, "
    "an office, a desert, a lake, a cave, a planet, a fire, a child, a crowd, a hand, a statue, a painting, "
    "a cartoon, a map, a chart, a page of text, a logo, an x-ray, cells under a microscope, a piece of cloth, "
    "a sheet of metal, a bottle, a coin, a box, a door, a rope, a flag, a knife, a pill, a candle, an umbrella, "
    "a snake, a shell, a cake, a mirror"
)
EVERYDAY = _EVERYDAY.split(", ")
TOP = 0.99  # the quantile of a phrase's best images
LEAST_PEAK = 4.5  # in standard deviations of the everyday phrases' scores
LEAST_SPREAD, LEAST_TAIL = 1.5, 2.5  # times the median everyday phrase's
MAD_TO_STD = 1.4826


class Presence(NamedTuple):
    """Each has a value for each phrase."""

    peak: Tensor  # how far above the everyday phrases it scores on its best images
    spread: Tensor  # its standard deviation over the images
    tail: Tensor  # from its median image to its best ones. This is large for a rare concept, whose spread is small

    @property
    def is_absent(self) -> Tensor:
        """The model sees the phrase in no image."""
        return self.peak < LEAST_PEAK

    @property
    def is_constant(self) -> Tensor:
        """The phrase fits all images alike, whether it is true of them all or of none."""
        return (self.spread < LEAST_SPREAD) & (self.tail < LEAST_TAIL)


def presence(of_phrases: Tensor, of_everyday: Tensor) -> Presence:
    """From the scores (images, phrases) of a user's phrases, and those of `EVERYDAY` on the same images."""
    level = of_everyday.quantile(0.5, dim=1, keepdim=True)
    unit = (MAD_TO_STD * (of_everyday - level).abs().median()).clamp(min=1e-6)

    def measured(scores: Tensor) -> Presence:
        above = ((scores - level) / unit).sort(0).values
        peak, median = (above[round(share * (len(above) - 1))] for share in (TOP, 0.5))
        return Presence(peak, above.std(0, correction=0), peak - median)

    found, usual = measured(of_phrases), measured(of_everyday)
    usual_spread, usual_tail = (each.median().clamp(min=1e-6) for each in (usual.spread, usual.tail))
    return Presence(found.peak, found.spread / usual_spread, found.tail / usual_tail)
