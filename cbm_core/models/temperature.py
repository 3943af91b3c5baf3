"""Temperature scaling (Guo et al. 2017): one factor on a classifier's logits, which calibrates its probabilities."""

import torch
import torch.nn.functional as F
from torch import Tensor

from cbm_core.models.solving import minimise

LARGEST_LOG_FACTOR = 3.0
ITERATIONS = 20
TOLERANCE = 1e-7


def calibrating_factor(
    logits: Tensor, target: Tensor, weight: Tensor | None = None, has_wrong_labels: bool = False
) -> float:
    """Return the factor on held-out logits that gives them the lowest cross-entropy.

    One row's worth of doubt goes to the runner-up classes. Otherwise, no mistakes would mean full certainty.

    Args:
        logits: (rows, classes) from a model that was not fitted on these rows.
        target: (rows,) their labels.
        weight: (rows,) the rows' weights, with a mean of 1.
        has_wrong_labels: Whether some labels may be guesses, which say nothing about the image. Their share is then
            fitted too, so that they do not make the model doubt the true class.
    """
    logits = logits.detach()
    log_factor = logits.new_zeros(()).requires_grad_()
    log_odds_of_guess = logits.new_full((), -2.0).requires_grad_()
    log_frequency = (target.bincount()[target] / len(target)).log()
    doubt = 1 / (len(logits) + 2)
    runner_up = logits.topk(2).indices[:, 1]

    def factor() -> Tensor:
        return (LARGEST_LOG_FACTOR * (log_factor / LARGEST_LOG_FACTOR).tanh()).exp()

    def objective() -> Tensor:
        log_p = (logits * factor()).log_softmax(1)
        losses = F.nll_loss(log_p, target, reduction="none")
        if has_wrong_labels:
            guessed = F.logsigmoid(log_odds_of_guess) + log_frequency
            losses = -torch.logaddexp(F.logsigmoid(-log_odds_of_guess) - losses, guessed)
        losses = losses.lerp(F.nll_loss(log_p, runner_up, reduction="none"), doubt)
        return (losses if weight is None else losses * weight).mean()

    minimise(objective, [log_factor, log_odds_of_guess] if has_wrong_labels else [log_factor], ITERATIONS, TOLERANCE)
    return factor().item()
