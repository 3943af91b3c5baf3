"""Fits small heads to convergence with L-BFGS, in which each step reads all rows.

So no learning rate has to be tuned for the amount of data. Each solver standardises its inputs, and afterwards folds
that scaling into the first layer. A large problem (see `is_large`) is read in blocks, and gets a third of the
iterations.
"""

import copy
from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cbm_core.models.concepts import ConceptLayout
from cbm_core.models.heads import LabelHead
from cbm_core.models.label_kinds import losses_by_row
from cbm_core.models.row_blocks import RowBlock, is_large, mean_over_blocks, row_blocks
from cbm_core.storage.saved_steps import UNSAVED, SavedSteps

# The penalties that are tried on val, for standardised inputs.
L2_PENALTIES = (1e-1, 1e-2, 1e-3, 1e-4, 1e-5)
L1_PENALTIES = (1e-4, 2e-4, 5e-4, 1e-3, 2e-3, 5e-3, 1e-2, 2e-2)
PENALTY_WITHOUT_VAL = 1e-3
NEARLY_BEST = 1.05  # a sparser head is preferred if its val loss is at most this many times the lowest
RIDGE = 1e-4  # an L2 penalty beside the L1 penalty, so that concepts with the same values share a weight
NEGLIGIBLE_WEIGHT = 1e-3  # a sparse head's smaller weights become 0
ITERATIONS = 60
MOST_ROWS_TO_SOLVE = 2**15  # enough for a search, a control or a first guess
MOST_ROWS_TO_FIT = 2**17  # for a head that is kept as it is


class Examples(NamedTuple):
    """The rows that a head is fitted on or scored on."""

    inputs: Tensor  # (rows, width)
    target: Tensor  # (rows, ...)
    weight: Tensor | None = None  # (rows,), or None for equal weights

    def take(self, rows: slice | Tensor) -> "Examples":
        """Return some of the `rows`."""
        return Examples(self.inputs[rows], self.target[rows], None if self.weight is None else self.weight[rows])


class Scaling(NamedTuple):
    """The mean and the standard deviation of each input, for standardising."""

    mean: Tensor
    std: Tensor

    @classmethod
    def of(cls, inputs: Tensor) -> "Scaling":
        """Measure the columns of (rows, width) `inputs`. A tiny deviation is raised to 1% of the mean deviation."""
        std = inputs.std(0, correction=0)
        return cls(inputs.mean(0), std.clamp(min=1e-2 * std.mean().item() or 1.0))

    def applied(self, examples: Examples) -> Examples:
        """Return `examples` with standardised inputs."""
        return examples._replace(inputs=(examples.inputs.to(self.mean) - self.mean).div_(self.std))

    @torch.no_grad()
    def fold_into(self, layer: nn.Linear) -> None:
        """Change `layer`, which was fitted on standardised inputs, so that it gives the same outputs on raw inputs."""
        layer.weight.div_(self.std.to(layer.weight))
        layer.bias.sub_(layer.weight @ self.mean.to(layer.weight))


def minimise(
    objective: Callable[[], Tensor], parameters: Iterable[Tensor], iterations: int = ITERATIONS, tolerance: float = 1e-9
) -> None:
    """Minimise a function with L-BFGS, changing its parameters in place.

    Args:
        objective: Computes the scalar to minimise from the parameters' current values.
        parameters: The tensors to change. They must require gradients.
        iterations: The most iterations to take.
        tolerance: It stops earlier if an iteration changes the function by less than this.
    """
    minimise_mean(lambda _: objective(), row_blocks(1, 1), parameters, iterations, tolerance)


def minimise_mean(
    objective: Callable[[RowBlock], Tensor],
    blocks: list[RowBlock],
    parameters: Iterable[Tensor],
    iterations: int = ITERATIONS,
    tolerance: float = 1e-9,
) -> None:
    """Minimise a mean over rows as `minimise` does, with only one of the `blocks` in memory at a time.

    `objective` gives the mean loss of one block, plus the whole penalty.
    """
    solver = torch.optim.LBFGS(
        parameters, max_iter=iterations, tolerance_change=tolerance, history_size=10, line_search_fn="strong_wolfe"
    )

    def loss_and_gradients() -> Tensor:
        solver.zero_grad()
        parts = []
        for block in blocks:
            (part := block.share * objective(block)).backward()
            parts.append(part.detach())
        return torch.stack(parts).sum()

    solver.step(loss_and_gradients)


def _iterations(blocks: list[RowBlock]) -> int:
    """Return the iterations for a problem with these `blocks`."""
    return ITERATIONS if len(blocks) == 1 else ITERATIONS // 3


def _label_loss(head: LabelHead, output: Tensor, examples: Examples) -> Tensor:
    """Return the weighted mean loss of `output`."""
    losses = losses_by_row(head.label, output, examples.target)
    return (losses if examples.weight is None else losses * examples.weight).mean()


def _first_layer(head: LabelHead) -> nn.Linear:
    first = head.layers[0]
    assert isinstance(first, nn.Linear)
    return first


def solve_label_head(head: LabelHead, train: Examples, val: Examples | None, steps: SavedSteps = UNSAVED) -> None:
    """Fit a label head to convergence, in place, with the L2 penalty that gives the lowest loss on val.

    A small problem runs in float64, so that rounding errors do not lead the solver to another result.

    Args:
        head: The head to fit. It may have hidden layers.
        train: The head's inputs and the labels.
        val: The same for the val split. Without it, the penalty is PENALTY_WITHOUT_VAL.
        steps: Shows the progress, and keeps the fit for each penalty.
    """
    outputs = head.label.width
    precision = torch.float32 if is_large(len(train.inputs), outputs) else torch.float64
    scaling = Scaling.of(train.inputs.to(precision))
    train = scaling.applied(train)
    val = scaling.applied(val) if val else None
    fitted = copy.deepcopy(head).to(precision).requires_grad_()
    parameters = list(fitted.parameters())
    weights = [layer.weight for layer in fitted.layers if isinstance(layer, nn.Linear)]
    has_hidden_layers = len(weights) > 1
    initial_state = head.state_dict()
    lowest_loss = torch.inf
    best_state = initial_state
    blocks = row_blocks(len(train.inputs), outputs)

    def loss(examples: Examples, block: RowBlock) -> Tensor:
        rows = examples.take(block.rows)
        return _label_loss(fitted, fitted(rows.inputs), rows)

    def objective(penalty: float, block: RowBlock) -> Tensor:
        size = torch.stack([weight.square().sum() for weight in weights]).sum()
        return loss(train, block) + penalty * size

    for penalty in steps.with_progress("fitting a label head", L2_PENALTIES if val else [PENALTY_WITHOUT_VAL]):
        if has_hidden_layers:  # start again, because hidden units that a strong penalty switched off stay off
            fitted.load_state_dict(initial_state)
        solve = partial(minimise_mean, partial(objective, penalty), blocks, parameters, _iterations(blocks))
        steps.fit(f"label-head-{penalty}", parameters, solve)
        val_loss = mean_over_blocks(partial(loss, val), row_blocks(len(val.inputs), outputs)).item() if val else 0
        if val_loss < lowest_loss:
            lowest_loss = val_loss
            best_state = copy.deepcopy(fitted.state_dict())
        elif not has_hidden_layers:  # a linear head has started to overfit
            break
    fitted.load_state_dict(best_state)
    scaling.fold_into(_first_layer(fitted))
    head.load_state_dict(fitted.state_dict())


def solve_sparse_head(
    head: LabelHead, train: Examples, val: Examples | None, penalty: float | None, steps: SavedSteps = UNSAVED
) -> None:
    """Fit a linear label head with an L1 penalty, in place.

    Each weight w is written as a product u·v. The smallest (u² + v²) / 2 with that product is |w|, so this smooth
    term can replace the L1 penalty.

    Args:
        head: The head to fit. It must have no hidden layers.
        train: The head's inputs and the labels.
        val: The same for the val split, or None.
        penalty: The L1 penalty. If it is None, the largest whose val loss is within 5% of the lowest is used.
        steps: Shows the progress, and keeps the fit for each penalty.
    """
    layer = _first_layer(head)
    scaling = Scaling.of(train.inputs)
    train = scaling.applied(train)
    val = scaling.applied(val) if val else None
    u = torch.full_like(layer.weight, 0.3).requires_grad_()
    v = torch.zeros_like(layer.weight).requires_grad_()
    bias = torch.zeros_like(layer.bias).requires_grad_()

    def loss(examples: Examples, weight: Tensor, block: RowBlock) -> Tensor:
        rows = examples.take(block.rows)
        return _label_loss(head, head.in_label_units(F.linear(rows.inputs, weight, bias)), rows)

    def objective(l1: float, block: RowBlock) -> Tensor:
        return loss(train, u * v, block) + l1 * (u.square() + v.square()).sum() / 2 + RIDGE * (u * v).square().sum()

    blocks = row_blocks(len(train.inputs), len(bias))
    val_blocks = row_blocks(len(val.inputs), len(bias)) if val else []
    penalties = L1_PENALTIES if val else [PENALTY_WITHOUT_VAL]
    fits = []
    lowest_loss = torch.inf
    # Each fit starts from the one before. The penalties must rise, since a weight that reaches zero stays there.
    for l1 in steps.with_progress("fitting the sparse head", [penalty] if penalty else penalties):
        solve = partial(minimise_mean, partial(objective, l1), blocks, [u, v, bias], 3 * _iterations(blocks))
        steps.fit(f"sparse-head-{l1}", [u, v, bias], solve)
        weight = (u * v).detach().where((u * v).abs() > NEGLIGIBLE_WEIGHT, 0)
        val_loss = mean_over_blocks(partial(loss, val, weight), val_blocks).item() if val else 0
        fits.append((val_loss, {"weight": weight, "bias": bias.detach().clone()}))
        lowest_loss = min(lowest_loss, val_loss)
        if len(blocks) > 1 and val_loss > NEARLY_BEST * lowest_loss:  # with many rows, the loss only rises from here
            break
    layer.load_state_dict([state for val_loss, state in fits if val_loss <= NEARLY_BEST * lowest_loss][-1])
    scaling.fold_into(layer)


def solve_concept_head(
    layer: nn.Linear, layout: ConceptLayout, train: Examples, val: Examples | None, steps: SavedSteps = UNSAVED
) -> None:
    """Fit a linear probe for each concept, in place, each with the L2 penalty that gives it the lowest val loss.

    Args:
        layer: The layer from the features to the bottleneck's units.
        layout: Says which units belong to which concept.
        train: The features, and the (rows, k) concept values with NaN where one is missing.
        val: The same for the val split. Without it, the penalty is PENALTY_WITHOUT_VAL.
        steps: Shows the progress, and keeps the fit for each penalty.
    """
    scaling = Scaling.of(train.inputs)
    train = scaling.applied(train)
    val = scaling.applied(val) if val else None
    weight = torch.zeros_like(layer.weight).requires_grad_()
    bias = layout.prior_logits(train.target).requires_grad_()
    lowest = torch.full_like(layout.first_unit, torch.inf, dtype=torch.float32)

    def losses(examples: Examples, block: RowBlock) -> Tensor:
        rows = examples.take(block.rows)
        return layout.mean_losses(F.linear(rows.inputs, weight, bias), rows.target) * block.coverage

    def objective(penalty: float, block: RowBlock) -> Tensor:
        return losses(train, block).sum() + penalty * weight.square().sum()

    scored = val or train
    blocks, scored_blocks = (row_blocks(len(rows.inputs), layout.width, rows.target) for rows in (train, scored))
    for penalty in steps.with_progress("fitting the concepts", L2_PENALTIES[:-1] if val else [PENALTY_WITHOUT_VAL]):
        solve = partial(minimise_mean, partial(objective, penalty), blocks, [weight, bias], _iterations(blocks))
        steps.fit(f"concept-head-{penalty}", [weight, bias], solve)
        with torch.no_grad():
            current = mean_over_blocks(partial(losses, scored), scored_blocks)
            has_improved = (current < lowest)[layout.concept_of_unit]
            layer.weight[has_improved] = weight[has_improved]
            layer.bias[has_improved] = bias[has_improved]
            lowest = lowest.minimum(current)
    scaling.fold_into(layer)
