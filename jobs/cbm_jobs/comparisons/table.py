"""Builds the comparison of groups of runs, with the notes that explain it."""

from collections.abc import Sequence

from cbm_core.errors import short_list
from cbm_jobs.comparisons.groups import DATA_KEY, RunGroup, differing_keys
from cbm_jobs.comparisons.intervals import mean_and_std
from cbm_jobs.comparisons.pairing import RunPairing
from cbm_jobs.comparisons.results import Comparison, ComparisonRow


def build_comparison(
    groups: Sequence[RunGroup], split: str, baseline: RunGroup | None, shown: Sequence[RunGroup] | None = None
) -> Comparison:
    """Return each group's mean scores on a split, and its differences from the baseline.

    Args:
        groups: All the groups. Each one counts as a comparison, and so widens the intervals.
        split: "val" or "test".
        baseline: One of the groups. Without it, the rows have no differences.
        shown: The groups that get a row. By default all of them.
    """
    shown = groups if shown is None else shown
    pairing = RunPairing(split)
    pairs = [(group, baseline) for group in groups if baseline and group is not baseline]
    differences = {id(group): found for (group, _), found in zip(pairs, pairing.differences(pairs), strict=True)}
    rows: list[ComparisonRow] = [
        {
            "name": group.label,
            "recipe": group.recipe,
            "chosen": group.chosen,
            "seeds": sorted(group.runs),
            "runs": [str(run.path) for _, run in sorted(group.runs.items())],
            "metrics": {name: mean_and_std(by_seed.values()) for name, by_seed in group.metrics(split).items()},
            "difference": differences.get(id(group), {}),
        }
        for group in sorted(shown, key=lambda group: group is not baseline)
    ]
    notes = _notes_on_rows(shown, split, baseline or shown[0])
    if baseline and len(shown) > 1:
        notes += _notes_on_differences(shown, split, baseline, comparisons=sum(map(bool, differences.values())))
    if unpaired := [group.label for group in shown if group.label in pairing.unpaired_by_image]:
        notes.append(
            f"The runs of {short_list(unpaired, 4)} cannot be paired with the baseline's image by image, so their "
            "intervals are the widest that the means allow. "
            "Pairing needs a scores.json of the same images in each run."
        )
    return {"split": split, "baseline": baseline.label if baseline else None, "rows": rows, "notes": notes}


def _notes_on_rows(groups: Sequence[RunGroup], split: str, reference: RunGroup) -> list[str]:
    """Return notes that explain the figures, and name the groups that were scored on other rows than `reference`."""
    notes = []
    if any(len(group.runs) > 1 for group in groups):
        notes.append(f"Each figure is the mean ± standard deviation over seeds, on the {split} split.")
    if any(group.chosen for group in groups):
        notes.append("A star marks what its sweep chose on val.")
    if on_other_rows := [group.label for group in groups if not group.has_same_rows(reference, split)]:
        notes.append(
            f"There is no Δ for {short_list(on_other_rows, 4)}, whose {split} rows differ from {reference.label}'s."
        )
    elif len({group.settings[DATA_KEY] for group in groups}) > 1:
        notes.append(f"The data sets differ, but have the same {split} rows.")
    return notes


def _notes_on_differences(groups: Sequence[RunGroup], split: str, baseline: RunGroup, comparisons: int) -> list[str]:
    """Return sentences that explain the intervals, and name the seeds and settings that differ from the baseline's."""
    together = f", and holds for all {comparisons:,} comparisons together" if comparisons > 1 else ""
    notes = [
        f"Δ is the difference from {baseline.label}. "
        f"Its 95% confidence interval covers the seeds and the choice of {split} images{together}."
    ]
    with_other_seeds = [group for group in groups if group.runs.keys() != baseline.runs.keys()]
    if disjoint := [group.label for group in with_other_seeds if group.runs.keys().isdisjoint(baseline.runs)]:
        notes.append(f"With no seed in common with the baseline, there is no Δ for {short_list(disjoint, 4)}.")
    if overlapping := [group.label for group in with_other_seeds if group.label not in disjoint]:
        notes.append(f"Only the seeds that the baseline has too count towards the Δ of {short_list(overlapping, 4)}.")
    other_recipes = [group for group in groups if group.recipe != baseline.recipe]
    keys = [key for key in differing_keys([baseline, *other_recipes]) if not key.startswith("plugin.method.")]
    if unfair_keys := [key for key in keys if key.partition(".")[0] not in ("method", "privileged", "data")]:
        notes.append(f"Beyond the method, rows differ from the baseline in {short_list(unfair_keys)}.")
    return notes
