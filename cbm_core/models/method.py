"""The contract between a method and the loop."""

from collections.abc import Mapping
from typing import Any, ClassVar, Generic, NamedTuple

import torch
from torch import Tensor, nn

from cbm_core.batch import Batch, Rows
from cbm_core.config import ConfigT, MethodConfig, RunConfig
from cbm_core.errors import UserError
from cbm_core.models.encoder import Encoder
from cbm_core.ranks import Ranks
from cbm_core.schema import Schema

Parents = Mapping[str, "Method[Any]"]


class Loss(NamedTuple):
    """A term of the objective: logged as it is, optimised with its weight."""

    value: Tensor  # from `Batch.mean`, so that the values of all ranks add up to the global mean
    weight: float = 1.0


class Prediction(NamedTuple):
    """An output that the predictor does not have is None."""

    label: Tensor | None  # (B, classes) logits, or (B,) values in the label's own units
    concept_logits: Tensor | None = None  # (B, bottleneck width); a real concept's unit is its z-score


class Predictor(nn.Module):
    """What is saved and used at test time. It sees images only."""

    predicts_label: ClassVar[bool] = True
    predicts_concepts: ClassVar[bool] = False
    needs_calibration = False

    def __init__(self, encoder: Encoder) -> None:
        super().__init__()
        self.encoder = encoder

    def from_features(self, features: Tensor) -> Prediction:
        raise NotImplementedError

    def forward(self, image: Tensor) -> Prediction:
        return self.from_features(self.encoder(image))

    def take_from(self, trained: "Predictor", *parts: str) -> None:
        for part in parts:
            self.get_submodule(part).load_state_dict(trained.get_submodule(part).state_dict())

    def calibrate(self, train_logits: Tensor, train_concepts: Tensor) -> None:
        """If `needs_calibration`, this gets each training image's concept logits and values once training is over."""

    def card(self) -> dict[str, object]:
        """Entries for model.json."""
        return {}


class Method(nn.Module, Generic[ConfigT]):
    """A predictor, whatever else it needs in training, and the losses that train it."""

    Config: ClassVar[type[MethodConfig]] = MethodConfig
    version: ClassVar[int] = 1  # raise it when results change, so that stored stages are not reused
    needs_concepts: ClassVar[bool] = False
    needs_privileged: ClassVar[bool] = False
    reads_privileged: ClassVar[bool] = False  # if there is any, though it does not need it
    needs_classes: ClassVar[bool] = False
    takes_auxiliary_tower: ClassVar[bool] = False
    acts_through_features: ClassVar[bool] = False  # so on fixed features it is no more than the baseline
    freezes_parent: ClassVar[bool] = False  # it takes its one parent's encoder, and leaves it as it is
    trains: bool = True
    can_compile: ClassVar[bool] = True  # `torch.compile` has no second derivatives

    predictor: Predictor

    def __init__(self, config: ConfigT, schema: Schema, encoder: Encoder) -> None:
        super().__init__()
        if self.needs_concepts and not schema.concepts:
            raise UserError(
                f"{config.name} needs concepts, and the data has none. Pack it with --concepts or --class-concepts, "
                "or have a model label it with `cbm concepts`."
            )
        if self.needs_privileged and not schema.privileged:
            raise UserError(
                f"{config.name} needs privileged information, and the data has none. Pack it with --privileged."
            )
        if self.needs_classes and schema.label.is_real:
            raise UserError(f"{config.name} needs class labels, and {schema.label.name} is real. Try tram or baseline.")
        if encoder.auxiliary_width and not self.takes_auxiliary_tower:
            raise UserError(f"{config.name} does not train an auxiliary tower. Set backbone.auxiliary_weight=0.")
        self.config, self.schema = config, schema
        if self.freezes_parent:
            encoder.freeze()

    @classmethod
    def parents(cls, run: RunConfig) -> dict[str, RunConfig]:
        """The stages that must be trained first, by the role that they have in `prepare`."""
        return {}

    @classmethod
    def own_stage(cls, run: RunConfig) -> RunConfig:
        """The settings that this method trains with, where the run's are meant for a parent."""
        return run

    def prepare(self, train: Rows, parents: Parents) -> None:
        """Set initial weights or buffers, before the first step."""

    def after_step(self, ranks: Ranks) -> None:
        """Update any state that is not a parameter. All ranks must end with the same."""

    def row_outputs(self, batch: Batch) -> Tensor:
        """The label's output for each annotation row, as this method would teach it."""
        return batch.per_row(self.predictor(batch.image).label)

    def forward(self, batch: Batch) -> dict[str, Loss]:
        raise NotImplementedError


class Encoded(NamedTuple):
    """Annotation rows after the encoder."""

    features: Tensor
    label: Tensor
    concepts: Tensor
    weight: Tensor | None = None  # of the labels, in a cleaned layer

    def to(self, device: torch.device) -> "Encoded":
        weight = None if self.weight is None else self.weight.to(device)
        return Encoded(self.features.to(device), self.label.to(device), self.concepts.to(device), weight)


class Solved(Method[ConfigT]):
    """A method on fixed features whose heads are fitted to convergence, before any step of training."""

    def rows_to_solve_on(self) -> int | None:
        """None for all."""
        return None

    def solve(self, train: Encoded, val: Encoded | None) -> str | None:
        """Returns a sentence for the user, if there is one."""
        raise NotImplementedError


class Supervised(Method[ConfigT]):
    """A method whose losses depend on its prediction alone, so an auxiliary tower can be scored alike."""

    takes_auxiliary_tower = True

    def losses(self, rows: Prediction, batch: Batch) -> dict[str, Loss]:
        """`rows` has an entry for each annotation row."""
        raise NotImplementedError

    def from_auxiliary(self, features: Tensor) -> Prediction:
        raise NotImplementedError

    def forward(self, batch: Batch) -> dict[str, Loss]:
        def scored(prediction: Prediction) -> dict[str, Loss]:
            return self.losses(Prediction(*(None if x is None else batch.per_row(x) for x in prediction)), batch)

        encoder = self.predictor.encoder
        features, auxiliary = encoder.with_auxiliary(batch.image)
        losses = scored(self.predictor.from_features(features))
        if auxiliary is not None:
            for name, loss in scored(self.from_auxiliary(auxiliary)).items():
                losses[f"auxiliary_{name}"] = Loss(loss.value, loss.weight * encoder.config.auxiliary_weight)
        return losses
