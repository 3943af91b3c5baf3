"""Finds mistakes in a RayCluster or a RayJob that Kubernetes accepts, but that make KubeRay's operator fail later."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from cbm_core.errors import UserError

LONGEST_NAMES = {"RayJob": 47, "RayCluster": 53}  # the operator builds longer names from them
SUBMISSION_MODES = ("K8sJobMode", "HTTPMode", "InteractiveMode", "SidecarMode")
DNS_LABEL = re.compile(r"[a-z]([-a-z0-9]{0,61}[a-z0-9])?")  # the form of most names in Kubernetes


def check_manifest(manifest: Mapping[str, Any]) -> None:
    """Raise a UserError that lists the mistakes in the `manifest` of a RayCluster or a RayJob, if it has any."""
    if faults := list(_faults(manifest)):
        raise UserError("\n".join(faults))


def _faults(manifest: Mapping[str, Any]) -> Iterator[str]:
    """Yield a sentence for each mistake in `manifest`."""
    kind = manifest["kind"]
    name = manifest["metadata"]["name"]
    spec = manifest["spec"]
    if not DNS_LABEL.fullmatch(name) or len(name) > LONGEST_NAMES[kind]:
        yield f"The name {name!r} must begin with a letter, and have at most {LONGEST_NAMES[kind]} of a-z, 0-9 and -."
    if spec.get("submissionMode", SUBMISSION_MODES[0]) not in SUBMISSION_MODES:
        yield f"submissionMode must be one of {', '.join(SUBMISSION_MODES)}."
    cluster = spec["rayClusterSpec"] if kind == "RayJob" else spec
    if not cluster.get("rayVersion"):
        yield "rayVersion is missing, and without it the operator gives the pods no token."
    if cluster.get("authOptions", {}).get("mode") != "token":
        yield "authOptions.mode must be token, or anyone who reaches the head can run code on it."
    groups = cluster.get("workerGroupSpecs", [])
    if cluster.get("enableInTreeAutoscaling") and not groups:
        yield "Without a group of workers the autoscaler crashes. Set enableInTreeAutoscaling to false."
    for group in groups:
        if not group["minReplicas"] <= group.get("replicas", 0) <= group["maxReplicas"]:
            yield f"The group {group['groupName']} needs minReplicas ≤ replicas ≤ maxReplicas."
    pods = [group["template"] for group in (cluster["headGroupSpec"], *groups)]
    for pod in [*pods, *filter(None, [spec.get("submitterPodTemplate")])]:
        for container in pod["spec"]["containers"]:
            if not DNS_LABEL.fullmatch(container["name"]):
                yield f"{container['name']!r} is not a valid name for a container."
