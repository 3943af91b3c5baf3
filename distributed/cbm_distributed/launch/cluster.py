"""Joins a Ray cluster, or starts a private one that listens on loopback and contacts nothing."""

import logging
import os
import re
import secrets
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from cbm_core.errors import UserError
from cbm_core.events import Emit, Notice, ignore
from cbm_distributed.launch.ray_patches import environment, without_cloud_probe
from cbm_distributed.launch.resources import EMBEDDED_MARK, Resources, is_connected

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"

ANY_CLUSTER = {
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # under `uv run`, Ray would upload the folder and build an environment
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.2",  # also how soon the end of training is noticed
}
EMBEDDED = {
    EMBEDDED_MARK: "1",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this puts every listener on 127.0.0.1
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AUTH_TOKEN": os.environ.get("RAY_AUTH_TOKEN") or secrets.token_hex(32),  # else Ray writes one to ~/.ray
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
    "RAY_worker_niceness": "0",
    "GLOO_SOCKET_IFNAME": LOOPBACK,
    "NCCL_SOCKET_IFNAME": LOOPBACK,
}
OBJECT_STORE_BYTES = 200 * 2**20  # only small messages pass through it
SHOWN_FROM_WORKERS = re.compile(r"NCCL|^Warning: ")


def is_embedded() -> bool:
    return EMBEDDED_MARK in os.environ


@contextmanager
def own_signal_handlers() -> Iterator[None]:
    """Ray and Ray Train install handlers that exit with status 1, and never remove them."""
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
def ray_session(resources: Resources, emit: Emit = ignore) -> Iterator[None]:
    """An open connection is used as it is and left open, so that jobs can share one cluster."""
    if is_connected():
        yield
        return
    address = os.environ.get("RAY_ADDRESS")
    settings = ANY_CLUSTER if address else {**ANY_CLUSTER, **EMBEDDED}
    with environment(settings), own_signal_handlers():
        import ray
        from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]

        AuthenticationTokenLoader.instance().reset_cache()  # an earlier connection may have had another token
        emit(Notice("Connecting to Ray." if address else "Starting Ray."))
        try:
            if address:
                _join(address)
            else:
                _start_embedded(resources)
            with _workers_warnings(emit):
                yield
        finally:
            ray.shutdown()
            AuthenticationTokenLoader.instance().reset_cache()


@contextmanager
def _workers_warnings(emit: Emit) -> Iterator[None]:
    """Ray would print all that its processes print, or nothing. NCCL explains a failure only there."""
    from ray._private.ray_logging import global_worker_stdstream_dispatcher as dispatcher

    shown: set[str] = set()

    def show(batch: dict[str, Any]) -> None:
        for line in filter(SHOWN_FROM_WORKERS.search, batch["lines"]):
            if line not in shown:
                shown.add(line)
                emit(Notice(f"On {batch['ip']}: {line.removeprefix('Warning: ')}", warning=True))

    dispatcher.remove_handler("ray_print_logs")
    dispatcher.add_handler(name := f"cbm-{id(show)}", show)
    try:
        yield
    finally:
        dispatcher.remove_handler(name)


def _join(address: str) -> None:
    import ray

    try:
        ray.init(address, logging_level=logging.ERROR)
    except ray.exceptions.AuthenticationError:
        raise UserError(f"The Ray cluster at {address} refuses the token. Set RAY_AUTH_TOKEN to its own.") from None
    except (ConnectionError, ValueError) as error:
        raise UserError(f"Could not join the Ray cluster at RAY_ADDRESS={address}: {error}") from None


def _start_embedded(resources: Resources) -> None:
    import ray
    from ray._private import ray_constants

    ray_constants.ENABLE_RAY_CLUSTER = False  # for a program that imported Ray before we set the variable
    with without_cloud_probe():
        ray.init(
            "local",
            num_cpus=resources.workers * resources.cpus_per_worker,
            object_store_memory=OBJECT_STORE_BYTES,
            include_dashboard=True,
            dashboard_host="127.0.0.1",
            dashboard_port=0,
            logging_level=logging.ERROR,
        )
