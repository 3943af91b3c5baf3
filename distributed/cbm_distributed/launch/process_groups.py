"""How Ray Train's workers join PyTorch's process groups."""

import os
import re
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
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
    return Ranks.joined(ray.train.torch.get_device() if has_gpu else torch.device("cpu"))


def use_network_of(address: str) -> None:
    """Make gloo and NCCL use the interface that has `address`, unless the user has chosen one for them.

    Left to itself, gloo takes the address of the host's name, which is often 127.0.1.1. NCCL takes the first interfaces
    that it finds, which may be a bridge that leads to no other host.
    """
    for interface, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
            if not _is_in_nccl_file("NCCL_SOCKET_IFNAME"):
                os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")  # without "=", eth1 also means eth10


def _is_in_nccl_file(name: str) -> bool:
    """Return whether one of NCCL's configuration files has the setting `name`, which a variable would override."""
    paths = [os.environ.get("NCCL_CONF_FILE") or os.path.expanduser("~/.nccl.conf"), "/etc/nccl.conf"]  # noqa: PTH111
    texts = [Path(path).read_text(errors="replace") for path in paths if os.access(path, os.R_OK)]
    return any(re.search(f"^{name}=", text, re.MULTILINE) for text in texts)


@dataclass
class Rendezvous(TorchConfig):
    """Makes the workers find each other, on the network that Ray itself uses.

    The workers of one machine meet at a `file`, because PyTorch's usual TCP rendezvous listens on every interface.
    """

    file: str | None = None

    @property
    def backend_cls(self) -> Any:
        """The class that Ray Train uses to set up the workers."""
        return _Backend


class _Backend(torch_backend_class()):  # type: ignore[misc]
    """Ray Train's set-up of PyTorch, as a `Rendezvous` describes it."""

    def on_start(self, worker_group: Any, backend_config: Any) -> None:
        """Create the process group on every worker."""
        worker_group.execute(_set_network_variables)
        if backend_config.file:
            backend = "nccl" if worker_group.get_resources_per_worker().get("GPU") else "gloo"
            worker_group.execute(_join_by_file, backend, backend_config.file, backend_config.timeout_s)
        else:
            super().on_start(worker_group, backend_config)


def _set_network_variables() -> None:
    """On one worker, set the variables that gloo and NCCL read when the first process group is made."""
    os.environ.setdefault("NCCL_DEBUG", "WARN")  # its errors name their cause only in these messages
    use_network_of(ray.util.get_node_ip_address())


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
