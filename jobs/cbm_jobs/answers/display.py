"""Prints the result of `cbm intervene`."""

from collections.abc import Mapping
from typing import Any

from cbm_core.errors import short_list
from cbm_jobs.common.tables import print_rows

ROUTES = {"classes": "go around the bottleneck, straight to the classes", "concepts": "move the concepts"}


def print_interventions(result: Mapping[str, Any]) -> None:
    """Print the curves in a `result` of `intervene` side by side, then the answer model and the figures on stopping."""
    rows = []
    for count, points in enumerate(zip(*result["curves"].values(), strict=True)):
        point_by_use = dict(zip(result["curves"], points, strict=True))
        metrics = [name for name in points[0] if name != "groups"]
        columns = {f"{use} {metric}": point[metric] for metric in metrics for use, point in point_by_use.items()}
        rows.append({"groups": count, **columns})
    for row, group in zip(rows[1:], result.get("order", ()), strict=False):
        row["corrected"] = group
    print_rows(rows)
    if settings := result.get("answer_model"):
        print(f"\n{_describe_answer_model(settings)}")
        for kind, trust in settings["trust"].items():
            ranked = [f"{name or 'blank'} {trust[name]:.2f}" for name in sorted(trust, key=trust.get)]
            print(f"Trust by {kind}, the least first, where 1 is average: {short_list(ranked)}.")
    if stopping := result.get("stopping"):
        print(_describe_stopping(stopping, has_costs=bool(settings and settings["costs"])))


def _describe_answer_model(settings: Mapping[str, Any]) -> str:
    """Return sentences on an answer model's route and weight, and on what it was fitted on."""
    source = "given answers" if settings["is_of_people"] else "recorded concepts"
    fit = f"That was fitted on {settings['rows']:,} rows of {source}." if settings["rows"] else ""
    if not settings["weight"]:
        return f"As evidence, answers count for nothing, since they did not help on val. {fit}"
    return f"As evidence, answers {ROUTES[settings['route']]}, with a weight of {settings['weight']:.2g}. {fit}"


def _describe_stopping(stopping: Mapping[str, float], has_costs: bool) -> str:
    """Return sentences on how many questions it takes to be sure, and how accurate the labels are then."""
    cost = f", at a cost of {stopping['cost']:.1f}," if has_costs else ""
    text = (
        f"Stopping once a class is {stopping['sure']:.0%} likely takes {stopping['questions']:.1f} questions"
        f" on average{cost} and gives an accuracy of {stopping['accuracy']:.3f}. "
        f"{stopping['share_sure']:.0%} of the images get that sure"
    )
    if "accuracy_when_sure" in stopping:
        text += f", and {stopping['accuracy_when_sure']:.1%} of those are right"
    return f"{text}."
