"""Runs the checks on this machine, or on every node of the cluster that this process belongs to."""

import os
import socket
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from cbm_core.config import BackboneConfig
from cbm_core.errors import CbmError, UserError
from cbm_core.events import Emit, Notice
from cbm_core.models.backbones import create_backbone
from cbm_core.storage.files import Location, remove_tree, write_text
from cbm_core.storage.locks import locked
from cbm_distributed.launch.cluster import ray_session
from cbm_distributed.launch.launcher import launcher_for
from cbm_distributed.launch.resources import Node, Resources, is_on_cluster
from cbm_distributed.tracking.session import server_fault, tracking_uri, without_password
from cbm_distributed.tracking.sharing import share_setting
from cbm_jobs.cluster import hardware_checks as hardware
from cbm_jobs.cluster import storage_checks as storage
from cbm_jobs.cluster.doctor_findings import Finding, Verdict, examined
from cbm_jobs.runs.run_records import package_versions

CLUSTER = "cluster"
SECONDS_FOR_A_COLLECTIVE = 60
FOR_THE_NETWORK = (
    "Let the workers reach each other on all TCP ports. If they have several networks, set NCCL_SOCKET_IFNAME. "
    "NCCL_DEBUG=INFO shows more."
)
FOR_MLFLOW = (
    "Check MLFLOW_TRACKING_URI. On Kubernetes, `kubectl -n cbm get pods,pvc` shows whether MLflow waits for a volume, "
    "as it does with no default StorageClass."
)


def examine(data: Location | None, out: Location | None, emit: Emit) -> list[Finding]:
    here = socket.gethostname()
    with _scratch_in(out) as (scratch, is_marked):
        on_node = partial(_node_findings, data, scratch, is_marked, package_versions())
        findings = _on_the_cluster(on_node, emit) if is_on_cluster() else _on_this_machine(on_node, here, emit)
    without_hub = "Let this machine reach huggingface.co, set HF_ENDPOINT to a mirror, or use init_from=FILE."
    return [
        *findings,
        examined("MLflow", here, _mlflow, FOR_MLFLOW),
        examined("weights", here, _weights, without_hub, on_error="warning"),
    ]


def _on_this_machine(on_node: "partial[list[Finding]]", here: str, emit: Emit) -> list[Finding]:
    emit(Notice("Checking this machine only. --address checks a cluster."))
    findings, gpus = on_node(Node(here)), torch.cuda.device_count()
    return [*findings, _all_reduce(Resources(gpus, 1, 1), findings, here, emit)]


def _on_the_cluster(on_node: "partial[list[Finding]]", emit: Emit) -> list[Finding]:
    with ray_session(Resources(1, 1, 0), emit):
        from cbm_distributed.launch.every_node import free_workers, on_every_node, resources_in_use, wake_workers

        in_use = resources_in_use()
        findings = [examined("workers", CLUSTER, lambda: Verdict("ok", wake_workers(emit)), "See docs/cluster.md.")]
        emit(Notice("Checking every node."))
        for node, result in on_every_node(on_node, in_use).items():
            remedy = "Give every node the same image, built from this release."
            findings += [Finding("Python", node, "failed", result, remedy)] if isinstance(result, str) else result
        return [*findings, _all_reduce(free_workers(in_use), findings, CLUSTER, emit)]


def _node_findings(
    data: Location | None, scratch: Location | None, is_marked: bool, versions: dict[str, str], machine: Node
) -> list[Finding]:
    node = machine.name
    gpu = examined(
        "GPU", node, partial(hardware.gpus, machine.gpus, machine.are_gpus_in_use), "Check that nvidia-smi works here."
    )
    count = torch.cuda.device_count() if gpu.status == "ok" else 0
    stores, speed = [], None

    def read(data: Location) -> Verdict:
        nonlocal speed
        verdict, speed = storage.reading(data), hardware.loading_speed(data)
        return verdict

    for_a_node = " If other nodes pass, give this one their credentials, or mount the folder on it." * is_on_cluster()
    if data:
        stores.append(examined("data", node, partial(read, data), f"Check --data and its files.{for_a_node}"))
    if scratch:
        stores.append(examined("out", node, partial(storage.writing, scratch, is_marked), f"Check --out.{for_a_node}"))
    return [
        examined("versions", node, partial(_versions, versions), ""),
        gpu,
        examined("cores", node, partial(hardware.cores, speed, count), "Try again on an idle node.", "warning"),
        examined("shared memory", node, partial(hardware.shared_memory, count), "Mount a tmpfs at /dev/shm."),
        examined(
            "cache",
            node,
            partial(storage.cache, data if speed else None),
            "Set CBM_CACHE_DIR to a folder that can be written.",
        ),
        *stores,
    ]


def _versions(drivers: dict[str, str]) -> Verdict:
    """Not our own, since `cbm submit` sends our code along. A build's suffix, as in 2.14.1+cpu, may differ."""
    theirs, own = (
        {key.removeprefix("version."): text.partition("+")[0] for key, text in each.items() if "cbm" not in key}
        for each in (drivers, package_versions())
    )
    if differing := [name for name in theirs if own.get(name) != theirs[name]]:
        pairs = (f"{name} is {own.get(name, 'absent')} here and {theirs[name]} on the driver" for name in differing)
        return Verdict("failed", f"{'; '.join(pairs)}.", "Give every node the same image.")
    return Verdict("ok", ", ".join(f"{name} {own[name]}" for name in ("python", "torch", "ray")))


def _all_reduce(workers: Resources, before: list[Finding], node: str, emit: Emit) -> Finding:
    if any(finding.status == "failed" and finding.check in ("GPU", "Python") for finding in before):
        return Finding("all-reduce", node, "skipped", "It needs every node to work.")
    if workers.workers < 2:
        return Finding("all-reduce", node, "skipped", "It needs two free GPUs, or two free nodes of a CPU cluster.")
    once = replace(workers, max_restarts=0, seconds_for_a_collective=SECONDS_FOR_A_COLLECTIVE)
    return examined("all-reduce", node, lambda: launcher_for(once).run(hardware.all_reduce, emit), FOR_THE_NETWORK)


def _mlflow() -> Verdict:
    if is_on_cluster() and not os.environ.get("MLFLOW_TRACKING_URI"):
        return Verdict("warning", "The cluster names no server.", "Set MLFLOW_TRACKING_URI in the head's environment.")
    if fault := server_fault(uri := tracking_uri()):
        raise UserError(without_password(f"MLflow at {uri}: {fault}"))
    shared = "with pictures and people's names" if share_setting() else "with aggregates and models only"
    return Verdict("ok", f"Runs go to {without_password(uri)}, {shared}.")


def _weights() -> Verdict:
    """Only the driver downloads them."""
    try:
        create_backbone(config := BackboneConfig(), hardware.IMAGE_SIZE)
    except UserError as error:
        raise UserError(str(error).partition("\n")[0]) from None
    return Verdict("ok", f"The default backbone, {config.name}, loads.")


@contextmanager
def _scratch_in(out: Location | None) -> Iterator[tuple[Location | None, bool]]:
    """It leaves `out` as it was, whether that is a run, an empty folder or nothing yet."""
    if out is None:
        yield None, False
        return
    scratch, is_marked = out / f".doctor-{uuid.uuid4().hex[:8]}", False
    created = [folder for folder in (out, *out.parents) if not folder.exists()] if isinstance(out, Path) else []
    held = ExitStack()
    with suppress(CbmError, OSError):  # each node's own check then says why
        write_text(scratch / storage.MARK, "")
        is_marked = True
        if isinstance(scratch, Path):
            held.enter_context(locked(scratch / storage.MARK))
    try:
        yield scratch, is_marked
    finally:
        held.close()
        with suppress(CbmError, OSError):
            if is_marked:
                remove_tree(scratch)
            for folder in created:
                folder.rmdir()
