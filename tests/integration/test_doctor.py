"""`cbm doctor`, on a sound cluster and on broken set-ups."""

import json

import pytest

import cbm_jobs
import toy
from servers import IN_A_MOUNT_NAMESPACE, require_mount_namespaces


def faults(result):
    return {finding["check"]: finding for finding in result["findings"] if finding["status"] in ("failed", "warning")}


def test_each_fault_of_a_broken_node_is_named_with_that_node(ray_head, remote_data, tmp_path):
    require_mount_namespaces()
    (old := tmp_path / "packages/timm-0.9.2.dist-info").mkdir(parents=True)
    (old / "METADATA").write_text("Metadata-Version: 2.1\nName: timm\nVersion: 0.9.2\n")
    (disk := tmp_path / "disk").mkdir()
    with_private_disk = [*IN_A_MOUNT_NAMESPACE, "sh", "-c", 'mount -t tmpfs disk "$0" && exec "$@"', disk]
    settings = {"PYTHONPATH": str(old.parent), "AWS_SECRET_ACCESS_KEY": "wrong", "CBM_CACHE_DIR": str(old / "METADATA")}
    node = ray_head.add_node(with_private_disk, {**settings, "NODE_GPUS": "1"})
    try:
        result = cbm_jobs.doctor(ray_head.address, data=remote_data, out=disk / "run")
    finally:
        ray_head.take_away(node)
    found = faults(result)
    causes = {"versions": "timm is 0.9.2 here", "GPU": "cannot use the GPU", "cache": "File exists"}
    causes |= {"data": "S3 refuses access", "out": f"{disk}/run is local to the node that started the job"}
    assert not result["passed"]
    assert set(found) - {"weights"} == set(causes)
    assert list(disk.iterdir()) == []
    for check, cause in causes.items():
        assert cause in found[check]["detail"], found[check]
        assert found[check]["node"] == f"{node.host.name} ({node.id[:6]})", found[check]
        assert found[check]["remedy"]


def test_two_sound_nodes_pass(cbm_here, two_nodes, remote_data, out):
    done = cbm_here("doctor", "--address", two_nodes.address, "--data", remote_data, "--out", out, "--json")
    result = json.loads(done.stdout)
    assert done.returncode == 0, done.stdout
    assert set(faults(result)) - {"weights"} == set(), done.stdout
    assert not out.exists(), done.stdout
    passed = [finding["check"] for finding in result["findings"] if finding["status"] == "ok"]
    expected = {"versions": 2, "cache": 2, "data": 2, "out": 2, "all-reduce": 1, "MLflow": 1}
    assert {check: passed.count(check) for check in expected} == expected


def test_a_tracking_server_that_is_down_and_a_store_without_conditions(mlflow, gs, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    with mlflow.shut():
        done = toy.cbm("doctor", "--out", "gs://lax/doctor")
    said = " ".join(done.stdout.split())
    assert done.returncode == 1
    for expected in ("does not answer", "Failed, MLflow: Check MLFLOW_TRACKING_URI", "gs://lax does not keep to"):
        assert expected in said


@pytest.mark.parametrize(("token", "cause"), [("wrong", "refuses the token"), ("", "needs a token")])
def test_a_cluster_that_refuses_us(ray_head, monkeypatch, token, cause):
    monkeypatch.setenv("RAY_AUTH_TOKEN", token)
    (finding,) = cbm_jobs.doctor(ray_head.address)["findings"]
    assert finding["status"] == "failed"
    assert cause in finding["detail"]
    assert "RAY_AUTH_TOKEN" in finding["remedy"]
