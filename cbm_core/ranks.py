"""A worker's rank, and the collectives between ranks. With one worker, every collective is a no-op."""

from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, Self, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from cbm_core.events import Emit, ignore
from cbm_core.interruptions import StopRequest

T = TypeVar("T")
LONGEST_WAIT = timedelta(hours=12)


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    size: int = 1
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    communicates_alone: bool = False  # so that one GPU is enough to test NCCL and DDP
    # Python objects go over a gloo group that waits for hours, where NCCL's watchdog would end the run.
    # So a rank may work alone for long before `gather`, `from_leader` or `barrier`. A death still breaks the wait.
    patient_group: Any = None

    @classmethod
    def joined(cls, device: torch.device, seconds_to_connect: float = 120) -> Self:
        """Every rank calls this once the default group exists."""
        group: Any = dist.new_group(backend="gloo", timeout=timedelta(seconds=seconds_to_connect))
        group.set_timeout(LONGEST_WAIT)
        return cls(dist.get_rank(), dist.get_world_size(), device, patient_group=group)

    @property
    def communicates(self) -> bool:
        return self.size > 1 or self.communicates_alone

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def sum(self, tensor: Tensor) -> Tensor:
        if self.communicates:
            dist.all_reduce(tensor)
        return tensor

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        if not self.communicates:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, self.patient_group)
        return values

    def from_leader(self, value: T) -> T:
        values = [value]
        if self.communicates:
            dist.broadcast_object_list(values, src=0, group=self.patient_group)
        return values[0]

    def barrier(self) -> None:
        self.gather(None)

    def share_buffers(self, module: nn.Module) -> None:
        """Give every rank the leader's batch-norm statistics, which are the ones that get saved."""
        if self.communicates:
            self.barrier()  # the leader may be waiting for a checkpoint's write
            for buffer in module.buffers():
                dist.broadcast(buffer, src=0)


@dataclass(frozen=True)
class Worker:
    """What a job is given on each rank."""

    ranks: Ranks
    threads: int
    emit: Emit = ignore
    stop_request: StopRequest = field(default_factory=StopRequest)  # only the leader is ever asked

    @property
    def training_threads(self) -> int:
        """For PyTorch. A GPU worker's cores are for decoding."""
        return self.threads if self.ranks.device.type == "cpu" else 1

    @property
    def decoders(self) -> int:
        return decoders_for(self.ranks.device, self.threads)


def decoders_for(device: torch.device, cores: int) -> int:
    """With a decoder on every core, the thread that launches a GPU's kernels waits, and so does the GPU."""
    return max(1, cores * 3 // 4) if device.type == "cuda" else cores
