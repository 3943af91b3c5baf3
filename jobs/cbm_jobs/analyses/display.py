"""Shows the results of `evaluate`, `leakage` and `probe` as tables."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from cbm_core.errors import short_list
from cbm_core.evaluation.recitation import WORST_FIRST, ConceptSight
from cbm_core.evaluation.slices import SliceScore
from cbm_jobs.analyses.results import ConfusionMatrices, EvaluationResult, LeakageResult, ProbeResult
from cbm_jobs.common.tables import print_metrics, print_rows, print_table

MOST_RECALLS = 40
MOST_SLICES = 20
LEAKAGE_FIGURES = {
    "as_predicted": "the model as it is",
    "rounded": "its concepts rounded to their likeliest values",
    "true": "the true concepts",
    "swapped": "another image's true concepts, scored on that image's label",
    "new_head_on_true": "a new linear head on the true concepts",
    "new_head_on_random": "a new linear head on as many random concepts",
    "chance": "always the same guess",
}


def print_evaluation(result: EvaluationResult, split: str) -> None:
    """Print the metrics of `result` on `split`, after any recalls and scores of single concepts that it has."""
    metrics: dict[str, Any] = {
        name: value for name, value in result.items() if name not in ("per_class", "findings", "concepts", "by")
    }
    if "per_class" in result:
        _print_recalls(result["per_class"])
    print_metrics("concept", result.get("concepts", {}))
    print_rows([{"finding": name, **scores} for name, scores in result.get("findings", {}).items()])
    for column, entries in result.get("by", {}).items():
        _print_slices(column, entries, "rmse" if "rmse" in result else "accuracy")
    print_metrics("split", {split: metrics})
    if "concepts" in result and "concept_f1" in result:
        print("macro_f1 is the mean F1 of a concept's values. f1 is the same, but of a binary concept's yes alone.")


def _print_slices(column: str, entries: list[SliceScore], metric: str) -> None:
    """Print the `metric` of each value of a `column` of metadata, with its interval. `entries` has the worst first."""
    rows = []
    for entry in entries[:MOST_SLICES]:
        interval = "" if entry["low"] is None else f"{entry['low']:.3f} to {entry['high']:.3f}"
        rows.append([entry["value"], f"{entry['count']:,}", f"{entry['score']:.4f}", interval])
    print_table([column, "count", metric, "95% interval"], rows)
    if len(entries) > MOST_SLICES:
        print(f"and {len(entries) - MOST_SLICES:,} better ones, which --json gives")


def _print_recalls(matrices: ConfusionMatrices) -> None:
    """Print the recall of each concept value and of each class, the lowest first."""

    def recall_cells(value: str, counts: Mapping[str, Any]) -> dict[str, Any]:
        mistakes = (f"{name} ({count:,})" for name, count in counts["predicted"].items() if name != value)
        return {"count": counts["count"], "recall": counts["recall"], "taken for": short_list(mistakes, 3)}

    of_concepts = [
        {"concept": concept, "value": value, **recall_cells(value, counts)}
        for concept, matrix in matrices["concepts"].items()
        for value, counts in matrix.items()
    ]
    of_label = [{"class": name, **recall_cells(name, counts)} for name, counts in matrices["label"].items()]
    for rows in (of_concepts, of_label):
        print_rows(sorted(rows, key=lambda row: row["recall"])[:MOST_RECALLS])
        if len(rows) > MOST_RECALLS:
            print(f"and {len(rows) - MOST_RECALLS:,} more with a higher recall, which --json gives")


def leakage_table(result: LeakageResult) -> list[dict[str, Any]]:
    """Return a row for each figure of `result`, which says in words what was measured."""
    return [{"with": LEAKAGE_FIGURES[name], result["metric"]: value} for name, value in result["figures"].items()]


def print_leakage(result: LeakageResult) -> None:
    """Print the figures of `result`, each concept's verdict, and then the model's."""
    print_rows(leakage_table(result))
    _print_sights(result["concepts"])
    print(f"\n{result['sentence']}")


def _print_sights(sights: list[ConceptSight]) -> None:
    """Print a row for each concept that has a verdict, the worst first, and a line for each reason to have none."""
    columns = {"auc": "AUC", "unseen_auc": "AUC on unseen classes"}
    if any(sight["part"] for sight in sights):
        columns["lost_when_covered"] = "share lost if covered"
    rows = []
    unjudged = defaultdict(list)
    for sight in sorted(sights, key=lambda sight: WORST_FIRST.index(sight["verdict"])):
        if sight["verdict"] == "cannot tell":
            unjudged[sight["reason"]].append(sight["concept"])
        else:
            figures = ["" if (figure := sight.get(key)) is None else f"{figure:.2f}" for key in columns]
            rows.append([sight["concept"], sight["verdict"], *figures, sight["reason"]])
    if rows:
        print_table(["concept", "verdict", *columns.values(), "why"], rows)
    for reason, names in unjudged.items():
        print(f"\nCannot tell, since {reason}: {short_list(names, 5)}.")


def probe_table(result: ProbeResult) -> list[dict[str, Any]]:
    """Return a row for each layer of `result`, with its width and its concept metrics on the split that is shown."""
    return [{"layer": layer["layer"], "width": layer["width"], **layer[result["split"]]} for layer in result["layers"]]


def print_probes(result: ProbeResult) -> None:
    """Print the scores of each layer of `result`, and name the best layer."""
    print_rows(probe_table(result))
    best = f" The best layer on val is {result['best']}." if result["best"] else ""
    print(f"\nScored on {result['split']}.{best}")
