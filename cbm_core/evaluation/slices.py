"""Scores a model on parts of a split, such as the images of one site, to show where it fails."""

import math
from collections.abc import Sequence
from typing import TypedDict

import torch
import torch.nn.functional as F
from torch import Tensor

from cbm_core.label_noise.noise_bounds import design_effect

Z_95 = 1.96
IMAGES_IN_A_CLUSTER = 50  # on average, so that a cluster's score means something
MOST_CLUSTERS = 50
K_MEANS_ROUNDS = 20


class SliceScore(TypedDict):
    """A model's score on one part of a split."""

    value: str  # what the part's rows have in common, such as the site's name
    count: int  # the number of its annotation rows
    score: float  # the accuracy, or the RMSE for a real label
    low: float | None  # the ends of the score's 95% interval. They are None for an RMSE of a single image or group
    high: float | None


def score_slices(errors: Tensor, part: Tensor, names: Sequence[str], units: Tensor, is_real: bool) -> list[SliceScore]:
    """Score each part of a split, and return the worst first. A part without rows is left out.

    Args:
        errors: (rows,) 1 for a wrong class and otherwise 0, or a real label's squared error.
        part: (rows,) each row's position in `names`.
        names: The parts' names.
        units: (rows,) each row's patient or other group, or else its image. Rows of one unit are not independent.
        is_real: Whether the label is real.
    """
    scores: list[SliceScore] = []
    for number in part.unique().tolist():
        values, of_units = errors[part == number].double(), units[part == number]
        is_varied = values.max() > values.min()
        independent = len(values) / design_effect(values, of_units) if is_varied else len(of_units.unique())
        score, low, high = _rmse(values, independent) if is_real else _accuracy(values, independent)
        scores.append({"value": names[number], "count": len(values), "score": score, "low": low, "high": high})
    return sorted(scores, key=lambda entry: -entry["score"] if is_real else entry["score"])


def _accuracy(is_wrong: Tensor, count: float) -> tuple[float, float, float]:
    """Return the accuracy with its Wilson interval, for an effective `count` of rows."""
    share = 1 - is_wrong.mean().item()
    centre = (share + Z_95**2 / (2 * count)) / (1 + Z_95**2 / count)
    margin = Z_95 * math.sqrt(share * (1 - share) / count + Z_95**2 / (4 * count**2)) / (1 + Z_95**2 / count)
    return share, max(0.0, centre - margin), min(1.0, centre + margin)


def _rmse(squared_errors: Tensor, count: float) -> tuple[float, float | None, float | None]:
    """Return the RMSE with its interval, which is Student's for the mean square of an effective `count` of rows."""
    from scipy.special import stdtrit  # slow to import

    mean = squared_errors.mean().item()
    if count < 2:
        return math.sqrt(mean), None, None
    margin = stdtrit(count - 1, 0.975) * squared_errors.std().item() / math.sqrt(count)
    return math.sqrt(mean), math.sqrt(max(0, mean - margin)), math.sqrt(mean + margin)


def cluster_images(features: Tensor) -> Tensor:
    """Group similar images by spherical k-means on their (images, width) `features`. Return each image's cluster.

    The labels and the predictions play no part, so a cluster's score is not chosen to look bad.
    """
    points = F.normalize(features - features.mean(0))
    count = max(1, min(MOST_CLUSTERS, len(points) // IMAGES_IN_A_CLUSTER))
    generator = torch.Generator().manual_seed(0)
    centres = points[:1]
    while len(centres) < count:  # k-means++
        distances = (1 - (points @ centres.T).amax(1)).clamp(min=1e-9)
        centres = torch.cat([centres, points[torch.multinomial(distances, 1, generator=generator)]])
    for _ in range(K_MEANS_ROUNDS):
        centres = F.normalize(torch.zeros_like(centres).index_add_(0, (points @ centres.T).argmax(1), points))
    return (points @ centres.T).argmax(1)
