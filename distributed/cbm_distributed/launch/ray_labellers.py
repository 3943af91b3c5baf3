"""Runs the labellers of `cbm relabel` as Ray actors."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import pandas as pd
import ray

from cbm_core.allocator import keep_freed_memory
from cbm_core.errors import CbmError
from cbm_core.events import Emit
from cbm_core.plugins.registry import plugins_for_workers
from cbm_distributed.launch.capacity import await_workers
from cbm_distributed.launch.cluster import is_embedded
from cbm_distributed.launch.resources import Resources
from cbm_shards.relabel.labeller import Labeller, LabellerPool, LabellingTask


@contextmanager
def ray_labellers(create: Callable[[str, int], Labeller], resources: Resources, emit: Emit) -> Iterator[LabellerPool]:
    """Yield a pool with one labelling actor for each worker, and kill the actors afterwards.

    Args:
        create: Builds a labeller from a device type and a number of threads.
        resources: The workers. On a cluster, work begins when the first is up.
        emit: Receives notices about waiting for the cluster.
    """
    await_workers(resources if is_embedded() else replace(resources, workers=1), emit)  # the others join as they can
    options: dict[str, Any] = {"num_cpus": resources.cpus_per_worker, "num_gpus": resources.gpus_per_worker}
    options |= {"max_restarts": resources.max_restarts, "max_task_retries": resources.max_restarts}
    actor_class: Any = ray.remote(**options)(LabellerActor)
    arguments = plugins_for_workers(), create, resources.device_type, resources.cpus_per_worker
    actors = [actor_class.remote(*arguments) for _ in range(resources.workers)]
    try:
        (first,), _ = ray.wait([actor.free_bytes.remote() for actor in actors])  # others may still be scaling up
        share = resources.gpus_per_worker or (1 / resources.workers if is_embedded() else 1)
        yield LabellerPool(int(ray.get(first) * share), partial(_distribute_tasks, actors))
    except ray.exceptions.RayError as error:
        if isinstance(cause := getattr(error, "cause", None), CbmError | OSError):
            raise cause from None
        raise CbmError(f"A worker failed. Repeat the command to do what is left.\n{error}") from None
    finally:
        for actor in actors:
            ray.kill(actor)


def _distribute_tasks(
    actors: list[Any], tasks: Sequence[LabellingTask]
) -> Iterator[tuple[LabellingTask, pd.DataFrame]]:
    """Hand out `tasks` to whichever actor is free, and yield each task with its labels as it finishes.

    An actor gets its first task only after it has answered a call, so an actor that never starts holds no task.
    """
    actor_of_call = {actor.free_bytes.remote(): actor for actor in actors}
    waiting = iter(tasks)
    left = len(tasks)
    while left:
        (call,), _ = ray.wait(list(actor_of_call))
        actor = actor_of_call.pop(call)
        result = ray.get(call)
        if task := next(waiting, None):
            actor_of_call[actor.label.remote(task)] = actor
        if isinstance(result, tuple):  # and not the answer to that first call
            left -= 1
            yield result


class LabellerActor:
    """Holds one labeller in a Ray actor. Unpickling the argument `plugins` registers the plug-ins there."""

    def __init__(self, plugins: object, create: Callable[[str, int], Labeller], device: str, threads: int) -> None:
        keep_freed_memory()
        self.labeller = create(device, threads)

    def free_bytes(self) -> int:
        """Return how much memory the labeller's device has free."""
        return self.labeller.free_bytes()

    def label(self, task: LabellingTask) -> tuple[LabellingTask, pd.DataFrame]:
        """Return the task, and the labels of its images."""
        return self.labeller.label(task)
