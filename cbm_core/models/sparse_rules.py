"""Fits a linear label head in which each class reads only a few concepts, so that a person can read its rule.

1. A dense head is fitted first. Half of each target is the label, and half is that head's softened prediction.
2. Against overfitting, each row gets up to two noisy copies.
3. Each class adds concepts one at a time, taking the one on which a Newton step would gain most.
4. In eight rounds, each class adds a few more concepts, and then drops as many of its least useful ones. A large
   problem gets three rounds.
5. A last factor, chosen on val, undoes the softening.

On the birds' val split, this is more accurate than pruning a dense head or following an L1 path.

The search reads a stratified sample of at most 32,768 rows. A refit costs as much for 1,000 concepts as for ten,
because it reads only the chosen ones.
"""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cbm_core.models.concepts import ConceptLayout
from cbm_core.models.heads import LabelHead
from cbm_core.models.row_blocks import RowBlock, mean_over_blocks, row_blocks, stratified_sample
from cbm_core.models.solving import MOST_ROWS_TO_SOLVE, Examples, Scaling, minimise_mean, solve_label_head
from cbm_core.storage.saved_steps import UNSAVED, SavedSteps

PENALTY = 1e-4  # on the squared weights, for standardised inputs
EXCHANGES = (5, 4, 3, 2) * 2  # in each round, a class takes this many more concepts and gives up as many
EXCHANGES_IF_LARGE = (4, 3, 2)
STEPS = 10  # of L-BFGS, after each change of the concepts
# Softens the dense head's prediction, which tells the search which classes are alike. The labels alone are soon
# fitted perfectly, and then cannot tell good concepts from those that fit by chance.
TEMPERATURE = 1.5
MOST_COPIES = 2  # noisy copies of each row


class _LogSumExp(torch.autograd.Function):
    """`logsumexp` over the first dimension. It keeps the exponentials for its gradient, and so is twice as fast."""

    @staticmethod
    def forward(context: Any, logits: Tensor) -> Tensor:
        largest = logits.amax(0)
        exponentials = (logits - largest).exp_()
        total = exponentials.sum(0)
        context.save_for_backward(exponentials, total)
        return largest + total.log()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        exponentials, total = context.saved_tensors
        slope: Tensor = exponentials.mul_(gradient / total)
        return slope


class _ChosenWeights(NamedTuple):
    """The places of the weights that a head may use, output by output."""

    outputs: Tensor  # (weights,)
    units: Tensor  # (weights,)
    starts: Tensor  # (outputs,) the position of each output's first weight


class _GreedySearch:
    """A linear head whose outputs each read a chosen set of concepts, with moves that add or remove one.

    Its tables of inputs and outputs have the rows in their second dimension, so that it can pick out a few units fast.

    Args:
        train: The standardised inputs, and the rows' weights.
        targets: Gives the (n, outputs) targets of some rows: class probabilities, or z-scores if `is_real`.
        is_real: Whether the label is real.
        layout: Says which inputs belong to which concept.
    """

    def __init__(
        self, train: Examples, targets: Callable[[slice], Tensor], is_real: bool, layout: ConceptLayout
    ) -> None:
        self.is_real = is_real
        self.concept_of_unit = layout.concept_of_unit
        outputs = targets(slice(1)).shape[1]
        self.blocks = row_blocks(len(train.inputs), outputs)
        self.inputs = {block.rows.start: train.inputs[block.rows].T.contiguous() for block in self.blocks}
        weight = torch.ones_like(train.inputs[:, 0]) if train.weight is None else train.weight
        self.share = weight / weight.sum()  # (rows,) each row's share of the loss
        self.weight = train.inputs.new_zeros(outputs, layout.width)
        self.bias = train.inputs.new_zeros(outputs)
        self.is_used = torch.zeros(outputs, len(layout.units), dtype=torch.bool, device=self.bias.device)
        # The loss is linear in the targets, so these two sums are all that it needs of them.
        self.target_by_unit = torch.zeros_like(self.weight)
        self.mean_target = torch.zeros_like(self.bias)
        for block in self.blocks:
            weighted = targets(block.rows).T * self.share[block.rows]
            self.target_by_unit += weighted @ train.inputs[block.rows]
            self.mean_target += weighted.sum(1)

    @property
    def state(self) -> list[Tensor]:
        """The tensors that the moves change, in place."""
        return [self.weight, self.bias, self.is_used]

    def fit(self, steps: int, penalty: float = PENALTY) -> None:
        """Refit the weights of the chosen concepts, with this many `steps` of L-BFGS and the L2 `penalty`."""
        chosen = self._chosen()
        weight = self.weight[chosen.outputs, chosen.units].requires_grad_()
        bias = self.bias.clone().requires_grad_()
        target_by_weight = self.target_by_unit[chosen.outputs, chosen.units]

        def objective(block: RowBlock) -> Tensor:
            output = self._outputs(block, chosen, weight, bias)
            normaliser = output[0].square() / 2 if self.is_real else _LogSumExp.apply(output)
            fit_to_targets = weight @ target_by_weight + bias @ self.mean_target
            loss: Tensor = normaliser @ self.share[block.rows] / block.share - fit_to_targets
            return loss + penalty * weight.square().sum()

        minimise_mean(objective, self.blocks, [weight, bias], steps)
        self.weight.zero_()[chosen.outputs, chosen.units] = weight.detach()
        self.bias.copy_(bias.detach())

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

    def _chosen(self) -> _ChosenWeights:
        outputs, units = self.is_used[:, self.concept_of_unit].nonzero().T.contiguous()
        return _ChosenWeights(outputs, units, torch.searchsorted(outputs, torch.arange(len(self.bias)).to(outputs)))

    def _outputs(self, block: RowBlock, chosen: _ChosenWeights, weight: Tensor, bias: Tensor) -> Tensor:
        """Return the (outputs, rows) outputs for one `block`, where `weight` has the values of the `chosen` weights."""
        inputs = self.inputs[block.rows.start]
        sums = F.embedding_bag(chosen.units, inputs, chosen.starts, mode="sum", per_sample_weights=weight)
        return sums.add_(bias[:, None])

    def _derivatives(self) -> tuple[Tensor, Tensor]:
        """Return the loss's slope and curvature in each weight, both (outputs, units), if the bias adapts to it."""
        chosen = self._chosen()
        slope = -self.target_by_unit
        total = torch.zeros_like(self.bias)
        first_moment, second_moment = torch.zeros_like(slope), torch.zeros_like(slope)
        for block in self.blocks:
            inputs, share = self.inputs[block.rows.start].T, self.share[block.rows]
            output = self._outputs(block, chosen, self.weight[chosen.outputs, chosen.units], self.bias)
            expected = output if self.is_real else output.softmax(0)
            row_curvature = share[None] if self.is_real else share * expected * (1 - expected)
            slope.addmm_(share * expected, inputs)
            total += row_curvature.sum(1)
            first_moment.addmm_(row_curvature, inputs)
            second_moment.addmm_(row_curvature, inputs.square())
        spread = second_moment - first_moment.square() / total.clamp(min=1e-12)[:, None]
        return slope, spread.clamp(min=0) + 2 * PENALTY

    def _sum_by_concept(self, by_unit: Tensor) -> Tensor:
        return by_unit.new_zeros(self.is_used.shape).index_add_(1, self.concept_of_unit, by_unit)


def solve_rules(
    head: LabelHead,
    layout: ConceptLayout,
    train: Examples,
    val: Examples | None,
    per_class: int,
    steps: SavedSteps = UNSAVED,
) -> str:
    """Fit a linear label head in place, so that each class reads only `per_class` concepts.

    Args:
        head: The head to fit. It must have no hidden layers.
        layout: Says which of the head's inputs belong to which concept.
        train: The head's inputs and the labels.
        val: The same for the val split, or None.
        per_class: The number of concepts for each class, or for a real label. A categorical concept counts once.
        steps: Shows the progress, and keeps the result of each move.

    Returns:
        A message for the user, which compares the head's val accuracy with that of a dense head.
    """
    label = head.label
    concept_count = len(layout.units)
    per_class = min(per_class, concept_count)
    (layer,) = head.layers
    assert isinstance(layer, nn.Linear)
    rows = len(train.inputs)
    if rows > MOST_ROWS_TO_SOLVE:
        labelled = torch.arange(rows).to(train.inputs.device) if train.weight is None else train.weight.nonzero()[:, 0]
        train = train.take(labelled[stratified_sample(train.target[labelled], MOST_ROWS_TO_SOLVE)])
    sample_size = len(train.inputs)
    dense = copy.deepcopy(head)
    solve_label_head(dense, train, val, steps)
    scaling = Scaling.of(train.inputs)
    if not label.is_real:
        train = _with_noisy_copies(train, len(label.classes))

    @torch.no_grad()
    def targets(rows: slice) -> Tensor:
        if label.is_real:
            return ((train.target[rows] - label.mean) / label.std)[:, None]
        softened: Tensor = (dense(train.inputs[rows]) / TEMPERATURE).softmax(1)
        return (F.one_hot(train.target[rows], len(label.classes)) + softened) / 2

    search = _GreedySearch(scaling.applied(train), targets, label.is_real, layout)
    moves = [search.add] * per_class
    for exchanged in EXCHANGES if len(search.blocks) == 1 else EXCHANGES_IF_LARGE:
        count = min(exchanged, concept_count - per_class)
        moves += [search.add] * count + [search.remove] * count
    for number, move in enumerate(steps.with_progress("choosing the concepts", moves)):
        steps.fit(f"rules-{number}", search.state, move)
    search.fit(6 * STEPS, PENALTY / 2)
    layer.load_state_dict({"weight": search.weight, "bias": search.bias})
    scaling.fold_into(layer)
    if not label.is_real:
        _sharpen(layer, val or train)
    message = f"{'The label' if label.is_real else 'Each class'} reads {per_class:,} of the {concept_count:,} concepts."
    if sample_size < rows:
        message += f" They were chosen on a sample of {sample_size:,} rows."
    if val is None or label.is_real:
        return message
    sparse_accuracy, dense_accuracy = (_accuracy(fit, val) for fit in (head, dense))
    return f"{message} On val that is {sparse_accuracy:.1%} accurate, and reading all of them {dense_accuracy:.1%}."


def _accuracy(head: LabelHead, examples: Examples) -> float:
    """Return the share of the `examples` whose class `head` predicts."""

    def of_block(block: RowBlock) -> Tensor:
        rows = examples.take(block.rows)
        is_right: Tensor = head(rows.inputs).argmax(1) == rows.target
        return is_right.float().mean()

    return mean_over_blocks(of_block, row_blocks(len(examples.inputs), len(head.label.classes))).item()


def _with_noisy_copies(train: Examples, classes: int) -> Examples:
    """Return `train` with up to two noisy copies of each row appended.

    A copy is its class's mean input, plus the deviation of a random other row from that row's class mean. The concept
    network has fitted the training rows, so new images lie a little further from their class. The copies imitate that.
    """
    inputs = train.inputs
    label = train.target
    weight = torch.ones_like(inputs[:, 0]) if train.weight is None else train.weight
    sums = inputs.new_zeros(classes, inputs.shape[1]).index_add_(0, label, inputs * weight[:, None])
    means = (sums / weight.new_zeros(classes).index_add_(0, label, weight).clamp(min=1e-12)[:, None])[label]
    deviations = (inputs - means)[weight > 0]
    centre = inputs.mean(0)
    count = max(0, min(MOST_COPIES, MOST_ROWS_TO_SOLVE // len(inputs) - 1))
    random = torch.Generator().manual_seed(0)
    others = torch.randint(len(deviations), (count, len(inputs)), generator=random).to(inputs.device)
    copies = (means.lerp(centre, 0.1) + 1.1 * deviations[others]).flatten(0, 1)
    return Examples(torch.cat([inputs, copies]), label.repeat(1 + count), weight.repeat(1 + count))


def _sharpen(layer: nn.Linear, examples: Examples) -> None:
    """Multiply `layer` by the factor from 1 to 2 that gives the lowest loss on `examples`, to undo the softening."""
    scales = torch.linspace(1, 2, 11).tolist()

    def losses(block: RowBlock) -> Tensor:
        inputs, label, weight = examples.take(block.rows)
        logits = layer(inputs)
        by_row = torch.stack([F.cross_entropy(scale * logits, label, reduction="none") for scale in scales])
        return (by_row if weight is None else by_row * weight).mean(1)

    best = int(mean_over_blocks(losses, row_blocks(len(examples.inputs), layer.out_features)).argmin())
    with torch.no_grad():
        for parameter in layer.parameters():
            parameter.mul_(scales[best])
