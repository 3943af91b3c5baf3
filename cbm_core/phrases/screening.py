"""Finds the phrases that would make poor concepts, from their scores on training images.

Correlations are taken within classes. Over all images, any two phrases that tell the same classes apart look alike.
"""

import re
from collections.abc import Collection, Sequence
from functools import lru_cache
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from cbm_core.models.solving import Scaling
from cbm_core.phrases.presence import measure_presence

DUPLICATE_CORRELATION = 0.95  # with an earlier phrase
CLASS_NAME_CORRELATION = 0.6  # with a class's name
LEAST_LEARNABILITY = 0.45  # the limit of Oikarinen et al. 2023
FEWEST_IMAGES = 100  # to trust a correlation
RIDGE_PENALTIES = (0.1, 1, 10)  # times the number of images
ARTICLES = {"a", "an", "the"}


class DropReason(NamedTuple):
    """Why a phrase does not become a concept."""

    reason: Literal["absent", "constant", "duplicate", "class name", "not learnable"]
    detail: str  # completes the sentence "It is dropped, since ..."


class TrainingScores(NamedTuple):
    """A vision-language model's scores for some training images."""

    of_phrases: Tensor  # (images, phrases)
    of_classes: Tensor  # (images, classes) for the classes' names as phrases
    of_everyday: Tensor  # (images, 64) for the everyday phrases of `presence.py`
    label: Tensor  # (images,) each image's class, or zeros for a real label


def class_phrase(name: str) -> str:
    """Return a class's `name` as a person would say it: `001.Sooty_Albatross` becomes "Sooty Albatross"."""
    return re.sub(r"^[0-9]+[._ ]+(?=\D)", "", name).replace("_", " ")


def screen_phrases(
    phrases: Sequence[str],
    classes: Sequence[str],
    scores: TrainingScores,
    learnabilities: Tensor | None,
    protected: Collection[int],
    confirmed: Collection[int] = (),
) -> dict[int, DropReason]:
    """Find the phrases that name a class, repeat an earlier phrase, are absent or constant, or cannot be learnt.

    Args:
        phrases: The phrases.
        classes: The names of the classes.
        scores: The model's scores. With under 100 images, no correlation is used.
        learnabilities: (phrases,) The result of `learnability`, or None to skip that test.
        protected: The positions of phrases that are never dropped.
        confirmed: The positions of phrases that people's answers show to be true of some images and not of others.

    Returns:
        The reason for each phrase to drop, by its position.
    """
    measured = measure_presence(scores.of_phrases, scores.of_everyday)
    is_absent, is_constant = measured.is_absent, measured.is_constant
    with_phrases = _within_class_correlations(scores.of_phrases, scores.of_phrases, scores.label)
    with_classes = _within_class_correlations(scores.of_phrases, scores.of_classes, scores.label)
    # The phrases are tested in order, each against those that have been accepted before it.
    is_accepted = torch.zeros(len(phrases), dtype=torch.bool)
    accepted_by_words: dict[tuple[str, ...], str] = {}

    def reason_to_drop(position: int, phrase: str) -> DropReason | None:
        if name := next((name for name in classes if _names_class(phrase, name)), None):
            return DropReason("class name", f"it names {name}")
        if (earlier := accepted_by_words.get(_words(phrase))) is not None:
            return DropReason("duplicate", f"it repeats {earlier!r}")
        if is_absent[position] and position not in confirmed:
            return DropReason("absent", "the model sees it in almost no training image")
        if is_constant[position] and position not in confirmed:
            return DropReason("constant", "it fits all training images alike, so it seems true of all or of none")
        if classes:
            correlation, nearest = with_classes[position].max(0)
            if correlation >= CLASS_NAME_CORRELATION:
                return DropReason("class name", f"it scores like {classes[int(nearest)]} (r = {correlation:.2f})")
        correlation, nearest = with_phrases[position].where(is_accepted, 0).max(0)
        if correlation >= DUPLICATE_CORRELATION:
            return DropReason("duplicate", f"it scores like {phrases[int(nearest)]!r} (r = {correlation:.2f})")
        if learnabilities is not None and (correlation := learnabilities[position]) < LEAST_LEARNABILITY:
            return DropReason("not learnable", f"the backbone's features hardly predict it (r = {correlation:.2f})")
        return None

    dropped = {}
    for position, phrase in enumerate(phrases):
        if position not in protected and (reason := reason_to_drop(position, phrase)):
            dropped[position] = reason
        else:
            is_accepted[position] = True
            accepted_by_words.setdefault(_words(phrase), phrase)
    return dropped


@lru_cache(maxsize=2**15)  # each phrase is compared with each class
def _words(text: str) -> tuple[str, ...]:
    """Return the words of `text` in lower case, without articles and punctuation."""
    return tuple(word for word in re.findall(r"[^\W_]+", text.casefold()) if word not in ARTICLES)


def _names_class(phrase: str, class_name: str) -> bool:
    """Return True if `phrase` contains the class's name, or is the last words of that name.

    So "a sooty albatross in flight" and "an albatross" both name Sooty_Albatross. Numbers and very short names do not
    count.
    """
    words = _words(phrase)
    name = _words(class_phrase(class_name))
    if not words or len("".join(name)) < 3 or "".join(name).isdecimal():
        return False
    contains_name = any(words[start : start + len(name)] == name for start in range(len(words)))
    return contains_name or words == name[-len(words) :]


def _within_class_correlations(first: Tensor, second: Tensor, label: Tensor) -> Tensor:
    """Correlate each column of `first` with each of `second`, after taking away each class's mean.

    The result is all zeros if there are too few images to trust it.
    """
    if len(label) < FEWEST_IMAGES:
        return torch.zeros(first.shape[1], second.shape[1])

    def unit_residuals(scores: Tensor) -> Tensor:
        class_sums = scores.new_zeros(int(label.max()) + 1, scores.shape[1]).index_add_(0, label, scores)
        class_means = class_sums / label.bincount().clamp(min=1)[:, None]
        return F.normalize(scores - class_means[label], dim=0, eps=1e-3)

    return unit_residuals(first).T @ unit_residuals(second)


def learnability(features: Tensor, scores: Tensor) -> Tensor:
    """Return how well a backbone's `features` (images, width) predict each phrase's `scores` (images, phrases).

    The result (phrases,) is the correlation of the scores with the leave-one-out predictions of a ridge regression,
    for the best of three penalties. One singular value decomposition gives all these predictions.
    """
    scaling = Scaling.of(features)
    u, singular_values, _ = torch.linalg.svd(((features - scaling.mean) / scaling.std).double(), full_matrices=False)
    target = F.normalize((scores - scores.mean(0)).double(), dim=0)
    correlations = []
    for penalty in RIDGE_PENALTIES:
        shrinkage = singular_values.square() / (singular_values.square() + penalty * len(features))
        fitted = u @ (shrinkage[:, None] * (u.T @ target))
        leverage = (u.square() @ shrinkage)[:, None]
        left_out = (fitted - leverage * target) / (1 - leverage)
        correlations.append((F.normalize(left_out - left_out.mean(0), dim=0) * target).sum(0))
    return torch.stack(correlations).amax(0).float()
