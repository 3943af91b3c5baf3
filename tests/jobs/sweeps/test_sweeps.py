"""Whole sweeps. With one trial at a time they need no Ray."""

import json
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch

import cbm_jobs
import toy
from cbm_core import UserError, load_model
from cbm_core.saved.run_address import find_run
from cbm_distributed.run_folder import RunFolder
from tracked import children, mlflow_run, steps, wait_for

ONE_AT_A_TIME = {"parallel": 1, "cpus_per_worker": 1, "gpus_per_worker": 0}
ONE_CPU = ["--cpus-per-worker", 1, "--gpus-per-worker", 0]


@pytest.mark.full
def test_failing_stopping_choosing_and_retraining(cbm, data, tmp_path, client):
    rates = [0.02, 1e20, 1e-9]  # good, diverging, and too slow
    settings = {"recipe": "joint", "optimizer.name": "sgd", "metric": "nll", "retrain": True, "seeds": 2}
    arguments = ["sweep", "oai", "--data", data, "--out", tmp_path, "--parallel", 1, *ONE_CPU, "--asha", "--json"]
    arguments += toy.assignments({**settings, **toy.RANDOM_VIEWS, **toy.CHOOSING_ON_VAL, "grid.optimizer.lr": rates})
    done = cbm(*arguments)
    assert done.returncode == 1
    assert "joint,lr=1e+20,seed=0: Training diverged" in done.stderr
    result = json.loads(done.stdout)
    assert [trial["status"] for trial in result["trials"]] == ["finished", "failed", "stopped"] * 2 + ["finished"] * 2
    assert result["best"]["joint"]["point"] == {"optimizer.lr": "0.02"}
    assert [load_model(run).config.retrain for run in result["best"]["joint"]["runs"]] == [True, True]
    assert find_run(tmp_path) == result["winner"] == str(tmp_path / "trials/joint,lr=0.02,retrained,seed=0")
    assert (tmp_path / "analyses/trade-off-test.png").is_file()
    assert [(row["name"], row["chosen"]) for row in result["comparisons"]["val"]["rows"]] == [("joint lr=0.02", True)]

    runs = {run.info.run_name: run for run in children(client, tmp_path)}
    stopped = runs["joint,lr=1e-09,seed=0"]
    failed = runs["joint,lr=1e+20,seed=0"]
    assert stopped.info.status == "KILLED"
    assert "After epoch 1" in stopped.data.tags["stopped"]
    assert "error" not in stopped.data.tags
    assert steps(client, stopped, "train/loss") == [4]
    assert len(runs) == 8
    assert failed.info.status == "FAILED"
    assert mlflow_run(client, tmp_path).info.status == "FAILED"

    (best,) = json.loads(cbm("compare", tmp_path, "--best", "--json").stdout)["rows"]
    assert best["name"] == "joint lr=0.02 retrained"
    assert best["seeds"] == [0, 1]

    diverged = RunFolder(tmp_path / "trials/joint,lr=1e+20,seed=0")
    whole = (model := Path(result["best"]["joint"]["runs"][0], "model.safetensors")).read_bytes()
    model.write_bytes(whole[:-5000] + bytes(5000))
    record = diverged.record()
    assert record.diverged
    # An earlier release marked a diverged trial only by this sentence.
    other_seed = RunFolder(tmp_path / "trials/joint,lr=1e+20,seed=1")
    old_record = other_seed.record().model_dump(mode="json", exclude={"diverged"})
    old_record["error"] = "Training diverged. It will again, at these settings."
    (other_seed.path / "run.json").write_text(json.dumps(old_record))
    again = cbm(*arguments)
    assert json.loads((other_seed.path / "run.json").read_text()) == old_record
    assert f"{model} is damaged" in again.stderr
    assert model.read_bytes() == whole
    assert again.returncode == 1
    assert "seed=0: Training diverged" in again.stderr
    assert diverged.record() == record
    assert record.status == "FAILED"

    changed = cbm(*["epochs=4" if word == "epochs=3" else word for word in arguments])
    assert changed.returncode == 2
    assert "epochs: 3 there, 4 now" in changed.stderr
    assert "--stages" in changed.stderr


def test_a_dry_run_lists_the_work_and_writes_nothing(cbm, data, tmp_path):
    done = cbm("sweep", "distillation", "--data", data, "--out", tmp_path / "out", "--dry-run", *toy.assignments())
    assert "20 trials from 18 trainings (1 baseline, 1 tower, 16 distill)" in done.stdout
    assert done.stdout.count("seed=0") == 20
    assert list(tmp_path.iterdir()) == []


@pytest.mark.full
def test_the_concept_stage_is_chosen_by_its_concepts_and_test_has_no_say(data, tmp_path):
    axes = {"grid.optimizer.lr": [1e-2, 1e-6], "grid.method.head_lr": [1e-9, 0.1], "recipe": "sequential"}
    arguments = "oai", data, tmp_path, {**toy.SETTINGS, **toy.CHOOSING_ON_VAL, **axes, "epochs": 1}
    result = cbm_jobs.sweep(*arguments, **ONE_AT_A_TIME)
    assert result["trainings"] == {"concepts": 2, "sequential": 4}
    scores = [(0.1, 0.6, 0.9), (0.1, 0.6, 0.1), (0.2, 0.9, 0.9), (0.2, 1.0, 1.0)]  # the first two tie but for their nll
    for trial, (concept_error, on_val, on_test) in zip(result["trials"], scores, strict=True):
        metrics = {
            "val": {"concept_error": concept_error, "accuracy": on_val, "nll": on_test},
            "test": {"accuracy": on_test},
        }
        (tmp_path / "trials" / trial["name"] / "metrics.json").write_text(json.dumps(metrics))
    assert cbm_jobs.sweep(*arguments, **ONE_AT_A_TIME)["best"]["sequential"]["runs"] == [result["trials"][1]["run"]]
    assert find_run(tmp_path) == result["trials"][1]["run"]


@pytest.mark.full
def test_without_val_nothing_is_chosen(tmp_path, capsys):
    data = toy.packed(tmp_path, toy.rich_rows(val=0), **toy.ROLES)
    for grid, more in (("cub", {}), ("concept-weight", {"asha": True})):
        with pytest.raises(UserError, match="no val split"):
            cbm_jobs.sweep(grid, data, tmp_path / "out", {**toy.SETTINGS, **more}, **ONE_AT_A_TIME)
    result = cbm_jobs.sweep("concept-weight", data, tmp_path / "out", {**toy.SETTINGS, "epochs": 1}, **ONE_AT_A_TIME)
    assert result["best"] == {}
    assert len(result["comparisons"]["test"]["rows"]) == 4
    assert "No trial will be chosen" in capsys.readouterr().err
    with pytest.raises(UserError, match="has chosen no point of joint"):
        cbm_jobs.compare(tmp_path / "out", best=True)
    with pytest.raises(UserError, match="winner"):
        find_run(tmp_path / "out")


@pytest.mark.full
@pytest.mark.long
def test_a_killed_sweep_of_two_worker_trials_resumes_with_nothing_done_twice(data, tmp_path, client):
    settings = {"recipe": "baseline", "grid.optimizer.lr": [0.01, 0.001, 0.0001], "batch_size": 2, "epochs": 6}
    settings |= toy.RANDOM_VIEWS
    out = tmp_path / "sweep"
    arguments = ["sweep", "oai", "--data", data, "--out", out, "--workers", 2, *ONE_CPU, *toy.assignments(settings)]
    with subprocess.Popen(toy.command(*arguments), stderr=subprocess.DEVNULL) as process:
        wait_for(lambda: any(out.glob("trials/*/metrics.json")) and any(out.glob("stages/*/unfinished/step-*")), 400)
        started = psutil.Process(process.pid).children(recursive=True)
        process.kill()
    assert [child for child in psutil.wait_procs(started, timeout=90)[1] if child.status() != "zombie"] == []
    assert sorted(run.info.status for run in children(client, out)) == ["FINISHED", "KILLED"]
    finished = {path: path.stat().st_mtime_ns for path in out.glob("trials/*/model.safetensors")}

    resumed = toy.cbm(*arguments)
    assert resumed.returncode == 0, resumed.stderr
    assert "1 of 3 are done already" in resumed.stderr
    assert {path: path.stat().st_mtime_ns for path in finished} == finished
    runs = children(client, out)
    assert [run.info.status for run in (*runs, mlflow_run(client, out))] == ["FINISHED"] * 4
    assert [steps(client, run, "val_curve/accuracy") for run in runs] == [list(range(25, 151, 25))] * 3


@pytest.mark.full
@pytest.mark.skipif(torch.cuda.is_available(), reason="it tells Ray of a GPU that does not exist")
def test_two_tasks_share_a_gpu(tmp_path):
    script = Path(__file__).with_name("two_tasks_on_one_gpu.py")
    environment = {**os.environ, "RAY_OVERRIDE_RESOURCES": '{"GPU": 1}'}
    subprocess.run([sys.executable, script, tmp_path], env=environment, check=True, timeout=200)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["0", "0"]


@pytest.mark.full
def test_on_sigterm_each_running_trial_saves_first(data, tmp_path):
    """There are so many epochs that no trial finishes, and periodic checkpoints come only at an epoch's end."""
    settings = {"recipe": "baseline", "batch_size": 1, "epochs": 999, "checkpoint_seconds": 999}
    arguments = [
        "sweep",
        "oai",
        "--data",
        data,
        "--out",
        tmp_path,
        "--parallel",
        2,
        *ONE_CPU,
        *toy.assignments(settings),
    ]
    with subprocess.Popen(toy.command(*arguments), stderr=subprocess.PIPE, text=True) as process:
        wait_for(lambda: len(list(tmp_path.glob("stages/*/unfinished"))) == 2)
        process.terminate()
        stderr = process.communicate(timeout=60)[1]
    assert process.returncode == 130, stderr
    assert stderr.splitlines()[-1].startswith("Interrupted")
    for run in map(RunFolder, tmp_path.glob("trials/*")):
        assert run.record().status == "KILLED"
    saved = sorted(
        max(int(path.stem[5:]) for path in stage.glob("step-*")) for stage in tmp_path.glob("stages/*/unfinished")
    )
    logged = sorted(RunFolder(run).history()[0][-1].step for run in tmp_path.glob("trials/*"))
    assert all(step >= last for step, last in zip(saved, logged, strict=True))
