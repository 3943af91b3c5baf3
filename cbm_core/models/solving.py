"""Fits small heads to convergence on all rows at once, so that no learning rate has to suit the amount of data."""

import copy
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cbm_core.models.concepts import ConceptLayout
from cbm_core.models.heads import LabelHead

PENALTIES = (1e-1, 1e-2, 1e-3, 1e-4, 1e-5)  # on the squared weights, for standardised inputs
SPARSE_PENALTIES = (1e-4, 2e-4, 5e-4, 1e-3, 2e-3, 5e-3, 1e-2, 2e-2)  # on their sizes
PENALTY_WITHOUT_VAL = 1e-3
NEARLY_BEST = 1.05  # of the val loss, for which a sparser head is preferred
RIDGE = 1e-4  # beside the L1 penalty, so that concepts that say the same share a weight
NEGLIGIBLE_WEIGHT = 1e-3
ITERATIONS = 60
MOST_ROWS_TO_SOLVE = 2**15


class Examples(NamedTuple):
    inputs: Tensor
    target: Tensor
    weight: Tensor | None = None


class Scaling(NamedTuple):
    mean: Tensor
    std: Tensor

    @classmethod
    def of(cls, inputs: Tensor) -> "Scaling":
        std = inputs.std(0, correction=0)
        return cls(inputs.mean(0), std.clamp(min=1e-2 * std.mean().item() or 1.0))

    def applied(self, examples: Examples) -> Examples:
        return examples._replace(inputs=(examples.inputs.to(self.mean) - self.mean) / self.std)

    @torch.no_grad()
    def fold_into(self, layer: nn.Linear) -> None:
        """So that it reads the inputs as they were."""
        layer.weight.div_(self.std.to(layer.weight))
        layer.bias.sub_(layer.weight @ self.mean.to(layer.weight))


def minimise(objective: Callable[[], Tensor], parameters: Iterable[Tensor], iterations: int = ITERATIONS) -> None:
    solver = torch.optim.LBFGS(parameters, max_iter=iterations, history_size=10, line_search_fn="strong_wolfe")

    def with_gradients() -> Tensor:
        solver.zero_grad()
        (loss := objective()).backward()
        return loss.detach()

    solver.step(with_gradients)


def _label_loss(head: LabelHead, output: Tensor, examples: Examples) -> Tensor:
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
    """With the penalty that does best on val. In 64 bits, so that rounding does not send the solver another way."""
    scaling, own = Scaling.of(train.inputs.double()), copy.deepcopy(head).double().requires_grad_()
    train, val = scaling.applied(train), val and scaling.applied(val)
    weights, start = [layer.weight for layer in own.layers if isinstance(layer, nn.Linear)], head.state_dict()
    lowest, best = torch.inf, start
    for penalty in PENALTIES if val else [PENALTY_WITHOUT_VAL]:
        if len(weights) > 1:  # a strong penalty kills hidden units for good
            own.load_state_dict(start)

        def objective(penalty: float = penalty) -> Tensor:
            size = torch.stack([weight.square().sum() for weight in weights]).sum()
            return _label_loss(own, own(train.inputs), train) + penalty * size

        minimise(objective, own.parameters())
        if (loss := _label_loss(own, own(val.inputs), val).item() if val else 0) < lowest:
            lowest, best = loss, copy.deepcopy(own.state_dict())
        elif len(weights) == 1:
            break
    own.load_state_dict(best)
    scaling.fold_into(_first_layer(own))
    head.load_state_dict(own.state_dict())


def solve_sparse_head(head: LabelHead, train: Examples, val: Examples | None, penalty: float | None) -> None:
    """A linear head with an L1 penalty: the given one, or else the largest that does nearly best on val.

    Each weight is a product u·v. The least (u² + v²) / 2 is then its size, so the objective is smooth.
    """
    scaling, layer = Scaling.of(train.inputs), _first_layer(head)
    train, val = scaling.applied(train), val and scaling.applied(val)
    u, v = (torch.full_like(layer.weight, value).requires_grad_() for value in (0.3, 0.0))
    bias, fits = torch.zeros_like(layer.bias).requires_grad_(), []

    def loss(examples: Examples, weight: Tensor) -> Tensor:
        return _label_loss(head, head.in_label_units(F.linear(examples.inputs, weight, bias)), examples)

    for own in [penalty] if penalty else SPARSE_PENALTIES if val else [PENALTY_WITHOUT_VAL]:

        def objective(own: float = own) -> Tensor:
            return loss(train, u * v) + own * (u.square() + v.square()).sum() / 2 + RIDGE * (u * v).square().sum()

        minimise(objective, [u, v, bias], 3 * ITERATIONS)  # each starts from the last, since a zero stays zero
        weight = (u * v).detach().where((u * v).abs() > NEGLIGIBLE_WEIGHT, 0)
        fits.append((loss(val, weight).item() if val else 0, {"weight": weight, "bias": bias.detach().clone()}))
    lowest = min(value for value, _ in fits)
    layer.load_state_dict([state for value, state in fits if value <= NEARLY_BEST * lowest][-1])
    scaling.fold_into(layer)


def solve_concept_head(layer: nn.Linear, layout: ConceptLayout, train: Examples, val: Examples | None) -> None:
    """Each concept gets the penalty that does best for it on val."""
    scaling = Scaling.of(train.inputs)
    train, val = scaling.applied(train), val and scaling.applied(val)
    weight, bias = torch.zeros_like(layer.weight).requires_grad_(), layout.prior_logits(train.target).requires_grad_()
    lowest = torch.full_like(layout.first_unit, torch.inf, dtype=torch.float32)

    def losses(examples: Examples) -> Tensor:
        return layout.mean_losses(F.linear(examples.inputs, weight, bias), examples.target)

    for penalty in PENALTIES[:-1] if val else [PENALTY_WITHOUT_VAL]:

        def objective(penalty: float = penalty) -> Tensor:
            return losses(train).sum() + penalty * weight.square().sum()

        minimise(objective, [weight, bias])
        with torch.no_grad():
            now = losses(val or train)
            units, lowest = (now < lowest)[layout.concept_of_unit], lowest.minimum(now)
            layer.weight[units], layer.bias[units] = weight[units], bias[units]
    scaling.fold_into(layer)
