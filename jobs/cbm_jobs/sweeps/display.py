"""Prints the plan and the results of `cbm sweep`."""

import os
import sys
from collections.abc import Callable
from typing import Any

from cbm_jobs.common.tables import print_rows
from cbm_jobs.comparisons.display import print_comparison, print_notes, readable_rows
from cbm_jobs.sweeps.plan import plan_sentence
from cbm_jobs.sweeps.results import SweepPlan, SweepResult, TrainingPlan, TrialsFailed


def run_and_print(job: Callable[[], Any], print_result: Callable[[Any], None]) -> Any:
    """Run `job`, pass its result to `print_result`, and return it.

    If some trials failed, print what the others found, and then raise the failure again.
    """
    try:
        result = job()
    except TrialsFailed as failure:
        print_result(failure.result)
        sys.stdout.flush()
        raise
    print_result(result)
    return result


def print_training_plan(plan: TrainingPlan) -> None:
    """Print the trials, the stages that they share, and the resources."""
    stages_of: dict[str, list[str]] = {trial["name"]: [] for trial in plan["trials"]}
    for stage, trial_names in plan["shared_stages"].items():
        for name in trial_names:
            stages_of[name].append(stage)
    print_rows(
        [
            {"trial": trial["name"], "status": trial["status"], "shares": ", ".join(stages_of[trial["name"]])}
            for trial in plan["trials"]
        ]
    )
    print_rows([{"shared stage": stage, "trials": len(names)} for stage, names in plan["shared_stages"].items()])
    print(f"\n{plan_sentence(plan)}")


def print_sweep_plan(plan: SweepPlan) -> None:
    """Print the work of a sweep, and how it will stop and choose trials."""
    print_training_plan(plan)
    for recipe, epochs in plan["asha"].items():
        print(f"ASHA judges the trials of {recipe} after these epochs: {', '.join(map(str, epochs))}.")
    for recipe, metrics in plan["selection"].items():
        retraining = ", and trained again on train and val" if recipe in plan["retrains"] else ""
        print(f"The best of {recipe} is chosen by val {' and then '.join(metrics)}{retraining}.")


def print_sweep(result: SweepResult) -> None:
    """Print the val scores of all points, and the test scores of the chosen ones.

    The other test scores are left out, so that nobody chooses on test.
    """
    comparisons = result["comparisons"]
    if verdict := result.get("verdict"):
        print_rows(readable_rows(comparisons["val"]))
        judged = comparisons[verdict["split"]]
        print_comparison({**judged, "rows": [row for row in judged["rows"] if row["name"] in verdict["rows"].values()]})
        print(f"\n{verdict['sentence']}")
        return
    val, test = comparisons.get("val"), comparisons.get("test")
    if val and (result["selection"] or not test):
        print_rows(readable_rows(val))
    if test:
        final_rows = [row for row in test["rows"] if row["chosen"] or row["recipe"] not in result["selection"]]
        print_comparison({**test, "rows": final_rows})
    elif val:
        print_notes(val)
    if stopped := sum(trial["status"] == "stopped" for trial in result["trials"]):
        print(f"ASHA stopped {stopped:,} of the {len(result['trials']):,} trials.")
    for recipe, best in result["best"].items():
        metrics = " and then ".join(result["selection"][recipe])
        first_run, *other_runs = best["runs"]
        path = first_run if "://" in first_run else os.path.relpath(first_run)
        other_seeds = ", with its other seeds beside it" if other_runs else ""
        print(f"The best of {recipe} by val {metrics} is {path}{other_seeds}")
