"""Predictors whose concepts a person can correct."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from cbm_core.batch import Rows
from cbm_core.errors import UserError
from cbm_core.models.concepts import ConceptLayout
from cbm_core.models.encoder import Encoder
from cbm_core.models.heads import LabelHead
from cbm_core.models.method import Prediction, Predictor
from cbm_core.schema import Schema

Connection = Literal["logits", "probabilities"]  # what the label head reads of the concepts
Hidden = tuple[PositiveInt, ...]  # the widths of the label head's hidden layers
TAIL = 0.05  # a corrected concept's logit becomes this quantile, or 1 minus it, of its logits in the train split


class ConceptState(NamedTuple):
    """What a `Correctable` predicts about the concepts, before any correction.

    Attributes:
        logits: (B, units) the logit of each unit. For a real concept it is the z-score.
        embeddings: Anything else that `head_inputs` needs, with one entry for each image. `cem` keeps its (B, units,
            width) embeddings here.
    """

    logits: Tensor
    embeddings: Tensor | None = None


class Correctable(Predictor):
    """A predictor whose label depends only on its concepts, so that a person can correct them.

    `--set`, `--explain` and `cbm intervene` work with any subclass. A subclass sets `self.head` to a `LabelHead`, and
    defines `concepts` and `head_inputs`.

    The model has one *unit* for each binary or real concept, and one for each category of a categorical concept, in the
    order of `schema.concepts`.

    Args:
        encoder: The encoder that the method was given.
        schema: The data's schema.

    Attributes:
        layout: Says which units belong to which concept. `layout.width` is the number of units, and
            `layout.probabilities(logits)` gives each unit's probability.
        head: The layers from `head_inputs` to the label.
        input_mask: For each of the head's inputs, 0 if it is hidden because its concept was constant in training, and
            otherwise 1. If no concept is hidden, it is None and is not saved.
    """

    predicts_concepts = True
    head: LabelHead
    input_mask: Tensor | None

    def __init__(self, encoder: Encoder, schema: Schema) -> None:
        super().__init__(encoder)
        self.layout = ConceptLayout(schema.concepts)
        self.register_buffer("input_mask", None)
        self.register_load_state_dict_pre_hook(_match_stored_mask)  # type: ignore[no-untyped-call]

    @property
    def varies(self) -> Tensor:
        """(k,) for each concept, False if the label head cannot read it because it was constant in training."""
        if self.input_mask is None:
            return torch.ones_like(self.layout.is_real)
        return self.input_mask.view(self.layout.width, -1)[self.layout.first_unit, 0] > 0

    @torch.no_grad()
    def hide_constant_concepts(self, train: Rows) -> None:
        """Keep the label head from reading the concepts that have fewer than two values in the training rows.

        Nothing can be learnt about such a concept. So any change in its unit would come from something else in the
        image, and would mislead a reader.

        Args:
            train: The annotation rows of the train split.

        Raises:
            UserError: Every concept is constant.
        """
        varies = torch.from_numpy(np.fmax.reduce(train.concepts) > np.fmin.reduce(train.concepts))
        if not varies.any():
            raise UserError(
                "No concept has two different values in the training rows, so there is nothing to learn. "
                "An empty cell means unknown. If you mean no, write 0."
            )
        if not varies.all():
            weight = self.head.get_parameter("layers.0.weight")
            by_unit = varies.to(weight)[self.layout.concept_of_unit]
            self.input_mask = by_unit.repeat_interleave(weight.shape[1] // self.layout.width)
            weight.mul_(self.input_mask)

    def unhide_concepts(self, is_read: Tensor) -> None:
        """Undo `hide_constant_concepts` for the concepts that are True in `is_read`, a (k,) tensor."""
        if self.input_mask is not None:
            units = is_read.to(self.input_mask.device)[self.layout.concept_of_unit]
            self.input_mask.view(self.layout.width, -1)[units] = 1

    def masked(self, inputs: Tensor) -> Tensor:
        """Return the label head's (B, width) `inputs`, with zeros for the concepts that are hidden."""
        return inputs if self.input_mask is None else inputs * self.input_mask.to(inputs.dtype)

    def concepts(self, features: Tensor) -> ConceptState:
        """Predict the concepts. A subclass must define this.

        Args:
            features: (B, encoder.width) the encoder's output.

        Returns:
            The logits of the units.
        """
        raise NotImplementedError

    def label(self, state: ConceptState, corrections: Tensor | None = None) -> Tensor:
        """Predict the label from the concepts, after any corrections. A subclass must not override this.

        Args:
            state: The result of `concepts`.
            corrections: (B, k) true values, coded as in `Batch.concepts`, with NaN for the concepts that are not
                corrected.

        Returns:
            (B, classes) logits, or (B,) real values.
        """
        truth = None if corrections is None else self.layout.as_units(corrections)
        output: Tensor = self.head(self.head_inputs(state, truth))
        return output

    def head_inputs(self, state: ConceptState, truth: Tensor | None) -> Tensor:
        """Compute the label head's inputs from the concepts. A subclass must define this.

        Give each unit equally many inputs, in the order of the units. A unit's inputs may depend on its own `truth`,
        but not on that of other units.

        Args:
            state: The result of `concepts`.
            truth: (B, units) each unit's true value, with NaN where nobody has corrected it. It is None if there are no
                corrections.

        Returns:
            A (B, units × inputs for each unit) tensor.
        """
        raise NotImplementedError

    def from_features(self, features: Tensor) -> Prediction:
        """Predict the concepts from (B, encoder.width) `features`, and the label from those concepts."""
        state = self.concepts(features)
        return Prediction(self.label(state), state.logits)

    @torch.no_grad()
    def scale_logits(self, factor: float) -> None:
        """Multiply the classes' logits by a factor, in the head's weights, from which explanations are worked out.

        Args:
            factor: A positive number.
        """
        for parameter in self.head.layers[-1].parameters():
            parameter.mul_(factor)

    def probabilities(self, logits: Tensor, corrections: Tensor | None) -> Tensor:
        """Return each unit's probability, or its true value where it is corrected.

        Args:
            logits: (B, units) the predicted logits.
            corrections: (B, k) true values as `label` takes them, or None.

        Returns:
            A (B, units) tensor. A real concept's entry is its z-score.
        """
        truth = None if corrections is None else self.layout.as_units(corrections)
        return where_known(truth, self.layout.probabilities(logits))


def _match_stored_mask(model: Correctable, weights: Mapping[str, Tensor], prefix: str, *_: Any) -> None:
    """Before `weights` are loaded, give `model` an `input_mask` if they have one, and otherwise none."""
    mask = weights.get(f"{prefix}input_mask")
    model.input_mask = None if mask is None else mask.to(model.layout.first_unit.device, copy=True)


class CorrectableWithPolicy(Correctable):
    """A `Correctable` that has learnt which group of concepts to ask about next."""

    def question_scores(self, inputs: Tensor, is_asked: Tensor) -> Tensor:
        """Return (rows, groups) scores: the higher, the better that group is to ask about next.

        `inputs` are the label head's inputs, given the answers so far. Groups that are True in `is_asked` get the
        lowest score.
        """
        raise NotImplementedError


def where_known(truth: Tensor | None, predicted: Tensor) -> Tensor:
    """Return `truth` where it is not NaN, and `predicted` elsewhere. If `truth` is None, return `predicted`."""
    return predicted if truth is None else torch.where(truth.isnan(), predicted, truth)


class Bottleneck(Correctable):
    """The classic concept bottleneck: a linear layer gives the concepts, and the label head reads one number per unit.

    Args:
        encoder: The encoder that the method was given.
        schema: The data's schema.
        connection: Whether the label head reads the units' logits or their probabilities.
        hidden: The widths of the label head's hidden layers.
        concept_head: The layer that gives the concepts' logits. By default it reads all the features.
    """

    # (units,) the logits that replace a unit's logit when it is corrected to no or to yes. `calibrate` sets them.
    absent_logit: Tensor
    present_logit: Tensor

    def __init__(
        self,
        encoder: Encoder,
        schema: Schema,
        connection: Connection,
        hidden: Hidden,
        concept_head: nn.Linear | None = None,
    ) -> None:
        super().__init__(encoder, schema)
        self.reads_logits = connection == "logits"
        self.needs_calibration = self.reads_logits and not self.layout.is_real.all()
        self.concept_head = concept_head or nn.Linear(encoder.width, self.layout.width)
        self.head = LabelHead(self.layout.width, schema.label, hidden)
        self.register_buffer("absent_logit", torch.zeros(self.layout.width))
        self.register_buffer("present_logit", torch.zeros(self.layout.width))

    def concepts(self, features: Tensor) -> ConceptState:
        """Return the units' logits for (B, encoder.width) `features`."""
        return ConceptState(self.concept_head(features))

    def head_inputs(self, state: ConceptState, truth: Tensor | None) -> Tensor:
        """Return each unit's probability or logit. A corrected unit gets its true value, or a typical logit for it."""
        if not self.reads_logits:
            return self.masked(where_known(truth, self.layout.probabilities(state.logits)))
        if truth is None:
            return self.masked(state.logits)
        typical = torch.where(truth == 1, self.present_logit, self.absent_logit)
        corrected = torch.where(self.layout.is_real[self.layout.concept_of_unit], truth, typical)
        return self.masked(torch.where(truth.isnan(), state.logits, corrected))

    def calibrate(self, train_logits: Tensor, train_concepts: Tensor) -> None:
        """Choose the logits that stand for "no" and "yes" when a concept is corrected.

        Certainty would be an infinite logit, which the label head has never seen. So they are the 5th and the 95th
        percentile of `train_logits`, (images, units). If at most 5% of the images have a value in `train_concepts`,
        (images, k), the median logit of those images stands for it instead.
        """
        truths = self.layout.as_units(train_concepts.to(self.absent_logit.device)).cpu()
        for unit, (logits, truth) in enumerate(zip(train_logits.T, truths.T, strict=True)):
            for value, typical, percentile in ((0, self.absent_logit, TAIL), (1, self.present_logit, 1 - TAIL)):
                # If under 5% of the images have this value, the percentile would be a logit of the other value.
                is_rare = 0 < (truth == value).sum() <= TAIL * (~truth.isnan()).sum()
                typical[unit] = logits[truth == value].median() if is_rare else logits.quantile(percentile)

    def card(self) -> dict[str, object]:
        """Return the calibrated logits for model.json, if the model has any."""
        if not self.needs_calibration:
            return {}
        return {"intervention_values": {"absent": self.absent_logit.tolist(), "present": self.present_logit.tolist()}}
