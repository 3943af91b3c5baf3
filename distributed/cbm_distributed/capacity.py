"""Waits for a cluster to have room for the workers, or says that it never will."""

import time
from collections.abc import Iterable, Mapping

import ray
from ray._private.state import available_resources_per_node, state
from ray.util.placement_group import placement_group, remove_placement_group

from cbm_core.errors import UserError
from cbm_core.events import Emit, Notice
from cbm_distributed.cluster import is_embedded
from cbm_distributed.resources import Resources

SECONDS_FOR_NODES_TO_JOIN = 5
SECONDS_FOR_A_REPLACEMENT = 600  # of a node that was lost
SECONDS_BEFORE_SETTLING = {"fixed": 5, "growing": 120}  # for fewer workers than were asked for
SECONDS_BETWEEN_NOTICES = 30
UNLIMITED = 10**9


def await_workers(resources: Resources, emit: Emit, is_restart: bool = False) -> int:
    """How many to start. Ray itself would wait in silence, and for ever."""
    wanted, least = resources.workers, resources.min_workers or resources.workers
    if is_embedded():
        if (present := _present(resources)) < least:
            raise UserError(f"{resources} need more than the running Ray has: {_totals()}.")
        return min(wanted, present)

    started, next_notice = time.monotonic(), 5.0
    demand = placement_group([resources.bundle] * wanted)  # which is what an autoscaler reacts to
    try:
        while not demand.wait(1):
            waited, ceiling = time.monotonic() - started, _ceiling(resources)
            may_grow = ceiling > _present(resources)
            free = _fitting(
                resources,
                (room for node, room in available_resources_per_node().items() if node not in draining_nodes()),
            )
            if least <= free < wanted and waited > SECONDS_BEFORE_SETTLING["growing" if may_grow else "fixed"]:
                emit(Notice(f"The cluster has room for {free} of the {wanted} workers, so the run goes on with those."))
                return free
            patience = SECONDS_FOR_A_REPLACEMENT if is_restart else SECONDS_FOR_NODES_TO_JOIN
            if max(ceiling, _present(resources)) < least and waited > patience:
                limit = f"can grow to hold {ceiling}" if ceiling else "has no autoscaler that could add room"
                raise UserError(f"The cluster cannot supply {resources}. It has {_totals()}, and {limit}.")
            if waited > next_notice:
                why = "to scale up" if may_grow else "to have room"
                emit(Notice(f"Waiting for the cluster {why}: {resources}, and {free} can start.", warning=True))
                next_notice += SECONDS_BETWEEN_NOTICES
        return wanted
    finally:
        remove_placement_group(demand)


def draining_nodes() -> set[str]:
    return set(state.get_draining_nodes())


def _fitting(resources: Resources, nodes: Iterable[Mapping[str, float]]) -> int:
    return sum(
        int(min(node.get(name, 0) / amount for name, amount in resources.bundle.items()) + 1e-6) for node in nodes
    )


def _present(resources: Resources) -> int:
    return _fitting(resources, (node["Resources"] for node in ray.nodes() if node["Alive"]))


def _ceiling(resources: Resources) -> int:
    """The workers that an autoscaler could make room for."""
    config = state.get_cluster_config()
    groups = config.node_group_configs if config else ()
    return sum(_fitting(resources, [g.resources]) * (UNLIMITED if g.max_count < 0 else g.max_count) for g in groups)


def _totals() -> str:
    has, nodes = ray.cluster_resources(), sum(node["Alive"] for node in ray.nodes())
    return f"{has.get('CPU', 0):g} CPUs and {has.get('GPU', 0):g} GPUs on {nodes} node{'s' * (nodes > 1)}"
