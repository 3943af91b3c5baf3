"""Runs a function on each node of a cluster, for `cbm doctor`."""

from collections.abc import Callable
from contextlib import nullcontext, suppress
from typing import Any, TypeVar

import ray
from ray._private.state import available_resources_per_node
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from cbm_core.events import Emit
from cbm_distributed.launch.capacity import NoRoom, await_workers
from cbm_distributed.launch.resources import Node, Resources

T = TypeVar("T")
InUse = dict[tuple[str, str], float]  # by a node's id and a resource
HEAD = "node:__internal_head__"
SECONDS_FOR_A_NODE = 300
ALL_GPUS_VISIBLE = {"env_vars": {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}}


def resources_in_use() -> InUse:
    """Ask before `wake_workers`, whose own reservations Ray goes on reporting for a moment."""
    free = available_resources_per_node()
    return {
        (node["NodeID"], name): node["Resources"].get(name, 0) - free[node["NodeID"]].get(name, 0)
        for node in _alive()
        for name in ("CPU", "GPU")
        if node["NodeID"] in free
    }


def wake_workers(emit: Emit) -> str:
    """An idle cluster that may have scaled down is asked for two GPUs, or else for less. Say what it has then."""
    cpus, gpus = (ray.cluster_resources().get(name, 0) for name in ("CPU", "GPU"))
    if ray.available_resources().get("CPU", 0) == cpus and (gpus == 1 or not cpus):
        for wanted in (Resources(2, 1, 1), Resources(1, 1, 1), Resources(1, 1, 0)):
            with suppress(NoRoom) if wanted.gpus_per_worker else nullcontext():
                await_workers(wanted, emit)
                break
    has = ray.cluster_resources()
    return f"{len(_alive())} nodes with {has.get('CPU', 0):g} CPUs and {has.get('GPU', 0):g} GPUs."


def on_every_node(function: Callable[[Node], T], in_use: InUse) -> dict[str, T | str]:
    """A node that cannot run it gives the reason."""
    tasks = {}
    for node in _alive():
        name = f"{node['NodeManagerHostname']} ({'head' if HEAD in node['Resources'] else node['NodeID'][:6]})"
        there: Any = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
        options: dict[str, Any] = {"num_cpus": 0, "max_retries": 0, "max_calls": 1, "runtime_env": ALL_GPUS_VISIBLE}
        task: Any = ray.remote(scheduling_strategy=there, **options)(_call)
        gpus = int(node["Resources"].get("GPU", 0))
        tasks[name] = task.remote(function, Node(name, gpus, in_use.get((node["NodeID"], "GPU"), 0) > 0))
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


def free_workers(in_use: InUse) -> Resources:
    """One for each free GPU or, on a cluster without GPUs, for each idle node."""
    free = [
        {name: node["Resources"].get(name, 0) - in_use.get((node["NodeID"], name), 0) for name in ("CPU", "GPU")}
        for node in _alive()
    ]
    if ray.cluster_resources().get("GPU"):
        return Resources(sum(int(min(node.get("GPU", 0), node.get("CPU", 0))) for node in free), 1, 1)
    cpus = [int(node["CPU"]) for node in free if node.get("CPU", 0) >= 1]
    return Resources(len(cpus), min(cpus, default=1), 0)


def _call(function: Callable[[Node], T], node: Node) -> T:
    return function(node)


def _alive() -> list[dict[str, Any]]:
    return [node for node in ray.nodes() if node["Alive"]]
