"""Runs a sweep's tasks as Ray Tune's trials."""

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
from cbm_core.plugins.registry import for_workers
from cbm_distributed.launch.capacity import await_workers
from cbm_distributed.launch.cluster import own_signal_handlers
from cbm_distributed.launch.event_queue import open_event_queue
from cbm_distributed.launch.preemption import watching
from cbm_distributed.launch.ray_patches import environment
from cbm_distributed.launch.ray_train import run_with_ray_train
from cbm_distributed.launch.resources import Resources, Slots, run_here
from cbm_distributed.launch.tasks import Task, TaskQueue, TaskResult

SECONDS_BETWEEN_REPORTS = 2  # each waits for the driver
DRIVER_BYTES = 2**27
QUIET = {
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_GLOBAL_CHECKPOINT_S": "1e9",  # our records are the truth, and Tune's are never read
    "RAY_AIR_NEW_OUTPUT": "0",
}


def run_with_ray_tune(queue: TaskQueue, slots: Slots, emit: Emit) -> None:
    await_workers(each := slots.each, emit)
    logging.getLogger("ray.tune").setLevel(logging.CRITICAL)
    # The driver of a DDP group holds no CPU or GPU, so drivers can never take what their workers wait for.
    held: dict[str, float] = {"memory": DRIVER_BYTES} if each.workers > 1 else each.bundle
    with (
        tempfile.TemporaryDirectory(prefix="cbm-ray-") as scratch,
        environment(QUIET),
        open_event_queue() as event_queue,
        stop_request_on(signal.SIGTERM) as stop_request,
    ):
        trainable = tune.with_parameters(_trial, work=(for_workers(), queue.tasks), each=each, event_queue=event_queue)
        relay = _Relay(queue, stop_request, event_queue, each.max_restarts)
        tuner = tune.Tuner(
            tune.with_resources(trainable, tune.PlacementGroupFactory([held])),
            tune_config=tune.TuneConfig(
                search_alg=_NextTask(queue, stop_request),
                num_samples=-1,
                max_concurrent_trials=_at_once(slots, len(queue.tasks)),
                reuse_actors=True,  # a new process takes seconds to import PyTorch
                trial_dirname_creator=lambda trial: str(trial.trial_id),
            ),
            run_config=tune.RunConfig(storage_path=scratch, verbose=0, callbacks=[relay]),
        )
        with own_signal_handlers(), redirect_stdout(sys.stderr), stop_request.watched():
            tuner.fit()
    if len(queue.results) < len(queue.tasks):  # Tune takes Ctrl-C for itself, stops the trials, and returns
        raise KeyboardInterrupt


def _at_once(slots: Slots, tasks: int) -> int:
    """Ray queues single workers by itself. A DDP group's driver would take memory while it waited."""
    if slots.count or slots.each.workers == 1:
        return slots.count or tasks
    present = ray.cluster_resources()
    fits = min(present.get(name, 0) // (amount * slots.each.workers) for name, amount in slots.each.bundle.items())
    return max(1, int(fits))


def _trial(
    config: dict[str, str], work: tuple[object, dict[str, Task]], each: Resources, event_queue: Any
) -> dict[str, Any]:
    """After any error Tune starts a new process. A CUDA error spoils this one, and its node may be going away."""
    _, tasks = work  # the plug-ins were registered here when they were unpickled, ahead of the tasks
    keep_freed_memory()
    with watching(event_queue, [ray.get_runtime_context().get_node_id()]) as stop_request:
        launch = partial(run_here if each.workers == 1 else run_with_ray_train, each, stop_request)
        try:
            return {"task_result": tasks[config["task"]].attempt(launch, _reporter())}
        except Interrupted:
            tune.report({"was_asked_to_stop": True})
            raise
        except Exception as error:
            tune.report({"task_result": TaskResult.unforeseen(error)})
            raise


def _reporter() -> Emit:
    last_report = time.monotonic()

    def report(event: Event) -> None:
        nonlocal last_report
        is_due = isinstance(event, Progress) and time.monotonic() - last_report > SECONDS_BETWEEN_REPORTS
        if is_due or (isinstance(event, Notice) and event.warning):
            tune.report({"event": event})
            last_report = time.monotonic()

    return report


class _OnTheDriver:
    def __init__(self, queue: TaskQueue, stop_request: StopRequest) -> None:
        super().__init__()
        self.queue, self.stop_request = queue, stop_request

    def __getstate__(self) -> dict[str, Any]:
        """Tune pickles its settings for a restore, which we never ask for."""
        return {}


class _NextTask(_OnTheDriver, Searcher):
    def suggest(self, trial_id: str) -> Any:
        if self.stop_request.is_asked or len(self.queue.results) == len(self.queue.tasks):
            return Searcher.FINISHED
        return (task := self.queue.take()) and {"task": task.name}

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        """`_Relay` records it."""


class _Relay(_OnTheDriver, tune.Callback):
    def __init__(self, queue: TaskQueue, stop_request: StopRequest, event_queue: Any, restarts: int) -> None:
        super().__init__(queue, stop_request)
        self.event_queue, self.restarts_left = event_queue, dict.fromkeys(queue.tasks, restarts)

    def on_step_end(self, iteration: int, trials: Any, **info: Any) -> None:
        if self.stop_request.is_asked:
            self.event_queue.request_stop.remote()

    def on_trial_start(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
        self.queue.watcher.started(trial.config["task"])

    def on_trial_result(self, iteration: int, trials: Any, trial: Any, result: dict[str, Any], **info: Any) -> None:
        if "task_result" in result:
            self.queue.end(trial.config["task"], result["task_result"])
        elif "was_asked_to_stop" in result:
            self.restarts_left[trial.config["task"]] += 1  # it is no failure
        else:
            self.queue.watcher.heard(trial.config["task"], result["event"])

    def on_trial_error(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
        if (task := trial.config["task"]) in self.queue.results or self.stop_request.is_asked:
            return
        self.restarts_left[task] -= 1
        if self.restarts_left[task] < 0:
            self.queue.end(task, TaskResult("FAILED", "Its process died, perhaps for want of memory."))
        else:
            self.queue.watcher.heard(task, Notice("Its process ended early, so it starts again.", warning=True))
            self.queue.put_back(task)
