"""Labellers as Ray actors."""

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
from cbm_core.plugins.registry import for_workers
from cbm_distributed.launch.capacity import await_workers
from cbm_distributed.launch.cluster import is_embedded
from cbm_distributed.launch.resources import Resources
from cbm_shards.relabel.labeller import Labeller, LabellerPool, Task


@contextmanager
def ray_labellers(create: Callable[[str, int], Labeller], resources: Resources, emit: Emit) -> Iterator[LabellerPool]:
    await_workers(resources if is_embedded() else replace(resources, workers=1), emit)  # the others join as they can
    each: dict[str, Any] = {"num_cpus": resources.cpus_per_worker, "num_gpus": resources.gpus_per_worker}
    each |= {"max_restarts": resources.max_restarts, "max_task_retries": resources.max_restarts}
    kind: Any = ray.remote(**each)(LabellerActor)
    arguments = for_workers(), create, resources.device_type, resources.cpus_per_worker
    actors = [kind.remote(*arguments) for _ in range(resources.workers)]
    try:
        (first,), _ = ray.wait([actor.free_bytes.remote() for actor in actors])  # others may still be scaling up
        share = resources.gpus_per_worker or (1 / resources.workers if is_embedded() else 1)
        yield LabellerPool(int(ray.get(first) * share), partial(_deal, actors))
    except ray.exceptions.RayError as error:
        if isinstance(cause := getattr(error, "cause", None), CbmError | OSError):
            raise cause from None
        raise CbmError(f"A worker failed. The same command does what is left.\n{error}") from None
    finally:
        for actor in actors:
            ray.kill(actor)


def _deal(actors: list[Any], tasks: Sequence[Task]) -> Iterator[tuple[Task, pd.DataFrame]]:
    """An actor gets a task only once it has answered, so one that is never scheduled holds nothing up."""
    asked = {actor.free_bytes.remote(): actor for actor in actors}
    waiting, left = iter(tasks), len(tasks)
    while left:
        (answer,), _ = ray.wait(list(asked))
        actor, result = asked.pop(answer), ray.get(answer)
        if task := next(waiting, None):
            asked[actor.label.remote(task)] = actor
        if isinstance(result, tuple):
            left -= 1
            yield result


class LabellerActor:
    def __init__(self, plugins: object, create: Callable[[str, int], Labeller], device: str, threads: int) -> None:
        keep_freed_memory()
        self.labeller = create(device, threads)

    def free_bytes(self) -> int:
        return self.labeller.free_bytes()

    def label(self, task: Task) -> tuple[Task, pd.DataFrame]:
        return self.labeller.label(task)
