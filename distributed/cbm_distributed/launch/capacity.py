"""Waits until a cluster has room for the workers, or raises an error if it never will."""

import os
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, Literal

import ray
from ray._private.state import available_resources_per_node, state
from ray._raylet import GcsClient  # type: ignore[attr-defined]
from ray.core.generated.autoscaler_pb2 import GetClusterStatusReply  # type: ignore[attr-defined]
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group

from cbm_core.errors import UserError
from cbm_core.events import Emit, Notice
from cbm_distributed.launch.cluster import is_embedded
from cbm_distributed.launch.pending_pods import obstacle
from cbm_distributed.launch.resources import Resources

AUTOSCALES = "CBM_CLUSTER_AUTOSCALES"
SECONDS_FOR_A_VERDICT = 10  # an autoscaler looks every 5
SECONDS_FOR_A_REPLACEMENT = 600  # of a node that was lost
SECONDS_FOR_MORE_NODES = 60  # after which an elastic run starts with the workers that it has, and grows later
PATIENCE, DEFAULT_MINUTES = "CBM_PENDING_MINUTES", 20  # a cloud may take ten to add a GPU node
MOST_CPUS_PER_GPU = 16  # by default
SECONDS_BETWEEN_NOTICES = 30
Outlook = Literal["growing", "impossible", "unknown"]


class NoRoom(UserError):
    """The cluster has no such workers, and is not trying to add any."""


def await_workers(resources: Resources, emit: Emit, is_restart: bool = False, waits_for_more: bool = True) -> int:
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
        more = [reserve(1) for _ in range(wanted - least)]
        count = least + _await_more(more, SECONDS_FOR_MORE_NODES if waits_for_more else 3, emit)
    if count < wanted:
        emit(Notice(f"The cluster has room for {count} of the {wanted} workers, so the run goes on with those."))
    return count


def with_share_of_cpus(resources: Resources, least: int, emit: Emit) -> Resources:
    """Each GPU gets its share of its node's CPUs. Their number is known only once `least` workers are up."""
    if not resources.takes_share_of_cpus:
        return resources
    if not ray.cluster_resources().get("GPU"):
        await_workers(replace(resources, workers=least, min_workers=None), emit)
    per_gpu = min(node.get("CPU", 0) / node["GPU"] for node in _nodes() if node.get("GPU"))
    cpus = max(1, int(min(per_gpu, MOST_CPUS_PER_GPU) * resources.gpus_per_worker))
    emit(Notice(f"Each worker takes {cpus} CPU{'s' * (cpus > 1)}."))
    return replace(resources, cpus_per_worker=cpus, takes_share_of_cpus=False)


def draining_nodes() -> set[str]:
    return set(state.get_draining_nodes())


def _await_least(group: PlacementGroup, least: int, resources: Resources, emit: Emit, is_restart: bool) -> None:
    started = last_hope = last_unhindered = time.time()
    next_notice, minutes, had_hope = started + 5, _minutes_of_patience(), False
    while not group.wait(1):
        now, outlook, has_room = time.time(), _outlook([group]), _present(resources) >= least
        # An autoscaler judges by what is free now, so its refusal is final only once other jobs have ended.
        has_hope = has_room or outlook == "growing" or (outlook == "impossible" and _is_in_use(resources))
        hindrance = None if has_room else obstacle() or _failed_launch(since=now - SECONDS_FOR_A_REPLACEMENT)
        last_hope, had_hope = now if has_hope else last_hope, had_hope or has_hope
        last_unhindered = last_unhindered if hindrance else now

        if now - last_unhindered > 60 * minutes:
            raise UserError(
                f"The cluster has not supplied {resources} in {minutes:g} minutes ({PATIENCE}). {hindrance}"
            )
        is_final = outlook == "impossible" and not had_hope  # or else it may date from before a change
        if now - last_hope > (SECONDS_FOR_A_REPLACEMENT if is_restart else 3 if is_final else SECONDS_FOR_A_VERDICT):
            hint = "" if outlook == "impossible" else f"If it has an autoscaler that is slow, set {AUTOSCALES}=true."
            text = f"The cluster cannot supply {resources}. It has {_totals()}, and is adding none. {hindrance or hint}"
            raise NoRoom(text.rstrip())
        if now > next_notice and (is_restart or has_hope):
            what = "to scale up" if outlook == "growing" else "to have room"
            text = f"Waiting for the cluster {what} for {resources}. It has {_totals()}. {hindrance or ''}"
            emit(Notice(text.rstrip(), warning=True))
            next_notice = now + SECONDS_BETWEEN_NOTICES


def _await_more(groups: Sequence[PlacementGroup], seconds: float, emit: Emit) -> int:
    started = last_hope = time.monotonic()
    next_notice, ready = started + 5, [group.ready() for group in groups]
    while ready and (waiting := ray.wait(ready, num_returns=len(ready), timeout=1)[1]):
        now = time.monotonic()
        outlook = _outlook([group for group, answer in zip(groups, ready, strict=True) if answer in waiting])
        last_hope = now if outlook == "growing" else last_hope
        patience = 3 if outlook == "impossible" else SECONDS_FOR_A_VERDICT
        if now - last_hope > patience or now - started > seconds:
            return len(groups) - len(waiting)
        if now > next_notice and outlook == "growing":
            emit(Notice(f"Waiting a while for the cluster to scale up for {len(waiting)} more workers."))
            next_notice = now + SECONDS_BETWEEN_NOTICES
    return len(groups)


def _outlook(groups: Sequence[PlacementGroup]) -> Outlook:
    report = _autoscalers_report()
    refused = " ".join(request.details for request in report.infeasible_gang_resource_requests)
    if all(group.id.hex() in refused for group in groups):
        return "impossible"
    is_adding = report.pending_instance_requests or report.pending_instances
    return "growing" if is_adding or os.environ.get(AUTOSCALES, "").lower() in ("1", "true") else "unknown"


def _failed_launch(since: float) -> str | None:
    """The autoscaler reports each for a day."""
    failures = [failure for failure in _autoscalers_report().failed_instance_requests if failure.failed_ts >= since]
    return f"The autoscaler could not add a node: {failures[-1].reason}" if failures else None


def _autoscalers_report() -> Any:
    """Its version 1 reports nothing here, and a fixed cluster may not either."""
    reply = GcsClient(ray.get_runtime_context().gcs_address).get_cluster_status(timeout_s=30)
    return GetClusterStatusReply.FromString(reply).autoscaling_state


def _minutes_of_patience() -> float:
    if not (minutes := os.environ.get(PATIENCE) or str(DEFAULT_MINUTES)).replace(".", "", 1).isdecimal():
        raise UserError(f"{PATIENCE} must be a number, not {minutes!r}.")
    return float(minutes)


def _nodes() -> list[dict[str, float]]:
    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


def _present(resources: Resources) -> int:
    bundle = resources.bundle
    return sum(int(min(node.get(name, 0) / each for name, each in bundle.items()) + 1e-6) for node in _nodes())


def _is_in_use(resources: Resources) -> bool:
    """Whether other work holds any of the nodes that a worker could run on."""
    free = available_resources_per_node()
    return any(
        free.get(node["NodeID"], {}).get(name, 0) < node["Resources"][name]
        for node in ray.nodes()
        if node["Alive"] and all(node["Resources"].get(name, 0) >= each for name, each in resources.bundle.items())
        for name in resources.bundle
    )


def _totals() -> str:
    has, nodes = ray.cluster_resources(), sum(node["Alive"] for node in ray.nodes())
    return f"{has.get('CPU', 0):g} CPUs and {has.get('GPU', 0):g} GPUs on {nodes} node{'s' * (nodes > 1)}"
