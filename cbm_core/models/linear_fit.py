"""Fits a linear layer on fixed inputs to convergence, with an L2 penalty that is chosen by cross-validation.

The val split takes no part, so it stays fit to calibrate the model and to promise an accuracy.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cbm_core.models.row_blocks import RowBlock, row_blocks
from cbm_core.models.solving import Scaling, minimise_mean

PENALTIES = (10, 3, 1, 0.3, 0.1, 0.03, 0.01, 3e-3, 1e-3, 3e-4, 1e-4, 3e-5, 1e-5)  # on standardised inputs, in turn
PENALTY_WITHOUT_FOLDS = 0.01
ROWS_TO_HOLD_OUT = 1400  # no further fold is fitted once this many rows have been held out
STEPS_WITHOUT_GAIN = 2  # the search ends after this many penalties in a row that are no better
FINAL_LOSS_PENALTY = 1 / 3  # times the chosen penalty, since that loss has smaller gradients
TYPICAL_CURVATURE = 0.05  # of a loss with respect to an output. It affects only the solver's speed

# Takes the layer's outputs (n, outputs) for some rows, and those rows' positions (n,). Returns the mean loss of each
# task, as (tasks,). A label is one task, and so is each concept.
TaskLosses = Callable[[Tensor, Tensor], Tensor]


class _Effort(NamedTuple):
    """When L-BFGS stops."""

    iterations: int
    tolerance: float


SEARCH = _Effort(20, 1e-5)  # each fit of the search starts from the one before, and is only compared with others
FINAL = _Effort(150, 1e-8)


class LinearProblem(NamedTuple):
    """What a linear layer is to be fitted to."""

    inputs: Tensor  # (rows, width)
    fold: Tensor | None  # (rows,) numbered from 0. None if there are too few images for folds
    losses: TaskLosses
    bias: Tensor  # (outputs,) where the bias starts
    task_of_output: Tensor  # (outputs,) each task gets a separate penalty
    held_out_losses: TaskLosses | None = None  # judges the penalties, in place of `losses`
    final_losses: TaskLosses | None = None  # a flatter loss, which need not be convex, to go on with after `losses`
    concepts: Tensor | None = None  # (rows, tasks) if each task's mean is only over the rows where this is not NaN
    # Projects the layer's weights linearly onto those that it may have, such as by setting some to 0. It must treat
    # each input separately.
    allowed_weights: Callable[[Tensor], Tensor] | None = None
    rows_to_hold_out: int = ROWS_TO_HOLD_OUT


class HeldOut(NamedTuple):
    """The outputs for some rows, each from a layer that was not fitted on that row's fold."""

    rows: Tensor  # (n,) positions
    outputs: Tensor  # (n, outputs)


class _Fit:
    """A linear layer on some rows of decorrelated inputs, which can be fitted again with another penalty."""

    def __init__(self, problem: LinearProblem, variances: Tensor, rows: Tensor) -> None:
        self.losses = problem.losses
        self.allowed = problem.allowed_weights or (lambda weight: weight)
        self.rows = rows
        self.inputs = problem.inputs if len(rows) == len(problem.inputs) else problem.inputs[rows]
        self.blocks = row_blocks(
            len(rows), len(problem.bias), None if problem.concepts is None else problem.concepts[rows]
        )
        self.variances = variances
        self.weight = problem.inputs.new_zeros(len(problem.bias), len(variances))
        self.bias = problem.bias.to(problem.inputs)

    def run(self, penalty: Tensor, effort: _Effort) -> None:
        """Minimise the loss plus `penalty`, (outputs,), times each output's squared weights.

        L-BFGS works on weights that are scaled by the objective's rough curvature, and so needs far fewer steps.
        """
        step = (TYPICAL_CURVATURE * self.variances + 2 * penalty[:, None]).rsqrt()
        bias_step = TYPICAL_CURVATURE**-0.5
        scaled, scaled_bias = (self.weight / step).requires_grad_(), (self.bias / bias_step).requires_grad_()

        def objective(block: RowBlock) -> Tensor:
            weight = scaled * step
            outputs = F.linear(self.inputs[block.rows], self.allowed(weight), scaled_bias * bias_step)
            loss = (self.losses(outputs, self.rows[block.rows]) * block.coverage).sum()
            return loss + weight.square().sum(1) @ penalty

        minimise_mean(objective, self.blocks, [scaled, scaled_bias], *effort)
        self.weight, self.bias = self.allowed(scaled.detach() * step), scaled_bias.detach() * bias_step


@torch.no_grad()
def fit_linear(layer: nn.Linear, problem: LinearProblem) -> HeldOut | None:
    """Fit `layer` to `problem`, in place. Return the held-out outputs at the chosen penalties, if there are folds."""
    scaling = Scaling.of(problem.inputs)
    standardised = (problem.inputs - scaling.mean) / scaling.std
    variances, directions = torch.linalg.eigh((standardised.T @ standardised).double() / len(standardised))
    variances, directions = variances.clamp(min=0).to(standardised), directions.to(standardised)
    problem = problem._replace(inputs=standardised @ directions)  # a rotation, which leaves the penalty as it is
    if allowed := problem.allowed_weights:
        problem = problem._replace(allowed_weights=lambda weight: allowed(weight @ directions.T) @ directions)

    def fit_on(rows: Tensor, effort: _Effort) -> _Fit:
        fit = _Fit(problem, variances, rows)
        fit.run(penalty, effort)
        if problem.final_losses:
            fit.losses = problem.final_losses
            fit.run(FINAL_LOSS_PENALTY * penalty, effort)
        return fit

    penalty, held_out = _choose_penalties(problem, variances)
    if held_out and problem.final_losses and problem.fold is not None:
        for number in problem.fold[held_out.rows].unique():
            fit = fit_on((problem.fold != number).nonzero()[:, 0], SEARCH)
            is_held_out = problem.fold[held_out.rows] == number
            held_out.outputs[is_held_out] = F.linear(problem.inputs[held_out.rows[is_held_out]], fit.weight, fit.bias)
    fit = fit_on(torch.arange(len(problem.inputs), device=variances.device), FINAL)
    weight = fit.weight @ directions.T
    layer.weight.copy_(allowed(weight) if allowed else weight)  # without the rotation's rounding errors
    layer.bias.copy_(fit.bias)
    scaling.fold_into(layer)
    return held_out


def _choose_penalties(problem: LinearProblem, variances: Tensor) -> tuple[Tensor, HeldOut | None]:
    """Return for each output the penalty that gives its task the lowest held-out loss, and the outputs with those."""
    best_penalty = variances.new_full((len(problem.bias),), PENALTY_WITHOUT_FOLDS)
    if problem.fold is None:
        return best_penalty, None
    fits, parts = [], []
    for number in problem.fold.unique():
        fits.append(_Fit(problem, variances, (problem.fold != number).nonzero()[:, 0]))
        parts.append((problem.fold == number).nonzero()[:, 0])
        if sum(map(len, parts)) >= problem.rows_to_hold_out:
            break
    rows = torch.cat(parts)
    best_outputs = variances.new_zeros(len(rows), len(problem.bias))
    lowest = variances.new_tensor(torch.inf)
    steps_without_gain = 0
    for penalty in PENALTIES:
        for fit in fits:
            fit.run(torch.full_like(best_penalty, penalty), SEARCH)
        outputs = torch.cat([F.linear(problem.inputs[p], f.weight, f.bias) for f, p in zip(fits, parts, strict=True)])
        losses = (problem.held_out_losses or problem.losses)(outputs, rows)
        is_better = (losses < lowest)[problem.task_of_output]
        best_penalty[is_better] = penalty
        best_outputs[:, is_better] = outputs[:, is_better]
        lowest = lowest.minimum(losses)
        steps_without_gain = 0 if is_better.any() else steps_without_gain + 1
        if steps_without_gain == STEPS_WITHOUT_GAIN:
            break
    return best_penalty, HeldOut(rows, best_outputs)
