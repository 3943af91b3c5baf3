"""Asks Kubernetes why it has not started a Ray cluster's pods.

The head's service account is allowed to ask, because the autoscaler needs the same access.
"""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import requests

SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
STILL_STARTING = ("ContainerCreating", "PodInitializing")


def why_pods_are_pending() -> str | None:
    """Return one reason why a pod of this cluster cannot start.

    Return None if there is none, if this process is not in a KubeRay pod, or if Kubernetes does not answer.
    """
    if not (os.environ.get("KUBERNETES_SERVICE_HOST") and (cluster := os.environ.get("RAY_CLUSTER_NAME"))):
        return None
    try:
        return next(_obstacles(cluster), None)
    except OSError:  # requests' errors too
        return None


def _obstacles(cluster: str) -> Iterator[str]:
    """Yield a sentence for each pod of the RayCluster `cluster` that cannot be scheduled, started or created."""
    pending = _get("api/v1", "pods", labelSelector=f"ray.io/cluster={cluster}", fieldSelector="status.phase=Pending")
    for pod in pending["items"]:
        name = pod["metadata"]["name"]
        status = pod["status"]
        for condition in status.get("conditions", ()):
            if condition.get("reason") == "Unschedulable":
                asked = pod["spec"]["containers"][0]["resources"].get("requests", {})
                amounts = ", ".join(f"{resource} {amount}" for resource, amount in asked.items())
                why = condition.get("message", "").partition(" preemption:")[0]
                yield f"The pod {name} ({amounts}) fits on no node: {why} Ask for less, or add a larger node."
        for container in (*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ())):
            if (waiting := container["state"].get("waiting")) and waiting["reason"] not in STILL_STARTING:
                yield f"The pod {name} cannot start: {waiting['reason']}. {waiting.get('message', '')}"
    for condition in _get("apis/ray.io/v1", f"rayclusters/{cluster}").get("status", {}).get("conditions", ()):
        if (condition["type"], condition["status"]) == ("ReplicaFailure", "True"):  # such as over a quota
            yield f"KubeRay cannot create a pod: {condition['message']}"


def _get(api: str, resource: str, **query: str) -> Any:
    """Return the JSON of a `resource` in this pod's namespace, from the Kubernetes API."""
    host = os.environ["KUBERNETES_SERVICE_HOST"]
    if ":" in host:  # IPv6
        host = f"[{host}]"
    server = f"https://{host}:{os.environ.get('KUBERNETES_SERVICE_PORT', '443')}"
    namespace = (SERVICE_ACCOUNT / "namespace").read_text()
    response = requests.get(
        f"{server}/{api}/namespaces/{namespace}/{resource}",
        query,
        headers={"Authorization": f"Bearer {(SERVICE_ACCOUNT / 'token').read_text()}"},
        verify=str(SERVICE_ACCOUNT / "ca.crt"),
        timeout=5,
    )
    response.raise_for_status()
    return response.json()
