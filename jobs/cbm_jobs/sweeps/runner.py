"""Runs a sweep's unfinished trials, after the stages that they share, and updates their records."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import TypeVar

from cbm_core.config import RunConfig
from cbm_core.errors import LOWER_RATE, UserError
from cbm_core.events import Emit, Event, Notice, Progress
from cbm_core.models.pretrained import stage_weights
from cbm_core.ranks import Worker
from cbm_core.storage.files import Location
from cbm_distributed.launch.launcher import run_tasks
from cbm_distributed.launch.resources import Slots, is_on_cluster
from cbm_distributed.launch.shared_stages import SharedStages
from cbm_distributed.launch.shared_storage import after_checking, check_marks, marks_in
from cbm_distributed.launch.tasks import Launch, Task, TaskResult
from cbm_distributed.run_folder import RunFolder
from cbm_distributed.worker.halving import Halving
from cbm_distributed.worker.training import train_run
from cbm_jobs.runs import run_records
from cbm_jobs.runs.attempts import begin_attempt, is_finished, recording_history
from cbm_jobs.runs.seen_images import SeenImages, refuse_untraced, save_seen, seen_before, unseen_data
from cbm_jobs.sweeps.checks import Checks
from cbm_jobs.sweeps.folder import list_trials
from cbm_jobs.sweeps.trials import Trial
from cbm_shards.format.dataset import Dataset

T = TypeVar("T")
SHARES_ON_A_CLUSTER = 8
SECONDS_BETWEEN_UPDATES = 0.25
FOR_GOOD = "It will again, at these settings."  # in a record, this marks a trial that has diverged


class TrialRunner:
    def __init__(self, sweep: RunFolder, checks: Checks, slots: Slots, emit: Emit) -> None:
        self.sweep, self.checks, self.slots, self.emit = sweep, checks, slots, emit
        self.failures: dict[str, str] = {}
        self._starts: dict[str | None, tuple[Dataset, SeenImages]] = {}  # by `init_from`

    def run(
        self, trials: Sequence[Trial], halvings: Mapping[str, Halving] | None = None, after: Sequence[Task] = ()
    ) -> None:
        """Each task of `after` names the trial that it needs."""
        list_trials(self.sweep, trials)
        halvings = halvings or {}
        first_seeds = {trial.label: trial.name for trial in trials if trial.name in halvings}
        for trial in trials:  # a kill may have come between stopping a first seed and the others
            leader = self.sweep.trial(first_seeds.get(trial.label, trial.name)).record()
            if leader and leader.status == "STOPPED" and self.sweep.trial(trial.name).record() is None:
                self._record_end(trial, TaskResult("STOPPED", leader.error))
        diverged = {trial.name: reason for trial in trials if (reason := self._divergence(trial))}
        self.failures |= diverged
        self._left = {trial.name: trial for trial in trials if not (trial.name in diverged or self._is_over(trial))}
        after = [task for task in after if diverged.keys().isdisjoint(task.needs)]
        if done := len(trials) - len(self._left):
            self.emit(Notice(f"{done:,} of {len(trials):,} are done already."))

        dataset, store = self.checks.dataset, self.sweep.store()
        plan = SharedStages({name: trial.config for name, trial in self._left.items()})
        tasks = plan.tasks(self._data_for, store, self.slots.count or SHARES_ON_A_CLUSTER)
        for name, trial in self._left.items():
            leader_name = first_seeds.get(trial.label, name)
            leaders = (leader_name,) if leader_name != name and leader_name in self._left else ()
            data = self._data_for(trial.config).folder
            work = partial(_train, trial.config, data, self.sweep.trial(name), store, halvings.get(name))
            tasks.append(Task(name, work, (*plan.needed_by(name), *leaders)))
        tasks += [Task(task.name, task.work, tuple(n for n in task.needs if n in self._left)) for task in after]

        self._total, self._done, self._shown_at = len(tasks), 0, 0.0
        self._running: dict[str, str] = {}
        self._furthest: dict[str, float] = {}  # a task's passes each count from zero
        self._warned: set[Event] = set()
        if is_on_cluster():
            for config in {(t.config.backbone, t.config.image_size): t.config for t in self._left.values()}.values():
                stage_weights(config, store)
        with marks_in(dataset.folder, self.sweep.path, store) as marks:
            checked = [replace(task, work=partial(_on_shared_storage, marks, task)) for task in tasks]
            run_tasks(checked, self.slots, self, self.emit)

    def started(self, task: str) -> None:
        self._running[task] = "starting"
        if trial := self._left.get(task):
            self._begin(trial)
        self._show_progress()

    def heard(self, task: str, event: Event) -> None:
        if isinstance(event, Progress):
            self._running[task] = f"{event.task} {event.done / event.total:.0%}"
            self._furthest[task] = max(self._furthest.get(task, 0), min(0.99, event.done / event.total))
            if time.monotonic() - self._shown_at > SECONDS_BETWEEN_UPDATES:
                self._show_progress()
        elif isinstance(event, Notice) and event.warning and event not in self._warned:
            self._warned.add(event)
            self.emit(Notice(f"{task}: {event.text}", warning=True))

    def ended(self, task: str, task_result: TaskResult) -> None:
        if task_result.reason:  # the advice for a single run, which is to change its settings
            task_result = replace(task_result, reason=task_result.reason.replace(LOWER_RATE, FOR_GOOD))
        has_started = self._running.pop(task, None) is not None
        self._done += 1
        if trial := self._left.get(task):
            self._record_end(trial, task_result, has_started)
        if task_result.status == "FAILED":
            self.failures[task] = task_result.reason or ""
        took = f" in {timedelta(seconds=round(task_result.seconds))}" if task_result.seconds else ""
        outcome = task_result.reason or (self._scores(trial) if trial else "")
        line = f"[{self._done}/{self._total}] {task} {task_result.status.lower()}{took}. {outcome}"
        self.emit(Notice(line.rstrip()))
        self._show_progress()

    def _data_for(self, config: RunConfig) -> Dataset:
        return self._start_of(config)[0]

    def _start_of(self, config: RunConfig) -> tuple[Dataset, SeenImages]:
        """The data without the val and test images that `init_from` has trained on, and all that it has trained on."""
        if config.init_from not in self._starts:
            dataset = self.checks.dataset
            refuse_untraced(inherited := seen_before(config, dataset))
            unseen = unseen_data(dataset, inherited, self.sweep.store(), self.emit)
            for split in dataset.manifest.splits.keys() - unseen.manifest.splits.keys():
                raise UserError(f"{config.init_from} has trained on all of {split}, so its trials cannot be compared.")
            self._starts[config.init_from] = unseen, inherited
        return self._starts[config.init_from]

    def _is_over(self, trial: Trial) -> bool:
        run = self.sweep.trial(trial.name)
        return is_finished(run) or ((record := run.record()) is not None and record.status == "STOPPED")

    def _divergence(self, trial: Trial) -> str | None:
        record = self.sweep.trial(trial.name).record()
        return record.error if record and record.status == "FAILED" and FOR_GOOD in (record.error or "") else None

    def _begin(self, trial: Trial) -> None:
        weights = self.checks.of(trial.config).weights
        run, dataset, store = self.sweep.trial(trial.name), self.checks.dataset, self.sweep.store()
        begin_attempt(run, trial.recipe, trial.config, dataset, weights, store, self.slots.each, self.sweep.record())
        save_seen(run, trial.config, *self._start_of(trial.config))

    def _record_end(self, trial: Trial, task_result: TaskResult, has_started: bool = False) -> None:
        if not has_started:
            self._begin(trial)
        run_records.set_status(self.sweep.trial(trial.name), task_result.status, task_result.reason)

    def _scores(self, trial: Trial) -> str:
        val = (self.sweep.trial(trial.name).metrics() or {}).get("val", {})
        names = [name for name in self.checks.of(trial.config).metrics if name in val and not trial.config.retrain]
        return "  ".join(f"val {name} {val[name]:.4f}" for name in names)

    def _show_progress(self) -> None:
        self._shown_at = time.monotonic()
        states = list(self._running.values())
        detail = f"{len(states)} running: {', '.join(states[:3])}" if states else ""
        done = self._done + sum(self._furthest.get(task, 0) for task in self._running)
        self.emit(Progress("sweep", round(100 * done), 100 * self._total, detail))


def _train(
    config: RunConfig,
    data: Location,
    run: RunFolder,
    store: Location,
    halving: Halving | None,
    launch: Launch,
    emit: Emit,
) -> None:
    with recording_history(run, emit) as recording:
        launch(partial(train_run, config, data, run.path, store, halving=halving), recording)


def _on_shared_storage(marks: Sequence[Path], task: Task, launch: Launch, emit: Emit) -> None:
    def checking(job: Callable[[Worker], T], emit: Emit) -> T:
        return launch(partial(after_checking, marks, job), emit)

    check_marks(marks)
    task.work(checking, emit)
