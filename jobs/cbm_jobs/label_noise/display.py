"""The results of an audit, a consensus and a cleaning, in sentences and tables."""

from collections.abc import Mapping
from typing import Any

from cbm_jobs.common.tables import Rows, print_rows

MOST_SHOWN = 15
NARROW = 0.05  # a review of 100 rows would not improve on such a range
HELD_OUT = "none of which trained on the image that it judges"
JUDGES = {
    "frozen": f"linear heads on the frozen backbone's features, {HELD_OUT}",
    "pretrained": f"linear heads on the backbone's pretrained weights, {HELD_OUT}",
    "folds": f"networks like the run's, {HELD_OUT}",
    "model": "the run's own model",
}


def headline(size: Mapping[str, Any], noun: str) -> str:
    """How many are wrong, in a few sentences. `size` is from `summaries.size_of_the_problem`."""
    count = size["count"]
    if not (size["is_judged"] or size["reviewed"]):
        return (
            f"The judge is not clearly better than chance, so it cannot say how many of the {count:,} {noun} are wrong."
        )
    text = (
        f"Between {size['low']:,.0f} and {size['high']:,.0f} of the {count:,} {noun} ({_wrong_share(size)}) are wrong."
    )
    if size["reviewed"]:
        text += (
            f" This is a 95% interval around {size['wrong'] / count:.0%}, "
            f"from a person's verdicts on {size['reviewed']:,} random rows."
        )
    else:
        text += " The range allows for mistakes that the data cannot reveal."
    if size["is_lower_bound"]:
        text += " With two values and one answer for each image, the scores rank the answers but may be far too low."
    elif not size["reviewed"]:
        text += f" By the scores alone, it would be about {size['wrong']:,.0f}."
    if not (size["disputed"] and size["is_judged"]):
        return text
    share = size["right_suggestions"] / size["disputed"]
    return (
        f"{text} Another is suggested for {size['disputed']:,}. At a cautious estimate, {share:.0%} of those are right."
    )


def confusions_text(confusions: Rows) -> str:
    return ", ".join(f"{own['truth'] or 'various'} as {own['given']} ({own['rows']:,})" for own in confusions)


def surely_worst_first(annotators: Rows) -> Rows:
    """By the top of each one's interval, so that three wrong labels do not outrank three hundred."""
    return sorted(annotators, key=lambda own: own.get("high", own.get("concept_high", -own.get("mean_score", 0))))


def print_audit(out: str, result: Mapping[str, Any]) -> None:
    concepts = result["concepts"]
    for size, noun, table in ((result, "labels", out), (concepts, "concept values", concepts and concepts["file"])):
        if size and size["wrong"] is not None:
            print(headline(size, noun))
            if found := size["agreement"]:
                print(f"  Two annotators of one image agree on {found['agreement']:.1%} of them.")
            if not size["reviewed"] and size["high"] - size["low"] > NARROW * size["count"]:
                print(
                    f"  To narrow it, fill in `reviewed` where `spot_check` has a number in {table}, and audit again."
                )
    if len(splits := result.get("splits", {})) > 1:
        print("By split: " + ", ".join(f"{name} {_wrong_share(own)}" for name, own in splits.items()) + ".")
    others = " The run's own model judges val and test." * (result["judge"] != "model" and len(splits) > 1)
    print(f"The judge: {JUDGES[result['judge']]}.{others}")
    if annotators := result["annotators"]:
        print_rows([_annotator(own) for own in surely_worst_first(annotators)[:MOST_SHOWN]])
        print(f"\nOf {len(annotators):,} annotators, those who are most surely unreliable.")
    if concepts:
        print_rows([_concept(own) for own in concepts["by_concept"][:MOST_SHOWN]])
        print(f"\nThe concepts with the most wrong values. All {concepts['count']:,} values are in {concepts['file']}.")
    if result["suspects"]:
        print_rows([{name: own for name, own in row.items() if name != "split"} for row in result["suspects"]])
        print(
            f"\nThese are the most suspect of the {result['count']:,} labels in {out}. `cbm clean` acts on that table."
        )


def print_consensus(out: str, result: Mapping[str, Any]) -> None:
    print_rows(result["least_sure"])
    print(f"\nThese are the least sure of the {result['images']:,} images in {out}.")
    if result["wrong"] is not None:
        print(f"At a cautious estimate, {result['wrong']:,.0f} of its labels are wrong.", end=" ")
        print(f"{result['overruled']:,} differ from the majority's.")
    if found := result["agreement"]:
        print(f"Two annotators of one image agree on {found['agreement']:.1%} of the labels.")


def print_cleaning(out: str, result: Mapping[str, Any]) -> None:
    names = {"images": "images left", "dropped": "labels dropped", "concept_values": "concept values changed"}
    print_rows(
        [{"split": name, **{names.get(k, k): v for k, v in own.items()}} for name, own in result["splits"].items()]
    )
    print(f"\nTrain on it with --data {out}. Every change is listed in {out}/changes.csv.")
    if result["second_labels"]:
        print_rows(result["second_labels"])
        print(f"\nA second label would be worth most for these images. All are ranked in {out}/second-labels.csv.")


def _wrong_share(size: Mapping[str, Any]) -> str:
    if not (size["is_judged"] or size["reviewed"]):
        return "unknown"
    return f"{size['low'] / size['count']:.1%} to {size['high'] / size['count']:.1%}"


def _annotator(own: Mapping[str, Any]) -> dict[str, Any]:
    def interval(prefix: str) -> str:
        return "{:.0%} ({:.0%} to {:.0%})".format(*(own[prefix + name] for name in ("reliability", "low", "high")))

    cells = {"annotator": own["annotator"], "labels": own.get("rows")}
    if "reliability" in own:
        cells |= {"right (95% interval)": interval(""), "usual confusions": confusions_text(own["confusions"])}
    elif "mean_score" in own:
        cells["mean distance, in standard deviations"] = own["mean_score"]
    return cells | ({"concepts right": interval("concept_")} if "concept_reliability" in own else {})


def _concept(own: Mapping[str, Any]) -> dict[str, Any]:
    cells = {"concept": own["concept"], "values": own["count"]}
    cells |= {
        "wrong": _wrong_share(own),
        "the judge disagrees": f"{own['model_disagrees'] / own['count']:.1%}",
    }
    if found := own["agreement"]:
        cells |= {"annotators agree": f"{found['agreement']:.1%}", "Krippendorff's alpha": found["alpha"]}
    return cells
