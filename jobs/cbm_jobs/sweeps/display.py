"""What `cbm sweep` prints."""

import os
import sys
from collections.abc import Callable, Mapping
from typing import Any

from cbm_jobs.common.tables import print_rows
from cbm_jobs.comparisons.display import print_comparison
from cbm_jobs.comparisons.table import readable_rows
from cbm_jobs.sweeps.results import TrialsFailed


def run_and_show(job: Callable[[], dict[str, Any]], show: Callable[[Any], None]) -> None:
    """What did finish is shown before the failures are."""
    try:
        show(job())
    except TrialsFailed as failure:
        show(failure.result)
        sys.stdout.flush()
        raise


def print_sweep(result: Mapping[str, Any]) -> None:
    """Test scores are shown only for what needs no more choosing, so that nobody is tempted."""
    if verdict := result.get("verdict"):
        print_rows(readable_rows(result["comparisons"]["val"]))
        shown = result["comparisons"][verdict["split"]]
        print_comparison({**shown, "rows": [row for row in shown["rows"] if row["name"] in verdict["rows"].values()]})
        print(f"\n{verdict['sentence']}")
        return
    val, test = (result["comparisons"].get(split) for split in ("val", "test"))
    if val and result["selection"]:
        print_rows(readable_rows(val))
    if test:
        final = [row for row in test["rows"] if row["chosen"] or row["recipe"] not in result["selection"]]
        print_comparison({**test, "rows": final})
    elif val:
        print("".join(f"\n{note}" for note in val["notes"])) if result["selection"] else print_comparison(val)
    if stopped := sum(trial["status"] == "stopped" for trial in result["trials"]):
        print(f"ASHA stopped {stopped:,} of the {len(result['trials']):,} trials.")
    for recipe, best in result["best"].items():
        metrics, others = " and then ".join(result["selection"][recipe]), len(best["runs"]) - 1
        beside = ", with its other seeds beside it" * (others > 0)
        run = best["runs"][0] if "://" in best["runs"][0] else os.path.relpath(best["runs"][0])
        print(f"The best of {recipe} by val {metrics} is {run}{beside}")
