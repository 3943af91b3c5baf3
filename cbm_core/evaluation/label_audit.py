"""Scores how likely each label is to be wrong, and how reliable each annotator is.

Annotator m gives the true label with probability θ_m, and otherwise draws one from habits ξ_m of their own. A trained
model's probabilities are each image's prior, and EM fits θ and ξ. Only the classes that someone gave change their odds,
so the work is linear in the rows, whatever the number of classes.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]
Reals = NDArray[np.float64]
ROUNDS = 50
PRIOR_ROWS = 10  # an annotator with few rows is taken to be like the others


# The model's view of each annotation row: image, label, predicted and, for classes, label_log_p and predicted_log_p.
Opinions = dict[str, NDArray[Any]]


class Verdicts(NamedTuple):
    suggested: NDArray[Any]
    score: Reals  # higher is more suspect


def judge_values(rows: Opinions, label_std: float) -> Verdicts:
    return Verdicts(rows["predicted"], np.abs(rows["label"].astype(np.float64) - rows["predicted"]) / label_std)


def judge_classes(rows: Opinions, annotator: Indices, classes: int) -> Verdicts:
    """The score is the probability that the label is wrong."""
    candidates, first, candidate = np.unique(
        rows["image"] * classes + rows["label"], return_index=True, return_inverse=True
    )
    image = np.unique(candidates // classes, return_inverse=True)[1]
    prior = rows["label_log_p"][first]
    log_ungiven = np.log(np.maximum(1 - np.bincount(image, np.exp(prior)), 1e-12))
    habit = np.unique(annotator * classes + rows["label"], return_inverse=True)[1]

    knew = np.full(len(annotator), 0.5)
    for _ in range(ROUNDS):
        skill = (np.bincount(annotator, knew) + PRIOR_ROWS * knew.mean()) / (np.bincount(annotator) + PRIOR_ROWS)
        skill = skill.clip(1e-3, 1 - 1e-3)[annotator]
        guesses = np.bincount(annotator, 1 - knew)[annotator]
        by_habit = (np.bincount(habit, 1 - knew)[habit] + PRIOR_ROWS / classes) / (guesses + PRIOR_ROWS)
        odds = skill / ((1 - skill) * by_habit)
        weight = prior + np.bincount(candidate, np.log1p(odds))
        total = log_ungiven.copy()
        np.logaddexp.at(total, image, weight)
        log_posterior = (weight - total[image])[candidate]
        knew = np.exp(log_posterior) * odds / (1 + odds)

    ranked = np.lexsort((-weight, image))
    best = ranked[np.unique(image[ranked], return_index=True)[1]][image][candidate]
    suggested = np.where(rows["predicted_log_p"] > weight[best], rows["predicted"], candidates[best] % classes)
    return Verdicts(suggested, np.abs(np.expm1(log_posterior)))
