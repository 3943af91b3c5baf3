"""How far annotators agree with one another, and how sure an estimate of one's reliability is."""

from typing import Any, TypedDict

import numpy as np
from numpy.typing import NDArray

Reals = NDArray[np.float64]
Z = 1.959964  # standard errors in half of a 95% interval


class Agreement(TypedDict):
    items: int  # images, or their concepts, with two answers or more
    agreement: float  # the chance that two answers about one image are the same
    alpha: float | None  # Krippendorff's: 1 is perfect, and 0 is chance. None if all answers are the same


def agreement(image: NDArray[Any], value: NDArray[Any]) -> Agreement | None:
    """Both are whole numbers from 0. None if no image has two answers."""
    sizes = np.bincount(image)[image]
    image, value, sizes = (own[sizes > 1].astype(np.int64) for own in (image, value, sizes))
    if not (count := len(image)):
        return None
    _, cell, alike = np.unique(image * (value.max() + 1) + value, return_inverse=True, return_counts=True)
    observed, totals = float(((alike[cell] - 1) / (sizes - 1)).mean()), np.bincount(value)
    chance = float((totals * (totals - 1)).sum() / (count * (count - 1)))
    alpha = (observed - chance) / (1 - chance) if chance < 1 else None
    return {"items": len(np.unique(image)), "agreement": observed, "alpha": alpha}


def reliability_interval(reliability: Reals, rows: NDArray[Any], scores: NDArray[Any]) -> tuple[Reals, Reals]:
    """Wilson's interval. A doubtful verdict tells less than a sure one, so the rows count as fewer.

    `scores` are all the answers' probabilities of being wrong. Their variance, as a share of what sure verdicts would
    have, is what one row is worth. Where hardly any is wrong, the doubt is slight, and so is the loss.
    """
    wrong = float(scores.mean())
    worth = (float(scores.var()) + 0.01) / (wrong * (1 - wrong) + 0.01)
    return wilson_interval(reliability, rows * worth)


def wilson_interval(share: Reals, rows: NDArray[Any]) -> tuple[Reals, Reals]:
    """The 95% interval of a share of so many independent rows."""
    spread = Z**2 / rows
    margin = np.sqrt(spread * (share * (1 - share)).clip(0) + spread**2 / 4)
    low, high = ((share + spread / 2 + sign * margin) / (1 + spread) for sign in (-1, 1))
    return low.clip(0, 1), high.clip(0, 1)
