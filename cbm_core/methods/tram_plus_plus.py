"""The method `tram-plus-plus`."""

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from cbm_core.methods.tram import Tram, TramConfig


class TramPlusPlusConfig(TramConfig):
    """The keys of `tram`, with the defaults of TRAM++."""

    tower_width: PositiveInt = Field(
        default=512, description="The width of the tower's layers, which read the privileged information a."
    )
    head_weight: PositiveFloat = Field(
        default=0.5, description="The weight of the loss of the head, which predicts from the image alone."
    )
    random_size: NonNegativeInt = Field(
        default=14, description="The length of a fixed random vector for each annotation row, which is appended to a."
    )


class TramPlusPlus(Tram[TramPlusPlusConfig]):
    """TRAM++: TRAM with a wider tower, and a fixed random vector for each annotation.

    The random vector lets the tower memorise the label noise that a cannot explain.
    """

    Config = TramPlusPlusConfig


METHOD = TramPlusPlus
