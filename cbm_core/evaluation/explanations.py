"""Why a bottleneck gave its prediction for one image, found by trying each value of each concept.

A concept's contribution is the prediction's score, less its mean score over that concept's values. For a linear head
this is the weight times the input's distance from its midpoint. The report's script does the same sums.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from cbm_core.models.bottleneck import ConceptState, Correctable
from cbm_core.schema import Schema

REAL_DOUBT = 0.5  # in standard deviations, either way: a real concept comes with no uncertainty of its own


class Explanation(NamedTuple):
    contributions: dict[str, float]  # the largest in size first
    check_next: str | None


@torch.no_grad()
def explain(predictor: Correctable, schema: Schema, state: ConceptState, corrections: Tensor) -> Explanation:
    """`state` and `corrections` have one row."""
    actual = predictor.label(state, corrections).double()
    probabilities = predictor.probabilities(state.logits, corrections)[0].double()

    def score(outputs: Tensor) -> Tensor:
        """The predicted class's logit above the mean of all classes, or the real label."""
        return outputs if schema.label.is_real else outputs[:, actual.argmax()] - outputs.mean(1)

    def outputs_with(position: int, values: list[float]) -> Tensor:
        tried = corrections.repeat(len(values), 1)
        tried[:, position] = torch.tensor(values)
        rows = ConceptState(*(None if x is None else x.expand(len(values), *x.shape[1:]) for x in state))  # type: ignore[arg-type]
        return predictor.label(rows, tried).double()

    contributions, worth = {}, {}
    for position, (concept, units) in enumerate(zip(schema.concepts, predictor.layout.units, strict=True)):
        own = probabilities[units]
        if concept.kind == "real":
            neutral, chances = outputs_with(position, [0.0]), own.new_tensor([0.5, 0.5])
            answers = outputs_with(position, [own.item() - REAL_DOUBT, own.item() + REAL_DOUBT])
        else:
            chances = own if concept.categories else torch.cat([1 - own, own])
            neutral = answers = outputs_with(position, list(map(float, range(len(chances)))))
        contributions[concept.name] = (score(actual) - score(neutral).mean()).item()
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
