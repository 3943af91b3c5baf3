"""Why Kubernetes has not started a Ray cluster's pods. The head's service account may read that, for the autoscaler."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import requests

ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
STILL_STARTING = ("ContainerCreating", "PodInitializing")


def obstacle() -> str | None:
    """None outside a KubeRay pod, and where the API does not say."""
    if not (os.environ.get("KUBERNETES_SERVICE_HOST") and (cluster := os.environ.get("RAY_CLUSTER_NAME"))):
        return None
    try:
        return next(_obstacles(cluster), None)
    except OSError:  # requests' errors too
        return None


def _obstacles(cluster: str) -> Iterator[str]:
    for pod in _get("api/v1", "pods", labelSelector=f"ray.io/cluster={cluster}", fieldSelector="status.phase=Pending")[
        "items"
    ]:
        name, status = pod["metadata"]["name"], pod["status"]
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
    host, port = os.environ["KUBERNETES_SERVICE_HOST"], os.environ.get("KUBERNETES_SERVICE_PORT", "443")
    server, namespace = f"https://{f'[{host}]' if ':' in host else host}:{port}", (ACCOUNT / "namespace").read_text()
    answer = requests.get(
        f"{server}/{api}/namespaces/{namespace}/{resource}",
        query,
        headers={"Authorization": f"Bearer {(ACCOUNT / 'token').read_text()}"},
        verify=str(ACCOUNT / "ca.crt"),
        timeout=5,
    )
    answer.raise_for_status()
    return answer.json()
