"""Fits small heads to convergence with L-BFGS, on all rows at once.

So no learning rate has to be tuned for the amount of data. Each solver standardises its inputs, and afterwards folds
that scaling into the first layer.
"""

import copy
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cbm_core.models.concepts import ConceptLayout
from cbm_core.models.heads import LabelHead

# The penalties that are tried on val, for standardised inputs.
L2_PENALTIES = (1e-1, 1e-2, 1e-3, 1e-4, 1e-5)
L1_PENALTIES = (1e-4, 2e-4, 5e-4, 1e-3, 2e-3, 5e-3, 1e-2, 2e-2)
PENALTY_WITHOUT_VAL = 1e-3
NEARLY_BEST = 1.05  # a sparser head is preferred if its val loss is at most this many times the lowest
RIDGE = 1e-4  # an L2 penalty beside the L1 penalty, so that concepts with the same values share a weight
NEGLIGIBLE_WEIGHT = 1e-3  # a sparse head's smaller weights become 0
ITERATIONS = 60
MOST_ROWS_TO_SOLVE = 2**15


class Examples(NamedTuple):
    """The rows that a head is fitted on or scored on."""

    inputs: Tensor  # (rows, width)
    target: Tensor  # (rows, ...)
    weight: Tensor | None = None  # (rows,), or None for equal weights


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
        return examples._replace(inputs=(examples.inputs.to(self.mean) - self.mean) / self.std)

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
    solver = torch.optim.LBFGS(
        parameters, max_iter=iterations, tolerance_change=tolerance, history_size=10, line_search_fn="strong_wolfe"
    )

    def loss_and_gradients() -> Tensor:
        solver.zero_grad()
        (loss := objective()).backward()
        return loss.detach()

    solver.step(loss_and_gradients)


def _label_loss(head: LabelHead, output: Tensor, examples: Examples) -> Tensor:
    """Return the weighted mean loss of `output`: cross-entropy, or squared error in standard deviations."""
    _, label, weight = examples
    if head.label.is_real:
        return (((output - label) / head.label.std).square() * (1 if weight is None else weight)).mean()
    if weight is None:
        return F.cross_entropy(output, label)
    return (F.cross_entropy(output, label, reduction="none") * weight).mean()


def _first_layer(head: LabelHead) -> nn.Linear:
    first = head.layers[0]
    assert isinstance(first, nn.Linear)
    return first


def solve_label_head(head: LabelHead, train: Examples, val: Examples | None) -> None:
    """Fit a label head to convergence, in place, with the L2 penalty that gives the lowest loss on val.

    The fit runs in float64, so that rounding errors do not lead the solver to another result.

    Args:
        head: The head to fit. It may have hidden layers.
        train: The head's inputs and the labels.
        val: The same for the val split. Without it, the penalty is PENALTY_WITHOUT_VAL.
    """
    scaling = Scaling.of(train.inputs.double())
    train = scaling.applied(train)
    val = scaling.applied(val) if val else None
    fitted = copy.deepcopy(head).double().requires_grad_()
    weights = [layer.weight for layer in fitted.layers if isinstance(layer, nn.Linear)]
    has_hidden_layers = len(weights) > 1
    initial_state = head.state_dict()
    lowest_loss = torch.inf
    best_state = initial_state
    for penalty in L2_PENALTIES if val else [PENALTY_WITHOUT_VAL]:
        if has_hidden_layers:  # start again, because hidden units that a strong penalty switched off stay off
            fitted.load_state_dict(initial_state)

        def objective(penalty: float = penalty) -> Tensor:
            size = torch.stack([weight.square().sum() for weight in weights]).sum()
            return _label_loss(fitted, fitted(train.inputs), train) + penalty * size

        minimise(objective, fitted.parameters())
        val_loss = _label_loss(fitted, fitted(val.inputs), val).item() if val else 0
        if val_loss < lowest_loss:
            lowest_loss = val_loss
            best_state = copy.deepcopy(fitted.state_dict())
        elif not has_hidden_layers:  # a linear head has started to overfit
            break
    fitted.load_state_dict(best_state)
    scaling.fold_into(_first_layer(fitted))
    head.load_state_dict(fitted.state_dict())


def solve_sparse_head(head: LabelHead, train: Examples, val: Examples | None, penalty: float | None) -> None:
    """Fit a linear label head with an L1 penalty, in place.

    Each weight w is written as a product u·v. The smallest (u² + v²) / 2 with that product is |w|, so this smooth
    term can replace the L1 penalty.

    Args:
        head: The head to fit. It must have no hidden layers.
        train: The head's inputs and the labels.
        val: The same for the val split, or None.
        penalty: The L1 penalty. If it is None, the largest whose val loss is within 5% of the lowest is used.
    """
    layer = _first_layer(head)
    scaling = Scaling.of(train.inputs)
    train = scaling.applied(train)
    val = scaling.applied(val) if val else None
    u = torch.full_like(layer.weight, 0.3).requires_grad_()
    v = torch.zeros_like(layer.weight).requires_grad_()
    bias = torch.zeros_like(layer.bias).requires_grad_()

    def loss(examples: Examples, weight: Tensor) -> Tensor:
        return _label_loss(head, head.in_label_units(F.linear(examples.inputs, weight, bias)), examples)

    penalties = L1_PENALTIES if val else [PENALTY_WITHOUT_VAL]
    fits = []
    # Each fit starts from the one before. The penalties must rise, since a weight that reaches zero stays there.
    for l1 in [penalty] if penalty else penalties:

        def objective(l1: float = l1) -> Tensor:
            return loss(train, u * v) + l1 * (u.square() + v.square()).sum() / 2 + RIDGE * (u * v).square().sum()

        minimise(objective, [u, v, bias], 3 * ITERATIONS)
        weight = (u * v).detach().where((u * v).abs() > NEGLIGIBLE_WEIGHT, 0)
        fits.append((loss(val, weight).item() if val else 0, {"weight": weight, "bias": bias.detach().clone()}))
    lowest_loss = min(val_loss for val_loss, _ in fits)
    layer.load_state_dict([state for val_loss, state in fits if val_loss <= NEARLY_BEST * lowest_loss][-1])
    scaling.fold_into(layer)


def solve_concept_head(layer: nn.Linear, layout: ConceptLayout, train: Examples, val: Examples | None) -> None:
    """Fit a linear probe for each concept, in place, each with the L2 penalty that gives it the lowest val loss.

    Args:
        layer: The layer from the features to the bottleneck's units.
        layout: Says which units belong to which concept.
        train: The features, and the (rows, k) concept values with NaN where one is missing.
        val: The same for the val split. Without it, the penalty is PENALTY_WITHOUT_VAL.
    """
    scaling = Scaling.of(train.inputs)
    train = scaling.applied(train)
    val = scaling.applied(val) if val else None
    weight = torch.zeros_like(layer.weight).requires_grad_()
    bias = layout.prior_logits(train.target).requires_grad_()
    lowest = torch.full_like(layout.first_unit, torch.inf, dtype=torch.float32)

    def losses(examples: Examples) -> Tensor:
        return layout.mean_losses(F.linear(examples.inputs, weight, bias), examples.target)

    for penalty in L2_PENALTIES[:-1] if val else [PENALTY_WITHOUT_VAL]:

        def objective(penalty: float = penalty) -> Tensor:
            return losses(train).sum() + penalty * weight.square().sum()

        minimise(objective, [weight, bias])
        with torch.no_grad():
            current = losses(val or train)
            has_improved = (current < lowest)[layout.concept_of_unit]
            layer.weight[has_improved] = weight[has_improved]
            layer.bias[has_improved] = bias[has_improved]
            lowest = lowest.minimum(current)
    scaling.fold_into(layer)
