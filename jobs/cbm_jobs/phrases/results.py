"""The result of `label_concepts`. It is a plain dict, which can be written as JSON."""

from typing import NotRequired, TypedDict


class PhraseSummary(TypedDict):
    """What became of one phrase."""

    concept: str  # the name of its concept
    phrase: str  # its text
    dropped: str | None  # absent, constant, duplicate, class name or not learnable. None if it is kept
    detail: str | None  # the reason for dropping it, in words
    yes: float  # the share of training images that get yes
    learnability: NotRequired[float]  # how well the backbone's features predict its scores, as a correlation
    answers: NotRequired[int]  # the number of images outside test for which people have answered it
    agreement: NotRequired[float]  # the share of those images on which the model agrees with them
    auc: NotRequired[float]  # the AUC of its scores against those answers, if they have both yes and no


class LabellingResult(TypedDict):
    """The result of `label_concepts`."""

    model: str  # the name of the vision-language model
    kept: int  # the number of phrases that became concepts
    auc: float | None  # their mean AUC against people's answers. None without answers
    phrases: list[PhraseSummary]  # in the order in which they were given
