"""The trained tower, with its probabilities averaged over vectors a drawn once from the training rows."""

from pydantic import PositiveInt

from cbm_core.batch import Rows
from cbm_core.methods._shared.privileged_methods import DRAWS, FromTower
from cbm_core.models.encoder import Encoder
from cbm_core.models.method import Parents
from cbm_core.models.privileged import TowerConfig
from cbm_core.schema import Schema


class MarginalisationConfig(TowerConfig):
    draws: PositiveInt = DRAWS


class Marginalisation(FromTower[MarginalisationConfig]):
    Config = MarginalisationConfig

    def __init__(self, config: MarginalisationConfig, schema: Schema, encoder: Encoder) -> None:
        super().__init__(config, schema, encoder, config.draws)

    def prepare(self, train: Rows, parents: Parents) -> None:
        super().prepare(train, parents)
        self.predictor.draw_vectors(train)


METHOD = Marginalisation
