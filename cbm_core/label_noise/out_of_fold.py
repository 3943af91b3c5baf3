"""Cross-validated linear heads on fixed features: each image is predicted by a head that was not fitted on it."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from cbm_core.models.row_blocks import LazyRows, RowBlock, RowTable, is_large, mean_over_blocks, row_blocks
from cbm_core.models.solving import Scaling, minimise_mean
from cbm_core.ranks import Ranks
from cbm_core.storage.saved_steps import UNSAVED, SavedSteps
from cbm_core.storage.tensor_files import Tensors, snapshot

FOLDS = 5
PENALTIES = (1.0, 0.3, 0.1, 0.03, 0.01, 3e-3, 1e-3, 3e-4, 1e-4)  # on the squared weights, tried in this order
ITERATIONS = 25
# A large problem has a shorter search. Each of its fits starts from the one before.
PENALTIES_IF_LARGE = PENALTIES[2::2]
SEARCH_ITERATIONS_IF_LARGE = 10

# Takes a head's outputs (n, outputs) and the numbers (n,) of their annotation rows. Returns the mean loss.
HeadLoss = Callable[[Tensor, Tensor], Tensor]


class _LinearHead(NamedTuple):
    weight: Tensor
    bias: Tensor

    def __call__(self, inputs: Tensor) -> Tensor:
        return F.linear(inputs, self.weight, self.bias)


class HeadProblem(NamedTuple):
    """The annotation rows that the heads are fitted on, which may be a sample."""

    name: str  # such as "label", for the progress bars
    image: Tensor  # (rows,) the image of each, in ascending order
    bias: Tensor  # (outputs,) the bias that each head starts from. The heads are fitted on its device
    loss: HeadLoss  # it may return a mean for each concept, and these are added up
    concepts: Tensor | None = None  # (rows, k) if each of those means is only over the rows where this is not NaN


def cross_validate_linear_heads(
    features: NDArray[np.float32],
    fold: Tensor,
    problem: HeadProblem,
    ranks: Ranks | None = None,
    steps: SavedSteps = UNSAVED,
) -> RowTable:
    """Predict each image with a linear head that is fitted on the images of the other folds.

    The L2 penalty is chosen with the first fold held out.

    Args:
        features: (images, width) The backbone's output.
        fold: (images,) The fold of each image, numbered from 0.
        problem: The rows to fit on, and their loss.
        ranks: The workers, if they all call this, and are to divide the folds.
        steps: Shows the progress, and keeps each fit.

    Returns:
        The outputs (images, outputs), on the CPU. If they are many, they are computed when they are asked for.
    """
    ranks = ranks or Ranks()
    folds = range(int(fold.max()) + 1)
    fitter = _FoldFitter(features, fold, problem)
    penalty = ranks.from_leader(fitter.choose_penalty(steps) if ranks.is_leader else 0.0)

    def fit(held_out: int) -> Tensors:
        head = fitter.untrained()  # a head of another fold has seen these images
        fitter.fit_without(held_out, penalty, head, ITERATIONS)
        return snapshot(head._asdict())

    fitted_here = {
        number: steps.result(f"{problem.name}-fold-{number}-{penalty}", partial(fit, number))
        for number in steps.with_progress(f"fitting the judge's {problem.name}", folds[ranks.rank :: ranks.size])
    }
    device, scaling = problem.bias.device, fitter.scaling
    heads = {
        number: _LinearHead(head["weight"].to(device), head["bias"].to(device))
        for of_rank in ranks.gather(fitted_here)
        for number, head in of_rank.items()
    }

    def predict(images: Tensor) -> Tensor:
        outputs = torch.empty(len(images), len(problem.bias))
        for number, head in heads.items():
            is_in_fold = fold[images] == number
            inputs = torch.from_numpy(features[images[is_in_fold].numpy()]).to(device)
            outputs[is_in_fold] = head(_normalise_in_place(inputs, scaling)).cpu()
        return outputs

    return LazyRows((len(features), len(problem.bias)), predict).whole_if_small()


def _normalise_in_place(inputs: Tensor, scaling: Scaling) -> Tensor:
    """Standardise the `inputs`, and then give each row a mean square of 1."""
    inputs.sub_(scaling.mean).div_(scaling.std)
    return F.normalize(inputs, out=inputs).mul_(float(np.sqrt(inputs.shape[1])))


class _FoldFitter:
    """Fits heads on all folds but one. The arguments are those of `cross_validate_linear_heads`."""

    def __init__(self, features: NDArray[np.float32], fold: Tensor, problem: HeadProblem) -> None:
        device = problem.bias.device
        images, input_of_row = problem.image.unique(return_inverse=True)
        inputs = torch.from_numpy(features[images.numpy()]).to(device)
        self.problem = problem
        self.scaling = Scaling.of(inputs)
        self.inputs = _normalise_in_place(inputs, self.scaling)
        self.input_of_row = input_of_row.to(device)
        self.fold_of_row = fold[problem.image].to(device)

    def untrained(self) -> _LinearHead:
        """Return a new head that predicts only the bias."""
        weight = self.inputs.new_zeros(len(self.problem.bias), self.inputs.shape[1])
        return _LinearHead(weight.requires_grad_(), self.problem.bias.clone().requires_grad_())

    def fit_without(self, held_out: int, penalty: float, head: _LinearHead, iterations: int) -> None:
        """Fit `head` in place, on all folds but `held_out`, with this L2 `penalty` and so many `iterations`."""
        loss, blocks = self._loss_on(self.fold_of_row != held_out, head)
        if blocks:
            minimise_mean(lambda block: loss(block) + penalty * head.weight.square().sum(), blocks, head, iterations)

    def choose_penalty(self, steps: SavedSteps) -> float:
        """Return the penalty that gives the lowest loss on the first fold. `steps` keeps each fit."""
        name = self.problem.name
        head = self.untrained()
        penalties: Sequence[float] = PENALTIES
        iterations = ITERATIONS
        if is_large(len(self.fold_of_row), len(head.bias)):
            penalties, iterations = PENALTIES_IF_LARGE, SEARCH_ITERATIONS_IF_LARGE
        loss, blocks = self._loss_on(self.fold_of_row == 0, head)
        best_penalty = penalties[0]
        best_loss = torch.inf
        for penalty in steps.with_progress(f"choosing the penalty of the judge's {name}", penalties if blocks else ()):
            steps.fit(f"{name}-search-{penalty}", head, partial(self.fit_without, 0, penalty, head, iterations))
            held_out_loss = mean_over_blocks(loss, blocks).item()
            if not held_out_loss < best_loss:  # also if it is NaN
                break
            best_penalty = penalty
            best_loss = held_out_loss
        return best_penalty

    def _loss_on(self, is_used: Tensor, head: _LinearHead) -> tuple[Callable[[RowBlock], Tensor], list[RowBlock]]:
        """Return the function that gives the loss of `head` on a block of the rows that are used, and those blocks."""
        problem = self.problem
        rows = is_used.nonzero()[:, 0]
        blocks = row_blocks(len(rows), len(problem.bias), None if problem.concepts is None else problem.concepts[rows])
        parts = {}
        for block in blocks:  # an image with several rows passes through the head once
            images, image_of_row = self.input_of_row[rows[block.rows]].unique(return_inverse=True)
            parts[block.rows.start] = self.inputs[images], image_of_row

        def loss(block: RowBlock) -> Tensor:
            inputs, image_of_row = parts[block.rows.start]
            outputs = head(inputs)[image_of_row] if len(inputs) < len(image_of_row) else head(inputs)
            return (problem.loss(outputs, rows[block.rows]) * block.coverage).sum()

        return loss, blocks
