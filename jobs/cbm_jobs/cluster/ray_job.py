"""`cbm k8s render`: builds a RayJob with a cluster of its own, from the same RayCluster as k8s/base has."""

import json
import re
import warnings
from collections.abc import Sequence
from dataclasses import astuple, dataclass, replace
from pathlib import Path
from typing import Annotated, Any

import yaml

from cbm_core.errors import UserError
from cbm_core.storage.files import json_digest
from cbm_distributed.tracking.sharing import SHARE_VARIABLE, share_setting
from cbm_jobs.cluster.manifest_checks import DNS_LABEL, check_manifest
from cbm_jobs.cluster.remote_command import JOB_ENVIRONMENT, RemoteCommand, remote_command
from cbm_jobs.common.parameter_types import Shown
from cbm_shards.format.cache_space import VOLUME_GB

TEMPLATE = Path(__file__).with_name("raycluster.yaml")
FILES = "/etc/cbm"  # where the head pod finds recipes, grids and plug-ins
GPU = "nvidia.com/gpu"
DISK = "ephemeral-storage"
SECONDS_KEPT = 600  # after the job ends, for its logs
CPUS_PER_GPU = 8
GB_PER_CPU = 4
# A pod requests these shares of its machine. Kubernetes and its daemons keep the rest. The pod's limit is the whole.
CPU_SHARE = 3 / 4
MEMORY_SHARE = 5 / 8
SECONDS_TO_START = 1800  # for the head. After that the job itself says why workers do not come


@dataclass(frozen=True)
class Nodes:
    """How many worker machines a job has, and the size of each one."""

    count: int
    gpus: int
    cpus: int
    memory_gb: int


def render_ray_job(
    command: Sequence[str],
    image: Annotated[str, Shown("NAME")],
    *,
    nodes: int = 1,
    gpus: int = 1,
    cpus: int | None = None,
    memory_gb: int | None = None,
    name: Annotated[str, Shown("NAME")] | None = None,
    namespace: Annotated[str, Shown("NAME")] = "cbm",
    claim: Annotated[str, Shown("PVC:PATH")] | None = None,
    service_account: Annotated[str, Shown("NAME")] | None = None,
    cache_gb: int | None = None,
) -> list[dict[str, Any]]:
    """Return the Kubernetes manifests that run a `cbm` command on a Ray cluster of its own.

    The command's flags are set to fit the nodes: one worker for each GPU or, without GPUs, for each node. In a sweep,
    your flags describe one trial, and --parallel is set. A command without --workers runs in one pod, without a GPU.
    `cbm pack` gets no GPU either, and one worker for each node.

    The job runs the code in the image. It is retried once, and fails if its head has not started in 30 minutes.

    Args:
        command: The words of the command, such as train tram --data s3://lab/data --out s3://lab/tram.
        image: The container image, built from k8s/Dockerfile.
        nodes: The number of worker pods.
        gpus: The number of GPUs of each node, or 0.
        cpus: The number of CPUs of one machine, of which a pod requests 3/4. By default, 8 for each GPU.
        memory_gb: The memory of one machine in GB, of which a pod requests 5/8. By default, 4 for each CPU.
        name: The RayJob's name. By default, it is made from the command.
        namespace: The namespace in which k8s/base is applied.
        claim: A shared volume to mount on every pod: a PersistentVolumeClaim and a path, such as shared:/shared.
        service_account: The account that the pods run as. By default, cbm-tram from k8s/base.
        cache_gb: The GB of each node's disk to reserve for shards and FFCV's file. Shards take up to 3/4 of it. By
            default, the cache may grow to 40 GB, and 10 are reserved.

    Returns:
        The RayJob, after a ConfigMap if recipes, grids or plug-ins must be sent along.

    Raises:
        UserError: If the command has a mistake, does not fit the nodes, or names a path that the pods would not have.
    """
    is_sized = bool(cpus or memory_gb)
    cpus = CPUS_PER_GPU * max(1, gpus) if cpus is None else cpus
    shape = Nodes(nodes, gpus, cpus, GB_PER_CPU * cpus if memory_gb is None else memory_gb)
    for flag, value, least in (
        ("nodes", nodes, 1),
        ("gpus", gpus, 0),
        ("cpus", cpus, max(1, gpus)),
        ("memory-gb", shape.memory_gb, 1),
        ("cache-gb", 2 if cache_gb is None else cache_gb, 2),
    ):
        if value < least:
            raise UserError(f"--{flag} must be at least {least}, not {value}.")
    if not re.fullmatch(r"[\w][\w./:@-]*", image) or not DNS_LABEL.fullmatch(namespace):
        raise UserError(f"--image {image!r} or --namespace {namespace!r} is not a name that Kubernetes takes.")
    if service_account and not re.fullmatch(r"[a-z0-9]+((-+|\.)[a-z0-9]+)*", service_account):
        raise UserError(f"--service-account {service_account!r} is not a name that Kubernetes takes.")
    remote = remote_command(command, FILES)
    claim_name, _, mount = (claim or "").partition(":")
    if claim and not (DNS_LABEL.fullmatch(claim_name) and mount.startswith("/")):
        raise UserError(
            f"--claim takes a PersistentVolumeClaim and where to mount it, such as shared:/shared, not {claim}."
        )
    for path in (*remote.read, *remote.written):
        if not (claim and Path(path).is_relative_to(mount)):
            raise UserError(
                f"The job's pods would not have {path}. Use an s3:// or gs:// URL, or mount a volume with --claim."
            )
    if "workers" in remote.options and "gpus_per_worker" not in remote.options:
        shape = replace(shape, gpus=0)
    has_workers = _set_flags(remote, shape)
    remote.check_counts()
    if not has_workers and (nodes > 1 or gpus > 1):
        warnings.warn(f"{remote.words[0]} has no workers. It runs in one pod, without a GPU.", stacklevel=1)

    identity = [remote.words, remote.files, image, astuple(shape), claim, *filter(None, (service_account, cache_gb))]
    name = name or f"cbm-{remote.words[0]}-{json_digest(identity)[:6]}"
    metadata = {"name": name, "namespace": namespace}
    cluster = _cluster_spec(image, shape, has_workers, is_sized)
    head, *workers = (group["template"] for group in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"]))
    submitter = _submitter_pod(head)
    for pod in (head, *workers):
        if service_account:
            pod["spec"]["serviceAccountName"] = service_account
        if claim:
            _mount(pod, {"name": "shared", "persistentVolumeClaim": {"claimName": claim_name}}, mount)
    if cache_gb:
        for pod in workers or [head]:
            _size_cache(pod["spec"], cache_gb)
    if remote.files:
        _mount(head, {"name": "files", "configMap": {"name": name}}, FILES)
    sharing = {SHARE_VARIABLE: setting} if (setting := share_setting()) else {}
    spec = {
        "entrypoint": remote.entrypoint,
        "runtimeEnvYAML": yaml.safe_dump({"env_vars": JOB_ENVIRONMENT | sharing}),
        "submissionMode": "K8sJobMode",
        "backoffLimit": 1,  # a new cluster if the head is lost; the command resumes
        "preRunningDeadlineSeconds": SECONDS_TO_START,
        "shutdownAfterJobFinishes": True,
        "ttlSecondsAfterFinished": SECONDS_KEPT,
        "rayClusterSpec": cluster,
        "submitterPodTemplate": submitter,
    }
    job = {"apiVersion": "ray.io/v1", "kind": "RayJob", "metadata": metadata, "spec": spec}
    check_manifest(job)
    files = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": remote.files}
    return [_copy_without_aliases(document) for document in ([files, job] if remote.files else [job])]


def _set_flags(remote: RemoteCommand, nodes: Nodes) -> bool:
    """Add the flags that make the command fill the nodes, and return whether it has workers at all.

    Raises UserError if the command already has such a flag with another value.
    """
    options = remote.options
    if not remote.has_workers:
        return False
    flags = _flags_of_sweep(remote, nodes) if "parallel" in options else _flags_of_run(remote, nodes)
    if "gpus_per_worker" not in options:  # as in `cbm pack`, whose single worker is its own process
        if nodes.count == options["workers"] == 1:
            return False
        del flags["gpus_per_worker"]
    for key, value in flags.items():
        flag = f"--{key.replace('_', '-')}"
        if not remote.has_flag(flag):
            remote.words += [flag, f"{value:g}"]
        elif options[key] != value:
            raise UserError(
                f"These nodes call for {flag} {value:g}, and the command says {options[key]:g}. Leave it out."
            )
    return True


def _flags_of_run(remote: RemoteCommand, nodes: Nodes) -> dict[str, float]:
    """Return the options that give a command one worker for each GPU or, without GPUs, for each node."""
    workers_per_node = max(1, nodes.gpus)
    return {
        "workers": nodes.count * workers_per_node,
        "gpus_per_worker": min(1, nodes.gpus),
        "cpus_per_worker": min(nodes.cpus // workers_per_node, remote.options["cpus_per_worker"] or nodes.cpus),
    }


def _flags_of_sweep(remote: RemoteCommand, nodes: Nodes) -> dict[str, float]:
    """Return the options that run as many trials at a time as fit. The user's own flags describe one trial."""
    options = remote.options
    gpus = options["gpus_per_worker"] if remote.has_flag("--gpus-per-worker") else min(1, nodes.gpus)
    if bool(gpus) != bool(nodes.gpus) or not 0 <= gpus <= 1:
        raise UserError(f"--gpus-per-worker {gpus:g} does not fit nodes with --gpus {nodes.gpus}.")
    cpus = options["cpus_per_worker"]
    workers_per_node = nodes.cpus // (cpus or 1)
    if gpus:
        workers_per_node = min(workers_per_node, nodes.gpus * int(1 / gpus + 1e-6))
    trials = nodes.count * workers_per_node // max(1, options["workers"])
    if not trials:
        raise UserError("One trial needs more than these nodes have. Add --nodes, or lower its --workers.")
    return {
        "gpus_per_worker": gpus,
        "cpus_per_worker": cpus or nodes.cpus // workers_per_node,
        "parallel": min(trials, options["parallel"] or trials),
    }


def _cluster_spec(image: str, nodes: Nodes, has_workers: bool, is_sized: bool) -> dict[str, Any]:
    """Return the spec of the job's RayCluster.

    Args:
        image: The container image.
        nodes: The number and size of the machines.
        has_workers: Whether the command has workers. If not, the cluster is only a head, which does the work.
        is_sized: Whether the user has given the CPUs or the memory. If not, such a head keeps its small requests.
    """
    cluster = _copy_without_aliases(yaml.safe_load(TEMPLATE.read_text(encoding="utf-8"))["spec"])
    (group,) = cluster["workerGroupSpecs"]
    head, worker = (spec["template"]["spec"] for spec in (cluster["headGroupSpec"], group))
    head["containers"][0]["image"] = worker["containers"][0]["image"] = image
    limits = {"cpu": str(nodes.cpus), "memory": f"{nodes.memory_gb}Gi"}
    requests = {
        "cpu": f"{int(nodes.cpus * CPU_SHARE * 1000)}m",
        "memory": f"{int(nodes.memory_gb * MEMORY_SHARE * 1024)}Mi",
    }
    if not has_workers:  # the command does its work on the head
        usual = head["containers"][0]["resources"]["requests"]  # which a small node without a GPU can give
        head["containers"][0]["resources"] = {"requests": requests if is_sized else usual, "limits": limits}
        del cluster["autoscalerOptions"]
        return {**cluster, "enableInTreeAutoscaling": False, "workerGroupSpecs": []}
    group["maxReplicas"] = nodes.count
    if nodes.gpus:
        limits[GPU] = requests[GPU] = str(nodes.gpus)
    else:
        del worker["tolerations"]
    disk = worker["containers"][0]["resources"]["requests"][DISK]
    worker["containers"][0]["resources"] = {"requests": {**requests, DISK: disk}, "limits": limits}
    return cluster


def _size_cache(pod: dict[str, Any], gigabytes: int) -> None:
    """Set the size of the cache volume in the spec `pod`, and tell the container that size."""
    (volume,) = [volume for volume in pod["volumes"] if volume["name"] == "cache"]
    container = pod["containers"][0]
    volume["emptyDir"]["sizeLimit"] = container["resources"]["requests"][DISK] = f"{gigabytes}Gi"
    sizes = {VOLUME_GB: gigabytes, "CBM_CACHE_GB": gigabytes * 3 // 4}
    container["env"] = [{"name": name, "value": str(size)} for name, size in sizes.items()]


def _submitter_pod(head: dict[str, Any]) -> dict[str, Any]:
    """Return the template of the pod that submits the job, with the labels and the image of the pod `head`.

    The operator's default pod would lack the label that the NetworkPolicy admits.
    """
    limits = {"cpu": "500m", "memory": "1Gi"}
    container = head["spec"]["containers"][0]
    submitter = {"name": "submitter", "resources": {"requests": limits, "limits": limits}}
    spec = {
        "restartPolicy": "Never",
        "securityContext": head["spec"]["securityContext"],
        "containers": [{**submitter, **{key: container[key] for key in ("image", "securityContext")}}],
    }
    return {"metadata": head["metadata"], "spec": spec}


def _mount(pod: dict[str, Any], volume: dict[str, Any], path: str) -> None:
    """Add `volume` to the template `pod`, and mount it at `path` in the first container."""
    pod["spec"]["volumes"].append(volume)
    pod["spec"]["containers"][0]["volumeMounts"].append({"name": volume["name"], "mountPath": path})


def _copy_without_aliases(document: dict[str, Any]) -> dict[str, Any]:
    """Return a copy of `document` in which no object occurs twice. YAML's aliases cause such sharing."""
    return dict(json.loads(json.dumps(document)))
