"""Real Ray Tune, on the shared cluster."""

import json
import os
import re
import shutil
import time
from unittest.mock import Mock

import pytest
import torch

import cbm_jobs
import toy
from cbm_core.events import ignore_event
from cbm_distributed.launch.launcher import run_tasks
from cbm_distributed.launch.resources import Resources, Slots
from cbm_distributed.launch.tasks import Task
from tracked import children, mlflow_run, steps

ON_CPUS = {"cpus_per_worker": 1, "gpus_per_worker": 0}
pytestmark = pytest.mark.full


def test_a_grid_shares_its_teacher_and_a_point_equals_its_config_alone(cluster, data, tmp_path, client, capsys):
    axes = {"grid.method.temperature": [1, 3], "grid.method.distill_weight": [0, 0.5]}
    result = cbm_jobs.sweep(
        "distillation",
        data,
        tmp_path / "sweep",
        {**toy.SETTINGS, **toy.RANDOM_VIEWS, **toy.CHOOSING_ON_VAL, **axes},
        parallel=2,
        **ON_CPUS,
    )
    stages = sorted(path.name.partition("-")[0] for path in tmp_path.glob("sweep/stages/[!.]*"))
    assert stages == ["baseline", "distill", "distill", "tower"]
    last = result["trials"][-1]
    alone = toy.train_here(toy.config("distill", toy.RANDOM_VIEWS | toy.CHOOSING_ON_VAL), data, tmp_path / "alone")
    assert alone == {"val": last["val"], "test": last["test"]}
    weights = toy.weights(tmp_path / "sweep/trials" / last["name"])
    torch.testing.assert_close(weights, toy.weights(tmp_path / "alone"), atol=0, rtol=0)

    runs = {run.info.run_name: run for run in children(client, tmp_path / "sweep")}
    assert {name: run.info.status for name, run in runs.items()} == {t["name"]: "FINISHED" for t in result["trials"]}
    assert runs[last["name"]].data.params["method.temperature"] == "3.0"
    assert steps(client, runs[last["name"]], "teacher/train/loss") == [4, 8, 12]
    parent = mlflow_run(client, tmp_path / "sweep")
    assert re.findall(r"MLflow run (\w+)", capsys.readouterr().err) == [parent.info.run_id]
    assert parent.data.metrics["val/accuracy"] == max(trial["val"]["accuracy"] for trial in result["trials"])
    artifacts = {file.path for file in client.list_artifacts(parent.info.run_id, "analyses")}
    assert {
        f"analyses/{name}" for name in ("heat-map-distill.png", "learning-curves.png", "comparison-test.csv")
    } <= artifacts
    view = json.loads(
        json.loads(client.get_experiment(parent.info.experiment_id).tags["mlflow.sharedViewState.cbm"])["state"]
    )
    assert view["selectedColumns"][:2] == ["params.`method.temperature`", "params.`method.distill_weight`"]


def test_tasks_run_side_by_side_and_outlive_anothers_death(cluster, tmp_path):
    def meeting(this, other):
        def work(launch, emit):
            (tmp_path / this).touch()
            deadline = time.monotonic() + 120
            while not (tmp_path / other).exists():
                assert time.monotonic() < deadline
                time.sleep(0.05)

        return work

    tasks = [
        Task("dies", lambda *_: os._exit(1)),
        Task("raises", lambda *_: 1 / 0),
        Task("follows", meeting("never", "never"), ("dies",)),
        Task("a", meeting("a", "b")),
        Task("b", meeting("b", "a")),
    ]
    results = run_tasks(tasks, Slots(Resources(1, 1, 0), 2), Mock(), ignore_event)
    assert {name for name, task_result in results.items() if task_result.status == "FINISHED"} == {"a", "b"}
    assert "died" in results["dies"].reason
    assert results["raises"].reason == "ZeroDivisionError: division by zero"
    assert not (tmp_path / "never").exists()


def test_more_ddp_trials_than_fit_do_not_deadlock_and_a_stopped_one_frees_its_workers(cluster, data, tmp_path):
    import ray

    settings = {**toy.SETTINGS, "recipe": "baseline", "grid.optimizer.lr": [1e-2, 1e-9], "metric": "nll", "asha": True}
    settings |= toy.CHOOSING_ON_VAL
    # Either trial may get the CPUs first. With the good one's score already on the rung, the bad one always stops.
    cbm_jobs.sweep("oai", data, tmp_path, settings, parallel=1, **ON_CPUS)
    (bad_score,) = tmp_path.glob("rungs/baseline/epoch-1/*1e-09*")
    bad_score.unlink()
    for folder in ("trials", "stages"):
        shutil.rmtree(tmp_path / folder)
    result = cbm_jobs.sweep("oai", data, tmp_path, settings, workers=2, parallel=2, **ON_CPUS)
    statuses = [trial["status"] for trial in result["trials"]]
    assert statuses == ["finished", "stopped"]
    assert bad_score.is_file()
    deadline = time.monotonic() + 30
    while ray.available_resources().get("CPU") != 3:
        assert time.monotonic() < deadline
        time.sleep(0.2)
