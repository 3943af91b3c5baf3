"""The comparison of groups of runs: one document, and its forms for people and for spreadsheets."""

from collections.abc import Mapping, Sequence
from typing import Any

from cbm_core.config import BUILT_IN_METRICS
from cbm_core.errors import some
from cbm_core.evaluation.metrics import cost
from cbm_jobs.common.tables import as_markdown, as_text_table, with_spreads
from cbm_jobs.comparisons.groups import DATA, Group, differing_keys
from cbm_jobs.comparisons.intervals import Difference
from cbm_jobs.comparisons.pairing import Pairing
from cbm_jobs.comparisons.seed_statistics import spread

Comparison = Mapping[str, Any]
SHOWN = ("accuracy", "rmse", "nll", "concept_error", "concept_rmse")


def comparison(
    groups: Sequence[Group], split: str, baseline: Group | None, shown: Sequence[Group] | None = None
) -> dict[str, Any]:
    """Each group's means on a split, and its differences from the baseline.

    With `shown`, only those groups get a row. The others still count as comparisons, since they had their chance.
    """
    pairing, rivals = Pairing(split), [group for group in groups if group is not baseline]
    found = pairing.differences([(group, baseline) for group in rivals]) if baseline else []
    differences = {id(group): each for group, each in zip(rivals, found, strict=False)}
    shown, rows = groups if shown is None else shown, []
    for group in sorted(shown, key=lambda group: group is not baseline):
        rows.append(
            {
                "name": group.label,
                "recipe": group.recipe,
                "chosen": group.chosen,
                "seeds": sorted(group.runs),
                "runs": [str(run.path) for _, run in sorted(group.runs.items())],
                "metrics": {name: spread(values.values()) for name, values in group.metrics(split).items()},
                "difference": differences.get(id(group), {}),
            }
        )
    notes = _notes(shown, split, baseline, comparisons=sum(map(bool, found)))
    if bounded := [group.label for group in shown if group.label in pairing.bounded]:
        notes.append(
            f"The runs of {some(bounded, 4)} cannot be paired with the baseline's image by image, so their intervals "
            "are the widest that the means allow. That takes a scores.json of the same images in each run."
        )
    return {"split": split, "baseline": baseline and baseline.label, "rows": rows, "notes": notes}


def shown_metrics(result: Comparison) -> list[str]:
    measured = dict.fromkeys(name for row in result["rows"] for name in row["metrics"])
    return [name for name in SHOWN if name in measured] + [name for name in measured if name not in BUILT_IN_METRICS]


def flat_rows(result: Comparison) -> list[dict[str, Any]]:
    """Every number in a cell of its own."""
    rows = []
    for row in result["rows"]:
        cells = {"name": row["name"], "recipe": row["recipe"], "chosen": row["chosen"], "seeds": len(row["seeds"])}
        for name, values in row["metrics"].items():
            cells |= {name: values["mean"], f"{name}_std": values["std"]}
        for name, values in row["difference"].items():
            cells |= {f"{name}_difference{'' if k == 'mean' else '_' + k}": v for k, v in values.items()}
        rows.append(cells)
    return rows


def readable_rows(result: Comparison) -> list[dict[str, Any]]:
    names, rows = shown_metrics(result), []
    for row in result["rows"]:
        cells = {result["split"]: row["name"] + " *" * row["chosen"], "seeds": len(row["seeds"])}
        for name in names:
            values = row["metrics"].get(name, {})
            cells |= {name: values.get("mean"), f"{name}_std": values.get("std")}
        if paired := [name for name in names if name in row["difference"]][:2]:
            cells |= {f"Δ {name}": _interval(row["difference"][name]) for name in paired}
            cells["verdict"] = verdict_on(paired[0], row["difference"][paired[0]])
        rows.append(cells)
    return with_spreads(rows)


def markdown(result: Comparison) -> str:
    return "\n".join([as_markdown(readable_rows(result)), *(f"{note}\n" for note in result["notes"])]).rstrip() + "\n"


def description(result: Comparison, opening: str = "") -> str:
    """For MLflow, whose own tables have no space between cells. The chosen rows come first."""
    rows = readable_rows({**result, "rows": sorted(result["rows"], key=lambda row: not row["chosen"])})
    return "\n\n".join(filter(None, [opening, f"```\n{as_text_table(rows)}```", *result["notes"]])) + "\n"


def _interval(difference: Difference) -> str:
    ends = "" if difference["low"] is None else f" ({difference['low']:+.3f} to {difference['high']:+.3f})"
    return f"{difference['mean']:+.3f}{ends}"


def verdict_on(metric: str, difference: Difference) -> str:
    """`better` or `worse` if the interval excludes zero."""
    if difference["low"] is None or difference["high"] is None:
        return "needs 2 seeds" if difference["pairs"] == 1 else "unclear"
    best, worst = sorted([cost(metric, difference["low"]), cost(metric, difference["high"])])
    return "better" if worst < 0 else "worse" if best > 0 else "unclear"


def _notes(groups: Sequence[Group], split: str, baseline: Group | None, comparisons: int) -> list[str]:
    notes = []
    if any(len(group.runs) > 1 for group in groups):
        notes.append(f"Each figure is the mean ± standard deviation over seeds, on the {split} split.")
    if any(group.chosen for group in groups):
        notes.append("A star marks what its sweep chose on val.")
    first = baseline or groups[0]
    if unlike := [group.label for group in groups if not group.is_scored_like(first, split)]:
        notes.append(f"There is no Δ for {some(unlike, 4)}, whose {split} rows differ from {first.label}'s.")
    elif len({group.settings[DATA] for group in groups}) > 1:
        notes.append(f"The data sets differ, but have the same {split} rows.")
    if baseline is None or len(groups) == 1:
        return notes
    together = f", and holds for all {comparisons:,} comparisons together" if comparisons > 1 else ""
    notes.append(
        f"Δ is the difference from {baseline.label}. "
        f"Its 95% confidence interval covers the seeds and the choice of {split} images{together}."
    )
    if apart := [group.label for group in groups if group.runs.keys().isdisjoint(baseline.runs)]:
        notes.append(f"With no seed in common with the baseline, there is no Δ for {some(apart, 4)}.")
    if uneven := [g.label for g in groups if g.runs.keys() != baseline.runs.keys() and g.label not in apart]:
        notes.append(f"Only the seeds that the baseline has too count towards the Δ of {some(uneven, 4)}.")
    others = [group for group in groups if group.recipe != baseline.recipe]
    unequal = [key for key in differing_keys([baseline, *others]) if not key.startswith("plugin.method.")]
    if keys := [key for key in unequal if key.partition(".")[0] not in ("method", "privileged", "data")]:
        notes.append(f"Beyond the method, rows differ from the baseline in {some(keys)}.")
    return notes
