"""Shows the results of an audit, a consensus and a cleaning in sentences and tables."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from cbm_jobs.common.tables import Rows, print_rows
from cbm_jobs.label_noise.results import AuditResult, CleaningResult, ConceptNoiseSummary, ConsensusResult

Annotator = TypeVar("Annotator", bound=Mapping[str, Any])

MOST_ROWS = 15
NARROW_RANGE = 0.05  # as a share of the labels. A review of 100 rows would not improve on such a range
HELD_OUT = "none of which trained on the image that it judges"
JUDGE_DESCRIPTIONS = {
    "frozen": f"linear heads on the frozen backbone's features, {HELD_OUT}",
    "pretrained": f"linear heads on the backbone's pretrained weights, {HELD_OUT}",
    "folds": f"networks like the run's, {HELD_OUT}",
    "model": "the run's own model",
    "probabilities": "the given probabilities, which must be from a model that did not train on these images",
}
CLEANING_HEADINGS = {
    "images": "images left",
    "dropped": "labels dropped",
    "concept_values": "concept values changed",
    "finding_values": "findings changed",
}


def describe_noise(summary: Mapping[str, Any], noun: str) -> str:
    """Say in a few sentences how many values are wrong. `summary` is a `NoiseSummary`, and `noun` names the values."""
    count = summary["count"]
    if not (summary["is_judged"] or summary["reviewed"]):
        return (
            f"The judge is not clearly better than chance, so it cannot say how many of the {count:,} {noun} are wrong."
        )
    sentences = [
        f"Between {summary['low']:,.0f} and {summary['high']:,.0f} of the {count:,} {noun} "
        f"({_range_in_percent(summary)}) are wrong."
    ]
    if summary["reviewed"]:
        sentences.append(
            f"This is a 95% interval around {summary['wrong'] / count:.0%}, "
            f"from a person's verdicts on {summary['reviewed']:,} random rows."
        )
    else:
        sentences.append("The range allows for mistakes that the data cannot reveal.")
    if "sampled" in summary:
        sentences.append(f"All were scored, and these figures are from a random sample of {summary['sampled']:,}.")
    if summary["is_lower_bound"]:
        sentences.append(
            "With two values and one answer for each image, the scores rank the answers but may be far too low."
        )
    elif not summary["reviewed"]:
        sentences.append(f"By the scores alone, it would be about {summary['wrong']:,.0f}.")
    if summary["disputed"] and summary["is_judged"]:
        share = summary["right_suggestions"] / summary["disputed"]
        sentences.append(f"A different one is suggested for {summary['disputed']:,}.")
        sentences.append(f"At a cautious estimate, {share:.0%} of those are right.")
    return " ".join(sentences)


def confusions_text(mistakes: Rows) -> str:
    """Return an annotator's usual `mistakes` as text, such as "cat as dog (12), various as fox (3)"."""
    return ", ".join(
        f"{mistake['truth'] or 'various'} as {mistake['given']} ({mistake['rows']:,})" for mistake in mistakes
    )


def least_reliable_first(annotators: Sequence[Annotator]) -> list[Annotator]:
    """Sort an audit's `annotators` so that those who are most surely unreliable come first.

    The key is the upper end of the reliability's interval, so that three wrong labels do not outrank three hundred.
    """

    def highest_reliability(annotator: Annotator) -> Any:
        return annotator.get("high", annotator.get("concept_high", -annotator.get("mean_score", 0)))

    return sorted(annotators, key=highest_reliability)


def print_audit(out: str, result: AuditResult) -> None:
    """Print the `result` of an audit that wrote its table to `out`."""
    concepts = result["concepts"]
    if result["wrong"] is not None:
        _print_noise(result, "labels", out)
    if findings := result.get("findings"):
        _print_noise(findings, "values of findings", out)
    if concepts:
        _print_noise(concepts, "concept values", concepts["file"])
    judge = f"The judge: {JUDGE_DESCRIPTIONS[result['judge']]}."
    splits = result.get("splits", {})
    if len(splits) > 1:
        print("By split: " + ", ".join(f"{name} {_range_in_percent(noise)}" for name, noise in splits.items()) + ".")
        if result["judge"] not in ("model", "probabilities"):
            judge += " The run's own model judges val and test."
    print(judge)
    if annotators := result["annotators"]:
        print_rows([_annotator_row(annotator) for annotator in least_reliable_first(annotators)[:MOST_ROWS]])
        print(f"\nOf {len(annotators):,} annotators, those who are most surely unreliable.")
    if findings:
        print_rows([_concept_row(finding, "finding") for finding in findings["by_concept"][:MOST_ROWS]])
        print_rows([{name: cell for name, cell in row.items() if name != "split"} for row in findings["suspects"]])
        print(f"\nThese are the most suspect of the {findings['listed']:,} values in {out}. `cbm clean` acts on that.")
    if concepts:
        print_rows([_concept_row(concept, "concept") for concept in concepts["by_concept"][:MOST_ROWS]])
        listed = f"All {concepts['count']:,} values"
        if concepts["listed"] < concepts["count"]:
            listed = f"The suspects and the spot check, {concepts['listed']:,} values,"
        print(f"\nThe concepts with the most wrong values. {listed} are in {concepts['file']}.")
    if result["suspects"]:
        print_rows([{name: cell for name, cell in row.items() if name != "split"} for row in result["suspects"]])
        print(
            f"\nThese are the most suspect of the {result['count']:,} labels in {out}. `cbm clean` acts on that table."
        )


def print_consensus(out: str, result: ConsensusResult) -> None:
    """Print the `result` of a consensus that wrote its table to `out`."""
    print_rows(result["least_sure"])
    print(f"\nThese are the least sure of the {result['images']:,} images in {out}.")
    if result["wrong"] is not None:
        print(f"At a cautious estimate, {result['wrong']:,.0f} of its labels are wrong.", end=" ")
        print(f"{result['overruled']:,} differ from the majority's.")
    if agreement := result["agreement"]:
        print(f"Two annotators of one image agree on {agreement['agreement']:.1%} of the labels.")


def print_cleaning(out: str, result: CleaningResult) -> None:
    """Print the `result` of a cleaning that wrote its layer to `out`."""
    print_rows(
        [
            {"split": split, **{CLEANING_HEADINGS.get(kind, kind): count for kind, count in changes.items()}}
            for split, changes in result["splits"].items()
        ]
    )
    print(f"\nTrain on it with --data {out}. Every change is listed in {out}/changes.csv.")
    if result["second_labels"]:
        print_rows(result["second_labels"])
        print(f"\nA second label would be worth most for these images. All are ranked in {out}/second-labels.csv.")


def _print_noise(summary: Mapping[str, Any], noun: str, table: str) -> None:
    """Print how many values are wrong, how well annotators agree, and how a review of `table` can narrow the range."""
    print(describe_noise(summary, noun))
    if agreement := summary["agreement"]:
        print(f"  Two annotators of one image agree on {agreement['agreement']:.1%} of them.")
    if not summary["reviewed"] and summary["high"] - summary["low"] > NARROW_RANGE * summary["count"]:
        print(f"  To narrow it, fill in `reviewed` where `spot_check` has a number in {table}, and audit again.")


def _range_in_percent(summary: Mapping[str, Any]) -> str:
    """Return the range for the share of wrong values as text, such as "8.1% to 12.0%"."""
    if not (summary["is_judged"] or summary["reviewed"]):
        return "unknown"
    return f"{summary['low'] / summary['count']:.1%} to {summary['high'] / summary['count']:.1%}"


def _annotator_row(annotator: Mapping[str, Any]) -> dict[str, Any]:
    """Return the cells of the printed table for one `AnnotatorSummary`."""

    def with_interval(prefix: str) -> str:
        estimate, low, high = (annotator[prefix + key] for key in ("reliability", "low", "high"))
        return f"{estimate:.0%} ({low:.0%} to {high:.0%})"

    row = {"annotator": annotator["annotator"], "labels": annotator.get("rows")}
    if "reliability" in annotator:
        row["right (95% interval)"] = with_interval("")
        if "confusions" in annotator:
            row["usual confusions"] = confusions_text(annotator["confusions"])
    elif "mean_score" in annotator:
        row["mean distance, in standard deviations"] = annotator["mean_score"]
    if "concept_reliability" in annotator:
        row["concepts right"] = with_interval("concept_")
    return row


def _concept_row(summary: ConceptNoiseSummary, noun: str) -> dict[str, Any]:
    """Return the cells of the printed table for one concept or finding, as `noun` says."""
    row: dict[str, Any] = {
        noun: summary["concept"],
        "values": summary["count"],
        "wrong": _range_in_percent(summary),
        "the judge disagrees": f"{summary['model_disagrees'] / summary['count']:.1%}",
    }
    if agreement := summary["agreement"]:
        row["annotators agree"] = f"{agreement['agreement']:.1%}"
        row["Krippendorff's alpha"] = agreement["alpha"]
    return row
