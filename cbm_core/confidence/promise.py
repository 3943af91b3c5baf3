"""Finds how sure a model must be before it gives a label, so that its labels meet a promised accuracy.

The thresholds are tested on held-out images from strict to loose. The last one before the first failure is taken
(fixed-sequence testing). A threshold passes if the one-sided Clopper–Pearson bound on its accuracy meets the promise.

A very strict threshold leaves too few images to prove anything. So the sequence starts where the model's own
probabilities predict the highest bound. That choice does not look at the labels, and so costs no confidence.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cbm_core.errors import UserError

CONFIDENCE = 0.9  # that the promise holds, over the random choice of the held-out images
MOST_THRESHOLDS = 500


class TrackRecord(NamedTuple):
    """How sure a model was of independent held-out images, and whether it was right.

    There is a column for the image alone. Where people were asked, there is one more after each question.
    """

    probability: Tensor  # (images, steps) of the likeliest class. It is 0 for an image that never gets a label
    is_right: Tensor  # (images, steps)


class Promise(NamedTuple):
    """An accuracy that a model's labels meet, and the rule by which it gives one."""

    accuracy: float
    threshold: float  # it gives a label if the likeliest class has at least this probability
    share_answered: float  # of the held-out images
    images: int  # how many of those there were
    most_questions: int  # the promise does not cover a label after more questions than this

    @property
    def sentence(self) -> str:
        """The promise in words."""
        asking = " It asks people until it is that sure." if self.most_questions else ""
        return (
            f"With {CONFIDENCE:.0%} confidence, at least {_percent(self.accuracy)} of the model's labels are right, on "
            f"images like those of val. It gives a label if it is at least {self.threshold:.1%} sure and the image is "
            f"familiar.{asking} This covers {self.share_answered:.0%} of the {self.images:,} val images."
        )


def find_promise(record: TrackRecord, accuracy: float) -> Promise:
    """Return the loosest threshold at which the `record` proves this `accuracy`.

    Raises:
        UserError: If the record has too few images or too many mistakes.
    """
    if not 0 < accuracy < 1:
        raise UserError(f"--min-accuracy is a share between 0 and 1, such as 0.98, so it cannot be {accuracy:g}.")
    images, steps = record.probability.shape
    if images < (needed := math.ceil(math.log(1 - CONFIDENCE) / math.log(accuracy))):
        raise UserError(
            f"val is too small to promise {_percent(accuracy)}. That takes at least {needed:,} independent images, and "
            f"it has {images:,}. Pack the data with a larger --val-fraction and train again, or promise less."
        )
    probability, is_right = record.probability.double().numpy(), record.is_right.numpy()
    candidates = probability[probability > 0] if probability.any() else np.ones(1)
    thresholds = np.unique(np.quantile(candidates, np.linspace(0, 1, MOST_THRESHOLDS), method="lower"))[::-1]

    answered, right, expected_right = np.zeros((3, len(thresholds)))
    for position, threshold in enumerate(thresholds):
        is_sure = probability >= threshold
        rows = np.flatnonzero(is_sure.any(1))
        first_sure = rows, is_sure[rows].argmax(1)
        answered[position] = len(rows)
        right[position] = is_right[first_sure].sum()
        expected_right[position] = probability[first_sure].sum()

    start = int(_lower_bound(expected_right, answered).argmax())
    bounds = _lower_bound(right, answered)
    passed = int(np.logical_and.accumulate(bounds[start:] >= accuracy).sum())
    if not passed and right[start] == answered[start]:
        raise UserError(
            f"val has too few sure predictions to promise {_percent(accuracy)}. The model's {answered[start]:,.0f} "
            f"surest are all right, and it takes {needed:,}. Promise less, or add val images."
        )
    if not passed:
        raise UserError(
            f"val has too many mistakes to promise {_percent(accuracy)}. Of the model's {answered[start]:,.0f} surest "
            f"labels, {right[start]:,.0f} agree with val, which proves {math.floor(1000 * bounds[start]) / 1000:.1%}. "
            "Promise less, or add val images. If val's labels may be wrong, check them with `cbm audit --split val`."
        )
    last = start + passed - 1
    return Promise(accuracy, float(thresholds[last]), float(answered[last] / images), images, steps - 1)


def record_of(logits: Tensor, label: Tensor) -> TrackRecord:
    """Return the record of (images, steps, classes) `logits` against each image's `label`."""
    probability, predicted = logits.double().softmax(2).max(2)
    return TrackRecord(probability, torch.eq(predicted, label[:, None]))


def _lower_bound(right: NDArray[np.float64], count: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return the one-sided Clopper–Pearson bound on a share, of which `right` of `count` were seen."""
    from scipy.special import betaincinv  # slow to import

    return np.where(right > 0, betaincinv(right, count - right + 1, 1 - CONFIDENCE), 0)


def _percent(share: float) -> str:
    return f"{100 * share:.4g}%"
