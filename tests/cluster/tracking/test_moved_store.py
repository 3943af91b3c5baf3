"""A project's folder, with its mlflow.db and mlruns, is moved or copied."""

import shutil
from pathlib import Path

import pytest

import cbm_jobs
from cbm_distributed.tracking.moved_store import repair_artifact_paths
from tracked import MODEL_FILES, current_client, mlflow_run, model_files

FORMATS = Path(__file__).parents[2] / "formats"


@pytest.fixture
def run(store, tmp_path):
    folder = shutil.copytree(FORMATS / "v4/finished", tmp_path / "run")
    cbm_jobs.deliver(folder, quiet=True)
    return folder


def test_artifacts_follow_a_move_and_new_ones_go_to_the_new_place(store, run, tmp_path, monkeypatch):
    moved = store.rename(tmp_path / "moved 100%")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{moved}/mlflow.db")
    cbm_jobs.deliver(shutil.copytree(FORMATS / "v3/finished", tmp_path / "second"), quiet=True)

    client = current_client()
    assert model_files(client, mlflow_run(client, run)) >= MODEL_FILES
    assert len(list(moved.glob("mlruns/*/artifacts/model/model.json"))) == 2
    assert not store.exists()


def test_a_database_keeps_its_paths_if_the_artifacts_are_not_beside_it(store, run, tmp_path, monkeypatch):
    (tmp_path / "elsewhere/mlruns").mkdir(parents=True)
    database = Path(shutil.copy(store / "mlflow.db", tmp_path / "elsewhere"))
    repair_artifact_paths(database)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{database}")
    assert mlflow_run(current_client(), run).info.artifact_uri.startswith(store.as_uri())
