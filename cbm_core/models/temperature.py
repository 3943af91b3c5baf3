"""Temperature scaling (Guo et al. 2017): one factor on a classifier's logits, which calibrates its probabilities."""

import torch.nn.functional as F
from torch import Tensor

from cbm_core.models.solving import minimise

LARGEST_LOG_FACTOR = 3.0


def calibrating_factor(logits: Tensor, target: Tensor, weight: Tensor | None = None) -> float:
    """Return the factor on held-out logits that gives them the lowest cross-entropy.

    One row's worth of doubt goes to the runner-up classes. Otherwise, no mistakes would mean full certainty.

    Args:
        logits: (rows, classes) from a model that was not fitted on these rows.
        target: (rows,) the true classes.
        weight: (rows,) the rows' weights, with a mean of 1.
    """
    logits = logits.detach()
    log_factor = logits.new_zeros(()).requires_grad_()
    doubt = 1 / (len(logits) + 2)
    runner_up = logits.topk(2).indices[:, 1]

    def factor() -> Tensor:
        return (LARGEST_LOG_FACTOR * (log_factor / LARGEST_LOG_FACTOR).tanh()).exp()

    def objective() -> Tensor:
        scaled = logits * factor()
        losses = F.cross_entropy(scaled, target, reduction="none")
        losses = losses.lerp(F.cross_entropy(scaled, runner_up, reduction="none"), doubt)
        return (losses if weight is None else losses * weight).mean()

    minimise(objective, [log_factor], 10)
    return factor().item()
