"""The loss with which a judge learns findings, some of whose values are wrong.

Real labels mostly miss a finding, and seldom invent one. A judge with the plain loss takes that for its own doubt. This
loss gives each finding two rates of mistakes, so that the judge's logit can stand for the truth:

    p(labelled yes) = invented · (1 − σ(logit)) + (1 − missed) · σ(logit)
"""

import torch
from torch import Tensor

# The rates get only a few rounds of EM, which keeps them near the first guess where the data says little. Both numbers
# were chosen on the blood cells with simulated mistakes, and checked on the crowd's answers about birds.
FIRST_RATE = 0.1
EM_ROUNDS = 5
PRIOR_MISTAKES, PRIOR_ROWS = 0.5, 20
LOWEST_RATE, HIGHEST_RATE = 1e-4, 0.3


def losses_with_mistakes(logits: Tensor, given: Tensor) -> Tensor:
    """Return each finding's mean cross-entropy. `logits` and `given` are (rows, findings), with NaN for unknown."""
    is_yes, is_no = given == 1, given == 0
    p = logits.sigmoid()
    p_of_yes = _p_of_yes(p, *_estimate_rates(p.detach(), is_yes, is_no))
    log_likelihood = is_yes * p_of_yes.log() + is_no * (-p_of_yes).log1p()
    return -log_likelihood.sum(0) / (is_yes | is_no).sum(0).clamp(min=1)


def _p_of_yes(p: Tensor, invented: Tensor, missed: Tensor) -> Tensor:
    return invented * (1 - p) + (1 - missed) * p


def _estimate_rates(p: Tensor, is_yes: Tensor, is_no: Tensor) -> tuple[Tensor, Tensor]:
    """Return how often each finding is invented and missed, if it is truly present with the probabilities `p`."""

    def rate(mistakes: Tensor, rows: Tensor) -> Tensor:
        return ((mistakes + PRIOR_MISTAKES) / (rows + PRIOR_ROWS)).clamp(LOWEST_RATE, HIGHEST_RATE)

    invented = missed = torch.full_like(p[0], FIRST_RATE)
    yeses, noes = is_yes.sum(0), is_no.sum(0)
    for _ in range(EM_ROUNDS):
        p_of_yes = _p_of_yes(p, invented, missed)
        wrong_yeses = (is_yes * invented * (1 - p) / p_of_yes).sum(0)
        wrong_noes = (is_no * missed * p / (1 - p_of_yes)).sum(0)
        invented = rate(wrong_yeses, wrong_yeses + noes - wrong_noes)
        missed = rate(wrong_noes, wrong_noes + yeses - wrong_yeses)
    return invented, missed
