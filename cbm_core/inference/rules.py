"""Rewrites a linear label head as a rule for each class, which a person can read."""

from typing import NamedTuple

import torch
from torch import nn

from cbm_core.models.bottleneck import Bottleneck, ConceptState, Correctable
from cbm_core.models.concepts import ConceptLayout
from cbm_core.models.method import Predictor
from cbm_core.schema import Schema


class Term(NamedTuple):
    """The points that one concept adds to a class's score."""

    concept: str
    # By category, the most points first. The key "" stands for a yes, or for one standard deviation of a real concept.
    points: dict[str, float]

    @property
    def size(self) -> float:
        """How far the concept can move the score: the range of its categories' points, or else their absolute sum."""
        points = list(self.points.values())
        spread = max(points) - min(points)
        return spread if spread > 0 else abs(sum(points))


class Rule(NamedTuple):
    """A class's score: `start`, plus each term's points times its concept's degree (see `unit_degrees`)."""

    start: float
    terms: list[Term]  # those that are not zero, the largest first


def rules_are_centred(predictor: Correctable) -> bool:
    """Return whether the rules of `predictor` have the mean over all classes subtracted.

    They have, except for findings and a real label, and for a sparse head, whose zeros the subtraction would fill in.
    """
    weight = predictor.head.get_parameter("layers.0.weight").unflatten(1, (predictor.layout.width, -1))
    is_dense = bool(weight[:, predictor.varies[predictor.layout.concept_of_unit]].all())
    return is_dense and bool(predictor.head.label.classes)


@torch.no_grad()
def class_rules(predictor: Predictor, schema: Schema) -> dict[str, Rule]:
    """Return the rule of each class or finding in `schema`, or one rule under the name of a real label.

    The result is empty unless `predictor` is a bottleneck whose label head is a single linear layer.
    """
    if not isinstance(predictor, Bottleneck) or len(predictor.head.layers) > 1:
        return {}
    (layer,) = predictor.head.layers
    assert isinstance(layer, nn.Linear)
    state = ConceptState(torch.zeros_like(layer.weight[:1]))
    no = predictor.head_inputs(state, torch.zeros_like(state.logits))
    yes = predictor.head_inputs(state, torch.ones_like(state.logits))
    starts = predictor.head(no).flatten()
    points = layer.weight * (yes - no) * schema.label.std
    for concept, units in zip(schema.concepts, predictor.layout.units, strict=True):
        # Probabilities of categories add up to 1, so only the differences of their points count. Logits do not.
        if concept.categories and not predictor.reads_logits:
            mean = points[:, units].mean(1)
            starts += mean
            points[:, units] -= mean[:, None]
    if rules_are_centred(predictor):
        starts = starts - starts.mean()
        points = points - points.mean(0)
    names = schema.label.names or [schema.label.name]
    return {
        name: Rule(start, _nonzero_terms(row, schema, predictor.layout))
        for name, start, row in zip(names, starts.tolist(), points.tolist(), strict=True)
    }


def _nonzero_terms(points_by_unit: list[float], schema: Schema, layout: ConceptLayout) -> list[Term]:
    """Return a term for each concept that has any points in one class, the largest first."""
    terms = []
    for concept, units in zip(schema.concepts, layout.units, strict=True):
        if any(points_by_unit[units]):
            pairs = zip(concept.categories or [""], points_by_unit[units], strict=True)
            terms.append(Term(concept.name, dict(sorted(pairs, key=lambda pair: -pair[1]))))
    return sorted(terms, key=lambda term: -term.size)
