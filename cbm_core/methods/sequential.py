"""The method `sequential`."""

import copy

import torch

from cbm_core.batch import Batch
from cbm_core.methods._shared.concept_methods import TwoStage
from cbm_core.models.bottleneck import Bottleneck, ConceptState
from cbm_core.models.concepts import group_positions
from cbm_core.models.heads import label_loss
from cbm_core.models.linear_heads import fit_label_head
from cbm_core.models.method import EncodedRows, HeadFitting, Loss
from cbm_core.parts.readers import fit_concept_layer
from cbm_core.schema import Schema


class Sequential(TwoStage):
    """A concept bottleneck trained in turn: the concepts, then the label from their predictions (Koh et al. 2020).

    The label head reads the logits of the frozen concept network. A solved head also learns from a copy of each row in
    which some concepts are corrected, so that it is ready for people's corrections.
    """

    connection = "logits"

    def solve_heads(self, train: EncodedRows, fitting: HeadFitting) -> None:
        """Fit the label head on the predicted concepts."""
        predictor = self.predictor
        logits = predictor.concepts(train.features).logits
        predictor.calibrate(logits.cpu(), train.concepts)
        if not fitting.is_calibrated_later:  # the concepts are predicted too well on their training images
            held_out = fit_concept_layer(copy.deepcopy(predictor.concept_head), predictor.layout, train)
            if held_out is not None:
                logits[held_out.rows] = held_out.outputs
        fit_head_for_corrections(predictor, self.schema, train._replace(features=logits), fitting)

    def forward(self, batch: Batch) -> dict[str, Loss]:
        """Return the label's loss, given the predicted concepts."""
        return {"label": Loss(label_loss(self.label, self.row_outputs(batch), batch))}


def fit_head_for_corrections(predictor: Bottleneck, schema: Schema, train: EncodedRows, fitting: HeadFitting) -> None:
    """Fit a label head on the rows as they are, and again with a random share of the groups corrected.

    The features of `train` are the concepts' logits.
    """
    logits = train.features
    groups, group_of_concept = group_positions(schema.concepts)
    draws = torch.rand(len(logits), len(groups) + 1, generator=torch.Generator().manual_seed(0))
    share = draws[:, :1].square()  # mostly small, as people's corrections are. Chosen on the birds' val split
    is_corrected = (draws[:, 1:] < share)[:, group_of_concept].to(logits.device)
    truth = predictor.layout.as_units(train.concepts.where(is_corrected, torch.nan))
    inputs = [predictor.head_inputs(ConceptState(logits), corrections) for corrections in (None, truth)]
    twice = EncodedRows._make(None if column is None else torch.cat([column, column]) for column in train)
    fit_label_head(predictor.head, twice._replace(features=torch.cat(inputs)), fitting)


METHOD = Sequential
