"""Every use of Ray's private names. Check this file, and run the tests of Ray, before allowing another version of Ray.

Each function imports what it needs, because Ray reads its settings from the environment when it is first imported.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

HEAD_RESOURCE = "node:__internal_head__"  # only the head node has this resource


def connected_node() -> Any | None:
    """Return Ray's description of the node that this process has joined, or None for a ray:// connection."""
    return sys.modules["ray"]._private.worker.global_worker.node


def free_resources_by_node() -> dict[str, dict[str, float]]:
    """Return the amount of each resource that no work holds, by the node's id."""
    from ray._private.state import available_resources_per_node

    return dict(available_resources_per_node())


def draining_nodes() -> set[str]:
    """Return the ids of the nodes that are about to be taken away."""
    from ray._private.state import state

    return set(state.get_draining_nodes())


def autoscaler_state() -> Any:
    """Return the autoscaler's pending, refused and failed requests, as Ray's `AutoscalingState` message.

    It is empty with version 1 of the autoscaler, and may be empty on a cluster of fixed size.
    """
    import ray
    from ray._raylet import GcsClient  # type: ignore[attr-defined]
    from ray.core.generated.autoscaler_pb2 import GetClusterStatusReply  # type: ignore[attr-defined]

    reply = GcsClient(ray.get_runtime_context().gcs_address).get_cluster_status(timeout_s=30)
    return GetClusterStatusReply.FromString(reply).autoscaling_state


def forget_token() -> None:
    """Make Ray read its authentication token again. Ray otherwise keeps the token of an earlier connection."""
    from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]

    AuthenticationTokenLoader.instance().reset_cache()


def listen_on_loopback_only() -> None:
    """Make the Ray that starts next listen only on 127.0.0.1, even if Ray was imported before we set its variables."""
    from ray._private import ray_constants

    ray_constants.ENABLE_RAY_CLUSTER = False


def torch_backend_class() -> Any:
    """Return the class that sets up PyTorch on Ray Train's workers, to be used as a base class."""
    from ray.train.torch.config import _TorchBackend

    return _TorchBackend


def trainer_without_datasets() -> Any:
    """Return a TorchTrainer class that does not start Ray Data's manager, a process that takes seconds to start."""
    from ray.train.torch import TorchTrainer
    from ray.train.v2._internal.callbacks import DatasetsCallback

    class Trainer(TorchTrainer):
        def _create_default_callbacks(self) -> list[Any]:
            callbacks = super()._create_default_callbacks()  # type: ignore[misc]
            return [callback for callback in callbacks if not isinstance(callback, DatasetsCallback)]

    return Trainer


@contextmanager
def receiving_cluster_errors(receive: Callable[[str], None]) -> Iterator[None]:
    """Pass the cluster's own error messages to `receive`. Ray no longer prints them as "(raylet) ..."."""
    from ray._private import worker

    with patch.object(worker, "print_to_stdstream", lambda batch, ignore_prefix: receive("\n".join(batch["lines"]))):
        yield


@contextmanager
def receiving_worker_output(receive: Callable[[str, list[str]], None]) -> Iterator[None]:
    """Pass what Ray's processes print to `receive`, as a node's address and lines. Ray no longer prints it."""
    from ray._private.ray_logging import global_worker_stdstream_dispatcher as dispatcher

    name = f"cbm-{id(receive)}"
    dispatcher.remove_handler("ray_print_logs")
    dispatcher.add_handler(name, lambda batch: receive(batch["ip"], batch["lines"]))
    try:
        yield
    finally:
        dispatcher.remove_handler(name)


@contextmanager
def without_cloud_probe() -> Iterator[None]:
    """Keep a Ray that starts in this block from contacting the clouds' metadata addresses.

    Ray's API server loads a module that does so, even with usage statistics off. Ray Train needs only the server's
    StateHead module, so we have the server load no other.
    """
    from ray._private import ray_constants, services

    start_process = services.start_ray_process

    def start(command: list[str], process_type: str, *args: Any, **kwargs: Any) -> Any:
        if process_type == ray_constants.PROCESS_TYPE_DASHBOARD:
            command = [*command, "--modules-to-load=StateHead"]
        return start_process(command, process_type, *args, **kwargs)

    with patch.object(services, "start_ray_process", start):
        yield
