"""Solves the label's and the concepts' linear heads on fixed features, with `fit_linear`."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cbm_core.models.concepts import ConceptLayout
from cbm_core.models.heads import LabelHead
from cbm_core.models.label_kinds import finding_losses, grade_smoother, losses_by_row, prior_logits
from cbm_core.models.linear_fit import HeldOut, LinearProblem, fit_linear
from cbm_core.models.method import EncodedRows, HeadFitting
from cbm_core.models.temperature import calibrating_factor

FEWEST_ROWS_TO_CALIBRATE = 20
ROWS_TO_JUDGE_FINDINGS = 10_000  # are held out to choose the penalties, since few rows have a rare finding
ROBUSTNESS = 0.8  # q of the generalised cross-entropy. Chosen on the val splits of CIFAR-100N and LabelMe


@torch.no_grad()
def fit_label_head(head: nn.Module, train: EncodedRows, fitting: HeadFitting) -> None:
    """Fit a `LabelHead` without hidden layers to the labels of `train`, in place.

    A classifier's penalty is judged after temperature scaling, and the head keeps that scaling. So a strong penalty
    can give the best predictions without making them underconfident.

    With wrong labels, the fit goes on with the generalised cross-entropy (1 − p^q) / q of Zhang and Sabuncu (2018).
    That loss is bounded, so a label that the other rows contradict loses its pull.

    Grades are fitted through `grade_smoother`. Each finding is a classifier by itself, with its own penalty.
    """
    assert isinstance(head, LabelHead)
    (layer,) = head.layers
    assert isinstance(layer, nn.Linear)
    label = head.label
    weight = train.features.new_ones(len(train.label)) if train.weight is None else train.weight / train.weight.mean()
    target = train.label
    if label.findings:
        _fit_findings(layer, train._replace(weight=weight), prior_logits(label, target), fitting)
        return
    smoother = grade_smoother(label.width).to(weight) if label.is_ordinal and not fitting.allowed_weights else None

    def in_label_units(outputs: Tensor) -> Tensor:
        return head.in_label_units(outputs) if smoother is None else outputs @ smoother

    def losses(outputs: Tensor, rows: Tensor) -> Tensor:
        return (losses_by_row(label, in_label_units(outputs), target[rows]) * weight[rows]).mean()[None]

    def robust_losses(outputs: Tensor, rows: Tensor) -> Tensor:
        p_to_the_q = (-ROBUSTNESS * F.cross_entropy(in_label_units(outputs), target[rows], reduction="none")).exp()
        return ((1 - p_to_the_q) / ROBUSTNESS * weight[rows]).mean()[None]

    def factor(outputs: Tensor, rows: Tensor, has_wrong_labels: bool = False) -> float:
        if label.is_real or len(rows) < FEWEST_ROWS_TO_CALIBRATE:
            return 1.0
        return calibrating_factor(in_label_units(outputs), target[rows], weight[rows], has_wrong_labels)

    def scaled_losses(outputs: Tensor, rows: Tensor) -> Tensor:
        return losses(outputs * factor(outputs, rows), rows)

    bias = prior_logits(label, target, weight).to(layer.bias)
    if smoother is not None:
        bias = torch.linalg.solve(smoother, bias)
    one_task = torch.zeros_like(bias, dtype=torch.int64)
    problem = LinearProblem(train.features, train.fold, losses, bias, one_task, scaled_losses)
    problem = problem._replace(allowed_weights=fitting.allowed_weights)
    held_out = fit_linear(layer, problem._replace(final_losses=robust_losses if fitting.has_wrong_labels else None))
    chosen = 1.0 if held_out is None else factor(held_out.outputs, held_out.rows, fitting.has_wrong_labels)
    for parameter in layer.parameters():
        parameter.copy_(chosen * (parameter if smoother is None else smoother @ parameter))


def _fit_findings(layer: nn.Linear, train: EncodedRows, bias: Tensor, fitting: HeadFitting) -> None:
    """Fit a logistic regression for each finding, over the rows where it is known. `bias` is where each starts."""

    def losses(outputs: Tensor, rows: Tensor) -> Tensor:
        assert train.weight is not None
        known_counts = (~train.label[rows].isnan()).sum(0).clamp(min=1)
        return train.weight[rows] @ finding_losses(outputs, train.label[rows]) / known_counts

    tasks = torch.arange(len(bias), device=bias.device)
    problem = LinearProblem(
        train.features, train.fold, losses, bias, tasks, concepts=train.label, rows_to_hold_out=ROWS_TO_JUDGE_FINDINGS
    )
    fit_linear(layer, problem._replace(allowed_weights=fitting.allowed_weights))


def fit_concept_head(
    layer: nn.Linear,
    layout: ConceptLayout,
    train: EncodedRows,
    row_weight: Tensor | None = None,
    offset: Tensor | None = None,
) -> HeldOut | None:
    """Fit the layer that gives a bottleneck's units, in place, with a separate penalty for each concept.

    Args:
        layer: The layer to fit.
        layout: Says which units belong to which concept.
        train: The features and the concepts. Its `weight` is about the labels, and is not used.
        row_weight: (rows,) if the rows do not count alike.
        offset: (rows, units) logits to which the layer's output will be added.

    Returns:
        The held-out logits of some rows, with any `offset`, if `train` has folds.
    """
    known = (~train.concepts.isnan()).any(1).nonzero()[:, 0]  # often only a few images have concepts
    if not len(known):
        return None
    concepts = train.concepts[known]
    fold = None if train.fold is None or len(train.fold[known].unique()) < 2 else train.fold[known]
    weight = None if row_weight is None else row_weight[known] / row_weight[known].mean()

    def with_offset(outputs: Tensor, rows: Tensor) -> Tensor:
        return outputs if offset is None else outputs + offset[known[rows]]

    def losses(outputs: Tensor, rows: Tensor) -> Tensor:
        return layout.mean_losses(with_offset(outputs, rows), concepts[rows], None if weight is None else weight[rows])

    problem = LinearProblem(train.features[known], fold, losses, layout.prior_logits(concepts), layout.concept_of_unit)
    held_out = fit_linear(layer, problem._replace(concepts=concepts))
    return held_out and HeldOut(known[held_out.rows], with_offset(held_out.outputs, held_out.rows))
