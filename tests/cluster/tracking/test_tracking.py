"""Real MLflow, on SQLite."""

import socket
import subprocess
from pathlib import Path

import pytest
import torch

import cbm_jobs
import toy
from cbm_core import Diverged, load_model
from cbm_distributed.tracking.session import without_password
from tracked import mlflow_run, runs_of, steps, wait_for


def test_a_run_survives_an_outage_and_the_same_command_delivers_all_of_it(data, tmp_path, monkeypatch, capsys, client):
    folder = tmp_path / "first"
    with socket.socket() as nobody_listens, monkeypatch.context() as patch:
        nobody_listens.bind(("127.0.0.1", 0))
        patch.setenv("MLFLOW_TRACKING_URI", f"http://me:secret@127.0.0.1:{nobody_listens.getsockname()[1]}")
        metrics = cbm_jobs.train("joint", data, folder, toy.SETTINGS, gpus_per_worker=0)
    said = capsys.readouterr().err
    assert "does not have all of this run" in said
    assert "secret" not in said

    assert cbm_jobs.train("joint", data, folder, toy.SETTINGS) == metrics
    run = mlflow_run(client, folder)
    assert (run.info.status, run.info.run_name) == ("FINISHED", "first")
    fingerprint = cbm_jobs.inspect(data)["fingerprint"]
    assert run.data.params.items() >= {"method.name": "joint", "epochs": "3", "data.fingerprint": fingerprint}.items()
    assert run.inputs.dataset_inputs[0].dataset.digest == fingerprint
    assert torch.__version__.startswith(run.data.tags["version.torch"])
    assert run.data.metrics["test/concept_error"] == metrics["test"]["concept_error"]
    for name in ("train/loss", "val_curve/accuracy", "speed/images_per_second", "speed/data_wait_fraction"):
        assert steps(client, run, name) == [4, 8, 12]
    logged = load_model(Path(client.download_artifacts(run.info.run_id, "model", str(tmp_path))))
    torch.testing.assert_close(dict(logged.predictor.state_dict()), toy.weights(folder), atol=0, rtol=0)


def test_a_failed_run_says_why(data, tmp_path, client):
    with pytest.raises(Diverged):
        cbm_jobs.train("baseline", data, tmp_path, {**toy.SETTINGS, "optimizer.name": "sgd", "optimizer.lr": 1e12})
    run = mlflow_run(client, tmp_path)
    assert run.info.status == "FAILED"
    assert "optimizer.lr" in run.data.tags["error"]


def test_a_killed_process_resumes_bit_for_bit_as_one_mlflow_run(data, tmp_path, client):
    settings = {"batch_size": 1, "log_every": 7, "select": "last"}  # 49 steps an epoch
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
    assert (resumed.returncode, "Resuming after step" in resumed.stderr) == (0, True)
    toy.train_here(toy.config("tram", settings), data, tmp_path / "whole")
    torch.testing.assert_close(toy.weights(folder), toy.weights(tmp_path / "whole"), atol=0, rtol=0)
    run = mlflow_run(client, folder)
    assert (run.info.status, steps(client, run, "train/loss")) == ("FINISHED", list(range(7, 148, 7)))


def test_passwords_are_hidden():
    assert without_password("at postgresql://me:p@ss@db:5432/runs") == "at postgresql://db:5432/runs"
