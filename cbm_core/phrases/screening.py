"""Finds the phrases that would make poor concepts, from their scores on training images.

Phrases are compared within classes. Over all images, any two that tell the same classes apart would look alike.
"""

import re
from collections.abc import Collection, Sequence
from functools import lru_cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from cbm_core.models.solving import Scaling
from cbm_core.phrases.presence import presence

SAME_AS_PHRASE, SAME_AS_CLASS = 0.95, 0.6  # correlations
LEAST_LEARNT = 0.45  # the limit of Oikarinen et al. 2023
FEWEST_IMAGES = 100  # to trust a correlation
RIDGES = (0.1, 1, 10)  # times the number of images
ARTICLES = {"a", "an", "the"}


class Dropped(NamedTuple):
    reason: str  # absent, constant, duplicate, class name or not learnable
    detail: str


class Scores(NamedTuple):
    of_phrases: Tensor  # (images, phrases)
    of_classes: Tensor  # (images, classes), for the classes' names as phrases
    of_everyday: Tensor  # (images, phrases), for `presence.EVERYDAY`
    label: Tensor  # each image's class, or zeros for a real label


@lru_cache(maxsize=2**15)  # each phrase meets each class
def words(text: str) -> tuple[str, ...]:
    return tuple(word for word in re.findall(r"[^\W_]+", text.casefold()) if word not in ARTICLES)


def class_phrase(name: str) -> str:
    """`001.Sooty_Albatross` as a person would say it."""
    return re.sub(r"^[0-9]+[._ ]+(?=\D)", "", name).replace("_", " ")


def screen(
    phrases: Sequence[str],
    classes: Sequence[str],
    scores: Scores,
    learnt: Tensor | None,
    kept: Collection[int],
    confirmed: Collection[int] = (),
) -> dict[int, Dropped]:
    """The phrases to drop, by position. Of two that are the same, the first stays.

    `learnt` is each phrase's `learnability`. Those in `kept` are never dropped. Those in `confirmed` are known from
    people's answers to be true of some images and not of others.
    """
    seen, has_enough = presence(scores.of_phrases, scores.of_everyday), len(scores.label) >= FEWEST_IMAGES
    is_absent, is_constant = seen.is_absent, seen.is_constant
    of_phrases, of_classes = (_within_classes(each, scores.label) * has_enough for each in scores[:2])
    like_phrases, like_classes = of_phrases.T @ of_phrases, of_phrases.T @ of_classes
    first_with: dict[tuple[str, ...], int] = {}
    is_open = torch.zeros(len(phrases), dtype=torch.bool)

    def fault(n: int) -> Dropped | None:
        if name := next((name for name in classes if _names(phrases[n], name)), None):
            return Dropped("class name", f"it names {name}")
        if (twin := first_with.get(words(phrases[n]))) is not None:
            return Dropped("duplicate", f"it repeats {phrases[twin]!r}")
        if is_absent[n] and n not in confirmed:
            return Dropped("absent", "the model sees it in almost no training image")
        if is_constant[n] and n not in confirmed:
            return Dropped("constant", "it fits all training images alike, so it seems true of all or of none")
        if classes and (nearest := like_classes[n].max(0)).values >= SAME_AS_CLASS:
            return Dropped("class name", f"it scores like {classes[int(nearest.indices)]} (r = {nearest.values:.2f})")
        if (nearest := (like_phrases[n] * is_open).max(0)).values >= SAME_AS_PHRASE:
            return Dropped("duplicate", f"it scores like {phrases[int(nearest.indices)]!r} (r = {nearest.values:.2f})")
        if learnt is not None and learnt[n] < LEAST_LEARNT:
            return Dropped("not learnable", f"the backbone's features hardly predict it (r = {learnt[n]:.2f})")
        return None

    dropped = {}
    for n, phrase in enumerate(phrases):
        if n not in kept and (found := fault(n)):
            dropped[n] = found
        else:
            is_open[n] = True
            first_with.setdefault(words(phrase), n)
    return dropped


def _names(phrase: str, name: str) -> bool:
    """`a sooty albatross in flight` and `an albatross` both name Sooty_Albatross. A class called 3 is no word."""
    said, named = words(phrase), words(class_phrase(name))
    if not said or len("".join(named)) < 3 or "".join(named).isdecimal():
        return False
    return said == named[-len(said) :] or any(said[at : at + len(named)] == named for at in range(len(said)))


def _within_classes(scores: Tensor, label: Tensor) -> Tensor:
    """Columns of unit length, so that their products are correlations."""
    sums = scores.new_zeros(int(label.max()) + 1, scores.shape[1]).index_add_(0, label, scores)
    return F.normalize(scores - (sums / label.bincount().clamp(min=1)[:, None])[label], dim=0, eps=1e-3)


def learnability(features: Tensor, scores: Tensor) -> Tensor:
    """Each phrase's correlation with a ridge regression's prediction of it, for images that the fit left out."""
    scaling, count = Scaling.of(features), len(features)
    basis, sizes, _ = torch.linalg.svd(((features - scaling.mean) / scaling.std).double(), full_matrices=False)
    target = F.normalize((scores - scores.mean(0)).double(), dim=0)
    correlations = []
    for ridge in RIDGES:
        shrinkage = sizes.square() / (sizes.square() + ridge * count)
        leverage = (basis.square() @ shrinkage)[:, None]
        left_out = (basis @ (shrinkage[:, None] * (basis.T @ target)) - leverage * target) / (1 - leverage)
        correlations.append((F.normalize(left_out - left_out.mean(0), dim=0) * target).sum(0))
    return torch.stack(correlations).amax(0).float()
