"""Formats the results of `predict`: as text for people, and as the rows of a spreadsheet or a DataFrame."""

import json
import math
import textwrap
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import islice
from statistics import fmean
from typing import Any

from cbm_core.inference.results import concept_units
from cbm_core.schema import Concept, unit_names
from cbm_jobs.common.tables import print_rows, print_table

CLASSES_SHOWN = 5
CONCEPTS_SHOWN = 15
FINDINGS_EXPLAINED = 3
CONCEPTS_IN_A_SUMMARY = 3
ROWS_IN_A_TABLE = 1000
PLAIN_COLUMNS = ("image", "annotator", "truth", "label", "loss", "sure_enough", "ask_next", "maps")
UNFAMILIAR = "This image is unlike the training images. Trust neither the prediction nor its concepts and reasons."
Result = Mapping[str, Any]  # a `PredictResult`, or the prediction under its key `uncorrected`


class TextPrinter:
    """Prints results as they come: a line for each of several, or the details of a single or an explained one.

    Args:
        corrected: The concepts that were given values for all the images.
        binary: The names of the binary concepts.
    """

    def __init__(self, corrected: Collection[str], binary: Collection[str]) -> None:
        self._corrected = corrected
        self._binary = binary
        self._first: Result | None = None
        self._count = 0
        self._rows: list[dict[str, Any]] = []

    def add(self, result: Result) -> None:
        """Print a `result`, or keep its line for the next table."""
        if "contributions" in result or "finding_contributions" in result:
            _print_details(result, result.get("answers", self._corrected), self._binary)
            return
        self._first = self._first or result
        self._count += 1
        self._rows.append(_summary_row(result, self._binary))
        if len(self._rows) == ROWS_IN_A_TABLE:
            print_rows(self._rows)
            self._rows = []

    def finish(self) -> None:
        """Print what has been kept."""
        if self._count > 1:
            print_rows(self._rows)
            print("\n--json and --csv give every probability and concept.")
        elif self._first:
            _print_details(self._first, self._first.get("answers", self._corrected), self._binary)

    def break_off(self) -> None:
        """Print the lines that have been kept, although some results will not come."""
        if self._rows:
            print_rows(self._rows)


class JsonPrinter:
    """Prints results as they come, as one JSON list."""

    def __init__(self) -> None:
        self._separator = "[\n"

    def add(self, result: Result) -> None:
        """Print a `result`."""
        print(self._separator + textwrap.indent(json.dumps(result, indent=2), "  "), end="")
        self._separator = ",\n"

    def finish(self) -> None:
        """End the list, which has at least one result."""
        print("\n]")

    def break_off(self) -> None:
        """End the line and leave the list open, so that no program takes it for complete."""
        if self._separator != "[\n":
            print()


def concept_columns(concepts: Sequence[Concept]) -> list[str]:
    """Return the name of a table's column for each unit of `concepts`."""
    units = iter(unit_names(concepts))
    kinds = ["model-labelled concept" if concept.labelled_by else "concept" for concept in concepts]
    return [
        f"{kind}: {next(units)}" for kind, concept in zip(kinds, concepts, strict=True) for _ in range(concept.width)
    ]


def spot_columns(parts: Iterable[str]) -> list[str]:
    """Return the names of a table's columns for the spots of these `parts`."""
    return [f"{axis}: {part}" for part in parts for axis in "xy"]


def spot_cells(result: Result) -> dict[str, float | None]:
    """Return the `spot_columns` of a `result`. Those of a hidden part are None."""
    spots = result.get("parts", {})
    return dict(zip(spot_columns(spots), (spot[axis] for spot in spots.values() for axis in "xy"), strict=True))


def spreadsheet_row(result: Result, concepts: Sequence[Concept]) -> dict[str, Any]:
    """Return a `result` as the flat columns of `--csv`. `concepts` are those of the model."""
    row = {key: result[key] for key in PLAIN_COLUMNS if key in result}
    if _has_findings(result):
        row |= {f"finding: {name}": probability for name, probability in sorted(result["probabilities"].items())}
    elif "probabilities" in result:
        row["probability"] = max(result["probabilities"].values())
        row |= {f"class: {name}": probability for name, probability in sorted(result["probabilities"].items())}
    if "answers" in result:
        row["uncorrected"] = result.get("uncorrected", result)["label"]
    if "concepts" in result:
        row |= dict(zip(concept_columns(concepts), concept_units({"concepts": result["concepts"]}), strict=True))
    row |= spot_cells(result)
    if "check_next" in result:
        row["check_next"] = result["check_next"]
    if "contributions" in result:
        names = result.get("concepts", result["contributions"])
        row |= {f"contribution: {name}": result["contributions"].get(name, 0.0) for name in names}
    for finding, contributions in sorted(result.get("finding_contributions", {}).items()):
        row |= {f"contribution to {finding}: {name}": contributions[name] for name in result["concepts"]}
    return row | {key: result[key] for key in ("unfamiliar", "unfamiliarity", "abstains") if key in result}


def frame_row(result: Result, concepts: Sequence[Concept]) -> dict[str, Any]:
    """Return a `result` as a row of a DataFrame: its `spreadsheet_row`, with `label` renamed to `prediction`."""
    row = {"prediction" if key == "label" else key: value for key, value in spreadsheet_row(result, concepts).items()}
    if "uncorrected" in result:
        row["uncorrected"] = result["uncorrected"]["label"]
    return row


def format_findings(present: Sequence[str]) -> str:
    """Return the findings that are `present` as one cell, which `cbm pack table --multi-label` can read."""
    return "|".join(present) or "none"


def _has_findings(result: Result) -> bool:
    return isinstance(result.get("label"), list)


def format_concept(value: Any, is_binary: bool) -> str:
    """Return a concept's predicted `value` as text: its likeliest category, a percentage, or a real number."""
    if isinstance(value, dict):
        likeliest = max(value, key=value.__getitem__)
        return f"{likeliest} ({value[likeliest]:.0%})"
    return f"{value:.0%}" if is_binary else f"{value:.4g}"


def _summary_row(result: Result, binary: Collection[str]) -> dict[str, Any]:
    """Return the few columns that are printed for each of many results."""
    row = {key: result[key] for key in ("image", "annotator", "truth") if key in result}
    if isinstance(row.get("truth"), list):
        row["truth"] = ", ".join(row["truth"]) or "none"
    if "label" in result:
        row["prediction"] = _format_label(result)
    if "unfamiliar" in result:
        row["familiar"] = "NO" if result["unfamiliar"] else "yes"
    if "uncorrected" in result:
        row["uncorrected"] = _format_label(result["uncorrected"])
    if "ask_next" in result:
        row["ask next"] = "sure enough" if result.get("sure_enough") else result["ask_next"]
    elif concepts := result.get("concepts"):
        shown = _present_concepts_first(concepts, binary)[:CONCEPTS_IN_A_SUMMARY]
        row["concepts"] = ", ".join(f"{name} {format_concept(concepts[name], name in binary)}" for name in shown)
    return row


def _print_details(result: Result, corrected: Collection[str], binary: Collection[str]) -> None:
    """Print one result: its label, its likeliest classes, its concepts, and what to ask next."""
    print(f"\n{result['image']}: {_format_label(result)}" if "label" in result else f"\n{result['image']}")
    if result.get("unfamiliar"):
        print(UNFAMILIAR)
    if result.get("annotator"):
        print(f"As answered by {result['annotator']}")
    if "uncorrected" in result:
        print(f"Before the correction: {_format_label(result['uncorrected'])}")
    if "probabilities" in result:
        _print_classes(result)
    if result.get("concepts"):
        _print_concepts(result, corrected, binary)
    elif contributions := result.get("contributions"):
        print_rows([{"answer": name, "contribution": f"{value:+.2f}"} for name, value in contributions.items()])
    if "parts" in result and "read_at" not in result:
        print_table(["part", "where"], [[part, _format_spot(spot)] for part, spot in result["parts"].items()])
    if "ask_next" not in result and (name := result.get("check_next")):
        print(f"\nCheck next: {name}, now {format_concept(result['concepts'][name], name in binary)}.")
    if result.get("sure_enough"):
        print("\nThat is sure enough to stop asking.")
    elif group := result.get("ask_next"):
        print(f"\nAsk next: {group}.")


def _print_classes(result: Result) -> None:
    """Print the likeliest classes with their probabilities, after and before any correction."""
    columns = {"probability": result["probabilities"]}
    if "uncorrected" in result:
        columns["before"] = result["uncorrected"]["probabilities"]
    has_findings = _has_findings(result)
    likeliest = islice(result["probabilities"], CONCEPTS_SHOWN if has_findings else CLASSES_SHOWN)
    rows = [[name, *(f"{column[name]:.1%}" for column in columns.values())] for name in likeliest]
    print_table(["finding" if has_findings else "class", *columns], rows)


def _print_concepts(result: Result, corrected: Collection[str], binary: Collection[str]) -> None:
    """Print the corrected concepts, and then those that contribute most or are most likely present."""
    concepts = result["concepts"]
    contributions = result.get("contributions")
    by_finding = result.get("finding_contributions", {})
    explained = [name for name in result.get("probabilities", ()) if by_finding]  # the likeliest first
    explained = ([name for name in explained if name in result["label"]] or explained[:1])[:FINDINGS_EXPLAINED]
    order = list(contributions) if contributions else _present_concepts_first(concepts, binary)
    if explained:
        order.sort(key=lambda name: -max(abs(by_finding[finding][name]) for finding in explained))
    shown = list(dict.fromkeys([*corrected, *order]))[: max(CONCEPTS_SHOWN, len(corrected))]
    are_model_labelled = len(result.get("model_labelled", ())) == len(concepts)
    heading = "concept (model-labelled)" if are_model_labelled else "concept"
    rows = []
    for name in shown:
        row = {heading: name, "value": format_concept(concepts[name], name in binary)}
        if name in corrected and "ask_next" in result:
            row["value"] += f", answered {result['answers'][name]}"
        elif name in corrected and "uncorrected" in result:
            before = result["uncorrected"]["concepts"][name]
            row["value"] += f", corrected from {format_concept(before, name in binary)}"
        if "read_at" in result:
            part = result["read_at"].get(name)
            row["read at"] = f"{part}, {_format_spot(result['parts'][part])}" if part else "the whole object"
        if "counts_as" in result:
            row["counts as"] = _format_degree(result["counts_as"].get(name))
        if contributions:
            row["contribution"] = f"{contributions.get(name, 0):+.2f}"
        rows.append(row | {f"for {finding}": f"{by_finding[finding][name]:+.2f}" for finding in explained})
    print_rows(rows)
    if len(shown) < len(concepts):
        print(f"and {len(concepts) - len(shown):,} more concepts, which --json and --csv give")
    if explained:
        print("Each figure is how far the concept moves that finding's log odds. --json and --csv give every finding.")
    if contributions:
        rest = _score(result) - sum(contributions.get(name, 0) for name in shown)
        print(
            f"The score is {_score(result):+.2f}: these contributions, plus {rest:+.2f} "
            "from the model's constant term and any concepts that are not shown."
        )


def _score(result: Result) -> float:
    """Return what the contributions explain: the class's logit minus the mean of all classes, or the real label."""
    if "probabilities" not in result:
        return float(result["label"])
    logits = {name: math.log(max(probability, math.ulp(0))) for name, probability in result["probabilities"].items()}
    return max(logits.values()) - fmean(logits.values())


def _format_spot(spot: Mapping[str, Any]) -> str:
    return f"{spot['x']:.0%} across and {spot['y']:.0%} down" if spot["visible"] else "not visible"


def _format_degree(degree: Any) -> str:
    """Return a concept's entry under `counts_as` as text, such as "yes (0.80)"."""
    if degree is None:
        return ""
    if isinstance(degree, dict):
        largest = max(degree, key=degree.__getitem__)
        return f"{largest} ({degree[largest]:.2f})"
    return f"{'yes' if degree > 0.5 else 'no'} ({degree:.2f})"


def _present_concepts_first(concepts: Mapping[str, Any], binary: Collection[str]) -> list[str]:
    """Return the names in this order: binary concepts that are present, other kinds, binary ones that are absent."""
    return sorted(concepts, key=lambda name: -concepts[name] if name in binary else -0.5)


def _format_label(result: Result) -> str:
    """Return the predicted class or findings with their probabilities, or the real value, as text."""
    label = result["label"]
    if result.get("abstains"):
        return "abstains"
    if _has_findings(result):
        return ", ".join(f"{name} ({result['probabilities'][name]:.1%})" for name in label) or "no finding"
    return f"{label} ({result['probabilities'][label]:.1%})" if "probabilities" in result else f"{label:.4g}"
