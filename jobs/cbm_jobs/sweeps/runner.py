"""Runs a sweep's unfinished trials, after the stages that they share, and keeps their records up to date."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import TypeVar

from cbm_core.config import RunConfig
from cbm_core.errors import LOWER_LR_HINT, UserError
from cbm_core.events import Emit, Event, Notice, Progress
from cbm_core.models.pretrained import store_pretrained_weights
from cbm_core.ranks import Worker
from cbm_core.storage.files import Location
from cbm_distributed.launch.launcher import run_tasks
from cbm_distributed.launch.resources import Slots, is_on_cluster
from cbm_distributed.launch.shared_stages import SharedStages
from cbm_distributed.launch.shared_storage import check_markers, run_after_checking_markers, storage_markers
from cbm_distributed.launch.tasks import Launch, Task, TaskResult
from cbm_distributed.run_folder import RunFolder
from cbm_distributed.worker.halving import Halving
from cbm_distributed.worker.training import train_run
from cbm_jobs.runs import run_records
from cbm_jobs.runs.attempts import begin_attempt, is_finished, recording_history
from cbm_jobs.runs.seen_images import (
    SeenImages,
    inherited_training_images,
    refuse_untraced,
    save_training_images,
    without_training_images,
)
from cbm_jobs.sweeps.checks import TrialChecks
from cbm_jobs.sweeps.folder import add_to_index
from cbm_jobs.sweeps.trials import Trial
from cbm_shards.format.dataset import Dataset

T = TypeVar("T")
FEATURE_TASKS_ON_A_CLUSTER = 8  # how many tasks share a pass over the images, if the number of slots is not limited
SECONDS_BETWEEN_UPDATES = 0.25
DIVERGES_AGAIN = "It would diverge again with these settings."


class TrialRunner:
    """Runs trials, and shows their progress. It is the `Watcher` of their tasks.

    Attributes:
        slots: The resources of one trial, and how many trials run at a time. It may be changed between calls of `run`.
        failures: Why each failed task has failed, by its name, over all calls of `run`.
    """

    def __init__(self, sweep: RunFolder, checks: TrialChecks, slots: Slots, emit: Emit) -> None:
        self.slots = slots
        self.failures: dict[str, str] = {}
        self._sweep = sweep
        self._checks = checks
        self._emit = emit
        self._data_by_init_from: dict[str | None, tuple[Dataset, SeenImages]] = {}
        self._pending: dict[str, Trial] = {}  # the trials that the current call of `run` trains, by name
        self._progress = _TaskProgress(0, emit)

    def run(
        self, trials: Sequence[Trial], halvings: Mapping[str, Halving] | None = None, analyses: Sequence[Task] = ()
    ) -> None:
        """Train the trials that have not finished, been stopped or diverged. A failure does not stop the others.

        Args:
            trials: They are added to the sweep's index.
            halvings: ASHA's stopping rule for the first seed of each point, by the trial's name.
            analyses: Further tasks. Each one names the trial that it needs, and runs after it.
        """
        add_to_index(self._sweep, trials)
        halvings = halvings or {}
        first_seeds = {trial.label: trial.name for trial in trials if trial.name in halvings}
        self._stop_seeds_of_stopped_points(trials, first_seeds)

        self._pending = {}
        diverged = set()
        for trial in trials:
            run = self._sweep.trial(trial.name)
            record = run.record()
            if record and record.diverged:
                diverged.add(trial.name)
                self.failures[trial.name] = record.error or ""
            elif not (is_finished(run) or (record and record.status == "STOPPED")):
                self._pending[trial.name] = trial
        if done := len(trials) - len(self._pending):
            self._emit(Notice(f"{done:,} of {len(trials):,} are done already."))

        tasks = self._training_tasks(halvings, first_seeds)
        for task in analyses:
            if diverged.isdisjoint(task.needs):
                tasks.append(replace(task, needs=tuple(name for name in task.needs if name in self._pending)))
        self._run_tasks(tasks)

    def started(self, task: str) -> None:
        """Note that a task has started, and write its record if it is a trial."""
        if trial := self._pending.get(task):
            self._begin_record(trial)
        self._progress.start(task)

    def on_event(self, task: str, event: Event) -> None:
        """Show a task's progress or its warning."""
        self._progress.update(task, event)

    def ended(self, task: str, task_result: TaskResult) -> None:
        """Record and show how a task has ended. It may never have started, if a task that it needs did not finish."""
        if task_result.diverged and task_result.reason:  # a single run is told to change its settings; a trial cannot
            task_result = replace(task_result, reason=task_result.reason.replace(LOWER_LR_HINT, DIVERGES_AGAIN))
        outcome = task_result.reason or ""
        if trial := self._pending.get(task):
            if task not in self._progress.running:
                self._begin_record(trial)
            self._end_record(trial, task_result)
            outcome = outcome or self._format_val_scores(trial)
        if task_result.status == "FAILED":
            self.failures[task] = task_result.reason or ""
        self._progress.end(task, task_result, outcome)

    def _stop_seeds_of_stopped_points(self, trials: Sequence[Trial], first_seeds: Mapping[str, str]) -> None:
        """Mark a trial as stopped if ASHA has stopped its point's first seed, in case a kill came between the two."""
        for trial in trials:
            first = self._sweep.trial(first_seeds.get(trial.label, trial.name)).record()
            if first and first.status == "STOPPED" and self._sweep.trial(trial.name).record() is None:
                self._begin_record(trial)
                self._end_record(trial, TaskResult("STOPPED", first.error))

    def _training_tasks(self, halvings: Mapping[str, Halving], first_seeds: Mapping[str, str]) -> list[Task]:
        """Return a task for each stage that the pending trials share, and then one for each pending trial.

        `first_seeds` names, by a point's label, the trial that ASHA judges. The point's other seeds wait for it.
        """
        store = self._sweep.store()
        sharing = SharedStages({name: trial.config for name, trial in self._pending.items()})
        tasks = sharing.tasks(self._data_for, store, self.slots.count or FEATURE_TASKS_ON_A_CLUSTER)
        for name, trial in self._pending.items():
            needs = sharing.needed_by(name)
            first_seed = first_seeds.get(trial.label, name)
            if first_seed != name and first_seed in self._pending:
                needs += (first_seed,)
            data = self._data_for(trial.config).folder
            work = partial(_train_trial, trial.config, data, self._sweep.trial(name), store, halvings.get(name))
            tasks.append(Task(name, work, needs))
        return tasks

    def _run_tasks(self, tasks: Sequence[Task]) -> None:
        store = self._sweep.store()
        self._progress = _TaskProgress(len(tasks), self._emit)
        if is_on_cluster():
            configs = [trial.config for trial in self._pending.values()]
            for config in {(config.backbone, config.image_size): config for config in configs}.values():
                store_pretrained_weights(config, store)
        with storage_markers(self._checks.dataset.folder, self._sweep.path, store) as marks:
            checked_tasks = [replace(task, work=partial(_check_storage_and_work, marks, task)) for task in tasks]
            run_tasks(checked_tasks, self.slots, self, self._emit)

    def _data_for(self, config: RunConfig) -> Dataset:
        """Return the data that a trial with this config trains and is scored on."""
        return self._unseen_data_and_seen_images(config)[0]

    def _unseen_data_and_seen_images(self, config: RunConfig) -> tuple[Dataset, SeenImages]:
        """Return the data without the val and test images that `init_from` has trained on, and all that it has seen."""
        if config.init_from not in self._data_by_init_from:
            dataset = self._checks.dataset
            seen = inherited_training_images(config, dataset)
            refuse_untraced(seen)
            unseen = without_training_images(dataset, seen, self._sweep.store(), self._emit)
            for split in dataset.manifest.splits.keys() - unseen.manifest.splits.keys():
                raise UserError(f"{config.init_from} has trained on all of {split}, so its trials cannot be compared.")
            self._data_by_init_from[config.init_from] = unseen, seen
        return self._data_by_init_from[config.init_from]

    def _begin_record(self, trial: Trial) -> None:
        """Write the trial's run.json and config.yaml, and the list of images that it will have seen."""
        run = self._sweep.trial(trial.name)
        dataset = self._checks.dataset
        weights = self._checks.check(trial.config).weights
        store = self._sweep.store()
        begin_attempt(run, trial.recipe, trial.config, dataset, weights, store, self.slots.each, self._sweep.record())
        save_training_images(run, trial.config, *self._unseen_data_and_seen_images(trial.config))

    def _end_record(self, trial: Trial, task_result: TaskResult) -> None:
        """Write how the trial has ended to its run.json."""
        run = self._sweep.trial(trial.name)
        run_records.set_status(run, task_result.status, task_result.reason)
        if task_result.diverged and (record := run.record()):
            run.write_record(record.model_copy(update={"diverged": True}))

    def _format_val_scores(self, trial: Trial) -> str:
        """Return a finished trial's main val metrics as text. A retrained trial has none of its own."""
        if trial.config.retrain:
            return ""
        val = (self._sweep.trial(trial.name).metrics() or {}).get("val", {})
        names = [name for name in self._checks.check(trial.config).metrics if name in val]
        return "  ".join(f"val {name} {val[name]:.4f}" for name in names)


class _TaskProgress:
    """Shows many tasks as one progress bar, with a line for each task that ends."""

    def __init__(self, task_count: int, emit: Emit) -> None:
        self.running: dict[str, str] = {}  # what each running task is doing
        self._task_count = task_count
        self._ended_count = 0
        self._emit = emit
        self._shown_at = 0.0
        self._furthest_share: dict[str, float] = {}  # a task may count from zero several times; the bar never goes back
        self._shown_warnings: set[Event] = set()

    def start(self, task: str) -> None:
        """Count `task` as running."""
        self.running[task] = "starting"
        self._show_bar()

    def update(self, task: str, event: Event) -> None:
        """Show an `event` of a running `task`, if it is progress or a warning that no task has given yet."""
        if isinstance(event, Progress):
            share = event.done / event.total
            self.running[task] = f"{event.task} {share:.0%}"
            self._furthest_share[task] = max(self._furthest_share.get(task, 0), min(0.99, share))
            if time.monotonic() - self._shown_at > SECONDS_BETWEEN_UPDATES:
                self._show_bar()
        elif isinstance(event, Notice) and event.warning and event not in self._shown_warnings:
            self._shown_warnings.add(event)
            self._emit(Notice(f"{task}: {event.text}", warning=True))

    def end(self, task: str, task_result: TaskResult, outcome: str) -> None:
        """Show a line with the status and the duration of `task`, followed by the text `outcome`."""
        self.running.pop(task, None)
        self._ended_count += 1
        duration = f" in {timedelta(seconds=round(task_result.seconds))}" if task_result.seconds else ""
        line = f"[{self._ended_count}/{self._task_count}] {task} {task_result.status.lower()}{duration}. {outcome}"
        self._emit(Notice(line.rstrip()))
        self._show_bar()

    def _show_bar(self) -> None:
        self._shown_at = time.monotonic()
        states = list(self.running.values())
        detail = f"{len(states)} running: {', '.join(states[:3])}" if states else ""
        done = self._ended_count + sum(self._furthest_share.get(task, 0) for task in self.running)
        self._emit(Progress("sweep", round(100 * done), 100 * self._task_count, detail))


def _train_trial(
    config: RunConfig,
    data: Location,
    run: RunFolder,
    store: Location,
    halving: Halving | None,
    launch: Launch,
    emit: Emit,
) -> None:
    """Train one trial on its workers, and append its curves to the history in its folder."""
    with recording_history(run, emit) as record_or_show:
        launch(partial(train_run, config, data, run.path, store, halving=halving), record_or_show)


def _check_storage_and_work(marks: Sequence[Path], task: Task, launch: Launch, emit: Emit) -> None:
    """Do a task's work, after checking that its process and its workers can see the files `marks`."""

    def launch_with_check(job: Callable[[Worker], T], emit: Emit) -> T:
        return launch(partial(run_after_checking_markers, marks, job), emit)

    check_markers(marks)
    task.work(launch_with_check, emit)
