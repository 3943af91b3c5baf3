"""A worker's rank among all workers, and the collective operations between them."""

from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, Self, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from cbm_core.events import Emit, ignore_event
from cbm_core.interruptions import StopRequest

T = TypeVar("T")
LONGEST_WAIT = timedelta(hours=12)


@dataclass(frozen=True)
class Ranks:
    """This process's place among the workers of a job, and its ways to exchange data with them.

    Every rank must call the same methods in the same order. With one worker, they all return at once.
    """

    rank: int = 0
    size: int = 1  # the number of ranks
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    communicates_alone: bool = False  # use collectives even with one rank, so that one GPU can test NCCL and DDP
    # Python objects go over this gloo group, which waits for hours where NCCL would time out. So one rank may work
    # alone for long before `gather`, `from_leader` or `barrier`. If a rank dies, the wait still ends at once.
    object_group: Any = None

    @classmethod
    def joined(cls, device: torch.device, seconds_to_connect: float = 120) -> Self:
        """Return this process's Ranks in torch.distributed's default group, which must exist. Every rank calls this.

        `device` is the one that this rank computes on. The call fails if the ranks cannot connect within
        `seconds_to_connect`.
        """
        group: Any = dist.new_group(backend="gloo", timeout=timedelta(seconds=seconds_to_connect))
        group.set_timeout(LONGEST_WAIT)
        return cls(dist.get_rank(), dist.get_world_size(), device, object_group=group)

    @property
    def communicates(self) -> bool:
        """Whether the collective operations really use torch.distributed."""
        return self.size > 1 or self.communicates_alone

    @property
    def is_leader(self) -> bool:
        """Whether this is rank 0, the leader, which writes the files and reports the progress."""
        return self.rank == 0

    def sum(self, tensor: Tensor) -> Tensor:
        """Replace `tensor` with its sum over all ranks, in place, and return it."""
        if self.communicates:
            dist.all_reduce(tensor)
        return tensor

    def gather(self, value: T) -> list[T]:
        """Return a list of every rank's `value`, in the order of the ranks. The values must be picklable."""
        if not self.communicates:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, self.object_group)
        return values

    def from_leader(self, value: T) -> T:
        """Return the leader's `value` on every rank. The other ranks' values are ignored."""
        values = [value]
        if self.communicates:
            dist.broadcast_object_list(values, src=0, group=self.object_group)
        return values[0]

    def barrier(self) -> None:
        """Wait until every rank has reached this call."""
        self.gather(None)

    def share_buffers(self, module: nn.Module) -> None:
        """Copy the leader's buffers of `module`, such as batch-norm statistics, to every rank.

        The leader's are the ones that get saved, so all ranks must validate with those.
        """
        if self.communicates:
            self.barrier()  # the leader may be waiting for a checkpoint's write
            for buffer in module.buffers():
                dist.broadcast(buffer, src=0)


@dataclass(frozen=True)
class Worker:
    """What a job gets on each rank: its place among the ranks, its cores, and where to report events."""

    ranks: Ranks
    threads: int  # the number of cores that this worker may use
    emit: Emit = ignore_event
    stop_request: StopRequest = field(default_factory=StopRequest)  # only the leader's is ever set

    @property
    def training_threads(self) -> int:
        """The number of threads for PyTorch. A GPU worker gets one, and keeps its cores for decoding images."""
        return self.threads if self.ranks.device.type == "cpu" else 1

    @property
    def decoders(self) -> int:
        """The number of image decoders that this worker should run."""
        return decoder_count(self.ranks.device, self.threads)


def decoder_count(device: torch.device, cores: int) -> int:
    """Return how many image decoders to run for a worker that computes on `device` and has this many `cores`.

    A GPU worker leaves a quarter of its cores free. Otherwise the thread that launches its kernels would wait for a
    core, and the GPU would stand idle.
    """
    return max(1, cores * 3 // 4) if device.type == "cuda" else cores
