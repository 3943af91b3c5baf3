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
from cbm_core.gpus import count_usable_gpus, find_gpu_problem
from cbm_core.interruptions import StopRequest
from cbm_core.machine import compute_threads, usable_cores
from cbm_core.ranks import Ranks, Worker
from cbm_distributed.launch.ray_internals import connected_node

T = TypeVar("T")
DEFAULT_MAX_RESTARTS = 3  # how often a job restarts after a worker's death, by default
EMBEDDED_MARK = "CBM_EMBEDDED_RAY"  # an environment variable, set in all processes of a Ray that we started
GPUS_NOT_STATED = "On a cluster, state --gpus-per-worker (1, or 0 for CPUs): its GPU nodes may not be up yet."


@dataclass(frozen=True)
class Resources:
    """The workers of one job: how many there are, what each one gets, and how failures are handled."""

    workers: int
    cpus_per_worker: int
    gpus_per_worker: float
    min_workers: int | None = None  # an elastic run starts with this many, if the cluster has no room for all
    max_restarts: int = DEFAULT_MAX_RESTARTS
    takes_share_of_cpus: bool = False  # whether `cpus_per_worker` is still to be set from the cluster's nodes
    seconds_for_a_collective: int = 1800  # how long a rank waits for the others

    @property
    def bundle(self) -> dict[str, float]:
        """The resources of one worker, in the form that Ray takes."""
        if self.gpus_per_worker:
            return {"CPU": self.cpus_per_worker, "GPU": self.gpus_per_worker}
        return {"CPU": self.cpus_per_worker}

    @property
    def device_type(self) -> str:
        """PyTorch's name for the workers' kind of device."""
        return "cuda" if self.gpus_per_worker else "cpu"

    def __str__(self) -> str:
        gpus = f" and {self.gpus_per_worker:g} GPU" if self.gpus_per_worker else ""
        workers = "1 worker with" if self.workers == 1 else f"{self.workers} workers, each with"
        cpus = "a share of the CPUs" if self.takes_share_of_cpus else plural(self.cpus_per_worker, "CPU")
        return f"{workers} {cpus}{gpus}"


@dataclass(frozen=True)
class Slots:
    """How many of a sweep's trials run at a time, and the workers of each one."""

    each: Resources  # of one trial
    count: int | None  # None on a cluster, for as many as it has room for

    @property
    def total(self) -> Resources:
        """The workers of all the trials that run at a time."""
        return replace(self.each, workers=self.each.workers * (self.count or 1))

    def __str__(self) -> str:
        return f"{self.count or 'as many as fit'} at a time, on {self.each}"


@dataclass(frozen=True)
class Node:
    """One machine, as `cbm doctor` sees it."""

    name: str
    gpus: int = 0  # as many as Ray was told
    are_gpus_in_use: bool = False


def plural(count: int, noun: str) -> str:
    """Return a count with its noun, such as "1 CPU" or "2 CPUs"."""
    return f"{count} {noun}s" if count > 1 else f"{count} {noun}"


def is_connected() -> bool:
    """Return whether this process is connected to Ray. This does not import Ray."""
    return "ray" in sys.modules and bool(sys.modules["ray"].is_initialized())


def is_on_cluster() -> bool:
    """Return whether work goes to a Ray cluster, and not to this machine alone.

    That is so if RAY_ADDRESS is set, or if the caller has joined a cluster with `ray.init`. A Ray that this process has
    started on this machine does not count.
    """
    if os.environ.get("RAY_ADDRESS"):
        return True
    if not is_connected():
        return False
    if (node := connected_node()) is None:
        raise UserError("A ray:// connection cannot drive training. Use cbm_jobs.submit with the dashboard's URL.")
    return not node.head and EMBEDDED_MARK not in os.environ


def with_fault_tolerance(resources: Resources, min_workers: int | None, max_restarts: int) -> Resources:
    """Return `resources` with the user's `min_workers` and `max_restarts`. Raise UserError if one is invalid."""
    if min_workers is not None and not 1 <= min_workers <= resources.workers:
        raise UserError(f"--min-workers must be from 1 to --workers ({resources.workers}), not {min_workers}.")
    if max_restarts < 0:
        raise UserError(f"--max-restarts must be at least 0, not {max_restarts}.")
    return replace(resources, min_workers=min_workers, max_restarts=max_restarts)


def resolve_resources(
    workers: int, cpus_per_worker: int | None, gpus_per_worker: float | None, are_ranks: bool = True
) -> Resources:
    """Check the user's options for workers, and fill in those that were left out.

    Args:
        workers: The number of workers.
        cpus_per_worker: If None, the workers share the cores equally.
        gpus_per_worker: From 0 to 1. If None, it is 1 on a machine with a usable GPU, and otherwise 0.
        are_ranks: Whether the workers form one process group. If not, they can share a GPU.

    Returns:
        The workers to start.

    Raises:
        UserError: If an option is out of range, or this machine lacks the GPUs.
    """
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
            totals = sys.modules["ray"].cluster_resources()
            if totals.get("GPU"):
                gpus_per_worker = 1.0
            elif totals.get("CPU"):
                gpus_per_worker = 0.0
        if gpus_per_worker is None:
            raise UserError(GPUS_NOT_STATED)
        takes_share = gpus_per_worker > 0 and not cpus_per_worker
        return Resources(workers, cpus_per_worker or 1, gpus_per_worker, takes_share_of_cpus=takes_share)

    present = torch.cuda.device_count()
    if gpus_per_worker and (fault := find_gpu_problem()):
        raise UserError(f"{fault} --gpus-per-worker 0 runs on CPUs.")
    gpus = float(count_usable_gpus() > 0) if gpus_per_worker is None else gpus_per_worker
    if gpus and workers > present * int(1 / gpus + 1e-6):
        raise UserError(
            f"Each worker needs a GPU of its own: --workers is {workers}, and this machine has {present}. "
            "--gpus-per-worker 0 trains on CPUs."
        )
    return Resources(workers, cpus_per_worker or _share_of_cores(workers, gpus), gpus)


def resolve_slots(
    trials: int, parallel: int | None, workers: int, cpus_per_worker: int | None, gpus_per_worker: float | None
) -> Slots:
    """Decide how many of a sweep's trials run at a time, and what each one gets.

    On one machine, trials fill its GPUs or else its cores, and share the cores equally.

    Args:
        trials: The number of trials in the sweep.
        parallel: How many run at a time. If None, as many as fit.
        workers: The number of workers of one trial.
        cpus_per_worker: As for `resolve_resources`.
        gpus_per_worker: As for `resolve_resources`. With one worker, a fraction lets trials share a GPU.

    Raises:
        UserError: If an option is out of range, or the trials do not fit on the GPUs.
    """
    if workers > 1 and 0 < (gpus_per_worker or 0) < 1:
        raise UserError("The workers of a trial cannot share a GPU. Give each a whole one, or use --workers 1.")
    per_trial = resolve_resources(workers, cpus_per_worker, gpus_per_worker)
    if parallel is not None and parallel < 1:
        raise UserError(f"--parallel must be at least 1, not {parallel}.")
    if is_on_cluster():
        return Slots(per_trial, parallel)
    if per_trial.gpus_per_worker:
        fits = torch.cuda.device_count() * int(1 / per_trial.gpus_per_worker + 1e-6) // workers
        if parallel and parallel > fits:
            raise UserError(f"--parallel is {parallel}, and the GPUs have room for {fits}. Lower --gpus-per-worker.")
    else:
        fits = max(1, usable_cores() // (workers * (cpus_per_worker or 1)))
    count = min(trials, parallel or fits)
    cores = cpus_per_worker or _share_of_cores(count * workers, per_trial.gpus_per_worker)
    return Slots(replace(per_trial, cpus_per_worker=cores), count)


def _share_of_cores(workers: int, gpus_per_worker: float) -> int:
    """Return how many of this machine's cores each of the `workers` gets.

    OMP_NUM_THREADS limits only CPU workers. It is often 1 on a GPU machine, whose cores must still decode images.
    """
    cores = max(1, usable_cores() // workers)
    return cores if gpus_per_worker else compute_threads(cores)


def run_here(resources: Resources, stop_request: StopRequest, job: Callable[[Worker], T], emit: Emit) -> T:
    """Run `job` in this process as the only worker, and return its result.

    Args:
        resources: The worker's CPUs, and whether it uses a GPU.
        stop_request: Is set when the job should save a checkpoint and end.
        job: What to run.
        emit: Receives the job's events.
    """
    device = torch.device("cuda", torch.cuda.current_device()) if resources.gpus_per_worker else torch.device("cpu")
    return job(Worker(Ranks(device=device), resources.cpus_per_worker, emit, stop_request))
