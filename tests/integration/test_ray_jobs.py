"""Jobs on a real Ray cluster of two hosts, through its Jobs API."""

import json
import os
import re
import signal
import subprocess
import sys
from collections import Counter
from itertools import groupby

import pytest
import yaml

import cbm_jobs
import toy
from cbm_core import UserError
from cbm_distributed.launch.ray_jobs import RayJobs
from disturbed import SETTINGS, assert_unharmed, newest_step, training, under_way
from servers import IN_A_MOUNT_NAMESPACE, require_mount_namespaces
from tracked import wait_for

ROUNDING = 1e-4  # the undisturbed run has one worker


def submitted(cluster, *command):
    return ["submit", "--address", cluster.address, "--", *command]


def python_on(node, script, **variables):
    command = [*node.enter, sys.executable, "-c", script]
    return subprocess.run(command, env=node.variables | variables, capture_output=True, text=True, timeout=100)


def train_workers(node):
    found = node.process.children(recursive=True)
    return [process for process in found if "RayTrainWorker" in " ".join(process.cmdline())]


def test_a_rendered_job_and_one_that_loses_a_worker_and_then_a_link_end_with_the_same_weights(
    cbm_here, two_nodes, remote_data, out, undisturbed, client, tmp_path
):
    calm = out / "calm"
    settings = toy.assignments({**SETTINGS, "checkpoint_seconds": 1})
    command = ["train", "tram", "--data", remote_data, "--out", calm, *settings]
    (manifest,) = cbm_jobs.render_ray_job(command, "cbm-tram", nodes=2, gpus=0, cpus=1)
    jobs = RayJobs(two_nodes.address)
    spec = manifest["spec"]
    logs = []
    job = jobs.submit_with_runtime(spec["entrypoint"], "rendered", yaml.safe_load(spec["runtimeEnvYAML"]))
    assert jobs.follow(job, logs.append)["status"] == "succeeded", "".join(logs)
    assert "".join(logs) == jobs.logs(job)
    assert_unharmed(calm, undisturbed, client, ROUNDING)
    assert all(any(node.cache.glob("shards/*.tar")) for node in two_nodes.nodes)
    assert len(re.findall(r"MLflow run (\w{32}): http://.*/#/experiments/\d+/runs/\1", "".join(logs))) == 1

    run = out / "disturbed"
    log = tmp_path / "log"
    node = two_nodes.nodes[1]
    dead = f"The node {node.host.name} ({node.host.address}) is dead"
    with under_way(submitted(two_nodes, *training(remote_data, run), "--workers", 2), run, log, step=1) as submit:
        train_workers(node)[0].kill()
        after_the_restart = newest_step(run) + 5
        wait_for(lambda: newest_step(run) >= after_the_restart, 240, pause=0.2)
        two_nodes.network.cut_link(node.host)
        assert "is dead" not in log.read_text()
        two_nodes.add_node()
        wait_for(lambda: "Restart 2" in log.read_text(), pause=0.3)
        two_nodes.take_away(node)
    said = log.read_text()
    assert submit.returncode == 0, said
    assert re.search("Restart 1 of 3. (The process of rank . died|.*Connection (closed|reset) by peer)", said), said
    assert f"Restart 2 of 3. {dead}" in said, said
    assert "raylet" not in said.lower(), said
    assert said.count("Resuming after step") == 2
    assert_unharmed(run, toy.weights(calm), client)

    listed = cbm_here("jobs", "list", "--address", two_nodes.address, "--json").stdout
    assert json.loads(listed)[-1]["status"] == "succeeded"
    details = str(jobs._client.list_jobs())
    assert not any(os.environ[name] in said + details for name in ("RAY_AUTH_TOKEN", "AWS_SECRET_ACCESS_KEY"))


RECORDER = """
import time
import torch.distributed as dist
from cbm_core import register_method
from cbm_core.methods.tram import METHOD

@register_method("recorded")
class Recorded(METHOD):
    def forward(self, batch):
        on_ray = dist.get_world_size() if dist.is_initialized() else 0
        with open("{log}", "a") as file:
            file.writelines(f"{{on_ray}} {{sample}}\\n" for sample in batch.sample.tolist())
        time.sleep([0, 3, 0.2][on_ray])  # so that a second worker is worth a restart, and the run outlasts the test
        return super().forward(batch)
"""


def test_an_elastic_run_is_preempted_grows_again_is_stopped_and_resumes_elsewhere(
    cbm_here, two_nodes, remote_data, out, undisturbed, client, tmp_path, empty_registry
):
    log = tmp_path / "log"
    seen = tmp_path / "seen"
    (tmp_path / "recorder.py").write_text(RECORDER.format(log=seen))
    command = ["train", "recorded", *training(remote_data, out, checkpoint_seconds=1)[2:]]
    command += ["--plugin", tmp_path / "recorder.py"]
    jobs = RayJobs(two_nodes.address)

    def wait_for_resumes(count):
        wait_for(lambda: submit.poll() is not None or log.read_text().count("Resuming after") == count, 240, 0.2)

    with under_way(submitted(two_nodes, *command, "--workers", 2, "--min-workers", 1), out, log, step=1) as submit:
        node = two_nodes.nodes[1]
        node.process.send_signal(signal.SIGTERM)
        node.process.wait(60)
        two_nodes.take_away(node)
        wait_for_resumes(1)
        two_nodes.add_node()
        wait_for_resumes(2)
        assert jobs.stop(jobs.list_jobs()[-1]["id"])["status"] == "stopped", log.read_text()
    said = log.read_text()
    assert submit.returncode == 1, said
    assert "room for 1 of the 2 workers" in said, said
    assert "has room for more workers" in said, said
    (warning,) = re.findall("Warning: (.*)", said)
    assert warning.startswith("A node is being taken away")

    said += cbm_here(*command).stderr
    saved = re.findall(r"Saved a checkpoint after step (\d+)", said)
    assert len(saved) == 3, said
    assert re.findall(r"Resuming after step (\d+)", said) == saved
    sizes, samples = zip(*(map(int, line.split()) for line in seen.read_text().splitlines()), strict=True)
    assert [size for size, _ in groupby(sizes)] == [2, 1, 2, 0]
    assert Counter(samples) == dict.fromkeys(range(49), SETTINGS["epochs"])
    assert_unharmed(out, undisturbed, client, ROUNDING)


def test_what_the_cluster_cannot_supply_is_refused(cbm_here, ray_head, remote_data, out):
    command = ["train", "tram", "--data", remote_data, "--out", out, "--gpus-per-worker", 1, *toy.assignments()]
    done = cbm_here(*submitted(ray_head, *command))
    assert "Job entrypoint command failed" not in done.stderr  # Ray's message would only repeat the output
    assert done.returncode == 2, done.stderr
    assert "cannot supply 1 worker with a share of the CPUs and 1 GPU" in done.stderr, done.stderr


def test_a_wrong_token_or_job_is_named(cbm_here, ray_head, monkeypatch):
    with pytest.raises(UserError, match="has no job other"):
        RayJobs(ray_head.address).logs("other")
    monkeypatch.setenv("RAY_AUTH_TOKEN", "not-the-token")
    done = cbm_here(*submitted(ray_head, "inspect", "s3://lab/data"))
    assert done.returncode == 2
    assert "refuses the token" in done.stderr
    assert "not-the-token" not in done.stderr
    monkeypatch.delenv("RAY_AUTH_TOKEN")
    with pytest.raises(UserError, match="needs a token"):
        RayJobs(ray_head.address).list_jobs()


def test_a_path_that_only_the_laptop_has_is_caught_before_the_job_is_sent(ray_head, tmp_path):
    """The laptop is a mount namespace."""
    require_mount_namespaces()
    before = RayJobs(ray_head.address).list_jobs()
    script = 'mount -t tmpfs disk "$0" && mkdir "$0/data" && "$@"'
    laptop = [*IN_A_MOUNT_NAMESPACE, "sh", "-c", script, tmp_path]
    done = subprocess.run(
        [*laptop, *toy.command(*submitted(ray_head, "inspect", tmp_path / "data"))], capture_output=True, text=True
    )
    assert done.returncode == 2, done.stderr
    assert f"{tmp_path}/data exists only on this machine" in done.stderr, done.stderr
    assert RayJobs(ray_head.address).list_jobs() == before


def test_a_callers_own_connection_is_a_cluster(ray_head):
    script = """
import os, ray
ray.init(os.environ.pop("RAY_ADDRESS"))
from cbm_distributed.launch.launcher import launcher_for
from cbm_distributed.launch.resources import resolve_resources
print(launcher_for(resolve_resources(1, None, None)).__class__.__name__, resolve_resources(8, None, 1).workers)
"""
    assert python_on(ray_head.head, script).stdout.split() == ["RayLauncher", "8"]


def test_a_job_ends_with_the_reason_when_its_pods_stay_pending(ray_head):
    """test_scheduling.py has the reason from a real scheduler."""
    script = """
from cbm_distributed.launch.cluster import ray_session
from cbm_distributed.launch.resources import Resources
with ray_session(Resources(1, 1, 1)):
    from cbm_distributed.launch import capacity
    capacity.why_pods_are_pending = lambda: "The pod fits on no node."
    capacity.await_workers(Resources(1, 1, 1), print)
"""
    done = python_on(ray_head.head, script, CBM_CLUSTER_AUTOSCALES="true", CBM_PENDING_MINUTES="0.12")
    assert re.search(r"Waiting for the cluster to scale up .* The pod fits on no node", done.stdout)
    assert "in 0.12 minutes (CBM_PENDING_MINUTES). The pod fits on no node." in done.stderr
