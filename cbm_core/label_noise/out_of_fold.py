"""Cross-validated linear heads on fixed features: each image is predicted by a head that was not fitted on it."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from cbm_core.models.solving import Scaling, minimise

FOLDS = 5
PENALTIES = (1.0, 0.3, 0.1, 0.03, 0.01, 3e-3, 1e-3, 3e-4, 1e-4)  # on the squared weights, tried in this order
ITERATIONS = 25
MOST_ROWS = 2**17  # the heads are fitted on the first 131,072 rows, which packing has put in a random order
IMAGES_AT_ONCE = 2**14

# Takes a head's outputs (n, outputs) and the numbers (n,) of their annotation rows. Returns the mean loss.
HeadLoss = Callable[[Tensor, Tensor], Tensor]


class _LinearHead(NamedTuple):
    weight: Tensor
    bias: Tensor

    def __call__(self, inputs: Tensor) -> Tensor:
        return F.linear(inputs, self.weight, self.bias)


def cross_validate_linear_heads(
    features: NDArray[np.float32], image: Tensor, fold: Tensor, bias: Tensor, loss: HeadLoss
) -> Tensor:
    """Predict each image with a linear head that is fitted on the images of the other folds.

    The L2 penalty is chosen with the first fold held out.

    Args:
        features: (images, width) The backbone's output.
        image: (rows,) The image of each annotation row, in ascending order.
        fold: (images,) The fold of each image, numbered from 0.
        bias: (outputs,) The bias that each head starts from. The heads are fitted on its device.
        loss: The loss that the heads minimise.

    Returns:
        The outputs (images, outputs), on the CPU. For ImageNet they take 5 GB.
    """
    device = bias.device
    image = image[:MOST_ROWS].to(device)
    fold = fold.to(device)
    inputs = torch.tensor(features[: int(image[-1]) + 1], device=device)
    scaling = Scaling.of(inputs)

    def normalise(raw: Tensor) -> Tensor:
        unit_length: Tensor = F.normalize((raw - scaling.mean) / scaling.std)
        return unit_length * float(np.sqrt(raw.shape[1]))

    def loss_on(is_image_used: Tensor) -> Callable[[_LinearHead], Tensor]:
        rows = is_image_used[image].nonzero()[:, 0]
        images, image_of_row = image[rows].unique(return_inverse=True)
        used = normalise(inputs[images])
        return lambda head: loss(head(used)[image_of_row] if len(images) < len(rows) else head(used), rows)

    def fit_without(held_out: int, penalty: float, start: _LinearHead) -> _LinearHead:
        head = _LinearHead(start.weight.clone().requires_grad_(), start.bias.clone().requires_grad_())
        training_loss = loss_on(fold != held_out)
        minimise(lambda: training_loss(head) + penalty * head.weight.square().sum(), head, ITERATIONS)
        return _LinearHead(head.weight.detach(), head.bias.detach())

    def choose_penalty(head: _LinearHead) -> float:
        best_penalty = PENALTIES[0]
        best_loss = torch.inf
        for penalty in PENALTIES:
            head = fit_without(0, penalty, head)
            held_out_loss = loss_on(fold == 0)(head).item()
            if not held_out_loss < best_loss:  # also if it is NaN
                break
            best_penalty = penalty
            best_loss = held_out_loss
        return best_penalty

    untrained = _LinearHead(inputs.new_zeros(len(bias), inputs.shape[1]), bias)
    penalty = choose_penalty(untrained)
    outputs = torch.empty(len(features), len(bias))
    for held_out in range(int(fold.max()) + 1):
        head = fit_without(held_out, penalty, untrained)  # a head of another fold has seen these images
        for images in (fold == held_out).nonzero()[:, 0].cpu().split(IMAGES_AT_ONCE):
            outputs[images] = head(normalise(torch.from_numpy(features[images.numpy()]).to(device))).cpu()
    return outputs
