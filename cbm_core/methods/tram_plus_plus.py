"""TRAM++ (2023): a random vector for each annotation lets the tower memorise the noise that a cannot explain."""

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from cbm_core.methods.tram import Tram, TramConfig


class TramPlusPlusConfig(TramConfig):
    tower_width: PositiveInt = 512
    head_weight: PositiveFloat = 0.5
    random_size: NonNegativeInt = 14


class TramPlusPlus(Tram[TramPlusPlusConfig]):
    Config = TramPlusPlusConfig


METHOD = TramPlusPlus
