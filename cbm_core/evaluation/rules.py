"""A linear label head, as a rule for each class that a person can read."""

from typing import NamedTuple

import torch
from torch import nn

from cbm_core.models.bottleneck import Bottleneck, ConceptState
from cbm_core.models.method import Predictor
from cbm_core.schema import Schema, unit_names


class Term(NamedTuple):
    concept: str  # or `concept=category`
    points: float  # that the score gains from no to yes, or for a real concept in one standard deviation


@torch.no_grad()
def class_rules(predictor: Predictor, schema: Schema) -> dict[str, list[Term]]:
    """Each class's terms that are not zero, the largest first. Empty for a head that is no sum over the concepts."""
    if not isinstance(predictor, Bottleneck) or len(predictor.head.layers) > 1:
        return {}
    (layer,), label = predictor.head.layers, schema.label
    assert isinstance(layer, nn.Linear)
    state = ConceptState(torch.zeros_like(layer.weight[:1]))
    no, yes = (predictor.head_inputs(state, torch.full_like(state.logits, value)) for value in (0, 1))
    points = layer.weight * (yes - no) * (label.std if label.is_real else 1)
    if not label.is_real and layer.weight.all():  # what all classes have in common says nothing
        points = points - points.mean(0)
    names = unit_names(schema.concepts)
    return {
        output: sorted((Term(*pair) for pair in zip(names, own, strict=True) if pair[1]), key=lambda t: -abs(t.points))
        for output, own in zip(label.classes or [label.name], points.tolist(), strict=True)
    }
