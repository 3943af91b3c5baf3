"""The base classes of methods and predictors, which are all that the training loop knows of a method."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Generic, NamedTuple

import torch
from torch import Tensor, nn

from cbm_core.batch import Batch, Rows
from cbm_core.config import ConfigT, MethodConfig, RunConfig
from cbm_core.errors import UserError
from cbm_core.models.encoder import Encoder
from cbm_core.ranks import Ranks
from cbm_core.schema import Label, Schema
from cbm_core.storage.saved_steps import SavedSteps

Parents = Mapping[str, "Method[Any]"]  # the trained methods of the earlier stages, by their keys in `Method.parents`


class Loss(NamedTuple):
    """One term of a method's objective. Training minimises the sum of `weight * value` over all terms.

    Attributes:
        value: A tensor of one number. Compute it with `Batch.mean`, so that all workers' values add up to the global
            mean. The training curves show it without the weight.
        weight: The term's weight.
    """

    value: Tensor
    weight: float = 1.0


class Prediction(NamedTuple):
    """A predictor's output for B images.

    Attributes:
        label: (B, classes) or (B, findings) logits, or (B,) real values in the label's own units. It is None if the
            predictor predicts no label.
        concept_logits: (B, units) the concepts' logits, or None if the predictor predicts no concepts. A binary concept
            has one unit, and a categorical concept has one for each category. A real concept's one unit is its z-score.
    """

    label: Tensor | None
    concept_logits: Tensor | None = None


class Predictor(nn.Module):
    """The part of a method that is saved and used at test time. It sees only images.

    A subclass defines `from_features`.

    Args:
        encoder: The encoder that the method was given.

    Attributes:
        encoder: Turns images into (B, encoder.width) features.
        predicts_label: Whether its predictions have a label.
        predicts_concepts: Whether its predictions have concept logits. Set it to True in a subclass that returns them.
        needs_calibration: Whether `calibrate` is called after training.
    """

    predicts_label: ClassVar[bool] = True
    predicts_concepts: ClassVar[bool] = False
    needs_calibration = False
    logit_factor: Tensor | None  # calibrates the classes' logits. It is None, and is not saved, until it is set
    thresholds: Tensor | None  # (findings,) the probability from which each is called present. Likewise None at first

    def __init__(self, encoder: Encoder) -> None:
        super().__init__()
        self.encoder = encoder
        self.register_buffer("logit_factor", None)
        self.register_buffer("thresholds", None)
        self.register_load_state_dict_pre_hook(_match_stored_calibration)  # type: ignore[no-untyped-call]

    def from_features(self, features: Tensor) -> Prediction:
        """Predict from the encoder's output. A subclass must define this.

        Args:
            features: A (B, encoder.width) tensor.

        Returns:
            The label's output, the concepts' logits, or both.
        """
        raise NotImplementedError

    def forward(self, image: Tensor) -> Prediction:
        """Predict from images.

        Args:
            image: `batch.image`: (B, 3, H, W) pixels, or a frozen backbone's stored features.

        Returns:
            The result of `from_features`, with an entry for each image.
        """
        return self.with_logit_factor(self.from_features(self.encoder(image)))

    def with_logit_factor(self, prediction: Prediction) -> Prediction:
        """Return a result of `from_features` with the factor of `scale_logits` applied, as `forward` does.

        Args:
            prediction: The result of `from_features`.

        Returns:
            The same with calibrated logits of the classes.
        """
        if self.logit_factor is None or prediction.label is None:
            return prediction
        return prediction._replace(label=prediction.label * self.logit_factor)

    def scale_logits(self, factor: float) -> None:
        """Multiply the classes' logits by a factor from now on. A finished run does this to calibrate its model.

        Args:
            factor: A positive number.
        """
        self.logit_factor = torch.tensor(factor, device=self.encoder.pixel_mean.device)

    def finding_thresholds(self, count: int) -> list[float]:
        """Return the probability from which each finding is called present. Until val has chosen them, all are 0.5.

        Args:
            count: The number of findings.

        Returns:
            A threshold for each.
        """
        return [0.5] * count if self.thresholds is None else self.thresholds.tolist()

    def copy_parts_from(self, trained: "Predictor", *parts: str) -> None:
        """Copy the weights of some submodules from another predictor, such as a parent stage's.

        Args:
            trained: The predictor to copy from.
            *parts: The submodules' names, such as "encoder". Both predictors must have them.
        """
        for part in parts:
            self.get_submodule(part).load_state_dict(trained.get_submodule(part).state_dict())

    def calibrate(self, train_logits: Tensor, train_concepts: Tensor) -> None:
        """Adjust the predictor after training. It is called only if `needs_calibration`, and by default does nothing.

        Args:
            train_logits: (images, units) the predicted concept logits of the training images.
            train_concepts: (images, k) their true values, coded as in `Batch.concepts`.
        """

    def card(self) -> dict[str, object]:
        """Return extra entries for the saved model's model.json. By default there are none."""
        return {}


def _match_stored_calibration(model: Predictor, weights: Mapping[str, Tensor], prefix: str, *_: Any) -> None:
    """Before `weights` are loaded, give `model` a `logit_factor` and `thresholds` only if they have them."""
    for name in ("logit_factor", "thresholds"):
        stored = weights.get(prefix + name)
        setattr(model, name, None if stored is None else stored.to(model.encoder.pixel_mean.device, copy=True))


class Method(nn.Module, Generic[ConfigT]):
    """A way to train a model: a predictor, any other modules that training needs, and the losses.

    A subclass sets `self.predictor` in `__init__`, and defines `forward`. Only the predictor is saved. Other modules
    that the method holds are trained too, but are not part of the saved model.

    Two rules make a method correct on any number of workers:

    1. Reduce each loss with `batch.mean`, and not with `Tensor.mean`.
    2. Use every trained parameter in every step. A worker's batch can be empty.

    Args:
        config: The keys `method.*`, as an instance of `Config`.
        schema: The data's `label` with its `classes`, its `concepts`, and its `privileged` columns.
        encoder: The backbone. `encoder(batch.image)` gives `encoder.width` features for each image.

    Attributes:
        predictor: The part that is saved and used at test time.
        config: The `config` that the method was given.
        schema: The `schema` that the method was given.
        Config: The subclass of `MethodConfig` that declares the method's keys.
        version: Raise this when a change alters the method's results, so that stored stages are not reused.
        needs_concepts: If true, data without concepts is refused.
        needs_privileged: If true, data without privileged information is refused.
        needs_classes: If true, data with a real label or with findings is refused.
        takes_findings: Set this to True if the method works with several findings for an image, as it does if its
            label's output comes from a `LabelHead` and its loss from `label_loss`.
        reads_privileged: Whether the method uses privileged information if there is any, without needing it.
        reads_parts: Whether it reads each concept at its part, with `backbone.parts`. Other methods that need concepts
            refuse that key.
        takes_auxiliary_tower: Whether the method works with `backbone.auxiliary_weight`.
        acts_through_features: Whether the method helps only by changing the features, as TRAM does. On a frozen
            backbone it then gets a trained dense layer by default.
        freezes_parent: Whether the method takes the encoder of its one parent stage, and leaves it unchanged.
        trains: Whether the method takes any training steps.
        can_compile: Set this to False if the method takes second derivatives, which `torch.compile` does not support.

    Raises:
        UserError: The data or the backbone does not suit the method.
    """

    Config: ClassVar[type[MethodConfig]] = MethodConfig
    version: ClassVar[int] = 1
    needs_concepts: ClassVar[bool] = False
    needs_privileged: ClassVar[bool] = False
    reads_privileged: ClassVar[bool] = False
    needs_classes: ClassVar[bool] = False
    takes_findings: ClassVar[bool] = False
    reads_parts: ClassVar[bool] = False
    takes_auxiliary_tower: ClassVar[bool] = False
    acts_through_features: ClassVar[bool] = False
    freezes_parent: ClassVar[bool] = False
    trains: bool = True
    can_compile: ClassVar[bool] = True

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
        if not self.takes_label(schema.label):
            what = "is real" if schema.label.is_real else "has several findings for an image"
            raise UserError(f"{config.name} needs class labels, and {schema.label.name} {what}. Try tram or baseline.")
        if encoder.auxiliary_width and not self.takes_auxiliary_tower:
            raise UserError(f"{config.name} does not train an auxiliary tower. Set backbone.auxiliary_weight=0.")
        self.config = config
        self.schema = schema
        if self.freezes_parent:
            encoder.freeze()

    @classmethod
    def takes_label(cls, label: Label) -> bool:
        """Return whether the method can learn this kind of `label`."""
        return bool(label.classes) or not (cls.needs_classes or (label.findings and not cls.takes_findings))

    @classmethod
    def parents(cls, run: RunConfig) -> dict[str, RunConfig]:
        """Name the stages that must be trained before this one. By default there are none.

        Args:
            run: The run's config.

        Returns:
            Each earlier stage's config, under the key by which `prepare` gets its trained method.
        """
        return {}

    @classmethod
    def stage_config(cls, run: RunConfig) -> RunConfig:
        """Return the config that this method's stage trains with.

        Override it if the run's settings are meant for a parent stage, and this stage needs others.

        Args:
            run: The run's config.

        Returns:
            By default, `run` itself.
        """
        return run

    def prepare(self, train: Rows, parents: Parents) -> None:
        """Set initial weights or buffers, before the first training step. By default this does nothing.

        Args:
            train: All annotation rows of the train split. Its `label`, `concepts` and `privileged` are NumPy arrays.
            parents: The trained method of each stage that `parents` named.
        """

    def after_step(self, ranks: Ranks) -> None:
        """Update any state that is not a parameter, after each optimizer step. By default this does nothing.

        Args:
            ranks: Lets the workers exchange tensors. All workers must end with the same state.
        """

    def row_outputs(self, batch: Batch) -> Tensor:
        """Return the label's output for each annotation row. A student that distils this method learns from it.

        Args:
            batch: The batch to predict.

        Returns:
            (R, classes) logits, or (R,) real values.
        """
        return batch.per_row(self.predictor(batch.image).label)

    def forward(self, batch: Batch) -> dict[str, Loss]:
        """Compute the losses of one batch. A subclass must define this.

        Args:
            batch: This worker's images and annotations.

        Returns:
            The terms of the objective, by name. A term named `label` is shown as the curve `train/label_loss`.
        """
        raise NotImplementedError


class EncodedRows(NamedTuple):
    """Annotation rows with their images' features, for fitting a head on all of them at once."""

    features: Tensor  # (rows, encoder.width)
    label: Tensor  # (rows,), or (rows, findings)
    concepts: Tensor  # (rows, k), coded as in `Batch.concepts`
    weight: Tensor | None = None  # (rows,) of the labels. Only a cleaned layer has weights
    fold: Tensor | None = None  # (rows,) for cross-validation, if it is needed and there are enough images

    def take(self, rows: Tensor) -> "EncodedRows":
        """Return some of the `rows`, given by their positions or by a mask."""
        return EncodedRows._make(None if tensor is None else tensor[rows] for tensor in self)

    def to(self, device: torch.device) -> "EncodedRows":
        """Return the rows with all tensors on `device`."""
        return EncodedRows._make(None if tensor is None else tensor.to(device) for tensor in self)


class HeadFitting(NamedTuple):
    """What the solver of a method's heads must know beyond the rows."""

    is_calibrated_later: bool  # whether a val split will calibrate the model. Otherwise the folds must do that
    has_wrong_labels: bool = False  # whether to use a loss that resists them
    allowed_weights: Callable[[Tensor], Tensor] | None = None  # as in `LinearProblem`


class LinearHeadsMethod(nn.Module):
    """A second base class for the methods whose heads can be solved, in place of trained, if the encoder is fixed."""

    predictor: Predictor

    def has_linear_heads(self) -> bool:
        """Return whether `solve_heads` can fit all that this method would train, with its present config."""
        return True

    def solve_heads(self, train: EncodedRows, fitting: HeadFitting) -> None:
        """Fit the heads to convergence on `train`, which has folds if it is large enough."""
        raise NotImplementedError


class SolvedMethod(Method[ConfigT]):
    """Base class of the methods whose heads are fitted to convergence on fixed features, before any training step."""

    def rows_to_solve_on(self) -> int:
        """Return the size of the sample of training rows that `solve` gets, if there are more."""
        raise NotImplementedError

    def solve(self, train: EncodedRows, val: EncodedRows | None, steps: SavedSteps) -> str | None:
        """Fit the heads on `train`, choosing any penalties on `val`. Return a message for the user, or None.

        `steps` shows the progress, and lets an interrupted fit go on.
        """
        raise NotImplementedError


class SupervisedMethod(Method[ConfigT]):
    """Base class of the methods whose losses depend only on a `Prediction`.

    The prediction of Inception's auxiliary tower can then get the same losses.
    """

    takes_auxiliary_tower = True

    def losses(self, rows: Prediction, batch: Batch) -> dict[str, Loss]:
        """Return the losses of `rows`, a prediction with an entry for each annotation row of `batch`."""
        raise NotImplementedError

    def from_auxiliary(self, features: Tensor) -> Prediction:
        """Predict from the auxiliary tower's (B, encoder.auxiliary_width) `features`."""
        raise NotImplementedError

    def forward(self, batch: Batch) -> dict[str, Loss]:
        """Return the losses of the prediction, and those of the auxiliary tower if there is one."""

        def losses_of(prediction: Prediction) -> dict[str, Loss]:
            label, concept_logits = (None if output is None else batch.per_row(output) for output in prediction)
            return self.losses(Prediction(label, concept_logits), batch)

        encoder = self.predictor.encoder
        features, auxiliary = encoder.with_auxiliary(batch.image)
        losses = losses_of(self.predictor.from_features(features))
        if auxiliary is not None:
            for name, loss in losses_of(self.from_auxiliary(auxiliary)).items():
                losses[f"auxiliary_{name}"] = Loss(loss.value, loss.weight * encoder.config.auxiliary_weight)
        return losses
