"""Runs a sweep's tasks as trials of Ray Tune."""

import logging
import signal
import sys
import tempfile
import time
from contextlib import redirect_stdout
from functools import partial
from typing import Any

import ray
from ray import tune
from ray.tune.search import Searcher

from cbm_core.allocator import keep_freed_memory
from cbm_core.errors import Interrupted
from cbm_core.events import Emit, Event, Notice, Progress
from cbm_core.interruptions import StopRequest, stop_request_on
from cbm_core.plugins.registry import plugins_for_workers
from cbm_distributed.launch.capacity import await_workers
from cbm_distributed.launch.cluster import restoring_signal_handlers
from cbm_distributed.launch.environment import temporary_environment
from cbm_distributed.launch.event_queue import open_event_queue
from cbm_distributed.launch.preemption import watching_for_stop
from cbm_distributed.launch.ray_train import run_with_ray_train
from cbm_distributed.launch.resources import Resources, Slots, run_here
from cbm_distributed.launch.tasks import Task, TaskQueue, TaskResult

SECONDS_BETWEEN_REPORTS = 2  # a report blocks until the driver has read it
DRIVER_BYTES = 2**27  # the memory that the driver of a DDP trial asks Ray for
TUNE_SETTINGS = {
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_GLOBAL_CHECKPOINT_S": "1e9",  # a resume reads only our own records, never Tune's
    "RAY_AIR_NEW_OUTPUT": "0",
}


def run_with_ray_tune(queue: TaskQueue, slots: Slots, emit: Emit) -> None:
    """Run every task of `queue`, which records how each one ends.

    Args:
        queue: The tasks.
        slots: The workers of one task, and how many tasks may run at a time.
        emit: Receives notices about waiting for the cluster.

    Raises:
        KeyboardInterrupt: If Ctrl-C or SIGTERM left some tasks unfinished.
    """
    resources = slots.each
    await_workers(resources, emit)
    logging.getLogger("ray.tune").setLevel(logging.CRITICAL)
    # The driver of a DDP group holds no CPU or GPU, so drivers can never take what their workers wait for.
    held: dict[str, float] = {"memory": DRIVER_BYTES} if resources.workers > 1 else resources.bundle
    with (
        tempfile.TemporaryDirectory(prefix="cbm-ray-") as scratch,
        temporary_environment(TUNE_SETTINGS),
        open_event_queue() as event_queue,
        stop_request_on(signal.SIGTERM) as stop_request,
    ):
        trainable = tune.with_parameters(
            _trial, work=(plugins_for_workers(), queue.tasks), resources=resources, event_queue=event_queue
        )
        relay = _Relay(queue, stop_request, event_queue, resources.max_restarts)
        tuner = tune.Tuner(
            tune.with_resources(trainable, tune.PlacementGroupFactory([held])),
            tune_config=tune.TuneConfig(
                search_alg=_NextTask(queue, stop_request),
                num_samples=-1,
                max_concurrent_trials=_concurrent_trials(slots, len(queue.tasks)),
                reuse_actors=True,  # a new process takes seconds to import PyTorch
                trial_dirname_creator=lambda trial: str(trial.trial_id),
            ),
            run_config=tune.RunConfig(storage_path=scratch, verbose=0, callbacks=[relay]),
        )
        with restoring_signal_handlers(), redirect_stdout(sys.stderr), stop_request.watched():
            tuner.fit()
    if len(queue.results) < len(queue.tasks):  # Tune takes Ctrl-C for itself, stops the trials, and returns
        raise KeyboardInterrupt


def _concurrent_trials(slots: Slots, tasks: int) -> int:
    """Return how many of so many `tasks` Tune may start at a time.

    Ray queues single workers by itself. DDP trials are limited to those that fit, because a waiting trial's driver
    would take memory.
    """
    if slots.count or slots.each.workers == 1:
        return slots.count or tasks
    present = ray.cluster_resources()
    fits = min(present.get(name, 0) // (amount * slots.each.workers) for name, amount in slots.each.bundle.items())
    return max(1, int(fits))


def _trial(
    config: dict[str, str], work: tuple[object, dict[str, Task]], resources: Resources, event_queue: Any
) -> dict[str, Any]:
    """Run the task that `config` names, and return or report its `TaskResult`.

    `work` holds the plug-ins and all tasks. An unexpected error is raised again after it is reported, so that Tune
    starts a new process: a CUDA error spoils this one, and its node may be going away.
    """
    _, tasks = work  # unpickling the plug-ins, before the tasks, has registered them in this process
    keep_freed_memory()
    with watching_for_stop(event_queue, [ray.get_runtime_context().get_node_id()]) as stop_request:
        launch = partial(run_here if resources.workers == 1 else run_with_ray_train, resources, stop_request)
        try:
            return {"task_result": tasks[config["task"]].attempt(launch, _reporter())}
        except Interrupted:
            tune.report({"was_asked_to_stop": True})
            raise
        except Exception as error:
            tune.report({"task_result": TaskResult.from_unexpected_error(error)})
            raise


def _reporter() -> Emit:
    """Return a function that reports warnings to Tune's driver, and progress every few seconds."""
    last_report = time.monotonic()

    def report(event: Event) -> None:
        nonlocal last_report
        is_due = isinstance(event, Progress) and time.monotonic() - last_report > SECONDS_BETWEEN_REPORTS
        if is_due or (isinstance(event, Notice) and event.warning):
            tune.report({"event": event})
            last_report = time.monotonic()

    return report


class _OnTheDriver:
    """The state that our searcher and our callback share. It never leaves the driver."""

    def __init__(self, queue: TaskQueue, stop_request: StopRequest) -> None:
        super().__init__()
        self.queue = queue
        self.stop_request = stop_request

    def __getstate__(self) -> dict[str, Any]:
        """Pickle nothing. Tune pickles its settings for a restore, which we never ask for."""
        return {}


class _NextTask(_OnTheDriver, Searcher):
    """A Tune searcher that hands out the queue's tasks as they become ready."""

    def suggest(self, trial_id: str) -> Any:
        """Return the config of the next trial, None if no task is ready yet, or FINISHED."""
        if self.stop_request.is_asked or len(self.queue.results) == len(self.queue.tasks):
            return Searcher.FINISHED
        task = self.queue.take()
        return {"task": task.name} if task else None

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        """Do nothing, since `_Relay` records the result."""


class _Relay(_OnTheDriver, tune.Callback):
    """A Tune callback that tells the queue what the trials report, and restarts a task whose process died."""

    def __init__(self, queue: TaskQueue, stop_request: StopRequest, event_queue: Any, restarts: int) -> None:
        super().__init__(queue, stop_request)
        self.event_queue = event_queue
        self.restarts_left = dict.fromkeys(queue.tasks, restarts)

    def on_step_end(self, iteration: int, trials: Any, **info: Any) -> None:
        """Pass a stop request on to the trials."""
        if self.stop_request.is_asked:
            self.event_queue.request_stop.remote()

    def on_trial_start(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
        """Tell the watcher that a task has started."""
        self.queue.watcher.started(trial.config["task"])

    def on_trial_result(self, iteration: int, trials: Any, trial: Any, result: dict[str, Any], **info: Any) -> None:
        """Handle what a trial reports: its result, that it was asked to stop, or an event."""
        if "task_result" in result:
            self.queue.end(trial.config["task"], result["task_result"])
        elif "was_asked_to_stop" in result:
            self.restarts_left[trial.config["task"]] += 1  # the error that follows does not count as a failure
        else:
            self.queue.watcher.on_event(trial.config["task"], result["event"])

    def on_trial_error(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
        """Queue the task again, or record it as failed if it has no restarts left."""
        if (task := trial.config["task"]) in self.queue.results or self.stop_request.is_asked:
            return
        self.restarts_left[task] -= 1
        if self.restarts_left[task] < 0:
            reason = "Its process died, perhaps because it ran out of memory or lost its node."
            self.queue.end(task, TaskResult("FAILED", reason))
        else:
            self.queue.watcher.on_event(task, Notice("Its process ended early, so it starts again.", warning=True))
            self.queue.put_back(task)
