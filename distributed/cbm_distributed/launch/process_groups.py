"""How Ray Train's workers join PyTorch's process groups."""

import os
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import psutil
import ray
import ray.train
import ray.train.torch
import torch
import torch.distributed as dist
from ray.train.torch import TorchConfig

from cbm_core.ranks import Ranks
from cbm_distributed.launch.ray_internals import torch_backend_class


def join_ranks(has_gpu: bool) -> Ranks:
    """Return this worker's `Ranks`, on its GPU if it `has_gpu`. Every worker calls this before any collective."""
    os.environ.setdefault("NCCL_DEBUG", "WARN")  # its errors name their cause only in these messages
    address = ray.util.get_node_ip_address()
    for interface, addresses in psutil.net_if_addrs().items():
        # Left to itself, gloo uses the address of the host's name, which is often 127.0.1.1.
        if any(entry.address == address for entry in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    return Ranks.joined(ray.train.torch.get_device() if has_gpu else torch.device("cpu"))


@dataclass
class FileRendezvous(TorchConfig):
    """Makes the workers of one machine find each other through the file at `path`.

    PyTorch's usual TCP rendezvous would listen on every network interface.
    """

    path: str = ""

    @property
    def backend_cls(self) -> Any:
        """The class that Ray Train uses to set up the workers."""
        return _FileBackend


class _FileBackend(torch_backend_class()):  # type: ignore[misc]
    """Ray Train's set-up of PyTorch, with the ranks meeting through a file."""

    def on_start(self, worker_group: Any, backend_config: Any) -> None:
        """Create the process group on every worker."""
        backend = "nccl" if worker_group.get_resources_per_worker().get("GPU") else "gloo"
        worker_group.execute(_join_by_file, backend, backend_config.path, backend_config.timeout_s)


def _join_by_file(backend: str, path: str, timeout_s: int) -> None:
    """On one worker, join the process group whose ranks meet at the file `path`."""
    context = ray.train.get_context()
    dist.init_process_group(
        backend,
        f"file://{path}",
        timedelta(seconds=timeout_s),
        world_size=context.get_world_size(),
        rank=context.get_world_rank(),
    )
