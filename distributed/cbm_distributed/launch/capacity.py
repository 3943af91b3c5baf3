"""Waits until a cluster has room for the workers, or raises an error if it never will."""

import os
import time
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Literal

import ray
from ray._private.state import state
from ray._raylet import GcsClient  # type: ignore[attr-defined]
from ray.core.generated.autoscaler_pb2 import GetClusterStatusReply  # type: ignore[attr-defined]
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group

from cbm_core.errors import UserError
from cbm_core.events import Emit, Notice
from cbm_distributed.launch.cluster import is_embedded
from cbm_distributed.launch.resources import Resources

AUTOSCALES = "CBM_CLUSTER_AUTOSCALES"
SECONDS_FOR_A_VERDICT = 10  # an autoscaler looks every 5
SECONDS_FOR_A_REPLACEMENT = 600  # of a node that was lost
SECONDS_FOR_MORE_NODES = 300  # after which an elastic run starts with the workers that it has
SECONDS_BETWEEN_NOTICES = 30
Outlook = Literal["growing", "impossible", "unknown"]


def await_workers(resources: Resources, emit: Emit, is_restart: bool = False) -> int:
    """How many to start. Ray itself would wait in silence, and for ever."""
    wanted, least = resources.workers, resources.min_workers or resources.workers
    if is_embedded():
        if (present := _present(resources)) < least:
            raise UserError(
                f"{resources} need {least * resources.cpus_per_worker} CPUs, and the running Ray has {_totals()}."
            )
        return min(wanted, present)

    with ExitStack() as held:

        def reserve(workers: int) -> PlacementGroup:
            """This is what an autoscaler reacts to."""
            group: PlacementGroup = placement_group([resources.bundle] * workers)
            held.callback(remove_placement_group, group)
            return group

        _await_least(reserve(least), least, resources, emit, is_restart)
        count = least + _await_more([reserve(1) for _ in range(wanted - least)], emit)
    if count < wanted:
        emit(Notice(f"The cluster has room for {count} of the {wanted} workers, so the run goes on with those."))
    return count


def draining_nodes() -> set[str]:
    return set(state.get_draining_nodes())


def _await_least(group: PlacementGroup, least: int, resources: Resources, emit: Emit, is_restart: bool) -> None:
    started = last_hope = time.monotonic()
    next_notice = started + 5
    while not group.wait(1):
        now, outlook, has_room = time.monotonic(), _outlook([group]), _present(resources) >= least
        if has_room or outlook == "growing":
            last_hope = now
        patience = SECONDS_FOR_A_REPLACEMENT if is_restart else 3 if outlook == "impossible" else SECONDS_FOR_A_VERDICT
        if now - last_hope > patience:
            hint = "" if outlook == "impossible" else f" If it has an autoscaler that is slow, set {AUTOSCALES}=true."
            raise UserError(f"The cluster cannot supply {resources}. It has {_totals()}, and is adding none.{hint}")
        if now > next_notice and (is_restart or last_hope == now):
            what = "to scale up" if outlook == "growing" else "to have room"
            emit(Notice(f"Waiting for the cluster {what} for {resources}. It has {_totals()}.", warning=True))
            next_notice = now + SECONDS_BETWEEN_NOTICES


def _await_more(groups: Sequence[PlacementGroup], emit: Emit) -> int:
    started = last_hope = time.monotonic()
    next_notice, ready = started + 5, [group.ready() for group in groups]
    while ready and (waiting := ray.wait(ready, num_returns=len(ready), timeout=1)[1]):
        now = time.monotonic()
        outlook = _outlook([group for group, answer in zip(groups, ready, strict=True) if answer in waiting])
        last_hope = now if outlook == "growing" else last_hope
        patience = 3 if outlook == "impossible" else SECONDS_FOR_A_VERDICT
        if now - last_hope > patience or now - started > SECONDS_FOR_MORE_NODES:
            return len(groups) - len(waiting)
        if now > next_notice and outlook == "growing":
            emit(Notice(f"Waiting a while for the cluster to scale up for {len(waiting)} more workers."))
            next_notice = now + SECONDS_BETWEEN_NOTICES
    return len(groups)


def _outlook(groups: Sequence[PlacementGroup]) -> Outlook:
    """What the autoscaler last reported. Its version 1 reports nothing here, and a fixed cluster may not either."""
    reply = GcsClient(ray.get_runtime_context().gcs_address).get_cluster_status(timeout_s=30)
    report = GetClusterStatusReply.FromString(reply).autoscaling_state
    refused = " ".join(request.details for request in report.infeasible_gang_resource_requests)
    if all(group.id.hex() in refused for group in groups):
        return "impossible"
    is_adding = report.pending_instance_requests or report.pending_instances
    return "growing" if is_adding or os.environ.get(AUTOSCALES, "").lower() in ("1", "true") else "unknown"


def _present(resources: Resources) -> int:
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    return sum(int(min(node.get(name, 0) / each for name, each in resources.bundle.items()) + 1e-6) for node in nodes)


def _totals() -> str:
    has, nodes = ray.cluster_resources(), sum(node["Alive"] for node in ray.nodes())
    return f"{has.get('CPU', 0):g} CPUs and {has.get('GPU', 0):g} GPUs on {nodes} node{'s' * (nodes > 1)}"
