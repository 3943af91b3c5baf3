"""The manifests, before a real API server that has KubeRay's schemas."""

import os
import shutil
import subprocess

import pytest
import yaml

import cbm_jobs
from cbm_jobs.cluster.manifest_checks import check_manifest
from cbm_jobs.common.command_line import CommandLine
from cbm_jobs.common.commands import find_command
from servers import K8S, overlay


@pytest.fixture
def kubectl(kubernetes):
    return lambda text: kubernetes.call("create", "--dry-run=server", "--validate=strict", "-f", "-", text=text)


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
                {"name": claim["metadata"]["name"], "emptyDir": {}} for claim in spec.get("volumeClaimTemplates", ())
            ]
            pod = {**template["spec"], "volumes": [*template["spec"].get("volumes", ()), *claims]}
            metadata = {**template["metadata"], "name": f"pod-{len(documents)}", "namespace": "cbm"}
            documents.append({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": pod})
    done = kubectl(yaml.safe_dump_all(documents))
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("created (server dry run)") == len(documents), done.stderr


@pytest.mark.parametrize("name", sorted(path.name for path in K8S.glob("overlays/*")))
def test_an_overlay_is_valid_and_exposes_nothing(kubectl, name):
    assert_valid(kubectl, text := overlay(name))
    assert ("nvidia.com/gpu" in text) == (name != "cpu")
    assert text.count("registry.example.com/cbm-tram:") == 3
    assert not any(word in text for word in ("NodePort", "LoadBalancer", "kind: Ingress", "hostPort", "kind: Secret"))


@pytest.mark.parametrize("script", sorted(K8S.glob("examples/*.sh")), ids=lambda path: path.stem)
def test_an_example_is_valid(kubectl, script):
    settings = {**os.environ, "IMAGE": "registry.example.com/cbm-tram:cuda", "STORE": "s3://lab"}
    assert_valid(kubectl, subprocess.check_output([script], env=settings, text=True))


def test_the_servers_example_is_valid_and_its_command_is_ours(kubectl):
    assert_valid(kubectl, text := (K8S / "examples/serve.yaml").read_text())
    (container,) = next(yaml.safe_load_all(text))["spec"]["template"]["spec"]["containers"]
    command, words = find_command(container["command"][1:])
    options = CommandLine(command).parse(words)
    assert options["host"] == "0.0.0.0"
    assert options["port"] == container["ports"][0]["containerPort"]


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
    assert done.returncode == 1
    assert message in done.stderr


def test_pods_that_reach_a_store_have_the_service_account():
    documents = list(yaml.safe_load_all(overlay("gpu")))
    by_kind = {document["kind"]: document for document in documents}
    (job,) = cbm_jobs.render_ray_job(["inspect", "s3://lab/data"], "image")
    groups = [by_kind["RayCluster"]["spec"]["headGroupSpec"], *by_kind["RayCluster"]["spec"]["workerGroupSpecs"]]
    groups += [by_kind["Deployment"]["spec"], job["spec"]["rayClusterSpec"]["headGroupSpec"]]
    accounts = [group["template"]["spec"]["serviceAccountName"] for group in groups]
    assert accounts == [by_kind["ServiceAccount"]["metadata"]["name"]] * 4


def test_both_volumes_take_a_named_storage_class(kubectl, tmp_path):
    shutil.copytree(K8S, tmp_path / "k8s")
    edited = tmp_path / "k8s/overlays/gpu/kustomization.yaml"
    edited.write_text(edited.read_text().replace("# components", "components"))
    assert_valid(kubectl, text := overlay(edited.parent))
    assert text.count("storageClassName: gp2") == 2
