"""Whether a bottleneck's prediction rests on its concepts, or on other information that passes through them."""

from typing import Any, Literal

import torch
from torch import Tensor

from cbm_core.evaluation.metrics import label_metrics, label_scores
from cbm_core.models.bottleneck import ConceptState, Correctable
from cbm_core.models.heads import LabelHead
from cbm_core.models.method import Encoded
from cbm_core.models.solving import Examples, solve_label_head
from cbm_core.schema import Label

Verdict = Literal["yes", "partly", "no"]
NEARLY_ALL, HALF = 0.9, 0.5  # of the way from chance to a score
MOST = 0.75  # of the skill must outlast rounding, which also discards a model's honest doubt
LEAST_SKILL = 0.05
ROWS_AT_ONCE = 1024


def measure_leakage(
    predictor: Correctable, train: Encoded, val: Encoded | None, scored: Encoded, seed: int
) -> dict[str, Any]:
    """Each figure is an accuracy or an RMSE on `scored`. Heads are fitted on train, with a penalty chosen on val."""
    label, layout, generator = predictor.head.label, predictor.layout, torch.Generator().manual_seed(seed)
    other = torch.randperm(len(scored.label), generator=generator)
    with torch.no_grad():
        states = [predictor.concepts(part) for part in scored.features.split(ROWS_AT_ONCE)]
        rounded = layout.likeliest(torch.cat([state.logits for state in states]))
        true = scored.concepts.where(~scored.concepts.isnan(), rounded)
        figures = {
            "as_predicted": _score(label, _outputs(predictor, states, torch.full_like(true, torch.nan)), scored.label),
            "rounded": _score(label, _outputs(predictor, states, rounded), scored.label),
            "true": _score(label, _outputs(predictor, states, true), scored.label),
            "swapped": _score(label, _outputs(predictor, states, true[other]), scored.label[other]),
        }
    usual = layout.probabilities(layout.prior_logits(train.concepts)[None])
    projection = torch.randn(train.features.shape[1], layout.width, generator=generator)
    splits = [rows for rows in (train, val, scored) if rows]
    true_units = [own.where(~own.isnan(), usual) for own in (layout.as_units(rows.concepts) for rows in splits)]
    figures["new_head_on_true"] = _new_head(label, true_units, splits)
    figures["new_head_on_random"] = _new_head(label, [rows.features @ projection for rows in splits], splits)
    guess = train.label.mean() if label.is_real else train.label.bincount(minlength=len(label.classes)).float()
    figures["chance"] = _score(label, guess.expand(len(scored.label), *guess.shape), scored.label)
    return {
        "metric": "rmse" if label.is_real else "accuracy",
        "units": layout.width,
        "figures": figures,
        **judge(figures, label.is_real),
    }


def _outputs(predictor: Correctable, states: list[ConceptState], codes: Tensor) -> Tensor:
    return torch.cat(
        [predictor.label(state, own) for state, own in zip(states, codes.split(ROWS_AT_ONCE), strict=True)]
    )


def _score(label: Label, output: Tensor, target: Tensor) -> float:
    return label_metrics(label_scores(output, target))["rmse" if label.is_real else "accuracy"]


def _new_head(label: Label, inputs: list[Tensor], splits: list[Encoded]) -> float:
    train, *val, scored = (Examples(own, rows.label) for own, rows in zip(inputs, splits, strict=True))
    head = LabelHead(train.inputs.shape[1], label)
    for parameter in head.parameters():
        parameter.detach().zero_()
    solve_label_head(head, train, val[0] if val else None)
    return _score(label, head(scored.inputs).detach(), scored.target)


def judge(figures: dict[str, float], is_real: bool) -> dict[str, Any]:
    """`follows` is how much of what the concepts allow a swap achieves. `kept` is the skill left after rounding."""
    chance = figures["chance"]
    skill = {
        name: 1 - (value / (chance or 1)) ** 2 if is_real else (value - chance) / (1 - chance or 1)
        for name, value in figures.items()
    }
    if skill["as_predicted"] < LEAST_SKILL:
        return {"verdict": "no", "reason": "no_skill"}
    # A model that beats the true concepts knows more than they say, so its own skill is the least to ask of a swap.
    follows = skill["swapped"] / max(skill["new_head_on_true"], skill["as_predicted"])
    kept = skill["rounded"] / skill["as_predicted"]
    verdict: Verdict = "no" if follows < HALF else "yes" if follows >= NEARLY_ALL and kept >= MOST else "partly"
    reason = None if verdict == "yes" else "swap" if follows < NEARLY_ALL else "rounding"
    return {
        "verdict": verdict,
        "reason": reason,
        "follows": follows,
        "kept": kept,
        "random": skill["new_head_on_random"] / skill["as_predicted"],
    }
