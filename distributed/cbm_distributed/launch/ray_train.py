"""Runs a job on Ray Train's workers, and brings its events, result and errors back to the driver."""

import logging
import sys
import tempfile
import threading
import time
import uuid
from collections.abc import Callable
from contextlib import closing, nullcontext, redirect_stdout
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import ray
import ray.train

from cbm_core.allocator import keep_freed_memory
from cbm_core.errors import CbmError, DecoderDied, Interrupted
from cbm_core.events import Emit, Event, Notice, Progress, ignore_event
from cbm_core.interruptions import StopRequest
from cbm_core.plugins.registry import plugins_for_workers
from cbm_core.ranks import Worker
from cbm_distributed.launch.capacity import await_workers
from cbm_distributed.launch.cluster import is_embedded, restoring_signal_handlers
from cbm_distributed.launch.dead_nodes import describe_dead_nodes
from cbm_distributed.launch.elastic import ScaleUp
from cbm_distributed.launch.event_queue import open_event_queue
from cbm_distributed.launch.preemption import watching_for_stop
from cbm_distributed.launch.process_groups import Rendezvous, join_ranks
from cbm_distributed.launch.ray_internals import trainer_without_datasets
from cbm_distributed.launch.resources import Resources

T = TypeVar("T")
POLL_SECONDS = 0.25
SECONDS_TO_START = 120


class _WorkerLost(CbmError):
    """A worker died for a reason that a restart may cure, such as a lost node."""


def run_with_ray_train(resources: Resources, stop_request: StopRequest, job: Callable[[Worker], T], emit: Emit) -> T:
    """Run `job` on every worker, and start it again on new workers after a failure or a pre-emption.

    Jobs resume by themselves, so a restart is simply the same job again. We do not use Ray Train's restarts, because
    they would also repeat a job that failed on a user's mistake.

    Args:
        resources: The workers, and how often they may fail.
        stop_request: Is set when the job should save a checkpoint and end.
        job: What each worker runs.
        emit: Receives the leading worker's events, and notices about restarts.

    Returns:
        What `job` returned on the leading worker.

    Raises:
        Interrupted: If `stop_request` was set.
        CbmError: The job's own error, or that workers failed too often.
    """
    logging.getLogger("ray.train").setLevel(logging.CRITICAL)
    restarts = 0
    is_restart = False
    is_scaling_up = False
    while True:
        workers = await_workers(resources, emit, is_restart, waits_for_more=not is_scaling_up)
        scale_up = ScaleUp(resources, workers)
        emit(Notice("Starting the workers, which takes about half a minute."))
        try:
            with open_event_queue() as event_queue, closing(scale_up):
                return _run_once(replace(resources, workers=workers), stop_request, job, event_queue, scale_up, emit)
        except (Interrupted, _WorkerLost) as error:
            if stop_request.is_asked:
                raise Interrupted("Asked to end.") from None
            is_scaling_up = isinstance(error, Interrupted) and scale_up.has_asked_for_restart
            if is_scaling_up:
                emit(Notice("The cluster has room for more workers, so the run starts again with them."))
            elif isinstance(error, Interrupted):
                emit(Notice("A node is being taken away, so the workers start again without it.", warning=True))
            elif (restarts := restarts + 1) > resources.max_restarts:
                raise CbmError(
                    f"A worker failed. The same command resumes from the last checkpoint.\n{error}"
                ) from None
            else:
                cause = str(error).strip().splitlines()[-1][:200]
                emit(Notice(f"A worker failed. Restart {restarts} of {resources.max_restarts}. {cause}", warning=True))
        is_restart = True
        emit(Progress("restarting", 1, 1))  # closes the progress bar, and resets its estimate of the time left


def _run_once(
    resources: Resources,
    stop_request: StopRequest,
    job: Callable[[Worker], T],
    event_queue: Any,
    scale_up: ScaleUp,
    emit: Emit,
) -> T:
    """Start one group of workers, run `job` on it, and return the leader's result.

    Raises the job's own error if it reported one, and `_WorkerLost` if a worker died without one.
    """
    is_over = threading.Event()
    failure = None
    relay = threading.Thread(target=_relay, args=(event_queue, stop_request, scale_up, emit, is_over), daemon=True)
    relay.start()
    timeout = resources.seconds_for_a_collective
    work = partial(_run_on_worker, plugins_for_workers(), job, resources, event_queue)
    # Only our own checkpoints count. Ray gets a new folder each time, so that it never resumes by itself.
    with tempfile.TemporaryDirectory(prefix="cbm-ray-") as scratch:
        trainer = trainer_without_datasets()(
            lambda: work(),  # Ray Train takes only a function
            torch_config=Rendezvous(file=f"{scratch}/ranks" if is_embedded() else None, timeout_s=timeout),
            scaling_config=ray.train.ScalingConfig(
                num_workers=resources.workers,
                use_gpu=resources.gpus_per_worker > 0,
                resources_per_worker=resources.bundle,
            ),
            run_config=ray.train.RunConfig(name=f"cbm-{uuid.uuid4().hex[:8]}", storage_path=scratch),
        )
        try:
            with restoring_signal_handlers(), redirect_stdout(sys.stderr):  # Ray prints there when a worker dies
                trainer.fit()
        except ray.train.TrainingFailedError as error:
            failure = error
        finally:
            is_over.set()
            relay.join()
            stop_request.is_watched = False
    result: T
    result, job_error, nodes = ray.get(event_queue.outcome.remote())
    if job_error:
        raise job_error
    if failure:
        raise _WorkerLost(describe_dead_nodes(nodes) or _describe_failure(failure))
    if stop_request.is_asked:  # too late to reach the workers, but a sweep must not go on
        raise Interrupted("Asked to end.")
    return result


def _describe_failure(failure: Exception) -> str:
    """Return Ray Train's account of a `failure`. If a worker's process has died, the last line says so plainly."""
    for rank, error in getattr(failure, "worker_failures", {}).items():
        if isinstance(getattr(error, "health_check_failure", None), ray.exceptions.RayError):
            return f"{failure}\nThe process of rank {rank} died, perhaps because it ran out of memory."
    return str(failure)


def _relay(
    event_queue: Any, stop_request: StopRequest, scale_up: ScaleUp, emit: Emit, is_over: threading.Event
) -> None:
    """On a thread of the driver, pass events to `emit` and requests to the workers, until `is_over` is set."""
    is_last_round = False
    next_notice = time.monotonic() + SECONDS_TO_START
    while not is_last_round:
        is_last_round = is_over.wait(POLL_SECONDS)
        if stop_request.is_asked:
            event_queue.request_stop.remote()
        try:
            events, stop_request.is_watched = ray.get(event_queue.collect.remote())
        except ray.exceptions.RayError:
            return  # the cluster is going down, which the main thread reports
        if not stop_request.is_watched and time.monotonic() > next_notice:
            text = "Still waiting for the workers to start. Another job may have taken their resources."
            events.append(Notice(text, warning=True))
            next_notice += SECONDS_TO_START
        if not is_last_round and scale_up.should_restart():
            event_queue.request_growth.remote()
        for event in events:
            scale_up.observe(event)
            try:
                emit(event)
            except (CbmError, OSError) as error:  # the curves cannot be stored, as on a full disk
                event_queue.fail.remote(error)
                event_queue.request_stop.remote()


def _run_on_worker(plugins: object, job: Callable[[Worker], object], resources: Resources, event_queue: Any) -> None:
    """Run `job` on this worker, and send its result or its error to `event_queue`.

    `plugins` is not read: unpickling it, before `job`, has registered the plug-ins in this process.
    """
    keep_freed_memory()
    ranks = join_ranks(resources.gpus_per_worker > 0)
    nodes = ranks.gather(ray.get_runtime_context().get_node_id())
    if ranks.is_leader:
        event_queue.begin.remote(nodes)

    def fail(error: Exception) -> None:
        ray.get(event_queue.fail.remote(error))

    emit = _event_sender(event_queue) if ranks.is_leader else ignore_event
    report_interruption = partial(fail, Interrupted("Asked to end."))
    with (
        watching_for_stop(event_queue, nodes, report_interruption)
        if ranks.is_leader
        else nullcontext(StopRequest()) as stop_request
    ):
        try:
            result = job(Worker(ranks, resources.cpus_per_worker, emit, stop_request))
        except (CbmError, OSError) as error:
            if not isinstance(error, DecoderDied):  # that is treated as the worker's own death, with a restart
                fail(error)
            raise
    if ranks.is_leader:
        ray.get(event_queue.succeed.remote(result))
    ranks.barrier()


def _event_sender(event_queue: Any) -> Emit:
    """Return a function that posts events to `event_queue` without waiting.

    It drops most progress events, which can come a thousand times a second.
    """
    last_progress = 0.0

    def post(event: Event) -> None:
        nonlocal last_progress
        if isinstance(event, Progress) and event.done < event.total:
            if time.monotonic() - last_progress < POLL_SECONDS:
                return
            last_progress = time.monotonic()
        event_queue.post.remote(event)

    return post
