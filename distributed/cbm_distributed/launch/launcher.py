"""Decides whether work runs in this process or on Ray, and runs it there."""

import signal
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Protocol, TypeVar

from cbm_core.events import Emit
from cbm_core.interruptions import interrupting_signals, stop_request_on
from cbm_core.ranks import Worker
from cbm_distributed.launch.cluster import ray_session
from cbm_distributed.launch.resources import Resources, Slots, is_connected, is_on_cluster, run_here
from cbm_distributed.launch.tasks import Task, TaskQueue, TaskResult, Watcher
from cbm_shards.relabel.labeller import Labeller, LabellerPool

T = TypeVar("T")
CreateLabeller = Callable[[str, int], Labeller]  # from a device and a number of threads


class Launcher(Protocol):
    """Runs work on a set of workers."""

    def run(self, job: Callable[[Worker], T], emit: Emit) -> T:
        """Run `job` on every rank, pass on the leader's events, and return the leader's result."""

    def run_tasks(self, queue: TaskQueue, parallel: int | None, emit: Emit) -> None:
        """Run the tasks of `queue`, each on its own workers and `parallel` at a time (None: as many as fit)."""

    def labellers(self, create: CreateLabeller, emit: Emit) -> AbstractContextManager[LabellerPool]:
        """Open a pool with one labeller for each worker. `create` builds a labeller on that worker."""


def launcher_for(resources: Resources, on_ray: bool = False) -> Launcher:
    """Return a launcher that uses this process for one local worker, and otherwise Ray. `on_ray` forces Ray."""
    needs_ray = on_ray or resources.workers > 1 or is_on_cluster()
    return RayLauncher(resources) if needs_ray else LocalLauncher(resources)


def run_tasks(tasks: Sequence[Task], slots: Slots, watcher: Watcher, emit: Emit) -> dict[str, TaskResult]:
    """Run tasks, each after those that it needs. When one fails, only the tasks that need it are skipped.

    Args:
        tasks: The tasks, in the order in which to start them.
        slots: The workers of one task, and how many tasks may run at a time.
        watcher: Is told when a task starts, sends an event and ends.
        emit: Receives notices about the cluster.

    Returns:
        How each task ended, by its name.
    """
    queue = TaskQueue(tasks, watcher)
    side_by_side = min(slots.count or 1, len(tasks)) > 1
    if tasks:
        launcher_for(slots.each, on_ray=side_by_side or is_connected()).run_tasks(queue, slots.count, emit)
    return queue.results


@dataclass(frozen=True)
class LocalLauncher:
    """Runs work in this process, as a single worker."""

    resources: Resources

    def run(self, job: Callable[[Worker], T], emit: Emit) -> T:
        """Run `job` and return its result. Ctrl-C or SIGTERM asks it to save a checkpoint and end."""
        with stop_request_on(*interrupting_signals()) as stop_request:
            return run_here(self.resources, stop_request, job, emit)

    def run_tasks(self, queue: TaskQueue, parallel: int | None, emit: Emit) -> None:
        """Run the tasks of `queue` one after another, whatever `parallel` is. A task's exception becomes its result."""
        while task := queue.take():
            queue.watcher.started(task.name)
            try:
                result = task.attempt(self.run, partial(queue.watcher.on_event, task.name))
            except Exception as error:
                result = TaskResult.from_unexpected_error(error)
            queue.end(task.name, result)

    @contextmanager
    def labellers(self, create: CreateLabeller, emit: Emit) -> Iterator[LabellerPool]:
        """Yield a pool of one labeller, which `create` builds in this process."""
        labeller = create(self.resources.device_type, self.resources.cpus_per_worker)
        yield LabellerPool(labeller.free_bytes(), lambda tasks: map(labeller.label, tasks))


@dataclass(frozen=True)
class RayLauncher:
    """Runs work on Ray.

    Ray reads its settings when it is imported, so each method imports it inside the session.
    """

    resources: Resources

    def run(self, job: Callable[[Worker], T], emit: Emit) -> T:
        """Run `job` on Ray Train's workers, pass on the leader's events, and return the leader's result."""
        # Ray Train takes SIGINT for itself.
        with ray_session(self.resources, emit), stop_request_on(signal.SIGTERM) as stop_request:
            from cbm_distributed.launch.ray_train import run_with_ray_train

            return run_with_ray_train(self._resources_with_cpus(emit), stop_request, job, emit)

    def run_tasks(self, queue: TaskQueue, parallel: int | None, emit: Emit) -> None:
        """Run the tasks of `queue` with Ray Tune, `parallel` at a time (None: as many as fit)."""
        with ray_session(Slots(self.resources, parallel).total, emit):
            from cbm_distributed.launch.ray_tune import run_with_ray_tune

            run_with_ray_tune(queue, Slots(self._resources_with_cpus(emit), parallel), emit)

    @contextmanager
    def labellers(self, create: CreateLabeller, emit: Emit) -> Iterator[LabellerPool]:
        """Yield a pool of Ray actors, each with a labeller that `create` builds."""
        with ray_session(self.resources, emit):
            from cbm_distributed.launch.ray_labellers import ray_labellers

            with ray_labellers(create, self._resources_with_cpus(emit, least=1), emit) as pool:
                yield pool

    def _resources_with_cpus(self, emit: Emit, least: int | None = None) -> Resources:
        """Return the resources with each worker's CPUs filled in. That may wait until `least` workers are up."""
        from cbm_distributed.launch.capacity import with_share_of_cpus

        return with_share_of_cpus(self.resources, least or self.resources.min_workers or self.resources.workers, emit)
