"""Describes the trials, shared stages and resources of a sweep before it starts."""

from collections.abc import Sequence

from cbm_core.storage.files import PathLike, to_location
from cbm_distributed.launch.resources import Resources, Slots
from cbm_distributed.launch.shared_stages import SharedStages
from cbm_distributed.run_folder import RunFolder
from cbm_jobs.sweeps.outputs import summarise_trial
from cbm_jobs.sweeps.results import StoredStages, TrainingPlan
from cbm_jobs.sweeps.trials import Trial


def plan_training(folder: RunFolder, trials: Sequence[Trial], slots: Slots, stages: PathLike | None) -> TrainingPlan:
    """Return the work that the trials need. Nothing is trained or written.

    Args:
        folder: The sweep's folder, which need not exist yet.
        trials: All the trials, also those that have finished.
        slots: The resources of one trial, and how many trials run at a time.
        stages: The folder of stages, if it is shared with other sweeps.
    """
    stored: StoredStages | None = None
    if stages:
        store = to_location(stages)
        stored = {"folder": str(store), "stages": len(list(store.glob("*/stage.json")))}
    sharing = SharedStages({trial.name: trial.config for trial in trials})
    return {
        "trials": [summarise_trial(folder, trial) for trial in trials],
        "shared_stages": {name.removeprefix("stage "): sharing.users[stage] for stage, name in sharing.shared.items()},
        "trainings": sharing.trainings(),
        "stored": stored,
        "resources": {
            "parallel": slots.count,
            "workers": slots.each.workers,
            "cpus_per_worker": slots.each.cpus_per_worker,
            "gpus_per_worker": slots.each.gpus_per_worker,
        },
    }


def plan_sentence(plan: TrainingPlan) -> str:
    """Return a sentence that counts the plan's trials and trainings, and names its resources."""
    resources = plan["resources"]
    per_trial = Resources(resources["workers"], resources["cpus_per_worker"], resources["gpus_per_worker"])
    trials = _count_with_noun(len(plan["trials"]), "trial")
    trainings = _count_with_noun(sum(plan["trainings"].values()), "training")
    by_method = ", ".join(f"{count:,} {method}" for method, count in plan["trainings"].items())
    sentence = f"{trials} from {trainings} ({by_method}): {Slots(per_trial, resources['parallel'])}."
    if stored := plan["stored"]:
        finished = _count_with_noun(stored["stages"], "finished stage")
        sentence += f" {stored['folder']} has {finished} to reuse, if they fit."
    return sentence


def _count_with_noun(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"
