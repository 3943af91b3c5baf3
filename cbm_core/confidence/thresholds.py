"""Chooses for each finding the probability from which a model calls it present."""

import torch
from torch import Tensor

FEWEST_CASES = 10  # of a yes and of a no. With fewer, the best threshold on them is mostly luck
FEWEST_ROWS = 20


def choose_thresholds(logits: Tensor, truth: Tensor) -> Tensor:
    """Return the (findings,) thresholds that give the highest F1 on held-out `logits` and their `truth`.

    For a finding with too few cases, the model's own probabilities stand in for the truth. A threshold of 0.5 would
    hardly ever call a rare finding present.
    """
    thresholds = torch.full((truth.shape[1],), 0.5)
    for column, (p, values) in enumerate(zip(logits.double().sigmoid().T, truth.T, strict=True)):
        if min((values == 1).sum(), (values == 0).sum()) >= FEWEST_CASES:
            thresholds[column] = _best_threshold(p[~values.isnan()], values[~values.isnan()].double())
        elif len(p) >= FEWEST_ROWS:
            thresholds[column] = _best_threshold(p, p)
    return thresholds


def _best_threshold(p: Tensor, present: Tensor) -> float:
    """Return the threshold on `p` with the highest F1. It lies midway between two rows, in log odds."""
    p, order = p.sort(descending=True)
    f1 = 2 * present[order].cumsum(0) / (torch.arange(1, len(p) + 1) + present.sum())
    lower = torch.cat([p[1:], p[-1:] / 2])
    best = f1.masked_fill(lower == p, -1).argmax()  # no threshold separates equal probabilities
    return ((p[best].logit(1e-7) + lower[best].logit(1e-7)) / 2).sigmoid().item()
