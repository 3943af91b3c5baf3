"""Predictions as people read them, and as the rows of a spreadsheet."""

import math
from collections.abc import Collection, Mapping, Sequence
from itertools import islice
from statistics import fmean
from typing import Any

from cbm_core.schema import Concept, unit_names
from cbm_jobs.common.tables import print_rows, print_table

CLASSES_SHOWN = 5
CONCEPTS_SHOWN = 15
Result = Mapping[str, Any]


def print_predictions(results: Sequence[Result], corrected: Collection[str], binary: Collection[str]) -> None:
    if len(results) > 1 and "contributions" not in results[0]:
        print_rows([_summary(result, binary) for result in results])
        print("\n--json and --csv give every probability and concept.")
        return
    for result in results:
        _print_one(result, result.get("answers", corrected), binary)


def spreadsheet_row(result: Result, concepts: Sequence[Concept]) -> dict[str, Any]:
    """A result as flat columns. `concepts` are the model's."""
    row = {
        key: result[key]
        for key in ("image", "annotator", "truth", "label", "loss", "sure_enough", "ask_next", "maps")
        if key in result
    }
    if "probabilities" in result:
        row["probability"] = result["probabilities"][result["label"]]
        row |= {f"class: {name}": p for name, p in sorted(result["probabilities"].items())}
    if "answers" in result:
        row["uncorrected"] = result.get("uncorrected", result)["label"]
    if "concepts" in result:
        columns = iter(unit_names(concepts))
        for concept in concepts:
            value = result["concepts"][concept.name]
            kind = "model-labelled concept" if concept.labelled_by else "concept"
            for unit in value.values() if concept.categories else [value]:
                row[f"{kind}: {next(columns)}"] = unit
    if "contributions" in result:
        row |= {"check_next": result["check_next"]} if "check_next" in result else {}
        names = result.get("concepts", result["contributions"])
        row |= {f"contribution: {name}": result["contributions"].get(name, 0.0) for name in names}
    return row


def frame_row(result: Result, concepts: Sequence[Concept]) -> dict[str, Any]:
    row = {"prediction" if key == "label" else key: value for key, value in spreadsheet_row(result, concepts).items()}
    return {**row, "uncorrected": result["uncorrected"]["label"]} if "uncorrected" in result else row


def _summary(result: Result, binary: Collection[str]) -> dict[str, Any]:
    row = {key: result[key] for key in ("image", "annotator", "truth") if key in result}
    if "label" in result:
        row["prediction"] = _verdict(result)
    if "uncorrected" in result:
        row["uncorrected"] = _verdict(result["uncorrected"])
    if "ask_next" in result:
        row["ask next"] = "sure enough" if result.get("sure_enough") else result["ask_next"]
    elif concepts := result.get("concepts"):
        shown = _most_telling(concepts, binary)[:3]
        row["concepts"] = ", ".join(f"{name} {shown_value(concepts[name], name in binary)}" for name in shown)
    return row


def _print_one(result: Result, corrected: Collection[str], binary: Collection[str]) -> None:
    before = result.get("uncorrected")
    print(f"\n{result['image']}" + (f": {_verdict(result)}" if "label" in result else ""))
    if result.get("annotator"):
        print(f"As answered by {result['annotator']}")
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
        rows, heading = [], "concept" + " (model-labelled)" * (len(result.get("model_labelled", ())) == len(concepts))
        for name in list(dict.fromkeys([*corrected, *order]))[: max(CONCEPTS_SHOWN, len(corrected))]:
            row = {heading: name, "value": shown_value(concepts[name], name in binary)}
            if "ask_next" in result and name in corrected:
                row["value"] += f", answered {result['answers'][name]}"
            elif before and name in corrected:
                row["value"] += f", corrected from {shown_value(before['concepts'][name], name in binary)}"
            if "counts_as" in result:
                row["counts as"] = _shown_degree(result["counts_as"].get(name))
            rows.append(row | ({"contribution": f"{contributions.get(name, 0):+.2f}"} if contributions else {}))
        print_rows(rows)
        if len(rows) < len(concepts):
            print(f"and {len(concepts) - len(rows):,} more concepts, which --json and --csv give")
        if contributions:
            rest = _score(result) - sum(contributions.get(row[heading], 0) for row in rows)
            print(f"The start and any other concepts add {rest:+.2f}, for a score of {_score(result):+.2f}.")
    elif contributions := result.get("contributions"):
        print_rows([{"answer": name, "contribution": f"{own:+.2f}"} for name, own in contributions.items()])
    if "ask_next" not in result and (name := result.get("check_next")):
        print(f"\nCheck next: {name}, now {shown_value(result['concepts'][name], name in binary)}.")
    if result.get("sure_enough"):
        print("\nThat is sure enough to stop asking.")
    elif group := result.get("ask_next"):
        print(f"\nAsk next: {group}.")


def _score(result: Result) -> float:
    """What the contributions explain: the class's logit above the mean of all classes, or the real label."""
    if "probabilities" not in result:
        return float(result["label"])
    logits = {name: math.log(max(chance, math.ulp(0))) for name, chance in result["probabilities"].items()}
    return logits[result["label"]] - fmean(logits.values())


def _shown_degree(degree: Any) -> str:
    if isinstance(degree, dict):
        largest = max(degree, key=degree.__getitem__)
        return f"{largest} ({degree[largest]:.2f})"
    return "" if degree is None else f"{'yes' if degree > 0.5 else 'no'} ({degree:.2f})"


def _most_telling(concepts: Mapping[str, Any], binary: Collection[str]) -> list[str]:
    """Binary concepts that are absent come last."""
    return sorted(concepts, key=lambda name: -concepts[name] if name in binary else -0.5)


def _verdict(result: Result) -> str:
    label = result["label"]
    return f"{label} ({result['probabilities'][label]:.1%})" if "probabilities" in result else f"{label:.4g}"


def shown_value(value: Any, is_binary: bool) -> str:
    if isinstance(value, dict):
        likeliest = max(value, key=value.__getitem__)
        return f"{likeliest} ({value[likeliest]:.0%})"
    return f"{value:.0%}" if is_binary else f"{value:.4g}"
