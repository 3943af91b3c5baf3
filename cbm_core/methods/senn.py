"""The self-explaining network (Alvarez-Melis and Jaakkola 2018): y = Σ_j θ_j(x) h_j(x), with unsupervised h."""

import copy

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeFloat, PositiveInt
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from cbm_core.batch import Batch, Rows
from cbm_core.config import MethodConfig
from cbm_core.errors import UserError
from cbm_core.models.encoder import Encoder, unit_range
from cbm_core.models.heads import label_loss
from cbm_core.models.method import Loss, Method, Parents, Prediction, Predictor
from cbm_core.models.norms import running_statistics
from cbm_core.schema import Label, Schema


class SennConfig(MethodConfig):
    concepts: PositiveInt = 10
    reconstruction_weight: NonNegativeFloat = 1.0
    robustness_weight: NonNegativeFloat = 0.01
    grades: int | None = Field(default=None, ge=2)


class SelfExplaining(Predictor):
    """h and θ each have a backbone. On a frozen backbone, x is its features, and both are linear in them."""

    def __init__(self, encoder: Encoder, label: Label, config: SennConfig) -> None:
        super().__init__(encoder)
        self.label, self.grades = label, config.grades
        self.outputs = config.grades or len(label.classes) or 1
        self.relevance_encoder = None if encoder.is_frozen else copy.deepcopy(encoder)
        self.concept_layer = nn.Linear(encoder.width, config.concepts)
        self.relevance_layer = nn.Linear(encoder.width, config.concepts * self.outputs)

    def inputs(self, image: Tensor) -> Tensor:
        return unit_range(image) if self.relevance_encoder else self.encoder(image)

    def explain(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """h (B, k), θ (B, outputs, k) and their product."""
        for_h, for_theta = (self.encoder(x), self.relevance_encoder(x)) if self.relevance_encoder else (x, x)
        h = self.concept_layer(for_h)
        theta = self.relevance_layer(for_theta).unflatten(1, (self.outputs, h.shape[1]))
        return h, theta, (theta * h[:, None]).sum(2)

    def as_label(self, scores: Tensor) -> Tensor:
        if self.grades:
            return scores.softmax(1) @ torch.arange(self.grades).to(scores)
        return scores[:, 0] * self.label.std + self.label.mean if self.label.is_real else scores

    def forward(self, image: Tensor) -> Prediction:
        return Prediction(self.as_label(self.explain(self.inputs(image))[2]))


class ImageDecoder(nn.Module):
    """Two fully connected layers with batch norm, then five transposed convolutions with upsampling."""

    def __init__(self, concepts: int) -> None:
        super().__init__()
        sizes = [(concepts, 256), (256, 64 * 4 * 4)]
        dense = [layer for size in sizes for layer in (nn.Linear(*size), nn.BatchNorm1d(size[1]), nn.ReLU())]
        self.dense = nn.Sequential(*dense, nn.Unflatten(1, (64, 4, 4)))
        channels = [(64, 64), (64, 32), (32, 16), (16, 8), (8, 3)]
        self.convolutions = nn.ModuleList(nn.ConvTranspose2d(*pair, 3, padding=1) for pair in channels)

    def forward(self, h: Tensor, size: int) -> Tensor:
        with running_statistics(self, when=len(h) < 2):
            image: Tensor = self.dense(h)
        for number, convolution in enumerate(self.convolutions, start=1):
            side = round(4 * (size / 4) ** (number / len(self.convolutions)))
            image = convolution(F.interpolate(image.relu(), side))
        return image.sigmoid()


class Senn(Method[SennConfig]):
    Config = SennConfig
    can_compile = False
    predictor: SelfExplaining

    def __init__(self, config: SennConfig, schema: Schema, encoder: Encoder) -> None:
        super().__init__(config, schema, encoder)
        if config.grades and not schema.label.is_real:
            raise UserError("method.grades is for a real label that holds grades from 0 up. This label has classes.")
        if encoder.config.norm == "sync":
            raise UserError("senn needs second derivatives, which backbone.norm=sync does not have.")
        if encoder.is_frozen and encoder.dense:
            raise UserError("senn explains a frozen backbone's own features. Set backbone.dense=null.")
        self.predictor = SelfExplaining(encoder, schema.label, config)
        self.decoder = nn.Linear(config.concepts, encoder.width) if encoder.is_frozen else ImageDecoder(config.concepts)

    def prepare(self, train: Rows, parents: Parents) -> None:
        if self.config.grades and not np.isin(train.label, range(self.config.grades)).all():
            raise UserError(f"method.grades={self.config.grades}, but some labels are not whole numbers below that.")

    def forward(self, batch: Batch) -> dict[str, Loss]:
        x = self.predictor.inputs(batch.image).detach().requires_grad_()
        with sdpa_kernel(SDPBackend.MATH):  # a transformer's fused attention has no second derivative
            h, theta, scores = self.predictor.explain(x)
        if self.config.grades:
            label = batch.mean(F.cross_entropy(batch.per_row(scores), batch.label.long(), reduction="none"))
        else:
            label = label_loss(self.predictor.label, batch.per_row(self.predictor.as_label(scores)), batch)
        rebuilt = self.decoder(h) if x.ndim == 2 else self.decoder(h, x.shape[-1])
        reconstruction = (rebuilt - x.detach()).square().flatten(1).mean(1)

        # By the product rule ∇f − θᵀJ_h = hᵀJ_θ, which takes one backward pass. f is the winning output.
        winner = F.one_hot(scores.argmax(1), self.predictor.outputs)[..., None]
        (gap,) = torch.autograd.grad(theta, x, winner * h[:, None], create_graph=True, materialize_grads=True)
        return {
            "label": Loss(label),
            "reconstruction": Loss(batch.mean(batch.per_row(reconstruction)), self.config.reconstruction_weight),
            "robustness": Loss(batch.mean(batch.per_row(gap.flatten(1).norm(dim=1))), self.config.robustness_weight),
        }


METHOD = Senn
