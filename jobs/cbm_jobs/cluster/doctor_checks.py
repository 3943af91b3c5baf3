"""Runs the checks on this machine, or on every node of the cluster that this process belongs to."""

import os
import socket
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from cbm_core.config import BackboneConfig
from cbm_core.default_rules import DINOV2_SMALL
from cbm_core.errors import CbmError, UserError
from cbm_core.events import Emit, Notice
from cbm_core.models.backbones import create_backbone
from cbm_core.storage.files import Location, remove_tree, write_text
from cbm_core.storage.locks import locked
from cbm_distributed.launch.cluster import ray_session
from cbm_distributed.launch.launcher import launcher_for
from cbm_distributed.launch.resources import Node, Resources, is_on_cluster
from cbm_distributed.tracking.session import tracking_uri, why_mlflow_is_unusable, without_password
from cbm_distributed.tracking.sharing import SHARE_VARIABLE, share_setting
from cbm_jobs.cluster import hardware_checks as hardware
from cbm_jobs.cluster import storage_checks as storage
from cbm_jobs.cluster.doctor_findings import CheckResult, Finding, run_check
from cbm_jobs.runs.run_records import package_versions

NodeChecks = Callable[[Node], list[Finding]]
CLUSTER = "cluster"  # the "node" of a finding about the whole cluster
SECONDS_FOR_A_COLLECTIVE = 60
NETWORK_REMEDY = (
    "Let the workers reach each other on all TCP ports. They use the network of their addresses in Ray, unless "
    "GLOO_SOCKET_IFNAME or NCCL_SOCKET_IFNAME names another. NCCL_DEBUG=INFO shows more."
)
MLFLOW_REMEDY = (
    "Check MLFLOW_TRACKING_URI. On Kubernetes, `kubectl -n cbm get pods,pvc` shows whether MLflow waits for a volume, "
    "as it does with no default StorageClass."
)


def run_all_checks(data: Location | None, out: Location | None, emit: Emit) -> list[Finding]:
    """Run every check, and return the findings.

    Args:
        data: A packed data set to read, if any.
        out: A place for a run, to test by writing there, if any.
        emit: Receives notices about the progress.
    """
    here = socket.gethostname()
    with _scratch_in(out) as (scratch, is_marked):
        check_node = partial(_node_findings, data, scratch, is_marked, package_versions())
        findings = _on_the_cluster(check_node, emit) if is_on_cluster() else _on_this_machine(check_node, here, emit)
    hub_remedy = "Let this machine reach huggingface.co, set HF_ENDPOINT to a mirror, or use init_from=FILE."
    return [
        *findings,
        run_check("MLflow", here, _check_mlflow, MLFLOW_REMEDY),
        run_check("weights", here, _check_weights, hub_remedy, on_error="warning"),
    ]


def _on_this_machine(check_node: NodeChecks, here: str, emit: Emit) -> list[Finding]:
    """Run the checks of one node on this machine, called `here`, and test the link between its GPUs."""
    emit(Notice("Checking this machine only. --address checks a cluster."))
    findings = check_node(Node(here))
    gpus = torch.cuda.device_count()
    return [*findings, _all_reduce(Resources(gpus, 1, 1), findings, here, emit)]


def _on_the_cluster(check_node: NodeChecks, emit: Emit) -> list[Finding]:
    """Run the checks of one node on every node, and test the link between the free workers."""
    with ray_session(Resources(1, 1, 0), emit):
        from cbm_distributed.launch.every_node import (
            NodeFailure,
            free_workers,
            on_every_node,
            resources_in_use,
            wake_workers,
        )

        in_use = resources_in_use()
        findings = [
            run_check("workers", CLUSTER, lambda: CheckResult("ok", wake_workers(emit)), "See docs/guides/cluster.md.")
        ]
        emit(Notice("Checking every node."))
        for node, result in on_every_node(check_node, in_use).items():
            if isinstance(result, NodeFailure):
                remedy = "Give every node the same image, built from this release."
                findings.append(CheckResult("failed", result.reason, remedy).as_finding("Python", node))
            else:
                findings += result
        return [*findings, _all_reduce(free_workers(in_use), findings, CLUSTER, emit)]


def _node_findings(
    data: Location | None, scratch: Location | None, is_marked: bool, versions: dict[str, str], machine: Node
) -> list[Finding]:
    """Run the checks of one node, on that node.

    Args:
        data: A packed data set to read, if any.
        scratch: A folder to write in, if any.
        is_marked: Whether the driver has put its marker file in `scratch`.
        versions: The versions of the driver's libraries.
        machine: This node.
    """
    node = machine.name
    gpu = run_check(
        "GPU",
        node,
        partial(hardware.check_gpus, machine.gpus, machine.are_gpus_in_use),
        "Check that nvidia-smi works here.",
    )
    count = torch.cuda.device_count() if gpu["status"] == "ok" else 0
    stores = []
    speed = None  # of loading the data

    def read(data: Location) -> CheckResult:
        nonlocal speed
        result = storage.check_reading(data)
        speed = hardware.loading_speed(data)
        return result

    for_a_node = ""
    if is_on_cluster():
        for_a_node = " If other nodes pass, give this one their credentials, or mount the folder on it."
    if data:
        stores.append(run_check("data", node, partial(read, data), f"Check --data and its files.{for_a_node}"))
    if scratch:
        stores.append(
            run_check("out", node, partial(storage.check_writing, scratch, is_marked), f"Check --out.{for_a_node}")
        )
    return [
        run_check("versions", node, partial(_check_versions, versions), ""),
        gpu,
        run_check("cores", node, partial(hardware.check_cores, speed, count), "Try again on an idle node.", "warning"),
        run_check("shared memory", node, partial(hardware.check_shared_memory, count), "Mount a tmpfs at /dev/shm."),
        run_check(
            "cache",
            node,
            partial(storage.check_cache, data if speed else None),
            "Set CBM_CACHE_DIR to a folder that can be written.",
        ),
        *stores,
    ]


def _check_versions(driver_versions: dict[str, str]) -> CheckResult:
    """Check that this node has the same versions of the libraries as the driver."""
    on_driver = _comparable_versions(driver_versions)
    here = _comparable_versions(package_versions())
    if differing := [name for name in on_driver if here.get(name) != on_driver[name]]:
        pairs = (f"{name} is {here.get(name, 'absent')} here and {on_driver[name]} on the driver" for name in differing)
        return CheckResult("failed", f"{'; '.join(pairs)}.", "Give every node the same image.")
    return CheckResult("ok", ", ".join(f"{name} {here[name]}" for name in ("python", "torch", "ray")))


def _comparable_versions(versions: dict[str, str]) -> dict[str, str]:
    """Return the versions without a build's suffix, as in 2.14.1+cpu, and without ours: `cbm submit` sends our code."""
    return {key.removeprefix("version."): text.partition("+")[0] for key, text in versions.items() if "cbm" not in key}


def _all_reduce(workers: Resources, before: list[Finding], node: str, emit: Emit) -> Finding:
    """Test an all-reduce over `workers`, unless they are too few or a finding `before` shows a broken node."""
    if any(finding["status"] == "failed" and finding["check"] in ("GPU", "Python") for finding in before):
        return CheckResult("skipped", "It needs every node to work.").as_finding("all-reduce", node)
    if workers.workers < 2:
        reason = "It needs two free GPUs, or two free nodes of a CPU cluster."
        return CheckResult("skipped", reason).as_finding("all-reduce", node)
    once = replace(workers, max_restarts=0, seconds_for_a_collective=SECONDS_FOR_A_COLLECTIVE)
    return run_check(
        "all-reduce", node, lambda: launcher_for(once).run(hardware.check_all_reduce, emit), NETWORK_REMEDY
    )


def _check_mlflow() -> CheckResult:
    """Check that runs can reach MLflow, and say what it gets of them."""
    if share_setting() == "nothing":
        return CheckResult("skipped", f"No run goes to MLflow, because {SHARE_VARIABLE} is nothing.")
    if is_on_cluster() and not os.environ.get("MLFLOW_TRACKING_URI"):
        return CheckResult(
            "warning", "The cluster names no server.", "Set MLFLOW_TRACKING_URI in the head's environment."
        )
    if fault := why_mlflow_is_unusable(uri := tracking_uri()):
        raise UserError(without_password(f"MLflow at {uri}: {fault}"))
    shared = "with pictures and people's names" if share_setting() == "all" else "with aggregates and models only"
    return CheckResult("ok", f"Runs go to {without_password(uri)}, {shared}.")


def _check_weights() -> CheckResult:
    """Check that the default backbone's weights load. Only the driver needs to download them."""
    try:
        config = BackboneConfig(name=DINOV2_SMALL)
        create_backbone(config, hardware.IMAGE_SIZE)
    except UserError as error:
        raise UserError(str(error).partition("\n")[0]) from None
    return CheckResult("ok", f"The default backbone, {config.name}, loads.")


@contextmanager
def _scratch_in(out: Location | None) -> Iterator[tuple[Location | None, bool]]:
    """Yield a scratch folder in `out`, and whether the driver could write its marker file there.

    Afterwards `out` is as it was, whether that is a run, an empty folder or nothing yet.
    """
    if out is None:
        yield None, False
        return
    scratch = out / f".doctor-{uuid.uuid4().hex[:8]}"
    is_marked = False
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
