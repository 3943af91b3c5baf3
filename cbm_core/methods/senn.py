"""The method `senn`."""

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
from cbm_core.models.encoder import Encoder, to_unit_range
from cbm_core.models.heads import label_loss
from cbm_core.models.method import Loss, Method, Parents, Prediction, Predictor
from cbm_core.models.norms import running_statistics
from cbm_core.schema import Label, Schema


class SennConfig(MethodConfig):
    """The keys of `senn`."""

    concepts: PositiveInt = Field(default=10, description="The number of concepts h to learn.")
    reconstruction_weight: NonNegativeFloat = Field(
        default=1.0,
        description="The weight of the loss for rebuilding the input from h. We chose the default, since the CBM "
        "paper gives none.",
    )
    robustness_weight: NonNegativeFloat = Field(
        default=0.01,
        description="The weight of the robustness loss ‖∇f − θᵀJ_h‖. We chose the default, since the CBM paper gives "
        "none.",
    )
    grades: int | None = Field(
        default=None,
        ge=2,
        description="Train a real label whose values are 0, 1, … as this many classes, and predict its expected value.",
    )


class SelfExplaining(Predictor):
    """Predicts Σ_j θ_j(x) h_j(x) from concepts h and their relevances θ.

    h and θ each have a backbone. If the backbone is frozen, x stands for its features, and h and θ are linear in them.
    """

    def __init__(self, encoder: Encoder, label: Label, config: SennConfig) -> None:
        super().__init__(encoder)
        self.label = label
        self.grades = config.grades
        self.outputs = config.grades or label.width
        self.relevance_encoder = None if encoder.is_frozen else copy.deepcopy(encoder)
        self.concept_layer = nn.Linear(encoder.width, config.concepts)
        self.relevance_layer = nn.Linear(encoder.width, config.concepts * self.outputs)

    def inputs(self, image: Tensor) -> Tensor:
        """Return x: the pixels of `image` from 0 to 1, or its features if the backbone is frozen."""
        return to_unit_range(image) if self.relevance_encoder else self.encoder(image)

    def explain(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the concepts h (B, k), their relevances θ (B, outputs, k) and the scores θh (B, outputs) for `x`."""
        for_h, for_theta = (self.encoder(x), self.relevance_encoder(x)) if self.relevance_encoder else (x, x)
        h = self.concept_layer(for_h)
        theta = self.relevance_layer(for_theta).unflatten(1, (self.outputs, h.shape[1]))
        return h, theta, (theta * h[:, None]).sum(2)

    def as_label(self, scores: Tensor) -> Tensor:
        """Turn (B, outputs) `scores` into class logits, a real value, or the expected grade."""
        if self.grades:
            return scores.softmax(1) @ torch.arange(self.grades).to(scores)
        return scores[:, 0] * self.label.std + self.label.mean if self.label.is_real else scores

    def forward(self, image: Tensor) -> Prediction:
        """Predict the label from (B, 3, H, W) pixels, or from a frozen backbone's (B, D) stored features."""
        return self.with_logit_factor(Prediction(self.as_label(self.explain(self.inputs(image))[2])))


class ImageDecoder(nn.Module):
    """Rebuilds an image from its concepts: two dense layers with batch norm, then five upsampling convolutions."""

    def __init__(self, concepts: int) -> None:
        super().__init__()
        sizes = [(concepts, 256), (256, 64 * 4 * 4)]
        dense = [layer for size in sizes for layer in (nn.Linear(*size), nn.BatchNorm1d(size[1]), nn.ReLU())]
        self.dense = nn.Sequential(*dense, nn.Unflatten(1, (64, 4, 4)))
        channels = [(64, 64), (64, 32), (32, 16), (16, 8), (8, 3)]
        self.convolutions = nn.ModuleList(nn.ConvTranspose2d(*pair, 3, padding=1) for pair in channels)

    def forward(self, h: Tensor, size: int) -> Tensor:
        """Turn (B, k) concepts `h` into (B, 3, size, size) pixels from 0 to 1."""
        with running_statistics(self, when=len(h) < 2):
            image: Tensor = self.dense(h)
        for number, convolution in enumerate(self.convolutions, start=1):
            side = round(4 * (size / 4) ** (number / len(self.convolutions)))
            image = convolution(F.interpolate(image.relu(), side))
        return image.sigmoid()


class Senn(Method[SennConfig]):
    """The self-explaining network, which learns its own concepts without labels (Alvarez-Melis and Jaakkola 2018).

    It predicts f(x) = Σ_j θ_j(x) h_j(x). The loss adds to L the error of rebuilding x from h, and the robustness term
    ‖∇f − θᵀJ_h‖ of the highest-scoring output. With batch norm, that term also depends on the batch's other images. A
    transformer trains with plain attention, which takes more memory than the fused kernels.
    """

    Config = SennConfig
    can_compile = False  # the robustness term needs second derivatives
    takes_findings = True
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
        """Check that every label is one of the grades, if `method.grades` is set."""
        if self.config.grades and not np.isin(train.label, range(self.config.grades)).all():
            raise UserError(f"method.grades={self.config.grades}, but some labels are not whole numbers below that.")

    def forward(self, batch: Batch) -> dict[str, Loss]:
        """Return the label's loss, the reconstruction loss and the robustness loss."""
        x = self.predictor.inputs(batch.image).detach().requires_grad_()
        with sdpa_kernel(SDPBackend.MATH):  # a transformer's fused attention has no second derivative
            h, theta, scores = self.predictor.explain(x)
        if self.config.grades:
            label = batch.mean(F.cross_entropy(batch.per_row(scores), batch.label.long(), reduction="none"))
        else:
            label = label_loss(self.predictor.label, batch.per_row(self.predictor.as_label(scores)), batch)
        rebuilt = self.decoder(h) if x.ndim == 2 else self.decoder(h, x.shape[-1])
        reconstruction = (rebuilt - x.detach()).square().flatten(1).mean(1)

        # By the product rule ∇f − θᵀJ_h = hᵀJ_θ, which takes one backward pass. f is the highest output.
        winner = F.one_hot(scores.argmax(1), self.predictor.outputs)[..., None]
        (gap,) = torch.autograd.grad(theta, x, winner * h[:, None], create_graph=True, materialize_grads=True)
        return {
            "label": Loss(label),
            "reconstruction": Loss(batch.mean(batch.per_row(reconstruction)), self.config.reconstruction_weight),
            "robustness": Loss(batch.mean(batch.per_row(gap.flatten(1).norm(dim=1))), self.config.robustness_weight),
        }


METHOD = Senn
