"""Runs a job on Ray Train's workers, and brings its events, result and errors back to the driver."""

import logging
import sys
import tempfile
import threading
import time
import uuid
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import ray
import ray.train
import ray.train.torch
import torch
import torch.distributed as dist
from ray.train.torch import TorchConfig, TorchTrainer
from ray.train.torch.config import _TorchBackend

from cbm_core.errors import CbmError
from cbm_core.events import Emit, Event, Notice, Progress, ignore
from cbm_core.ranks import Ranks, Worker
from cbm_distributed.allocator import keep_freed_memory
from cbm_distributed.cluster import check_capacity, is_embedded, own_signal_handlers
from cbm_distributed.mailbox import Mailbox
from cbm_distributed.resources import Resources

T = TypeVar("T")
POLL_SECONDS = 0.25


def run_with_ray_train(resources: Resources, job: Callable[[Worker], T], emit: Emit) -> T:
    check_capacity(resources)
    emit(Notice("Starting the workers, which takes about half a minute."))
    logging.getLogger("ray.train").setLevel(logging.CRITICAL)
    mailbox: Any = ray.remote(num_cpus=0)(Mailbox).remote()
    is_over = threading.Event()
    relay = threading.Thread(target=_relay, args=(mailbox, emit, is_over), daemon=True)
    relay.start()
    failure = None
    # Our checkpoints are the truth. Ray's own folder is new each time, so that it never resumes by itself.
    with tempfile.TemporaryDirectory(prefix="cbm-ray-") as scratch:
        trainer = TorchTrainer(
            lambda: _work(job, resources, mailbox),
            torch_config=_FileRendezvous(path=f"{scratch}/ranks") if is_embedded() else TorchConfig(),
            scaling_config=ray.train.ScalingConfig(
                num_workers=resources.workers,
                use_gpu=resources.gpus_per_worker > 0,
                resources_per_worker=resources.bundle,
            ),
            run_config=ray.train.RunConfig(name=f"cbm-{uuid.uuid4().hex[:8]}", storage_path=scratch),
        )
        try:
            with own_signal_handlers(), redirect_stdout(sys.stderr):  # Ray prints there when a worker dies
                trainer.fit()
        except ray.train.TrainingFailedError as error:
            failure = error
        finally:
            is_over.set()
            relay.join()
    result: T
    result, explained = ray.get(mailbox.outcome.remote())
    ray.kill(mailbox)
    if explained:
        raise explained
    if failure:
        raise CbmError(f"A worker failed. The same command resumes from the last checkpoint.\n{failure}")
    return result


def _relay(mailbox: Any, emit: Emit, is_over: threading.Event) -> None:
    is_last_round = False
    while not is_last_round:
        is_last_round = is_over.wait(POLL_SECONDS)
        try:
            events = ray.get(mailbox.collect.remote())
        except ray.exceptions.RayError:
            return  # the cluster is going down, which the main thread reports
        for event in events:
            emit(event)


def _work(job: Callable[[Worker], object], resources: Resources, mailbox: Any) -> None:
    keep_freed_memory()
    context = ray.train.get_context()
    device = ray.train.torch.get_device() if resources.gpus_per_worker else torch.device("cpu")
    ranks = Ranks(context.get_world_rank(), context.get_world_size(), device)
    try:
        result = job(Worker(ranks, resources.cpus_per_worker, _poster(mailbox) if ranks.leads else ignore))
    except (CbmError, OSError) as error:
        ray.get(mailbox.fail.remote(error))
        raise
    if ranks.leads:
        ray.get(mailbox.succeed.remote(result))
    ranks.barrier()


def _poster(mailbox: Any) -> Emit:
    """Never waits for the driver, and thins out progress, which can come a thousand times a second."""
    last_progress = 0.0

    def post(event: Event) -> None:
        nonlocal last_progress
        if isinstance(event, Progress) and event.done < event.total:
            if time.monotonic() - last_progress < POLL_SECONDS:
                return
            last_progress = time.monotonic()
        mailbox.post.remote(event)

    return post


@dataclass
class _FileRendezvous(TorchConfig):
    """PyTorch's TCP rendezvous listens on every interface. On one machine a file does as well."""

    path: str = ""

    @property
    def backend_cls(self) -> type[_TorchBackend]:
        return _FileBackend


class _FileBackend(_TorchBackend):
    def on_start(self, worker_group: Any, backend_config: Any) -> None:
        backend = "nccl" if worker_group.get_resources_per_worker().get("GPU") else "gloo"
        worker_group.execute(_join_ranks, backend, backend_config.path, backend_config.timeout_s)


def _join_ranks(backend: str, path: str, timeout_s: int) -> None:
    context = ray.train.get_context()
    dist.init_process_group(
        backend,
        f"file://{path}",
        timedelta(seconds=timeout_s),
        world_size=context.get_world_size(),
        rank=context.get_world_rank(),
    )
