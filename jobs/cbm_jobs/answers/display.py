"""What `cbm intervene` prints."""

from collections.abc import Mapping
from typing import Any

from cbm_core.errors import some
from cbm_jobs.common.tables import print_rows

ROUTES = {"classes": "go around the bottleneck, straight to the classes", "concepts": "move the concepts"}


def print_interventions(result: Mapping[str, Any]) -> None:
    rows = []
    for count, points in enumerate(zip(*result["curves"].values(), strict=True)):
        by_use = dict(zip(result["curves"], points, strict=True))
        names = [name for name in points[0] if name != "groups"]
        rows.append({"groups": count, **{f"{use} {name}": own[name] for name in names for use, own in by_use.items()}})
    for row, group in zip(rows[1:], result.get("order", ()), strict=False):
        row["corrected"] = group
    print_rows(rows)
    if settings := result.get("answer_model"):
        print(f"\n{_weighing(settings)}")
        for kind, trust in settings["trust"].items():
            ranked = [
                f"{name or 'blank'} {factor:.2f}" for name, factor in sorted(trust.items(), key=lambda own: own[1])
            ]
            print(f"Trust by {kind}, the least first, where 1 is average: {some(ranked)}.")
    if stop := result.get("stopping"):
        cost = f", at a cost of {stop['cost']:.1f}," if settings and settings["costs"] else ""
        print(
            f"Stopping once a class is {stop['sure']:.0%} likely takes {stop['questions']:.1f} questions"
            f" on average{cost} and gives an accuracy of {stop['accuracy']:.3f}. "
            f"{stop['share_sure']:.0%} of the images get that sure"
            + (f", and {stop['accuracy_when_sure']:.1%} of those are right." if "accuracy_when_sure" in stop else ".")
        )


def _weighing(settings: Mapping[str, Any]) -> str:
    source = "given answers" if settings["is_of_people"] else "recorded concepts"
    fit = f"That was fitted on {settings['rows']:,} rows of {source}." if settings["rows"] else ""
    if not settings["weight"]:
        return f"As evidence, answers count for nothing, since they did not help on val. {fit}"
    return f"As evidence, answers {ROUTES[settings['route']]}, with a weight of {settings['weight']:.2g}. {fit}"
