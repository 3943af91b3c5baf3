"""The contract between a method and the loop."""

from typing import ClassVar, Generic, NamedTuple, TypeVar

from torch import Tensor, nn

from cbm_core.batch import Batch, Rows
from cbm_core.encoder import Encoder
from cbm_core.errors import UserError
from cbm_core.methods import MethodConfig
from cbm_core.schema import Schema

ConfigT = TypeVar("ConfigT", bound=MethodConfig)


class Loss(NamedTuple):
    """A term of the objective: logged as it is, optimised with its weight."""

    value: Tensor  # from `Batch.mean`, so that the values of all ranks add up to the global mean
    weight: float = 1.0


class Prediction(NamedTuple):
    label: Tensor  # (B, classes) logits, or (B,) values in the label's own units
    concept_logits: Tensor | None = None  # (B, bottleneck width); a real concept's unit is its z-score


class Predictor(nn.Module):
    """What is saved and used at test time. It sees images only."""

    predicts_concepts: ClassVar[bool] = False

    def __init__(self, encoder: Encoder) -> None:
        super().__init__()
        self.encoder = encoder

    def from_features(self, features: Tensor) -> Prediction:
        raise NotImplementedError

    def forward(self, image: Tensor) -> Prediction:
        return self.from_features(self.encoder(image))


class Method(nn.Module, Generic[ConfigT]):
    """A predictor, whatever else it needs in training, and the losses that train it."""

    Config: ClassVar[type[MethodConfig]] = MethodConfig
    version: ClassVar[int] = 1  # raise it when results change, so that stored stages are not reused
    needs_concepts: ClassVar[bool] = False
    needs_privileged: ClassVar[bool] = False

    predictor: Predictor

    def __init__(self, config: ConfigT, schema: Schema, encoder: Encoder) -> None:
        super().__init__()
        if self.needs_concepts and not schema.concepts:
            raise UserError(f"{config.name} needs concepts, and the data has none. Pack it with --concepts.")
        if self.needs_privileged and not schema.privileged:
            raise UserError(
                f"{config.name} needs privileged information, and the data has none. Pack it with --privileged."
            )
        self.config = config

    def prepare(self, train: Rows) -> None:
        """Set initial weights or buffers from the training annotations, before the first step."""

    def forward(self, batch: Batch) -> dict[str, Loss]:
        raise NotImplementedError
