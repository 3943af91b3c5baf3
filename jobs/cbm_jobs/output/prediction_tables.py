"""Predictions as people read them, and as the rows of a spreadsheet."""

from collections.abc import Collection, Mapping, Sequence
from itertools import islice
from typing import Any

from cbm_jobs.output.tables import print_rows, print_table

CLASSES_SHOWN = 5
CONCEPTS_SHOWN = 15
Result = Mapping[str, Any]


def print_predictions(results: Sequence[Result], corrected: Collection[str], binary: Collection[str]) -> None:
    if len(results) > 1 and "contributions" not in results[0]:
        print_rows([_summary(result, binary) for result in results])
        print("\n--json and --csv give every probability and concept.")
        return
    for result in results:
        _print_one(result, corrected, binary)


def spreadsheet_row(result: Result) -> dict[str, Any]:
    row = {key: result[key] for key in ("image", "truth", "label", "loss") if key in result}
    if "probabilities" in result:
        row["probability"] = result["probabilities"][result["label"]]
        row |= {f"class: {name}": p for name, p in sorted(result["probabilities"].items())}
    for name, value in result.get("concepts", {}).items():
        parts = {f"{name}={k}": p for k, p in value.items()} if isinstance(value, dict) else {name: value}
        row |= {f"concept: {part}": own for part, own in parts.items()}
    if "contributions" in result:
        row["check_next"] = result["check_next"]
        row |= {f"contribution: {name}": result["contributions"][name] for name in result["concepts"]}
    return row


def frame_row(result: Result) -> dict[str, Any]:
    row = {"prediction" if key == "label" else key: value for key, value in spreadsheet_row(result).items()}
    return {**row, "uncorrected": result["uncorrected"]["label"]} if "uncorrected" in result else row


def _summary(result: Result, binary: Collection[str]) -> dict[str, Any]:
    row = {key: result[key] for key in ("image", "truth") if key in result}
    if "label" in result:
        row["prediction"] = _verdict(result)
    if "uncorrected" in result:
        row["uncorrected"] = _verdict(result["uncorrected"])
    if concepts := result.get("concepts"):
        shown = _most_telling(concepts, binary)[:3]
        row["concepts"] = ", ".join(f"{name} {_value(concepts[name], name in binary)}" for name in shown)
    return row


def _print_one(result: Result, corrected: Collection[str], binary: Collection[str]) -> None:
    before = result.get("uncorrected")
    print(f"\n{result['image']}" + (f": {_verdict(result)}" if "label" in result else ""))
    if before:
        print(f"Before the correction: {_verdict(before)}")
    if "probabilities" in result:
        columns = {"probability": result, **({"before": before} if before else {})}
        top = islice(result["probabilities"], CLASSES_SHOWN)
        print_table(
            ["class", *columns], [[c, *(f"{r['probabilities'][c]:.1%}" for r in columns.values())] for c in top]
        )
    if concepts := result.get("concepts"):
        contributions = result.get("contributions")
        order = list(contributions) if contributions else _most_telling(concepts, binary)
        rows = []
        for name in list(dict.fromkeys([*corrected, *order]))[: max(CONCEPTS_SHOWN, len(corrected))]:
            row = {"concept": name, "value": _value(concepts[name], name in binary)}
            if before and name in corrected:
                row["value"] += f", corrected from {_value(before['concepts'][name], name in binary)}"
            rows.append(row | ({"contribution": f"{contributions[name]:+.2f}"} if contributions else {}))
        print_rows(rows)
        if len(rows) < len(concepts):
            print(f"and {len(concepts) - len(rows):,} more concepts, which --json and --csv give")
    if name := result.get("check_next"):
        print(f"\nCheck next: {name}, now {_value(result['concepts'][name], name in binary)}.")


def _most_telling(concepts: Mapping[str, Any], binary: Collection[str]) -> list[str]:
    """Binary concepts that are absent come last."""
    return sorted(concepts, key=lambda name: -concepts[name] if name in binary else -0.5)


def _verdict(result: Result) -> str:
    label = result["label"]
    return f"{label} ({result['probabilities'][label]:.1%})" if "probabilities" in result else f"{label:.4g}"


def _value(value: Any, is_binary: bool) -> str:
    if isinstance(value, dict):
        likeliest = max(value, key=value.__getitem__)
        return f"{likeliest} ({value[likeliest]:.0%})"
    return f"{value:.0%}" if is_binary else f"{value:.4g}"
