"""The results of an audit, a consensus and a cleaning, in sentences and tables."""

from collections.abc import Mapping
from typing import Any

from cbm_jobs.output.tables import Rows, print_rows

MOST_SHOWN = 15
HELD_OUT = "none of which trained on the image that it judges"
JUDGES = {
    "frozen": f"linear heads on the frozen backbone's features, {HELD_OUT}",
    "pretrained": f"linear heads on the backbone as it was before fine-tuning, {HELD_OUT}",
    "folds": f"networks like the run's, {HELD_OUT}",
    "model": "the run's own model",
}


def headline(size: Mapping[str, Any], noun: str) -> str:
    wrong, count, right = size["wrong"], size["count"], size["right_suggestions"]
    text = f"About {wrong:,.0f} of the {count:,} {noun} ({wrong / count:.0%}) are probably wrong."
    disagrees = size["model_disagrees"]
    if not size["is_judged"]:
        return (
            f"The judge is not clearly better than chance, so it cannot say how many of the {count:,} {noun} are wrong."
        )
    if size["is_lower_bound"] and wrong < disagrees / 2:
        return (
            f"Between {wrong:,.0f} and about {disagrees:,} of the {count:,} {noun} are wrong. "
            "With two values to choose from and one answer for each image, people's mistakes look like the judge's. "
            "The scores rank them, but may be too low. Second answers for a few hundred images would settle it."
        )
    if wrong < disagrees / 4:
        text += f" The judge disagrees with {disagrees:,}, but most of those look like its own mistakes."
    if not size["disputed"]:
        return text
    share = right / size["disputed"]
    return f"{text} Another is suggested for {size['disputed']:,}. About {share:.0%} of such suggestions are right."


def confusions_text(confusions: Rows) -> str:
    return ", ".join(f"{own['truth'] or 'various'} as {own['given']} ({own['rows']:,})" for own in confusions)


def surely_worst_first(annotators: Rows) -> Rows:
    """By the top of each one's interval, so that three wrong labels do not outrank three hundred."""
    return sorted(annotators, key=lambda own: own.get("high", own.get("concept_high", -own.get("mean_score", 0))))


def print_audit(out: str, result: Mapping[str, Any]) -> None:
    concepts = result["concepts"]
    for size, noun in ((result, "labels"), (concepts, "concept values")):
        if size and size["wrong"] is not None:
            print(headline(size, noun))
            if found := size["agreement"]:
                print(f"  Two annotators of one image agree on {found['agreement']:.1%} of them.")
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
        print(
            f"About {result['wrong']:,.0f} of its labels are wrong. {result['overruled']:,} differ from the majority's."
        )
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
    return f"{size['wrong'] / size['count']:.1%}" if size["is_judged"] else "unknown"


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
        "probably wrong": _wrong_share(own),
        "the judge disagrees": f"{own['model_disagrees'] / own['count']:.1%}",
    }
    if found := own["agreement"]:
        cells |= {"annotators agree": f"{found['agreement']:.1%}", "Krippendorff's alpha": found["alpha"]}
    return cells
