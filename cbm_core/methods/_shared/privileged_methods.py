"""Base classes of the methods that start from a trained tower, or from a trained baseline."""

import math
from typing import ClassVar, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from cbm_core.batch import Batch, Rows
from cbm_core.config import MethodConfig, PrivilegedConfig, RunConfig
from cbm_core.methods._shared.head_stage import HeadStageConfig, head_stage
from cbm_core.models.encoder import Encoder
from cbm_core.models.heads import DirectPredictor, label_loss
from cbm_core.models.linear_heads import fit_label_head
from cbm_core.models.method import (
    EncodedRows,
    HeadFitting,
    LinearHeadsMethod,
    Loss,
    Method,
    Parents,
    Prediction,
    Predictor,
)
from cbm_core.models.privileged import Tower, TowerConfig
from cbm_core.schema import Schema

DEFAULT_DRAWS = 1000  # vectors a that the tower's prediction is averaged over
NUMBERS_AT_ONCE = 2**24  # limits the size of a tensor of all pairs of an image and a vector
TowerT = TypeVar("TowerT", bound=TowerConfig)
HeadT = TypeVar("HeadT", bound=HeadStageConfig)


def tower_stage(run: RunConfig) -> RunConfig:
    """Return the config of the stage that trains the tower alone, with the settings of `run`.

    Imputation, marginalisation, two-step TRAM and the distilled methods all get the same config from this, so runs with
    the same `--stages` folder share one trained tower.
    """
    return run.model_copy(update={"method": run.method.as_config(TowerConfig, "tower")})


def baseline_stage(run: RunConfig) -> RunConfig:
    """Return the config of the stage that trains the baseline, with the settings of `run`."""
    return run.model_copy(update={"method": MethodConfig(name="baseline"), "privileged": PrivilegedConfig()})


class AveragedTower(Predictor):
    """Predicts from the image alone, by averaging a tower's probabilities or real values over stored vectors a."""

    vectors: Tensor  # (count, width of a); zeros until they are drawn or set

    def __init__(self, encoder: Encoder, schema: Schema, config: TowerConfig, count: int) -> None:
        super().__init__(encoder)
        self.label = schema.label
        self.tower = Tower(encoder.width, schema, config)
        self.register_buffer("vectors", torch.zeros(count, self.tower.vector.width))
        self._seed = int(torch.randint(2**62, ()))

    def draw_vectors(self, train: Rows) -> None:
        """Set the stored vectors to the privileged information of randomly drawn rows of `train`."""
        generator = torch.Generator().manual_seed(self._seed)
        rows = torch.randint(len(train.privileged), (len(self.vectors),), generator=generator)
        codes = torch.from_numpy(train.privileged[rows.numpy()]).long()
        self.vectors.copy_(self.tower.vector.one_hot(codes.to(self.vectors.device)))

    def from_features(self, features: Tensor) -> Prediction:
        """Return the tower's average prediction, computed for a few images at a time to save memory."""
        if torch.compiler.is_exporting():  # an exported graph cannot split a batch of unknown size
            return Prediction(self._average(self.tower.for_all_pairs(features, self.vectors)))
        widest = max(self.label.width, self.tower.second.out_features)
        parts = features.split(max(1, NUMBERS_AT_ONCE // (len(self.vectors) * widest)))
        return Prediction(torch.cat([self._average(self.tower.for_all_pairs(part, self.vectors)) for part in parts]))

    def _average(self, outputs: Tensor) -> Tensor:
        """Average (B, vectors, ...) outputs over the vectors. Logits become those of the mean probability."""
        if self.label.is_real:
            return outputs.mean(1)
        if self.label.findings:
            return F.logsigmoid(outputs).logsumexp(1) - F.logsigmoid(-outputs).logsumexp(1)
        return outputs.log_softmax(2).logsumexp(1) - math.log(len(self.vectors))


class FromTower(Method[TowerT]):
    """Base class of the methods that reuse a trained tower, and only choose what replaces a at test time."""

    Config: ClassVar[type[MethodConfig]] = TowerConfig
    needs_privileged = freezes_parent = True
    trains = False
    takes_findings = True
    predictor: AveragedTower

    def __init__(self, config: TowerT, schema: Schema, encoder: Encoder, vectors: int = 1) -> None:
        super().__init__(config, schema, encoder)
        self.predictor = AveragedTower(encoder, schema, config, vectors)
        self.requires_grad_(False)

    @classmethod
    def parents(cls, run: RunConfig) -> dict[str, RunConfig]:
        """Return the stage that trains the tower."""
        return {"tower": tower_stage(run)}

    def prepare(self, train: Rows, parents: Parents) -> None:
        """Copy the trained encoder and tower."""
        self.predictor.copy_parts_from(parents["tower"].predictor, "encoder", "tower")


class TwoStep(Method[HeadT], LinearHeadsMethod):
    """Base class of the methods that freeze their one parent's encoder, and train a new linear head on it."""

    freezes_parent = True
    takes_findings = True

    def __init__(self, config: HeadT, schema: Schema, encoder: Encoder) -> None:
        super().__init__(config, schema, encoder)
        self.label = schema.label
        self.predictor = DirectPredictor(encoder, schema.label)

    @classmethod
    def stage_config(cls, run: RunConfig) -> RunConfig:
        """Return the run's config with the head's learning rate, schedule and epochs."""
        return head_stage(run)

    def prepare(self, train: Rows, parents: Parents) -> None:
        """Copy the parent's trained encoder."""
        (parent,) = parents.values()
        self.predictor.copy_parts_from(parent.predictor, "encoder")

    def solve_heads(self, train: EncodedRows, fitting: HeadFitting) -> None:
        """Fit the new head."""
        fit_label_head(self.predictor.get_submodule("head"), train, fitting)

    def forward(self, batch: Batch) -> dict[str, Loss]:
        """Return the new head's loss L."""
        return {"label": Loss(label_loss(self.label, self.row_outputs(batch), batch))}
