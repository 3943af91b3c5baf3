"""Summarises an audit's tables: for all the data, for each annotator, and for each class and concept.

A parameter `rows` is some rows of either table of `AuditTables`. A parameter `given` names their column of answers,
which is "label" or "value".
"""

from collections.abc import Mapping
from typing import cast

import numpy as np
import pandas as pd

from cbm_core.errors import short_list
from cbm_core.events import Emit, Notice
from cbm_core.label_noise.agreement import Agreement, annotator_agreement
from cbm_core.label_noise.ranges import annotator_reliabilities, wilson_interval, wrong_count_range
from cbm_core.label_noise.spot_check import WrongTotal, certain_bounds, estimate_wrong_total
from cbm_jobs.label_noise.judging import AuditTables
from cbm_jobs.label_noise.results import AnnotatorSummary, ConceptNoiseSummary, NoiseSummary, UsualMistake
from cbm_jobs.label_noise.spot_checks import item_columns, reviewed_items

MOST_MISTAKES = 3  # that are named for each annotator
LEAST_LEAD_OVER_CHANCE = 0.02  # of the judge's mean recall


def has_classes(labels: pd.DataFrame) -> bool:
    """Return True if the table `labels` holds classes, and False if it holds real numbers."""
    return isinstance(labels["label"].dtype, pd.CategoricalDtype)


def summarise_noise(rows: pd.DataFrame, given: str) -> NoiseSummary:
    """Estimate how many of the answers in the column `given` of `rows` are wrong, with a range and related figures."""
    is_judged = _can_judge_any_part(rows, given)
    total = _wrong_total(rows, given, is_judged)
    disputed = rows[rows["suggested"] != rows[given]]
    if "concept" in rows:
        distinct_values = rows.groupby("concept", observed=True)[given].nunique().median()
    else:
        distinct_values = rows[given].nunique()
    return {
        "count": len(rows),
        "wrong": total.wrong,
        "low": total.low,
        "high": total.high,
        "reviewed": total.verdicts,
        "disputed": len(disputed),
        "right_suggestions": float(disputed["confidence"].sum()),
        "agreement": _agreement(rows[rows["is_vote"]], given),
        "is_judged": is_judged,
        "model_disagrees": int((~rows["agrees"]).sum()),
        # Between two values, a person's doubt looks just like the judge's, unless a second person reveals it.
        "is_lower_bound": not _has_second_opinions(rows) and bool(distinct_values <= 2),
    }


def summarise_concept_sample(rows: pd.DataFrame, count: int) -> NoiseSummary:
    """Return `summarise_noise` for `count` concept values, of which `rows` are all or a random sample."""
    summary = summarise_noise(rows, "value")
    if count == len(rows):
        return summary
    factor = count / len(rows)
    # The range widens by the sample's own error.
    lows, highs = wilson_interval(np.array([summary["low"], summary["high"]]) / len(rows), np.array(len(rows)))
    agreement = summary["agreement"]
    if agreement:
        agreement["items"] = round(factor * agreement["items"])
    return {
        **summary,
        "count": count,
        "sampled": len(rows),
        "wrong": factor * summary["wrong"],
        "low": float(np.floor(count * lows[0])),
        "high": float(np.ceil(count * highs[1])),
        "disputed": round(factor * summary["disputed"]),
        "right_suggestions": factor * summary["right_suggestions"],
        "model_disagrees": round(factor * summary["model_disagrees"]),
    }


def _wrong_total(rows: pd.DataFrame, given: str, is_judged: bool) -> WrongTotal:
    """Estimate the number of wrong answers from a person's review of the random sample, or else from the scores."""
    items = reviewed_items(rows, given)
    if items is not None and (total := estimate_wrong_total(items)):
        return total
    low, high = 0.0, float(len(rows))
    if is_judged:
        group = rows.groupby(["split", "group"], observed=True).ngroup().to_numpy()
        least_score, contradicted = (rows[name].to_numpy(np.float64) for name in ("least_score", "contradicted"))
        low, high = wrong_count_range(least_score, contradicted, group)
    if items is not None:
        low, high = np.clip([low, high], *certain_bounds(items))
    wrong = np.clip(rows["score"].to_numpy(np.float64).sum(), low, high)
    return WrongTotal(float(wrong), float(low), float(high), verdicts=0)


def _has_second_opinions(rows: pd.DataFrame) -> bool:
    """Return True if at least half of the votes are about an item that another person has answered too."""
    votes = rows[rows["is_vote"]]
    return bool(votes.duplicated(item_columns(rows), keep=False).mean() >= 0.5)


def _can_judge(rows: pd.DataFrame, given: str) -> bool:
    """Return True if annotators can be compared with each other, or the judge's mean recall is clearly above chance."""
    if _has_second_opinions(rows):
        return True
    recalls = rows.groupby(given, observed=True)["agrees"].agg(["mean", "size"])
    chance = 1 / len(recalls)
    standard_error = chance * np.sqrt((chance * (1 - chance) / recalls["size"]).sum())
    return bool(len(recalls) == 1 or recalls["mean"].mean() > chance + max(LEAST_LEAD_OVER_CHANCE, 2 * standard_error))


def _can_judge_any_part(rows: pd.DataFrame, given: str) -> bool:
    """Return True if `_can_judge` holds for at least one split, or for one concept in one split."""
    parts = rows.groupby(["split", "concept"] if "concept" in rows else "split", observed=True)
    return any(_can_judge(part, given) for _, part in parts)


def _agreement(votes: pd.DataFrame, given: str) -> Agreement | None:
    """Return the annotators' agreement. Several concepts together get no alpha, since chance differs between them."""
    has_concepts = "concept" in votes
    item = votes.groupby(item_columns(votes), observed=True).ngroup().to_numpy()
    value = votes.groupby([given, "concept"] if has_concepts else [given], observed=True).ngroup().to_numpy()
    agreement = annotator_agreement(item, value)
    if agreement and has_concepts and votes["concept"].nunique() > 1:
        agreement["alpha"] = None
    return agreement


def noise_by_concept(concepts: pd.DataFrame, counts: Mapping[str, int]) -> list[ConceptNoiseSummary]:
    """Summarise each concept in the table `concepts`, the most often wrong first. `counts` has its number of values."""

    def middle_of_range(summary: ConceptNoiseSummary) -> float:
        return (summary["low"] + summary["high"]) / 2 / summary["count"] if summary["is_judged"] else 0

    summaries: list[ConceptNoiseSummary] = [
        {"concept": name, **summarise_concept_sample(rows, counts[name])}
        for name, rows in concepts.groupby("concept", observed=True)
    ]
    return sorted(summaries, key=middle_of_range, reverse=True)


def doubted_classes(labels: pd.DataFrame) -> list[str]:
    """Return the classes for which over three quarters of the `labels` have another class suggested."""
    shares = (labels["suggested"] != labels["label"]).groupby(labels["label"], observed=True).mean()
    return list(shares[shares > 0.75].index)


def ranked_annotators(tables: AuditTables) -> list[AnnotatorSummary]:
    """Summarise each annotator's labels and concept values in `tables`. The most reliable annotator comes first."""
    labels = tables.labels
    parts = []
    if labels is not None:
        by_annotator = labels.groupby("annotator", observed=True)
        table = by_annotator.agg(rows=("score", "size"), mean_score=("score", "mean"))
        if has_classes(labels):
            table["model_agreement"] = by_annotator["agrees"].mean()
            table = table.join(_reliability_table(labels, "label").drop(columns="rows"))
            mistakes = _usual_mistakes(labels)
            table["confusions"] = [mistakes.get(name, []) for name in table.index]
        parts.append(table)
    has_findings = bool(tables.findings and tables.findings.concepts is not None)
    if tables.findings and has_findings:
        parts.append(_reliability_table(tables.findings.concepts, "value"))
    if tables.concepts is not None:
        parts.append(_reliability_table(tables.concepts, "value").add_prefix("concept_"))
    table = pd.concat(parts, axis=1)
    if table.empty:
        return []
    if labels is None and not has_findings:
        badness = -table["concept_reliability"]
    elif "reliability" in table:
        badness = -table["reliability"]
    else:
        badness = table["mean_score"]
    rows = table.loc[badness.sort_values(kind="stable").index].reset_index().to_dict("records")
    return [cast(AnnotatorSummary, {key: value for key, value in row.items() if not _is_nan(value)}) for row in rows]


def _is_nan(value: object) -> bool:
    return isinstance(value, float) and bool(np.isnan(value))


def _reliability_table(rows: pd.DataFrame, given: str) -> pd.DataFrame:
    """Return each annotator's number of votes as `rows`, and their `reliability` with its ends `low` and `high`."""
    votes = rows[rows["annotator"].notna() & rows["is_vote"]]
    by_annotator = votes.groupby("annotator", observed=True)
    table = by_annotator.agg(rows=("score", "size"))
    if len(votes):
        score, contradicted = (votes[name].to_numpy(np.float64) for name in ("score", "contradicted"))
        annotator = by_annotator.ngroup().to_numpy()
        table["reliability"], table["low"], table["high"] = annotator_reliabilities(annotator, score, contradicted)
    if not _can_judge_any_part(rows, given):
        table["low"], table["high"] = 0.0, 1.0
    return table


def _usual_mistakes(labels: pd.DataFrame) -> dict[str, list[UsualMistake]]:
    """Return, for each annotator, the classes that they gave in error most often, and at least twice."""
    disputed = labels[labels["suggested"] != labels["label"]]
    counts = disputed.groupby(["annotator", "label", "suggested"], observed=True).size().rename("rows").reset_index()
    counts["total"] = counts.groupby(["annotator", "label"], observed=True)["rows"].transform("sum")
    # For each annotator and given class, keep the class that is suggested most often.
    counts = counts.sort_values("rows", ascending=False, kind="stable").drop_duplicates(["annotator", "label"])
    counts = counts[counts["total"] > 1].sort_values("total", ascending=False, kind="stable")
    mistakes: dict[str, list[UsualMistake]] = {}
    for annotator, given, suggested, rows, total in counts.to_numpy():
        mistake: UsualMistake = {"truth": None, "given": given, "rows": total}
        if 2 * rows > total:
            mistake = {"truth": suggested, "given": given, "rows": rows}
        mistakes.setdefault(annotator, []).append(mistake)
    return {annotator: ranked[:MOST_MISTAKES] for annotator, ranked in mistakes.items()}


def warn_of_weak_judge(tables: AuditTables, emit: Emit) -> None:
    """Warn through `emit` if the judge of `tables` is not better than chance, or disputes most labels of a class."""
    if tables.findings and (values := tables.findings.concepts) is not None:
        by_finding = values.groupby("concept", observed=True)
        if names := [name for name, rows in by_finding if not _can_judge(rows, "value")]:
            text = (
                f"The judge hardly ever calls these findings present, or is no better than chance: {short_list(names)}."
            )
            emit(Notice(f"{text} Their values are ranked, but how many are wrong is unknown.", warning=True))
    labels = tables.labels
    if labels is None or not has_classes(labels):
        return
    if splits := [name for name, rows in labels.groupby("split", observed=True) if not _can_judge(rows, "label")]:
        text = (
            f"On {' and '.join(splits)}, the model is not clearly better than chance, so it is a poor judge. "
            "Its scores there mean little. More images, or a better backbone, would help."
        )
        emit(Notice(text, warning=True))
    if names := doubted_classes(labels):
        text = (
            f"In {len(names):,} of the classes, over three quarters of the labels are disputed: "
            f"{short_list(names, 4)}. They may be mistakes, or rare classes that the model cannot see. Look at some."
        )
        emit(Notice(text, warning=True))
