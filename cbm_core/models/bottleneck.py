"""Predictors whose concepts a person can correct."""

from typing import Literal, NamedTuple

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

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

    def __init__(self, encoder: Encoder, schema: Schema) -> None:
        super().__init__(encoder)
        self.layout = ConceptLayout(schema.concepts)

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
            return where_known(truth, self.layout.probabilities(state.logits))
        if truth is None:
            return state.logits
        typical = torch.where(truth == 1, self.present_logit, self.absent_logit)
        corrected = torch.where(self.layout.is_real[self.layout.concept_of_unit], truth, typical)
        return torch.where(truth.isnan(), state.logits, corrected)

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
