"""The method `marginalisation`."""

from pydantic import Field, PositiveInt

from cbm_core.batch import Rows
from cbm_core.methods._shared.privileged_methods import DEFAULT_DRAWS, FromTower
from cbm_core.models.encoder import Encoder
from cbm_core.models.method import Parents
from cbm_core.models.privileged import TowerConfig
from cbm_core.schema import Schema


class MarginalisationConfig(TowerConfig):
    """The keys of `marginalisation`."""

    draws: PositiveInt = Field(
        default=DEFAULT_DRAWS, description="The number of vectors a that the prediction is averaged over."
    )


class Marginalisation(FromTower[MarginalisationConfig]):
    """Trains a tower, and at test time averages its probabilities over privileged information from the train split.

    The vectors a are drawn once, and saved with the model.
    """

    Config = MarginalisationConfig

    def __init__(self, config: MarginalisationConfig, schema: Schema, encoder: Encoder) -> None:
        super().__init__(config, schema, encoder, config.draws)

    def prepare(self, train: Rows, parents: Parents) -> None:
        """Copy the trained tower, and draw the vectors a."""
        super().prepare(train, parents)
        self.predictor.draw_vectors(train)


METHOD = Marginalisation
