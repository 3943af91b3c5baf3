"""What an audit's tables say as a whole: of the data, of each annotator, and of each class and concept."""

from typing import Any

import numpy as np
import pandas as pd

from cbm_core.errors import some
from cbm_core.events import Emit, Notice
from cbm_core.label_noise.agreement import Agreement, agreement
from cbm_core.label_noise.ranges import reliabilities, wrong_range
from cbm_core.label_noise.spot_check import certain_limits, checked_total
from cbm_jobs.label_noise.judging import Tables
from cbm_jobs.label_noise.spot_checks import reviewed_items

Rows = list[dict[str, Any]]
MOST_CONFUSIONS = 3
WEAK = 0.02


def has_classes(labels: pd.DataFrame | None) -> bool:
    return labels is not None and isinstance(labels["label"].dtype, pd.CategoricalDtype)


def _has_second_opinions(rows: pd.DataFrame) -> bool:
    """True if most answers have another person's beside them."""
    voices = rows[rows["is_voice"]]
    return bool(voices.duplicated(["image", "concept"] if "concept" in rows else "image", keep=False).mean() >= 0.5)


def is_judged(rows: pd.DataFrame, given: str) -> bool:
    """Whether people can be held against each other, or the judge's mean recall is clearly above chance."""
    if _has_second_opinions(rows):
        return True
    recalls = rows.groupby(given, observed=True)["agrees"].agg(["mean", "size"])
    chance = 1 / len(recalls)
    error = chance * np.sqrt((chance * (1 - chance) / recalls["size"]).sum())
    return bool(len(recalls) == 1 or recalls["mean"].mean() > chance + max(WEAK, 2 * error))


def _any_is_judged(rows: pd.DataFrame, given: str) -> bool:
    parts = rows.groupby(["split", "concept"] if "concept" in rows else "split", observed=True)
    return any(is_judged(own, given) for _, own in parts)


def size_of_the_problem(rows: pd.DataFrame, given: str) -> dict[str, Any]:
    """How many of these answers are wrong. `given` names the answers' column.

    `low` and `high` are the range, and `wrong` an estimate within it. `reviewed` counts the verdicts on the random
    sample that they rest on. If it is 0, `wrong` is the sum of the scores, and only the range should be trusted.
    """
    disputed = rows[rows["suggested"] != rows[given]]
    values = rows.groupby("concept", observed=True)[given].nunique() if "concept" in rows else rows[given].nunique()
    return {
        "count": len(rows),
        **_total(rows, given),
        "disputed": len(disputed),
        "right_suggestions": float(disputed["confidence"].sum()),
        "agreement": _agreement(rows[rows["is_voice"]], given),
        "is_judged": _any_is_judged(rows, given),
        "model_disagrees": int((~rows["agrees"]).sum()),
        # Between two values, a person's doubt looks just like the judge's own, unless a second person shows it.
        "is_lower_bound": not _has_second_opinions(rows) and bool(np.median(values) <= 2),
    }


def _total(rows: pd.DataFrame, given: str) -> dict[str, Any]:
    items = reviewed_items(rows, given)
    if items is not None and (checked := checked_total(items)):
        return {"wrong": checked.wrong, "low": checked.low, "high": checked.high, "reviewed": checked.verdicts}
    score, least_score, contradicted = (
        rows[name].to_numpy(np.float64) for name in ("score", "least_score", "contradicted")
    )
    group = rows.groupby(["split", "group"], observed=True).ngroup().to_numpy()
    low, high = wrong_range(least_score, contradicted, group)
    if not _any_is_judged(rows, given):
        low, high = 0, len(rows)
    if items is not None:
        fewest, most = certain_limits(items)
        low, high = np.clip([low, high], fewest, most)
    return {"wrong": float(np.clip(score.sum(), low, high)), "low": float(low), "high": float(high), "reviewed": 0}


def _agreement(rows: pd.DataFrame, given: str) -> Agreement | None:
    """Chance differs from concept to concept, so several have no one alpha."""
    of = ["concept"] * ("concept" in rows)
    item, value = (rows.groupby([name, *of], observed=True).ngroup().to_numpy() for name in ("image", given))
    found = agreement(item, value)
    return {**found, "alpha": None} if found and of and rows["concept"].nunique() > 1 else found


def by_concept(concepts: pd.DataFrame) -> Rows:
    """Those with the largest share of wrong values first, by the middle of their range."""
    found = [
        {"concept": name, **size_of_the_problem(own, "value")}
        for name, own in concepts.groupby("concept", observed=True)
    ]
    return sorted(found, key=lambda size: -(size["low"] + size["high"]) / size["count"] * size["is_judged"])


def doubted_classes(labels: pd.DataFrame) -> list[str]:
    """Those for most of whose labels another is suggested."""
    shares = (labels["suggested"] != labels["label"]).groupby(labels["label"], observed=True).mean()
    return list(shares[shares > 0.75].index)


def ranked_annotators(tables: Tables) -> Rows:
    """The most reliable first."""
    parts = []
    if (labels := tables.labels) is not None:
        table = labels.groupby("annotator", observed=True).agg(rows=("score", "size"), mean_score=("score", "mean"))
        if has_classes(labels):
            table["model_agreement"] = labels.groupby("annotator", observed=True)["agrees"].mean()
            table = table.join(_reliability(labels).drop(columns="rows"))
            confusions = _confusions(labels)
            table["confusions"] = [confusions.get(name, []) for name in table.index]
        parts.append(table)
    if tables.concepts is not None:
        parts.append(_reliability(tables.concepts).add_prefix("concept_"))
    if (table := pd.concat(parts, axis=1)).empty:
        return []
    key = -table["concept_reliability"] if labels is None else -table.get("reliability", -table["mean_score"])
    ranked: Rows = table.loc[key.sort_values(kind="stable").index].reset_index().to_dict("records")
    return [{name: own for name, own in row.items() if own == own} for row in ranked]  # NaN is left out


def _reliability(rows: pd.DataFrame) -> pd.DataFrame:
    named = rows[rows["annotator"].notna() & rows["is_voice"]]
    by_name = named.groupby("annotator", observed=True)
    table = by_name.agg(rows=("score", "size"))
    if len(named):
        figures = (named[name].to_numpy(np.float64) for name in ("score", "contradicted"))
        table["reliability"], table["low"], table["high"] = reliabilities(by_name.ngroup().to_numpy(), *figures)
    if not _any_is_judged(rows, "value" if "concept" in rows else "label"):
        table["low"], table["high"] = 0.0, 1.0
    return table


def _confusions(labels: pd.DataFrame) -> dict[str, Rows]:
    """What each gave at least twice in error. `truth` is None if no one class was mostly the one suggested."""
    disputed = labels[labels["suggested"] != labels["label"]]
    counts = disputed.groupby(["annotator", "label", "suggested"], observed=True).size().rename("rows").reset_index()
    counts["all"] = counts.groupby(["annotator", "label"], observed=True)["rows"].transform("sum")
    first = counts.sort_values("rows", ascending=False, kind="stable").drop_duplicates(["annotator", "label"])
    found: dict[str, Rows] = {}
    for who, given, truth, rows, total in (
        first[first["all"] > 1].sort_values("all", ascending=False, kind="stable").to_numpy()
    ):
        one = {"truth": truth, "given": given, "rows": rows} if 2 * rows > total else None
        found.setdefault(who, []).append(one or {"truth": None, "given": given, "rows": total})
    return {who: own[:MOST_CONFUSIONS] for who, own in found.items()}


def warn_of_doubts(tables: Tables, emit: Emit) -> None:
    if (labels := tables.labels) is None or not has_classes(labels):
        return
    if splits := [name for name, own in labels.groupby("split", observed=True) if not is_judged(own, "label")]:
        text = f"On {' and '.join(splits)}, the model is not clearly better than chance, so it is a poor judge."
        emit(Notice(f"{text} Its scores there mean little. More images, or a better backbone, would help.", True))
    if names := doubted_classes(labels):
        text = f"In {len(names):,} of the classes, over three quarters of the labels are disputed: {some(names, 4)}."
        emit(Notice(f"{text} They may be mistakes, or rare classes that the model cannot see. Look at some.", True))
