"""A linear label head, as a rule for each class that a person can read."""

from typing import NamedTuple

import torch
from torch import nn

from cbm_core.models.bottleneck import Bottleneck, ConceptState, Correctable
from cbm_core.models.method import Predictor
from cbm_core.schema import Schema


class Term(NamedTuple):
    concept: str
    points: dict[str, float]  # for each category, the most first; or under "" for yes, or for a standard deviation

    @property
    def size(self) -> float:
        return max(self.points.values()) - min(self.points.values()) or abs(sum(self.points.values()))


class Rule(NamedTuple):
    """The score is the start, plus each term's points times what its concept counts as (`unit_degrees`)."""

    start: float
    terms: list[Term]  # those that are not zero, the largest first


def are_centred(predictor: Correctable) -> bool:
    """True if the rules leave out what all classes have in common. That would fill in the zeros of a sparse head."""
    weight = predictor.head.get_parameter("layers.0.weight").unflatten(1, (predictor.layout.width, -1))
    return not predictor.head.label.is_real and bool(
        weight[:, predictor.varies[predictor.layout.concept_of_unit]].all()
    )


@torch.no_grad()
def class_rules(predictor: Predictor, schema: Schema) -> dict[str, Rule]:
    """By class, or under a real label's name. Empty for a head that is no sum over the concepts."""
    if not isinstance(predictor, Bottleneck) or len(predictor.head.layers) > 1:
        return {}
    (layer,), label, layout = predictor.head.layers, schema.label, predictor.layout
    assert isinstance(layer, nn.Linear)
    state = ConceptState(torch.zeros_like(layer.weight[:1]))
    no, yes = (predictor.head_inputs(state, torch.full_like(state.logits, value)) for value in (0, 1))
    starts, points = predictor.head(no).flatten(), layer.weight * (yes - no) * label.std
    for concept, units in zip(schema.concepts, layout.units, strict=True):
        # Probabilities of categories add up to 1, so only the differences of their points count. Logits do not.
        if concept.categories and not predictor.reads_logits:
            starts += (mean := points[:, units].mean(1))
            points[:, units] -= mean[:, None]
    if are_centred(predictor):
        starts, points = starts - starts.mean(), points - points.mean(0)

    def terms(row: list[float]) -> list[Term]:
        found = [
            Term(
                concept.name,
                dict(sorted(zip(concept.categories or [""], row[units], strict=True), key=lambda p: -p[1])),
            )
            for concept, units in zip(schema.concepts, layout.units, strict=True)
            if any(row[units])
        ]
        return sorted(found, key=lambda term: -term.size)

    each = zip(label.classes or [label.name], starts.tolist(), points.tolist(), strict=True)
    return {name: Rule(start, terms(row)) for name, start, row in each}
