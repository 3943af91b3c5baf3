"""The result for one image, as `cbm predict --json`, `cbm serve`, a loaded model and the MLflow model give it."""

from typing import Any, TypedDict


class LabelAndConcepts(TypedDict, total=False):
    """A prediction for one image. A key is left out if the model has no such output."""

    # The likeliest class, the list of the findings that are present, or the real value. None where the model abstains.
    label: Any
    probabilities: dict[str, float]  # Each class's or finding's probability, the likeliest first.
    # By name: a binary concept's probability, a dict with the probability of each category, or a real concept's value.
    concepts: dict[str, Any]


class Spot(TypedDict):
    """Where a part is in an image."""

    visible: bool  # Whether the part can be seen. If not, its concepts stay near their usual values.
    probability: float  # How sure the model is that the part can be seen. It is `visible` above 0.5.
    x: float | None  # From 0 at the image's left edge to 1 at its right. None if the part is not visible.
    y: float | None  # From 0 at the top to 1 at the bottom.


class ImageResult(LabelAndConcepts, total=False):
    """A prediction for one image, with its answers and its explanation. A key that does not apply is left out."""

    # Whether the image is unlike the training images. If so, trust neither the prediction nor its explanation.
    unfamiliar: bool
    unfamiliarity: float  # The score behind `unfamiliar`, to rank images by. An image is unfamiliar above 0.
    abstains: bool  # With a promised accuracy: whether the model is too unsure to give a label.
    parts: dict[str, Spot]  # For a model with parts: where each one is.
    read_at: dict[str, str]  # For a model with parts: the part of each concept. Others are about the whole object.
    model_labelled: list[str]  # The concepts that were learnt from a model's labels, if there are any.
    uncorrected: LabelAndConcepts  # With any answer or correction: the prediction without them.
    answers: dict[str, Any]  # With evidence, a table of answers or a server: the answers used, by concept.
    ask_next: str | None  # With evidence or from a server: the most informative group left to ask about, if any.
    sure_enough: bool  # With evidence or from a server: whether the label is sure enough to stop asking.
    # With an explanation: how far each concept moves the score, the largest first. The score is the predicted class's
    # logit minus the mean logit of all classes, or the real label.
    contributions: dict[str, float]
    # For findings, in place of `contributions`: by finding, how far each concept moves its log odds.
    finding_contributions: dict[str, dict[str, float]]
    # With an explanation: the concept whose answer should tell most about the label. With evidence, it is the least
    # certain concept of the group `ask_next`.
    check_next: str | None
    # With an explanation: how the label head reads each concept, from 0 for a typical no to 1 for a typical yes.
    counts_as: dict[str, Any]


def concept_units(prediction: LabelAndConcepts) -> list[float]:
    """Return the numbers under a prediction's `concepts` as one row of a table, in the order of `unit_names`."""
    units: list[float] = []
    for value in prediction["concepts"].values():
        units += value.values() if isinstance(value, dict) else [value]
    return units
