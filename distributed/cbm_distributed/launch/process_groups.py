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
from ray.train.torch.config import _TorchBackend

from cbm_core.ranks import Ranks


def join_ranks(has_gpu: bool) -> Ranks:
    """Called by each worker, before any collective."""
    os.environ.setdefault("NCCL_DEBUG", "WARN")  # its errors name their cause only in these messages
    address = ray.util.get_node_ip_address()
    for name, addresses in psutil.net_if_addrs().items():
        if any(own.address == address for own in addresses):  # gloo would take the host's name, often 127.0.1.1
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
    return Ranks.joined(ray.train.torch.get_device() if has_gpu else torch.device("cpu"))


@dataclass
class FileRendezvous(TorchConfig):
    """PyTorch's TCP rendezvous listens on every interface. On one machine a file does as well."""

    path: str = ""

    @property
    def backend_cls(self) -> type[_TorchBackend]:
        return _FileBackend


class _FileBackend(_TorchBackend):
    def on_start(self, worker_group: Any, backend_config: Any) -> None:
        backend = "nccl" if worker_group.get_resources_per_worker().get("GPU") else "gloo"
        worker_group.execute(_join_by_file, backend, backend_config.path, backend_config.timeout_s)


def _join_by_file(backend: str, path: str, timeout_s: int) -> None:
    context = ray.train.get_context()
    dist.init_process_group(
        backend,
        f"file://{path}",
        timedelta(seconds=timeout_s),
        world_size=context.get_world_size(),
        rank=context.get_world_rank(),
    )
