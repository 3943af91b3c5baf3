"""How many workers there are, and the CPUs and GPUs of each."""

import os
import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeVar

import torch

from cbm_core.errors import UserError
from cbm_core.events import Emit
from cbm_core.gpus import machine_fault, usable_gpus
from cbm_core.interruptions import StopRequest
from cbm_core.machine import compute_threads, usable_cores
from cbm_core.ranks import Ranks, Worker

T = TypeVar("T")
RESTARTS = 3
EMBEDDED_MARK = "CBM_EMBEDDED_RAY"


@dataclass(frozen=True)
class Resources:
    workers: int
    cpus_per_worker: int
    gpus_per_worker: float
    min_workers: int | None = None  # so many will do, where a cluster has no room for all
    max_restarts: int = RESTARTS
    takes_share_of_cpus: bool = False  # in place of `cpus_per_worker`, once the cluster's nodes are known
    seconds_for_a_collective: int = 1800

    @property
    def bundle(self) -> dict[str, float]:
        """What one worker asks of Ray."""
        return {"CPU": self.cpus_per_worker, **({"GPU": self.gpus_per_worker} if self.gpus_per_worker else {})}

    @property
    def device_type(self) -> str:
        return "cuda" if self.gpus_per_worker else "cpu"

    def __str__(self) -> str:
        gpus = f" and {self.gpus_per_worker:g} GPU" if self.gpus_per_worker else ""
        workers = "1 worker with" if self.workers == 1 else f"{self.workers} workers, each with"
        cpus = f"{self.cpus_per_worker} CPU{'s' * (self.cpus_per_worker > 1)}"
        return f"{workers} {'a share of the CPUs' if self.takes_share_of_cpus else cpus}{gpus}"


@dataclass(frozen=True)
class Slots:
    """Places for a sweep's trials."""

    each: Resources
    count: int | None  # None on a cluster, for as many as it has room for

    @property
    def total(self) -> Resources:
        return replace(self.each, workers=self.each.workers * (self.count or 1))

    def __str__(self) -> str:
        return f"{self.count or 'as many as fit'} at a time, on {self.each}"


@dataclass(frozen=True)
class Node:
    name: str
    gpus: int = 0  # as many as Ray was told
    are_gpus_in_use: bool = False


def is_connected() -> bool:
    """Whether this process has joined Ray already, found out without importing it."""
    return "ray" in sys.modules and bool(sys.modules["ray"].is_initialized())


def is_on_cluster() -> bool:
    """Also if the caller has joined one with its own `ray.init`, but not if that started a Ray on this machine."""
    if (has_address := bool(os.environ.get("RAY_ADDRESS"))) or not is_connected():
        return has_address
    if (node := sys.modules["ray"]._private.worker.global_worker.node) is None:
        raise UserError("A ray:// connection cannot drive training. Use cbm_jobs.submit with the dashboard's URL.")
    return not node.head and EMBEDDED_MARK not in os.environ


def with_faults(resources: Resources, min_workers: int | None, max_restarts: int) -> Resources:
    if min_workers is not None and not 1 <= min_workers <= resources.workers:
        raise UserError(f"--min-workers must be from 1 to --workers ({resources.workers}), not {min_workers}.")
    if max_restarts < 0:
        raise UserError(f"--max-restarts must be at least 0, not {max_restarts}.")
    return replace(resources, min_workers=min_workers, max_restarts=max_restarts)


def resolve_resources(
    workers: int, cpus_per_worker: int | None, gpus_per_worker: float | None, are_ranks: bool = True
) -> Resources:
    """Workers that are not ranks of one group can share a GPU."""
    for flag, count in (("--workers", workers), ("--cpus-per-worker", cpus_per_worker)):
        if count is not None and count < 1:
            raise UserError(f"{flag} must be at least 1, not {count}.")
    if gpus_per_worker is not None and not 0 <= gpus_per_worker <= 1:
        raise UserError(f"--gpus-per-worker must be from 0 to 1, not {gpus_per_worker:g}. For more GPUs, add workers.")
    if are_ranks and workers > 1 and 0 < (gpus_per_worker or 0) < 1:
        warnings.warn("NCCL refuses two workers on one GPU, so each takes a whole one.", stacklevel=1)
        gpus_per_worker = 1.0
    if is_on_cluster():
        if gpus_per_worker is None and not os.environ.get("RAY_ADDRESS"):  # the caller's own connection
            has = sys.modules["ray"].cluster_resources()
            gpus_per_worker = 1.0 if has.get("GPU") else 0.0 if has.get("CPU") else None
        if gpus_per_worker is None:
            raise UserError(
                "On a cluster, state --gpus-per-worker (1, or 0 for CPUs): its GPU nodes may not be up yet."
            )
        takes_share = gpus_per_worker > 0 and not cpus_per_worker
        return Resources(workers, cpus_per_worker or 1, gpus_per_worker, takes_share_of_cpus=takes_share)

    present = torch.cuda.device_count()
    if gpus_per_worker and (fault := machine_fault()):
        raise UserError(f"{fault} --gpus-per-worker 0 runs on CPUs.")
    gpus = float(usable_gpus() > 0) if gpus_per_worker is None else gpus_per_worker
    if gpus and workers > present * int(1 / gpus + 1e-6):
        raise UserError(
            f"Each worker needs a GPU of its own: --workers is {workers}, and this machine has {present}. "
            "--gpus-per-worker 0 trains on CPUs."
        )
    return Resources(workers, cpus_per_worker or _share_of_cores(workers, gpus), gpus)


def resolve_slots(
    trials: int, parallel: int | None, workers: int, cpus_per_worker: int | None, gpus_per_worker: float | None
) -> Slots:
    """On one machine, trials fill its GPUs or else its cores, and share the cores equally."""
    if workers > 1 and 0 < (gpus_per_worker or 0) < 1:
        raise UserError("The workers of a trial cannot share a GPU. Give each a whole one, or use --workers 1.")
    each = resolve_resources(workers, cpus_per_worker, gpus_per_worker)
    if parallel is not None and parallel < 1:
        raise UserError(f"--parallel must be at least 1, not {parallel}.")
    if is_on_cluster():
        return Slots(each, parallel)
    if each.gpus_per_worker:
        fits = torch.cuda.device_count() * int(1 / each.gpus_per_worker + 1e-6) // workers
        if parallel and parallel > fits:
            raise UserError(f"--parallel is {parallel}, and the GPUs have room for {fits}. Lower --gpus-per-worker.")
    else:
        fits = max(1, usable_cores() // (workers * (cpus_per_worker or 1)))
    count = min(trials, parallel or fits)
    cores = cpus_per_worker or _share_of_cores(count * workers, each.gpus_per_worker)
    return Slots(replace(each, cpus_per_worker=cores), count)


def _share_of_cores(workers: int, gpus_per_worker: float) -> int:
    """OMP_NUM_THREADS limits computing on the CPU. It is often 1 on a GPU machine, whose cores must still decode."""
    cores = max(1, usable_cores() // workers)
    return cores if gpus_per_worker else compute_threads(cores)


def run_here(resources: Resources, stop_request: StopRequest, job: Callable[[Worker], T], emit: Emit) -> T:
    device = torch.device("cuda", torch.cuda.current_device()) if resources.gpus_per_worker else torch.device("cpu")
    return job(Worker(Ranks(device=device), resources.cpus_per_worker, emit, stop_request))
