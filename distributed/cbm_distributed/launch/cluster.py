"""Joins a Ray cluster, or starts an embedded one: a private Ray that listens on loopback and contacts nothing."""

import logging
import os
import re
import secrets
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from cbm_core.errors import UserError
from cbm_core.events import Emit, Notice, ignore_event
from cbm_distributed.launch import ray_internals
from cbm_distributed.launch.environment import temporary_environment
from cbm_distributed.launch.resources import EMBEDDED_MARK, Resources, is_connected

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"

# Environment variables for every connection to Ray, and further ones for an embedded cluster.
ANY_CLUSTER = {
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # under `uv run`, Ray would upload the folder and build an environment
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5",  # also how soon the end of training is noticed
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",  # one more process to start, for what preemption.py does
}
EMBEDDED = {
    EMBEDDED_MARK: "1",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this puts every listener on 127.0.0.1
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AUTH_TOKEN": os.environ.get("RAY_AUTH_TOKEN") or secrets.token_hex(32),  # else Ray writes one to ~/.ray
    "RAY_worker_niceness": "0",
    "GLOO_SOCKET_IFNAME": LOOPBACK,
    "NCCL_SOCKET_IFNAME": LOOPBACK,
    # Nobody reads an embedded Ray's statistics, and collecting them takes time from the workers' cores.
    "RAY_enable_metrics_collection": "0",
    "RAY_event_stats": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_TRAIN_METRICS_ENABLED": "0",
    "REPORTER_UPDATE_INTERVAL_MS": "3600000",
    "RAY_enable_pipe_based_agent_to_parent_health_check": "1",  # instead of polling
    "LOG_NAME_UPDATE_INTERVAL_S": "2",
}
OBJECT_STORE_BYTES = 200 * 2**20  # only small messages pass through it
SHOWN_FROM_WORKERS = re.compile(r"NCCL|^Warning: ")
NODE_ID = re.compile(r"\b[0-9a-f]{56}\b")
# The cluster's reports of these deaths end with pages of logs. The job that they affect says what happened.
REPORTED_BY_THE_JOB = ("A worker died", "Raylet is terminated")


def is_embedded() -> bool:
    """Return whether this process belongs to a private Ray that `ray_session` has started."""
    return EMBEDDED_MARK in os.environ


@contextmanager
def restoring_signal_handlers() -> Iterator[None]:
    """Restore the handlers of SIGINT and SIGTERM after the block, and turn its exit into KeyboardInterrupt.

    Ray and Ray Train install handlers that exit with status 1, and never remove them.
    """
    before = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    except SystemExit:
        raise KeyboardInterrupt from None
    finally:
        for number, handler in before.items():
            if signal.getsignal(number) != handler:
                signal.signal(number, handler)


@contextmanager
def ray_session(resources: Resources, emit: Emit = ignore_event) -> Iterator[None]:
    """Be connected to Ray during the block: to the cluster at RAY_ADDRESS, or else to a new embedded one.

    A connection that is already open is used and left open, so that several jobs can share one cluster.

    Args:
        resources: The workers that an embedded cluster must have room for.
        emit: Receives notices, and the warnings that workers print.
    """
    if is_connected():
        yield
        return
    address = os.environ.get("RAY_ADDRESS")
    settings = ANY_CLUSTER if address else {**ANY_CLUSTER, **EMBEDDED}
    with temporary_environment(settings), restoring_signal_handlers():
        import ray

        ray_internals.forget_token()
        emit(Notice("Connecting to Ray." if address else "Starting Ray."))
        try:
            if address:
                _join(address)
            else:
                _start_embedded(resources)
            with _showing_worker_warnings(emit), ray_internals.receiving_cluster_errors(partial(_show_error, emit)):
                yield
        finally:
            ray.shutdown()
            ray_internals.forget_token()


@contextmanager
def _showing_worker_warnings(emit: Emit) -> Iterator[None]:
    """Pass on each warning or NCCL message that a worker prints, once. NCCL explains a failure only in those."""
    shown: set[str] = set()

    def show(address: str, lines: list[str]) -> None:
        for line in filter(SHOWN_FROM_WORKERS.search, lines):
            if line not in shown:
                shown.add(line)
                emit(Notice(f"On {address}: {line.removeprefix('Warning: ')}", warning=True))

    with ray_internals.receiving_worker_output(show):
        yield


def _show_error(emit: Emit, message: str) -> None:
    """Pass on an error `message` of the cluster as one line. If it is about a dead node, name that node instead."""
    from cbm_distributed.launch.dead_nodes import describe_dead_nodes

    if not message.startswith(REPORTED_BY_THE_JOB):
        first_line = message.strip().partition("\n")[0]
        emit(Notice(describe_dead_nodes(NODE_ID.findall(first_line)) or f"Ray reports: {first_line}", warning=True))


def _join(address: str) -> None:
    """Connect to the cluster at `address`. Raise UserError if that fails."""
    import ray

    try:
        ray.init(address, logging_level=logging.ERROR)
    except ray.exceptions.AuthenticationError:
        raise UserError(f"The Ray cluster at {address} refuses the token. Set RAY_AUTH_TOKEN to its token.") from None
    except (ConnectionError, ValueError) as error:
        raise UserError(f"Could not join the Ray cluster at RAY_ADDRESS={address}: {error}") from None


def _start_embedded(resources: Resources) -> None:
    """Start a private Ray on this machine, with enough CPUs for `resources`."""
    import ray

    ray_internals.listen_on_loopback_only()
    with ray_internals.without_cloud_probe():
        ray.init(
            "local",
            num_cpus=resources.workers * resources.cpus_per_worker,
            object_store_memory=OBJECT_STORE_BYTES,
            include_dashboard=True,
            dashboard_host="127.0.0.1",
            dashboard_port=0,
            logging_level=logging.ERROR,
        )
