"""Runs a function on each node of a cluster, for `cbm doctor`."""

from collections.abc import Callable
from typing import Any, TypeVar

import ray
from ray._private.state import available_resources_per_node
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from cbm_core.events import Emit
from cbm_distributed.launch.capacity import NoRoom, await_workers
from cbm_distributed.launch.resources import Resources

T = TypeVar("T")
SECONDS_FOR_A_NODE = 300
ALL_GPUS_VISIBLE = {"env_vars": {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}}  # also those that are in use


def wake_workers(emit: Emit) -> str:
    """A cluster that has scaled to zero is asked for two workers, with GPUs if it can have any. Say what it has."""
    if not ray.cluster_resources().get("CPU"):
        try:
            await_workers(Resources(2, 1, 1, min_workers=1), emit)
        except NoRoom:
            await_workers(Resources(2, 1, 0, min_workers=1), emit)
    has = ray.cluster_resources()
    return f"{len(_alive())} nodes with {has.get('CPU', 0):g} CPUs and {has.get('GPU', 0):g} GPUs."


def on_every_node(function: Callable[[str, int], T]) -> dict[str, T | str]:
    """It gets a node's name and Ray's count of its GPUs. A node that cannot run it gives the reason."""
    tasks = {}
    for node in _alive():
        name = f"{node['NodeManagerHostname']} ({node['NodeID'][:6]})"
        there: Any = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
        options: dict[str, Any] = {"num_cpus": 0, "max_retries": 0, "max_calls": 1, "runtime_env": ALL_GPUS_VISIBLE}
        task: Any = ray.remote(scheduling_strategy=there, **options)(_call)
        tasks[name] = task.remote(function, name, int(node["Resources"].get("GPU", 0)))
    ray.wait(list(tasks.values()), num_returns=len(tasks), timeout=SECONDS_FOR_A_NODE)
    results: dict[str, T | str] = {}
    for name, answer in tasks.items():
        try:
            results[name] = ray.get(answer, timeout=0.5)
        except ray.exceptions.GetTimeoutError:
            results[name] = f"The node did not answer in {SECONDS_FOR_A_NODE} seconds."
        except ray.exceptions.RayError as error:
            results[name] = str(error).strip().splitlines()[-1]
    return results


def free_workers() -> Resources:
    """One for each free GPU or, on a cluster without GPUs, for each idle node."""
    free = available_resources_per_node().values()
    if ray.cluster_resources().get("GPU"):
        return Resources(sum(int(min(node.get("GPU", 0), node.get("CPU", 0))) for node in free), 1, 1)
    cpus = [int(node["CPU"]) for node in free if node.get("CPU", 0) >= 1]
    return Resources(len(cpus), min(cpus, default=1), 0)


def _call(function: Callable[[str, int], T], name: str, gpus: int) -> T:
    return function(name, gpus)


def _alive() -> list[dict[str, Any]]:
    return [node for node in ray.nodes() if node["Alive"]]
