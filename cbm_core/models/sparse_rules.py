"""A linear label head in which each class reads only a few concepts, so that a person can read its rule.

Concepts are added one by one, by what a Newton step on each would gain, and then exchanged in rounds. On the birds' val
split this is more accurate than pruning a dense head or an L1 path.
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
STEPS = 10
# Half of each target is a dense head's softened prediction, which says what classes are alike. Labels alone are
# soon fitted, and then no longer tell good concepts from lucky ones.
TEMPERATURE = 1.5
MOST_COPIES = 2  # of the rows, each with the deviation of another row from its class


class _Search:
    def __init__(self, train: Examples, is_real: bool, layout: ConceptLayout) -> None:
        self.inputs, self.target, self.is_real = train.inputs, train.target, is_real
        weight = torch.ones_like(self.target[:, 0]) if train.weight is None else train.weight
        self.share, self.concept_of_unit = (weight / weight.sum())[:, None], layout.concept_of_unit
        outputs = self.target.shape[1]
        self.weight, self.bias = self.inputs.new_zeros(outputs, layout.width), self.inputs.new_zeros(outputs)
        self.is_used = torch.zeros(outputs, len(layout.units), dtype=torch.bool, device=self.inputs.device)

    def fit(self, steps: int, penalty: float = PENALTY) -> None:
        mask = self.is_used[:, self.concept_of_unit]
        weight, bias = (self.weight * mask).requires_grad_(), self.bias.clone().requires_grad_()

        def objective() -> Tensor:
            output = F.linear(self.inputs, weight * mask, bias)
            losses = (output - self.target).square() / 2 if self.is_real else -self.target * output.log_softmax(1)
            return (self.share * losses).sum() + penalty * weight.square().sum()

        minimise(objective, [weight, bias], steps)
        self.weight, self.bias = weight.detach() * mask, bias.detach()

    def add(self) -> None:
        slope, curvature = self._derivatives()
        gains = self._by_concept(slope.square() / curvature).masked_fill(self.is_used, -1)
        self.is_used.scatter_(1, gains.argmax(1, keepdim=True), True)
        self.fit(STEPS)

    def remove(self) -> None:
        losses = self._by_concept(self.weight.square() * self._derivatives()[1]).masked_fill(~self.is_used, torch.inf)
        self.is_used.scatter_(1, losses.argmin(1, keepdim=True), False)
        self.fit(STEPS)

    def _derivatives(self) -> tuple[Tensor, Tensor]:
        """Of the objective in each weight, with the bias following."""
        output = F.linear(self.inputs, self.weight, self.bias)
        output = output if self.is_real else output.softmax(1)
        bend = (self.share if self.is_real else self.share * output * (1 - output)).T
        spread = bend @ self.inputs.square() - (bend @ self.inputs).square() / bend.sum(1, keepdim=True).clamp(
            min=1e-12
        )
        return (self.share * (output - self.target)).T @ self.inputs, spread.clamp(min=0) + 2 * PENALTY

    def _by_concept(self, by_unit: Tensor) -> Tensor:
        return by_unit.new_zeros(self.is_used.shape).index_add_(1, self.concept_of_unit, by_unit)


def solve_rules(head: LabelHead, layout: ConceptLayout, train: Examples, val: Examples | None, per_class: int) -> str:
    """A categorical concept counts once. Returns a sentence for the user."""
    label, count, (layer,) = head.label, len(layout.units), head.layers
    assert isinstance(layer, nn.Linear)
    solve_label_head(dense := copy.deepcopy(head), train, val)
    scaling = Scaling.of(train.inputs)
    with torch.no_grad():
        if label.is_real:
            target = ((train.target - label.mean) / label.std)[:, None]
        else:
            train = _with_copies(train, len(label.classes))
            target = (F.one_hot(train.target, len(label.classes)) + (dense(train.inputs) / TEMPERATURE).softmax(1)) / 2
    search = _Search(scaling.applied(train._replace(target=target)), label.is_real, layout)
    for _ in range(per_class := min(per_class, count)):
        search.add()
    for exchanged in EXCHANGES:
        for move in (search.add, search.remove):
            for _ in range(min(exchanged, count - per_class)):
                move()
    search.fit(6 * STEPS, PENALTY / 2)
    layer.load_state_dict({"weight": search.weight, "bias": search.bias})
    scaling.fold_into(layer)
    if not label.is_real:
        _sharpen(layer, val or train)
    said = f"{'The label' if label.is_real else 'Each class'} reads {per_class:,} of the {count:,} concepts."
    if val is None or label.is_real:
        return said
    own, all_read = ((each(val.inputs).argmax(1) == val.target).float().mean() for each in (head, dense))
    return f"{said} On val that is {own:.1%} accurate, and reading all of them {all_read:.1%}."


def _with_copies(train: Examples, classes: int) -> Examples:
    """The concept network has fitted these very rows. New images lie a little further from their class."""
    inputs, label = train.inputs, train.target
    weight = torch.ones_like(inputs[:, 0]) if train.weight is None else train.weight
    members = F.one_hot(label, classes) * weight[:, None]
    means = (members.T @ inputs / members.sum(0).clamp(min=1e-12)[:, None])[label]
    deviations, centre = (inputs - means)[weight > 0], inputs.mean(0)
    random, count = torch.Generator().manual_seed(0), max(0, min(MOST_COPIES, MOST_ROWS_TO_SOLVE // len(inputs) - 1))
    others = torch.randint(len(deviations), (count, len(inputs)), generator=random).to(inputs.device)
    copies = (means.lerp(centre, 0.1) + 1.1 * deviations[others]).flatten(0, 1)
    return Examples(torch.cat([inputs, copies]), label.repeat(1 + count), weight.repeat(1 + count))


def _sharpen(layer: nn.Linear, examples: Examples) -> None:
    """Undoes the softening, as far as the labels bear out."""
    with torch.no_grad():
        scales, logits = torch.linspace(1, 2, 11).tolist(), layer(examples.inputs)
        weight = 1 if examples.weight is None else examples.weight
        losses = [
            (F.cross_entropy(scale * logits, examples.target, reduction="none") * weight).sum() for scale in scales
        ]
        for parameter in layer.parameters():
            parameter.mul_(scales[int(torch.stack(losses).argmin())])
