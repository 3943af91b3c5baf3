"""The manifests, before a real API server that has KubeRay's schemas."""

import os
import secrets
import subprocess
from pathlib import Path

import pytest
import yaml

import cbm_jobs
from cbm_jobs.remote.manifest_checks import check_manifest
from servers import HOST, K8S, answers, free_ports, lacking, program, running
from tracked import wait_for


@pytest.fixture(scope="module")
def kubectl(environment, tmp_path_factory):
    schemas = os.environ.get("CBM_KUBERAY_CRDS") or lacking("set CBM_KUBERAY_CRDS to the folder of KubeRay's CRDs")
    folder, token, (store, peer, port) = tmp_path_factory.mktemp("kube"), secrets.token_hex(12), free_ports(3)
    key, store, peer = folder / "key.pem", f"http://{HOST}:{store}", f"http://{HOST}:{peer}"
    subprocess.run([program("openssl"), "genrsa", "-out", key, "2048"], check=True, capture_output=True)
    (folder / "tokens").write_text(f"{token},tests,tests,system:masters\n")
    (folder / "config").write_text("{}")
    etcd = [program("etcd"), f"--data-dir={folder}/etcd", f"--listen-client-urls={store}", f"--listen-peer-urls={peer}"]
    etcd += [f"--advertise-client-urls={store}", "--unsafe-no-fsync"]
    server = [program("kube-apiserver"), f"--etcd-servers={store}", f"--cert-dir={folder}", f"--secure-port={port}"]
    server += [f"--bind-address={HOST}", f"--advertise-address={HOST}", "--endpoint-reconciler-type=none"]
    server += [f"--token-auth-file={folder}/tokens", "--service-cluster-ip-range=10.0.0.0/24"]
    server += [f"--service-account-{flag}={key}" for flag in ("key-file", "signing-key-file")]
    server += ["--service-account-issuer=tests", "--disable-admission-plugins=ServiceAccount"]
    common = [program("kubectl"), f"--kubeconfig={folder}/config", f"--server=https://{HOST}:{port}"]
    common += [f"--token={token}", "--insecure-skip-tls-verify", f"--cache-dir={folder}/cache"]

    def call(*arguments, text=None):
        return subprocess.run([*common, *arguments], input=text, capture_output=True, text=True, timeout=120)

    with (
        running(etcd, folder / "etcd.log", lambda: answers(f"{store}/health")),
        running(server, folder / "log", lambda: not call("get", "--raw=/readyz").returncode),
    ):
        assert not call("apply", "--server-side", "-f", str(Path(schemas).resolve())).returncode
        wait_for(lambda: not call("get", "rayjobs,rayclusters").returncode, pause=0.5)
        call("create", "namespace", "cbm")
        call("label", "namespace", "cbm", "pod-security.kubernetes.io/enforce=restricted")
        yield lambda text: call("create", "--dry-run=server", "--validate=strict", "-f", "-", text=text)


def overlay(name):
    return subprocess.check_output([program("kustomize"), "build", K8S / "overlays" / name], text=True)


def assert_valid(kubectl, text):
    """A schema says little about the pods inside a RayCluster, so each is also created by itself."""
    documents = list(yaml.safe_load_all(text))
    for document in list(documents):
        spec = document.get("spec", {})
        templates = [spec.get("template"), spec.get("submitterPodTemplate")]
        if document["kind"].startswith("Ray"):
            check_manifest(document)
            cluster = spec.get("rayClusterSpec", spec)
            templates += [group["template"] for group in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"])]
        for template in filter(None, templates):
            claims = [
                {"name": each["metadata"]["name"], "emptyDir": {}} for each in spec.get("volumeClaimTemplates", ())
            ]
            pod = {**template["spec"], "volumes": [*template["spec"].get("volumes", ()), *claims]}
            metadata = {**template["metadata"], "name": f"pod-{len(documents)}", "namespace": "cbm"}
            documents.append({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": pod})
    done = kubectl(yaml.safe_dump_all(documents))
    assert (done.returncode, done.stdout.count("created (server dry run)")) == (0, len(documents)), done.stderr


@pytest.mark.parametrize("name", sorted(path.name for path in K8S.glob("overlays/*")))
def test_an_overlay_is_valid_and_exposes_nothing(kubectl, name):
    assert_valid(kubectl, text := overlay(name))
    assert ("nvidia.com/gpu" in text, text.count("registry.example.com/cbm-tram:")) == (name == "gpu", 3)
    assert not any(word in text for word in ("NodePort", "LoadBalancer", "kind: Ingress", "hostPort", "kind: Secret"))


@pytest.mark.parametrize("script", sorted(K8S.glob("examples/*.sh")), ids=lambda path: path.stem)
def test_an_example_is_valid(kubectl, script):
    settings = {**os.environ, "IMAGE": "registry.example.com/cbm-tram:cuda", "STORE": "s3://lab"}
    assert_valid(kubectl, subprocess.check_output([script], env=settings, text=True))


def test_jobs_with_a_recipe_a_volume_or_no_workers_are_valid(kubectl, tmp_path):
    (tmp_path / "my recipe.yaml").write_text("method: {name: tram}\n")
    commands = [
        ["train", tmp_path / "my recipe.yaml", "--data", "/shared/d", "--out", "/shared/r"],
        ["inspect", "/shared/d"],
    ]
    for command in commands:
        assert_valid(
            kubectl, yaml.safe_dump_all(cbm_jobs.render_ray_job(command, "image", gpus=0, claim="shared:/shared"))
        )


@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [("maxReplicas", "maxReplica", "unknown field"), ("mode: token", "mode: tokens", "Unsupported value")],
)
def test_a_broken_manifest_fails(kubectl, right, wrong, message):
    done = kubectl(overlay("gpu").replace(right, wrong))
    assert (done.returncode, message in done.stderr) == (1, True)
