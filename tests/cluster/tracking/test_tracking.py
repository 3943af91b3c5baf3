"""Real MLflow, on SQLite."""

import re
import socket
import subprocess
from pathlib import Path

import pytest
import torch

import cbm_jobs
import toy
from cbm_core import Diverged, UserError, load_model
from cbm_distributed.tracking.session import tracked, without_password
from tracked import current_client, mlflow_run, runs_of, steps, wait_for


def test_a_run_survives_an_outage_and_the_same_command_delivers_all_of_it(data, tmp_path, monkeypatch, capsys, client):
    folder = tmp_path / "first"
    with socket.socket() as nobody_listens, monkeypatch.context() as patch:
        nobody_listens.bind(("127.0.0.1", 0))
        patch.setenv("MLFLOW_TRACKING_URI", f"http://me:secret@127.0.0.1:{nobody_listens.getsockname()[1]}")
        metrics = cbm_jobs.train("joint", data, folder, toy.SETTINGS, gpus_per_worker=0)
    said = capsys.readouterr().err
    assert "does not have all of this run" in said
    assert "secret" not in said
    assert "MLflow run" not in said

    assert cbm_jobs.train("joint", data, folder, toy.SETTINGS) == metrics
    run = mlflow_run(client, folder)
    link = f"http://127.0.0.1:5000/cbm#/experiments/{run.info.experiment_id}/runs/{run.info.run_id}"
    announced = re.findall("MLflow run .*", capsys.readouterr().err)
    assert announced == [f"MLflow run {run.info.run_id}. Start `cbm ui`, then open {link}"]
    assert run.info.status == "FINISHED"
    assert run.info.run_name == "first"
    fingerprint = cbm_jobs.inspect(data)["fingerprint"]
    assert run.data.params.items() >= {"method.name": "joint", "epochs": "3", "data.fingerprint": fingerprint}.items()
    assert run.inputs.dataset_inputs[0].dataset.digest == fingerprint
    assert torch.__version__.startswith(run.data.tags["version.torch"])
    assert run.data.metrics["test/concept_error"] == metrics["test"]["concept_error"]
    for name in ("train/loss", "val_curve/accuracy", "speed/images_per_second", "speed/data_wait_fraction"):
        assert steps(client, run, name) == [4, 8, 12]
    logged = load_model(Path(client.download_artifacts(run.info.run_id, "model", str(tmp_path))))
    torch.testing.assert_close(dict(logged.predictor.state_dict()), toy.weights(folder), atol=0, rtol=0)


def test_with_tracking_off_nothing_is_created_and_the_run_can_be_delivered_later(
    data, store, tmp_path, monkeypatch, capsys
):
    run = tmp_path / "run"
    with monkeypatch.context() as patch:
        patch.setattr("cbm_jobs.runs.run_records.tracked", tracked)  # the real one, which `store` replaces
        patch.setenv("CBM_MLFLOW_SHARE", "nothing")
        patch.delenv("MLFLOW_TRACKING_URI")
        patch.chdir(tmp_path)
        cbm_jobs.train("baseline", data, run, {**toy.SETTINGS, "epochs": 1})
        with pytest.raises(UserError, match="CBM_MLFLOW_SHARE is nothing"):
            cbm_jobs.deliver(run)
    assert sorted(tmp_path.iterdir()) == [run, store]
    assert "MLflow" not in capsys.readouterr().err

    cbm_jobs.deliver(run, quiet=True)
    client = current_client()
    delivered = mlflow_run(client, run)
    assert delivered.info.status == "FINISHED"
    assert steps(client, delivered, "train/loss") == [4]


def test_a_failed_run_says_why(data, store, tmp_path):
    folder = tmp_path / "run"
    with pytest.raises(Diverged):
        cbm_jobs.train("baseline", data, folder, {**toy.SETTINGS, "optimizer.name": "sgd", "optimizer.lr": 1e12})
    run = mlflow_run(current_client(), folder)
    assert run.info.status == "FAILED"
    assert "optimizer.lr" in run.data.tags["error"]


@pytest.mark.full
def test_a_killed_process_resumes_bit_for_bit_as_one_mlflow_run(data, tmp_path, client):
    settings = {"batch_size": 1, "log_every": 7, "select": "last", **toy.RANDOM_VIEWS}  # 49 steps an epoch
    folder = tmp_path / "run"
    arguments = ["train", "tram", "--data", data, "--out", folder, "--cpus-per-worker", 1, "--gpus-per-worker", 0]
    arguments += toy.assignments(settings)

    def saved_steps():
        return sorted(int(path.stem[5:]) for path in folder.glob("stages/*/unfinished/step-*"))

    with subprocess.Popen(toy.command(*arguments), stderr=subprocess.DEVNULL) as process:
        wait_for(lambda: any(step % 49 in range(10, 25) for step in saved_steps()))
        process.kill()
    assert saved_steps()[-1] % 49 != 0
    wait_for(lambda: any(run.info.status == "KILLED" for run in runs_of(client, folder)))

    resumed = toy.cbm(*arguments)
    assert resumed.returncode == 0
    assert "Resuming after step" in resumed.stderr
    toy.train_here(toy.config("tram", settings), data, tmp_path / "whole")
    torch.testing.assert_close(toy.weights(folder), toy.weights(tmp_path / "whole"), atol=0, rtol=0)
    run = mlflow_run(client, folder)
    assert run.info.status == "FINISHED"
    assert steps(client, run, "train/loss") == list(range(7, 148, 7))


def test_passwords_are_hidden():
    assert without_password("at postgresql://me:p@ss@db:5432/runs") == "at postgresql://db:5432/runs"
