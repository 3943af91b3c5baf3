"""Real DDP over gloo without Ray, which takes 20 seconds to start a group."""

import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist

from cbm_core.events import Progress, ignore_event
from cbm_core.ranks import Ranks, Worker
from cbm_distributed.launch.cluster import LOOPBACK

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["cbm_distributed.worker.training", "torch._dynamo"])


class Crash(Exception):
    """The error with which `CrashAt` ends a run."""


@dataclass
class CrashAt:
    """An event listener that ends the run once a task has done so much."""

    task: str
    done: int

    def __call__(self, event):
        if isinstance(event, Progress) and event.task == self.task and event.done >= self.done:
            raise Crash


def on_ranks(size, job, emit=ignore_event, device="cpu", timeout=60):
    """Run `job` on `size` ranks, and return each rank's result or the exception that it raised."""
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(size, CONTEXT) as pool:
        futures = [pool.submit(_one_rank, job, emit, rank, size, folder, device, timeout) for rank in range(size)]
        return [future.exception() or future.result() for future in futures]


def _one_rank(job, emit, rank, size, folder, device, timeout):
    os.environ["GLOO_SOCKET_IFNAME"] = LOOPBACK
    dist.init_process_group("gloo", f"file://{folder}/ranks", timedelta(seconds=60), size, rank)
    try:
        ranks = Ranks.joined(torch.device(device))
        dist.group.WORLD.set_timeout(timedelta(seconds=timeout))
        return job(Worker(ranks, 1, emit))
    finally:
        dist.destroy_process_group()
