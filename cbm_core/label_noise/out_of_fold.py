"""Linear heads on fixed features, each of which predicts the images that it was not fitted on."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from cbm_core.models.solving import Scaling, minimise

FOLDS = 5
PENALTIES = (1.0, 0.3, 0.1, 0.03, 0.01, 3e-3, 1e-3, 3e-4, 1e-4)
ITERATIONS = 25
MOST_ROWS = 2**17  # to fit on: the first, which packing drew at random
IMAGES_AT_ONCE = 2**14
HeadLoss = Callable[
    [Tensor, Tensor], Tensor
]  # the mean loss of these outputs, for the annotation rows with these numbers


class Head(NamedTuple):
    weight: Tensor
    bias: Tensor

    def __call__(self, inputs: Tensor) -> Tensor:
        return F.linear(inputs, self.weight, self.bias)


def by_linear_heads(features: NDArray[np.float32], image: Tensor, fold: Tensor, bias: Tensor, loss: HeadLoss) -> Tensor:
    """Each image's outputs. `image` names each annotation row's, and the heads start from `bias`, on its device."""
    image, fold = image[:MOST_ROWS].to(bias.device), fold.to(bias.device)
    inputs = torch.tensor(features[: int(image[-1]) + 1], device=bias.device)
    scaling = Scaling.of(inputs)

    def normalised(raw: Tensor) -> Tensor:
        unit: Tensor = F.normalize((raw - scaling.mean) / scaling.std)
        return unit * float(np.sqrt(raw.shape[1]))

    def objective(is_used: Tensor) -> Callable[[Head], Tensor]:
        rows = is_used[image].nonzero()[:, 0]
        images, owner = image[rows].unique(return_inverse=True)
        own = normalised(inputs[images])
        return lambda head: loss(head(own)[owner] if len(images) < len(rows) else head(own), rows)

    def solved(number: int, penalty: float, start: Head) -> Head:
        head, own = Head(*(part.clone().requires_grad_() for part in start)), objective(fold != number)
        minimise(lambda: own(head) + penalty * head.weight.square().sum(), head, ITERATIONS)
        return Head(*(part.detach() for part in head))

    best = fresh = Head(inputs.new_zeros(len(bias), inputs.shape[1]), bias)
    lowest, chosen = torch.inf, PENALTIES[0]
    for penalty in PENALTIES:  # chosen on the first fold
        head = solved(0, penalty, best)
        if not (held_out := objective(fold == 0)(head).item()) < lowest:
            break
        lowest, chosen, best = held_out, penalty, head

    outputs = torch.empty(len(features), len(bias))
    for number in range(int(fold.max()) + 1):
        head = solved(number, chosen, fresh)  # not from `best`, which has seen the other folds
        for part in (fold == number).nonzero()[:, 0].cpu().split(IMAGES_AT_ONCE):
            outputs[part] = head(normalised(torch.from_numpy(features[part.numpy()]).to(bias.device))).cpu()
    return outputs
