"""Why a bottleneck gave its prediction for one image, found by trying each value of each concept.

A concept's contribution is the prediction's score, less its mean score over that concept's values. For a linear head
this is the weight times the input's distance from its midpoint. The report's script does the same sums.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from cbm_core.evaluation.head_updates import HeadUpdates
from cbm_core.models.bottleneck import ConceptState, Correctable
from cbm_core.schema import Schema

REAL_DOUBT = 0.5  # in standard deviations, either way: a real concept comes with no uncertainty of its own


class Explanation(NamedTuple):
    contributions: dict[str, float]  # the largest in size first
    check_next: str | None


@torch.no_grad()
def explain(predictor: Correctable, schema: Schema, state: ConceptState, corrections: Tensor) -> Explanation:
    """`state` and `corrections` have one row."""
    head = HeadUpdates(predictor, torch.arange(predictor.layout.width))
    inputs = predictor.head_inputs(state, predictor.layout.as_units(corrections))
    first_output, units_now = head.first(inputs), predictor.probabilities(state.logits, corrections)
    actual, probabilities = head.label(first_output).double(), units_now[0].double()
    tried = (torch.zeros_like(units_now), torch.ones_like(units_now), units_now - REAL_DOUBT, units_now + REAL_DOUBT)
    absent, present, lower, higher = (head.terms(state, inputs, truth)[0] for truth in tried)

    def score(outputs: Tensor) -> Tensor:
        """The predicted class's logit above the mean of all classes, or the real label."""
        return outputs if schema.label.is_real else outputs[:, actual.argmax()] - outputs.mean(1)

    def outputs_with(*terms: Tensor) -> Tensor:
        return head.label(first_output + torch.cat(terms)).double()

    contributions, worth, actual_score = {}, {}, score(actual)
    for position, (concept, units) in enumerate(zip(schema.concepts, predictor.layout.units, strict=True)):
        own = probabilities[units]
        if concept.kind == "real":
            neutral, chances = outputs_with(absent[units]), own.new_tensor([0.5, 0.5])
            answers = outputs_with(lower[units], higher[units])
        elif concept.kind == "binary":
            neutral = answers = outputs_with(absent[units], present[units])
            chances = torch.cat([1 - own, own])
        else:
            neutral = answers = outputs_with(absent[units].sum(0) - absent[units] + present[units])
            chances = own
        contributions[concept.name] = (actual_score - score(neutral).mean()).item()
        if corrections[0, position].isnan():
            worth[concept.name] = concept.kind != "real", _information(answers, chances)
    ranked = dict(sorted(contributions.items(), key=lambda item: -abs(item[1])))
    return Explanation(ranked, max(worth, key=worth.__getitem__, default=None))


def _information(outputs: Tensor, chances: Tensor) -> float:
    """What the answer is expected to tell of the label: their mutual information, or a real label's variance."""
    if outputs.ndim == 1:
        return (chances @ (outputs - chances @ outputs).square()).item()
    given = outputs.softmax(1)
    return float(torch.special.entr(chances @ given).sum() - chances @ torch.special.entr(given).sum(1))
