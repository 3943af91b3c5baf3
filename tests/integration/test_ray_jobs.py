"""Jobs on a real Ray cluster of two nodes, through its Jobs API."""

import json
import os
import re
import signal
import subprocess
import sys
from collections import Counter

import psutil
import pytest
import yaml

import cbm_jobs
import toy
from cbm_core import UserError
from cbm_distributed.launch.ray_jobs import RayJobs
from disturbed import ONE_CPU, SETTINGS, assert_unharmed, newest_step, training, under_way
from servers import IN_A_MOUNT_NAMESPACE, require_mount_namespaces
from tracked import children, wait_for

ROUNDING = 1e-4  # the undisturbed run has one worker


def submitted(cluster, *command):
    return ["submit", "--address", cluster.address, "--", *command]


def train_workers(node):
    found = psutil.Process(node.process.pid).children(recursive=True)
    return [process for process in found if "RayTrainWorker" in " ".join(process.cmdline())]


def test_a_rendered_job_trains_with_a_worker_on_each_node(two_nodes, remote_data, out, undisturbed, client):
    settings = toy.assignments({**SETTINGS, "checkpoint_seconds": 1})
    command = ["train", "tram", "--data", remote_data, "--out", out, *settings]
    (manifest,) = cbm_jobs.render_ray_job(command, "cbm-tram", nodes=2, gpus=0, cpus=1)
    jobs = RayJobs(two_nodes.address)
    spec = manifest["spec"]
    logs = []
    job = jobs.submit_with_runtime(spec["entrypoint"], "rendered", yaml.safe_load(spec["runtimeEnvYAML"]))
    assert jobs.follow(job, logs.append)["status"] == "succeeded", "".join(logs)
    assert "".join(logs) == jobs.logs(job)
    assert_unharmed(out, undisturbed, client, ROUNDING)
    assert all(any(node.cache.glob("shards/*.tar")) for node in two_nodes.nodes)
    assert len(re.findall(r"MLflow run (\w{32}): http://.*/#/experiments/\d+/runs/\1", "".join(logs))) == 1


def test_a_worker_is_killed_and_later_its_node(cbm_here, two_nodes, remote_data, out, undisturbed, client, tmp_path):
    command = [*training(remote_data, out), "--workers", 2, "--min-workers", 1]
    with under_way(submitted(two_nodes, *command), out, tmp_path / "log", step=1) as submit:
        train_workers(two_nodes.nodes[1])[0].kill()
        after_the_restart = newest_step(out) + 5
        wait_for(lambda: newest_step(out) >= after_the_restart, 240, pause=0.2)
        assert "room for 1" not in (tmp_path / "log").read_text()
        two_nodes.take_away(two_nodes.nodes[1])
    said = (tmp_path / "log").read_text()
    assert submit.returncode == 0, said
    assert "Restart 1 of 3" in said
    assert "Restart 2 of 3" in said
    assert said.count("Resuming after step") == 2
    assert "room for 1 of the 2 workers" in said
    assert_unharmed(out, undisturbed, client, ROUNDING)

    listed = cbm_here("jobs", "list", "--address", two_nodes.address, "--json").stdout
    assert json.loads(listed)[-1]["status"] == "succeeded"
    details = str(RayJobs(two_nodes.address)._client.list_jobs())
    assert not any(os.environ[name] in said + details for name in ("RAY_AUTH_TOKEN", "AWS_SECRET_ACCESS_KEY"))


def test_a_node_is_preempted_and_one_worker_goes_on(two_nodes, remote_data, out, undisturbed, client, tmp_path):
    command = [*training(remote_data, out), "--workers", 2, "--min-workers", 1]
    with under_way(submitted(two_nodes, *command), out, tmp_path / "log") as submit:
        node = two_nodes.nodes[1].process
        node.send_signal(signal.SIGTERM)
        node.wait(60)
    said = (tmp_path / "log").read_text()
    assert submit.returncode == 0, said
    assert "room for 1 of the 2 workers" in said
    assert f"Resuming after step {re.search(r'Saved a checkpoint after step ([0-9]+)', said)[1]}." in said
    assert "Restart" not in said
    assert_unharmed(out, undisturbed, client, ROUNDING)


def test_a_stopped_job_saves_and_resumes_on_other_workers(
    cbm_here, two_nodes, remote_data, out, undisturbed, client, tmp_path
):
    jobs = RayJobs(two_nodes.address)
    with under_way(submitted(two_nodes, *training(remote_data, out), "--workers", 2), out, tmp_path / "log") as submit:
        assert jobs.stop(jobs.list_jobs()[-1]["id"])["status"] == "stopped"
    step = re.search(r"Saved a checkpoint after step (\d+)", (tmp_path / "log").read_text())[1]
    assert submit.returncode == 1
    assert f"Resuming after step {step}." in cbm_here(*training(remote_data, out)).stderr
    assert_unharmed(out, undisturbed, client, ROUNDING)


def test_a_local_grid_and_its_recipe_travel_along(cbm_here, two_nodes, remote_data, out, client, tmp_path, monkeypatch):
    (tmp_path / "mine.yaml").write_text("method: {name: distill}\n")
    (tmp_path / "grid.yaml").write_text("recipe: mine.yaml\ngrid: {method.temperature: [1, 2]}\n")
    command = ["sweep", "grid.yaml", "--data", remote_data, "--out", out, *ONE_CPU, *toy.assignments({"epochs": 1})]
    monkeypatch.chdir(tmp_path)
    done = cbm_here(*submitted(two_nodes, *command))
    assert done.returncode == 0, done.stderr
    found = {run.info.run_name: (run.info.status, run.data.params["epochs"]) for run in children(client, out)}
    assert found == {f"mine,temperature={value},seed=0": ("FINISHED", "1") for value in (1, 2)}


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


RECORDER = """
import os, time
import torch.distributed as dist
from cbm_core import register_method
from cbm_core.methods.tram import METHOD

@register_method("recorded")
class Recorded(METHOD):
    def forward(self, batch):
        with open("{log}", "a") as file:
            file.writelines(f"{{dist.get_world_size()}} {{sample}}\\n" for sample in batch.sample.tolist())
        time.sleep(3 if dist.get_world_size() == 1 else 0)  # so that a second worker is worth a restart
        return super().forward(batch)
"""


def test_an_elastic_run_grows_when_a_node_comes(two_nodes, remote_data, out, undisturbed, client, tmp_path):
    two_nodes.take_away(two_nodes.nodes[1])
    (tmp_path / "recorder.py").write_text(RECORDER.format(log=tmp_path / "seen"))
    command = ["train", "recorded", *training(remote_data, out, checkpoint_seconds=5)[2:]]
    command += ["--plugin", tmp_path / "recorder.py", "--workers", 2, "--min-workers", 1]
    with under_way(submitted(two_nodes, *command), out, tmp_path / "log", step=1) as submit:
        two_nodes.nodes[1] = two_nodes.start("worker")
    said = (tmp_path / "log").read_text()
    assert submit.returncode == 0, said
    assert "has room for more workers" in said, said
    assert "Warning" not in said, said
    sizes, samples = zip(
        *(map(int, line.split()) for line in (tmp_path / "seen").read_text().splitlines()), strict=True
    )
    assert list(sizes) == sorted(sizes)
    assert set(sizes) == {1, 2}
    assert Counter(samples) == dict.fromkeys(range(49), SETTINGS["epochs"])
    assert_unharmed(out, undisturbed, client, ROUNDING)


def test_a_callers_own_connection_is_a_cluster(two_nodes):
    script = """
import os, ray
ray.init(os.environ.pop("RAY_ADDRESS"))
from cbm_distributed.launch.launcher import launcher_for
from cbm_distributed.launch.resources import resolve_resources
print(launcher_for(resolve_resources(1, None, None)).__class__.__name__, resolve_resources(8, None, 1).workers)
"""
    variables = {**os.environ, **two_nodes.settings}
    assert subprocess.check_output([sys.executable, "-c", script], env=variables, text=True).split() == [
        "RayLauncher",
        "8",
    ]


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
    variables = {**os.environ, **ray_head.settings, "CBM_CLUSTER_AUTOSCALES": "true", "CBM_PENDING_MINUTES": "0.12"}
    done = subprocess.run([sys.executable, "-c", script], env=variables, capture_output=True, text=True, timeout=100)
    assert re.search(r"Waiting for the cluster to scale up .* The pod fits on no node", done.stdout)
    assert "in 0.12 minutes (CBM_PENDING_MINUTES). The pod fits on no node." in done.stderr
