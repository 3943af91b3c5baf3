"""Fits a linear label head in which each class reads only a few concepts, so that a person can read its rule.

1. A dense head is fitted first. Half of each target is the label, and half is that head's softened prediction.
2. Against overfitting, each row gets up to two noisy copies.
3. Each class adds concepts one at a time, taking the one on which a Newton step would gain most.
4. In eight rounds, each class adds a few more concepts, and then drops as many of its least useful ones.
5. A last factor, chosen on val, undoes the softening.

On the birds' val split, this is more accurate than pruning a dense head or following an L1 path.
"""

import copy

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cbm_core.models.concepts import ConceptLayout
from cbm_core.models.heads import LabelHead
from cbm_core.models.solving import MOST_ROWS_TO_SOLVE, Examples, Scaling, minimise, solve_label_head

PENALTY = 1e-4  # on the squared weights, for standardised inputs
EXCHANGES = (5, 4, 3, 2) * 2  # in each round, a class takes this many more concepts and gives up as many
STEPS = 10  # of L-BFGS, after each change of the concepts
# Softens the dense head's prediction, which tells the search which classes are alike. The labels alone are soon
# fitted perfectly, and then cannot tell good concepts from those that fit by chance.
TEMPERATURE = 1.5
MOST_COPIES = 2  # noisy copies of each row


class _GreedySearch:
    """A linear head whose outputs each read a chosen set of concepts, with moves that add or remove one.

    `train` has standardised inputs, and (rows, outputs) targets: class probabilities, or z-scores if `is_real`.
    """

    def __init__(self, train: Examples, is_real: bool, layout: ConceptLayout) -> None:
        self.inputs = train.inputs
        self.target = train.target
        self.is_real = is_real
        self.concept_of_unit = layout.concept_of_unit
        weight = torch.ones_like(self.target[:, 0]) if train.weight is None else train.weight
        self.share = (weight / weight.sum())[:, None]  # (rows, 1) each row's share of the loss
        outputs = self.target.shape[1]
        self.weight = self.inputs.new_zeros(outputs, layout.width)
        self.bias = self.inputs.new_zeros(outputs)
        self.is_used = torch.zeros(outputs, len(layout.units), dtype=torch.bool, device=self.inputs.device)

    def fit(self, steps: int, penalty: float = PENALTY) -> None:
        """Refit the weights of the chosen concepts, with this many `steps` of L-BFGS and the L2 `penalty`."""
        mask = self.is_used[:, self.concept_of_unit]
        weight = (self.weight * mask).requires_grad_()
        bias = self.bias.clone().requires_grad_()

        def objective() -> Tensor:
            output = F.linear(self.inputs, weight * mask, bias)
            losses = (output - self.target).square() / 2 if self.is_real else -self.target * output.log_softmax(1)
            return (self.share * losses).sum() + penalty * weight.square().sum()

        minimise(objective, [weight, bias], steps)
        self.weight = weight.detach() * mask
        self.bias = bias.detach()

    def add(self) -> None:
        """Give each output the unused concept on which a Newton step would lower the loss most, and refit."""
        slope, curvature = self._derivatives()
        gains = self._sum_by_concept(slope.square() / curvature).masked_fill(self.is_used, -1)
        self.is_used.scatter_(1, gains.argmax(1, keepdim=True), True)
        self.fit(STEPS)

    def remove(self) -> None:
        """Take from each output the concept whose removal would raise the loss least, and refit."""
        losses = self._sum_by_concept(self.weight.square() * self._derivatives()[1]).masked_fill(
            ~self.is_used, torch.inf
        )
        self.is_used.scatter_(1, losses.argmin(1, keepdim=True), False)
        self.fit(STEPS)

    def _derivatives(self) -> tuple[Tensor, Tensor]:
        """Return the loss's slope and curvature in each weight, both (outputs, units), if the bias adapts to it."""
        output = F.linear(self.inputs, self.weight, self.bias)
        if self.is_real:
            row_curvature = self.share.T
        else:
            output = output.softmax(1)
            row_curvature = (self.share * output * (1 - output)).T
        total = row_curvature.sum(1, keepdim=True).clamp(min=1e-12)
        spread = row_curvature @ self.inputs.square() - (row_curvature @ self.inputs).square() / total
        slope = (self.share * (output - self.target)).T @ self.inputs
        return slope, spread.clamp(min=0) + 2 * PENALTY

    def _sum_by_concept(self, by_unit: Tensor) -> Tensor:
        return by_unit.new_zeros(self.is_used.shape).index_add_(1, self.concept_of_unit, by_unit)


def solve_rules(head: LabelHead, layout: ConceptLayout, train: Examples, val: Examples | None, per_class: int) -> str:
    """Fit a linear label head in place, so that each class reads only `per_class` concepts.

    Args:
        head: The head to fit. It must have no hidden layers.
        layout: Says which of the head's inputs belong to which concept.
        train: The head's inputs and the labels.
        val: The same for the val split, or None.
        per_class: The number of concepts for each class, or for a real label. A categorical concept counts once.

    Returns:
        A message for the user, which compares the head's val accuracy with that of a dense head.
    """
    label = head.label
    concept_count = len(layout.units)
    per_class = min(per_class, concept_count)
    (layer,) = head.layers
    assert isinstance(layer, nn.Linear)
    dense = copy.deepcopy(head)
    solve_label_head(dense, train, val)
    scaling = Scaling.of(train.inputs)
    with torch.no_grad():
        if label.is_real:
            target = ((train.target - label.mean) / label.std)[:, None]
        else:
            train = _with_noisy_copies(train, len(label.classes))
            target = (F.one_hot(train.target, len(label.classes)) + (dense(train.inputs) / TEMPERATURE).softmax(1)) / 2
    search = _GreedySearch(scaling.applied(train._replace(target=target)), label.is_real, layout)
    for _ in range(per_class):
        search.add()
    for exchanged in EXCHANGES:
        for move in (search.add, search.remove):
            for _ in range(min(exchanged, concept_count - per_class)):
                move()
    search.fit(6 * STEPS, PENALTY / 2)
    layer.load_state_dict({"weight": search.weight, "bias": search.bias})
    scaling.fold_into(layer)
    if not label.is_real:
        _sharpen(layer, val or train)
    message = f"{'The label' if label.is_real else 'Each class'} reads {per_class:,} of the {concept_count:,} concepts."
    if val is None or label.is_real:
        return message
    sparse_accuracy, dense_accuracy = (
        (fit(val.inputs).argmax(1) == val.target).float().mean() for fit in (head, dense)
    )
    return f"{message} On val that is {sparse_accuracy:.1%} accurate, and reading all of them {dense_accuracy:.1%}."


def _with_noisy_copies(train: Examples, classes: int) -> Examples:
    """Return `train` with up to two noisy copies of each row appended.

    A copy is its class's mean input, plus the deviation of a random other row from that row's class mean. The concept
    network has fitted the training rows, so new images lie a little further from their class. The copies imitate that.
    """
    inputs = train.inputs
    label = train.target
    weight = torch.ones_like(inputs[:, 0]) if train.weight is None else train.weight
    members = F.one_hot(label, classes) * weight[:, None]
    means = (members.T @ inputs / members.sum(0).clamp(min=1e-12)[:, None])[label]
    deviations = (inputs - means)[weight > 0]
    centre = inputs.mean(0)
    count = max(0, min(MOST_COPIES, MOST_ROWS_TO_SOLVE // len(inputs) - 1))
    random = torch.Generator().manual_seed(0)
    others = torch.randint(len(deviations), (count, len(inputs)), generator=random).to(inputs.device)
    copies = (means.lerp(centre, 0.1) + 1.1 * deviations[others]).flatten(0, 1)
    return Examples(torch.cat([inputs, copies]), label.repeat(1 + count), weight.repeat(1 + count))


def _sharpen(layer: nn.Linear, examples: Examples) -> None:
    """Multiply `layer` by the factor from 1 to 2 that gives the lowest loss on `examples`, to undo the softening."""
    with torch.no_grad():
        scales = torch.linspace(1, 2, 11).tolist()
        logits = layer(examples.inputs)
        weight = 1 if examples.weight is None else examples.weight
        losses = [
            (F.cross_entropy(scale * logits, examples.target, reduction="none") * weight).sum() for scale in scales
        ]
        for parameter in layer.parameters():
            parameter.mul_(scales[int(torch.stack(losses).argmin())])
