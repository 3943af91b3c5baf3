"""Tells whether an image is unlike the training images, from the backbone's features.

Each class is modelled as a Gaussian, and all classes share one covariance. An image gets two measures:

- Its squared Mahalanobis distance to the nearest class (Lee et al. 2018). This finds another kind of image.
- That distance divided by its distance from all training images together, much as in Ren et al. (2021). This finds a
  new class among similar ones.

Both are put on the scale of held-out images, and the larger one counts. Only means and a covariance are kept, and no
single image's features.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

SHARE_FLAGGED = 0.03  # of held-out images that are like the training images
FEWEST_HELD_OUT = math.ceil(1 / SHARE_FLAGGED)  # with fewer, even the largest score would flag more than that
MOST_DIRECTIONS = 512
LEAST_SHRINKAGE = 0.05  # of the covariance towards a sphere
TAIL = 0.95  # a measure's unit is the way from the held-out images' median to this quantile
# The plain distance says little about similar classes. So it is steeper, and is only 0 where the other measure is 1.
SLOPES = (1.0, 3.0)
VALUES_AT_TAIL = (1.0, 0.0)
NEVER_THE_LARGER = 1e6
TINY = 1e-9


class ClassGaussians(NamedTuple):
    """The classes' Gaussians, in coordinates in which their shared covariance is the identity."""

    mean: Tensor  # (width,) of all features
    projection: Tensor  # (width, directions) from centred features to those coordinates
    variances: Tensor  # (directions,) of all images together, in those coordinates
    centres: Tensor  # (classes, directions)

    def measures(self, features: Tensor) -> Tensor:
        """Return (images, 2) the relative and the plain distance of each row of `features`."""
        points = (features.to(self.mean) - self.mean) @ self.projection
        squares = points.square()
        nearest = (self.centres.square().sum(1) - 2 * points @ self.centres.T).amin(1) + squares.sum(1)
        return torch.stack([nearest / ((squares / self.variances).sum(1) + TINY), nearest], 1)


def fit_gaussians(features: Tensor, classes: Tensor) -> ClassGaussians:
    """Fit a Gaussian to each class. `features` is (images, width), and `classes` is (images,)."""
    count, width = features.shape
    mean = features.mean(0)
    centred = features - mean
    _, classes, sizes = _merge_lone_images(classes).unique(return_inverse=True, return_counts=True)
    centres = centred.new_zeros(len(sizes), width).index_add_(0, classes, centred) / sizes[:, None]
    shrinkage = min(max(LEAST_SHRINKAGE, width / (4 * count)), 0.9)

    def covariance(rows: Tensor) -> Tensor:
        plain = (rows.T @ rows).double() / count
        return plain.lerp(torch.eye(width).double() * plain.diagonal().mean().clamp(min=TINY), shrinkage)

    lower = torch.linalg.cholesky(covariance(centred - centres[classes]))
    whitening = torch.linalg.solve_triangular(lower, torch.eye(width).double(), upper=False).T
    variances, directions = torch.linalg.eigh(whitening.T @ covariance(centred) @ whitening)
    projection = (whitening @ directions[:, -MOST_DIRECTIONS:]).float()
    return ClassGaussians(mean, projection, variances[-MOST_DIRECTIONS:].float(), centres @ projection)


def _merge_lone_images(classes: Tensor) -> Tensor:
    """Return `classes` with no class of one image, whose stored centre would be that image's features.

    Several such images become one class. A single one joins the largest class.
    """
    _, classes, sizes = classes.unique(return_inverse=True, return_counts=True)
    is_alone = sizes[classes] == 1
    return classes.masked_fill(is_alone, -1 if is_alone.sum() > 1 else int(sizes.argmax()))


class Familiarity(nn.Module):
    """Gives the unfamiliarity of images, when it is called with their (images, width) backbone features.

    An image is unfamiliar if the result is above 0. About 3% of the images that are like the training images are.

    Args:
        tensors: The fields of `ClassGaussians`, and a `slope` and an `offset` for each of its two measures.
    """

    slope: Tensor
    offset: Tensor
    centres: Tensor

    def __init__(self, tensors: dict[str, Tensor]) -> None:
        super().__init__()
        for name in (*ClassGaussians._fields, "slope", "offset"):
            self.register_buffer(name, tensors[name])

    def add_class(self, features: Tensor) -> None:
        """Count images as familiar if they are like those with these (images, width) `features`."""
        centre = (features.mean(0, keepdim=True) - self.get_buffer("mean")) @ self.get_buffer("projection")
        self.centres = torch.cat([self.centres, centre])

    def forward(self, features: Tensor) -> Tensor:
        """Return (images,) the unfamiliarity of each row of `features`."""
        gaussians = ClassGaussians._make(getattr(self, name) for name in ClassGaussians._fields)
        return (gaussians.measures(features) * self.slope + self.offset).amax(1)


def fit_familiarity(
    features: Tensor, classes: Tensor, fold: Tensor | None, val: Tensor, unit: Tensor | None = None
) -> Familiarity | None:
    """Learn what the training images look like. Return None if no image can be held out to set the limit.

    Args:
        features: (images, width) the backbone's output for the training images.
        classes: (images,) their classes. For a real label, all are 0.
        fold: (images,) their folds, which are held out in turn if `val` has too few images.
        val: (images, width) the backbone's output for the val images, of which there may be none.
        unit: (width,) if given, each feature is measured in its own unit.
    """
    if unit is not None:
        features, val = features / unit, val / unit
    gaussians = fit_gaussians(features, classes)
    parts = [gaussians.measures(val)]
    if len(val) < 3 * FEWEST_HELD_OUT and fold is not None:
        for number in fold.unique():
            others = fit_gaussians(features[fold != number], classes[fold != number])
            parts.append(others.measures(features[fold == number]))
            if sum(map(len, parts)) >= 10 * FEWEST_HELD_OUT:
                break
    held_out = torch.cat(parts)
    if len(held_out) < 2:
        return None

    median, tail = held_out.quantile(torch.tensor([0.5, TAIL]), dim=0)
    spread = (tail - median).maximum(1e-3 * tail + TINY)
    slope = torch.tensor(SLOPES) / spread
    offset = torch.tensor(VALUES_AT_TAIL) - tail * slope
    if len(gaussians.centres) == 1:  # the relative distance is then always 1
        slope[0], offset[0] = 0, -NEVER_THE_LARGER
    scores = (held_out * slope + offset).amax(1).sort().values
    rank = min(len(scores), math.ceil((len(scores) + 1) * (1 - SHARE_FLAGGED)))  # a conformal quantile
    if unit is not None:
        gaussians = gaussians._replace(mean=gaussians.mean * unit, projection=gaussians.projection / unit[:, None])
    return Familiarity({**gaussians._asdict(), "slope": slope, "offset": offset - scores[rank - 1]})
