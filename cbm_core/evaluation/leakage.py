"""Tests whether a bottleneck's prediction rests on its concepts, or on other information that leaks through them."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from cbm_core.evaluation.metrics import label_metrics, label_scores_per_row
from cbm_core.events import Emit, ignore_event
from cbm_core.models.bottleneck import Correctable
from cbm_core.models.heads import LabelHead
from cbm_core.models.label_kinds import prior_logits
from cbm_core.models.method import EncodedRows
from cbm_core.models.solving import Examples, solve_label_head
from cbm_core.schema import Label
from cbm_core.storage.saved_steps import SavedSteps

LEAST_SKILL = 0.05  # below this, the model is hardly better than a fixed guess
FOLLOWS_FOR_YES = 0.9
FOLLOWS_FOR_PARTLY = 0.5
KEPT_FOR_YES = 0.75  # well below 1, because rounding also discards a model's honest doubt
ROWS_AT_ONCE = 1024


def measure_leakage(
    predictor: Correctable,
    train: EncodedRows,
    val: EncodedRows | None,
    scored: EncodedRows,
    seed: int,
    emit: Emit = ignore_event,
) -> dict[str, Any]:
    """Score the label head on predicted, rounded, true and swapped concepts, and compare it with new heads.

    Args:
        predictor: A model with a bottleneck, on the CPU.
        train: The rows that the new heads are fitted on.
        val: The rows that choose their penalty, if there are any.
        scored: The rows that every figure is measured on.
        seed: The seed for the swap and for the random concepts.
        emit: Receives the progress of the new heads.

    Returns:
        The keys of `cbm_jobs.leakage`'s result, except for `sentence`. Each figure is an accuracy, an AUC or an RMSE.
    """
    label = predictor.head.label
    layout = predictor.layout
    generator = torch.Generator().manual_seed(seed)
    other_row = torch.randperm(len(scored.label), generator=generator)
    with torch.no_grad():
        states = [predictor.concepts(features) for features in scored.features.split(ROWS_AT_ONCE)]

        def score_with(corrections: Tensor, target: Tensor) -> float:
            parts = zip(states, corrections.split(ROWS_AT_ONCE), strict=True)
            return _main_score(label, (predictor.label(state, part) for state, part in parts), target)

        rounded = layout.likeliest(torch.cat([state.logits for state in states]))
        true = _fill_unknown(scored.concepts, rounded)
        figures = {
            "as_predicted": score_with(torch.full_like(true, torch.nan), scored.label),
            "rounded": score_with(rounded, scored.label),
            "true": score_with(true, scored.label),
            "swapped": score_with(true[other_row], scored.label[other_row]),
        }

    splits = [rows for rows in (train, val, scored) if rows]
    mean_units = layout.probabilities(layout.prior_logits(train.concepts)[None])
    true_units = [_fill_unknown(layout.as_units(rows.concepts), mean_units) for rows in splits]
    projection = torch.randn(train.features.shape[1], layout.width, generator=generator)
    figures["new_head_on_true"] = _score_new_head(label, true_units, splits, emit)
    figures["new_head_on_random"] = _score_new_head(
        label, [rows.features @ projection for rows in splits], splits, emit
    )
    guess = train.label.mean() if label.is_real else prior_logits(label, train.label)
    figures["chance"] = _main_score(
        label, guess.expand(len(scored.label), *guess.shape).split(ROWS_AT_ONCE), scored.label
    )
    return {
        "metric": label.main_score,
        "units": layout.width,
        "figures": figures,
        **leakage_verdict(figures, label.is_real),
    }


def _fill_unknown(values: Tensor, fallback: Tensor) -> Tensor:
    """Return `values` with each NaN replaced from `fallback`."""
    return values.where(~values.isnan(), fallback)


def _main_score(label: Label, outputs: Iterable[Tensor], target: Tensor) -> float:
    """Return the RMSE, the accuracy or the findings' mean AUC. Each of `outputs` is for ROWS_AT_ONCE rows."""
    parts = [label_scores_per_row(*pair) for pair in zip(outputs, target.split(ROWS_AT_ONCE), strict=True)]
    rows = {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
    return label_metrics(rows)[label.main_score]


def _score_new_head(label: Label, inputs: list[Tensor], splits: list[EncodedRows], emit: Emit) -> float:
    """Fit a linear head on the first split's `inputs`, and score it on the last's. Any split between them is val."""
    train, *val, scored = (Examples(x, rows.label) for x, rows in zip(inputs, splits, strict=True))
    head = LabelHead(train.inputs.shape[1], label)
    for parameter in head.parameters():
        parameter.detach().zero_()
    solve_label_head(head, train, val[0] if val else None, SavedSteps(emit=emit))
    return _main_score(label, (head(part).detach() for part in scored.inputs.split(ROWS_AT_ONCE)), scored.target)


def leakage_verdict(figures: dict[str, float], is_real: bool) -> dict[str, Any]:
    """Decide from the figures whether the prediction rests on the concepts: yes, partly or no.

    A figure's skill is its share of the way from `chance` to no error. `follows` is the skill with swapped concepts,
    over the skill that the concepts allow. `kept` is the skill with rounded concepts, over the model's. The verdict is
    no if `follows` is under 0.5, or the model's skill is under 0.05. It is yes if `follows` is at least 0.9 and `kept`
    at least 0.75.

    Args:
        figures: The figures that `measure_leakage` computes.
        is_real: True if they are RMSEs, and False if they are accuracies or AUCs.

    Returns:
        The `verdict` and the `reason` against a yes. Unless the model has no skill, also `follows`, `kept`, and
        `random`, which is the skill of a head on random concepts over the model's.
    """
    chance = figures["chance"]

    def skill(name: str) -> float:
        if is_real:
            return 1 - (figures[name] / (chance or 1)) ** 2
        return (figures[name] - chance) / (1 - chance or 1)

    model_skill = skill("as_predicted")
    if model_skill < LEAST_SKILL:
        return {"verdict": "no", "reason": "no_skill"}
    # A model that beats the true concepts knows more than they say, so a swap must reach at least the model's skill.
    follows = skill("swapped") / max(skill("new_head_on_true"), model_skill)
    kept = skill("rounded") / model_skill
    decision: dict[str, str | None]
    if follows >= FOLLOWS_FOR_YES and kept >= KEPT_FOR_YES:
        decision = {"verdict": "yes", "reason": None}
    elif follows < FOLLOWS_FOR_PARTLY:
        decision = {"verdict": "no", "reason": "swap"}
    else:
        decision = {"verdict": "partly", "reason": "swap" if follows < FOLLOWS_FOR_YES else "rounding"}
    return {**decision, "follows": follows, "kept": kept, "random": skill("new_head_on_random") / model_skill}
