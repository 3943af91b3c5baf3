"""`cbm k8s render`: a RayJob with a cluster of its own, cut from the same RayCluster as k8s/base."""

import json
import re
import warnings
from collections.abc import Sequence
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any

import yaml

from cbm_core.errors import UserError
from cbm_core.storage.files import digest
from cbm_distributed.tracking.sharing import SHARE_VARIABLE, share_setting
from cbm_jobs.cluster.manifest_checks import LABEL, check_manifest
from cbm_jobs.cluster.remote_command import JOB_ENVIRONMENT, RemoteCommand, remote_command
from cbm_shards.format.cache_space import VOLUME_GB

TEMPLATE = Path(__file__).with_name("raycluster.yaml")
FILES = "/etc/cbm"
GPU, DISK = "nvidia.com/gpu", "ephemeral-storage"
SECONDS_KEPT = 600  # after the job ends, for its logs
CPUS_PER_GPU, GB_PER_CPU = 8, 4
# A pod requests these shares of its machine. Kubernetes and its daemons keep the rest. The pod's limit is the whole.
CPU_SHARE, MEMORY_SHARE = 3 / 4, 5 / 8
SECONDS_TO_START = 1800  # for the head. After that the job itself says why workers do not come


@dataclass(frozen=True)
class Nodes:
    count: int
    gpus: int
    cpus: int
    memory_gb: int


def render_ray_job(
    command: Sequence[str],
    image: str,
    *,
    nodes: int = 1,
    gpus: int = 1,
    cpus: int | None = None,
    memory_gb: int | None = None,
    name: str | None = None,
    namespace: str = "cbm",
    claim: str | None = None,
    service_account: str | None = None,
    cache_gb: int | None = None,
) -> list[dict[str, Any]]:
    """The manifests that run a `cbm` command on so many nodes. `gpus`, `cpus` and `memory_gb` describe a machine."""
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
    if not re.fullmatch(r"[\w][\w./:@-]*", image) or not LABEL.fullmatch(namespace):
        raise UserError(f"--image {image!r} or --namespace {namespace!r} is not a name that Kubernetes takes.")
    if service_account and not re.fullmatch(r"[a-z0-9]+((-+|\.)[a-z0-9]+)*", service_account):
        raise UserError(f"--service-account {service_account!r} is not a name that Kubernetes takes.")
    remote = remote_command(command, FILES)
    claim_name, _, mount = (claim or "").partition(":")
    if claim and not (LABEL.fullmatch(claim_name) and mount.startswith("/")):
        raise UserError(
            f"--claim takes a PersistentVolumeClaim and where to mount it, such as shared:/shared, not {claim}."
        )
    for path in (*remote.read, *remote.written):
        if not (claim and Path(path).is_relative_to(mount)):
            raise UserError(
                f"The job's pods would not have {path}. Use an s3:// or gs:// URL, or mount a volume with --claim."
            )
    has_workers = _set_flags(remote, shape)
    remote.check_counts()
    if not has_workers and (nodes > 1 or gpus > 1):
        warnings.warn(f"{remote.words[0]} has no workers. It runs in one pod, without a GPU.", stacklevel=1)

    identity = [remote.words, remote.files, image, astuple(shape), claim, *filter(None, (service_account, cache_gb))]
    name = name or f"cbm-{remote.words[0]}-{digest(identity)[:6]}"
    metadata = {"name": name, "namespace": namespace}
    cluster = _cluster(image, shape, has_workers, is_sized)
    head, *workers = (group["template"] for group in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"]))
    for pod in (head, *workers) if service_account else ():
        pod["spec"]["serviceAccountName"] = service_account
    for pod in (workers or [head]) if cache_gb else ():
        _size_cache(pod["spec"], cache_gb or 0)
    submitter = _submitter(head)
    for pod in (head, *workers) if claim else ():
        _mount(pod, {"name": "shared", "persistentVolumeClaim": {"claimName": claim_name}}, mount)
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
    return [_unshared(document) for document in ([files, job] if remote.files else [job])]


def _set_flags(remote: RemoteCommand, nodes: Nodes) -> bool:
    """A worker for each GPU, or for each node. In a sweep, the user's own flags describe a trial."""
    options, per_node = remote.options, max(1, nodes.gpus)
    if "workers" not in options:
        return False
    flags: dict[str, float] = {"workers": nodes.count * per_node, "gpus_per_worker": min(1, nodes.gpus)}
    if "parallel" in options:
        share = options["gpus_per_worker"] if remote.gives("--gpus-per-worker") else flags["gpus_per_worker"]
        if bool(share) != bool(nodes.gpus) or not 0 <= share <= 1:
            raise UserError(f"--gpus-per-worker {share:g} does not fit nodes with --gpus {nodes.gpus}.")
        cpus = options["cpus_per_worker"]
        per_node = nodes.gpus * int(1 / share + 1e-6) if share else nodes.cpus // (cpus or 1)
        per_node = min(per_node, nodes.cpus // (cpus or 1))
        if not (fits := nodes.count * per_node // max(1, options["workers"])):
            raise UserError("One trial needs more than these nodes have. Add --nodes, or lower its --workers.")
        flags = {"gpus_per_worker": share, "cpus_per_worker": cpus or nodes.cpus // per_node}
        flags["parallel"] = min(fits, options["parallel"] or fits)
    else:
        flags["cpus_per_worker"] = min(nodes.cpus // per_node, options["cpus_per_worker"] or nodes.cpus)
    for key, value in flags.items():
        if not remote.gives(flag := f"--{key.replace('_', '-')}"):
            remote.words += [flag, f"{value:g}"]
        elif options[key] != value:
            raise UserError(
                f"These nodes call for {flag} {value:g}, and the command says {options[key]:g}. Leave it out."
            )
    return True


def _cluster(image: str, nodes: Nodes, has_workers: bool, is_sized: bool) -> dict[str, Any]:
    cluster = _unshared(yaml.safe_load(TEMPLATE.read_text(encoding="utf-8"))["spec"])
    (group,) = cluster["workerGroupSpecs"]
    head, worker = (each["template"]["spec"] for each in (cluster["headGroupSpec"], group))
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
    (volume,) = [volume for volume in pod["volumes"] if volume["name"] == "cache"]
    container = pod["containers"][0]
    volume["emptyDir"]["sizeLimit"] = container["resources"]["requests"][DISK] = f"{gigabytes}Gi"
    sizes = {VOLUME_GB: gigabytes, "CBM_CACHE_GB": gigabytes * 3 // 4}
    container["env"] = [{"name": name, "value": str(size)} for name, size in sizes.items()]


def _submitter(head: dict[str, Any]) -> dict[str, Any]:
    """The operator's own would lack the label that the NetworkPolicy admits."""
    limits, container = {"cpu": "500m", "memory": "1Gi"}, head["spec"]["containers"][0]
    own = {"name": "submitter", "resources": {"requests": limits, "limits": limits}}
    spec = {
        "restartPolicy": "Never",
        "securityContext": head["spec"]["securityContext"],
        "containers": [{**own, **{key: container[key] for key in ("image", "securityContext")}}],
    }
    return {"metadata": head["metadata"], "spec": spec}


def _mount(pod: dict[str, Any], volume: dict[str, Any], path: str) -> None:
    pod["spec"]["volumes"].append(volume)
    pod["spec"]["containers"][0]["volumeMounts"].append({"name": volume["name"], "mountPath": path})


def _unshared(document: dict[str, Any]) -> dict[str, Any]:
    """With no part in two places, as YAML's aliases leave it."""
    return dict(json.loads(json.dumps(document)))
