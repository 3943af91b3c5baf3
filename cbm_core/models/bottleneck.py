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

Connection = Literal["logits", "probabilities"]
Hidden = tuple[PositiveInt, ...]
TAIL = 0.05


class ConceptState(NamedTuple):
    logits: Tensor
    embeddings: Tensor | None = None


class Correctable(Predictor):
    """Features to concepts, and the concepts alone to the label."""

    predicts_concepts = True
    head: LabelHead
    input_mask: Tensor | None  # 0 for the label head's inputs from constant concepts. None, and not stored, if all vary

    def __init__(self, encoder: Encoder, schema: Schema) -> None:
        super().__init__(encoder)
        self.layout = ConceptLayout(schema.concepts)
        self.register_buffer("input_mask", None)
        self.register_load_state_dict_pre_hook(_expect_stored_mask)  # type: ignore[no-untyped-call]

    @property
    def varies(self) -> Tensor:
        """For each concept, False if the label head cannot read it because it never varied in training."""
        if self.input_mask is None:
            return torch.ones_like(self.layout.is_real)
        return self.input_mask.view(self.layout.width, -1)[self.layout.first_unit, 0] > 0

    @torch.no_grad()
    def hide_constant_concepts(self, train: Rows) -> None:
        """Keep the label head from reading the concepts that have fewer than two values in the training rows.

        Nothing can be learnt of such a concept, so whatever moves its unit is something else in the image.
        """
        varies = torch.from_numpy(np.fmax.reduce(train.concepts) > np.fmin.reduce(train.concepts))
        if not varies.any():
            raise UserError(
                "No concept has two different values in the training rows, so there is nothing to learn of them. "
                "An empty cell means unknown. Where it means no, write 0."
            )
        if not varies.all():
            weight = self.head.get_parameter("layers.0.weight")
            by_unit = varies.to(weight)[self.layout.concept_of_unit]
            self.input_mask = by_unit.repeat_interleave(weight.shape[1] // self.layout.width)
            weight.mul_(self.input_mask)

    def read_again(self, is_read: Tensor) -> None:
        """Let the label head read these concepts, even if they were hidden. `is_read` has a flag for each concept."""
        if self.input_mask is not None:
            self.input_mask.view(self.layout.width, -1)[
                is_read.to(self.input_mask.device)[self.layout.concept_of_unit]
            ] = 1

    def masked(self, inputs: Tensor) -> Tensor:
        """The label head's inputs, with zeros for the concepts that never varied in training."""
        return inputs if self.input_mask is None else inputs * self.input_mask.to(inputs.dtype)

    def concepts(self, features: Tensor) -> ConceptState:
        raise NotImplementedError

    def label(self, state: ConceptState, corrections: Tensor | None = None) -> Tensor:
        """`corrections` are true values, coded as in `Batch.concepts`, with NaN for those left alone."""
        truth = None if corrections is None else self.layout.as_units(corrections)
        output: Tensor = self.head(self.head_inputs(state, truth))
        return output

    def head_inputs(self, state: ConceptState, truth: Tensor | None) -> Tensor:
        """Equally many for each unit. `truth` is by unit too, with NaN for those left alone."""
        raise NotImplementedError

    def from_features(self, features: Tensor) -> Prediction:
        state = self.concepts(features)
        return Prediction(self.label(state), state.logits)

    def probabilities(self, logits: Tensor, corrections: Tensor | None) -> Tensor:
        truth = None if corrections is None else self.layout.as_units(corrections)
        return where_known(truth, self.layout.probabilities(logits))


def _expect_stored_mask(model: Correctable, weights: Mapping[str, Tensor], prefix: str, *_: Any) -> None:
    """Before weights are loaded: the model has a mask only if they have one."""
    mask = weights.get(f"{prefix}input_mask")
    model.input_mask = None if mask is None else mask.to(model.layout.first_unit.device, copy=True)


class Asking(Correctable):
    """One that has learnt which group of concepts to ask about next."""

    def question_scores(self, inputs: Tensor, is_asked: Tensor) -> Tensor:
        """(rows, groups), from the label head's inputs. Groups that were asked come last."""
        raise NotImplementedError


def where_known(truth: Tensor | None, predicted: Tensor) -> Tensor:
    return predicted if truth is None else torch.where(truth.isnan(), predicted, truth)


class Bottleneck(Correctable):
    absent_logit: Tensor
    present_logit: Tensor

    def __init__(self, encoder: Encoder, schema: Schema, connection: Connection, hidden: Hidden) -> None:
        super().__init__(encoder, schema)
        self.reads_logits = connection == "logits"
        self.needs_calibration = self.reads_logits and not self.layout.is_real.all()
        self.concept_head = nn.Linear(encoder.width, self.layout.width)
        self.head = LabelHead(self.layout.width, schema.label, hidden)
        self.register_buffer("absent_logit", torch.zeros(self.layout.width))
        self.register_buffer("present_logit", torch.zeros(self.layout.width))

    def concepts(self, features: Tensor) -> ConceptState:
        return ConceptState(self.concept_head(features))

    def head_inputs(self, state: ConceptState, truth: Tensor | None) -> Tensor:
        if not self.reads_logits:
            return self.masked(where_known(truth, self.layout.probabilities(state.logits)))
        if truth is None:
            return self.masked(state.logits)
        typical = torch.where(truth == 1, self.present_logit, self.absent_logit)
        corrected = torch.where(self.layout.is_real[self.layout.concept_of_unit], truth, typical)
        return self.masked(torch.where(truth.isnan(), state.logits, corrected))

    def calibrate(self, train_logits: Tensor, train_concepts: Tensor) -> None:
        """Certainty is an infinite logit, which the label head has never seen, so percentiles stand for it."""
        truths = self.layout.as_units(train_concepts.to(self.absent_logit.device)).cpu()
        for unit, (logits, truth) in enumerate(zip(train_logits.T, truths.T, strict=True)):
            for value, typical, percentile in ((0, self.absent_logit, TAIL), (1, self.present_logit, 1 - TAIL)):
                # Where a value is rarer than the tail, the percentile would say the opposite of it.
                is_rare = 0 < (truth == value).sum() <= TAIL * (~truth.isnan()).sum()
                typical[unit] = logits[truth == value].median() if is_rare else logits.quantile(percentile)

    def card(self) -> dict[str, object]:
        if not self.needs_calibration:
            return {}
        return {"intervention_values": {"absent": self.absent_logit.tolist(), "present": self.present_logit.tolist()}}
