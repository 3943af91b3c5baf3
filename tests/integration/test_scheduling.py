"""Our pods before the real kube-scheduler. No kubelet runs, so a pod that is bound to a node has passed."""

import json
import time
from functools import cache

import pytest
import yaml

import cbm_jobs
from cbm_distributed.launch import pending_pods
from servers import HOST, overlay, program, running
from tracked import wait_for

# Allocatable CPU, memory, GPUs and disk, by each cloud's rules for what Kubernetes reserves, on its default disk.
MACHINES = {
    "eks-g5-2xlarge": ("7910m", "30Gi", 1, "17Gi"),
    "gke-g2-standard-8": ("7910m", "27.6Gi", 1, "43Gi"),
    "gke-n1-standard-8-t4": ("7910m", "25.8Gi", 1, "43Gi"),
    "aks-nc8as-t4-v3": ("7820m", "49Gi", 1, "111Gi"),
    "eks-g5-xlarge": ("3920m", "14.4Gi", 1, "17Gi"),
    "gke-g2-standard-4": ("3920m", "12.9Gi", 1, "43Gi"),
    "eks-g5-12xlarge": ("47810m", "183Gi", 4, "17Gi"),
    "gke-g2-standard-48": ("47810m", "176Gi", 4, "43Gi"),
    "gke-e2-standard-4": ("3920m", "12.9Gi", 0, "43Gi"),
}
DAEMONS = {"cpu": "800m", "memory": "1500Mi"}
TRAIN = ["train", "tram", "--data", "s3://lab/data", "--out", "s3://lab/run"]


@pytest.fixture(scope="module")
def place(kubernetes, tmp_path_factory):
    """Creates a pod from a template on a new machine that already runs daemons, and returns the scheduler's answer."""

    def create(*documents):
        items = [{"apiVersion": "v1", **document} for document in documents]
        done = kubernetes.call(
            "create", "-f", "-", text=json.dumps({"apiVersion": "v1", "kind": "List", "items": items})
        )
        assert not done.returncode, done.stderr

    def place(template, machine, cluster="other"):
        node = f"{machine}-{time.monotonic_ns()}"
        cpu, memory, gpus, disk = MACHINES[machine]
        has = {"cpu": cpu, "memory": memory, "nvidia.com/gpu": gpus, "ephemeral-storage": disk, "pods": 50}
        taints = [{"key": "nvidia.com/gpu", "value": "present", "effect": "NoSchedule"}] if gpus else []
        metadata = {"name": node, "labels": {"machine": node}}
        create({"kind": "Node", "metadata": metadata, "spec": {"taints": taints}, "status": {"capacity": has}})
        daemons = {
            "nodeName": node,
            "containers": [{"name": "all", "image": "any", "resources": {"requests": DAEMONS}}],
        }
        daemon_pod = {"kind": "Pod", "metadata": {"name": node, "namespace": "kube-system"}, "spec": daemons}
        metadata = {"name": node, "namespace": "cbm", "labels": {"ray.io/cluster": cluster}}
        spec = {**template["spec"], "nodeSelector": {"machine": node}}
        create(daemon_pod, {"kind": "Pod", "metadata": metadata, "spec": spec})

        def answer():
            path = "jsonpath={.spec.nodeName}{.status.conditions[*].message}"
            said = kubernetes.call("get", "pod", node, "-n", "cbm", "-o", path).stdout
            if said.startswith(node):
                return "bound"
            return said if "Insufficient" in said else None

        return wait_for(answer, 30, pause=0.1)

    arguments = [program("kube-scheduler"), f"--kubeconfig={kubernetes.config}", "--secure-port=0"]
    with running([*arguments, "--leader-elect=false"], tmp_path_factory.mktemp("scheduler") / "log", lambda: True):
        yield place


@cache
def standing(name):
    """Return the RayCluster's spec in the overlay called `name`."""
    return next(document for document in yaml.safe_load_all(overlay(name)) if document["kind"] == "RayCluster")["spec"]


def rendered(command=TRAIN, **nodes):
    return cbm_jobs.render_ray_job(command, "image", **nodes)[0]["spec"]["rayClusterSpec"]


def worker(cluster):
    return cluster["workerGroupSpecs"][0]["template"]


def test_pods_fit_common_machines(place):
    eight_cores = list(MACHINES)[:4]
    four_cores = list(MACHINES)[4:6]
    four_gpus = list(MACHINES)[6:8]
    no_gpu = list(MACHINES)[8:]
    cases = {
        "the GPU overlay": (worker(standing("gpu")), eight_cores),
        "a rendered job": (worker(rendered()), eight_cores),
        "--cpus 4": (worker(rendered(cpus=4)), four_cores),
        "the multi-GPU overlay": (worker(standing("multi-gpu")), four_gpus),
        "--gpus 4": (worker(rendered(gpus=4)), four_gpus),
        "the CPU overlay": (worker(standing("cpu")), no_gpu),
        "a job without workers": (rendered(["inspect", "s3://lab/data"])["headGroupSpec"]["template"], no_gpu),
        "the head": (standing("gpu")["headGroupSpec"]["template"], no_gpu),
    }
    answers = {(name, machine): place(pod, machine) for name, (pod, machines) in cases.items() for machine in machines}
    assert answers == dict.fromkeys(answers, "bound")


def test_the_head_can_say_why_a_pod_is_pending(place, kubernetes, tmp_path, monkeypatch):
    for name, text in {
        "namespace": "cbm",
        "token": kubernetes.token,
        "ca.crt": kubernetes.certificate.read_text(),
    }.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(pending_pods, "SERVICE_ACCOUNT", tmp_path)
    for name, value in {
        "KUBERNETES_SERVICE_HOST": HOST,
        "KUBERNETES_SERVICE_PORT": kubernetes.port,
        "RAY_CLUSTER_NAME": "ours",
    }.items():
        monkeypatch.setenv(name, str(value))
    assert place(worker(rendered()), "eks-g5-2xlarge", cluster="ours") == "bound"
    assert pending_pods.why_pods_are_pending() is None
    assert "Insufficient cpu" in place(worker(rendered()), "eks-g5-xlarge", cluster="ours")
    reason = pending_pods.why_pods_are_pending()
    assert all(part in reason for part in ("(cpu 6, ", "fits on no node", "Insufficient cpu"))
