"""What the methods share that build on a trained tower, or on a trained baseline."""

import math
from typing import ClassVar, TypeVar

import torch
from torch import Tensor

from cbm_core.batch import Batch, Rows
from cbm_core.config import MethodConfig, PrivilegedConfig, RunConfig
from cbm_core.methods._shared.head_stage import HeadStageConfig, head_stage
from cbm_core.models.encoder import Encoder
from cbm_core.models.heads import DirectPredictor, label_loss
from cbm_core.models.method import Loss, Method, Parents, Prediction, Predictor
from cbm_core.models.privileged import Tower, TowerConfig
from cbm_core.schema import Schema

DRAWS = 1000
NUMBERS_AT_ONCE = 2**24
TowerT = TypeVar("TowerT", bound=TowerConfig)
HeadT = TypeVar("HeadT", bound=HeadStageConfig)


def tower_stage(run: RunConfig) -> RunConfig:
    return run.model_copy(update={"method": run.method.as_config(TowerConfig, "tower")})


def baseline_stage(run: RunConfig) -> RunConfig:
    return run.model_copy(update={"method": MethodConfig(name="baseline"), "privileged": PrivilegedConfig()})


class AveragedTower(Predictor):
    """The tower's probabilities, or real values, averaged over stored vectors that stand in for a."""

    vectors: Tensor

    def __init__(self, encoder: Encoder, schema: Schema, config: TowerConfig, count: int) -> None:
        super().__init__(encoder)
        self.label = schema.label
        self.tower = Tower(encoder.width, schema, config)
        self.register_buffer("vectors", torch.zeros(count, self.tower.vector.width))
        self._seed = int(torch.randint(2**62, ()))

    def draw_vectors(self, train: Rows) -> None:
        generator = torch.Generator().manual_seed(self._seed)
        rows = torch.randint(len(train.privileged), (len(self.vectors),), generator=generator)
        codes = torch.from_numpy(train.privileged[rows.numpy()]).long()
        self.vectors.copy_(self.tower.vector.one_hot(codes.to(self.vectors.device)))

    def from_features(self, features: Tensor) -> Prediction:
        if torch.compiler.is_exporting():  # the batch's size is left open
            return Prediction(self._average(self.tower.for_all_pairs(features, self.vectors)))
        widest = max(len(self.label.classes), self.tower.second.out_features)
        parts = features.split(max(1, NUMBERS_AT_ONCE // (len(self.vectors) * widest)))
        return Prediction(torch.cat([self._average(self.tower.for_all_pairs(part, self.vectors)) for part in parts]))

    def _average(self, outputs: Tensor) -> Tensor:
        if self.label.is_real:
            return outputs.mean(1)
        return outputs.log_softmax(2).logsumexp(1) - math.log(len(self.vectors))


class FromTower(Method[TowerT]):
    """Trains nothing: it takes the tower stage as it is, and chooses what stands in for a at test time."""

    Config: ClassVar[type[MethodConfig]] = TowerConfig
    needs_privileged = freezes_parent = True
    trains = False
    predictor: AveragedTower

    def __init__(self, config: TowerT, schema: Schema, encoder: Encoder, vectors: int = 1) -> None:
        super().__init__(config, schema, encoder)
        self.predictor = AveragedTower(encoder, schema, config, vectors)
        self.requires_grad_(False)

    @classmethod
    def parents(cls, run: RunConfig) -> dict[str, RunConfig]:
        return {"tower": tower_stage(run)}

    def prepare(self, train: Rows, parents: Parents) -> None:
        self.predictor.take_from(parents["tower"].predictor, "encoder", "tower")


class TwoStep(Method[HeadT]):
    """Freezes the features of its one parent, and fits a new linear head on them."""

    freezes_parent = True

    def __init__(self, config: HeadT, schema: Schema, encoder: Encoder) -> None:
        super().__init__(config, schema, encoder)
        self.label = schema.label
        self.predictor = DirectPredictor(encoder, schema.label)

    @classmethod
    def own_stage(cls, run: RunConfig) -> RunConfig:
        return head_stage(run)

    def prepare(self, train: Rows, parents: Parents) -> None:
        (parent,) = parents.values()
        self.predictor.take_from(parent.predictor, "encoder")

    def forward(self, batch: Batch) -> dict[str, Loss]:
        return {"label": Loss(label_loss(self.label, self.row_outputs(batch), batch))}
