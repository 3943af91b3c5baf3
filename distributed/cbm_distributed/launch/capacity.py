"""Waits until a cluster has room for the workers, or raises an error if it never will."""

import os
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Literal

import ray
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group

from cbm_core.errors import UserError
from cbm_core.events import Emit, Notice
from cbm_distributed.launch.cluster import is_embedded
from cbm_distributed.launch.pending_pods import why_pods_are_pending
from cbm_distributed.launch.ray_internals import autoscaler_state, free_resources_by_node
from cbm_distributed.launch.resources import Resources, plural

AUTOSCALES_VARIABLE = "CBM_CLUSTER_AUTOSCALES"
PENDING_MINUTES_VARIABLE = "CBM_PENDING_MINUTES"
DEFAULT_PENDING_MINUTES = 20  # a cloud may take ten to add a GPU node
SECONDS_FOR_THE_AUTOSCALER = 10  # to react to a request, for which it checks every 5 seconds
SECONDS_AFTER_A_REFUSAL = 3  # in case the autoscaler takes the refusal back
SECONDS_FOR_A_REPLACEMENT = 600  # of a node that was lost
SECONDS_FOR_MORE_NODES = 60  # after which an elastic run starts with the workers that it has, and grows later
MOST_CPUS_PER_GPU = 16  # by default
SECONDS_TO_FIRST_NOTICE = 5
SECONDS_BETWEEN_NOTICES = 30
# What the autoscaler says of a request: it is adding nodes, it refuses, or it says nothing.
Outlook = Literal["growing", "impossible", "unknown"]


class NoRoom(UserError):
    """The cluster has no such workers, and is not trying to add any."""


def await_workers(resources: Resources, emit: Emit, is_restart: bool = False, waits_for_more: bool = True) -> int:
    """Wait until the cluster has room for the workers. Ray itself would wait for ever, without a message.

    Args:
        resources: The workers that are wanted. With `min_workers`, that many are enough.
        emit: Receives notices about the wait.
        is_restart: Whether a node may just have been lost. A replacement is then awaited for some minutes.
        waits_for_more: Whether to wait up to a minute for the workers beyond `min_workers`.

    Returns:
        The number of workers to start.

    Raises:
        UserError: If the cluster cannot supply enough workers.
    """
    wanted = resources.workers
    least = resources.min_workers or wanted
    if is_embedded():
        if (fitting := _workers_that_fit(resources)) < least:
            cpus = least * resources.cpus_per_worker
            raise UserError(f"{resources} need {cpus} CPUs, and the running Ray has {_describe_cluster()}.")
        return min(wanted, fitting)

    with ExitStack() as reservations:

        def reserve(workers: int) -> PlacementGroup:
            """Ask Ray for room for so many workers. This request is what makes an autoscaler add nodes."""
            group: PlacementGroup = placement_group([resources.bundle] * workers)
            reservations.callback(remove_placement_group, group)
            return group

        _await_required(reserve(least), least, resources, emit, is_restart)
        optional = [reserve(1) for _ in range(wanted - least)]
        count = least + _await_optional(optional, SECONDS_FOR_MORE_NODES if waits_for_more else 3, emit)
    if count < wanted:
        emit(Notice(f"The cluster has room for {count} of the {wanted} workers, so the run goes on with those."))
    return count


def with_share_of_cpus(resources: Resources, least: int, emit: Emit) -> Resources:
    """Return `resources` with the CPUs of a GPU worker filled in, if the user has left them open.

    Each GPU gets an equal share of its node's CPUs.

    Args:
        resources: The workers that are wanted.
        least: How many workers to wait for if no GPU node is up yet, since only such a node shows its CPUs.
        emit: Receives notices.
    """
    if not resources.takes_share_of_cpus:
        return resources
    if not ray.cluster_resources().get("GPU"):
        await_workers(replace(resources, workers=least, min_workers=None), emit)
    per_gpu = min(node.get("CPU", 0) / node["GPU"] for node in _node_resources() if node.get("GPU"))
    cpus = max(1, int(min(per_gpu, MOST_CPUS_PER_GPU) * resources.gpus_per_worker))
    emit(Notice(f"Each worker takes {plural(cpus, 'CPU')}."))
    return replace(resources, cpus_per_worker=cpus, takes_share_of_cpus=False)


def _await_required(group: PlacementGroup, workers: int, resources: Resources, emit: Emit, is_restart: bool) -> None:
    """Wait until Ray has placed `group`, which reserves so many `workers`. Raise UserError if it never will."""
    minutes = _pending_minutes()
    hopeful_at = unblocked_at = time.time()
    next_notice = hopeful_at + SECONDS_TO_FIRST_NOTICE
    was_hopeful = False
    while not group.wait(1):
        now = time.time()
        outlook = _outlook([group])
        has_room = _workers_that_fit(resources) >= workers
        # An autoscaler judges by what is free now, so its refusal is final only once other jobs have ended.
        is_hopeful = has_room or outlook == "growing" or (outlook == "impossible" and _are_nodes_in_use(resources))
        if is_hopeful:
            hopeful_at = now
            was_hopeful = True
        obstacle = None if has_room else why_pods_are_pending() or _launch_failure(now - SECONDS_FOR_A_REPLACEMENT)
        if not obstacle:
            unblocked_at = now

        if now - unblocked_at > 60 * minutes:
            limit = f"{minutes:g} minutes ({PENDING_MINUTES_VARIABLE})"
            raise UserError(f"The cluster has not supplied {resources} in {limit}. {obstacle}")
        if is_restart:
            patience = SECONDS_FOR_A_REPLACEMENT
        elif outlook == "impossible" and not was_hopeful:  # otherwise the refusal may be older than the last change
            patience = SECONDS_AFTER_A_REFUSAL
        else:
            patience = SECONDS_FOR_THE_AUTOSCALER
        if now - hopeful_at > patience:
            hint = "" if outlook == "impossible" else f"If its autoscaler is slow, set {AUTOSCALES_VARIABLE}=true."
            text = f"The cluster cannot supply {resources}. It has {_describe_cluster()}, and is adding none."
            raise NoRoom(f"{text} {obstacle or hint}".rstrip())
        if now > next_notice and (is_restart or is_hopeful):
            awaited = "to scale up" if outlook == "growing" else "to have room"
            text = f"Waiting for the cluster {awaited} for {resources}. It has {_describe_cluster()}. {obstacle or ''}"
            emit(Notice(text.rstrip(), warning=True))
            next_notice = now + SECONDS_BETWEEN_NOTICES


def _await_optional(groups: Sequence[PlacementGroup], seconds: float, emit: Emit) -> int:
    """Return how many `groups` Ray places within `seconds`. Stop sooner if the cluster is not growing."""
    started = hopeful_at = time.monotonic()
    next_notice = started + SECONDS_TO_FIRST_NOTICE
    placements = [group.ready() for group in groups]
    while placements and (waiting := ray.wait(placements, num_returns=len(placements), timeout=1)[1]):
        now = time.monotonic()
        outlook = _outlook([group for group, placed in zip(groups, placements, strict=True) if placed in waiting])
        if outlook == "growing":
            hopeful_at = now
        patience = SECONDS_AFTER_A_REFUSAL if outlook == "impossible" else SECONDS_FOR_THE_AUTOSCALER
        if now - hopeful_at > patience or now - started > seconds:
            return len(groups) - len(waiting)
        if now > next_notice and outlook == "growing":
            emit(Notice(f"Waiting a while for the cluster to scale up for {len(waiting)} more workers."))
            next_notice = now + SECONDS_BETWEEN_NOTICES
    return len(groups)


def _outlook(groups: Sequence[PlacementGroup]) -> Outlook:
    """Return whether the autoscaler refuses all of `groups`, is adding nodes, or says nothing."""
    report = autoscaler_state()
    refused = " ".join(request.details for request in report.infeasible_gang_resource_requests)
    if all(group.id.hex() in refused for group in groups):
        return "impossible"
    is_adding = report.pending_instance_requests or report.pending_instances
    return "growing" if is_adding or os.environ.get(AUTOSCALES_VARIABLE, "").lower() in ("1", "true") else "unknown"


def _launch_failure(since: float) -> str | None:
    """Describe the autoscaler's last failure to add a node after the time `since`. It lists failures for a day."""
    failures = [failure for failure in autoscaler_state().failed_instance_requests if failure.failed_ts >= since]
    return f"The autoscaler could not add a node: {failures[-1].reason}" if failures else None


def _pending_minutes() -> float:
    """Return how many minutes to wait for pods or nodes that cannot start."""
    minutes = os.environ.get(PENDING_MINUTES_VARIABLE) or str(DEFAULT_PENDING_MINUTES)
    if not minutes.replace(".", "", 1).isdecimal():
        raise UserError(f"{PENDING_MINUTES_VARIABLE} must be a number, not {minutes!r}.")
    return float(minutes)


def _node_resources() -> list[dict[str, float]]:
    """Return the total resources of each live node."""
    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


def _workers_that_fit(resources: Resources) -> int:
    """Return how many such workers the live nodes could hold if they were idle."""
    bundle = resources.bundle
    return sum(
        int(min(node.get(name, 0) / amount for name, amount in bundle.items()) + 1e-6) for node in _node_resources()
    )


def _are_nodes_in_use(resources: Resources) -> bool:
    """Whether other work holds any of the nodes that a worker could run on."""
    free = free_resources_by_node()
    return any(
        free.get(node["NodeID"], {}).get(name, 0) < node["Resources"][name]
        for node in ray.nodes()
        if node["Alive"] and all(node["Resources"].get(name, 0) >= amount for name, amount in resources.bundle.items())
        for name in resources.bundle
    )


def _describe_cluster() -> str:
    """Return the cluster's size in words, such as "8 CPUs and 1 GPUs on 2 nodes"."""
    totals = ray.cluster_resources()
    return (
        f"{totals.get('CPU', 0):g} CPUs and {totals.get('GPU', 0):g} GPUs on {plural(len(_node_resources()), 'node')}"
    )
