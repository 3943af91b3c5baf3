"""Inspects a cluster and runs a function on each of its nodes, for `cbm doctor`."""

from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from typing import Any, TypeVar

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from cbm_core.events import Emit
from cbm_distributed.launch.capacity import NoRoom, await_workers
from cbm_distributed.launch.ray_internals import HEAD_RESOURCE, free_resources_by_node
from cbm_distributed.launch.resources import Node, Resources

T = TypeVar("T")
InUse = dict[tuple[str, str], float]  # the amount that work holds, by a node's id and a resource's name
SECONDS_FOR_A_NODE = 300
ALL_GPUS_VISIBLE = {"env_vars": {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}}


@dataclass(frozen=True)
class NodeFailure:
    """Stands in for the result of a node that could not run the function."""

    reason: str


def resources_in_use() -> InUse:
    """Return how many CPUs and GPUs other work holds on each node.

    Call this before `wake_workers`, because Ray goes on reporting that function's reservations for a moment.
    """
    free = free_resources_by_node()
    return {
        (node["NodeID"], name): node["Resources"].get(name, 0) - free[node["NodeID"]].get(name, 0)
        for node in _live_nodes()
        for name in ("CPU", "GPU")
        if node["NodeID"] in free
    }


def wake_workers(emit: Emit) -> str:
    """Make an idle cluster that has scaled down start some workers, and return a sentence about its size.

    It is asked for two GPU workers, then for one, and then for one CPU worker.
    """
    cpus, gpus = (ray.cluster_resources().get(name, 0) for name in ("CPU", "GPU"))
    if ray.available_resources().get("CPU", 0) == cpus and (gpus == 1 or not cpus):
        for wanted in (Resources(2, 1, 1), Resources(1, 1, 1), Resources(1, 1, 0)):
            with suppress(NoRoom) if wanted.gpus_per_worker else nullcontext():
                await_workers(wanted, emit)
                break
    totals = ray.cluster_resources()
    return f"{len(_live_nodes())} nodes with {totals.get('CPU', 0):g} CPUs and {totals.get('GPU', 0):g} GPUs."


def on_every_node(function: Callable[[Node], T], in_use: InUse) -> dict[str, T | NodeFailure]:
    """Run `function` once on each live node, and return the results by the nodes' names.

    `in_use` comes from `resources_in_use`, and tells each call whether other work is using its node's GPUs.
    """
    tasks = {}
    for node in _live_nodes():
        name = f"{node['NodeManagerHostname']} ({'head' if HEAD_RESOURCE in node['Resources'] else node['NodeID'][:6]})"
        on_that_node: Any = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
        options: dict[str, Any] = {"num_cpus": 0, "max_retries": 0, "max_calls": 1, "runtime_env": ALL_GPUS_VISIBLE}
        task: Any = ray.remote(scheduling_strategy=on_that_node, **options)(_call)
        gpus = int(node["Resources"].get("GPU", 0))
        tasks[name] = task.remote(function, Node(name, gpus, in_use.get((node["NodeID"], "GPU"), 0) > 0))
    ray.wait(list(tasks.values()), num_returns=len(tasks), timeout=SECONDS_FOR_A_NODE)
    results: dict[str, T | NodeFailure] = {}
    for name, reference in tasks.items():
        try:
            results[name] = ray.get(reference, timeout=0.5)
        except ray.exceptions.GetTimeoutError:
            results[name] = NodeFailure(f"The node did not answer in {SECONDS_FOR_A_NODE} seconds.")
        except ray.exceptions.RayError as error:
            results[name] = NodeFailure(str(error).strip().splitlines()[-1])
    return results


def free_workers(in_use: InUse) -> Resources:
    """Return one worker for each GPU that is not `in_use`. Without GPUs, return one for each node with a free CPU."""
    free = [
        {name: node["Resources"].get(name, 0) - in_use.get((node["NodeID"], name), 0) for name in ("CPU", "GPU")}
        for node in _live_nodes()
    ]
    if ray.cluster_resources().get("GPU"):
        return Resources(sum(int(min(node.get("GPU", 0), node.get("CPU", 0))) for node in free), 1, 1)
    cpus = [int(node["CPU"]) for node in free if node.get("CPU", 0) >= 1]
    return Resources(len(cpus), min(cpus, default=1), 0)


def _call(function: Callable[[Node], T], node: Node) -> T:
    """Return `function(node)`. Ray makes tasks only of plain functions, and `function` may be a partial."""
    return function(node)


def _live_nodes() -> list[dict[str, Any]]:
    return [node for node in ray.nodes() if node["Alive"]]
