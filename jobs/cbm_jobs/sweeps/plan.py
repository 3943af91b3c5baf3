"""Describes a sweep's trials, shared stages and resources before it starts."""

from collections.abc import Mapping, Sequence
from typing import Any

from cbm_core.storage.files import PathLike, locate
from cbm_distributed.launch.resources import Resources, Slots
from cbm_distributed.launch.shared_stages import SharedStages
from cbm_distributed.run_folder import RunFolder
from cbm_jobs.common.tables import print_rows
from cbm_jobs.sweeps.results import trial_row
from cbm_jobs.sweeps.trials import Trial

PER_TRIAL = ("workers", "cpus_per_worker", "gpus_per_worker")


def describe_plan(folder: RunFolder, trials: Sequence[Trial], slots: Slots, stages: PathLike | None) -> dict[str, Any]:
    store = locate(stages) if stages else None
    plan = SharedStages({trial.name: trial.config for trial in trials})
    return {
        "trials": [trial_row(folder, trial) for trial in trials],
        "shared_stages": {name.removeprefix("stage "): plan.users[stage] for stage, name in plan.shared.items()},
        "trainings": plan.trainings(),
        "stored": store and {"folder": str(store), "stages": len(list(store.glob("*/stage.json")))},
        "resources": {"parallel": slots.count, **{key: getattr(slots.each, key) for key in PER_TRIAL}},
    }


def plan_sentence(plan: Mapping[str, Any]) -> str:
    each = dict(plan["resources"])
    count, trainings = each.pop("parallel"), plan["trainings"]
    kinds = ", ".join(f"{number:,} {name}" for name, number in trainings.items())
    stored = plan["stored"]
    reuse = (
        f" {stored['folder']} has {_counted(stored['stages'], 'finished stage')} to reuse, if they fit."
        if stored
        else ""
    )
    return (
        f"{_counted(len(plan['trials']), 'trial')} from {_counted(sum(trainings.values()), 'training')} ({kinds}): "
        f"{Slots(Resources(**each), count)}.{reuse}"
    )


def print_plan(plan: Mapping[str, Any]) -> None:
    shared: dict[str, list[str]] = {trial["name"]: [] for trial in plan["trials"]}
    for stage, users in plan["shared_stages"].items():
        for user in users:
            shared[user].append(stage)
    rows = [{"trial": t["name"], "status": t["status"], "shares": ", ".join(shared[t["name"]])} for t in plan["trials"]]
    print_rows(rows)
    print_rows([{"shared stage": name, "trials": len(users)} for name, users in plan["shared_stages"].items()])
    print(f"\n{plan_sentence(plan)}")
    for recipe, epochs in plan.get("asha", {}).items():
        print(f"ASHA judges the trials of {recipe} after these epochs: {', '.join(map(str, epochs))}.")
    for recipe, metrics in plan.get("selection", {}).items():
        again = ", and trained again on train and val" * (recipe in plan["retrains"])
        print(f"The best of {recipe} is chosen by val {' and then '.join(metrics)}{again}.")


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
