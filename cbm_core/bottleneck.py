"""Predictors whose concepts a person can correct."""

from typing import Literal, NamedTuple

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from cbm_core.concepts import ConceptLayout
from cbm_core.encoder import Encoder
from cbm_core.heads import LabelHead
from cbm_core.method import Prediction, Predictor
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

    def __init__(self, encoder: Encoder, schema: Schema) -> None:
        super().__init__(encoder)
        self.layout = ConceptLayout(schema.concepts)

    def concepts(self, features: Tensor) -> ConceptState:
        raise NotImplementedError

    def label(self, state: ConceptState, corrections: Tensor | None = None) -> Tensor:
        """`corrections` are true values, coded as in `Batch.concepts`, with NaN for those left alone."""
        raise NotImplementedError

    def from_features(self, features: Tensor) -> Prediction:
        state = self.concepts(features)
        return Prediction(self.label(state), state.logits)

    def probabilities(self, logits: Tensor, corrections: Tensor | None) -> Tensor:
        predicted = self.layout.probabilities(logits)
        if corrections is None:
            return predicted
        truth = self.layout.as_units(corrections)
        return torch.where(truth.isnan(), predicted, truth)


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

    def label(self, state: ConceptState, corrections: Tensor | None = None) -> Tensor:
        inputs = state.logits
        if not self.reads_logits:
            inputs = self.probabilities(inputs, corrections)
        elif corrections is not None:
            truth = self.layout.as_units(corrections)
            typical = torch.where(truth == 1, self.present_logit, self.absent_logit)
            corrected = torch.where(self.layout.is_real[self.layout.concept_of_unit], truth, typical)
            inputs = torch.where(truth.isnan(), inputs, corrected)
        output: Tensor = self.head(inputs)
        return output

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
